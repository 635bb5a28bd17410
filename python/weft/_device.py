"""Calls on arrays that are on a GPU, which follow their framework's current CUDA stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from weft import _core
from weft._arguments import Array
from weft._streams import HOST, Stream, Work


def device_of(data: Array) -> int:
    return data.get_device() if getattr(data, "is_cuda", False) else HOST


def nccl_version() -> tuple[int, int, int]:
    """Of the NCCL that weft uses: PyTorch's, if that has been imported first."""
    code = _core.nccl_version()
    return code // 10000, code // 100 % 100, code % 100


class CurrentStreams:
    """The framework's streams, as weft's. A group has its own, since failures stick to them."""

    # From a device to its current cudaStream_t. Whoever makes weft take its arrays sets this.
    find: ClassVar[Callable[[int], int]]

    def __init__(self) -> None:
        self.device = HOST  # of the group's calls, once there has been one on a GPU
        self._streams: dict[tuple[int, int], Stream] = {}

    def get(self, device: int) -> Stream:
        key = device, CurrentStreams.find(device)
        if key not in self._streams:
            self._streams[key] = Stream.wrap_cuda(*key)
        return self._streams[key]

    def close(self) -> None:
        self._streams.clear()


class GpuWork(Work):
    """Work on the current CUDA stream's arrays. As in PyTorch, `wait` holds that stream."""

    __slots__ = ("_arrays", "_origin", "_streams", "stream")

    def __init__(
        self,
        handle: _core.Handle,
        stream: Stream,
        streams: CurrentStreams,
        origin: Stream | None = None,
        arrays: list[Array] | None = None,
    ) -> None:
        """It runs on `stream`. The handle keeps `arrays` alive, which were in use on `origin`."""
        super().__init__(handle)
        self.stream = stream
        self._streams = streams
        self._origin = origin
        self._arrays = arrays or []

    def wait(self, timeout: float | None = None) -> None:
        """Raises a failure that is already known. With a `timeout` the host waits too."""
        if timeout is not None or self.done():
            self.synchronize(timeout)
        current = self._streams.get(self._streams.device)
        current.wait_for(self)
        # A caching allocator may now reuse them: it does so only for later work on that stream.
        if current is self._origin:
            self._arrays.clear()

    def extended(self) -> GpuWork:
        """Work that also covers whatever has been put on its stream since."""
        return GpuWork(self.stream.record()._handle, self.stream, self._streams)
