"""Which tokens each rank holds, and where their documents begin."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import weft
from weft.torch._attention import padding
from weft.torch._attention.gradients import graph
from weft.torch._attention.guard import batches
from weft.torch._attention.plan import Plan
from weft.torch._tensors import all_gather_json, all_gather_rows

PADDING = -1


class Span(NamedTuple):
    start: int
    end: int


def _spans(keys: Tensor) -> list[Span]:
    """The runs of equal keys."""
    ends = keys.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return [Span(*each) for each in itertools.pairwise([0, *ends])]


class _AllGather(torch.autograd.Function):
    """Each rank has a share of the result's gradient."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: weft.Group, rows: list[int]) -> Tensor:
        ctx.group, ctx.rows = group, rows
        graph.note_attention()
        return all_gather_rows(group, own, rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.new_empty((ctx.rows[ctx.group.rank], *grad.shape[1:]))
        counts = [each * grad.shape[1:].numel() for each in ctx.rows]
        ctx.group.reduce_scatter(grad.contiguous(), own, counts=counts)
        return own, None, None


class Layout:
    """Its tensors are on the CPU. Without a group, this process has all tokens."""

    def __init__(self, group: weft.Group | None, positions: list[Tensor], origins: Tensor) -> None:
        self.group, self.rank = group, group.rank if group else 0
        self.positions = positions
        """By rank."""
        self.own = positions[self.rank]
        self.origins = origins
        """[1 or batch, all tokens]: the first real token of a token's document, or PADDING."""

    @cached_property
    def runs(self) -> list[list[Span]]:
        """Of consecutive positions, by rank."""
        return [
            [
                Span(int(each[start]), int(each[end - 1]) + 1)
                for start, end in _spans(each - torch.arange(len(each), device="cpu"))
            ]
            for each in self.positions
        ]

    def documents(self, row: int, within: Span | None = None) -> list[Span]:
        """Padding counts as documents of its own."""
        first, end = within or (0, self.origins.shape[1])
        spans = _spans(self.origins[row, first:end])
        return [Span(first + each.start, first + each.end) for each in spans]

    def rows(self) -> list[slice]:
        """The parts of the batch whose rows have the same documents."""
        count = len(self.origins)
        return [slice(None)] if count == 1 else [slice(row, row + 1) for row in range(count)]

    def all_gather(self, own: Tensor, rows: list[int]) -> Tensor:
        """A collective that joins the ranks' tensors, as is its backward pass. So every rank's
        results must depend on it."""
        if self.group is None:
            return own
        joined: Tensor = _AllGather.apply(own, self.group, rows)
        return joined

    @cached_property
    def _digests(self) -> dict[str, int]:
        of_tokens = batches.digest(torch.cat(self.positions))
        return {
            "length": self.origins.shape[1],
            "the documents and padding (a digest)": int(batches.digest(self.origins)),
            "the ranks' tokens (a digest)": int(of_tokens),
        }

    def compare(
        self, operation: str, same: Mapping[str, object], other: object = None
    ) -> list[Any]:
        """A collective that fails unless the ranks have this layout and `same`. It gives each
        rank's `other`."""
        if self.group is None:
            return [other]
        named = {"the operation": operation} | self._digests | dict(same)
        of_ranks = all_gather_json(self.group, [named, other])
        for name, (rank, (values, _)) in itertools.product(of_ranks[0][0], enumerate(of_ranks)):
            if values.get(name) != (first := of_ranks[0][0][name]):
                raise weft.MismatchError(
                    f"{operation}: the ranks differ in {name}: rank 0 has {first}, and rank {rank} "
                    f"has {values.get(name)}, but all must have the same"
                )
        return [each for _, each in of_ranks]


_layouts: WeakKeyDictionary[Plan, Layout] = WeakKeyDictionary()


def origins_of(plan: Plan) -> Tensor:
    if plan.is_real is None:
        return torch.arange(plan.length, device="cpu") - plan.document_positions
    first, _ = padding.real_keys(plan.is_real, plan.document_positions == 0)
    return torch.where(plan.is_real, first, PADDING)


def layout_of(plan: Plan) -> Layout:
    if plan not in _layouts:
        with torch.inference_mode(False):  # autograd may save its indices later
            positions = [plan.positions(rank) for rank in range(plan.group.size)]
            _layouts[plan] = Layout(plan.group, positions, origins_of(plan))
    return _layouts[plan]


def nothing_of(*tensors: Tensor) -> Tensor:
    """An empty tensor that depends on `tensors`, so that a backward pass reaches them on a rank
    whose results they do not change."""
    return torch.cat([each[:0].flatten().float() for each in tensors])
