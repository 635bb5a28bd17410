"""What one rank sends, receives and computes in a pass on PyTorch's kernels.

The steps are those of src/attention/pass.h. A team's tokens are in the order of the sequence.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from weft.torch._attention import kernels, problems
from weft.torch._attention.plan import Plan, Shape

Index: TypeAlias = tuple[slice, ...]  # of [batch, token, head, size]
Tokens: TypeAlias = slice | Tensor


class Call(NamedTuple):
    kernel: kernels.Kernel
    queries: Index
    keys: Index


class Step(NamedTuple):
    source: int  # the rank whose keys this rank receives
    recv_count: int  # of those keys
    calls: list[Call]  # the kernel calls on those keys; no two share a query's head
    target: int  # the rank that receives this rank's keys
    send_keys: Tokens  # the keys that `target` needs


class Member(NamedTuple):
    """A member of this rank's team. Heads are numbered consecutively across the batch rows."""

    tokens: Tokens  # its own, among the team's
    token_count: int
    heads: slice
    kv_heads: slice


def _as_tokens(rows: Tensor, like: Tensor) -> Tokens:
    """A slice where that will do, since it needs no copy. `rows` ascend."""
    start = int(rows[0]) if len(rows) else 0
    if len(rows) == 0 or rows[-1] == start + len(rows) - 1:
        return slice(start, start + len(rows))
    return kernels.upload(rows, like)


def _whole_groups(start: int, stop: int, group: int, most: int) -> Iterator[tuple[int, int]]:
    """Cuts heads into runs that a kernel takes: whole groups or a part of one, up to `most`."""
    first = min(start + -start % group, stop)
    cuts = {start, max(stop - stop % group, start), stop}
    cuts.update(range(first, stop, max(most // group, 1) * group))
    if group > most:
        cuts.update(range(start, stop, most))
    return itertools.pairwise(sorted(cuts))


class Schedule:
    """Holds no reference to its plan, since the schedule must not keep the plan alive."""

    def __init__(
        self,
        plan: Plan,
        shape: Shape,
        method: str,
        team_size: int,
        allowed: kernels.Kernels,
        like: Tensor,
    ) -> None:
        self._shape, self._team_size, self._rank = shape, team_size, plan.group.rank
        has_documents = plan.mask_rows > 1 or plan.longest_document < plan.length
        # Batch rows laid end to end are just more documents, which one call can take.
        self.folds = has_documents and team_size == 1
        # cuDNN compiles a kernel for each shape, and documents bring new ones with each batch.
        if has_documents and allowed[:2] == (kernels.Cudnn, kernels.Flash):
            allowed = allowed[1:]
        self._allowed = allowed
        self.members = dict(self._members(plan, like))

        own, *others = (
            self._step(plan, distance, like) for distance in range(0, plan.group.size, team_size)
        )
        self.own = own
        # The steps whose keys travel together.
        self.rounds = [others] if method == "all_gather" and others else [[one] for one in others]

    def _team(self, rank: int) -> range:
        first = rank - rank % self._team_size
        return range(first, first + self._team_size)

    def _positions(self, plan: Plan, rank: int) -> tuple[Tensor, Tensor]:
        """The positions of `rank`'s team, and their indices when the shards are joined by rank."""
        positions, order = torch.cat([plan.positions(each) for each in self._team(rank)]).sort()
        return positions, order

    def _members(self, plan: Plan, like: Tensor) -> Iterator[tuple[int, Member]]:
        shape, positions = self._shape, self._positions(plan, self._rank)[0]
        each, longer = divmod(shape.batch * shape.heads, self._team_size)
        group = shape.heads // shape.kv_heads
        for index, rank in enumerate(self._team(self._rank)):
            start, stop = (at * each + min(at, longer) for at in (index, index + 1))
            kv_heads = slice(start // group, -(-stop // group))
            tokens = _as_tokens(torch.searchsorted(positions, plan.positions(rank)), like)
            yield rank, Member(tokens, plan.tokens[rank], slice(start, stop), kv_heads)

    def _needs(self, plan: Plan, user: int, owner: int) -> tuple[Tensor, Tensor]:
        """Which keys of the owner's team the user's team sees, and its intervals among those."""
        by_rank = [plan.intervals(each, self._shape.window) for each in self._team(user)]
        intervals = torch.cat(by_rank, -1)[..., self._positions(plan, user)[1]].long()
        keys = self._positions(plan, owner)[0]
        intervals = torch.searchsorted(keys, intervals)
        opened, closed = (each.flatten().bincount(minlength=len(keys) + 1) for each in intervals)
        seen = (opened - closed).cumsum(0).nonzero().flatten()
        intervals = torch.searchsorted(seen, intervals)
        if not self.folds:
            return seen, intervals
        rows = torch.arange(self._shape.batch, device="cpu")[:, None]
        return (seen + rows * len(keys)).flatten(), (intervals + rows * len(seen)).flatten(1)[
            :, None
        ]

    def _step(self, plan: Plan, distance: int, like: Tensor) -> Step:
        source, target = ((self._rank + way * distance) % plan.group.size for way in (-1, 1))
        recv_keys, intervals = self._needs(plan, self._rank, source)
        send_keys = self._needs(plan, target, self._rank)[0] if distance else recv_keys
        calls = list(self._calls(intervals, like)) if self._shape.batch else []
        return Step(source, len(recv_keys), calls, target, _as_tokens(send_keys, like))

    def _heads(self, mask_rows: int) -> Iterator[tuple[int, slice, slice]]:
        """A mask row, some of this rank's heads to which it applies, and their KV heads."""
        shape, most = self._shape, min(kernel.most_heads for kernel in self._allowed)
        # Only within a team do the batch rows count as more heads.
        if self._team_size == 1:
            heads, row_heads = slice(0, shape.heads), shape.heads
        else:
            heads, row_heads = (
                self.members[self._rank].heads,
                shape.batch * shape.heads // mask_rows,
            )
        group = shape.heads // shape.kv_heads
        first, first_kv = heads.start, heads.start // group
        for row in range(first // row_heads, -(-heads.stop // row_heads)):
            ends = max(first, row * row_heads), min(heads.stop, (row + 1) * row_heads)
            for start, stop in _whole_groups(*ends, group, most):
                kv_heads = slice(start // group - first_kv, -(-stop // group) - first_kv)
                yield row, slice(start - first, stop - first), kv_heads

    def _calls(self, intervals: Tensor, like: Tensor) -> Iterator[Call]:
        packs = self.folds or self._team_size > 1 or self._shape.batch == 1
        for row, heads, kv_heads in self._heads(intervals.shape[1]):
            for kernel in kernels.assign(
                problems.cut(intervals[:, row]), self._allowed, like, packs
            ):
                queries, keys = kernel.problem.queries, kernel.problem.keys
                yield Call(
                    kernel,
                    (slice(None), slice(queries.start, queries.stop), heads),
                    (slice(None), slice(keys.start, keys.stop), kv_heads),
                )
