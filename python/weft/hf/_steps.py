"""What runs around a Trainer's `training_step` and `prediction_step`.

The models are split only there. Anywhere else, as in a callback or after training, they are plain.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import weft
from weft.hf import _gradients, _loader
from weft.hf._budget import Budget
from weft.hf._forward import SplitForward
from weft.hf._ranks import Grid
from weft.hf._settings import is_users, trl_class
from weft.hf._step import Step
from weft.torch._attention.hf.batch import IGNORED_LABEL
from weft.torch._attention.hf.call import is_text_model
from weft.torch._module_state import RandomState
from weft.torch._patching import replacing

Method = Callable[..., Any]

# TRL's own head takes tiles of 4,096 tokens and 32,768 classes, which suit a GPU. On the CPU these
# are three times as fast, and need 20 MiB instead of 2 GiB.
_TRLS_TILES_ON_THE_CPU = (
    ("trl.kernels.chunked_logprob", "TOKEN_CHUNK_SIZE", 512),
    ("trl.trainer.utils", "_CHUNKED_LOGPROB_CHUNK_SIZE", 1024),
)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Generator[None]:
    before = RandomState([device], [])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    try:
        yield
    finally:
        before.restore()


def _without_labels(batch: Any) -> dict[str, Any]:
    labels = batch.keys() & {"labels", "shift_labels"}
    return dict(batch) | {key: torch.full_like(batch[key], IGNORED_LABEL) for key in labels}


class Steps:
    """Each public method takes the Trainer's own first, and stands for it."""

    def __init__(self, trainer: Any, grid: Grid, budget: Budget | None) -> None:
        self._trainer, self._grid, self._budget = trainer, grid, budget
        self._has_own_step = is_users(trainer.training_step)
        self._has_own_loss = self._has_own_step or is_users(trainer.compute_loss)
        self._current: Step | None = None
        self._upcoming: list[Any] = []
        self._calls = 0  # of the models in training, in this optimizer's step
        self._passes = 0  # backward, in this micro-batch

    def _own_seed(self, model: nn.Module) -> AbstractContextManager[None]:
        """Each shard gets noise of its own, and the ranks' generators stay in step."""
        trainer, world = self._trainer, self._grid.world
        if not model.training or world.size == 1:
            return nullcontext()
        self._calls += 1
        key = trainer.args.seed % 2**64, trainer.state.global_step, self._calls, world.rank
        return _seeded(trainer.args.device, int(np.random.SeedSequence(key).generate_state(1)[0]))

    @contextmanager
    def _step(self, batch: Any, keeps_outputs: bool = False) -> Generator[Step]:
        trainer, step = self._trainer, Step(self._grid, batch, keeps_outputs, self._has_own_loss)
        roots = [trainer.model, getattr(trainer, "ref_model", None) or trainer.model]
        models = {each: None for root in roots for each in root.modules() if is_text_model(each)}
        tiles = _TRLS_TILES_ON_THE_CPU if trainer.args.device.type == "cpu" else ()
        split = SplitForward(step, self._own_seed)
        with ExitStack() as undo:
            undo.enter_context(replacing(self, "_current", step))
            undo.enter_context(step.running(trainer))
            for module, name, size in tiles:
                if module in sys.modules:
                    undo.enter_context(replacing(sys.modules[module], name, size))
            for model in models:
                undo.enter_context(replacing(model, "forward", split.of(model)))
            yield step

    def get_batch_samples(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        batches, count = original(*args, **kwargs)
        self._upcoming, self._calls = list(batches), 0
        return batches, count

    def count_items(self, original: Method, batch_samples: list[Any], device: Any) -> Any:
        batches = [
            each if _loader.has_rows(each) else _without_labels(each) for each in batch_samples
        ]
        if (step := self._current) is None:
            return original(batches, device)
        with step.unwatched(self._trainer):
            return step.count_for_loss(original(batches, device))

    def _backward(self, original: Method, step: Step, loss: Tensor, **options: Any) -> None:
        """A `training_step` of the user's may read the gradients, so it gets them whole."""
        if self._grid.context.size > 1:
            step.shards.check(loss)
        original(step.weighted(loss), **options)
        self._passes += 1
        if self._has_own_step or self._trainer.accelerator.sync_gradients:
            _gradients.reduce_gradients(self._grid, self._trainer.model)

    def _train_on(self, original: Method, model: Any, count: Any, batch: Any) -> Tensor:
        accelerator, self._passes = self._trainer.accelerator, 0
        with self._step(batch) as step:
            backward = functools.partial(self._backward, accelerator.backward, step)
            with replacing(accelerator, "backward", backward):
                loss = original(model, _loader.unmarked(batch), step.count_for_loss(count))
        if not step.has_split:
            raise weft.InvalidArgumentError(
                "parallelize: training_step did not call the model or its backbone, so every rank "
                "has the whole gradients: call one of them with input_ids or inputs_embeds"
            )
        if not self._passes:
            raise weft.InvalidArgumentError(
                "parallelize: training_step must call self.accelerator.backward, in which weft "
                "sums the ranks' gradients"
            )
        return step.weighted(loss)

    def training_step(
        self, original: Method, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        train_on = functools.partial(self._train_on, original, model, num_items_in_batch)
        batches, self._upcoming = self._upcoming, []
        if self._budget and batches:
            with replacing(self, "_calls", self._calls):
                self._budget.fit(self._trainer, batches, train_on)
        return train_on(inputs)

    def prediction_step(
        self,
        original: Method,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        batch = _loader.unmarked(inputs)
        with self._step(inputs, keeps_outputs=not prediction_loss_only) as step:
            if trl_class(self._trainer) == "SFTTrainer" and "labels" in batch:
                step.weigh_by_tokens(batch)
            loss, *results = original(model, batch, prediction_loss_only, *args, **kwargs)
        _loader.note_last_rows(self._trainer.accelerator, self._grid, inputs)
        if loss is not None:
            loss = self._grid.reduce(step.weighted(loss), "mean")
        if not step.has_rows:
            results = tree_map_only(Tensor, lambda each: each[:0] if each.ndim else each, results)
        return loss, *results

    def count_tokens(self, original: Method, inputs: Any) -> None:
        with self._grid.in_step(_loader.has_rows(inputs)):
            original(inputs)

    def floating_point_ops(self, original: Method, inputs: Any) -> float:
        """The Trainer sums them over all ranks."""
        return float(original(inputs)) * _loader.has_rows(inputs) / self._grid.context.size
