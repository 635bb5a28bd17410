"""The gated delta rule and the state-space scan across ranks: the C library's on CPUs."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from weft.torch._attention.gradients import graph
from weft.torch._attention.guard import probe
from weft.torch._attention.hybrid import any_device, chunked
from weft.torch._attention.hybrid.checks import check_causal, check_shards
from weft.torch._attention.hybrid.chunked import Inputs
from weft.torch._attention.hybrid.layout import PADDING, Layout, layout_of
from weft.torch._attention.operators import note_use, readable
from weft.torch._attention.plan import Plan, tensor_for_c
from weft.torch._tensors import FLOAT_TYPES, autocast

_DELTA_RULE, _SCAN = 0, 1
_OPERATION = "gated_delta_rule"


def _new_like(tensor: Tensor) -> Tensor:
    """A token's heads are side by side, where a model wants them."""
    _, heads, tokens, size = tensor.shape
    return tensor.new_empty_strided(tensor.shape, (tokens * heads * size, size, heads * size, 1))


def _for_c(*tensors: Tensor | None) -> list[Any]:
    return [
        0 if each is None else tensor_for_c(each) if each.ndim == 4 else each.data_ptr()
        for each in tensors
    ]


class _Recurrence(torch.autograd.Function):
    """On [batch, heads, tokens, ...]. Without `beta` it is the scan."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, scale: float, *inputs: Any) -> Tensor:
        q, _, v, _, beta = inputs
        (batch, key_heads, _, size), (_, heads, _, width) = q.shape, v.shape
        sizes = batch, heads, key_heads, size, width
        rule = _SCAN if beta is None else _DELTA_RULE
        ctx.plan, ctx.shape = plan, (rule, *sizes, FLOAT_TYPES[q.dtype], scale)
        graph.note_attention()
        with plan.group._refusing(_OPERATION):
            runs = len(layout_of(plan).runs[plan.group.rank])
            states = q.new_empty((batch, heads, runs, size, width), dtype=torch.float32)
            out = _new_like(v)
        plan.recur(ctx.shape, *_for_c(states, *inputs, out))
        ctx.save_for_backward(states, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.plan.group._refusing("delta_rule_backward"):
            states, *inputs = ctx.saved_tensors
            saved = [states.contiguous(), *_as_c_reads(*inputs), readable(grad_out)]
            grads: list[Tensor | None] = [*map(_new_like, inputs[:3])]
            grads += [each if each is None else each.new_empty(each.shape) for each in inputs[3:]]
        ctx.plan.recur(ctx.shape, *_for_c(*saved, *grads))
        return None, None, *grads


def _as_c_reads(q: Tensor, k: Tensor, v: Tensor, *gates: Tensor | None) -> list[Tensor | None]:
    dense = (each if each is None else each.float().contiguous() for each in gates)
    return [readable(q), readable(k), readable(v), *dense]


def plain_kernel(is_delta_rule: bool, scale: float) -> any_device.Kernel:
    return any_device.Kernel(functools.partial(chunked.recur, is_delta_rule, scale), is_delta_rule)


def recur(plan: Plan, inputs: Inputs, scale: float, kernel: any_device.Kernel) -> Tensor:
    """A collective on inputs that have passed `check_shards`. `kernel` serves accelerators."""
    q, k, v, log_decay, beta = (each.transpose(1, 2) for each in inputs)
    with plan.group._refusing(_OPERATION):
        _check_shapes(q, k, v, log_decay, beta)
    if not inputs.q.is_cpu:
        shapes = {
            f"the shape of {name}, without its tokens": [each.shape[0], *each.shape[2:]]
            for name, each in zip(inputs._fields, inputs, strict=True)
        }
        layout = layout_of(plan)
        layout.compare(_OPERATION, shapes | {"the type": str(inputs.v.dtype), "scale": scale})
        return any_device.recur(layout, kernel, inputs)
    q = q if scale else q * 0  # C takes a scale of 0 for the default
    if kernel.is_delta_rule:
        tensors = _as_c_reads(q, k, v, log_decay, beta)
    else:
        tensors = _as_c_reads(q, k, (v * beta[..., None]).to(v.dtype), log_decay, None)
    out: Tensor = _Recurrence.apply(plan, scale, *tensors)
    return out.transpose(1, 2)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> None:
    for name, each in (("k", k), ("v", v)):
        if each.dtype != q.dtype:
            raise ValueError(f"{name} is {each.dtype}, but must have the type of q, {q.dtype}")
    if q.shape != k.shape or len(q) != len(v) or 0 in (*q.shape[1::2], *v.shape[1::2]):
        raise ValueError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, but may "
            "differ only in v's heads and head size, of which none may be 0"
        )
    if v.shape[1] % q.shape[1]:
        raise ValueError(f"k has {q.shape[1]} heads, but must have a divisor of v's {v.shape[1]}")
    for name, each in (("log_decay", log_decay), ("beta", beta)):
        if each.shape != v.shape[:3]:
            raise ValueError(
                f"{name} has shape {list(each.shape)}, but must have a number for each of v's "
                f"rows, {list(v.shape[:3])}"
            )


def _check_decays(layout: Layout, log_decay: Tensor) -> None:
    """As C does on the CPU."""
    is_real = (layout.origins[:, None, layout.own] != PADDING).to(log_decay.device)
    for row, head, token in ((log_decay > 0) & is_real).nonzero()[:1].tolist():
        raise ValueError(
            f"log_decay is {float(log_decay.detach()[row, head, token]):g} at token "
            f"{int(layout.own[token])} of head {head} in row {row}, but must be at most 0"
        )


def gated_delta_rule(plan: Plan, given: dict[str, Tensor], scale: float | None) -> Tensor:
    """`given` has the five tensors, as [batch, heads, tokens, ...]."""
    with plan.group._refusing(_OPERATION):
        check_causal(plan)
        dims = dict.fromkeys("qkv", "batch, heads, tokens, size")
        dims |= dict.fromkeys(["log_decay", "beta"], "batch, heads, tokens")
        q, k, v, log_decay, beta = check_shards(plan, given, dims)
        q, k, v = autocast(q), autocast(k), autocast(v)
        if q.dtype not in FLOAT_TYPES:
            raise ValueError(f"q is {q.dtype}, but must be float32 or a 16-bit float")
        if scale is not None and not (isinstance(scale, int | float) and math.isfinite(scale)):
            raise ValueError(f"scale is {scale!r}, but must be a finite number")
        if not q.is_cpu and not probe.current():
            _check_decays(layout_of(plan), log_decay)
    if forward_pass := probe.current():
        forward_pass.note_mixer(_OPERATION, {name: (each, 2) for name, each in given.items()})
        return v.clone()
    note_use(plan)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    inputs = Inputs(*(each.transpose(1, 2) for each in (q, k, v, log_decay, beta)))
    return recur(plan, inputs, scale, plain_kernel(True, scale)).transpose(1, 2)
