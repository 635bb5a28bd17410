"""From the arguments of a grouped product to a problem for each group, and running those in C."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import weft
from weft import _core
from weft.torch._matmul.operands import Operands
from weft.torch._tensors import FLOAT_TYPES


class Problem(NamedTuple):
    """y = x w + bias, all matrices. With `shares`, y holds only this rank's rows."""

    x: Tensor
    w: Tensor  # or its panels
    y: Tensor
    bias: Tensor | None = None
    shares: Sequence[int] = ()


def as_matrices(tensors: Sequence[Tensor], rows: Sequence[int]) -> Sequence[Tensor]:
    """A matrix for each group, out of one tensor for all or one for each."""
    if len(tensors) == len(rows):
        return [tensor.flatten(0, -2) for tensor in tensors]
    return tensors[0].split_with_sizes(rows)


def group_ends(rows: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On an accelerator. The host does not wait for the copy."""
    ends = list(itertools.accumulate(rows))
    on_host = torch.tensor(ends, dtype=dtype, device="cpu", pin_memory=True)
    return on_host.to(device, non_blocking=True)


def even_shares(rows: int, ranks: int) -> list[int]:
    return [rows // ranks + (rank < rows % ranks) for rank in range(ranks)]


def overlaps(start: int, count: int, shares: Sequence[int]) -> list[int]:
    """How many of `count` rows from `start` on lie in each of the consecutive `shares`."""
    ends = [min(max(end - start, 0), count) for end in itertools.accumulate(shares)]
    return [end - before for before, end in itertools.pairwise([0, *ends])]


def group_shares(operands: Operands, ranks: int) -> list[list[int]]:
    """The rows of each group that each rank gets, when each output is cut along dimension 0."""
    shapes, rows = operands.output_shapes(), operands.group_rows()
    if not operands.stacked:
        return [[n * math.prod(s[1:-1]) for n in even_shares(s[0], ranks)] for s in shapes]
    whole, starts = even_shares(shapes[0][0], ranks), itertools.accumulate(rows, initial=0)
    return [overlaps(start, count, whole) for start, count in zip(starts, rows, strict=False)]


def list_problems(
    operands: Operands, outputs: list[Tensor], scatter: weft.Group | None
) -> list[Problem]:
    rows = operands.group_rows()
    shares = group_shares(operands, scatter.size) if scatter else [[]] * len(rows)
    own_rows = [share[scatter.rank] for share in shares] if scatter else rows
    biases: Sequence[Tensor | None] = operands.biases() or [None] * len(rows)
    xs, ys = as_matrices(operands.x, rows), as_matrices(outputs, own_rows)
    return [Problem(*each) for each in zip(xs, operands.weights(), ys, biases, shares, strict=True)]


def unpack(panels: Tensor, columns: int) -> Tensor:
    return panels.transpose(-3, -2).flatten(-2)[..., :columns]


def _readable(matrix: Tensor, dense: bool = False) -> Tensor:
    """Without the strides that C takes for "dense"."""
    return matrix.contiguous() if dense or not any(matrix.stride()) else matrix


class Description(NamedTuple):
    """Problems as C takes them."""

    dtype: int
    bias_dtype: int
    problems: list[tuple[object, ...]]
    kept: object  # the tensors, of which some may be copies

    def run(self, group: weft.Group | None = None, call: str = "") -> None:
        """With a group, `call` is "all_reduce", "reduce_scatter" or, only to compare, "agree"."""
        handle = group._handle if group else None
        _core.matmul(
            handle, call, self.dtype, self.bias_dtype, torch.get_num_threads(), self.problems
        )


def describe(problems: Sequence[Problem]) -> Description:
    kept, described = [], []
    for x, w, y, bias, shares in problems:
        packed = w.ndim == 3
        matrices = _readable(x), _readable(w, packed), y
        dense_bias = bias if bias is None else _readable(bias, True)
        kept.append((matrices, dense_bias))
        described.append(
            (
                *x.shape,
                y.shape[1],
                *[(matrix.data_ptr(), *matrix.stride()[-2:]) for matrix in matrices],
                0 if dense_bias is None else dense_bias.data_ptr(),
                packed,
                array("q", shares).tobytes() if shares else b"",
            )
        )
    first = problems[0]
    bias_dtype = 0 if first.bias is None else FLOAT_TYPES[first.bias.dtype]
    return Description(FLOAT_TYPES[first.x.dtype], bias_dtype, described, kept)


def is_expert_layer(operands: Operands) -> bool:
    """One x, one weight, one output, and no bias."""
    has_one_x = bool(operands.group_list)
    return has_one_x and operands.stacked and operands.has_one_weight() and not operands.bias


def describe_layer(x: Tensor, w: Tensor, rows: Sequence[int], y: Tensor) -> Description:
    """By arithmetic: in decoding, making a view for each group would take a tenth of the time.

    `w` is [groups, k, n], or packed, or [k, n] for one group.
    """
    width, k, n, packed = x.element_size(), x.shape[1], y.shape[1], w.ndim == 4
    x_at, w_at, y_at = x.data_ptr(), w.data_ptr(), y.data_ptr()
    x_strides, w_strides, y_strides = x.stride(), w.stride(), y.stride()
    described: list[tuple[object, ...]] = []
    for m in rows:
        matrices = (x_at, *x_strides), (w_at, *w_strides[-2:]), (y_at, *y_strides)
        described.append((m, k, n, *matrices, 0, packed, b""))
        x_at += m * x_strides[0] * width
        w_at += w_strides[0] * width
        y_at += m * y_strides[0] * width
    return Description(FLOAT_TYPES[x.dtype], 0, described, (x, w, y))


def describe_expert_layer(operands: Operands, y: Tensor) -> Description:
    w = operands.weight[0]
    w = _readable(w, bool(operands.packed_columns) or not any(w.stride()[1:]))
    return describe_layer(_readable(operands.x[0]), w, operands.group_rows(), y)
