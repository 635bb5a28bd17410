"""PyTorch's accelerator: CUDA, or Ascend's NPUs once torch_npu has been imported.

Only this package names `torch.cuda` and `torch.npu`. The choice is made at each use, since
torch_npu may be imported after weft.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from weft.torch._device.accelerator import Accelerator
from weft.torch._device.cuda import (
    Cuda,
    architecture,
    can_use_cudnn_attention,
    can_use_fused_attention,
)
from weft.torch._device.npu import Npu, has_private_format, in_plain_format, is_npu, torch_npu

__all__ = [
    "TYPES",
    "accelerator",
    "architecture",
    "can_use_cudnn_attention",
    "can_use_fused_attention",
    "has_private_format",
    "holds",
    "in_plain_format",
    "is_capturing",
    "is_npu",
    "module",
    "torch_npu",
]

TYPES = Cuda.type, Npu.type  # as in `torch.device`

_cuda, _npu = Cuda(), functools.cache(Npu)


def accelerator() -> Accelerator:
    """torch_npu refuses to load beside another accelerator, so a process has only one."""
    return _npu() if "npu" in vars(torch) else _cuda


def module() -> Any:
    """`torch.cuda` or `torch.npu`, which have the same functions for memory, events and seeds."""
    return accelerator().module


def holds(tensor: object) -> bool:
    """Whether `tensor` is a tensor on an accelerator."""
    return isinstance(tensor, Tensor) and not tensor.is_cpu and tensor.device.type in TYPES


def is_capturing() -> bool:
    """Whether the current stream is being captured into a graph."""
    return bool(module().is_current_stream_capturing())
