"""The C library's attention as registered operators."""

from __future__ import annotations

import itertools
import threading
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

import weft
from weft import _core
from weft.torch._support import keep_in_order
from weft.torch._tensors import check_dense

LAYOUTS = ("auto", "contiguous", "head_tail")

# Operators take no objects, so they get a plan's number.
_plans: WeakValueDictionary[int, Plan] = WeakValueDictionary()
_numbers = itertools.count()


class Plan:
    """A layout, a mask and a workspace in C. Making one is a collective."""

    def __init__(self, group: weft.Group, length: int, causal: bool, layout: str) -> None:
        self.group = group
        self.length = length
        self.handle = _core.plan_create(group._handle, length, causal, LAYOUTS.index(layout))
        self.positions = [self._positions(rank) for rank in range(group.size)]
        self._workspace_in_use = threading.Lock()
        self.number = next(_numbers)
        _plans[self.number] = self

    def _positions(self, rank: int) -> Tensor:
        data = bytearray(_core.plan_positions(self.group._handle, self.handle, rank))
        return (
            torch.frombuffer(data, dtype=torch.int64) if data else torch.empty(0, dtype=torch.int64)
        )

    def check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """What C cannot know of the tensors."""
        tokens = len(self.positions[self.group.rank])
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_dense(tensor, name)
            if (
                tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16)
                or tensor.dtype != q.dtype
            ):
                raise ValueError(
                    f"{name} is {tensor.dtype}, but q, k and v must share float32 or a 16-bit float"
                )
            if tensor.ndim != 4 or tensor.shape[2] != tokens:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but must be [batch, heads, {tokens}, "
                    "dim]: "
                    f"this rank holds {tokens} of the {self.length} tokens, as cp.shard gives them"
                )
        if (
            k.shape != v.shape
            or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3])
            or k.shape[1] == 0
        ):
            raise ValueError(
                f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, "
                "but may differ only in q's heads"
            )

    def attend(self, scale: float, lse: Tensor, *tensors: Tensor) -> None:
        """Takes q, k, v and out; for the backward pass also the gradients of out, q, k and v."""
        batch, heads, _, head_size = tensors[0].shape
        with self._workspace_in_use:
            _core.attend(
                self.group._handle,
                self.handle,
                (batch, heads, tensors[1].shape[1], head_size),
                scale,
                torch.get_num_threads(),
                lse.data_ptr(),
                *((t.data_ptr(), *t.stride()[:3]) for t in tensors),
            )


def _plan(number: int) -> Plan:
    if number not in _plans:
        raise weft.InvalidArgumentError(
            "attention: keep the ContextParallel until the backward pass has run"
        )
    return _plans[number]


def _readable(tensor: Tensor) -> Tensor:
    """float32, with dense rows, and strides that C does not take for "all dense"."""
    tensor = tensor.float().resolve_neg()
    return tensor if tensor.stride(3) == 1 and any(tensor.stride()[:3]) else tensor.contiguous()


def _new_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With the heads of a token side by side, where a model's next projection wants them."""
    batch, heads, tokens, size = tensor.shape
    return tensor.new_empty((batch, tokens, heads, size), dtype=dtype).transpose(1, 2)


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _new_like(q, torch.float32), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("weft::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, plan: int, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the scores' log-sum-exp, both in float32. A scale of 0 is the default."""
    with _plan(plan).group._refusing("attention_forward"):
        _plan(plan).check(q, k, v)
        inputs = [_readable(tensor) for tensor in (q, k, v)]
        out, lse = _forward_shapes(q)
    _plan(plan).attend(scale, lse, *inputs, out)
    return out, lse


def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _new_like(q, torch.float32), _new_like(k, torch.float32), _new_like(v, torch.float32)


@torch.library.custom_op("weft::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    plan: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    with _plan(plan).group._refusing("attention_backward"):
        _plan(plan).check(q, k, v)
        if not out.shape == grad_out.shape == q.shape or lse.shape != q.shape[:3]:
            raise ValueError("out, lse and grad_out must be those of the forward pass")
        inputs = [_readable(tensor) for tensor in (q, k, v, out, grad_out)]
        grads = _backward_shapes(q, k, v)
    _plan(plan).attend(scale, lse.float().contiguous(), *inputs, *grads)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, plan, ctx.scale = inputs
    ctx.plan = _plan(plan)
    ctx.save_for_backward(q, k, v, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad_out: Tensor, _grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grads = _attention_backward(*saved, grad_out, ctx.plan.number, ctx.scale)
    return *(grad.to(saved[0].dtype) for grad in grads), None, None


keep_in_order(attention)
keep_in_order(_attention_backward)
attention.register_fake(_forward_shapes)
attention.register_autograd(_backward, setup_context=_save)
_attention_backward.register_fake(_backward_shapes)
