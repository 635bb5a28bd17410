"""The probe of a transformers model: its trial must give the same results whole and as shards."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from weft.torch._attention import scope
from weft.torch._attention.guard.probe import Result, Sample, Unsplittable, first_difference
from weft.torch._attention.hf import layers, whole_layers
from weft.torch._attention.hf.adapters import loss_share
from weft.torch._attention.hf.batch import IGNORED_LABEL, loss_arguments, next_tokens
from weft.torch._attention.hf.heads import SPAN, Head, NextTokens, Spans, TokenLabels, span_loss
from weft.torch._attention.hf.masked_probe import (
    Padding,
    probe_documents,
    probe_packing,
    probe_padding,
)
from weft.torch._attention.hf.positions import Positions
from weft.torch._attention.hf.rows import Rows
from weft.torch._attention.hf.trial import FailsUnsplit, Run, Trial, differ

_OWN_LOSS = "pass no labels, and compute a loss of your own"


class Loss(Enum):
    """A causal language model's on a shard. Unless a share, weft computes one from the logits."""

    SHARE = auto()
    MEAN = auto()
    UNSHIFTED = auto()  # a mean too, and the model leaves it to the caller to shift the labels


class ProbeResult(NamedTuple):
    positions: Positions
    loss: Loss = Loss.SHARE
    longest: float = math.inf  # the longest document for which the masks are right
    why_not_longer: str = ""
    needless_masks: tuple[int, ...] = ()
    chunks: tuple[int, ...] = ()
    padding: Padding = Padding()
    mixers: tuple[str, ...] = ()  # the names of what mixes tokens beside attention
    keeps_masks: bool = False


def _run_with_loss(trial: Trial, **labels: Any) -> Run:
    try:
        return trial.run_whole(**labels)
    except FailsUnsplit as error:
        trial.run_whole()  # raises, unless only the loss failed
        raise Unsplittable(f"{error}; {_OWN_LOSS}") from None


def _surplus(trial: Trial, output: Any, own: Tensor) -> float:
    """What a model's loss has beyond its tokens' share of the next-token loss."""
    if output.get("logits") is None:  # a fused loss
        return float(output["loss"])
    arguments = loss_arguments(next_tokens(trial.ids), own)
    share = loss_share(output["logits"], arguments["labels"], arguments["num_items_in_batch"])
    return float(output["loss"] - share)


def _kind_of_loss(trial: Trial, whole: Run, shards: list[Run], bound: float) -> Loss:
    """Each loss is compared with its own pass's logits, so that their rounding cancels."""
    everything, loss = trial.in_order, whole.output["loss"]
    rounding = max(1e-5, 4 * torch.finfo(loss.dtype).eps) * abs(float(loss))
    wanted = _surplus(trial, whole.output, everything)
    parts = zip(shards, trial.shards, strict=True)
    got = sum(_surplus(trial, run.output, own) for run, own in parts)
    if abs(got - wanted) <= rounding + bound * abs(wanted):
        return Loss.SHARE
    if abs(wanted) <= rounding:
        return Loss.MEAN
    unshifting = trial.run_whole(labels=next_tokens(trial.ids)).output
    if abs(_surplus(trial, unshifting, everything)) <= rounding:
        return Loss.UNSHIFTED
    raise Unsplittable(f"the loss of {trial.head.name} is not a sum over the tokens: {_OWN_LOSS}")


def _check_token_loss(trial: Trial, output: Any) -> None:
    if (logits := output.get("logits")) is not None and logits.ndim == 3:
        labels = (trial.ids % logits.shape[2]).index_fill(1, trial.ids.new_ones(1), IGNORED_LABEL)
        output = _run_with_loss(trial, labels=labels).output
        wanted = loss_share(output["logits"], labels, labels.numel() - 1)
        if "loss" in output and not differ(output["loss"], wanted):
            return
    raise Unsplittable(
        f"the loss of {trial.head.name} is not the mean cross-entropy of its tokens: {_OWN_LOSS}"
    )


