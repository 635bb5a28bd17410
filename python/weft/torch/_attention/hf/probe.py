"""The probe of a transformers model: a short sequence, whole and as three shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import weft
from weft.torch._attention import scope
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
from weft.torch._attention.hf.adapters import Positions, loss_share
from weft.torch._attention.hf.batch import loss_arguments, next_tokens
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.plan import Plan

_LONGEST = 45
# The backbone's pooler reads the shard's first token. Its output is dropped.
POOLER_OUTPUT = "pooler_output"


class ProbeResult(NamedTuple):
    positions: Positions
    replaces_loss: bool = False  # the model's is no share, so weft computes one from the logits
    longest: float = math.inf  # the longest document for which the masks are right
    why_not_longer: str = ""
    needless_masks: tuple[int, ...] = ()
    chunks: tuple[int, ...] = ()


class FailsUnsplit(Exception):
    """The model failed on the whole trial sequence, so the fault may be its own."""


def is_split(plan: Plan) -> bool:
    """Whether any token must be kept from a layer that would mix it with the others."""
    return plan.group.size > 1 or plan.longest_document < plan.length


def probe_length(plan: Plan) -> int:
    return max(6, min(_LONGEST, plan.longest_document))


def _tensors(output: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in output.items():
        for each in value if isinstance(value, tuple) else [value]:
            is_result = isinstance(each, Tensor) and each.is_floating_point()
            if is_result and name not in ("loss", POOLER_OUTPUT):
                yield name, each


class _Examination:
    def __init__(
        self,
        plan: Plan,
        module: nn.Module,
        model: Any,
        invoke: Callable[..., Any],
        arguments: dict[str, Any],
    ) -> None:
        self._plan, self._invoke, self._name = plan, invoke, type(model).__name__
        self._model, self._probe, self._positions = model, Probe(module, None), Positions(model)
        self._has_labels = "labels" in arguments and "shift_labels" in arguments
        self._settings = {
            name: value
            for name, value in arguments.items()
            if isinstance(value, bool | int | float | str) and name != "num_items_in_batch"
        } | {"use_cache": False}

        length, rng = probe_length(plan), torch.Generator().manual_seed(0)
        given = arguments["input_ids" if "input_ids" in arguments else "inputs_embeds"]
        config = model.config.get_text_config()
        words = config.vocab_size
        self._ids = torch.randint(words, (1, length), generator=rng, device="cpu").to(given.device)
        # A model may act on such a token anywhere in the row, as ESM counts the masked ones.
        for index, name in ((1, "mask_token_id"), (3, "eos_token_id")):
            if isinstance(token := getattr(config, name, None), int) and 0 <= token < words:
                self._ids[0, index] = token
        self._inputs = {"input_ids": self._ids}
        if "input_ids" not in arguments:
            self._inputs = {"inputs_embeds": noise((1, length, given.shape[2])).to(given) * 0.1}
        if "token_type_ids" in arguments:
            self._inputs["token_type_ids"] = torch.zeros_like(self._ids)
        self._inputs["attention_mask"] = torch.ones_like(self._ids)
        self._in_order = torch.arange(length, device="cpu")
        shuffled = torch.randperm(length, generator=rng, device="cpu")
        self._shards = [each.sort().values for each in shuffled.tensor_split(3)]
        if not is_split(plan):
            self._shards = [self._in_order]

    def _run(self, forward_pass: Pass, arguments: dict[str, Any]) -> Any:
        try:
            return self._probe.run(forward_pass, lambda: self._invoke(self._settings | arguments))
        except (weft.Error, Unsplittable):
            raise
        except Exception as error:
            raise (FailsUnsplit if isinstance(forward_pass, WholePass) else Unsplittable)(
                f"{self._name} cannot be shown to be right on a shard, because it failed on a "
                f"trial sequence: {type(error).__name__}: {error}"
            ) from error

    def _run_whole(self, labels: Tensor | None = None) -> tuple[WholePass, Any]:
        whole = WholePass(self._plan.causal)
        of_the_loss = {"labels": labels} if self._has_labels and labels is not None else {}
        return whole, self._run(whole, self._inputs | of_the_loss)

    def _run_shard(self, own: Tensor, whole: WholePass) -> tuple[ShardPass, Any]:
        shard, in_order = ShardPass(own[None], whole), self._in_order[None]
        if self._positions.counts_tokens:
            in_order = self._positions.counted(self._inputs.get("input_ids"), in_order)
        inputs = self._inputs | {"position_ids": in_order.to(self._ids.device)}
        arguments = {name: value[:, own] for name, value in inputs.items()}
        if self._has_labels:
            arguments |= loss_arguments(next_tokens(self._ids), own)
        with ExitStack() as undo:
            self._positions.hook(shard.positions, undo)
            return shard, self._run(shard, arguments)

    def _blame_a_layer(self) -> None:
        """Refuses the model by the name of a layer that mixes tokens, if it has one."""
        key = "input_ids" if "input_ids" in self._inputs else "inputs_embeds"

        def run(inputs: Tensor) -> None:
            self._run(WholePass(self._plan.causal), self._inputs | {key: inputs})

        if layer := first_mixer(self._model, run, self._inputs[key]):
            raise Unsplittable(
                f"in {self._name}, {layer} mixes tokens outside attention, {OTHER_MIXING}, but "
                "would see only this rank's"
            )

    def _joined(self, name: str, parts: list[Tensor]) -> Sample:
        values = torch.cat(parts)
        return Sample(name, values[torch.cat(self._shards).argsort().to(values.device)])

    def _compare(self, whole: WholePass, output: Any, shards: list[tuple[ShardPass, Any]]) -> float:
        """Returns the tolerance."""
        wanted = list(whole.samples)
        by_shard = [[each.values for each in shard.samples] for shard, _ in shards]
        totals: list[tuple[str, Tensor, Tensor]] = []
        outputs = [_tensors(output), *(_tensors(each) for _, each in shards)]
        for (name, right), *parts in zip(*outputs, strict=False):
            dims = [dim for dim, n in enumerate(right.shape) if parts[0][1].shape[dim] != n]
            if right.ndim == 0:
                totals.append((name, right, torch.stack([part for _, part in parts]).sum()))
            elif len(shards) == 1:
                continue
            elif len(dims) != 1 or right.shape[dims[0]] != self._ids.shape[1]:
                raise Unsplittable(
                    f"{self._name} pools the tokens into its {name}, as a head on the last token "
                    "does, but has only this rank's: call its backbone, and pool after cp.unshard"
                )
            else:
                wanted.append(Sample(f"its {name}", by_token(right, dims[0])))
                for samples, (_, part) in zip(by_shard, parts, strict=True):
                    samples.append(by_token(part, dims[0]))

        columns = zip(wanted, *by_shard, strict=False)
        got = [self._joined(right.name, parts) for right, *parts in columns]
        if where := first_difference(wanted, got):
            raise Unsplittable(
                f"{self._name} gives other results on a shard than on the whole sequence, first in "
                f"{where}: it ignores the positions, or mixes tokens outside attention, "
                f"{OTHER_MIXING}"
            )
        bound = tolerance(wanted)
        for name, right, total in totals:
            if abs(total - right) > bound * abs(right):
                raise Unsplittable(f"the {name} of {self._name} is not a sum over the tokens")
        return bound

    def _surplus(self, output: Any, own: Tensor) -> float:
        """What a model's loss has beyond its tokens' share of the next-token loss."""
        if output.get("logits") is None:  # a fused loss
            return float(output["loss"])
        arguments = loss_arguments(next_tokens(self._ids), own)
        share = loss_share(output["logits"], arguments["labels"], arguments["num_items_in_batch"])
        return float(output["loss"] - share)

    def _replaces_loss(self, output: Any, shards: list[Any], bound: float) -> bool:
        """Each loss is compared with its own pass's logits, so that their rounding cancels."""
        everything, loss = self._in_order, output["loss"]
        rounding = max(1e-5, 4 * torch.finfo(loss.dtype).eps) * abs(float(loss))
        wanted = self._surplus(output, everything)
        got = sum(map(self._surplus, shards, self._shards))
        if abs(got - wanted) <= rounding + bound * abs(wanted):
            return False
        # Some models leave it to the caller to shift the labels.
        unshifting = self._run_whole(next_tokens(self._ids))[1]
        if min(abs(wanted), abs(self._surplus(unshifting, everything))) <= rounding:
            return True
        raise Unsplittable(
            f"the loss of {self._name} is not a sum over the tokens: pass no labels, and compute a "
            "loss of your own"
        )

    def _examine(self) -> ProbeResult:
        try:
            whole, output = self._run_whole(self._ids)
        except FailsUnsplit as error:
            self._run_whole()  # raises, unless only the loss failed
            raise Unsplittable(f"{error}; pass no labels, and compute a loss of your own") from None
        if not whole.attention_calls:
            self._blame_a_layer()
            raise Unsplittable(scope.NO_ATTENTION)
        try:
            shards = [self._run_shard(own, whole) for own in self._shards]
            bound = self._compare(whole, output, shards)
        except Unsplittable:
            self._blame_a_layer()
            raise
        outputs = [each for _, each in shards]
        replaces_loss = self._has_labels and self._replaces_loss(output, outputs, bound)
        limit = whole.longest, whole.why_not_longer
        of_masks = whole.needless_masks(), tuple(sorted(whole.chunks))
        return ProbeResult(self._positions, replaces_loss, *limit, *of_masks)

    def conclude(self) -> ProbeResult:
        def sample() -> list[Sample]:
            whole, output = self._run_whole()
            per_token = [(name, each) for name, each in _tensors(output) if each.ndim == 3]
            return [*whole.samples, *(whole.sample(name, each, 1) for name, each in per_token)]

        return self._probe.conclude(self._examine, sample)


def probe_model(
    plan: Plan,
    module: nn.Module,
    model: nn.Module,
    invoke: Callable[..., Any],
    arguments: dict[str, Any],
) -> ProbeResult:
    """Raises Unsplittable unless calls like this one give one process's results on shards.

    `invoke` calls `module`, which is `model` or a wrapper around it.
    """
    return _Examination(plan, module, model, invoke, arguments).conclude()
