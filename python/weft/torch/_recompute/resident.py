"""The process's resident memory: measuring its growth, and keeping freed tensors out of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from weft import _core
from weft.torch._recompute.budget import statistic

_ALLOCATES_TENSORS = "libc10.so"
_FIRST_STEPS_CODE_BYTES = 20 << 20

# By the id of each model under a policy: the policy's `Growth`, and its limit.
_limits: dict[int, tuple[Growth, int, weakref.finalize[[int], nn.Module]]] = {}
_measuring: set[Growth] = set()


def _status(name: str) -> int:
    return 1024 * statistic(Path("/proc/self/status"), name)


def file_bytes() -> int:
    """The resident pages of files, which `Growth` leaves out since the kernel can drop them."""
    return _status("RssFile")


def code_bytes_to_come() -> int:
    """A guess at what a step will read in of libraries, where none has been measured."""
    has_run_autograd = torch._C._autograd._get_sequence_nr() > 0
    return 0 if has_run_autograd else _FIRST_STEPS_CODE_BYTES


def _apply_limits() -> None:
    lowest = min((limit for _, limit, _ in _limits.copy().values()), default=None)
    _core.heap_limit(0 if _measuring else lowest, _ALLOCATES_TENSORS)


def _lift(model_id: int) -> None:
    if entry := _limits.pop(model_id, None):
        entry[2].detach()
        _apply_limits()


class Remains(NamedTuple):
    """What planning has left resident. It still counts when the same budget is planned again."""

    private_bytes: int = 0
    code_bytes: int = 0


class Growth:
    """The growth of resident memory from now on. It is zero for a model on an accelerator."""

    def __init__(self, device: torch.device, earlier_bytes: int = 0) -> None:
        self._is_counted = device.type == "cpu"
        # Freeing weft's workspaces makes them count, whichever step allocated them first.
        self._private = _core.heap_trim(True) - earlier_bytes if self._is_counted else 0
        self._shared = _status("RssShmem")
        self._peak = self._remaining = self._buffer = 0

    @contextmanager
    def under_lowest_limit(self) -> Generator[None]:
        """Frees all that can be freed inside the block, so a step's peak is what it needs."""
        if self._is_counted:
            _measuring.add(self)
        try:
            _apply_limits()
            yield
        finally:
            _measuring.discard(self)
            _apply_limits()

    def measure(self, step: Callable[[], object]) -> None:
        if not self._is_counted:
            step()
            return
        _core.heap_trim(False)
        peak, self._buffer = _core.heap_peak(step)
        start = self._private - max(0, _status("RssShmem") - self._shared)
        self._peak, self._remaining = peak - start, _core.heap_trim(False) - start

    def other_bytes(self, tensor_peak: int, remaining_tensors: int) -> int:
        """What the last step needed beside its tensors. What it left behind, such as the backward
        pass's workspace, is there for all of the next. An operator's own buffer counts whenever it
        comes, since freed tensors may fill the rest."""
        return max(
            self._peak - tensor_peak, max(0, self._remaining - remaining_tensors) + self._buffer
        )

    def remaining_bytes(self) -> int:
        """Beside weft's workspaces, which a later `Growth` frees."""
        return max(0, _core.heap_trim(True) - self._private) if self._is_counted else 0

    def limit(self, model: nn.Module, size: int) -> None:
        """Freed tensors stay resident only within a growth of `size`, while the model lives."""
        _lift(id(model))
        if self._is_counted:
            _core.heap_trim(False)
            ending = weakref.finalize(model, _lift, id(model))
            ending.atexit = False
            _limits[id(model)] = self, self._private + max(0, size), ending
            _apply_limits()

    def lift_limit(self) -> None:
        """Lifts this object's limit, unless a later policy has replaced the limit."""
        for model_id, (owner, _, _) in _limits.copy().items():
            if owner is self:
                _lift(model_id)