def _check_span_loss(trial: Trial) -> None:
    span = trial.ids.new_tensor([[1], [4]])
    output = _run_with_loss(trial, **dict(zip(SPAN, span, strict=True))).output
    if {"loss", "start_logits", "end_logits"} <= output.keys():
        start, end = map(span_loss, (output["start_logits"], output["end_logits"]), span)
        if not differ(output["loss"], (start + end) / 2):
            return
    raise Unsplittable(
        f"the loss of {trial.head.name} is not the cross-entropy of a start and an end: {_OWN_LOSS}"
    )


def _check_kept_logits(trial: Trial, output: Any) -> None:
    some = trial.in_order[1::2].to(trial.ids.device)
    for keep, tokens in ((4, slice(-4, None)), (some, some)):
        kept = trial.run_whole(logits_to_keep=keep).output["logits"]
        wanted, got = ([Sample("logits", each[0])] for each in (output["logits"][:, tokens], kept))
        if first_difference(wanted, got):
            raise Unsplittable(
                f"{trial.head.name} does not choose its logits by logits_to_keep: leave it out, "
                "and choose among them by cp.positions"
            )


def _examine(trial: Trial, rows: Rows) -> ProbeResult:
    head = trial.head
    if whole_layers.is_hybrid(head.model):
        trial.blame_a_layer()
    predicts = isinstance(head, NextTokens) and head.has_loss
    whole = _run_with_loss(trial, labels=trial.ids) if predicts else trial.run_whole()
    seen = whole.forward_pass
    if not seen.attention_calls and not seen.mixers:
        trial.blame_a_layer()
        raise Unsplittable(scope.NO_ATTENTION)
    if (kinds := layers.other_kinds(trial.config)) and not seen.mixers:
        raise Unsplittable(f"in {head.name}, {layers.why_not_kind(kinds[0])}")
    try:
        shards = [trial.run_shard(own, whole) for own in trial.shards]
        bound = trial.compare(whole, shards)
    except Unsplittable:
        trial.blame_a_layer()
        raise
    loss = _kind_of_loss(trial, whole, shards, bound) if predicts else Loss.SHARE
    if isinstance(head, NextTokens) and head.kept is not None:
        _check_kept_logits(trial, whole.output)
    elif isinstance(head, TokenLabels) and head.has_loss:
        _check_token_loss(trial, whole.output)
    elif isinstance(head, Spans) and head.has_loss:
        _check_span_loss(trial)

    padding = Padding()
    if rows.is_real is not None and seen.longest:
        padding = probe_padding(trial)
    if rows.starts is not None and seen.longest:
        probe_packing(trial)
    if seen.mixers and (rows.starts is not None or head.plan.has_documents):
        probe_documents(trial)
    limit = seen.longest, seen.why_not_longer
    of_masks = seen.needless_masks(), tuple(sorted(seen.chunks))
    mixers = tuple(dict.fromkeys(seen.mixers))
    return ProbeResult(trial.positions, loss, *limit, *of_masks, padding, mixers, seen.keeps_masks)


def running_mixers_whole(model: nn.Module, examine: Callable[[], Result]) -> Result:
    """Calls `examine`, and again after making each layer whole that it blames."""
    first = None
    while True:
        try:
            return examine()
        except Unsplittable as error:
            if whole_layers.add_with_its_like(model, error.layer):
                first = first or error
            elif first is None:
                raise
            else:
                names = ", ".join(whole_layers.names(model))
                raise Unsplittable(f"{first}. With {names} run whole, {error}") from None


def probe_model(
    head: Head, rows: Rows, module: nn.Module, invoke: Callable[..., Any], arguments: dict[str, Any]
) -> ProbeResult:
    """Raises Unsplittable unless calls like this one give one process's results on shards.

    `invoke` calls `module`, which is the head's model or a wrapper around it.
    """
    trial = Trial(head, module, invoke, arguments)

    def sample() -> list[Sample]:
        return trial.run_whole().token_samples()

    return running_mixers_whole(
        head.model, lambda: trial.probe.conclude(lambda: _examine(trial, rows), sample)
    )
