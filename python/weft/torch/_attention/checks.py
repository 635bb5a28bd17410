"""Checks of an attention call's tensors and mask, which the C library cannot make."""

from __future__ import annotations

import torch
from torch import Tensor

from weft.torch._attention.plan import NO_WINDOW, PLANS_WINDOW, Plan, Shape
from weft.torch._tensors import FLOAT_TYPES

# A mask is checked so many queries at a time, so that the check needs little memory.
_COMPARED_QUERIES = 1024


def check_finds_mask(plan: Plan) -> None:
    # A backward pass repeats calls that have been checked.
    if plan.has_masked_batches and torch._C._current_graph_task_id() == -1:
        raise ValueError(
            "this ContextParallel has prepared a padded or packed batch, whose mask only the call "
            "of a transformers model finds by itself: run other code inside "
            "cp.masked(attention_mask, position_ids), or cp.masked() for a batch with neither"
        )


def check_inputs(plan: Plan, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Shape:
    tokens = plan.own_tokens
    check_finds_mask(plan)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q, k and v must be on one device")
        if tensor.dtype not in FLOAT_TYPES or tensor.dtype != q.dtype:
            raise ValueError(
                f"{name} is {tensor.dtype}, but q, k and v must share float32 or a 16-bit float"
            )
        if tensor.ndim != 4 or tensor.shape[2] != tokens:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but must be [batch, heads, {tokens}, "
                f"dim]: this rank holds {tokens} of the {plan.length} tokens, as cp.shard "
                "gives them"
            )
    batch, heads, _, head_size = q.shape
    is_empty = k.shape[1] == 0 or v.shape[3] == 0 < head_size
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (batch, head_size) or is_empty:
        raise ValueError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, "
            "but may differ only in q's heads and v's head size"
        )
    return Shape(
        batch,
        heads,
        k.shape[1],
        head_size,
        v.shape[3],
        FLOAT_TYPES[q.dtype],
        scale,
        window,
        torch.get_num_threads(),
        not q.is_cpu,
    )


def band(tokens: int, causal: bool, window: int, device: torch.device) -> Tensor:
    """Which keys each query sees, in a sequence of one document."""
    span = tokens if window == NO_WINDOW else min(window, tokens)
    everything = torch.ones(tokens, tokens, dtype=torch.bool, device=device)
    return everything.tril(0 if causal else span - 1).triu(1 - span)


def seen_by(mask: Tensor) -> Tensor | None:
    """A mask as booleans, or None if it is a bias."""
    if not mask.is_floating_point():
        return mask
    seen = mask == 0
    return seen if (seen | (mask <= torch.finfo(mask.dtype).min)).all() else None


def _as_a_model_builds_it(plan: Plan, window: int) -> Tensor:
    """The key intervals that a model derives from its configuration, taking the shard as whole."""
    window = plan.window if window == PLANS_WINDOW else window
    span = plan.own_tokens if window == NO_WINDOW else min(window, plan.own_tokens)
    queries = torch.arange(plan.own_tokens, device="cpu")[None]
    return torch.stack([queries + 1 - span, queries + (1 if plan.causal else span)])


def _among_own_tokens(plan: Plan, window: int) -> Tensor:
    rank = plan.group.rank
    return torch.searchsorted(plan.positions(rank), plan.intervals(rank, window).long())


def _says(mask: Tensor, intervals: Tensor) -> bool:
    """`intervals` is [first or end key, mask row, query]."""
    tokens = intervals.shape[2]
    first, end = intervals.to(mask.device)[:, :, None, :, None]
    keys = torch.arange(tokens, device=mask.device)
    mask = mask.expand(*mask.shape[:-2], tokens, tokens)
    for start in range(0, tokens, _COMPARED_QUERIES):
        at = ..., slice(start, start + _COMPARED_QUERIES), slice(None)
        if (seen := seen_by(mask[at])) is None:
            raise ValueError("the model passed a bias, but attention across ranks can add none")
        if (seen != ((first[at] <= keys) & (keys < end[at]))).any():
            return False
    return True


def check_mask(plan: Plan, mask: Tensor, window: int) -> None:
    """A mask cannot describe other ranks' keys, so it may only repeat what the plan says."""
    if any(
        _says(mask, build(plan, window)) for build in (_as_a_model_builds_it, _among_own_tokens)
    ):
        return
    raise ValueError(
        "the model passed a mask that says something else than the plan: give ContextParallel the "
        "same causal, window and documents, and give padding to cp.prepare_batch or cp.masked"
    )
