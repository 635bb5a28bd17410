"""Tensors as buffers. Importing this lets any weft.Group take them."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from weft import _core
from weft._arguments import DESCRIBERS, Buffer, element_type
from weft._errors import InvalidArgumentError
from weft._gpu import CurrentStreams
from weft._groups import Group

# What attention and matrix products compute in, with C's codes.
FLOAT_TYPES = {
    getattr(torch, name): _core.DTYPES[name] for name in ("float32", "bfloat16", "float16")
}


@cache
def _element_type(dtype: torch.dtype) -> tuple[int, int]:
    return element_type(str(dtype).removeprefix("torch."), dtype.itemsize)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory, read in order, is its elements."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def check_dense(tensor: Tensor, name: str) -> None:
    if not tensor.is_cpu and not tensor.is_cuda:
        raise InvalidArgumentError(f"{name} is on {tensor.device}, but must be on the CPU or CUDA")
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(f"{name} is {tensor.layout}, but must be dense")


def _describe(tensor: Tensor, name: str, _written: bool) -> tuple[Buffer, int]:
    check_dense(tensor, name)
    if not is_plain(tensor):
        raise InvalidArgumentError(
            f"{name} has strides {tensor.stride()} or a lazy sign, but must be contiguous"
        )
    code, parts = _element_type(tensor.dtype)
    return (tensor.data_ptr(), tensor.numel() * parts, code), parts


def _current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


DESCRIBERS[Tensor] = _describe
CurrentStreams.find = _current_stream


def all_gather_rows(group: Group, own: Tensor, rows: list[int]) -> Tensor:
    """Joins the ranks' tensors along dimension 0, where rank i has `rows[i]`."""
    whole = own.new_empty((sum(rows), *own.shape[1:]))
    group.all_gather(own.contiguous(), whole, [count * math.prod(own.shape[1:]) for count in rows])
    return whole
