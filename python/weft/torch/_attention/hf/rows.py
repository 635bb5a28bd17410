"""The padding, packing and positions of a model's call, from the shards that the ranks pass."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from weft.torch._attention import padding
from weft.torch._attention.guard import batches
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.plan import Plan
from weft.torch._tensors import all_gather_ints


class Rows(NamedTuple):
    """The tensors are whole, on the CPU, and the same on all ranks."""

    is_real: Tensor | None = None  # None without padding
    starts: Tensor | None = None  # of the packed documents that the plan lacks
    positions: Tensor | None = None  # None for the model's own numbering

    @property
    def is_masked(self) -> bool:
        return self.is_real is not None or self.starts is not None


def by_row(mask: object) -> Tensor | None:
    """A mask of [batch, tokens]. Any other is the model's to use, and attention's to check."""
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _check_not_by_shard(plan: Plan, whole: Tensor, is_real: Tensor | None, has_mask: bool) -> None:
    """Positions that a rank has made for its shard must not pass for those of a packed row."""
    if is_real is None:
        is_real = torch.ones_like(whole, dtype=torch.bool)
    whole, is_real, indices = torch.broadcast_tensors(whole, is_real, plan.document_positions)
    steps, within = whole.diff(), is_real[:, 1:] & is_real[:, :-1] & (indices[:, 1:] > 0)

    def rises_by_one(own: Tensor) -> bool:
        rows = zip(whole[:, own], is_real[:, own], strict=True)
        return all((row[counts].diff() == 1).all() for row, counts in rows)

    if (falls := (steps <= 0) & within).any():
        if plan.group.size == 1 or not all(
            rises_by_one(plan.positions(rank)) for rank in range(plan.group.size)
        ):
            falls &= whole[:, 1:] != whole[is_real].min()
        if len(found := falls.nonzero()):
            raise Unsplittable(
                f"position_ids do not rise at token {int(found[0, 1]) + 1} of the whole sequence, "
                "as if each rank had counted its own tokens: pass cp.positions, or give the whole "
                "position_ids to cp.prepare_batch or cp.shard"
            )
    if not has_mask and ((steps > 1) & within).any():
        raise Unsplittable(
            "position_ids have a gap, which without a mask starts another document: give the whole "
            "position_ids to cp.prepare_batch or cp.shard, or pass an attention_mask of ones"
        )


def read_rows(plan: Plan, arguments: dict[str, Any], batch: int, is_exact: bool) -> Rows:
    """A collective, which also compares the ranks' batches.

    Positions that are left out, or are the plan's and not `is_exact`, stand for the model's own.
    """
    mask, given = by_row(arguments.get("attention_mask")), arguments.get("position_ids")
    if plan.mask_rows not in (1, batch):
        raise Unsplittable(
            f"the batch has {batch} rows, but the ContextParallel's mask has {plan.mask_rows}"
        )
    has_mask, has_positions = "attention_mask" in arguments, False
    if given is not None:
        if not isinstance(given, Tensor) or given.shape[-1:] != (plan.own_tokens,):
            raise Unsplittable(
                f"position_ids must be a tensor of this rank's {plan.own_tokens} tokens"
            )
        has_positions = is_exact or not (given.cpu() == plan.own_positions).all()
    own = [
        batches.source_of(arguments.values()),
        hash((batch, has_mask)),
        mask is not None and not (mask == 1).all(),
        has_positions,
        is_exact or batches.source_of([given]) != 0,
    ]
    sources, forms, padded, numbered, known = all_gather_ints(plan.group, own)
    batches.check_same("context_parallel", "tokens or labels", sources)
    batches.check_same("context_parallel", "sizes or arguments", forms)

    is_real, starts, positions = plan.is_real, None, None
    if any(padded):
        if mask is None:
            raise Unsplittable("attention_mask must be [batch, tokens] on all ranks or on none")
        whole = plan.gather(mask.cpu().float(), 1)
        with plan.group._refusing("context_parallel"):
            of_call = padding.real_tokens(plan, whole)
        is_real = of_call if is_real is None or of_call is None else is_real & of_call
    if any(numbered):
        given = plan.own_positions if given is None else given.cpu().long()
        positions = plan.gather(given, given.ndim - 1)
    if positions is not None and positions.ndim <= 2:
        positions = positions.view(-1, plan.length)
        if not all(known):
            _check_not_by_shard(plan, positions, is_real, has_mask)
        starts = None if has_mask else padding.packed_starts(plan, positions)
    return Rows(None if is_real is None else is_real.expand(batch, -1), starts, positions)
