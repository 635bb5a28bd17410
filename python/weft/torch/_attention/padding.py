"""The mask of a batch whose rows are padded or packed. All tensors are whole and on the CPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from weft.torch._attention.plan import Plan
from weft.torch._tensors import values_of


def check_rows(plan: Plan, tensor: Tensor, name: str) -> Tensor:
    tensor, rows = values_of(tensor, name), plan.mask_rows
    has_rows = tensor.ndim == 2 and len(tensor) > 0 and (rows == 1 or len(tensor) in (1, rows))
    if not has_rows or tensor.shape[1] != plan.length:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be "
            f"[{rows if rows > 1 else 'batch'}, {plan.length}]"
        )
    return tensor.cpu()


def real_tokens(plan: Plan, attention_mask: Tensor) -> Tensor | None:
    """Which tokens are not padding, or None if there is no padding."""
    mask = check_rows(plan, attention_mask, "attention_mask")
    if len(others := mask[(mask != 0) & (mask != 1)]):
        raise ValueError(
            f"attention_mask holds {others[0].item()}, but may hold only 0 for padding and 1"
        )
    return None if mask.all() else mask.bool()


def packed_starts(plan: Plan, position_ids: Tensor) -> Tensor | None:
    """Where the positions do not rise by 1, or None if the plan's documents start there anyway."""
    steps = check_rows(plan, position_ids, "position_ids").diff()
    starts = F.pad(steps != 1, (1, 0)) & (plan.document_positions > 0)
    return starts if starts.any() else None


def _lengths(starts: Tensor) -> list[int]:
    lengths: list[int] = F.pad(starts, (0, 1), value=True).nonzero()[:, 0].diff().tolist()
    return lengths


def real_keys(is_real: Tensor, starts: Tensor) -> Tensor:
    """The real tokens of each token's document, as [first or end, row, token]."""
    is_real, starts = torch.broadcast_tensors(is_real, starts)
    length, documents = is_real.shape[1], starts.cumsum(1) - 1
    tokens = torch.arange(length, device="cpu").expand_as(documents)

    def by_document(values: Tensor, reduction: str) -> Tensor:
        reduced = values.scatter_reduce(1, documents, values, reduction, include_self=False)
        return reduced.gather(1, documents)

    end = by_document((tokens + 1) * is_real, "amax")
    first = by_document(tokens.where(is_real, length), "amin").minimum(end)
    if len(holes := (~is_real & (first <= tokens) & (tokens < end)).nonzero()):
        row, token = holes[0].tolist()
        raise ValueError(
            f"attention_mask is 0 at token {token} of row {row}, between tokens that count, but "
            "padding must be at the start or the end of a document: move it there"
        )
    return torch.stack([first, end])


def masked(
    plan: Plan, is_real: Tensor | None, starts: Tensor | None, is_read: Tensor | None = None
) -> Plan:
    """A collective that adds padding, and documents that begin at `starts`, to the plan's mask.

    Padding is no query's key. It has no keys either, except where its result `is_read`.
    """
    documents, all_starts, limits = plan.documents, plan.document_positions == 0, None
    with plan.group._refusing("context_parallel"):
        if starts is not None:
            all_starts = all_starts | starts
            documents = [_lengths(row) for row in all_starts]
        if plan.is_real is not None:
            is_real = plan.is_real if is_real is None else is_real & plan.is_real
        if is_real is not None:
            attends = is_real if is_read is None else is_real | is_read
            limits = real_keys(is_real, all_starts)
            limits = torch.stack([each * attends for each in limits])
    result = plan.masked(documents, limits)
    result.is_real = is_real
    return result
