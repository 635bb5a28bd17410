"""`linear_cross_entropy`: its arguments, and its place in autograd."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

from weft import InvalidArgumentError
from weft.torch._loss import tiles
from weft.torch._tensors import FLOAT_TYPES, check_no_tangent, values_of

_REDUCTIONS = ("mean", "sum", "none")
_FLOAT32 = torch.finfo(torch.float32)


class _Losses(torch.autograd.Function):
    """The gradients of a sum are known but for a factor, so the forward pass computes them while it
    has the logits. Any other backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any
    ) -> Tensor:
        ctx.wanted, ctx.dtype, is_sum, *ctx.of_logits = options
        ctx.save_for_backward(hidden, weight, bias, labels)
        problem = _Losses._problem(ctx, hidden, weight, bias, labels)
        losses, gradients = tiles.compute(problem, ctx.wanted if is_sum else (False,) * 3, None)
        ctx.gradients, ctx.has_labels = gradients if is_sum else None, (labels >= 0).any()
        return losses.sum() if is_sum else losses

    @staticmethod
    def _problem(ctx: Any, hidden: Tensor, weight: Tensor, *rest: Any) -> tiles.Problem:
        return tiles.Problem(hidden.to(ctx.dtype), weight.to(ctx.dtype), *rest, *ctx.of_logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        grad = grad.where(ctx.has_labels, 0)  # which is infinite after a division by their count
        if gradients is None:
            problem = _Losses._problem(ctx, *ctx.saved_tensors)
            _, gradients = tiles.compute(problem, ctx.wanted, grad.expand(len(problem.labels)))
        else:
            gradients = [each if each is None else each.mul_(grad) for each in gradients]
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def product_type(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """That in which `F.linear` would multiply them here."""
    types, device = {hidden.dtype, weight.dtype}, hidden.device.type
    if types <= FLOAT_TYPES.keys() and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if len(types) > 1 or not types <= {*FLOAT_TYPES, torch.float64}:
        raise InvalidArgumentError(
            f"hidden is {hidden.dtype} and weight is {weight.dtype}, but they must have one "
            "floating-point type"
        )
    return hidden.dtype


def _check_tensors(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:] or not weight.numel():
        raise InvalidArgumentError(
            f"hidden has shape {list(hidden.shape)} and weight {list(weight.shape)}, but they must "
            "be [..., features] and [classes, features], with a class and a feature at least"
        )
    if labels.shape != hidden.shape[:-1] or labels.dtype not in (torch.int32, torch.int64):
        raise InvalidArgumentError(
            f"labels are {labels.dtype} of shape {list(labels.shape)}, but must be int64 or int32 "
            f"of shape {list(hidden.shape[:-1])}, a class for each token"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InvalidArgumentError(
            f"bias has shape {list(bias.shape)}, but must have one value a class, [{len(weight)}]"
        )
    for name, each in (("weight", weight), ("labels", labels), ("bias", bias)):
        if each is not None and each.device != hidden.device:
            raise InvalidArgumentError(
                f"{name} is on {each.device}, but must be on hidden's device, {hidden.device}"
            )


def is_factor(value: object) -> bool:
    return isinstance(value, numbers.Real) and _FLOAT32.tiny <= float(value) <= _FLOAT32.max


def _check_options(ignore_index: int, reduction: str, softcap: float | None, scale: float) -> None:
    if not isinstance(ignore_index, numbers.Integral):
        raise InvalidArgumentError(f"ignore_index is {ignore_index!r}, but must be an integer")
    if reduction not in _REDUCTIONS:
        raise InvalidArgumentError(f"reduction is {reduction!r}, but must be mean, sum or none")
    for name, value in (("softcap", 1 if softcap is None else softcap), ("scale", scale)):
        if not is_factor(value):
            raise InvalidArgumentError(f"{name} is {value!r}, but must be a number above 0")


def _read_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Negative where they are ignored."""
    is_ignored = labels == ignore_index
    if len(others := labels[~is_ignored & ((labels < 0) | (labels >= classes))]):
        raise InvalidArgumentError(
            f"a label is {int(others[0])}, but must be from 0 to {classes - 1}, or the "
            f"ignore_index {ignore_index}"
        )
    return labels.long().masked_fill(is_ignored, -1).flatten()


@_disable_dynamo
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, which never holds all those logits.

    `hidden` is [..., features], and `labels` hold the class of each of its tokens: nothing is
    shifted. A logit z becomes s = `scale` * z, and then `softcap` * tanh(s / `softcap`). The loss
    is float32, or float64 for inputs of that type.
    """
    try:
        hidden, weight = values_of(hidden, "hidden"), values_of(weight, "weight")
        labels = values_of(labels, "labels")
        bias = None if bias is None else values_of(bias, "bias")
        _check_tensors(hidden, weight, labels, bias)
        _check_options(ignore_index, reduction, softcap, scale)
        check_no_tangent(hidden, weight, *(() if bias is None else (bias,)))
        dtype, targets = (
            product_type(hidden, weight),
            _read_labels(labels, len(weight), ignore_index),
        )
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"linear_cross_entropy: {error}") from None
    inputs = hidden.reshape(-1, hidden.shape[-1]), weight, bias
    wanted = tuple(
        each is not None and each.requires_grad and torch.is_grad_enabled() for each in inputs
    )
    options = wanted, dtype, reduction != "none", float(scale), float(softcap or 0)
    losses: Tensor = _Losses.apply(*inputs, targets, *options)
    if reduction == "none":
        return losses.view(labels.shape)
    return losses if reduction == "sum" else losses / (targets >= 0).sum()
