"""When PyTorch's kernels do the work in bfloat16 on the CPU: they use AMX, and weft's do not."""

from __future__ import annotations

import functools
import os
from weakref import WeakKeyDictionary

import numpy as np
import torch

import weft
from weft import _core

_VARIABLE = "WEFT_BFLOAT16_KERNELS"

_groups: WeakKeyDictionary[weft.Group, bool] = WeakKeyDictionary()


def _pytorch_uses_amx() -> bool:
    """Linux must grant a process the tiles, which `_init_amx` asks for."""
    return bool(
        torch.backends.mkldnn.is_available()
        and torch.cpu._is_amx_tile_supported()
        and torch.cpu._init_amx()
    )


@functools.cache
def prefers_pytorch() -> bool:
    """On this rank."""
    choice = os.environ.get(_VARIABLE) or None
    if choice not in (None, "weft", "pytorch"):
        raise weft.InvalidArgumentError(f'{_VARIABLE} is "{choice}", but must be weft or pytorch')
    return _pytorch_uses_amx() if choice is None else choice == "pytorch"


def all_prefer_pytorch(group: weft.Group) -> bool:
    """The two kinds of kernels communicate differently. The first call is a collective."""
    if group not in _groups:
        with group._refusing("all_reduce"):
            vote = np.array([prefers_pytorch()], np.uint8)
        # The type's name keeps the vote from pairing with a caller's all-reduce.
        named = _core.dtype_named(_core.DTYPES["uint8"], "a first vote on the bfloat16 kernels")
        buffer = (vote.ctypes.data, 1, named)
        _core.collective(
            group._handle, "all_reduce", buffer, buffer, _core.OPS["min"], 0, b"", None, None
        )
        _groups[group] = bool(vote[0])
    return _groups[group]
