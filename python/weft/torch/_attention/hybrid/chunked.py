"""The recurrences in PyTorch's operators, for accelerators that have no fused kernel."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64


class Inputs(NamedTuple):
    """Each is [batch, tokens, heads, ...], as transformers and the fused kernels lay them out."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor  # the scan adds beta k vᵀ


def _by_chunk(tensor: Tensor, heads: int) -> Tensor:
    """[batch, heads, chunk, token, feature]. Tokens of zeros leave the state alone."""
    tensor = tensor.float() if tensor.ndim == 4 else tensor.float()[..., None]
    tensor = F.pad(tensor.transpose(1, 2), (0, 0, 0, -tensor.shape[1] % _CHUNK))
    if tensor.shape[1] != heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[1], 1)
    return torch.unflatten(tensor, 2, (-1, _CHUNK))


def recur(
    is_delta_rule: bool, scale: float, inputs: Inputs, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. The terms are those of src/kernel/chunk.h."""
    batch, tokens, heads, width = inputs.v.shape
    with torch.autocast(inputs.v.device.type, enabled=False):
        q, k, v, log_decay, beta = (_by_chunk(each, heads) for each in inputs)
        # Each decay has a sum of its own, since a difference of two sums would cancel.
        decay = log_decay.expand(-1, -1, -1, -1, _CHUNK).tril(-1).cumsum(3).exp().tril()
        from_start, q, w = log_decay.cumsum(3).exp(), q * scale, k * beta
        parts = [q * from_start, (q @ w.mT) * decay, (w * decay[..., -1, :, None]).mT]
        parts += [from_start[..., -1:, :], v]
        if is_delta_rule:
            system, sides = ((k @ w.mT) * decay).tril(-1), torch.cat([v, k * from_start], 4)
            solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
            parts[-1:] = solved.split([width, k.shape[4]], 4)

        state = v.new_zeros((batch, heads, k.shape[4], width)) if state is None else state
        outputs = []
        # An index for each chunk would make the backward pass quadratic.
        for queries, scores, writes, whole, values, *keys in zip(
            *(each.unbind(2) for each in parts), strict=True
        ):
            residuals = values - keys[0] @ state if keys else values
            outputs.append(queries @ state + scores @ residuals)
            state = whole * state + writes @ residuals
    return torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).to(inputs.v.dtype), state
