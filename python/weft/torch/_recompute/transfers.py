"""Copying blocks of bytes off the device and back, while it computes."""

from __future__ import annotations

import ctypes
import itertools
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import weft
from weft.torch._recompute.budget import format_bytes

HOST = "host"

_DEADLINE_SECONDS = 600
_TRIAL_BYTES = 4 << 20

Wait = Callable[[], object]


class Copies(Protocol):
    """A copy of each of some blocks. A block must be left alone until its `Wait` has returned."""

    def store(self, blocks: list[Tensor]) -> Wait: ...

    def load(self, blocks: dict[int, Tensor]) -> Wait: ...


def _pinned_like(block: Tensor) -> Tensor:
    return torch.empty(block.shape, dtype=block.dtype, device="cpu", pin_memory=True)


class _InHostMemory:
    """A `Wait` makes the current stream wait, and not the host."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._module = stream, torch.get_device_module(stream.device)
        self.pinned: list[Tensor] = []

    def _copy(self, pairs: list[tuple[Tensor, Tensor]]) -> Wait:
        self._stream.wait_stream(self._module.current_stream(self._stream.device))
        with self._module.stream(self._stream):
            for to, source in pairs:
                to.copy_(source, non_blocking=True)
            self.copied = copied = self._stream.record_event()
        on_device = [each for pair in pairs for each in pair if not each.is_cpu]
        # A block that is freed without a wait must not be reused under the copy.
        unwaited = weakref.finalize(self, _record_stream, on_device, self._stream)

        def wait() -> None:
            self._module.current_stream(self._stream.device).wait_event(copied)
            unwaited.detach()

        return wait

    def store(self, blocks: list[Tensor]) -> Wait:
        self.pinned = list(map(_pinned_like, blocks))
        return self._copy(list(zip(self.pinned, blocks, strict=True)))

    def load(self, blocks: dict[int, Tensor]) -> Wait:
        return self._copy([(block, self.pinned[i]) for i, block in blocks.items()])


def _record_stream(blocks: list[Tensor], stream: Any) -> None:
    for block in blocks:
        block.record_stream(stream)


class _InFile:
    """The file has no name, so it goes with its last descriptor, however the process ends."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._starts: list[int] = []

    def _error(self, error: OSError) -> weft.Error:
        return weft.ResourceError(
            f"swap: cannot keep {format_bytes(self._starts[-1])} in {self._folder}: "
            f"{error.strerror}; give swap_to a folder with room for a step's activations"
        )

    def _move(self, call: Callable[..., int], blocks: dict[int, Tensor]) -> None:
        for i, block in blocks.items():
            rest = memoryview((ctypes.c_char * len(block)).from_address(block.data_ptr()))
            while rest:
                if not (moved := call(self._file, [rest], self._starts[i + 1] - len(rest))):
                    raise OSError(0, "the file has been cut short")
                rest = rest[moved:]

    def _in_thread(self, call: Callable[..., int], blocks: dict[int, Tensor], first: Wait) -> Wait:
        errors: list[Exception] = []

        def run() -> None:
            try:
                first()
                self._move(call, blocks)
            except Exception as error:
                errors.append(self._error(error) if isinstance(error, OSError) else error)

        def wait() -> None:
            thread.join(_DEADLINE_SECONDS)
            if thread.is_alive():
                raise weft.TimedOutError(
                    f"swap: {self._folder} has not answered for {_DEADLINE_SECONDS} s"
                )
            blocks.clear()  # here, so that the memory is freed at a known point
            if errors:
                raise errors[0]

        (thread := threading.Thread(target=run, name="weft-swap", daemon=True)).start()
        return wait

    def store(self, blocks: list[Tensor], first: Wait = int) -> Wait:
        self._starts = list(itertools.accumulate(map(len, blocks), initial=0))
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                self._file = os.dup(file.fileno())
        except OSError as error:
            raise self._error(error) from None
        weakref.finalize(self, os.close, self._file)
        return self._in_thread(os.pwritev, dict(enumerate(blocks)), first)

    def load(self, blocks: dict[int, Tensor]) -> Wait:
        return self._in_thread(os.preadv, dict(blocks), int)


class _InFileThroughHost:
    def __init__(self, stream: Any, folder: str) -> None:
        self._stream, self._file = stream, _InFile(folder)

    def store(self, blocks: list[Tensor]) -> Wait:
        host = _InHostMemory(self._stream)
        waits = [host.store(blocks), self._file.store(host.pinned, host.copied.synchronize)]
        return lambda: [wait() for wait in waits]

    def load(self, blocks: dict[int, Tensor]) -> Wait:
        pinned = {i: _pinned_like(block) for i, block in blocks.items()}
        read = self._file.load(pinned)

        def wait() -> None:
            read()
            for i, block in blocks.items():
                block.copy_(pinned[i], non_blocking=True)

        return wait


class Speed(NamedTuple):
    nanoseconds_a_mib: int  # there and back
    overlaps: bool  # on the CPU, a copy takes a core from the computing

    def wait(self, size: int, forward_nanoseconds: int) -> int:
        """What remains of a layer's transfers, each of which runs beside another layer."""
        transfers = self.nanoseconds_a_mib * size >> 20
        return max(0, transfers - 2 * forward_nanoseconds) if self.overlaps else transfers


def read_swap_to(swap_to: object, device: torch.device) -> str:
    """HOST, or an absolute path."""
    if swap_to == HOST and device.type == "cpu":
        raise ValueError(
            "swap_to is 'host', but the model is on the CPU, whose memory that is: give a folder"
        )
    if swap_to == HOST:
        return HOST
    if isinstance(swap_to, str | os.PathLike) and swap_to != "":
        if (folder := Path(swap_to).expanduser().absolute()).is_dir():
            return str(folder)
        swap_to = os.fspath(swap_to)
    raise ValueError(f"swap_to is {swap_to!r}, but must be 'host', a folder that exists, or None")


class Target:
    """Where a device's tensors are swapped to."""

    def __init__(self, swap_to: object, device: torch.device) -> None:
        self.name, self.device = read_swap_to(swap_to, device), device
        self._stream: Any = None

    def __reduce__(self) -> Any:
        return Target, (self.name, self.device)

    def new_copies(self) -> Copies:
        if self.device.type == "cpu":
            return _InFile(self.name)
        if self._stream is None:
            self._stream = torch.get_device_module(self.device).Stream(self.device)
        if self.name == HOST:
            return _InHostMemory(self._stream)
        return _InFileThroughHost(self._stream, self.name)

    def _time_round_trip(self, block: Tensor) -> int:
        start, copies = time.perf_counter_ns(), self.new_copies()
        copies.store([block])()
        copies.load({0: block})()
        block[0].item()  # which waits for the device
        return time.perf_counter_ns() - start

    def measure(self) -> Speed:
        block = torch.zeros(_TRIAL_BYTES, dtype=torch.uint8, device=self.device)
        fastest = min(self._time_round_trip(block) for _ in range(3))
        return Speed((fastest << 20) // _TRIAL_BYTES, self.device.type != "cpu")
