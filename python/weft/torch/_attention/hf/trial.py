"""A short sequence that a transformers model runs whole and as three shards."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import weft
from weft.torch._attention.guard.mixers import first_mixer
from weft.torch._attention.guard.probe import (
    OTHER_MIXING,
    Pass,
    Probe,
    Sample,
    Unsplittable,
    by_token,
    first_difference,
    noise,
    tolerance,
)
from weft.torch._attention.hf import pooling, whole_layers
from weft.torch._attention.hf.batch import loss_arguments, next_tokens
from weft.torch._attention.hf.heads import Head, NextTokens, Pooled
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.hf.pooling import HIDDEN, POOLER_OUTPUT
from weft.torch._attention.hf.positions import Numbering, Positions
from weft.torch._attention.plan import Plan

_LONGEST = 45


class FailsUnsplit(Exception):
    """The model failed on the whole trial sequence, so the fault may be its own."""


class Run(NamedTuple):
    forward_pass: Any
    output: Any
    backbones: Any = None  # the output of the backbone, under a head that pools

    def token_samples(self) -> list[Sample]:
        """Of a whole pass."""
        whole = self.forward_pass
        results = [(name, each) for name, each in results_of(self.output) if each.ndim == 3]
        return [*whole.samples, *(whole.sample(name, each, 1) for name, each in results)]


def trial_length(plan: Plan) -> int:
    return max(6, min(_LONGEST, plan.longest_document))


def results_of(output: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A backbone's pooler reads the shard's first token, and its output is dropped."""
    for name, value in output.items():
        for each in value if isinstance(value, tuple) else [value]:
            is_result = isinstance(each, Tensor) and each.is_floating_point()
            if is_result and name not in ("loss", POOLER_OUTPUT):
                yield name, each


