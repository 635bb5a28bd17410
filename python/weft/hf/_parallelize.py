"""`parallelize`: the methods of a Trainer and of its accelerator that weft stands in for."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import transformers

import weft
from weft.hf import _checkpoints, _gradients, _loader, _settings
from weft.hf._budget import Budget
from weft.hf._ranks import Grid
from weft.hf._step import View
from weft.hf._steps import Method, Steps
from weft.torch import RecomputePolicy, weft_group
from weft.torch._patching import replacing
from weft.torch._recompute.budget import parse_budget
from weft.torch._recompute.files import AnyPath
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.transfers import read_swap_to


def _around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """On the instance. `hook` gets the present method first."""
    original = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(hook, original), original))


class _Parallel:
    def __init__(self, trainer: Any, ranks: Ranks, grid: Grid, budget: Budget | None) -> None:
        self._trainer, self._ranks, self._grid, self.budget = trainer, ranks, grid, budget

    def _train(
        self, original: Method, resume_from_checkpoint: Any = None, *a: Any, **k: Any
    ) -> Any:
        trainer, grid = self._trainer, self._grid
        with self._ranks.checking():
            _settings.check(trainer, grid.context.size, self.budget is not None)
            _checkpoints.check_resume(trainer, grid, resume_from_checkpoint)
        with self.budget.training(trainer) if self.budget else nullcontext():
            return original(resume_from_checkpoint, *a, **k)

    def _prepare_model(
        self,
        original: Method,
        model: Any,
        device_placement: Any = None,
        evaluation_mode: bool = False,
    ) -> Any:
        """For evaluation, accelerate places a model and gives it autocast, but no DDP."""
        model = original(model, device_placement, evaluation_mode=True)
        _gradients.broadcast_weights(self._grid.world, model)
        return model

    def _get_loader(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        _loader.check_loader(self._grid, loader := original(*args, **kwargs))
        return loader

    def _get_sampler(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """One that groups rows by their length needs the batch of all groups."""
        arguments, groups = self._trainer.args, self._grid.data.size
        sizes = {
            "train_batch_size": lambda: arguments.train_batch_size * groups,
            "eval_batch_size": lambda: arguments.eval_batch_size * groups,
        }
        with replacing(self._trainer, "args", View(arguments, sizes)):
            return original(*args, **kwargs)

    def _save_rng_state(self, original: Method, output_dir: str) -> None:
        original(output_dir)
        _checkpoints.note_layout(self._grid, output_dir)

    def _load_optimizer(self, original: Method, checkpoint: str | None) -> None:
        """transformers 5.17 would map it to "cpu:0", which `torch.load` refuses."""
        arguments = self._trainer.args
        device = torch.device("cpu") if arguments.device.type == "cpu" else arguments.device
        with replacing(self._trainer, "args", View(arguments, {"device": lambda: device})):
            original(checkpoint)

    def _hook_accelerator(self, accelerator: Any) -> None:
        grid = self._grid
        accelerator.gather, accelerator.reduce = grid.gather, grid.reduce
        accelerator.prepare_data_loader = functools.partial(
            _loader.prepare_data_loader, accelerator, grid
        )
        _around(accelerator, "gather_for_metrics", grid.gather_for_metrics)
        _around(accelerator, "prepare_model", self._prepare_model)

    def install(self) -> None:
        trainer, grid = self._trainer, self._grid
        steps = Steps(trainer, grid, self.budget)
        hooks: dict[str, Callable[..., Any]] = {
            "train": self._train,
            "training_step": steps.training_step,
            "prediction_step": steps.prediction_step,
            "get_batch_samples": steps.get_batch_samples,
            "_get_num_items_in_batch": steps.count_items,
            "_track_num_input_tokens": steps.count_tokens,
            "floating_point_ops": steps.floating_point_ops,
            "get_total_train_batch_size": lambda total, args: total(args) // grid.context.size,
            "_load_optimizer_and_scheduler": self._load_optimizer,
            "_save_rng_state": self._save_rng_state,
            "_load_rng_state": functools.partial(_checkpoints.load_rng_state, trainer, grid),
            **{f"get_{each}_dataloader": self._get_loader for each in ("train", "eval", "test")},
            **{f"_get_{each}_sampler": self._get_sampler for each in ("train", "eval")},
        }
        if missing := [name for name in hooks if not hasattr(trainer, name)]:
            raise self._ranks.error(
                f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, but "
                "weft needs that method: install another release"
            )
        for name, hook in hooks.items():
            _around(trainer, name, hook)
        self._hook_accelerator(trainer.accelerator)
        trainer.gather_function = functools.partial(
            trainer.accelerator.gather_for_metrics,
            use_gather_object=trainer.args.eval_use_gather_object,
        )
        vars(trainer).pop("_eval_dataloaders", None)
        trainer._weft = self


def _read_context_ranks(given: object, ranks: int) -> int:
    if given is None:
        return ranks
    is_count = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if not is_count or (count := int(given)) < 1 or ranks % count:  # type: ignore[call-overload]
        raise ValueError(f"context_ranks is {given!r}, but must divide the job's {ranks} ranks")
    return int(count)


def _check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise ValueError(
            f"trainer is a {type(trainer).__name__}, but must be a transformers.Trainer"
        )
    if hasattr(trainer, "_weft"):
        raise ValueError("it has already been called on this trainer")
    _settings.check_launch(trainer)


def parallelize(
    trainer: Any,
    context_ranks: int | None = None,
    memory_budget: float | str | None = None,
    swap_to: AnyPath | None = None,
) -> Any:
    """A collective that makes `trainer` split each sequence across ranks, and returns it.

    `context_ranks` neighbouring ranks share each sequence, by default all. Such groups are data
    parallel to each other, each with `per_device_train_batch_size` rows. The losses and weights are
    those of one process with all groups' rows.

    `memory_budget` and `swap_to` are as for `weft.torch.auto_recompute`. weft plans on the first
    batch, and again for a longer one.
    """
    try:
        _check_trainer(trainer)
    except ValueError as error:
        raise weft.InvalidArgumentError(f"parallelize: {error}") from None
    world = weft_group() if dist.is_initialized() else weft.Group(0, 1)
    ranks = Ranks("parallelize", world)
    with ranks.checking():
        context_ranks = _read_context_ranks(context_ranks, world.size)
        if memory_budget is not None:
            parse_budget(memory_budget)
        if swap_to is not None and memory_budget is None:
            raise ValueError("swap_to is set, but swapping needs a memory_budget")
        if swap_to is not None:
            swap_to = read_swap_to(swap_to, trainer.args.device)
        _settings.check(trainer, context_ranks, memory_budget is not None)
    given = context_ranks, memory_budget is None, swap_to is None
    if len({tuple(each) for each in ranks.gather_json(given)}) > 1:
        raise weft.MismatchError(
            "parallelize: the ranks differ in context_ranks, or in whether they have a "
            "memory_budget or swap_to"
        )
    budget = None if memory_budget is None else Budget(ranks, memory_budget, swap_to)
    _Parallel(trainer, ranks, Grid(world, context_ranks), budget).install()
    return trainer


def memory_policy(trainer: Any) -> RecomputePolicy | None:
    """The latest plan for the trainer's `memory_budget`, or None before its first step."""
    budget: Budget | None = trainer._weft.budget if hasattr(trainer, "_weft") else None
    return budget.policy if budget else None
