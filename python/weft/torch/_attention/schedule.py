"""What one rank sends, receives and computes in a pass on PyTorch's kernels.

The steps are those of src/attention/pass.h. A team's tokens are in the order of the sequence.
Padding is taken out before the first step, so that what remains packs into few kernel calls.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from weft.torch._attention import kernels, problems
from weft.torch._attention.base_kernel import Grads, Kernel, Kernels, Saved
from weft.torch._attention.plan import Plan, Shape
from weft.torch._attention.scoring import Origins, Scoring
from weft.torch._attention.uploads import Uploader

Index: TypeAlias = tuple[slice, ...]  # of [batch, token, head, size]
Tokens: TypeAlias = slice | Tensor


class Call(NamedTuple):
    kernel: Kernel
    queries: Index
    keys: Index

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """On this call's part of the step's tensors and scoring."""
        return self.kernel.attend(q[self.queries], k[self.keys], v[self.keys], self._part(scoring))

    def gradients(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        """Likewise."""
        q, *saved = (each[self.queries] for each in (q, *saved))
        return self.kernel.gradients(q, k[self.keys], v[self.keys], saved, self._part(scoring))

    def _part(self, scoring: Scoring) -> Scoring:
        return scoring.part(self.queries[2], self.queries[1], self.keys[1])


class Step(NamedTuple):
    source: int  # the rank whose keys this rank receives
    recv_count: int  # of those keys
    origins: Origins | None  # of those keys
    calls: list[Call]  # the kernel calls on those keys; no two share a query's head
    target: int  # the rank that receives this rank's keys
    send_keys: Tokens  # the keys that `target` needs


class Member(NamedTuple):
    """A member of this rank's team. Heads are numbered consecutively across the batch rows."""

    tokens: Tokens  # its own, among the team's
    token_count: int
    heads: slice
    kv_heads: slice


class _Team(NamedTuple):
    rank: int  # of the member that has this rank's place
    positions: Tensor
    intervals: Tensor  # [first or end key, mask row, token]


def _seen(intervals: Tensor, keys: int) -> Tensor:
    """For each of so many keys, whether it is in any of the intervals."""
    opened, closed = (each.flatten().bincount(minlength=keys + 1)[:keys] for each in intervals)
    return torch.cumsum(opened - closed, 0) > 0


