"""Work handles and streams."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from weft import _core
from weft._arguments import integer, milliseconds
from weft._errors import Error, InvalidArgumentError, record_error

HOST = -1  # the device number of host memory


class Work:
    """An operation in flight, or a point in a stream.

    Its arrays stay alive until it ends, even if the handle is dropped.
    """

    __slots__ = ("_handle",)

    def __init__(self, handle: _core.Handle) -> None:
        self._handle = handle

    def done(self) -> bool:
        """Whether the work has ended, with success or failure."""
        return _core.work_done(self._handle)

    def wait(self, timeout: float | None = None) -> None:
        """Raises the work's failure, or TimedOutError after `timeout` seconds; the work goes on."""
        _core.work_wait(self._handle, milliseconds(timeout))

    def synchronize(self, timeout: float | None = None) -> None:
        """`wait`, but always on the host, even for work on a GPU."""
        Work.wait(self, timeout)

    @property
    def sender(self) -> int | None:
        """The rank whose message the first receive got, once the work has ended."""
        sender = _core.work_sender(self._handle)
        return sender if sender >= 0 else None

    def on_done(self, callback: Callable[[Error | None], object]) -> None:
        """Calls `callback` with the failure or None, on another thread, once the work has ended.

        Its collectives pair up with the other ranks' as if it had run here.
        """
        ordered = continuation(_checked(callback), self)

        def notify(error: Error | None) -> None:
            record_error(error)
            ordered(error)

        _core.work_notify(self._handle, notify)


def _name_of(callback: object) -> str:
    """The same for the same function on every rank."""
    while isinstance(callback, functools.partial):
        callback = callback.func
    name = getattr(callback, "__qualname__", type(callback).__qualname__)
    return f"{name}:{getattr(getattr(callback, '__code__', None), 'co_firstlineno', '')}"


def continuation(callback: Callable[..., object], after: Work | None) -> Callable[..., object]:
    """`callback`, for one call on any thread, with its collectives ordered as if it ran here."""
    name = _name_of(callback)
    handle = (
        _core.continuation_create(name, after._handle) if after else _core.continuation_create(name)
    )
    return functools.partial(_core.continuation_call, handle, callback)


def _checked(function: Callable[..., object]) -> Callable[..., object]:
    if not callable(function):
        raise InvalidArgumentError(f"{function!r} is not callable")
    return function


class Stream:
    """An ordered queue of functions and communication, with a thread of its own.

    An error is sticky: the stream skips its functions until `wait` has raised the error.
    """

    _lent: Any = None  # of a group's stream: the framework's object, if the framework made it

    def __init__(self, device: int = HOST, *, high_priority: bool = False) -> None:
        """Takes a stream from the pool of the host or a GPU, until it is closed or collected."""
        self._own(_core.stream_acquire(high_priority, integer(device, "device")))

    def _own(self, stream_id: int) -> None:
        self.id = stream_id
        release = weakref.finalize(self, _core.stream_release, self.id)
        # Exit handlers still wait on a device's streams, and a later one may shut the device down.
        release.atexit = self.device == HOST
        self._release: Callable[[], object] = release

    @classmethod
    def _wrap(cls, wrap: Callable[[int, int], int], device: int, handle: int, name: str) -> Stream:
        stream = cls.__new__(cls)
        stream._own(wrap(integer(device, "device"), integer(handle, name, 64)))
        return stream

    @classmethod
    def wrap_cuda(cls, device: int, cuda_stream: int) -> Stream:
        """A stream of the caller's cudaStream_t, such as `torch.cuda.Stream().cuda_stream`."""
        return cls._wrap(_core.stream_wrap_cuda, device, cuda_stream, "the CUDA stream")

    @classmethod
    def wrap_acl(cls, device: int, acl_stream: int) -> Stream:
        """A stream of the caller's aclrtStream, such as `torch.npu.Stream().npu_stream`.

        torch_npu queues kernels on the host. Read `npu_stream` again before each use of the
        wrapper, so that ACL has them.
        """
        return cls._wrap(_core.stream_wrap_acl, device, acl_stream, "the ACL stream")

    @classmethod
    def from_id(cls, stream_id: int) -> Stream:
        """The stream with that id. The object borrows it, and does not keep it alive."""
        stream = cls.__new__(cls)
        stream.id = integer(stream_id, "the id", 64)
        stream._release = lambda: None
        _core.stream_is_high_priority(stream.id)  # raises if there is none
        return stream

    @property
    def high_priority(self) -> bool:
        return _core.stream_is_high_priority(self.id)

    @property
    def device(self) -> int:
        """The number of its GPU or NPU, or -1 for the host."""
        return _core.stream_device(self.id)

    def run(self, function: Callable[[], object]) -> Work:
        """Queues `function`. An exception in it becomes a FunctionError."""
        return Work(_core.stream_run(self.id, _checked(function)))

    def record(self) -> Work:
        """A handle that ends when everything queued so far has."""
        return Work(_core.stream_record(self.id))

    def wait_for(self, work: Work) -> None:
        """Makes what is queued later wait for `work`. The caller does not wait."""
        if not isinstance(work, Work):
            raise InvalidArgumentError(f"work is {work!r}, but must be a weft.Work")
        _core.stream_wait_for(self.id, work._handle)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for everything queued so far, then raises and clears any sticky error."""
        _core.stream_wait(self.id, milliseconds(timeout))

    def close(self) -> None:
        """Gives the stream back. It first finishes what is queued."""
        self._release()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
