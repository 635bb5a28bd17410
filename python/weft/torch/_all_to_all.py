"""All-to-all as registered operators, with shapes and gradients, so that they compile."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from weft import InvalidArgumentError
from weft._arguments import count_matrix, integer
from weft._calls import Calls
from weft.torch._c10d.call import Call
from weft.torch._c10d.dispatch import is_intercepted, refusing_undispatched
from weft.torch._c10d.work import TorchWork
from weft.torch._groups import AnyGroup, name_of, named, rank_and_size_in, weft_group
from weft.torch._support import keep_in_order
from weft.torch._tensors import check_no_tangent, host_buffer, values_of


@torch.library.custom_op("weft::all_to_all", mutates_args=())
def _all_to_all(
    input: Tensor, output_splits: list[int], input_splits: list[int], group_name: str
) -> Tensor:
    group = weft_group(named(group_name))
    with Call(group, "all_to_all", asynchronous=False) as call:
        input = call.read(input)
        if input.ndim == 0 or sum(input_splits) != len(input) or min(output_splits, default=0) < 0:
            raise ValueError(
                f"the input's shape is {list(input.shape)}, which does not fit the splits "
                f"{input_splits} and {output_splits}"
            )
        output = _all_to_all_shape(input, output_splits, input_splits, group_name)
        row = math.prod(input.shape[1:])
        sent, received = [n * row for n in input_splits], [n * row for n in output_splits]
        call.start(Calls.all_to_all, input, output, sent, received)
    return output


def _all_to_all_shape(
    input: Tensor, output_splits: list[int], _input_splits: list[int], _group_name: str
) -> Tensor:
    return input.new_empty((sum(output_splits), *input.shape[1:]))


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _all_to_all_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    output_splits, input_splits, group_name = ctx.arguments
    return _all_to_all(grad, input_splits, output_splits, group_name), None, None, None


keep_in_order(_all_to_all)
_all_to_all.register_fake(_all_to_all_shape)
_all_to_all.register_autograd(_all_to_all_backward, setup_context=_keep_arguments)


def all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: AnyGroup = None,
) -> Tensor:
    """`all_to_all_single` that returns its output, and has a gradient. Splits count rows."""
    if torch.compiler.is_compiling():
        return _call_all_to_all(input, output_split_sizes, input_split_sizes, group)
    with refusing_undispatched(weft_group(group), "all_to_all", input):
        if not isinstance(input, Tensor):
            raise InvalidArgumentError(f"input is a {type(input).__name__}, but must be a tensor")
        check_no_tangent(input)
        for split in (*(output_split_sizes or ()), *(input_split_sizes or ())):
            integer(split, "a split size", 64)
        return _call_all_to_all(input, output_split_sizes, input_split_sizes, group)


def _call_all_to_all(
    input: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: AnyGroup,
) -> Tensor:
    _, size = rank_and_size_in(group)
    even = [(input.shape[0] if input.ndim else 0) // size] * size
    output: Tensor = _all_to_all(
        input,
        list(even if output_split_sizes is None else output_split_sizes),
        list(even if input_split_sizes is None else input_split_sizes),
        name_of(group),
    )
    return output


@torch.library.custom_op("weft::all_to_all_vc", mutates_args=())
def _all_to_all_vc(
    output: Tensor, input: Tensor, matrix: list[int], rank: int, group_name: str
) -> Tensor:
    """What `output` becomes. `matrix` is flat."""
    size, group = math.isqrt(len(matrix)), weft_group(named(group_name))
    with Call(group, "all_to_all_vc", asynchronous=False) as call:
        input, result = call.read(input), call.copy_of(values_of(output, "output", lazy=True))
        rows = [matrix[i * size : (i + 1) * size] for i in range(size)]
        call.start(Calls.all_to_all_vc, input, result, rows)
    return result


def _all_to_all_vc_shape(output: Tensor, *_: Any) -> Tensor:
    return output.new_empty(output.shape)


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.input_shape, ctx.arguments = inputs[1].shape, inputs[2:]


def _all_to_all_vc_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    matrix, rank, group_name = ctx.arguments
    size = math.isqrt(len(matrix))
    transposed = [count for column in range(size) for count in matrix[column::size]]
    grad_input = _all_to_all_vc(grad.new_zeros(ctx.input_shape), grad, transposed, rank, group_name)
    received = sum(matrix[rank::size])
    grad_of_tail = torch.cat([grad.new_zeros(received), grad.reshape(-1)[received:]]).view(
        grad.shape
    )
    return grad_of_tail, grad_input, None, None, None


keep_in_order(_all_to_all_vc)
_all_to_all_vc.register_fake(_all_to_all_vc_shape)
_all_to_all_vc.register_autograd(_all_to_all_vc_backward, setup_context=_keep_matrix)


def _needs_operator(output: Any, input: Any) -> bool:
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:  # to refuse a tangent
        return True
    return (
        torch.is_grad_enabled()
        and isinstance(input, Tensor)
        and isinstance(output, Tensor)
        and input.requires_grad
    )


def all_to_all_vc(
    output: Tensor, input: Tensor, matrix: Any, group: AnyGroup = None, async_op: bool = False
) -> TorchWork | None:
    """Rank i sends `matrix[i][j]` elements to rank j, packed by rank. All pass the same matrix.

    If `input` requires a gradient, `output` gets one, and the call has ended when it returns.
    Under `torch.compile` the matrix is nested lists.
    """
    if not _needs_operator(output, input):
        ranks = weft_group(group)
        needs_call = async_op or torch.autograd.profiler._is_profiler_enabled
        if not needs_call and host_buffer(input) and host_buffer(output):
            ranks.all_to_all_vc(input, output, matrix)
            return None
        with Call(ranks, "all_to_all_vc", async_op) as call:
            # The output's tail keeps its values.
            call.start(Calls.all_to_all_vc, call.read(input), call.update(output), matrix)
        work = call.work([output])
        return work if async_op else None

    rank, size = rank_and_size_in(group)
    if torch.compiler.is_compiling():
        # A jagged matrix becomes an empty list, which the operator refuses on every rank.
        square = all(len(row) == len(matrix) for row in matrix)
        flat = [count for row in matrix for count in row if square]
        result = _all_to_all_vc(output, input, flat, rank, name_of(group))
    else:
        with refusing_undispatched(weft_group(group), "all_to_all_vc", input):
            if not is_intercepted():
                values_of(output, "output", in_place=True)
            check_no_tangent(input)
            flat = array("q", count_matrix(matrix, size, 1)).tolist()
            result = _all_to_all_vc(output, input, flat, rank, name_of(group))
    output.copy_(result)
    return TorchWork(None, [output]) if async_op else None
