"""An exception for each status of the C library."""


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


def make_error(status: str, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
