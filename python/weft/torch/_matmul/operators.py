"""Grouped products as registered operators, with shapes and gradients, so that they compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import weft
from weft.torch import _device
from weft.torch._amx import all_prefer_pytorch
from weft.torch._groups import named, rank_and_size_in, weft_group
from weft.torch._matmul import amx, grouped_kernel, npu_kernel, portable
from weft.torch._matmul.operands import Operands, host_values
from weft.torch._matmul.problems import (
    Problem,
    as_matrices,
    describe,
    describe_expert_layer,
    even_shares,
    is_expert_layer,
    list_problems,
    unpack,
)
from weft.torch._support import keep_in_order
from weft.torch._tensors import all_gather_rows

_OPERANDS = (
    "Tensor[] x, Tensor[] weight, Tensor[] bias, SymInt[] group_list, bool counts, bool stacked, "
    "SymInt[] packed_columns"
)


def runs_in_c(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _new_outputs(operands: Operands, rank: int = 0, ranks: int = 1) -> list[Tensor]:
    like = operands.x[0] if operands.x else torch.empty(0)
    return [
        like.new_empty(((rows + ranks - 1 - rank) // ranks, *rest))
        for rows, *rest in operands.output_shapes()
    ]


def _multiply(problems: Sequence[Problem]) -> None:
    if problems and _device.is_npu(problems[0].x):
        npu_kernel.multiply_problems(problems)
    elif not problems or not runs_in_c(problems[0].x):
        portable.multiply(problems)
    elif amx.applies_to(problems[0].x):
        amx.multiply(problems)
    else:
        describe(problems).run()


def _multiply_into(outputs: list[Tensor], operands: Operands) -> None:
    x, packed = operands.x[0], bool(operands.packed_columns)
    uses_amx = amx.applies_to(x) and amx.takes(max(operands.group_rows()), packed)
    if runs_in_c(x) and not uses_amx and is_expert_layer(operands):
        describe_expert_layer(operands, outputs[0]).run()
    else:
        _multiply(list_problems(operands, outputs, None))


def _expert_weight(operands: Operands) -> Tensor | None:
    """The one [groups, k, n] weight of an expert layer, unless it is packed."""
    return operands.weight[0] if is_expert_layer(operands) and not operands.packed_columns else None


def _in_one_launch(x: Tensor, weight: Tensor) -> Callable[..., Tensor] | None:
    """The device's grouped product, if that takes this expert layer."""
    if _device.is_npu(x):
        return npu_kernel.multiply if npu_kernel.takes(x, weight) else None
    return grouped_kernel.multiply if grouped_kernel.takes(x, weight) else None


def _portable_sum(operands: Operands, problems: Sequence[Problem]) -> portable.Sum:
    x, weight = operands.x[0], _expert_weight(operands)
    if weight is None or not _device.is_npu(x):
        return portable.Sum(problems)
    return portable.Sum(problems, npu_kernel.multiply_in_float32(x, weight, operands.group_rows()))


def multiply(operands: Operands) -> list[Tensor]:
    try:
        operands = operands.converted(host_values)
        operands.check()
    except weft.InvalidArgumentError as error:
        raise weft.InvalidArgumentError(f"grouped_matmul: {error}") from None
    weight = _expert_weight(operands)
    if weight is not None and (launch := _in_one_launch(operands.x[0], weight)):
        return [launch(operands.x[0], weight, operands.group_rows())]
    outputs = _new_outputs(operands)
    _multiply_into(outputs, operands)
    return outputs


def multiply_and_sum(operands: Operands, reduction: str, group: weft.Group) -> list[Tensor]:
    scatters = reduction == "reduce_scatter"
    parts = None
    with group._refusing(f"grouped_matmul_{reduction}"):
        operands = operands.converted(host_values)
        operands.check()
        outputs = _new_outputs(operands, *((group.rank, group.size) if scatters else ()))
        in_c, elsewhere = runs_in_c(operands.x[0]), None
        if in_c and not scatters and is_expert_layer(operands):
            description = describe_expert_layer(operands, outputs[0])
        else:
            problems = list_problems(operands, outputs, group if scatters else None)
            description = describe(problems)
            elsewhere = None if in_c else _portable_sum(operands, problems)
        if in_c and operands.x[0].dtype is torch.bfloat16 and all_prefer_pytorch(group):
            parts = _new_outputs(operands) if scatters else outputs
            _multiply_into(parts, operands._replace(bias=[]) if group.rank else operands)
    description.run(group, "agree" if elsewhere or parts else reduction)
    if elsewhere:
        elsewhere.run(group)
    elif parts:
        amx.add_up(parts, outputs, group)
    return outputs


@torch.library.custom_op(
    "weft::grouped_matmul", mutates_args=(), schema=f"({_OPERANDS}) -> Tensor[]"
)
def local_operator(*operands: Any) -> list[Tensor]:
    return multiply(Operands(*operands))


@torch.library.custom_op(
    "weft::grouped_matmul_sum",
    mutates_args=(),
    schema=f"({_OPERANDS}, str reduction, str group_name) -> Tensor[]",
)
def sum_operator(*arguments: Any) -> list[Tensor]:
    *operands, reduction, group_name = arguments
    return multiply_and_sum(Operands(*operands), reduction, weft_group(named(group_name)))


