"""What a model does after its backbone, and what weft does so that it gives one process's results.

A head's `loss` is always this rank's share. The probe checks each head on the model at hand.
"""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from weft.torch._attention.gradients import replication
from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf import pooling
from weft.torch._attention.hf.adapters import loss_share
from weft.torch._attention.hf.batch import (
    IGNORED_LABEL,
    TOKEN_LABELS,
    has_edited_labels,
    next_tokens,
)
from weft.torch._attention.plan import Plan

OF_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")
SPAN = ("start_positions", "end_positions")
_POOLING = ("ForSequenceClassification", "ForNextSentencePrediction")


class Head:
    """One that has a result for each token, and no loss, or none at all.

    Making a head takes out of `arguments` what the model must not get as it is.
    """

    is_plain = True
    """The model's call needs nothing from this head."""
    has_loss = False

    def __init__(self, plan: Plan, model: Any, arguments: dict[str, Any]) -> None:
        self.plan, self.model, self.name = plan, model, type(model).__name__
        self.same_on_ranks: dict[str, Tensor | None] = {}
        """The arguments that are whole."""
        self._take(arguments)

    def _take(self, arguments: dict[str, Any]) -> None:
        for key in (*OF_THE_LOSS, TOKEN_LABELS):
            arguments.pop(key, None)

    def read_tokens(self) -> Tensor | None:
        """A collective. The tokens whose results count even if they are padding, on the CPU."""
        return None

    def begin(self, arguments: dict[str, Any], is_real: Tensor | None, undo: ExitStack) -> None:
        """A collective that completes `arguments`. `undo` closes after the model's call."""

    def results(self, output: Any) -> dict[str, Tensor]:
        """A collective that gives the fields to replace in the model's output."""
        return {}

    def _labelled(self, labels: Tensor) -> Tensor:
        return self.plan.gather(labels.cpu() != IGNORED_LABEL, 1)

    def _check_unedited(self, arguments: dict[str, Any]) -> None:
        if probe.current() is None and has_edited_labels(arguments):  # a probe replaces labels
            raise Unsplittable(
                f"the labels of {self.name} have changed since cp.prepare_batch shifted and "
                "counted them: change them before, and pass them to it"
            )

    def _take_unshifted(self, arguments: dict[str, Any]) -> Any:
        """The labels for a head that predicts no next token. A text's own tokens are none."""
        labels, shifted = arguments.get("labels"), arguments.get("shift_labels")
        if isinstance(labels, Tensor) and shifted is not None and labels.shape == shifted.shape:
            self._check_unedited(arguments)
            labels = arguments.get(TOKEN_LABELS)
        elif labels is not None and shifted is None and "num_items_in_batch" in arguments:
            raise Unsplittable(
                f"{self.name} was given num_items_in_batch, which only some such heads use: leave "
                "it out, and scale the loss"
            )
        Head._take(self, arguments)
        return labels


