"""Each token's loss and the gradients, a tile of tokens at a time: in C, or by PyTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from weft import _core
from weft.torch._matmul import amx
from weft.torch._tensors import FLOAT_TYPES

# A tile's logits are about as large as the weight's gradient, which each tile adds to.
_LEAST_TOKENS, _FEATURES_A_TOKEN = 256, 2
# In float16 it lifts small probabilities out of the subnormal numbers, and no product overflows.
_GREATEST_FACTOR = 16


class Problem(NamedTuple):
    """The logits are `scale` (hidden weight^T + bias), under the `softcap` unless that is 0."""

    hidden: Tensor  # [tokens, features]
    weight: Tensor  # [classes, features], of the same type
    bias: Tensor | None
    labels: Tensor  # [tokens]; negative where a token is ignored
    scale: float
    softcap: float


class Results(NamedTuple):
    losses: Tensor
    gradients: list[Tensor | None]  # of hidden, weight and bias


def _matrix(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride()


def _in_c(problem: Problem, grad_losses: Tensor | None, results: Results) -> None:
    # C takes strides of 0 for dense rows.
    hidden, weight = (each if any(each.stride()) else each.contiguous() for each in problem[:2])
    vectors = problem.bias, problem.labels, results.losses, grad_losses, *results.gradients
    dense = [each if each is None else each.contiguous() for each in vectors]
    arguments = (
        (*hidden.shape, len(weight)),
        _matrix(hidden),
        _matrix(weight),
        tuple(0 if each is None else each.data_ptr() for each in dense),
        problem.scale,
        problem.softcap,
        FLOAT_TYPES[hidden.dtype],
        torch.get_num_threads(),
    )
    workspace = hidden.new_empty(_core.linear_cross_entropy(*arguments, 0), dtype=torch.uint8)
    _core.linear_cross_entropy(*arguments, workspace.data_ptr())


def _logits(problem: Problem, hidden: Tensor, dtype: torch.dtype) -> Tensor:
    logits = (hidden @ problem.weight.T).to(dtype)
    if problem.bias is not None:
        logits += problem.bias
    if problem.softcap:
        return logits.mul_(problem.scale / problem.softcap).tanh_().mul_(problem.softcap)
    return logits if problem.scale == 1 else logits.mul_(problem.scale)


def _add_tile(problem: Problem, tokens: Tensor, factors: Tensor, results: Results) -> None:
    hidden, labels = problem.hidden.index_select(0, tokens), problem.labels[tokens, None]
    logits = _logits(problem, hidden, factors.dtype)
    slopes = (logits / problem.softcap).square_().neg_().add_(1) if problem.softcap else None
    label_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, labels)
    sums = logits.exp_().sum(1, keepdim=True)
    results.losses.index_copy_(0, tokens, (sums.log() - label_logits)[:, 0])
    grad_hidden, grad_weight, grad_bias = results.gradients
    if all(each is None for each in results.gradients):
        return
    gradient = logits.scatter_add_(1, labels, -sums).mul_(factors[tokens, None] / sums)
    gradient = gradient if slopes is None else gradient.mul_(slopes)
    if grad_bias is not None:
        grad_bias += gradient.sum(0)
    gradient = gradient.to(hidden.dtype)
    del logits, slopes
    if grad_hidden is not None:
        grad_hidden.index_copy_(0, tokens, (gradient @ problem.weight).to(grad_hidden.dtype))
    if grad_weight is not None and grad_weight.dtype == hidden.dtype:
        grad_weight.addmm_(gradient.T, hidden)
    elif grad_weight is not None:
        grad_weight += gradient.T @ hidden


def _in_pytorch(problem: Problem, grad_losses: Tensor | None, results: Results) -> None:
    gradients = [each.zero_() for each in results.gradients if each is not None]
    results.losses.zero_()
    if not len(tokens := (problem.labels >= 0).nonzero()[:, 0]):
        return
    factors = torch.ones_like(results.losses) if grad_losses is None else grad_losses
    unit = factors[tokens].abs().amax().clamp(min=1e-30) / _GREATEST_FACTOR
    factors = factors / unit
    for tile in tokens.split(max(_LEAST_TOKENS, problem.weight.shape[1] // _FEATURES_A_TOKEN)):
        _add_tile(problem, tile, factors, results)
    for each in gradients:
        each.mul_(unit * problem.scale)


def compute(problem: Problem, wanted: tuple[bool, ...], grad_losses: Tensor | None) -> Results:
    """The `wanted` gradients are those of the sum of `grad_losses`, or ones, times the losses.

    All results are float32, or float64 for inputs of that type.
    """
    hidden, dtype = problem.hidden, torch.promote_types(problem.hidden.dtype, torch.float32)
    shapes = hidden.shape, problem.weight.shape, problem.weight.shape[:1]
    gradients = [
        hidden.new_empty(shape, dtype=dtype) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    ]
    results = Results(hidden.new_empty(len(hidden), dtype=dtype), gradients)
    if problem.bias is not None:
        problem = problem._replace(bias=problem.bias.to(dtype))
    has_kernels = hidden.is_cpu and hidden.dtype in FLOAT_TYPES and not amx.applies_to(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        (_in_c if has_kernels else _in_pytorch)(problem, grad_losses, results)
    return results