def _sum_shapes(*arguments: Any) -> list[Tensor]:
    *operands, reduction, group_name = arguments
    rank_and_size = rank_and_size_in(named(group_name)) if reduction == "reduce_scatter" else ()
    return _new_outputs(Operands(*operands), *rank_and_size)


@torch.library.custom_op("weft::gather_shares", mutates_args=())
def _gather_shares(share: Tensor, rows: int, group_name: str) -> Tensor:
    group = weft_group(named(group_name))
    return all_gather_rows(group, share, even_shares(rows, group.size))


def _new_gradients(operands: Operands, wanted: list[bool]) -> list[list[Tensor]]:
    """For x, the weights and the biases. A weight's has the weight's own order in memory."""
    return [
        [x.new_empty(x.shape) for x in operands.x if wanted[0]],
        [torch.empty_like(w) for w in operands.weight if wanted[1]],
        [bias.new_empty(bias.shape) for bias in operands.bias if wanted[2]],
    ]


def _gradient_shapes(*arguments: Any) -> list[Tensor]:
    *operands, _, wanted = arguments
    return [grad for kind in _new_gradients(Operands(*operands), wanted) for grad in kind]


def _weight_problem(x: Tensor, grad: Tensor, to: Tensor) -> Problem:
    """Products are fastest into dense rows."""
    return Problem(x.T, grad, to) if to.stride(1) == 1 else Problem(grad.T, x, to.T)


@torch.library.custom_op(
    "weft::grouped_matmul_backward",
    mutates_args=(),
    schema=f"({_OPERANDS}, Tensor[] grad_outputs, bool[] wanted) -> Tensor[]",
)
def _backward_operator(*arguments: Any) -> list[Tensor]:
    *given, grad_outputs, wanted = arguments
    operands = Operands(*given).converted(host_values)
    grad_outputs = [host_values(grad, "a gradient") for grad in grad_outputs]
    operands.check()
    if [grad.shape for grad in grad_outputs] != operands.output_shapes() or any(
        (grad.dtype, grad.device) != (operands.x[0].dtype, operands.x[0].device)
        for grad in grad_outputs
    ):
        raise weft.InvalidArgumentError("grouped_matmul: the gradients must be like the outputs")
    rows = operands.group_rows()
    grads = as_matrices(grad_outputs, rows)
    grad_x, grad_weight, grad_bias = _new_gradients(operands, wanted)
    results = operands._replace(weight=grad_weight, bias=grad_bias)

    problems: list[Problem] = []
    x, weight, grad_y = operands.x[0], _expert_weight(operands), grad_outputs[0]
    if grad_x and weight is not None and (launch := _in_one_launch(grad_y, weight.mT)):
        grad_x.clear()  # first, so that its memory serves the result
        grad_x.append(launch(grad_y, weight.mT, rows))
    elif grad_x:
        weights = operands.weights()
        if operands.packed_columns:
            weights = list(map(unpack, weights, operands.group_columns()))
        problems += map(Problem, grads, [w.T for w in weights], as_matrices(grad_x, rows))
    on_npu = bool(grad_weight) and _device.is_npu(x)
    if on_npu and weight is not None and npu_kernel.takes_weight_gradient(x, grad_y, weight):
        grad_weight.clear()
        grad_weight.append(npu_kernel.weight_gradient(x, grad_y, weight, rows))
    elif grad_weight:
        problems += map(_weight_problem, as_matrices(operands.x, rows), grads, results.weights())
    _multiply(problems)
    for grad, to in zip(grads, results.biases(), strict=False):
        to.copy_(grad.sum(0, dtype=torch.float32))
    return [*grad_x, *grad_weight, *grad_bias]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, weight, bias, *ctx.others = inputs
    ctx.lengths = len(x), len(weight), len(bias)
    ctx.save_for_backward(*x, *weight, *bias)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    """The ranks hold the same loss after an all-reduce, and parts of it after a reduce-scatter."""
    saved = iter(ctx.saved_tensors)
    x, weight, bias = [[next(saved) for _ in range(length)] for length in ctx.lengths]
    operands = Operands(x, weight, bias, *ctx.others[:4])
    if ctx.others[4:5] == ["reduce_scatter"]:
        shapes, name = operands.output_shapes(), ctx.others[5]
        grads = [_gather_shares(g, s[0], name) for g, s in zip(grads, shapes, strict=True)]

    wanted = [any(kind) for kind in ctx.needs_input_grad[:3]]
    if wanted[1] and operands.packed_columns:
        raise weft.InvalidArgumentError("grouped_matmul: a packed weight has no gradient")
    results = iter(_backward_operator(*operands, grads, wanted))
    return (
        *[
            [next(results) if want else None for _ in kind]
            for kind, want in zip((x, weight, bias), wanted, strict=True)
        ],
        *[[] if other == [] else None for other in ctx.others],
    )


keep_in_order(sum_operator)
keep_in_order(_gather_shares)
local_operator.register_fake(lambda *operands: _new_outputs(Operands(*operands)))
sum_operator.register_fake(_sum_shapes)
_gather_shares.register_fake(lambda share, rows, _: share.new_empty((rows, *share.shape[1:])))
_backward_operator.register_fake(_gradient_shapes)
local_operator.register_autograd(_backward, setup_context=_save)
sum_operator.register_autograd(_backward, setup_context=_save)
