"""Products in bfloat16 by PyTorch's kernels for the CPU, where the rule in `_amx` chooses them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import weft
from weft.torch._amx import prefers_pytorch
from weft.torch._matmul.problems import Problem, describe, even_shares, unpack

# Up to so many rows weft's kernels keep a group: memory limits it, or unpacking costs too much.
_MOST_ROWS, _MOST_PACKED_ROWS = 3, 48


def applies_to(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.is_cpu and prefers_pytorch()


def takes(rows: int, packed: bool) -> bool:
    return rows > (_MOST_PACKED_ROWS if packed else _MOST_ROWS)


def multiply(problems: Sequence[Problem]) -> None:
    """weft's kernels compute the problems that PyTorch's do not take."""
    others = []
    for problem in problems:
        x, w, y, bias, _ = problem
        if not takes(len(x), w.ndim == 3):
            others.append(problem)
            continue
        w = unpack(w, y.shape[1]) if w.ndim == 3 else w
        if bias is None:
            torch.mm(x, w, out=y)
        elif bias.dtype == x.dtype:
            torch.addmm(bias, x, w, out=y)
        else:
            torch.mm(x, w, out=y).add_(bias)
    if others:
        describe(others).run()


def add_up(parts: Sequence[Tensor], outputs: Sequence[Tensor], group: weft.Group) -> None:
    """Sums the ranks' products: in place, or else into each rank's share of the rows."""
    for part, output in zip(parts, outputs, strict=True):
        if part.numel() == 0:
            continue
        if part is output:
            group.all_reduce(part)
        else:
            row = math.prod(part.shape[1:])
            counts = [rows * row for rows in even_shares(len(part), group.size)]
            group.reduce_scatter(part.view(-1), output.view(-1), counts=counts)
