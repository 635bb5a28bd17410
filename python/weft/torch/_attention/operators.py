"""Attention as registered operators."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

from weft.torch import _device
from weft.torch._attention import any_device, kernels, npu_kernel, scope
from weft.torch._attention.base_kernel import Kernels
from weft.torch._attention.checks import check_inputs, check_mask
from weft.torch._attention.dropout import check_dropout
from weft.torch._attention.gradients import data_parallel, graph
from weft.torch._attention.guard import setup
from weft.torch._attention.math_kernel import Math
from weft.torch._attention.plan import Plan, Shape
from weft.torch._attention.scores import Scores
from weft.torch._c10d.dispatch import refusing_undispatched
from weft.torch._support import keep_in_order
from weft.torch._tensors import check_no_tangent, values_of

# Of q, k, v and the sinks. Without sinks, the last is empty.
Gradients: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]
_SINKS = 10  # their place among the forward operator's arguments


def note_use(plan: Plan) -> None:
    """Tokens are about to be mixed across the ranks."""
    scope.note_call(plan)
    setup.attended.add(plan.group)
    data_parallel.adopt_running(plan.group)


def readable(tensor: Tensor) -> Tensor:
    """With dense rows, and strides that C does not take for "all dense"."""
    return tensor if tensor.stride(3) == 1 and any(tensor.stride()[:3]) else tensor.contiguous()


def _keeps_layout(tensor: Tensor, size: int) -> bool:
    """Flash and cuDNN lay a result out like its input, and another layout would cost a copy."""
    return tensor.is_cuda and tensor.dtype != torch.float32 and size == tensor.shape[3]


def _new_like(tensor: Tensor, size: int) -> Tensor:
    """Otherwise a token's heads are side by side, where a model's next projection wants them."""
    if _keeps_layout(tensor, size):
        return torch.empty_like(tensor)
    batch, heads, tokens, _ = tensor.shape
    return tensor.new_empty((batch, tokens, heads, size)).transpose(1, 2)


def _as_declared(tensor: Tensor, result: Tensor) -> Tensor:
    """With the type and strides of `_new_like`, on which compiled code relies."""
    if _keeps_layout(tensor, result.shape[3]):
        return kernels.laid_like(tensor, result)
    return (
        result
        if result.dtype == tensor.dtype and result.transpose(1, 2).is_contiguous()
        else _new_like(tensor, result.shape[3]).copy_(result)
    )


def _allowed_kernels(
    plan: Plan, shape: Shape, scores: Scores, q: Tensor, v: Tensor, is_backward: bool
) -> Kernels:
    """Those of PyTorch's that may run the call, or none if weft's own do."""
    if not plan.uses_pytorchs_kernels(q):
        return ()
    if scores.dropout and not q.is_cpu:
        check_dropout(q.device)
    # No fused kernel has a cap, and each draws a mask of its own. AMX is of no use without one.
    if scores.softcap or scores.dropout:
        return () if q.is_cpu and q.dtype == torch.bfloat16 else (Math,)
    has_alibi = scores.alibi_slopes is not None
    kind = q.is_cpu, shape.dtype, shape.head_size, shape.value_size, has_alibi
    if not is_backward or kind not in plan.forward_kernels:
        plan.forward_kernels[kind] = (
            npu_kernel.allowed(q, has_alibi)
            if _device.is_npu(q)
            else kernels.allowed(q, v, has_alibi)
        )
    return plan.forward_kernels[kind]


def _compare_before_own_kernels(plan: Plan, shape: Shape, scores: Scores, q: Tensor) -> None:
    """Where the options choose the kernels, a rank with other options begins with this call."""
    if plan.uses_pytorchs_kernels(q):
        plan.choose(shape, scores)


def _forward_shapes(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _new_like(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("weft::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    number: int,
    scale: float,
    window: int,
    traced: bool,
    softcap: float = 0.0,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the scores' log-sum-exp, by the plan of that number.

    `traced`: the compiler put this call in the place of `scaled_dot_product_attention`.
    """
    plan = Plan.numbered(number)
    note_use(plan)
    graph.note_attention()
    with plan.group._refusing("attention_forward"):
        q, k, v = values_of(q, "q"), values_of(k, "k"), values_of(v, "v")
        shape = check_inputs(plan, q, k, v, scale, window)
        scores = Scores(softcap, dropout, sinks, alibi_slopes, seed).checked(q)
        if traced:
            scope.check_compiled_call()
        if mask is not None:
            check_mask(plan, values_of(mask, "the mask"), window)
        if not (allowed := _allowed_kernels(plan, shape, scores, q, v, is_backward=False)):
            inputs = [readable(tensor) for tensor in (q, k, v)]
            out, lse = _forward_shapes(q, k, v)
    if allowed:
        out, lse = any_device.forward(plan, shape, scores, allowed, (q, k, v))
        return _as_declared(q, out), lse.contiguous()
    _compare_before_own_kernels(plan, shape, scores, q)
    plan.attend(shape, scores, lse, *inputs, out)
    return out, lse