class NextTokens(Head):
    """A causal language model's, which may keep only some logits."""

    replaces_loss = False
    """The model's loss is no share, so weft computes one from the logits."""

    def _take(self, arguments: dict[str, Any]) -> None:
        self._is_text = arguments.pop(TOKEN_LABELS, None) is None
        self._labels: Tensor | None = arguments.get("shift_labels")
        self._count = arguments.get("num_items_in_batch", 0)
        self._unsplit_labels = arguments.get("labels") if self._labels is None else None
        self.has_loss = "labels" in arguments and (self.plan.is_split or self._labels is not None)
        if self.has_loss:
            self._check_labels(arguments)
        self.kept: Tensor | None = None
        """The indices of the kept logits, among the tokens of all whole rows laid end to end."""
        keep = arguments.get("logits_to_keep", 0)
        if isinstance(keep, Tensor) or keep != 0:
            rows = len(arguments.get("input_ids", arguments.get("inputs_embeds", ())))
            self.kept, self.is_plain = self._indices(arguments.pop("logits_to_keep"), rows), False
        self.same_on_ranks["logits_to_keep"] = self.kept

    def _check_labels(self, arguments: dict[str, Any]) -> None:
        if not (self.model.can_generate() and self.plan.causal):
            raise Unsplittable(
                f"{self.name} has labels, but only a causal language model's can be split in this "
                "call: pass none, and compute a loss of your own"
            )
        if any(key not in arguments for key in OF_THE_LOSS):
            raise Unsplittable(
                f"{self.name} would shift and average the labels within this rank's tokens: take "
                "them from cp.prepare_batch, with shift_labels and num_items_in_batch"
            )
        self._check_unedited(arguments)

    def check_labels_are_text(self) -> None:
        """Others may have been shifted already, as this model needs them without weft."""
        if not self._is_text:
            raise Unsplittable(
                f"{self.name} leaves it to the caller to shift the labels, but cp.prepare_batch "
                "does that: give it labels that equal input_ids, or are -100"
            )

    def _indices(self, keep: Any, rows: int) -> Tensor:
        indices = torch.arange(rows * self.plan.length, device="cpu").view(rows, -1)
        try:
            if not isinstance(keep, Tensor):
                return indices[:, -keep:]
            if (keep := keep.cpu()).ndim == 1:
                return indices[:, keep]
            return indices[keep] if keep.dtype == torch.bool else indices.take_along_dim(keep, 1)
        except (IndexError, RuntimeError, TypeError) as error:
            raise Unsplittable(
                f"logits_to_keep must be a count, or choose among all {self.plan.length} tokens: "
                f"{error}"
            ) from None

    def read_tokens(self) -> Tensor | None:
        read = None
        if self._labels is not None:
            read = self._labelled(self._labels)
        elif (labels := self._unsplit_labels) is not None:  # which the model may or may not shift
            read = self._labelled(labels) | self._labelled(next_tokens(labels))
        if self.kept is None:
            return read
        is_kept = torch.zeros(1, self.plan.length, dtype=torch.bool, device="cpu")
        is_kept[0, self.kept % self.plan.length] = True
        return is_kept if read is None else read | is_kept

    def begin(self, arguments: dict[str, Any], is_real: Tensor | None, undo: ExitStack) -> None:
        if self.kept is not None:
            self._keep_own(arguments, self.kept)
        if self.has_loss and self.replaces_loss:
            self.is_plain = False
            Head._take(self, arguments)

    def _keep_own(self, arguments: dict[str, Any], kept: Tensor) -> None:
        """The model computes the logits of those of this rank's tokens that any row keeps."""
        own = self.plan.positions(self.plan.group.rank)
        is_kept = torch.isin(own, kept % self.plan.length)
        device = arguments["attention_mask"].device
        arguments["logits_to_keep"] = columns = is_kept.nonzero()[:, 0].to(device)
        self._computed = own[is_kept]
        if self._labels is None or not self.has_loss:
            return
        missed = (self._labels.cpu()[:, ~is_kept] != IGNORED_LABEL).sum()
        # No loss is better than a part of it.
        if probe.current() is None and replication.total(self.plan, missed):
            self.has_loss = False
            Head._take(self, arguments)
        else:
            self._labels = self._labels[:, columns.to(self._labels.device)]
            arguments["labels"] = arguments["shift_labels"] = self._labels

    def _kept_logits(self, logits: Tensor, kept: Tensor) -> Tensor:
        if logits.shape[1] != len(self._computed):
            self.plan.group.refuse("context_parallel", f"{self.name} ignored logits_to_keep")
        rows, tokens = kept // self.plan.length, kept % self.plan.length
        is_own = torch.isin(tokens, self._computed)
        own = logits[rows[is_own], torch.searchsorted(self._computed, tokens[is_own])]
        placed = logits.new_zeros(*kept.shape, *logits.shape[2:])
        placed[is_own] = own
        return replication.total(self.plan, placed)

    def results(self, output: Any) -> dict[str, Tensor]:
        fields = {}
        is_replaced = self.has_loss and self.replaces_loss and "logits" in output
        if is_replaced and self._labels is not None:
            fields["loss"] = loss_share(output["logits"], self._labels, self._count)
        if self.kept is not None:
            fields["logits"] = self._kept_logits(output["logits"], self.kept)
        return fields


