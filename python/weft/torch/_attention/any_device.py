"""A plan run with PyTorch's fused kernels, for devices that weft has no kernels for.

The steps are those of src/attention/pass.h. Tensors are [token, head, size], with the heads of all
batch rows side by side, so that tokens from several ranks join end to end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import weft
from weft.torch._attention import pieces
from weft.torch._attention.plan import Plan, Shape


class Step(NamedTuple):
    source: int  # the rank whose keys this one takes,
    taken: int  # how many,
    cuts: list[list[pieces.Piece]]  # and what it does with them, for each mask row
    target: int  # the rank that takes this one's keys,
    given: Tensor  # and which, by ascending position


_schedules: WeakKeyDictionary[Plan, dict[tuple[int, int, torch.device], list[Step]]] = (
    WeakKeyDictionary()
)


def _make_steps(plan: Plan, window: int, team_size: int, device: torch.device) -> Iterator[Step]:
    def team(rank: int) -> range:
        return range(rank - rank % team_size, rank - rank % team_size + team_size)

    def intervals(rank: int) -> Tensor:
        return torch.cat([plan.intervals(each, window) for each in team(rank)], -1).long()

    def needed(owner: int, user: int) -> tuple[Tensor, Tensor]:
        positions, rows = torch.cat([plan.positions(each) for each in team(owner)]).sort()
        first, end = (
            each.flatten().bincount(minlength=plan.length + 1) for each in intervals(user)
        )
        seen = (first - end).cumsum(0)[positions] > 0
        return positions[seen], rows[seen]

    rank, size = plan.group.rank, plan.group.size
    for distance in range(0, size, team_size):
        source, target = (rank - distance) % size, (rank + distance) % size
        positions = needed(source, rank)[0]
        by_row = torch.searchsorted(positions, intervals(rank)).unbind(1)
        cuts = [[piece.on(device) for piece in pieces.cut(each)] for each in by_row]
        yield Step(source, len(positions), cuts, target, needed(rank, target)[1].to(device))


def _exchange(
    group: weft.Group, sent: dict[int, Tensor], shapes: dict[int, tuple[int, ...]]
) -> Callable[[], dict[int, Tensor]]:
    """Starts a collective in which any rank sends to any, and returns how to get what arrives."""
    ranks = range(group.size)
    src = torch.cat([sent[rank].flatten() for rank in sorted(sent)])
    send_counts = [sent[rank].numel() if rank in sent else 0 for rank in ranks]
    recv_counts = [math.prod(shapes[rank]) if rank in shapes else 0 for rank in ranks]
    dst = src.new_empty(sum(recv_counts))
    work = group.all_to_all(src, dst, send_counts, recv_counts, async_op=True)

    def arrived() -> dict[int, Tensor]:
        if work is not None:
            work.wait()
        parts = dst.split(recv_counts)
        return {rank: parts[rank].view(shape) for rank, shape in shapes.items()}

    return arrived


class _Pass:
    def __init__(
        self, plan: Plan, shape: Shape, device: torch.device, method: str, team_size: int
    ) -> None:
        self.plan, self.shape = plan, shape
        self.scale = shape.scale or shape.head_size**-0.5
        known = _schedules.setdefault(plan, {})
        if (key := (shape.window, team_size, device)) not in known:
            known[key] = list(_make_steps(plan, *key))
        own, *others = known[key]
        # The steps whose keys travel together.
        together = [others] if method == "all_gather" and others else [[each] for each in others]
        self.rounds = [[own], *together]

        first = plan.group.rank - plan.group.rank % team_size
        each, longer = divmod(shape.batch * shape.heads, team_size)
        starts = [member * each + min(member, longer) for member in range(team_size + 1)]
        group = shape.heads // shape.kv_heads
        self.heads = {first + i: slice(starts[i], starts[i + 1]) for i in range(team_size)}
        self.kv_heads = {
            rank: slice(heads.start // group, -(-heads.stop // group))
            for rank, heads in self.heads.items()
        }

    def trade_in(self, tensor: Tensor, of_keys: bool) -> Tensor:
        """This rank's heads of the team's tokens."""
        own = tensor.permute(2, 0, 1, 3).flatten(1, 2)
        if len(self.heads) == 1:
            return own
        parts = {rank: own[:, heads] for rank, heads in self._shares(of_keys).items()}
        rest = parts[self.plan.group.rank].shape[1:]
        shapes = {rank: (self.plan.tokens[rank], *rest) for rank in parts}
        return torch.cat(list(_exchange(self.plan.group, parts, shapes)().values()))

    def trade_out(self, result: Tensor, team: Tensor, of_keys: bool) -> None:
        batch, heads, tokens, size = result.shape
        own = team
        if len(self.heads) > 1:
            own, shares = team.new_zeros(tokens, batch * heads, size), self._shares(of_keys)
            parts = team.split([self.plan.tokens[rank] for rank in shares])
            shapes = {rank: tuple(own[:, share].shape) for rank, share in shares.items()}
            sent = dict(zip(shares, parts, strict=True))
            for rank, part in _exchange(self.plan.group, sent, shapes)().items():
                own[:, shares[rank]] += part
        result.copy_(own.view(tokens, batch, heads, size).permute(1, 2, 0, 3))

    def _shares(self, of_keys: bool) -> dict[int, slice]:
        return self.kv_heads if of_keys else self.heads

    def blocks(self, kv: Tensor) -> Iterator[list[tuple[Step, Tensor]]]:
        """Each round's keys and values, while the next round's are on their way."""
        own = self.rounds[0][0]
        held = [(own, kv[own.given])]
        for steps in self.rounds[1:]:
            sent = {step.target: kv[step.given] for step in steps}
            shapes = {step.source: (step.taken, *kv.shape[1:]) for step in steps}
            arrived = _exchange(self.plan.group, sent, shapes)
            yield held
            held = list(zip(steps, arrived().values(), strict=True))
        yield held

    def pieces_of(
        self, step: Step, device: torch.device
    ) -> Iterator[tuple[pieces.Piece, slice, Tensor]]:
        """With the query heads that each is for, and the KV head of each of those."""
        shape, rank = self.shape, self.plan.group.rank
        mine = self.heads[rank]
        row_heads = shape.batch * shape.heads // len(step.cuts)
        for row, cuts in enumerate(step.cuts):
            start, stop = max(mine.start, row * row_heads), min(mine.stop, (row + 1) * row_heads)
            if start >= stop:
                continue
            kv_heads = torch.arange(start, stop, device=device) // (shape.heads // shape.kv_heads)
            for piece in cuts:
                heads = slice(start - mine.start, stop - mine.start)
                yield piece, heads, kv_heads - self.kv_heads[rank].start


@contextmanager
def _open(plan: Plan, shape: Shape, device: torch.device) -> Generator[_Pass]:
    choice = plan.choose(shape)
    try:
        yield _Pass(plan, shape, device, *choice)
    except BaseException as error:
        # The others are in the middle of the pass, and cannot be told in any other way.
        plan.group.abort(f"attention failed: {error!r}")
        raise


def forward(
    plan: Plan, shape: Shape, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
) -> None:
    with _open(plan, shape, q.device) as run:
        _forward(run, q, k, v, out, lse)


def backward(plan: Plan, shape: Shape, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """`inputs` are q, k, v, out, its gradient and the log-sum-exp."""
    with _open(plan, shape, inputs[0].device) as run:
        _backward(run, inputs, grads)


def _forward(run: _Pass, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> None:
    q, kv = run.trade_in(q, False), run.trade_in(torch.cat([k, v], -1), True)
    sums = q.new_zeros(q.shape, dtype=torch.float32)
    logs = q.new_full((*q.shape[:2], 1), -torch.inf, dtype=torch.float32)
    for held in run.blocks(kv):
        for step, block in held:
            for piece, heads, kv_heads in run.pieces_of(step, q.device):
                at = piece.queries, heads
                k, v = block[piece.keys, kv_heads].chunk(2, -1)
                part, log = pieces.forward(piece, q[at], k, v, run.scale)
                share = torch.where(log == -torch.inf, 0, (log - logs[at]).sigmoid())
                sums[at].lerp_(part.float(), share)
                logs[at] = torch.logaddexp(logs[at], log)
    run.trade_out(out, sums, False)
    run.trade_out(lse[..., None], logs, False)


def _backward(run: _Pass, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    kv = run.trade_in(torch.cat(list(inputs[1:3]), -1), True)
    q, out, grad_out, lse = (run.trade_in(each, False) for each in (inputs[0], *inputs[3:]))
    grad_q, grad_kv = (each.new_zeros(each.shape, dtype=torch.float32) for each in (q, kv))

    def attend(step: Step, block: Tensor) -> Tensor:
        grad_block = block.new_zeros(block.shape, dtype=torch.float32)
        for piece, heads, kv_heads in run.pieces_of(step, q.device):
            at = piece.queries, heads
            tensors = [grad_out[at], q[at], *block[piece.keys, kv_heads].chunk(2, -1), out[at]]
            of_q, *of_kv = pieces.backward(piece, tensors, lse[at], run.scale)
            grad_q[at] += of_q
            grad_block[piece.keys].index_add_(1, kv_heads, torch.cat(of_kv, -1).float())
        return grad_block

    def add(steps: list[Step], arrived: Callable[[], dict[int, Tensor]]) -> None:
        for step, part in zip(steps, arrived().values(), strict=True):
            grad_kv.index_add_(0, step.given, part)

    # A round's gradients go home during the next.
    returning = None
    for steps, held in zip(run.rounds, run.blocks(kv), strict=True):
        sent = {step.source: attend(step, block) for step, block in held}
        shapes = {step.target: (len(step.given), *kv.shape[1:]) for step in steps}
        if returning is not None:
            add(*returning)
        returning = steps, _exchange(run.plan.group, sent, shapes) if returning else sent.copy
    if returning is not None:
        add(*returning)
    run.trade_out(grads[0], grad_q, False)
    for result, part in zip(grads[1:], grad_kv.chunk(2, -1), strict=True):
        run.trade_out(result, part, True)
