"""A model's call inside a step: it takes the whole batch, and gives every rank whole results."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import weft
from weft.hf import _batch
from weft.hf._batch import COUNT
from weft.hf._decoder import is_generating
from weft.hf._shards import mark_whole
from weft.hf._step import Step
from weft.torch import ContextParallel
from weft.torch._attention.gradients import data_parallel
from weft.torch._attention.guard import calls, probe
from weft.torch._attention.hf import adapters, heads, pooling
from weft.torch._attention.hf.batch import IGNORED_LABEL
from weft.torch._loss.head import run_tiled
from weft.torch._loss.outputs import Lazy, replaced, resolved
from weft.torch._patching import replacing

# With this argument TRL's forward runs the backbone and a tiled head of its own.
_FUSED = "fused_lm_head"
_TRLS_BALANCING_LOSS = "transformers.models.mixtral.modeling_mixtral"
_CACHES = ("cache", "past_key_values")

_uses_count: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def _divides_by_count(model: nn.Module, forward: Any, arguments: dict[str, Any]) -> bool:
    """Many heads take `num_items_in_batch` among their keywords, and ignore it."""
    if model not in _uses_count:
        key = "input_ids" if "input_ids" in arguments else "inputs_embeds"
        tokens, labels = (
            arguments[key],
            arguments["labels" if "labels" in arguments else "shift_labels"],
        )
        is_by_token = labels.shape == tokens.shape[:2]
        trial = {
            key: tokens[:1, [0, -1]],
            "labels": labels.new_ones(1, 2) if is_by_token else labels[:1],
        }
        with torch.no_grad():
            first, second = (
                probe.Probe(model, None).run(
                    probe.Pass(), functools.partial(forward, **trial, num_items_in_batch=count)
                )[0]
                for count in (1, 4)
            )
        torch.clear_autocast_cache()
        _uses_count[model] = bool((first - second).abs() > 0.1 * first.abs())
    return _uses_count[model]


@contextmanager
def _with_noise_of_whole_rows(model: Any, share: float) -> Generator[None]:
    """NEFTune divides its noise by the root of the row's length, which a shard would change."""
    noisy = [each for each in model.modules() if "neftune_noise_alpha" in vars(each)]
    alpha = noisy[0].neftune_noise_alpha * share**0.5 if noisy else 0
    with replacing(noisy[0], "neftune_noise_alpha", alpha) if noisy else nullcontext():
        yield