class TokenLabels(Head):
    """Token classification and masked language models: the mean cross-entropy of the tokens."""

    def _take(self, arguments: dict[str, Any]) -> None:
        self._labels = labels = self._take_unshifted(arguments)
        self.has_loss, self.is_plain = labels is not None, labels is None
        is_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
        if self.has_loss and not (is_classes and labels.shape[1:] == (self.plan.own_tokens,)):
            raise Unsplittable(
                f"the labels of {self.name} must be a class for each of this rank's "
                f"{self.plan.own_tokens} tokens: take them from cp.prepare_batch or cp.shard"
            )

    def read_tokens(self) -> Tensor | None:
        return self._labelled(self._labels) if self.has_loss else None

    def results(self, output: Any) -> dict[str, Tensor]:
        if not self.has_loss:
            return {}
        count = replication.total(self.plan, (self._labels != IGNORED_LABEL).sum())
        return {"loss": loss_share(output["logits"], self._labels, count)}


def span_loss(logits: Tensor, positions: Tensor) -> Tensor:
    """Of the start or the end of answers. One that lies past the row is left out."""
    length = logits.shape[1]
    targets = positions.to(logits.device).flatten().clamp(0, length)
    return F.cross_entropy(logits, targets, ignore_index=length)


class Spans(Head):
    """Question answering: a softmax over all tokens of a row, which include its padding."""

    def _take(self, arguments: dict[str, Any]) -> None:
        self.same_on_ranks = {key: arguments.pop(key, None) for key in SPAN}
        self._span = [each for each in self.same_on_ranks.values() if each is not None]
        self.has_loss = len(self._span) == len(SPAN)
        self.is_plain = not self.has_loss
        if "shift_labels" not in arguments:
            arguments["labels"] = self._span or None
        self._take_unshifted(arguments)

    def read_tokens(self) -> Tensor | None:
        return torch.ones(1, self.plan.length, dtype=torch.bool, device="cpu")

    def results(self, output: Any) -> dict[str, Tensor]:
        if not self.has_loss:
            return {}
        own = torch.stack([output["start_logits"], output["end_logits"]])
        start, end = map(span_loss, replication.unshard(self.plan, own, 2), self._span)
        return {"loss": replication.as_share(self.plan, (start + end) / 2)}


class Pooled(Head):
    """Sequence classification. Every rank runs the model's own head on all tokens."""

    is_plain = False
    reads_all_padding = False

    def _take(self, arguments: dict[str, Any]) -> None:
        unshifted: Any = arguments.get(TOKEN_LABELS)
        labels = self._take_unshifted(arguments)
        if labels is not None and labels is unshifted:  # as many classes as tokens
            labels = replication.unshard(self.plan, labels, 1)
        self.labels = self.same_on_ranks["labels"] = labels
        self.has_loss = labels is not None
        self._own_ids: Tensor | None = arguments.get("input_ids")

    @functools.cached_property
    def _ids(self) -> Tensor | None:
        return None if self._own_ids is None else replication.unshard(self.plan, self._own_ids, 1)

    def read_tokens(self) -> Tensor | None:
        read = pooling.usual_tokens(self.plan, self.model, self._ids, self.plan.length)
        return read | self.reads_all_padding

    def begin(self, arguments: dict[str, Any], is_real: Tensor | None, undo: ExitStack) -> None:
        shards = {key: arguments[key] for key in pooling.WHOLE_INPUTS if key in arguments}
        mask = shards["attention_mask"]
        whole = mask.new_ones(len(mask), self.plan.length) if is_real is None else is_real.to(mask)
        given = {"input_ids": self._ids, "attention_mask": whole, "labels": self.labels}
        arguments.update((key, value) for key, value in given.items() if value is not None)
        join = functools.partial(pooling.join, self.plan, self.model.training, undo)
        undo.enter_context(pooling.backbone_on(self.model, shards, join))

    def results(self, output: Any) -> dict[str, Tensor]:
        loss = output.get("loss")
        return {} if loss is None else {"loss": replication.as_share(self.plan, loss)}


def kind_of_head(model: Any, causal: bool, arguments: dict[str, Any]) -> type[Head]:
    parameters = inspect.signature(type(model).forward).parameters
    kind: type[Head] = Head
    if any(each.__name__.endswith(_POOLING) for each in type(model).__mro__):
        kind = Pooled
    elif SPAN[0] in parameters:
        kind = Spans
    elif (model.can_generate() and causal) or "logits_to_keep" in arguments:
        kind = NextTokens
    elif "labels" in parameters:
        kind = TokenLabels
    return kind


def head_of(plan: Plan, model: Any, arguments: dict[str, Any]) -> Head:
    return kind_of_head(model, plan.causal, arguments)(plan, model, arguments)
