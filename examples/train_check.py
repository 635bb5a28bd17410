"""`train.py --check`: the same training in one process, without weft and without the Trainer."""

from __future__ import annotations

import copy
import itertools
from typing import Any

import torch
import transformers
from torch import Tensor, nn

# Relative, of the losses and of the gradients.
TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (2e-2, 2e-1), "float16": (2e-3, 2e-2)}


def turn_dropout_off(model: nn.Module) -> None:
    """One process would draw other masks than the ranks."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)


def gradients_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def loss_of(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Each document runs by itself. `logsumexp` sums a large vocabulary more exactly than
    `cross_entropy`, whose rounding alone can move a gradient by 1e-3."""
    starts = (batch["position_ids"][0] == 0).nonzero()[1:, 0].tolist()
    losses = []
    for ids in batch["input_ids"].tensor_split(starts, 1):
        logits = model(input_ids=ids, use_cache=False).logits[0, :-1].float()
        losses.append(logits.logsumexp(1) - logits.gather(1, ids[0, 1:, None])[:, 0])
    return torch.cat(losses).mean()


class Check(transformers.TrainerCallback):  # type: ignore[misc]
    """Rank 0 keeps the untrained model, and the first step's gradients."""

    def __init__(self, trainer: Any, dtype: str) -> None:
        turn_dropout_off(trainer.model)
        self.trainer, self.dtype = trainer, dtype
        self.untrained: Any = trainer.is_world_process_zero() and copy.deepcopy(trainer.model)
        self.gradients: dict[str, Tensor] = {}

    def on_pre_optimizer_step(self, *_: object, model: nn.Module, **__: object) -> None:
        if self.untrained and not self.gradients:
            self.gradients = gradients_of(model)

    def train_alone(self) -> tuple[list[float], dict[str, Tensor]]:
        model, arguments = self.untrained.train(), self.trainer.args
        optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, weight_decay=0)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, arguments.max_steps)
        device, is_mixed = arguments.device.type, self.trainer.accelerator.native_amp
        scaler = torch.GradScaler(device, enabled=self.trainer.accelerator.scaler is not None)
        epochs = itertools.chain.from_iterable(
            itertools.repeat(self.trainer.get_train_dataloader())
        )
        losses: list[float] = []
        first: dict[str, Tensor] = {}
        for batch in itertools.islice(epochs, arguments.max_steps):
            with torch.autocast(device, getattr(torch, self.dtype) if is_mixed else None, is_mixed):
                loss = loss_of(model, batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
            losses.append(loss.item())
            first = first or gradients_of(model)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
        return losses, first

    def agrees_with_plain_pytorch(self) -> bool:
        loss_tolerance, gradient_tolerance = TOLERANCES[self.dtype]
        split = [each["loss"] for each in self.trainer.state.log_history if "loss" in each]
        plain, gradients = self.train_alone()
        print(f"{'step':>4} {'weft':>10} {'PyTorch':>10} {'difference':>11}")
        agree = self.gradients.keys() == gradients.keys()
        for step, (got, want) in enumerate(zip(split, plain, strict=True), 1):
            print(f"{step:4} {got:10.6f} {want:10.6f} {abs(got - want) / want:11.1e}")
            agree &= abs(got - want) <= loss_tolerance * want

        # A gradient that is zero but for rounding, as a key bias's, is judged by the largest.
        floor = 1e-4 * max(float(want.norm()) for want in gradients.values())
        errors = {
            name: float((got - gradients[name]).norm() / gradients[name].norm().clamp(min=floor))
            for name, got in self.gradients.items()
            if name in gradients
        }
        worst = max(errors, key=errors.__getitem__)
        print(f"The first step's gradients differ by at most {errors[worst]:.1e}, in {worst}.")
        agree &= all(error <= gradient_tolerance for error in errors.values())
        print(
            f"Check {'passed' if agree else 'FAILED'}: losses may differ by {loss_tolerance:.0e} "
            f"and gradients by {gradient_tolerance:.0e}, relative."
        )
        return agree
