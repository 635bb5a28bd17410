"""The job's ranks as a grid. The ranks of a context group are one process to the Trainer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils._pytree import tree_leaves

import weft
from weft.torch._tensors import all_gather_ints, all_gather_rows


class Grid:
    def __init__(self, world: weft.Group, context_ranks: int) -> None:
        """A collective."""
        self.world = self.context = world
        self._mesh = weft.Mesh(world, data=world.size // context_ranks, context=context_ranks)
        if context_ranks < world.size:
            self.context = self._mesh.group("context")
        self.data = self._mesh.group("data")
        self.is_in_step, self.gathers = False, 0
        self.has_rows = True
        """False while this group runs a batch only so that the others' collectives complete."""

    @functools.cached_property
    def alone(self) -> weft.Group:
        return self.world.subset([self.world.rank])

    @contextmanager
    def in_step(self, has_rows: bool) -> Generator[None]:
        before, self.is_in_step, self.has_rows = (self.is_in_step, self.has_rows), True, has_rows
        try:
            yield
        finally:
            self.is_in_step, self.has_rows = before

    def total(self, count: Tensor | int) -> int:
        """Over the groups that have rows."""
        return sum(*all_gather_ints(self.data, [int(count) * self.has_rows]))

    def _gather(self, tensor: Tensor) -> Tensor:
        own: Tensor = torch.atleast_1d(tensor.detach())[: None if self.has_rows else 0]
        self.gathers += 1
        if self.data.size == 1:
            return own.clone()
        return all_gather_rows(self.data, own, all_gather_ints(self.data, [len(own)])[0])

    def gather(self, tensor: Any) -> Any:
        """As `Accelerator.gather`, from one rank of each group. Their rows may differ in number."""
        return recursively_apply(self._gather, tensor, error_on_other_type=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """As `Accelerator.reduce`."""

        def reduce_one(each: Tensor) -> Tensor:
            parts = self._gather(each[None])
            result = parts.sum(0) / len(parts) if reduction == "mean" else parts.sum(0)
            return each.clone() if reduction == "none" else result if scale == 1 else result * scale

        return recursively_apply(reduce_one, tensor, error_on_other_type=True)

    def gather_for_metrics(
        self, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
    ) -> Any:
        """accelerate's own cuts a last batch to its rows, but within a step none is repeated."""
        leaves = tree_leaves(input_data)
        if use_gather_object or not all(isinstance(each, Tensor) for each in leaves):
            counts = self.context.rank == 0 and self.has_rows
            return original(input_data if counts else [], use_gather_object=True)
        return self.gather(input_data) if self.is_in_step else original(input_data)
