"""An exception for each status of the C library, and a record of those that have been raised."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Generator


class Error(RuntimeError):
    """Any failure of weft's."""


class InvalidArgumentError(Error, ValueError):
    """This rank passed a bad argument or setting. The group still works."""


class RefusedError(Error):
    """Another rank could not make the call. The group still works."""


class MismatchError(Error):
    """The ranks disagree about the call. The group still works."""


class PeerLostError(Error):
    """A rank died, exited or closed its group, which is now broken."""


class TimedOutError(Error):
    """A deadline passed. If it was the group's, the group is broken."""


class AbortedError(Error):
    """A rank aborted the group, or was interrupted in a call on it."""


class ResourceError(Error):
    """Memory, descriptors or threads ran out, or a limit was reached."""


class OperatingSystemError(Error):
    """The operating system, a store, CUDA or NCCL failed in some other way."""


class ForkedError(Error):
    """The object belongs to the parent of this process."""


class FunctionError(Error):
    """A function on a stream raised an exception."""


_BY_STATUS: dict[str, type[Error]] = {
    "invalid": InvalidArgumentError,
    "refused": RefusedError,
    "mismatch": MismatchError,
    "peer_lost": PeerLostError,
    "timeout": TimedOutError,
    "aborted": AbortedError,
    "interrupted": AbortedError,
    "resource": ResourceError,
    "system": OperatingSystemError,
    "forked": ForkedError,
    "function": FunctionError,
}

for _class in (Error, *_BY_STATUS.values()):
    _class.__module__ = "weft"


class _Thread(threading.local):
    records = True


_thread = _Thread()
_raised: deque[tuple[float, str]] = deque(maxlen=1024)


def make_error(status: str, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)


def record_error(error: Error | None) -> None:
    """Notes that the program gets `error`."""
    if error and _thread.records:
        _raised.append((time.monotonic(), str(error)))


@contextlib.contextmanager
def unrecorded() -> Generator[None]:
    """For errors that weft catches itself, so that the program has not been told of them."""
    outer, _thread.records = _thread.records, False
    try:
        yield
    finally:
        _thread.records = outer


def was_raised(cause: Error, since: float) -> bool:
    """Every error of a broken group quotes the first cause, but may cut a long one short."""
    start = str(cause)[:256]
    return any(when >= since and start in message for when, message in _raised.copy())
