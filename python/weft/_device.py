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
    """Wraps the framework's streams. Each group has its own wrappers, since errors are sticky."""

    # Maps a device to its current cudaStream_t. The framework's module, weft.torch, sets this.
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
    """Work on GPU arrays. As in PyTorch, `wait` blocks the current stream and not the host."""

    __slots__ = ("_arrays", "_origin", "_streams", "stream")

    def __init__(
        self,
        handle: _core.Handle,
        stream: Stream,
        streams: CurrentStreams,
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
        current = self._streams.get(self._streams.device)
        current.wait_for(self)
        # A caching allocator may now reuse the arrays, since it does so only on their own stream.
        if current is self._origin:
            self._arrays.clear()

    def extended(self) -> GpuWork:
        """Work that also covers whatever has been put on its stream since."""
        return GpuWork(self.stream.record()._handle, self.stream, self._streams)