class Trial:
    """One row that is like the call's. `invoke` calls `module`: the model, or its wrapper."""

    def __init__(
        self, head: Head, module: nn.Module, invoke: Callable[..., Any], arguments: dict[str, Any]
    ) -> None:
        self.head, self._invoke = head, invoke
        self.probe, self.positions = Probe(module, None), Positions(head.model)
        self._settings = {
            name: value
            for name, value in arguments.items()
            if isinstance(value, bool | int | float | str) and name != "num_items_in_batch"
        } | {"use_cache": False}

        length, rng = trial_length(head.plan), torch.Generator().manual_seed(0)
        self._key = "input_ids" if "input_ids" in arguments else "inputs_embeds"
        given = arguments[self._key]
        self.config = head.model.config.get_text_config()
        words = self._words = getattr(self.config, "vocab_size", 128)  # some read characters
        self.ids = torch.randint(words, (1, length), generator=rng, device="cpu").to(given.device)
        # A model may act on such a token anywhere in the row, as ESM counts the masked ones.
        for index, name in ((1, "mask_token_id"), (3, "eos_token_id")):
            if (token := self._token(name)) is not None:
                self.ids[0, index] = token
        self.inputs = {"input_ids": self.ids}
        if "input_ids" not in arguments:
            self.inputs = {"inputs_embeds": noise((1, length, given.shape[2])).to(given) * 0.1}
        if "token_type_ids" in arguments:
            self.inputs["token_type_ids"] = torch.zeros_like(self.ids)
        self.inputs["attention_mask"] = torch.ones_like(self.ids)
        self.is_real: Tensor | None = None
        self.origins: Tensor | None = None
        self.numbering: Numbering | None = None
        """Gives the shards positions that do not count the padding."""
        self.in_order = torch.arange(length, device="cpu")
        shuffled = torch.randperm(length, generator=rng, device="cpu")
        self._thirds = [each.sort().values for each in shuffled.tensor_split(3)]
        self.shards = self._thirds if head.plan.is_split else [self.in_order]

    def _token(self, name: str) -> int | None:
        token = getattr(self.config, name, None)
        return token if isinstance(token, int) and 0 <= token < self._words else None

    def _with(self, **inputs: Tensor | None) -> Trial:
        other = copy.copy(self)
        other.inputs = {k: v for k, v in (self.inputs | inputs).items() if v is not None}
        other.shards = self._thirds
        return other

    def padded(self) -> Trial:
        """On both sides, with so many tokens that a difference in them alone counts."""
        pads = max(2, len(self.in_order) // 5)
        is_real = ((self.in_order >= pads) & (self.in_order.flip(0) >= pads))[None]
        mask, ids = is_real.to(self.ids), self.inputs.get("input_ids")
        if ids is not None and (pad := self._token("pad_token_id")) is not None:
            ids = ids.masked_fill(mask == 0, pad)
        other = self._with(attention_mask=mask, input_ids=ids)
        other.is_real = is_real
        return other

    def packed(self) -> Trial:
        cut = len(self.in_order) // 3
        positions = torch.cat([self.in_order[:cut], self.in_order[:-cut]])[None]
        other = self._with(attention_mask=None, position_ids=positions.to(self.ids.device))
        other.origins = self.in_order - positions
        return other

    def with_other_tokens(self, is_changed: Tensor) -> Trial:
        inputs = self.inputs[self._key].clone()
        inputs[:, is_changed] = inputs.roll(1, 1)[:, is_changed]
        return self._with(**{self._key: inputs})

    def _run(self, forward_pass: Pass, arguments: dict[str, Any]) -> Any:
        try:
            return self.probe.run(forward_pass, lambda: self._invoke(self._settings | arguments))
        except (weft.Error, Unsplittable):
            raise
        except Exception as error:
            raise (FailsUnsplit if isinstance(forward_pass, WholePass) else Unsplittable)(
                f"{self.head.name} cannot be shown to be right on a shard, because it failed on a "
                f"trial sequence: {type(error).__name__}: {error}"
            ) from error

    def _run_pooled(
        self,
        forward_pass: Pass,
        shards: dict[str, Tensor],
        arguments: dict[str, Any],
        replace: Callable[[Any], dict[str, Tensor]],
    ) -> Run:
        outputs = []

        def finish(output: Any) -> Any:
            outputs.append(output)
            forward_pass.samples.append(
                forward_pass.sample("its backbone's output", output[HIDDEN], 1)
            )
            return pooling.with_fields(output, replace(output))

        if isinstance(self.head, Pooled) and self.head.labels is not None:
            arguments = arguments | {"labels": self.head.labels[:1]}
        with pooling.backbone_on(self.head.model, shards, finish):
            return Run(forward_pass, self._run(forward_pass, arguments), *outputs[:1])

    def _set_up(self, whole: WholePass | None = None) -> WholePass:
        whole = whole or WholePass(self.head.plan.causal)
        whole.length, whole.is_real, whole.origins = len(self.in_order), self.is_real, self.origins
        whole.has_whole_layers = bool(whole_layers.names(self.head.model))
        return whole

    def run_whole(self, whole: WholePass | None = None, **more: Any) -> Run:
        whole = self._set_up(whole)
        if isinstance(self.head, Pooled):
            return self._run_pooled(whole, {}, self.inputs | more, lambda _: {})
        return Run(whole, self._run(whole, self.inputs | more))

    def _position_ids(self) -> Tensor:
        positions = self.in_order[None]
        if self.positions.counts_tokens:
            positions = self.positions.counted(self.inputs.get("input_ids"), positions)
        elif self.numbering and self.is_real is not None:
            positions = self.numbering(self.is_real, positions)
        return self.inputs.get("position_ids", positions.to(self.ids.device))

    def run_shard(self, own: Tensor, whole: Run, hidden: Tensor | None = None) -> Run:
        """As a rank would. A head that pools gets the whole run's states, or `hidden`."""
        shard, ones = ShardPass(own[None], whole.forward_pass), torch.ones_like(self.ids)
        inputs = self.inputs | {"position_ids": self._position_ids(), "attention_mask": ones}
        arguments = {name: value[:, own] for name, value in inputs.items()}
        if isinstance(self.head, NextTokens) and self.head.has_loss:
            arguments |= loss_arguments(next_tokens(self.ids), own)
        with ExitStack() as undo:
            self.positions.hook(shard.positions, undo)
            if whole.backbones is None:
                return Run(shard, self._run(shard, arguments))
            names = [name for name in pooling.WHOLE_INPUTS if name in arguments]
            joined = {HIDDEN: whole.backbones[HIDDEN] if hidden is None else hidden}
            if POOLER_OUTPUT in whole.backbones:
                joined[POOLER_OUTPUT] = whole.backbones[POOLER_OUTPUT]
            return self._run_pooled(
                shard,
                {name: arguments[name] for name in names},
                arguments | {name: self.inputs.get(name, ones) for name in names},
                lambda _: joined,
            )

    def blame_a_layer(self) -> None:
        """Raises Unsplittable for the first layer that mixes tokens unknown to weft, if any."""

        def run(inputs: Tensor) -> None:
            whole = self._set_up()
            whole.mixes = False
            self._run(whole, self.inputs | {self._key: inputs})

        model = self.head.model.base_model if isinstance(self.head, Pooled) else self.head.model
        # An untrained recurrence may add less than rounding does.
        embedding = model.get_input_embeddings() if whole_layers.is_hybrid(model) else None
        if name := first_mixer(model, run, self.inputs[self._key], embedding):
            layer = model.get_submodule(name)
            raise Unsplittable(
                f"in {self.head.name}, {type(layer).__name__} ({name}) mixes tokens outside "
                f"attention, {OTHER_MIXING}, but would see only this rank's",
                layer,
            )

    def _joined(self, right: Sample, parts: list[Tensor]) -> Sample:
        shapes = [(len(own), *right.values.shape[1:]) for own in self.shards]
        if [part.shape for part in parts] != shapes:
            raise Unsplittable(f"in {self.head.name}, {right.name} has other tokens than the input")
        values = torch.cat(parts)
        return Sample(right.name, values[torch.cat(self.shards).argsort().to(values.device)])

    def _check_pooled(self, whole: Run, shards: list[Run]) -> None:
        """On the rank with the first token, as on all others once they have its pooler's output."""
        first = next(run for run, own in zip(shards, self.shards, strict=True) if own[0] == 0)
        for wanted, got, name in (
            (whole.backbones, first.backbones, POOLER_OUTPUT),
            (whole.output, first.output, "logits"),
            (whole.output, first.output, "loss"),
        ):
            if name in wanted and differ(wanted[name], got[name]):
                raise Unsplittable(
                    f"{self.head.name} pools more than its backbone's last states into its {name}: "
                    "call its backbone, and pool after cp.unshard"
                )

    def compare(self, whole: Run, shards: list[Run]) -> float:
        """Raises Unsplittable, or returns the tolerance."""
        model, wanted = self.head.name, list(whole.forward_pass.samples)
        by_shard = [[each.values for each in run.forward_pass.samples] for run in shards]
        totals: list[tuple[str, Tensor, Tensor]] = []
        outputs = [results_of(run.output) for run in (whole, *shards)]
        for (name, right), *parts in zip(*outputs, strict=False):
            dims = [dim for dim, n in enumerate(right.shape) if parts[0][1].shape[dim] != n]
            if right.ndim == 0:
                totals.append((name, right, torch.stack([part for _, part in parts]).sum()))
            elif len(shards) == 1 or (whole.backbones is not None and name == "logits"):
                continue
            elif len(dims) != 1 or right.shape[dims[0]] != self.ids.shape[1]:
                raise Unsplittable(
                    f"{model} pools the tokens into its {name}, as a head on the last token "
                    "does, but has only this rank's: call its backbone, and pool after cp.unshard"
                )
            else:
                wanted.append(Sample(f"its {name}", by_token(right, dims[0])))
                for samples, (_, part) in zip(by_shard, parts, strict=True):
                    samples.append(by_token(part, dims[0]))

        columns = zip(wanted, *by_shard, strict=False)
        got = [self._joined(right, parts) for right, *parts in columns]
        if where := first_difference(wanted, got):
            raise Unsplittable(
                f"{model} gives other results on a shard than on the whole sequence, first in "
                f"{where}: it ignores the positions, or mixes tokens outside attention, "
                f"{OTHER_MIXING}"
            )
        bound = tolerance(wanted)
        for name, right, total in totals:
            if abs(total - right) > bound * abs(right):
                raise Unsplittable(f"the {name} of {model} is not a sum over the tokens")
        if whole.backbones is not None:
            self._check_pooled(whole, shards)
        return bound


def differ(wanted: Tensor, got: Tensor) -> bool:
    """By more than rounding."""
    first, second = ([Sample("all", each.reshape(1, -1))] for each in (wanted, got))
    return first_difference(first, second) is not None
