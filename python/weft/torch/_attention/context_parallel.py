"""Splitting each sequence across ranks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.distributed.tensor import DTensor

import weft
from weft.torch._attention import dtensor, padding, scope
from weft.torch._attention.gradients import engine, graph, reduction, replication
from weft.torch._attention.guard import batches, calls, probe
from weft.torch._attention.hf import attention as hf_attention
from weft.torch._attention.hf.batch import prepare_batch
from weft.torch._attention.hybrid import any_module, convolution, recurrence
from weft.torch._attention.operators import attention
from weft.torch._attention.plan import NO_WINDOW, PLANS_WINDOW, Plan, window_code
from weft.torch._attention.scores import PLAIN, Scores, read_scores
from weft.torch._groups import AnyGroup, weft_group
from weft.torch._tensors import autocast, values_of

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


def _install() -> None:
    hf_attention.install()
    calls.install()


class _Attention:
    """A plan with one choice of window. Nothing here refers back to the ContextParallel."""

    def __init__(self, plan: Plan, window: int) -> None:
        self.plan, self.window = plan, window
        self.chunks: dtensor.Chunks | None = None

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
        window: int,
        traced: bool,
        scores: Scores,
        chunked: Plan | None = None,
    ) -> Tensor:
        if forward_pass := probe.current():
            return forward_pass.attend(q, k, v, mask, window)

        def on_shards(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = autocast(q), autocast(k), autocast(v)
            if self.plan.keep:
                self.plan.keep(k, v, window)
            # C takes a scale of 0 for the default, and PyTorch's kernels take no negative one.
            if scale is not None and scale <= 0:
                q = -q if scale < 0 else q * 0
            arguments = (chunked or self.plan).number, float(abs(scale or 0)), window, traced
            out: Tensor = attention(q, k, v, mask, *arguments, *scores.seeded())[0]
            return out

        if not any(isinstance(each, DTensor) for each in (q, k, v)):
            return on_shards(q, k, v)
        if mask is not None:
            self.plan.group.refuse("attention_forward", "attention on DTensors takes no mask")
        if self.chunks is None:
            self.chunks = dtensor.Chunks(self.plan)
        return dtensor.attention(self.plan, self.chunks, (q, k, v), scores, on_shards)

    def scaled_dot_product_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        layers_window: int | None = None,
        scores: Scores = PLAIN,
        chunked: Plan | None = None,
    ) -> Tensor:
        plan, reason = self.plan, None
        window = plan.window if self.window == PLANS_WINDOW else self.window
        # Causal models also pass is_causal=False, beside a mask or for a single token.
        unsaid = not is_causal and (attn_mask is not None or plan.own_tokens == 1)
        if is_causal != plan.causal and not unsaid:
            reason = f"is_causal is {is_causal}, but the ContextParallel has causal={plan.causal}"
        elif attn_mask is not None and attn_mask.requires_grad:
            reason = "the model passed a bias, but attention across ranks can add none"
        elif layers_window is not None and window not in (NO_WINDOW, layers_window):
            reason = f"the layer has a window of {layers_window}, but was given window={window}"
        if reason:
            plan.group.refuse("attention_forward", reason)
        return self.run(
            query,
            key,
            value,
            attn_mask,
            scale,
            layers_window or window,
            torch.compiler.is_compiling(),
            Scores(scores.softcap, dropout_p, scores.sinks, scores.alibi_slopes),
            chunked,
        )


def _new_scope(plan: Plan, window: int = PLANS_WINDOW) -> scope.Scope:
    attend = _Attention(plan, window).scaled_dot_product_attention
    return scope.Scope(plan, attend, functools.partial(_new_scope, window=window))


def _masking_block(plan: Plan) -> scope.Scope | None:
    """The scope around this code, if it adds a batch's mask to `plan`."""
    outer = scope.current() if plan.has_variants else None
    return outer if outer is not None and plan.number in outer.plan.origins else None


@_disable_dynamo
def _enter(own: scope.Scope, window: int) -> None:
    if (outer := _masking_block(own.plan)) is not None:
        if window not in outer.nested:
            outer.nested[window] = _new_scope(outer.plan, window)
        own = outer.nested[window]
    scope.enter(own)


