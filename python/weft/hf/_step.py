"""One micro-batch of a context group, and what its loss weighs among those of all groups.

Gradients are averaged over the groups, and a group's loss weighs as much as it has rows. That is
right for a mean over rows. The group gets the same share of `num_items_in_batch`, so it is right
for a sum that is divided by that count too, and for any mixture of the two. The step is told that
there is one process, so that nothing multiplies such a sum by their number.

Only code that gathers values itself needs the true number of groups, and gets it from then on.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from weft.hf._loader import has_rows, short_batch
from weft.hf._ranks import Grid
from weft.hf._shards import Shards
from weft.torch._attention.hf.batch import IGNORED_LABEL
from weft.torch._patching import replacing


class View:
    """Stands for an object, but for the attributes that `changes` compute."""

    def __init__(self, target: object, changes: Mapping[str, Callable[[], object]]) -> None:
        vars(self).update(_target=target, _changes=changes)

    def __getattr__(self, name: str) -> Any:
        return self._changes[name]() if name in self._changes else getattr(self._target, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._target.__reduce_ex__(protocol)


class Count(Tensor):
    """A `num_items_in_batch` that tells whether anything has used it."""

    uses: ClassVar[int] = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        Count.uses += 1
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _predicted_tokens(batch: Mapping[str, Any]) -> Tensor:
    labels: Tensor = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
    return (labels != IGNORED_LABEL).sum()


class Step:
    def __init__(
        self, grid: Grid, batch: Mapping[str, Any], keeps_outputs: bool, has_own_loss: bool
    ) -> None:
        self.grid, self.has_rows, self.keeps_outputs = grid, has_rows(batch), keeps_outputs
        self.reads_padding = keeps_outputs or has_own_loss
        """The results at padding must be one process's, though no label needs them."""
        short = short_batch(batch)
        self.mean_weight = 1.0
        """That of a mean over this group's rows. `weighted` gives a group without rows none."""
        if short and self.has_rows:
            self.mean_weight = short.own_rows * grid.data.size / short.all_rows
        self.plans: list[object] = []
        """A checkpointed layer needs its plan until the backward pass has run."""
        self.shards, self.has_split = Shards(), False
        self._uses, self._gathers, self._knows_groups = Count.uses, grid.gathers, False

    def weigh_by_tokens(self, batch: Mapping[str, Any]) -> None:
        """A collective, for a loss that is known to be the mean over the batch's tokens."""
        own = int(_predicted_tokens(batch))
        if (total := self.grid.total(own)) and own and self.has_rows:
            self.mean_weight = own * self.grid.data.size / total

    def count_for_loss(self, count: Any) -> Any:
        if count is None or self.grid.data.size == 1:
            return count
        return torch.as_tensor(count * self.mean_weight / self.grid.data.size).as_subclass(Count)

    def _processes(self) -> int:
        self._knows_groups |= self.grid.gathers > self._gathers
        return self.grid.data.size if self._knows_groups else 1

    @property
    def weight(self) -> float:
        """A program that knows the groups has multiplied by their number, or has its own count."""
        if self.has_rows and self._knows_groups:
            return self.mean_weight / self.grid.data.size if Count.uses > self._uses else 1
        return self.mean_weight * self.has_rows

    def weighted(self, loss: Tensor) -> Tensor:
        if (weight := self.weight) == 1:
            return loss
        return loss * weight if weight else loss.nan_to_num(0, 0, 0) * 0

    @contextmanager
    def running(self, trainer: Any) -> Generator[None]:
        self._real = accelerator, arguments = trainer.accelerator, trainer.args
        place = {"process_index": lambda: self.grid.data.rank}
        with (
            self.grid.in_step(self.has_rows),
            replacing(
                trainer,
                "accelerator",
                View(accelerator, place | {"num_processes": self._processes}),
            ),
            replacing(trainer, "args", View(arguments, place | {"world_size": self._processes})),
        ):
            yield

    @contextmanager
    def unwatched(self, trainer: Any) -> Generator[None]:
        """For the Trainer's own count of the items, which says nothing of the loss."""
        with (
            replacing(trainer, "accelerator", self._real[0]),
            replacing(trainer, "args", self._real[1]),
            replacing(self.grid, "gathers", self.grid.gathers),
        ):
            yield