class Call:
    """Every method is a collective."""

    def __init__(self, step: Step, model: Any, forward: Any, arguments: dict[str, Any]) -> None:
        self._step, self._model, self._forward, self._arguments = step, model, forward, arguments
        self._is_fused = bool(arguments.pop(_FUSED, False))
        self._wants_tuple = not arguments.pop("return_dict", model.config.return_dict)
        self._rows, length, *_ = _batch.tokens_of(arguments).shape
        causal, context = _batch.is_causal(model), step.grid.context
        self._head = heads.kind_of_head(model, causal, arguments)
        # A model needs a token on each rank. So all run a shorter row whole, and the first counts.
        self._is_short = length < context.size
        self._ranks = self._cp = ContextParallel(max(length, context.size), context, causal)
        if self._is_short:
            self._cp = ContextParallel(length, step.grid.alone, causal)
            data_parallel.adopt_running(context)
        self._cp._plan.sum_over_batch = self._sum_over_batch(step, self._is_short)
        self._cp._plan.reads_padding = step.reads_padding or "labels" not in arguments
        step.plans += self._cp, self._ranks

    @staticmethod
    def _sum_over_batch(step: Step, is_short: bool) -> Callable[[Tensor], object]:
        world, counts = step.grid.world, step.has_rows and not (is_short and step.grid.context.rank)
        return lambda tensor: world.all_reduce(tensor.mul_(counts))

    def _sum(self, share: Tensor) -> Tensor:
        is_copy = self._is_short and self._ranks.group.rank > 0
        return self._ranks.sum(share.nan_to_num(0, 0, 0) * 0 if is_copy else share)

    def _uses_count(self, batch: dict[str, Any]) -> bool:
        model, forward, arguments = self._model, self._forward, self._arguments
        return "labels" in batch and (
            self._is_fused or _divides_by_count(model, forward, arguments)
        )

    def _scale_loss(self, batch: dict[str, Any]) -> float:
        """Sets the model's divisor, and returns the factor that then gives one process's loss."""
        step, given = self._step, self._arguments.get(COUNT)
        own = batch.pop(COUNT, self._rows)
        if self._head is not heads.NextTokens and "labels" in self._arguments:
            own = (self._arguments["labels"] != IGNORED_LABEL).sum()
        # The step weighs a mean over rows, but this loss is a share of all groups' sum.
        factor = step.grid.data.size / step.mean_weight
        count = None if given is None else torch.as_tensor(given) * factor
        if count is None or not self._uses_count(batch):
            count = torch.tensor(step.grid.total(own))
        if self._head is heads.NextTokens and "labels" in batch:
            batch[COUNT] = count
            return factor
        return factor * int(own) / max(float(count), 1)

    def _run_model(self, batch: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The probe gets the model's own head, of which TRL's is a tiled copy."""
        share = 0 if probe.current() else len(self._cp.positions) / self._cp.length
        with _with_noise_of_whole_rows(self._model, share):
            if not self._is_fused or probe.current():
                return run_tiled(self._model, self._forward, args, kwargs)
            of_loss = {key: batch[key] for key in heads.OF_THE_LOSS if key in batch}
            return self._forward(*args, **kwargs | of_loss | {_FUSED: True})

    def _join(self, name: str, shard: Tensor) -> Tensor:
        own, cp = len(self._cp.positions), self._cp
        is_whole = name == "logits" and (self._head is heads.Pooled or self._keeps_some_logits())
        if shard.is_floating_point() and not any(p.requires_grad for p in self._model.parameters()):
            shard = pooling.in_the_graph(shard)
        if shard.ndim == 0 or (self._is_short and shard.is_floating_point()):
            return self._sum(shard)
        if is_whole or cp.group.size == 1:
            return shard
        if shard.shape[:2] == (self._rows, own):
            return cp.unshard(shard, 1)
        if len(shard) == self._rows * own:  # as a router's logits are
            return cp.unshard(shard.unflatten(0, (self._rows, own)), 1).flatten(0, 1)
        raise weft.InvalidArgumentError(
            f"parallelize: the model's {name} has shape {list(shard.shape)}, in which weft finds "
            f"no place for this rank's {own} tokens"
        )

    def _keeps_some_logits(self) -> bool:
        keep = self._arguments.get("logits_to_keep", 0)
        return isinstance(keep, Tensor) or keep != 0

    def _whole(self, name: str, value: Any, has_grad: bool) -> Any:
        with torch.set_grad_enabled(has_grad):
            whole = tree_map_only(
                Tensor, lambda each: mark_whole(self._join(name, each)), resolved(value)
            )
            # TRL's results are for each token but the last, unless it was given shifted labels.
            is_cut = self._is_fused and "shift_labels" not in self._arguments and whole.ndim > 1
            return whole[:, :-1] if is_cut else whole

    def _whole_balancing_loss(self, share: Tensor) -> Tensor:
        """That of all groups' tokens, with this group's share of its gradient."""
        grid = self._step.grid
        grid.data.all_reduce(whole := share.detach() * self._step.has_rows)
        return whole + (share - share.detach()) * grid.data.size / self._step.mean_weight

    def _results(self, output: Any, factor: float) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        is_read = self._is_fused or self._wants_tuple or self._step.keeps_outputs
        for name, value in output.items():
            whole = functools.partial(self._whole, name, value, torch.is_grad_enabled())
            is_lazy = "loss" in output and not is_read and name not in ("loss", "aux_loss")
            fields[name] = Lazy(whole) if is_lazy else whole()
        if (loss := fields.get("loss")) is not None:
            is_empty = factor == 0 and self._step.grid.data.size > 1  # and its mean is NaN
            fields["loss"] = (loss.nan_to_num(0, 0, 0) if is_empty else loss) * factor
        if isinstance(fields.get("aux_loss"), Tensor):
            fields["aux_loss"] = self._whole_balancing_loss(fields["aux_loss"])
        return fields

    def run(self, own_seed: AbstractContextManager[None]) -> Any:
        batch = _batch.prepare(self._cp, self._arguments)
        has_loss = "labels" in batch or heads.SPAN[0] in batch
        factor = self._scale_loss(batch) if has_loss else 1.0
        if self._head is not heads.NextTokens and "shift_labels" in batch:
            batch["labels"] = self._cp.shard(self._arguments["labels"], 1)
            del batch["shift_labels"]
        if self._is_fused:
            adapters.share_balancing_loss(importlib.import_module(_TRLS_BALANCING_LOSS))
        with own_seed, self._step.shards.running(), self._cp:
            forward = functools.partial(self._run_model, batch)
            output = calls.call_wrapped(self._model, forward, (), batch | {"return_dict": True})
        output = replaced(output, self._results(output, factor))
        return output.to_tuple() if self._wants_tuple else output


class SplitForward:
    """Stands for each model's `forward` in a step. A backbone's inside its model's is plain."""

    def __init__(self, step: Step, own_seed: Callable[[Any], AbstractContextManager[None]]) -> None:
        self._step, self._own_seed, self._is_inside = step, own_seed, False

    def of(self, model: Any) -> Callable[..., Any]:
        forward = model.forward

        @functools.wraps(forward)
        def split(*args: Any, **kwargs: Any) -> Any:
            arguments = {} if self._is_inside else _batch.given_arguments(model, args, kwargs)
            tokens = _batch.tokens_of(arguments)
            if not isinstance(tokens, Tensor) or tokens.ndim < 2 or self._decodes(arguments):
                return forward(*args, **kwargs)
            self._is_inside = True
            self._step.has_split = True
            try:
                return Call(self._step, model, forward, arguments).run(self._own_seed(model))
            finally:
                self._is_inside = False

        return split

    @staticmethod
    def _decodes(arguments: dict[str, Any]) -> bool:
        """The model's `generate` runs whole on every rank, and weft's splits by itself."""
        if is_generating():
            return True
        has_cache = any(key in arguments for key in _CACHES)
        if has_cache and torch.is_grad_enabled():
            raise weft.InvalidArgumentError(
                "parallelize: the model was given a cache while gradients are recorded, but weft "
                "cannot split one across ranks"
            )
        return has_cache
