"""Sinks around any kernel. A sink is a key whose value is 0, so it merges by the log-sum-exp.

Given the merged results, a kernel's backward pass is right as it is. Tensors are [batch, head,
token, size], on the rank that holds the tokens.
"""

from __future__ import annotations

import torch
from torch import Tensor

from weft.torch._attention.uploads import upload


def add_sinks(sinks: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Changes `out` in place."""
    # A query without keys has a log-sum-exp of -infinity, and subtracting that would give NaN.
    sinks = upload(sinks, lse.device).clamp_min(torch.finfo(torch.float32).min)[:, None]
    return out.mul_((lse - sinks).sigmoid_()[..., None]), torch.logaddexp(lse, sinks)


def sinks_gradient(sinks: Tensor, out: Tensor, grad: Tensor, lse: Tensor) -> Tensor:
    """The share of these tokens."""
    weights = (upload(sinks, lse.device)[:, None] - lse).exp_()
    return weights.mul_((out.float() * grad).sum(3)).sum((0, 2)).neg_()
