"""What C cannot know of a call's tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from weft.torch._attention.plan import NO_WINDOW, PLANS_WINDOW, Plan, Shape
from weft.torch._tensors import FLOAT_TYPES


def check_inputs(plan: Plan, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int) -> Shape:
    tokens = plan.own_tokens
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.device != q.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but q, k and v must share the CPU or one GPU"
            )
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
    if k.shape != v.shape or (k.shape[0], k.shape[3]) != (batch, head_size) or k.shape[1] == 0:
        raise ValueError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, "
            "but may differ only in q's heads"
        )
    return Shape(
        batch,
        heads,
        k.shape[1],
        head_size,
        FLOAT_TYPES[q.dtype],
        scale,
        window,
        torch.get_num_threads(),
    )


def _among_own_tokens(plan: Plan, window: int, device: torch.device) -> Tensor:
    first, end = plan.intervals(plan.group.rank, window).to(device)[:, :, None, :, None]
    positions = plan.positions(plan.group.rank).to(device)
    return torch.logical_and(first <= positions, positions < end)


def band(tokens: int, causal: bool, window: int, device: torch.device) -> Tensor:
    """Which keys each query sees, in a sequence of one document."""
    reach = tokens if window == NO_WINDOW else min(window, tokens)
    everything = torch.ones(tokens, tokens, dtype=torch.bool, device=device)
    return everything.tril(0 if causal else reach - 1).triu(1 - reach)


def _as_a_model_builds_it(plan: Plan, window: int, device: torch.device) -> Tensor:
    """From its configuration, taking the shard for the whole sequence."""
    window = plan.window if window == PLANS_WINDOW else window
    return band(plan.own_tokens, plan.causal, window, device)


def seen_by(mask: Tensor) -> Tensor | None:
    """A mask as booleans, or None if it is a bias."""
    if not mask.is_floating_point():
        return mask
    seen = mask == 0
    return seen if (seen | (mask <= torch.finfo(mask.dtype).min)).all() else None


def check_mask(plan: Plan, mask: Tensor, window: int) -> None:
    """A mask cannot describe other ranks' keys, so it may only repeat what the plan says."""
    if (seen := seen_by(mask)) is None:
        raise ValueError("the model passed a bias, but attention across ranks can add none")
    for build in (_as_a_model_builds_it, _among_own_tokens):
        if (seen == build(plan, window, mask.device)).all():
            return
    raise ValueError(
        "the model passed a mask that says something else than the plan: give ContextParallel the "
        "same causal, window and documents, and use cp.prepare_batch or an attention_mask of ones. "
        "Pad on the right, and leave the padding out through the labels alone"
    )