def _new_gradients(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Gradients:
    of_q, of_k, of_v = (_new_like(each, each.shape[3]) for each in (q, k, v))
    return of_q, of_k, of_v, q.new_empty(0 if sinks is None else q.shape[1], dtype=torch.float32)


def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Gradients:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    return _new_gradients(q, k, v, Scores(*rest[6:]).sinks)


@torch.library.custom_op("weft::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    number: int,
    scale: float,
    window: int,
    softcap: float = 0.0,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    seed: Tensor | None = None,
) -> Gradients:
    plan = Plan.numbered(number)
    with plan.group._refusing("attention_backward"):
        q, k, v = values_of(q, "q"), values_of(k, "k"), values_of(v, "v")
        out, lse = values_of(out, "out"), values_of(lse, "lse")
        grad_out = values_of(grad_out, "grad_out")
        shape = check_inputs(plan, q, k, v, scale, window)
        scores = Scores(softcap, dropout, sinks, alibi_slopes, seed).checked(q)
        if (
            not out.shape == grad_out.shape == (*q.shape[:3], v.shape[3])
            or lse.shape != q.shape[:3]
        ):
            raise ValueError("out, lse and grad_out must be those of the forward pass")
        inputs = [q, k, v, out.to(q), grad_out.to(q)]
        lse = lse.to(q.device, torch.float32).contiguous()
        if not (allowed := _allowed_kernels(plan, shape, scores, q, v, is_backward=True)):
            grads = _new_gradients(q, k, v, sinks)
            inputs = [readable(tensor) for tensor in inputs]
    if allowed:
        of_q, of_k, of_v, of_sinks = any_device.backward(
            plan, shape, scores, allowed, [*inputs, lse]
        )
        return _as_declared(q, of_q), _as_declared(k, of_k), _as_declared(v, of_v), of_sinks
    _compare_before_own_kernels(plan, shape, scores, q)
    grad_sinks = None if sinks is None else grads[3]
    plan.attend(shape, scores, lse, *inputs, *grads[:3], grad_sinks=grad_sinks)
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, _mask, number, scale, window, _traced, softcap, dropout, *tensors = inputs
    ctx.arguments = number, scale, window, softcap, dropout
    # Keeps the plan alive. A compiler may pass a symbol for its number.
    ctx.plan = Plan.numbered(number) if type(number) is int else None
    ctx.save_for_backward(q, k, v, *output, *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # which would fill a gradient for the log-sum-exp


def _backward(ctx: Any, grad_out: Tensor | None, _grad_lse: None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, sinks, *rest = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    *grads, of_sinks = _attention_backward(
        q, k, v, out, lse, grad_out, *ctx.arguments, sinks, *rest
    )
    # The host would wait for the gradient of sinks that it holds.
    is_wanted = sinks is not None and ctx.needs_input_grad[_SINKS]
    return *grads, *[None] * (_SINKS - 3), of_sinks.to(sinks) if is_wanted else None, None, None


keep_in_order(_attention)
keep_in_order(_attention_backward)
_attention.register_fake(_forward_shapes)
_attention.register_autograd(_backward, setup_context=_save)
_attention_backward.register_fake(_backward_shapes)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, number: int, *rest: Any) -> Any:
    """Calls the operator, and fails on every rank if the dispatcher keeps the call from it."""
    if torch.compiler.is_compiling():
        return _attention(q, k, v, mask, number, *rest)
    tensors = [each for each in (q, k, v, mask, *rest) if isinstance(each, Tensor)]
    with refusing_undispatched(Plan.numbered(number).group, "attention_forward", *tensors):
        check_no_tangent(*tensors)
        return _attention(q, k, v, mask, number, *rest)
