"""Calls on arrays that are on a GPU or an NPU, which follow their framework's current stream."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from weft import _core
from weft._arguments import Array
from weft._streams import HOST, Stream, Work


def device_of(data: Array) -> int:
    return HOST if getattr(data, "is_cpu", True) else data.get_device()


def nccl_version() -> tuple[int, int, int]:
    """Of the NCCL that weft uses: PyTorch's, if that has been imported first."""
    code = _core.nccl_version()
    return code // 10000, code // 100 % 100, code % 100


def hccl_version() -> int:
    """HCCL has no version, so this is HcclGetCommConfigCapability, which grows with releases."""
    return _core.hccl_version()


class Framework(ABC):
    """The streams of the framework that owns the arrays."""

    # Whether groups run on streams of the framework's, because it cannot use weft's own.
    lends_streams = False

    @abstractmethod
    def current_handle(self, device: int) -> int:
        """The vendor's handle of the current stream, which by then has all its kernels."""

    @abstractmethod
    def wrap(self, device: int, handle: int) -> Stream: ...

    def lend_stream(self, device: int, high_priority: bool, taken: Sequence[Any]) -> Any:
        """One that is not `taken` if possible, since groups on one stream hold each other up."""
        raise NotImplementedError

    def drain(self, device: int, streams: Sequence[Any]) -> list[int]:
        """Hands the vendor what the framework has queued for lent streams. Gives their handles."""
        raise NotImplementedError


class GpuStreams:
    """A group's streams, and its wrappers of the framework's. Groups share no wrapper, since errors
    are sticky."""

    framework: ClassVar[Callable[[], Framework] | None] = None  # weft.torch sets this
    _borrowers: ClassVar[weakref.WeakSet[GpuStreams]] = weakref.WeakSet()  # of the open groups
    _borrowing: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, group: _core.Handle) -> None:
        self.device = HOST  # of the group's calls, once there has been one on a GPU
        self.lent: dict[int, list[Any]] = {}  # by device: for collectives, and for transfers
        self._group = group
        self._wrappers: dict[object, Stream] = {}

    def current(self, device: int) -> Stream:
        assert GpuStreams.framework
        framework = GpuStreams.framework()
        key = device, framework.current_handle(device)
        if key not in self._wrappers:
            self._wrappers[key] = framework.wrap(*key)
        return self._wrappers[key]

    def prepare(self, device: int) -> None:
        """Precedes each use of the group's own streams, which the framework may have to lend."""
        framework = GpuStreams.framework() if device != HOST and GpuStreams.framework else None
        if framework and framework.lends_streams:
            if device not in self.lent:
                with self._borrowing:
                    self.lent[device] = self.lent.get(device) or self._borrow(framework, device)
            framework.drain(device, self.lent[device])

    def _borrow(self, framework: Framework, device: int) -> list[Any]:
        high_priority = self.own(HOST, p2p=False).high_priority
        taken = [stream for each in self._borrowers for stream in each.lent.get(device, ())]
        lent = [framework.lend_stream(device, high_priority, taken)]
        lent += [framework.lend_stream(device, high_priority, taken + lent)]
        wrappers = [framework.wrap(device, handle) for handle in framework.drain(device, lent)]
        _core.group_set_streams(self._group, wrappers[0].id, wrappers[1].id)
        self._wrappers.update({wrapper.id: wrapper for wrapper in wrappers})
        self._borrowers.add(self)
        return lent

    def own(self, device: int, p2p: bool) -> Stream:
        stream = Stream.from_id(_core.group_stream(self._group, p2p, device))
        if device in self.lent:
            stream._lent = self.lent[device][p2p]
        return stream

    def close(self) -> None:
        if self.lent:
            with self._borrowing:
                self._borrowers.discard(self)
        self._wrappers.clear()


class GpuWork(Work):
    """Work on GPU arrays. As in PyTorch, `wait` blocks the current stream and not the host."""

    __slots__ = ("_arrays", "_origin", "_streams", "stream")

    def __init__(
        self,
        handle: _core.Handle,
        stream: Stream,
        streams: GpuStreams,
        origin: Stream | None = None,
        arrays: list[Array] | None = None,
    ) -> None:
        """The work runs on `stream`. The handle keeps alive `arrays`, which `origin` was using."""
        super().__init__(handle)
        self.stream = stream
        self._streams = streams
        self._origin = origin
        self._arrays = arrays or []

    def wait(self, timeout: float | None = None) -> None:
        """Raises a failure that is already known. With a `timeout` the host waits too."""
        if timeout is not None or self.done():
            self.synchronize(timeout)
        current = self._streams.current(self._streams.device)
        current.wait_for(self)
        # A caching allocator may now reuse the arrays, since it does so only on their own stream.
        if current is self._origin:
            self._arrays.clear()

    def extended(self) -> GpuWork:
        """Work that also covers whatever has been put on its stream since."""
        self._streams.prepare(self._streams.device)
        return GpuWork(self.stream.record()._handle, self.stream, self._streams)
