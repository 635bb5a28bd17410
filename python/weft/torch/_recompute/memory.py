"""Measuring tensor memory over a step."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _autograd, _profiler
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from weft import _core

_PHASE = "weft.recompute phase "
_PROFILER_LOG = re.compile(rb"[A-Z]+:\d{4}-[\d :-]+ \w+\.cpp:\d+\] ")


def plain_tensors(tree: object) -> Iterator[Tensor]:
    """Those that have memory of their own, such as a DTensor's local part."""
    for leaf in pytree.tree_leaves(tree):
        if is_traceable_wrapper_subclass(leaf):
            yield from plain_tensors([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_meta:
            yield leaf


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@contextmanager
def _without_profiler_log() -> Generator[None]:
    """The profiler logs each start and stop, and a missing GPU. All other text passes."""
    with tempfile.TemporaryFile() as capture, open(os.dup(2), "wb") as stderr:
        os.dup2(capture.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            capture.seek(0)
            stderr.writelines(line for line in capture if not _PROFILER_LOG.match(line))


def _is_tallied(device: torch.device) -> bool:
    """Whether a limit on the heap sees the CPU's tensors."""
    _core.heap_tally_start()
    try:
        torch.UntypedStorage(1, device=device)
        return _core.heap_tally_read()[1] > 0
    finally:
        _core.heap_tally_stop()


# Gives the bytes that are allocated now, and the most since it was last called.
_Tally = Callable[[], tuple[int, int]]


@contextmanager
def _heap_tally() -> Generator[_Tally]:
    _core.heap_tally_start()
    try:
        yield _core.heap_tally_read
    finally:
        _core.heap_tally_stop()


@contextmanager
def _allocator_tally(device: torch.device) -> Generator[_Tally]:
    """From the caching allocator's own statistics, whose peak it resets. The profiler would not
    do: its tree of events leaves out what a device allocates outside a recorded range."""
    module = torch.get_device_module(device)
    start = module.memory_allocated(device)

    def read() -> tuple[int, int]:
        peak = module.max_memory_allocated(device)
        module.reset_peak_memory_stats(device)
        return module.memory_allocated(device) - start, peak - start

    read()
    yield read


class Meter:
    """The bytes that have been allocated on a device since it started, and not yet freed. On an
    accelerator, older memory that is freed counts against them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.live = 0
        self.peaks = {0: 0}
        """The most in each phase. They are complete once `running` has ended."""
        self._phase = 0
        self._has_profiler = False
        self._tally: _Tally | None = None

    def begin_phase(self, phase: int) -> None:
        self._read_tally()
        if self._has_profiler:
            with (
                torch._C._DisableTorchDispatch(),
                torch.profiler.record_function(f"{_PHASE}{phase}"),
            ):
                pass
        else:
            self._enter(phase)

    def in_use(self) -> int:
        """Or 0, where the profiler tells only afterwards."""
        self._read_tally()
        return self.live

    def _enter(self, phase: int) -> None:
        self._phase = phase
        self._add(0)

    def _add(self, size: int) -> None:
        self.live += size
        self.peaks[self._phase] = max(self.peaks.get(self._phase, 0), self.live)

    def _read_tally(self) -> None:
        if self._tally:
            self.live, peak = self._tally()
            self.peaks[self._phase] = max(self.peaks[self._phase], peak)

    def running(self) -> AbstractContextManager[None]:
        """Each method sees operators' temporaries, but the profiler costs 1 KiB an event."""
        if self.device.type != "cpu":
            return self._tallying(_allocator_tally(self.device))
        return self._tallying(_heap_tally()) if _is_tallied(self.device) else self._profiling()

    @contextmanager
    def _tallying(self, tally: AbstractContextManager[_Tally]) -> Generator[None]:
        try:
            with tally as self._tally:
                yield
                self._read_tally()
        finally:
            self._tally = None

    @contextmanager
    def _profiling(self) -> Generator[None]:
        if _autograd._profiler_enabled():
            warnings.warn(
                "auto_recompute: PyTorch's profiler is busy, so the measured peak may lack "
                "the temporaries inside operators",
                stacklevel=1,
            )
            with _ResultCounter(self):
                yield
            return
        config = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True).config()
        activities = {_profiler.ProfilerActivity.CPU}
        enable: Any = _autograd._enable_profiler
        with _without_profiler_log():
            _autograd._prepare_profiler(config, activities)
            enable(config, activities, {_profiler.RecordScope.USER_SCOPE})
        self._has_profiler = True
        try:
            yield
        finally:
            self._has_profiler = False
            with _without_profiler_log():
                result = _autograd._disable_profiler()
        self._read(result.experimental_event_tree())

    def _read(self, roots: Sequence[Any]) -> None:
        events = list(roots)
        for event in events:
            events += event.children
        sizes: dict[int, int] = {}
        for event in sorted(events, key=lambda event: event.start_time_ns):
            if event.tag == _profiler._EventType.Allocation:
                block = event.extra_fields
                if block.device == self.device and block.alloc_size > 0:
                    sizes[block.ptr] = block.alloc_size
                    self._add(block.alloc_size)
                elif block.device == self.device:
                    self._add(-sizes.pop(block.ptr, 0))
            elif event.name.startswith(_PHASE):
                self._enter(int(event.name.removeprefix(_PHASE)))


class _ResultCounter(TorchDispatchMode):
    """Tells a meter of the memory that operators return."""

    def __init__(self, meter: Meter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.meter = meter
        self.known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.known.update(each.untyped_storage() for each in plain_tensors((args, kwargs)))
        result = operator(*args, **(kwargs or {}))
        for tensor in plain_tensors(result):
            storage = tensor.untyped_storage()
            if storage not in self.known and tensor.device == self.meter.device:
                self.known.add(storage)
                self.meter._add(storage.nbytes())
                weakref.finalize(storage, self.meter._add, -storage.nbytes())
        return result
