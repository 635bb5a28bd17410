"""What some models need to run on a shard. The probe checks each on the model at hand."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.plan import Plan


class Positions:
    """How a model gets its tokens' positions."""

    def __init__(self, model: nn.Module) -> None:
        self._counter = next(
            (
                each
                for each in model.modules()
                if hasattr(each, "create_position_ids_from_input_ids")
            ),
            None,
        )
        self._tables = [
            table
            for owner in model.modules()
            if (table := owner._modules.get("embed_positions")) is not None
            and _takes_positions(table)
            and not _takes_positions(owner)
        ]

    @property
    def counts_tokens(self) -> bool:
        """RoBERTa numbers the tokens that are not padding, from the padding index on."""
        return self._counter is not None

    @property
    def needs_hooks(self) -> bool:
        """BART's decoder takes no positions, and hands indices to its position embedding."""
        return bool(self._tables)

    def counted(self, input_ids: Tensor | None, positions: Tensor) -> Tensor:
        """For whole rows, where `positions` count from the start of each document."""
        padding = getattr(self._counter, "padding_idx", 0)
        if input_ids is None:
            return positions + padding + 1
        counts = input_ids != padding
        totals = counts.cumsum(1)
        starts = (
            (torch.arange(positions.shape[1], device="cpu") - positions)
            .to(totals.device)
            .expand_as(totals)
        )
        earlier = (totals - counts.long()).gather(1, starts)
        return (totals - earlier) * counts + padding

    def hook(self, positions: Tensor, undo: ExitStack) -> None:
        """Until `undo` closes, the position embeddings are those of `positions`."""

        def before(table: nn.Module, args: Any, kwargs: Any) -> Any:
            device = next(table.parameters()).device
            return args, kwargs | {"position_ids": positions.flatten().to(device)}

        for table in self._tables:
            undo.enter_context(table.register_forward_pre_hook(before, with_kwargs=True))
            undo.enter_context(
                table.register_forward_hook(lambda _, __, out: out.reshape(*positions.shape, -1))
            )


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(type(module).forward).parameters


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
        active.plan.group.all_reduce(counts)
    elif isinstance(forward_pass, WholePass):
        forward_pass.expert_counts = counts
    elif isinstance(forward_pass, ShardPass) and forward_pass.whole.expert_counts is not None:
        counts = forward_pass.whole.expert_counts
    rows = counts.sum() / top_k
    return experts * (counts / rows * sums / rows).sum()


def share_balancing_loss(model: nn.Module) -> None:
    """Replaces the function of the model's source file that computes its routers' loss."""
    source: Any = sys.modules[type(model).forward.__module__]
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