def _among(chosen: Tensor, intervals: Tensor) -> Tensor:
    """The same intervals, once all but the chosen keys are taken out."""
    return intervals if chosen.all() else F.pad(chosen.cumsum(0), (1, 0))[intervals]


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
        allowed: Kernels,
        device: torch.device,
        has_origins: bool,
    ) -> None:
        self._shape, self._team_size, self._rank = shape, team_size, plan.group.rank
        self.upload, self._has_origins = Uploader(device), has_origins
        has_documents = (
            plan.mask_rows > 1 or plan.longest_document < plan.length or plan.key_limits is not None
        )
        # Batch rows laid end to end are just more documents, which one call can take.
        self.folds = has_documents and team_size == 1
        # cuDNN compiles a kernel for each shape, and documents bring new ones with each batch.
        if has_documents and allowed[:2] == (kernels.Cudnn, kernels.Flash):
            allowed = allowed[1:]
        self._allowed = allowed

        team = self._read_team(plan, self._rank)
        self.members = dict(self._members(plan, team))
        distances = range(team_size, plan.group.size, team_size)
        others = [
            self._read_team(plan, (self._rank + each) % plan.group.size) for each in distances
        ]
        needed = [self._needs(other, team)[0] for other in others]
        seen, intervals = self._needs(team, team)
        sees = self._fold(team.intervals[0] < team.intervals[1]).any(0)
        kept = torch.stack([sees, seen, *needed]).any(0)
        self.kept = None if kept.all() else self._as_tokens(kept)
        """The team's tokens but its padding, if it has any. The steps count only these."""

        self.own = self._step(team, kept, intervals[..., kept], team, slice(0, int(kept.sum())))
        steps = []
        for source, target, sent in zip(others[::-1], others, needed, strict=True):
            seen, intervals = self._needs(team, source)
            send_keys = self._as_tokens(sent[kept])
            steps.append(self._step(source, seen, intervals[..., kept], target, send_keys))
        # The steps whose keys travel together.
        self.rounds = [steps] if method == "all_gather" and steps else [[one] for one in steps]

    def _ranks(self, rank: int) -> range:
        """Of `rank`'s team."""
        first = rank - rank % self._team_size
        return range(first, first + self._team_size)

    def _read_team(self, plan: Plan, rank: int) -> _Team:
        ranks = self._ranks(rank)
        positions = torch.cat([plan.positions(each) for each in ranks])
        intervals = torch.cat([plan.intervals(each, self._shape.window) for each in ranks], -1)
        if len(ranks) > 1:
            positions, order = positions.sort()
            intervals = intervals[..., order]
        return _Team(rank, positions, intervals)

    def _as_tokens(self, chosen: Tensor) -> Tokens:
        """A slice where that will do, since it needs no copy."""
        rows = chosen.nonzero().flatten()
        start = int(rows[0]) if len(rows) else 0
        if len(rows) == 0 or rows[-1] == start + len(rows) - 1:
            return slice(start, start + len(rows))
        return self.upload(rows)

    def _members(self, plan: Plan, team: _Team) -> Iterator[tuple[int, Member]]:
        shape = self._shape
        each, longer = divmod(shape.batch * shape.heads, self._team_size)
        group = shape.heads // shape.kv_heads
        for index, rank in enumerate(self._ranks(self._rank)):
            start, stop = (at * each + min(at, longer) for at in (index, index + 1))
            kv_heads = slice(start // group, -(-stop // group))
            is_own = torch.zeros_like(team.positions, dtype=torch.bool)
            is_own[torch.searchsorted(team.positions, plan.positions(rank))] = True
            tokens = self._as_tokens(is_own)
            yield rank, Member(tokens, plan.tokens[rank], slice(start, stop), kv_heads)

    def _fold(self, by_row: Tensor) -> Tensor:
        """Lays [..., mask row, token] out as the pass does."""
        if not self.folds:
            return by_row
        whole = by_row.expand(*by_row.shape[:-2], self._shape.batch, -1)
        return whole.flatten(-2).unsqueeze(-2)

    def _needs(self, user: _Team, owner: _Team) -> tuple[Tensor, Tensor]:
        """Which of the owner's keys the user sees, and its intervals among all of those keys."""
        intervals, keys = torch.searchsorted(owner.positions, user.intervals), len(owner.positions)
        if self.folds:
            rows = torch.arange(self._shape.batch, device="cpu")[:, None]
            intervals, keys = self._fold(intervals + rows * keys), len(rows) * keys
        return _seen(intervals, keys), intervals

    def _step(
        self, source: _Team, keys: Tensor, intervals: Tensor, target: _Team, send_keys: Tokens
    ) -> Step:
        """`keys` marks those of the source's that arrive. `intervals` are among all of them."""
        origins = self._origins(source, keys) if self._has_origins else None
        calls = list(self._calls(_among(keys, intervals)))
        return Step(source.rank, int(keys.sum()), origins, calls, target.rank, send_keys)

    def _origins(self, team: _Team, chosen: Tensor) -> Origins:
        indices, tokens = chosen.nonzero().flatten(), len(team.positions)
        rows = self.upload(indices // tokens) if self.folds else None
        return Origins(self.upload(team.positions[indices % tokens].int()), rows)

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

    def _calls(self, intervals: Tensor) -> Iterator[Call]:
        if self._shape.batch == 0:
            return
        packs = self.folds or self._team_size > 1 or self._shape.batch == 1
        for row, heads, kv_heads in self._heads(intervals.shape[1]):
            bands = list(problems.cut(intervals[:, row]))
            for kernel in kernels.assign(bands, self._allowed, self.upload, packs):
                queries, keys = kernel.problem.queries, kernel.problem.keys
                yield Call(
                    kernel,
                    (slice(None), slice(queries.start, queries.stop), heads),
                    (slice(None), slice(keys.start, keys.stop), kv_heads),
                )
