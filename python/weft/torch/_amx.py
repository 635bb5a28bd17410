"""When PyTorch's kernels do the work in bfloat16 on the CPU: they use AMX, and weft's do not."""

from __future__ import annotations

import weft
from weft import _core


def prefers_pytorch() -> bool:
    """On this rank."""
    return _core.bfloat16_kernels(None) == "pytorch"


def all_prefer_pytorch(group: weft.Group) -> bool:
    """The two kinds of kernels communicate differently, so a group's ranks must use the same."""
    return _core.bfloat16_kernels(group._handle) == "pytorch"
