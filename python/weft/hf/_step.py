"""One micro-batch of a context group, and what its loss weighs among those of all groups.

Inside a step the Trainer and its subclasses see a job of one process a group, and gradients are
averaged over the groups. A group's loss weighs as much as the group has rows, which is right for a
mean. `num_items_in_batch` is scaled by that weight too, so a sum that is divided by it does not
change. Code for one process does not multiply such a sum by the number of processes, so weft does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from weft.hf._loader import has_rows, short_batch
from weft.hf._ranks import Grid
from weft.torch._attention.hf.batch import IGNORED_LABEL
from weft.torch._patching import replacing


class View:
    """Stands for an object, but for some of its attributes. Reading one calls `on_read`."""

    def __init__(
        self, target: object, changes: dict[str, Any], on_read: Callable[[str], object] = str
    ) -> None:
        vars(self).update(_target=target, _changes=changes, _on_read=on_read)

    def __getattr__(self, name: str) -> Any:
        if name not in self._changes:
            return getattr(self._target, name)
        self._on_read(name)
        return self._changes[name]

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._target.__reduce_ex__(protocol)


class Count(Tensor):
    """A `num_items_in_batch` that tells whether a loss has used it."""

    uses: ClassVar[int] = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        Count.uses += func is not Tensor.__repr__
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _predicted_tokens(batch: Mapping[str, Any]) -> Tensor:
    labels: Tensor = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
    return (labels != IGNORED_LABEL).sum()


class Step:
    def __init__(self, grid: Grid, batch: Mapping[str, Any], keeps_outputs: bool) -> None:
        self.grid, self.has_rows, self.keeps_outputs = grid, has_rows(batch), keeps_outputs
        short = short_batch(batch)
        self.mean_weight = 1.0
        """That of a mean over this group's rows. `weighted` gives a group without rows none."""
        if short and self.has_rows:
            self.mean_weight = short.own_rows * grid.data.size / short.all_rows
        self.plans: list[object] = []
        """A checkpointed layer needs its plan until the backward pass has run."""
        self.has_read_size = self.has_split = False
        self._count_uses = Count.uses

    def weigh_by_tokens(self, batch: Mapping[str, Any]) -> None:
        """A collective, for a loss that is known to be the mean over the batch's tokens."""
        own = int(_predicted_tokens(batch))
        if (total := self.grid.total(own)) and own and self.has_rows:
            self.mean_weight = own * self.grid.data.size / total

    def count_for_loss(self, count: Any) -> Any:
        if count is None or self.grid.data.size == 1:
            return count
        return torch.as_tensor(count * self.mean_weight).as_subclass(Count)

    @property
    def weight(self) -> float:
        has_used_count = Count.uses != self._count_uses
        if not self.has_rows or (self.has_read_size and not has_used_count):
            return float(self.has_rows)  # a program that finds a count of its own needs no weight
        is_for_one_process = has_used_count and not self.has_read_size
        return self.mean_weight * (self.grid.data.size if is_for_one_process else 1)

    def weighted(self, loss: Tensor) -> Tensor:
        if (weight := self.weight) == 1:
            return loss
        return loss * weight if weight else loss.nan_to_num(0, 0, 0) * 0

    def _on_read(self, name: str) -> None:
        self.has_read_size |= name != "process_index"

    @contextmanager
    def running(self, trainer: Any) -> Generator[None]:
        data = self.grid.data
        view = functools.partial(View, on_read=self._on_read)
        accelerator = view(
            trainer.accelerator, {"num_processes": data.size, "process_index": data.rank}
        )
        arguments = view(trainer.args, {"world_size": data.size, "process_index": data.rank})
        with (
            self.grid.in_step(self.has_rows),
            replacing(trainer, "accelerator", accelerator),
            replacing(trainer, "args", arguments),
        ):
            yield
