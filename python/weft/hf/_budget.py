"""Keeping the Trainer's steps within a memory budget, whatever their batches' lengths."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from weft.torch import RecomputePolicy
from weft.torch._patching import replacing
from weft.torch._recompute.auto import Options, plan_memory
from weft.torch._recompute.files import AnyPath
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.resident import Remains

# oneDNN would keep 1,024 compiled kernels, for 16-bit products of every length that it has met.
_KERNEL_CACHES, _KERNELS = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "64"
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def _tokens(batch: Mapping[str, Any]) -> int:
    tensors = (each for each in batch.values() if isinstance(each, Tensor))
    return max((each.shape[:2].numel() for each in tensors), default=0)


def _copied(value: Any) -> Any:
    """Only containers are copied. They hold a Trainer's metrics."""
    if not isinstance(value, dict | list):
        return value
    copy = value.copy()
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        copy[key] = _copied(each)
    return copy


@contextmanager
def _without_trace(trainer: Any) -> Generator[None]:
    """A trial step logs nothing, and leaves the Trainer's own counts and metrics as they were."""
    before = dict(vars(trainer))
    vars(trainer).update((k, _copied(v)) for k, v in before.items() if not k.endswith("dataset"))
    trainer.log = lambda *_args, **_kwargs: None
    try:
        yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(before)


class Budget:
    def __init__(self, ranks: Ranks, size: float | str, swap_to: AnyPath | None) -> None:
        self._ranks, self._size, self._swap_to = ranks, size, swap_to
        self.policy: RecomputePolicy | None = None
        self._planned_tokens, self._remains = 0, Remains()
        for name in _KERNEL_CACHES:
            os.environ.setdefault(name, _KERNELS)

    @contextmanager
    def training(self, trainer: Any) -> Generator[None]:
        """The planner chooses what to recompute. The model is left without its policy."""
        accelerator = trainer.accelerator
        with ExitStack() as undo:
            for settings in (trainer.args, getattr(accelerator.state, "fsdp_plugin", None)):
                for name in filter(lambda name: getattr(settings, name, False), _CHECKPOINTING):
                    undo.enter_context(replacing(settings, name, False))
            # Between its reductions, FSDP2 would hold every gradient whole.
            options = accelerator.gradient_state.plugin_kwargs
            undo.callback(
                options.update, {"sync_each_batch": options.get("sync_each_batch", False)}
            )
            options["sync_each_batch"] = True
            try:
                yield
            finally:
                self._planned_tokens, self._remains = 0, Remains()
                if self.policy:
                    self.policy.remove()

    def _covers(self, tokens: int) -> bool:
        """No part of a step's memory grows faster than the square of its tokens."""
        if not self.policy or not self._planned_tokens:
            return False
        peak = self.policy.predicted_peak_bytes * (tokens / self._planned_tokens) ** 2
        return tokens <= self._planned_tokens or peak <= self.policy.budget_bytes

    def fit(self, trainer: Any, batches: Sequence[Any], run: Callable[[Any], object]) -> None:
        """A collective, before the micro-batches of an optimizer's step. `run` trains on one."""
        longest, model = max(batches, key=_tokens), trainer.model
        if self._covers(tokens := max(self._ranks.gather(_tokens(longest)))):
            return
        for module in model.modules():
            for name in filter(lambda name: getattr(module, name, None) is True, _CHECKPOINTING):
                setattr(module, name, False)
            if isinstance(module, FSDPModule):  # which an evaluation leaves gathered
                module.reshard()
        accumulates = trainer.args.gradient_accumulation_steps > 1

        def step() -> None:
            if accumulates:
                _allocate_gradients(model)
            with _without_trace(trainer):
                run(longest)

        model.train()
        options = Options(self._swap_to, is_for_trainer=True, earlier=self._remains)
        self.policy, self._remains = plan_memory(self._ranks, model, step, self._size, options)
        self._planned_tokens = tokens


def _allocate_gradients(model: nn.Module) -> None:
    """A later micro-batch runs beside those of the first."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
