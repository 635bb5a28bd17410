"""What some models need to run on a shard. The probe checks each on the model at hand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.plan import Plan


def loss_share(logits: Tensor, labels: Tensor, count: Tensor | int) -> Tensor:
    """In place of a loss that is the mean over the shard, as BART's and Whisper's is."""
    labels = labels.to(logits.device).flatten()
    total = F.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum")
    return total / torch.as_tensor(count, device=total.device)


def _own_real_tokens(plan: Plan) -> Tensor | None:
    """Which of the tokens that the model has are not padding, or None if it has no padding."""
    forward_pass = probe.current()
    if isinstance(forward_pass, WholePass):
        return forward_pass.is_real
    if isinstance(forward_pass, ShardPass):
        is_real, own = forward_pass.whole.is_real, forward_pass.positions[0]
    else:
        is_real, own = None if forward_pass else plan.is_real, plan.positions(plan.group.rank)
    return None if is_real is None else is_real[:, own]


@_disable_dynamo
def _balancing_share(active: scope.Scope, logits: Any, experts: int, top_k: int) -> Tensor:
    """This rank's share of the sum over experts of their load times their mean probability.

    The loads are those of all ranks' tokens. They have no gradient, so the loss is a sum over
    the tokens, and only the counts travel. Padding counts in neither.
    """
    device, is_real = logits[0].device, _own_real_tokens(active.plan)
    real = slice(None) if is_real is None else is_real.flatten().nonzero()[:, 0].to(device)
    counts = torch.zeros(experts, dtype=torch.int64, device=device)
    sums = torch.zeros(experts, device=device)
    for layer in logits:
        probabilities = layer.to(device).softmax(-1).flatten(0, -2)[real]
        counts += probabilities.topk(top_k).indices.flatten().bincount(minlength=experts)
        sums = sums + probabilities.float().sum(0)
    forward_pass = probe.current()
    if forward_pass is None:
        active.plan.sum_over_batch(counts)
    elif isinstance(forward_pass, WholePass):
        forward_pass.expert_counts = counts
    elif isinstance(forward_pass, ShardPass) and forward_pass.whole.expert_counts is not None:
        counts = forward_pass.whole.expert_counts
    rows = counts.sum() / top_k
    return experts * (counts / rows * sums / rows).sum()


def share_balancing_loss(source: Any) -> None:
    """Replaces the function of a model's source file that computes its routers' loss."""
    original: Callable[..., Any] | None = getattr(source, "load_balancing_loss_func", None)
    if original is None or hasattr(original, "_weft_original"):
        return

    @functools.wraps(original)
    def balancing_loss(*args: Any, **kwargs: Any) -> Any:
        active = scope.current()
        if active is None or len(args) < 3 or not isinstance(args[0], tuple) or not args[0]:
            return original(*args, **kwargs)
        share = _balancing_share(active, *args[:3])
        return original(*args, **kwargs) if isinstance(probe.current(), WholePass) else share

    vars(balancing_loss)["_weft_original"] = original
    source.load_balancing_loss_func = balancing_loss
