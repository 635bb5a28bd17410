"""The usual call in inference: one x, one weight and one result, dense and on the CPU.

Reading arguments of every form takes a third as long as the product of a row by a cached weight.
This path accepts only what the general one would, and leaves every error to it.
"""

from __future__ import annotations

import itertools
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

import weft
from weft import _core
from weft.torch._amx import all_prefer_pytorch
from weft.torch._matmul import amx
from weft.torch._matmul.problems import Problem, describe_layer
from weft.torch._tensors import FLOAT_TYPES, ORDINARY, host_buffer

Layer: TypeAlias = tuple[Tensor, Tensor, list[int], Tensor]  # x, w, the groups' rows and y


def _only(given: Any) -> Any:
    return given[0] if type(given) is list and len(given) == 1 else given


def _are_plain(x: Any, w: Any) -> bool:
    """Whether C can read both in place, and PyTorch has nothing to record or to cast."""
    return bool(
        type(w) in ORDINARY
        and host_buffer(x)
        and x.ndim == 2
        and w.ndim > 1
        and w.dtype is x.dtype
        and w.dtype in FLOAT_TYPES
        and w.layout is torch.strided
        and host_buffer(w if w.is_contiguous() else w.mT)
        and not (torch.is_grad_enabled() and (x.requires_grad or w.requires_grad))
        and not torch._C._is_any_autocast_enabled()
        and forward_ad._current_level < 0
    )


def can_read(x: Tensor, panels: Tensor, bias: Tensor | None) -> bool:
    """The same for a packed weight and a bias, while gradients are off."""
    return (
        _are_plain(x, panels)
        and x.shape[1] == panels.shape[1]
        and (bias is None or (bias.dtype is x.dtype and host_buffer(bias) is not None))
    )


def _reads_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return bool(
        host_buffer(x)
        and host_buffer(weight)
        and x.dtype is weight.dtype
        and x.dtype in FLOAT_TYPES
        and x.shape[-1:] == weight.shape[1:] != (0,)
        and (
            bias is None
            or (host_buffer(bias) and bias.dtype is x.dtype and bias.shape == weight.shape[:1])
        )
        and not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
        and not amx.applies_to(x)
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by weft's kernels if the tensors are plain."""
    if not _reads_linear(x, weight, bias):
        return F.linear(x, weight, bias)
    (n, k), code = weight.shape, FLOAT_TYPES[x.dtype]
    y = x.new_empty(*x.shape[:-1], n)
    matrices = (x.data_ptr(), k, 1), (weight.data_ptr(), 1, k), (y.data_ptr(), n, 1)
    problem = x.numel() // k, k, n, *matrices, 0 if bias is None else bias.data_ptr(), False, b""
    _core.matmul(None, "", code, code, torch.get_num_threads(), [problem])
    return y


def _rows_of(group_list: Any, counts: bool) -> list[int]:
    """Empty for an unusual list."""
    entries = group_list.tolist() if type(group_list) is Tensor else group_list
    if type(entries) is not list or set(map(type, entries)) != {int}:
        return []
    rows = entries if counts else [b - a for a, b in itertools.pairwise([0, *entries])]
    return rows if min(rows) >= 0 else []


def read(
    x: Any, weight: Any, bias: Any, group_list: Any, split_item: int, group_list_type: int
) -> Layer | None:
    """With a new y. None for any other call."""
    x, w = _only(x), _only(weight)
    if bias is not None or group_list_type not in (0, 1) or not _are_plain(x, w):
        return None
    (m, k), (*groups, depth, n) = x.shape, w.shape
    if group_list is None:
        rows, fits = [m], split_item in (0, 2) and not groups
    else:
        rows = _rows_of(group_list, group_list_type == 1)
        fits = split_item == 3 and bool(rows) and groups == [len(rows)] and sum(rows) == m
    return (x, w, rows, x.new_empty(m, n)) if fits and depth == k else None


def multiply(x: Tensor, w: Tensor, rows: list[int], y: Tensor) -> Tensor:
    if amx.applies_to(x) and amx.takes(max(rows), packed=False):
        problems = map(Problem, x.split(rows), w if w.ndim == 3 else [w], y.split(rows))
        amx.multiply(list(problems))
    else:
        describe_layer(x, w, rows, y).run()
    return y


def multiply_and_all_reduce(layer: Layer, group: weft.Group) -> Tensor | None:
    """None if the general path must sum PyTorch's products."""
    x, _, _, y = layer
    if x.dtype is torch.bfloat16 and all_prefer_pytorch(group):
        return None
    describe_layer(*layer).run(group, "all_reduce")
    return y
