"""Whether the ranks hold the same tensors, but for rounding, without sending them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import weft

_PROJECTIONS = 6


def _weights(count: int, device: torch.device) -> Tensor:
    """Irregular, of mean square 1, and the same on every rank."""
    steps = torch.arange(count, device=device) * 2654435761 % 65521
    return (steps * steps % 65521 / 65521 - 0.5) * 12**0.5


def signature(tensor: Tensor | None) -> Tensor:
    """A few projections, after the difference between them that rounding explains."""
    if tensor is None or tensor.numel() == 0:
        return torch.zeros(1 + _PROJECTIONS, device="cpu")
    tensor = tensor.detach()
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    with torch.autocast(rows.device.type, enabled=False):
        by_row = (rows @ (_weights(rows.shape[1] + 1, rows.device)[1:]).to(rows.dtype)).float()
        weights = _weights(len(by_row) * _PROJECTIONS + 1, rows.device)[1:]
        projections = by_row @ weights.view(-1, _PROJECTIONS)
    rounding = by_row.norm() * max(1e-3, 2 * torch.finfo(tensor.dtype).eps)
    return torch.cat([rounding[None], projections]).cpu()


def differing(group: weft.Group, signatures: Sequence[Tensor]) -> list[bool]:
    """A collective. Values that are not finite differ from none, since a loss scaler skips them."""
    own = torch.stack(list(signatures))
    group.all_gather(own, gathered := own.new_empty((group.size, *own.shape)))
    rounding, projections = gathered[..., 0].amax(0), gathered[..., 1:]
    spread = (projections.amax(0) - projections.amin(0)).amax(1)
    differs: list[bool] = (spread > rounding).tolist()
    return differs
