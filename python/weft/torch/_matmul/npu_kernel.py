"""torch_npu's grouped product, which multiplies many groups in one launch.

It adds in float32, but its results have the type of its operands.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from weft.torch import _device
from weft.torch._matmul import portable
from weft.torch._matmul.problems import Problem, group_ends

_MOST_GROUPS, _MOST_TENSORS, _MOST_COLUMNS = 1024, 128, 65535
_SEPARATE, _ROWS_SPLIT, _DEPTH_SPLIT = -1, 0, 2  # values of `group_type`
_ONE_OUTPUT = 3  # of `split_item`
# A weight with more elements is widened one group at a time, to bound the copy.
_MOST_WIDENED = 1 << 26


def _is_dense(matrix: Tensor) -> bool:
    """By rows. The operator would take a single column for a transposed row."""
    rows, columns = matrix.shape[-2:]
    strides = (rows * columns, columns, 1)[-matrix.ndim :]
    return rows > 0 and 1 < columns <= _MOST_COLUMNS and matrix.stride() == strides


def _takes_groups(x: Tensor, groups: int) -> bool:
    # A graph's replay would read the groups' ends from host memory that has been reused.
    return _is_dense(x) and groups <= _MOST_GROUPS and not _device.is_capturing()


def _launch(xs: list[Tensor], weights: list[Tensor], **options: object) -> list[Tensor]:
    results: list[Tensor] = torch.ops.npu.npu_grouped_matmul(xs, weights, **options)
    return results


def _multiply_groups(a: Tensor, b: Tensor, rows: Sequence[int], group_type: int) -> Tensor:
    ends = group_ends(rows, torch.int64, a.device)
    return _launch([a], [b], group_list=ends, split_item=_ONE_OUTPUT, group_type=group_type)[0]


def takes(x: Tensor, weight: Tensor) -> bool:
    """Whether it can multiply the rows of x, [rows, k], by their groups' [groups, k, n] weight."""
    return (_is_dense(weight) or _is_dense(weight.mT)) and _takes_groups(x, len(weight))


def multiply(x: Tensor, weight: Tensor, rows: Sequence[int]) -> Tensor:
    return _multiply_groups(x, weight, rows, _ROWS_SPLIT)


def multiply_in_float32(x: Tensor, weight: Tensor, rows: Sequence[int]) -> Tensor | None:
    """Products that are not yet rounded, for a sum over ranks. None if it cannot give them."""
    if not takes(x, weight) or (x.dtype != torch.float32 and weight.numel() > _MOST_WIDENED):
        return None
    x, weight = x.float(), weight.float()
    return multiply(x, weight, rows) if takes(x, weight) else None


def takes_weight_gradient(x: Tensor, grad: Tensor, weight: Tensor) -> bool:
    return takes(x, weight) and _is_dense(grad)


def weight_gradient(x: Tensor, grad: Tensor, weight: Tensor, rows: Sequence[int]) -> Tensor:
    """With the strides of `weight`."""
    if _is_dense(weight):
        result = _multiply_groups(x.T, grad, rows, _DEPTH_SPLIT)
    else:
        result = _multiply_groups(grad.T, x, rows, _DEPTH_SPLIT).mT
    for group, count in enumerate(rows):
        if count == 0:  # the operator leaves its result unwritten
            result[group].zero_()
    return result


def _takes_in_list(problem: Problem) -> bool:
    """Lists hold no float32. A bias must be float16 beside float16, and float32 beside bfloat16."""
    x, w, _, bias, _ = problem
    has_its_bias = bias is None or bias.dtype == x.dtype or x.dtype == torch.bfloat16
    is_dense = w.ndim == 2 and _is_dense(x) and (_is_dense(w) or _is_dense(w.T))
    return x.dtype != torch.float32 and has_its_bias and is_dense


def _multiply_list(problems: Sequence[Problem]) -> None:
    xs = [each.x for each in problems]
    bias_type = torch.float32 if xs[0].dtype == torch.bfloat16 else xs[0].dtype
    biases = [each.bias.to(bias_type) for each in problems if each.bias is not None]
    results = _launch(xs, [each.w for each in problems], bias=biases or None, group_type=_SEPARATE)
    for problem, result in zip(problems, results, strict=True):
        problem.y.copy_(result)


def multiply_problems(problems: Sequence[Problem]) -> None:
    """In one list, all weights are transposed or none, and all groups have a bias or none."""
    lists: dict[tuple[bool, bool], list[Problem]] = defaultdict(list)
    for problem in problems:
        if _takes_in_list(problem):
            lists[_is_dense(problem.w), problem.bias is None].append(problem)
        else:
            portable.multiply([problem])
    for alike in lists.values():
        for start in range(0, len(alike), _MOST_TENSORS):
            _multiply_list(alike[start : start + _MOST_TENSORS])
