"""Splitting each sequence across ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import weft
from weft._arguments import integer
from weft.torch import _sdpa
from weft.torch._attention import LAYOUTS, Plan, attention
from weft.torch._groups import AnyGroup, weft_group
from weft.torch._tensors import all_gather_rows

IGNORED_LABEL = -100


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, plan: Plan, dim: int) -> Tensor:
        ctx.positions, ctx.dim = plan.positions[plan.group.rank], dim
        by_rank = all_gather_rows(
            plan.group, shard.movedim(dim, 0), [len(each) for each in plan.positions]
        )
        return by_rank.movedim(0, dim).index_select(dim, torch.cat(plan.positions).argsort())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(ctx.dim, ctx.positions), None, None


class ContextParallel:
    """Attention over a sequence of `length` tokens, of which each rank of `group` holds a part.

    Making one is a collective. `layout` is contiguous, head_tail, or auto: head_tail if causal.
    """

    def __init__(
        self,
        length: int,
        group: AnyGroup = None,
        causal: bool = True,
        documents: Any = None,
        window: int | None = None,
        method: str = "auto",
        layout: str = "auto",
    ) -> None:
        self.group = weft_group(group)
        with self.group._refusing("attention_plan_create"):
            self.length = integer(length, "length")
            if documents is not None or window is not None:
                raise ValueError("documents and window must be None: the masks are causal and full")
            if method not in ("auto", "ring"):
                raise ValueError(f"method is {method!r}, but must be auto or ring")
            if layout not in LAYOUTS:
                raise ValueError(f"layout is {layout!r}, but must be one of {', '.join(LAYOUTS)}")
        self.causal = bool(causal)
        self._plan = Plan(self.group, self.length, self.causal, layout)
        self._plan_number = self._plan.number
        self.positions = self._plan.positions[self.group.rank].clone()
        """This rank's global token positions."""

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's part of a tensor that has all tokens along `dim`. It does not communicate."""
        if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != self.length:
            raise weft.InvalidArgumentError(
                f"shard: the shape is {list(tensor.shape)}, but dimension {dim} must have "
                f"{self.length} tokens"
            )
        return tensor.index_select(dim, self.positions)

    def unshard(self, tensor: Tensor, dim: int) -> Tensor:
        """A collective that gives every rank all tokens. Its gradient is this rank's part."""
        with self.group._refusing("unshard"):
            if tensor.size(dim) != len(self.positions):
                raise ValueError(
                    f"the shape is {list(tensor.shape)}, but dimension {dim} must have this "
                    f"rank's {len(self.positions)} tokens"
                )
        whole: Tensor = _Unshard.apply(tensor, self._plan, dim)
        return whole

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        """A collective on shards of [batch, heads, tokens, dim]; k and v may have fewer heads."""
        if not all(isinstance(each, Tensor) for each in (q, k, v)) or not isinstance(
            scale, int | float | None
        ):
            self.group.refuse(
                "attention_forward", "q, k and v must be tensors, and scale a number or None"
            )
        if not torch.compiler.is_compiling():
            _sdpa.note_call(self)
        if scale == 0:  # which C takes for the default
            q, scale = q * 0, None
        out: Tensor = attention(q, k, v, self._plan_number, scale or 0.0)[0]
        return out.to(q.dtype)

    def prepare_batch(self, input_ids: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        """This rank's arguments for a Hugging Face causal language model, from the whole batch.

        `labels` are unshifted, and default to `input_ids`. The model then returns this rank's share
        of the mean loss: sum it over the group to report it, and use `reduce_gradients`.
        """
        labels = input_ids if labels is None else labels
        if input_ids.ndim != 2 or labels.shape != input_ids.shape:
            raise weft.InvalidArgumentError(
                f"prepare_batch: the shapes are {list(input_ids.shape)} and {list(labels.shape)}, "
                f"but must both be [batch, {self.length}]"
            )
        # Shifted first, since a shard's next token may be another rank's.
        shifted = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        own_ids, own_labels = self.shard(input_ids, 1), self.shard(shifted, 1)
        return {
            "input_ids": own_ids,
            "position_ids": self.positions.expand_as(own_ids),
            # Without a mask, the gap in the positions is taken for the start of another document.
            "attention_mask": torch.ones_like(own_ids),
            "labels": own_labels,
            "shift_labels": own_labels,
            "num_items_in_batch": (shifted != IGNORED_LABEL).sum(),
            "use_cache": False,
        }

    def reduce_gradients(self, model: torch.nn.Module) -> None:
        """A collective that sums the parameters' gradients over the group."""
        parameters = [each for each in model.parameters() if each.requires_grad]
        # A rank's tokens may miss a parameter, such as an expert, that another's reach.
        reached = torch.tensor([each.grad is not None for each in parameters], dtype=torch.bool)
        self.group.all_reduce(reached, op="max")
        for parameter, is_reached in zip(parameters, reached.tolist(), strict=True):
            if not is_reached:
                continue
            grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            )
            total = grad.contiguous()
            self.group.all_reduce(total)
            parameter.grad = grad if total is grad else grad.copy_(total)

    def _scaled_dot_product_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        reason = None
        if attn_mask is not None:
            reason = (
                "the model passed a mask, which cannot describe other ranks' keys: use "
                "cp.prepare_batch, "
                "or pass an attention_mask of ones, and no padding or sliding window"
            )
        elif dropout_p != 0:
            reason = (
                f"dropout is {dropout_p}, but must be 0: turn the model's attention dropout off"
            )
        # Hugging Face models call a single token's attention not causal.
        elif is_causal != self.causal and not (self.causal and len(self.positions) == 1):
            reason = f"is_causal is {is_causal}, but the ContextParallel has causal={self.causal}"
        if reason:
            self.group.refuse("attention_forward", reason)
        return self.attention(query, key, value, scale)

    def __enter__(self) -> ContextParallel:
        """Until the block ends, this thread's `scaled_dot_product_attention` is `attention`."""
        _sdpa.enter(self)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if _sdpa.leave() == 0 and error_type is None:
            raise weft.InvalidArgumentError(
                "`with cp:` saw no call of scaled_dot_product_attention, so the model attended "
                "to this rank's tokens "
                'alone: load it with attn_implementation="sdpa", or call cp.attention in it'
            )
