"""Collectives, sends and streams on NumPy arrays. `weft.torch` adds PyTorch."""

from weft import _core
from weft._calls import Recv, Send
from weft._core import isa
from weft._device import hccl_version, nccl_version
from weft._errors import (
    AbortedError,
    Error,
    ForkedError,
    FunctionError,
    InvalidArgumentError,
    MismatchError,
    OperatingSystemError,
    PeerLostError,
    RefusedError,
    ResourceError,
    TimedOutError,
)
from weft._groups import Counters, Group, Mesh, synchronize
from weft._streams import Stream, Work
from weft._trace import trace_span, trace_write

__all__ = [
    "AbortedError",
    "Counters",
    "Error",
    "ForkedError",
    "FunctionError",
    "Group",
    "InvalidArgumentError",
    "Mesh",
    "MismatchError",
    "OperatingSystemError",
    "PeerLostError",
    "Recv",
    "RefusedError",
    "ResourceError",
    "Send",
    "Stream",
    "TimedOutError",
    "Work",
    "hccl_version",
    "isa",
    "nccl_version",
    "synchronize",
    "trace_span",
    "trace_write",
]
__version__ = _core.version()
