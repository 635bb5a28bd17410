"""PyTorch's grouped product on CUDA, which multiplies all groups in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from weft.torch import _device
from weft.torch._matmul.problems import group_ends

_ALIGNMENT = 16  # bytes, of every row that it loads or stores
_MOST_GROUPS = 1023
# On other GPUs, and for other types, PyTorch loops over the groups and waits for the device.
_ARCHITECTURES = 9, 10


def takes(x: Tensor, weight: Tensor) -> bool:
    """Whether it can multiply the rows of x, [rows, k], by their groups' [groups, k, n] weight."""
    groups, k, n = weight.shape
    return (
        x.is_cuda
        and x.dtype == torch.bfloat16
        and min(len(x), k, n) > 0
        and groups <= _MOST_GROUPS
        and x.stride() == (k, 1)
        and weight.stride() in ((k * n, n, 1), (k * n, 1, k))
        and all(each % _ALIGNMENT == 0 for each in (2 * k, 2 * n, x.data_ptr(), weight.data_ptr()))
        and _device.architecture(x.device) in _ARCHITECTURES
        # A graph's replay would read the groups' ends from host memory that has been reused.
        and not _device.is_capturing()
    )


def multiply(x: Tensor, weight: Tensor, rows: Sequence[int]) -> Tensor:
    return torch._grouped_mm(x, weight, group_ends(rows, torch.int32, x.device))