class ContextParallel:
    """Attention over a sequence of `length` tokens, of which each rank of `group` holds a part.

    Making one is a collective. A query sees only the keys of its own document, if `documents` lists
    lengths that add up to `length` (or holds one such list a batch row), and only those fewer than
    `window` positions away.

    `method` is ring, all_gather, ulysses, hybrid or auto. The hybrid runs Ulysses within teams of
    `team_size` ranks. `layout` is contiguous, head_tail, balanced or auto.
    """

    def __init__(
        self,
        length: int,
        group: AnyGroup = None,
        causal: bool = True,
        documents: Sequence[int] | Sequence[Sequence[int]] | Tensor | None = None,
        window: int | None = None,
        method: str = "auto",
        layout: str = "auto",
        *,
        team_size: int | None = None,
    ) -> None:
        self.group = weft_group(group)
        self._use(Plan(self.group, length, causal, documents, window, method, layout, team_size))
        self.length, self.causal = self._plan.length, self._plan.causal
        self.positions = self._plan.positions(self.group.rank)
        """This rank's global token positions."""

    def _use(self, plan: Plan) -> None:
        self._plan, self._scope = plan, _new_scope(plan)
        self._attention = _Attention(plan, PLANS_WINDOW)

    @_disable_dynamo
    def masked(
        self, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> ContextParallel:
        """A collective that gives a ContextParallel with this layout and with a batch's mask too.

        All ranks pass the same, whole [batch, tokens]. Where `attention_mask` is 0, a token is no
        query's key, and its own output is zeros. A document starts wherever `position_ids` do not
        rise by 1. Inside the result's `with` block, this object's attention has that mask too.
        """
        if probe.current():  # in which nothing attends
            return self
        plan, is_real, starts = self._plan, None, None
        with self.group._refusing("masked"):
            if attention_mask is not None:
                is_real = padding.real_tokens(plan, attention_mask)
            if position_ids is not None:
                starts = padding.packed_starts(plan, position_ids)
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        batches.compare("masked", self.group, given)
        result = copy.copy(self)
        result._use(padding.masked(plan, is_real, starts))
        return result

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's part of a tensor that has all tokens along `dim`. It does not communicate."""
        if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != self.length:
            raise weft.InvalidArgumentError(
                f"shard: the shape is {list(tensor.shape)}, but dimension {dim} must have "
                f"{self.length} tokens"
            )
        shard = tensor.index_select(dim, self.positions.to(tensor.device))
        if torch.compiler.is_compiling():
            return shard
        if forward_pass := probe.current():
            return forward_pass.shard(shard, dim)
        batches.note_source(shard, tensor)
        graph.mark_sharded(shard)
        return shard

    @_disable_dynamo
    def unshard(self, tensor: Tensor, dim: int) -> Tensor:
        """A collective that gives every rank all tokens.

        Every rank must then compute the same, whole loss. The gradient is this rank's part.
        """
        with self.group._refusing("unshard"):
            tensor = values_of(tensor, "the tensor")
            if tensor.size(dim) != len(self.positions):
                raise ValueError(
                    f"the shape is {list(tensor.shape)}, but dimension {dim} must have this "
                    f"rank's {len(self.positions)} tokens"
                )
        engine.install()
        return replication.unshard(self._plan, tensor, dim)

    @_disable_dynamo
    def sum(self, tensor: Tensor) -> Tensor:
        """A collective that adds `tensor` up over the ranks, such as a sum over their tokens.

        Every rank must then compute the same, whole loss.
        """
        with self.group._refusing("sum"):
            tensor = values_of(tensor, "the tensor")
        engine.install()
        return replication.total(self._plan, tensor)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        window: int | EllipsisType | None = ...,
        softcap: float | None = None,
        sinks: Tensor | Sequence[float] | None = None,
        alibi_slopes: Tensor | Sequence[float] | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """A collective on shards of [batch, heads, tokens, dim]; k and v may have fewer heads.

        v may have another `dim`. A `window`, or None for none, replaces the plan's in this call.
        The tensors may also be DTensors of all tokens, sharded along them.

        A scaled score s becomes `softcap` * tanh(s / `softcap`), and then loses its head's
        `alibi_slopes` times the distance between query and key. `sinks` holds a logit for each
        head, which joins the softmax and has no value. Its gradient is this rank's share.
        `dropout` zeroes that share of the weights, by a seed from rank 0's CPU generator.
        """
        if not all(isinstance(each, Tensor) for each in (q, k, v)):
            self.group.refuse("attention_forward", "q, k and v must be tensors")
        if not isinstance(scale, int | float | None):
            self.group.refuse("attention_forward", f"scale is {scale!r}, but must be a number")
        if isinstance(scores := read_scores(softcap, sinks, alibi_slopes, dropout), str):
            self.group.refuse("attention_forward", scores)
        if window is ...:
            code = PLANS_WINDOW
        elif torch.compiler.is_compiling() and (window is None or window > 0):
            code = window or NO_WINDOW
        else:
            with self.group._refusing("attention_forward"):
                code = window_code(window)
        outer = _masking_block(self._plan)
        own = self._attention if outer is None else _Attention(outer.plan, PLANS_WINDOW)
        return own.run(q, k, v, None, scale, code, False, scores)

    def _plan_here(self) -> Plan:
        outer = _masking_block(self._plan)
        return self._plan if outer is None else outer.plan

    @_disable_dynamo
    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        scale: float | None = None,
    ) -> Tensor:
        """A collective on shards: q and k of [batch, key heads, tokens, K], v of [batch, heads,
        tokens, V], and the rest of [batch, heads, tokens]. The caller normalises q and k.

        A head's state S is K by V, and starts at zero in each document. For each token:
        S = exp(log_decay) S; S += beta k (v - Sᵀk)ᵀ; out = scale Sᵀq. `scale` defaults to 1 / √K.
        """
        given = {"q": q, "k": k, "v": v, "log_decay": log_decay, "beta": beta}
        return recurrence.gated_delta_rule(self._plan_here(), given, scale)

    @_disable_dynamo
    def causal_conv1d(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A collective on a shard of [batch, channels, tokens], with `weight` of [channels, width].

        The last tap is the token's own, and none reaches into another document. The gradients of
        `weight` and `bias` are this rank's share.
        """
        return convolution.causal_conv1d(self._plan_here(), x, weight, bias)

    def run_whole(self, module: AnyModule, dim: int | None = None) -> AnyModule:
        """Makes `module` take and return shards but see whole documents, and returns it.

        Its calls become collectives, with the plan of the block that they are in, or else this
        one. Only the shards are kept for the backward pass, which runs the module again.

        The tokens of its arguments are along `dim`. By default that is 1 if it has the shard's
        length, or else the only dimension that does.
        """
        _install()
        any_module.run_whole(self._plan, module, dim)
        return module

    def wrap(self, module: AnyModule, window: int | EllipsisType | None = ...) -> AnyModule:
        """Makes `module` always run as if inside `with self:`, and returns it.

        A `window`, or None for none, replaces the plan's in this module.
        """
        code = PLANS_WINDOW if window is ... else window_code(window)
        own_scope, forward = _new_scope(self._plan, code), module.forward

        @functools.wraps(forward)
        def forward_across_ranks(*args: Any, **kwargs: Any) -> Any:
            _enter(own_scope, code)
            try:
                result = calls.call_wrapped(module, forward, args, kwargs)
            except BaseException:
                scope.leave(failed=True)
                raise
            scope.leave(failed=False)
            return result

        _install()
        module.forward = forward_across_ranks
        return module

    def prepare_batch(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> dict[str, Any]:
        """A collective that gives this rank's arguments for a Hugging Face model.

        All ranks pass the same, whole batch, as one process would pass it to the model. `labels`
        are unshifted, or one for each row. They default to `input_ids`, without padding and the
        first token of each document. The model then returns this rank's share of the loss, which
        `sum` completes.

        Padding is where `attention_mask` is 0. Without a mask, a document starts wherever
        `position_ids` do not rise by 1.
        """
        return prepare_batch(self._plan, input_ids, labels, attention_mask, position_ids)

    def reduce_gradients(self, model: torch.nn.Module) -> None:
        """A collective that turns the parameters' gradients into those of one process.

        Call it after each backward pass, or once after several.
        """
        engine.install()
        reduction.reduce_gradients(self.group, model)

    def __enter__(self) -> ContextParallel:
        """Until the block ends, this thread's `scaled_dot_product_attention` is `attention`.

        Code that would give other results on a shard than on the whole sequence is refused.
        """
        _install()
        _enter(self._scope, PLANS_WINDOW)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        scope.leave(failed=error_type is not None)
