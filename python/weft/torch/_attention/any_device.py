"""A plan run with PyTorch's kernels, on accelerators and on CPUs with AMX.

Inside a pass, tensors are [batch, token, head, size]. A result that one kernel call gives whole is
passed on as it is, so one rank with a plain mask does only what PyTorch's own attention does.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import weft
from weft.torch._attention import kernels
from weft.torch._attention.base_kernel import Kernel, Kernels
from weft.torch._attention.plan import Plan, Shape
from weft.torch._attention.schedule import Index, Member, Schedule, Step, Tokens
from weft.torch._attention.scores import Scores
from weft.torch._attention.scoring import Scorer, needs_origins
from weft.torch._attention.sinks import add_sinks, sinks_gradient

PeerParts: TypeAlias = list[tuple[int, Sequence[Tensor]]]  # for each peer

# The tag of attention's sends, so that the program's own receives do not match them unnoticed.
_TAG = 0x6174746E

_schedules: WeakKeyDictionary[Plan, dict[object, Schedule]] = WeakKeyDictionary()


def _exchange(group: weft.Group, sent: PeerParts, received: PeerParts) -> Callable[[], object]:
    """Starts one batch, and returns a function that waits for it. On a GPU the stream waits.

    GPU transfers match by their order, so every rank must start its batches in the same order.
    """
    transfers: list[weft.Send | weft.Recv] = [
        *(weft.Send(each.contiguous(), peer, _TAG) for peer, part in sent for each in part),
        *(weft.Recv(each, peer, _TAG) for peer, part in received for each in part),
    ]
    transfers = [each for each in transfers if each.data.numel()]
    work = group.batch_send_recv(transfers, async_op=True) if transfers else None
    return work.wait if work else lambda: None


def _select(tensor: Tensor, tokens: Tokens) -> Tensor:
    return tensor[:, tokens] if isinstance(tokens, slice) else tensor.index_select(1, tokens)


def _count(tokens: Tokens) -> int:
    return tokens.stop - tokens.start if isinstance(tokens, slice) else len(tokens)


def _place(whole: Tensor, tokens: Tokens, part: Tensor) -> Tensor:
    if isinstance(tokens, slice):
        whole[:, tokens].copy_(part)
    else:
        whole.index_copy_(1, tokens, part)
    return whole


def _new_with(tokens: int, like: Tensor) -> Tensor:
    return like.new_empty((like.shape[0], tokens, *like.shape[2:]))


class _Sum:
    """A float32 sum of parts of a tensor. A lone part that is all of it stays as it is."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._total: Tensor | None = None

    def add(self, at: Index | Tokens, part: Tensor) -> None:
        if part.numel() == 0:
            return
        if self._total is None and part.shape == self._like.shape:
            self._total = part
            return
        if self._total is None:
            self._total = self._like.new_zeros(self._like.shape, dtype=torch.float32)
        self._total = self._total.float()
        if isinstance(at, Tensor):
            self._total.index_add_(1, at, part.float())
        else:
            self._total[(slice(None), at) if isinstance(at, slice) else at].add_(part)

    def total(self) -> Tensor:
        return self._like.new_zeros(self._like.shape) if self._total is None else self._total


class _Pass:
    def __init__(self, plan: Plan, shape: Shape, scores: Scores, schedule: Schedule) -> None:
        self.group, self.schedule = plan.group, schedule
        self._own = schedule.members[plan.group.rank]
        scale = shape.scale or shape.head_size**-0.5
        share = self._own.heads if len(schedule.members) > 1 else None
        self.scorer = Scorer(scale, scores, shape.batch, shape.heads, share, schedule.own.origins)

    def _share(self, member: Member, of_keys: bool) -> slice:
        return member.kv_heads if of_keys else member.heads

    def _swap(
        self, sent: dict[int, list[Tensor]], allocate: Callable[[Member], list[Tensor]]
    ) -> Any:
        """An all-to-all within the team. Returns what each member has sent to this rank."""
        rank, members = self.group.rank, self.schedule.members
        own = sent.pop(rank)
        received = {peer: allocate(members[peer]) for peer in sent}
        _exchange(self.group, [*sent.items()], [*received.items()])()
        return {**received, rank: own}

    def tokens_to_heads(
        self, tensors: Sequence[Tensor], of_keys: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Ulysses' first all-to-all: returns this rank's heads of all the team's tokens."""
        members = self.schedule.members
        if len(members) == 1:
            return (
                [each.flatten(0, 1)[None] for each in tensors] if self.schedule.folds else tensors
            )
        flat = [each.transpose(0, 1).flatten(1, 2)[None] for each in tensors]
        sent = {
            rank: [
                each[:, :, self._share(member, is_key)]
                for each, is_key in zip(flat, of_keys, strict=True)
            ]
            for rank, member in members.items()
        }
        own = sent[self.group.rank]
        parts = self._swap(
            sent, lambda member: [_new_with(member.token_count, each) for each in own]
        )
        team = [
            _new_with(sum(member.token_count for member in members.values()), each) for each in own
        ]
        for rank, member in members.items():
            for whole, part in zip(team, parts[rank], strict=True):
                _place(whole, member.tokens, part)
        return team

    def heads_to_tokens(
        self, team: Sequence[Tensor], templates: Sequence[Tensor], of_keys: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The reverse: returns all heads of this rank's tokens, in the shapes of `templates`."""
        members = self.schedule.members
        if len(members) == 1:
            pairs = zip(team, templates, strict=True)
            return [each.view(like.shape) for each, like in pairs] if self.schedule.folds else team
        team = [each.to(like.dtype) for each, like in zip(team, templates, strict=True)]

        def allocate(member: Member) -> list[Tensor]:
            return [
                each.new_empty(
                    (1, self._own.token_count, _count(self._share(member, key)), each.shape[3])
                )
                for each, key in zip(team, of_keys, strict=True)
            ]

        sent = {rank: [_select(each, one.tokens) for each in team] for rank, one in members.items()}
        parts, results = self._swap(sent, allocate), []
        for index, (like, is_key) in enumerate(zip(templates, of_keys, strict=True)):
            batch, tokens, heads, size = like.shape
            shares = [parts[rank][index] for rank in members]
            if sum(each.shape[2] for each in shares) == batch * heads:
                whole = torch.cat(shares, 2)
            else:  # members that split a group of heads each have a part of its keys' gradient
                whole = like.new_zeros((1, tokens, batch * heads, size), dtype=torch.float32)
                for member, share in zip(members.values(), shares, strict=True):
                    whole[:, :, self._share(member, is_key)].add_(share)
            results.append(whole.view(tokens, batch, heads, size).transpose(0, 1))
        return results

    def without_padding(
        self, compute: Callable[..., Sequence[Tensor]], team: Sequence[Tensor], *fills: float
    ) -> Sequence[Tensor]:
        """`compute` gets the tokens that are no padding. The others' results are `fills`."""
        if (kept := self.schedule.kept) is None:
            return compute(self, *team)
        results = compute(self, *(_select(each, kept) for each in team))
        return [
            _place(_new_with(team[0].shape[1], part).fill_(fill), kept, part)
            for part, fill in zip(results, fills, strict=True)
        ]

    def blocks(self, k: Tensor, v: Tensor) -> Iterator[list[tuple[Step, Sequence[Tensor]]]]:
        """Each round's keys and values, while the next round's are on their way."""
        held: list[tuple[Step, Sequence[Tensor]]] = [(self.schedule.own, (k, v))]
        for steps in self.schedule.rounds:
            coming: list[tuple[Step, Sequence[Tensor]]] = [
                (step, (_new_with(step.recv_count, k), _new_with(step.recv_count, v)))
                for step in steps
            ]
            wait = _exchange(
                self.group,
                [
                    (step.target, (_select(k, step.send_keys), _select(v, step.send_keys)))
                    for step in steps
                ],
                [(step.source, block) for step, block in coming],
            )
            yield held
            wait()
            held = coming
        yield held


def _with_first_ranks_seed(group: weft.Group, scores: Scores) -> Scores:
    if scores.dropout == 0:
        return scores
    seed = torch.tensor([0 if scores.seed is None else int(scores.seed)], device="cpu")
    group.broadcast(seed)
    return scores._replace(seed=seed)


def _on_host(values: Tensor | None) -> Tensor | None:
    """Reading a device's values would make the host wait, so ranks compare only their number."""
    return values if values is None or values.is_cpu else torch.zeros_like(values, device="cpu")


@contextmanager
def _open(
    plan: Plan, shape: Shape, scores: Scores, allowed: Kernels, q: Tensor
) -> Generator[_Pass]:
    sinks, slopes = _on_host(scores.sinks), _on_host(scores.alibi_slopes)
    method, team_size = plan.choose(shape, scores._replace(sinks=sinks, alibi_slopes=slopes))
    try:
        scores = _with_first_ranks_seed(plan.group, scores)
        known, needs = _schedules.setdefault(plan, {}), (allowed, q.device, needs_origins(scores))
        if (key := (shape._replace(scale=0, threads=0), needs)) not in known:
            known[key] = Schedule(plan, shape, method, team_size, *needs)
        known[key].upload.order()
        if not q.is_cpu and plan.group.size > 1:
            plan.group.connect_gpu(q.get_device())  # a rank may have nothing to send or receive
        yield _Pass(plan, shape, scores, known[key])
    except BaseException as error:
        # The other ranks are in the middle of the pass, so only an abort can tell them.
        plan.group.abort(f"attention failed: {error!r}")
        raise


def _like_out(q: Tensor, v: Tensor) -> Tensor:
    """A view of q with the output's shape."""
    return q if v.shape[3] == q.shape[3] else q[..., :1].expand(*q.shape[:3], v.shape[3])


def _enter(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [kernels.aligned(each.transpose(1, 2)) for each in tensors]


def _leave(tensor: Tensor, size: int) -> Tensor:
    return (tensor if tensor.shape[3] == size else tensor[..., :size]).transpose(1, 2)


def forward(
    plan: Plan, shape: Shape, scores: Scores, allowed: Kernels, inputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, with any strides. The output may still be float32."""
    with _open(plan, shape, scores, allowed, inputs[0]) as run:
        q, _, v = inputs = _enter(inputs)
        team = run.tokens_to_heads(inputs, (False, True, True))
        results = run.without_padding(_forward, team, 0, -torch.inf)
        templates = _like_out(q, v), q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
        out, lse = run.heads_to_tokens(results, templates, (False, False))
        out, lse = _leave(out, shape.value_size), _leave(lse, 1)[..., 0]
        return (out, lse) if scores.sinks is None else add_sinks(scores.sinks, out, lse)


def backward(
    plan: Plan, shape: Shape, scores: Scores, allowed: Kernels, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Likewise the gradients of q, k, v and the sinks, from q, k, v, out, its gradient and lse."""
    *_, out, grad, lse = inputs
    with _open(plan, shape, scores, allowed, out) as run:
        sinks = scores.sinks
        of_sinks = lse.new_empty(0) if sinks is None else sinks_gradient(sinks, out, grad, lse)
        inputs = [*_enter(inputs[:5]), lse.transpose(1, 2)[..., None]]
        team = run.tokens_to_heads(inputs, (False, True, True, False, False, False))
        grads = run.without_padding(_backward, team, 0, 0, 0)
        grads = run.heads_to_tokens(grads, inputs[:3], (False, True, True))
        return [*map(_leave, grads, (shape.head_size, shape.head_size, shape.value_size)), of_sinks]


def _covers(parts: Iterable[Index], tensor: Tensor) -> bool:
    """Whether parts that do not overlap make up the whole tensor."""
    covered = sum(_count(tokens) * _count(heads) for _, tokens, heads in parts)
    return covered == tensor.shape[1] * tensor.shape[2]


def _only_kernel(step: Step, q: Tensor, k: Tensor) -> Kernel | None:
    """The kernel of a step that is one call on all of q and k."""
    if len(step.calls) != 1:
        return None
    [(kernel, queries, keys)] = step.calls
    return kernel if _covers([queries], q) and _covers([keys], k) else None


def _attend_to_own(run: _Pass, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A query that sees none of these keys gets zeros and a log-sum-exp of -infinity."""
    calls, scoring = run.schedule.own.calls, run.scorer.on(run.schedule.own.origins)
    if only := _only_kernel(run.schedule.own, q, k):
        return only.attend(q, k, v, scoring)
    dtype = torch.float32 if run.schedule.rounds else q.dtype
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=dtype)
    lse = q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
    if not _covers((call.queries for call in calls), q):
        out.zero_()
        lse.fill_(-torch.inf)
    for call in calls:
        out[call.queries], lse[call.queries] = call.attend(q, k, v, scoring)
    return out, lse


def _forward(run: _Pass, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    blocks = run.blocks(k, v)
    next(blocks)
    out, lse = _attend_to_own(run, q, k, v)
    for held in blocks:
        for step, (k, v) in held:
            scoring = run.scorer.on(step.origins)
            for call in step.calls:
                part, part_lse = call.attend(q, k, v, scoring)
                out, so_far = out.float(), lse[call.queries]
                out[call.queries].lerp_(part.float(), (part_lse - so_far).sigmoid_())
                torch.logaddexp(so_far, part_lse, out=so_far)
    return out, lse


def _backward(run: _Pass, q: Tensor, k: Tensor, v: Tensor, *saved: Tensor) -> Sequence[Tensor]:
    """`saved` are out, its gradient and the log-sum-exp."""
    if not run.schedule.rounds and (only := _only_kernel(run.schedule.own, q, k)):
        return only.gradients(q, k, v, saved, run.scorer.on(run.schedule.own.origins))
    grad_q, grad_kv = _Sum(q), (_Sum(k), _Sum(v))

    def attend(step: Step, block: Sequence[Tensor], sums: Sequence[_Sum]) -> Sequence[_Sum]:
        scoring = run.scorer.on(step.origins)
        for call in step.calls:
            of_q, *of_kv = call.gradients(q, block[0], block[1], saved, scoring)
            grad_q.add(call.queries, of_q)
            for total, part in zip(sums, of_kv, strict=True):
                total.add(call.keys, part)
        return sums

    def return_gradients(held: list[tuple[Step, Sequence[Tensor]]]) -> Callable[[], None]:
        """Sends the gradients of other ranks' keys. Returns a function that adds those received."""
        sent: PeerParts = []
        received: PeerParts = []
        for step, block in held:
            sums = attend(step, block, [_Sum(each) for each in block])
            sent.append((step.source, [each.total().to(k.dtype) for each in sums]))
            count = _count(step.send_keys)
            received.append((step.target, [_new_with(count, k), _new_with(count, v)]))
        wait, send_keys = _exchange(run.group, sent, received), [step.send_keys for step, _ in held]

        def add() -> None:
            wait()
            for tokens, (_, parts) in zip(send_keys, received, strict=True):
                for total, part in zip(grad_kv, parts, strict=True):
                    total.add(tokens, part)

        return add

    blocks = run.blocks(k, v)
    attend(*next(blocks)[0], grad_kv)
    # A round's gradients travel during the next.
    pending: list[Callable[[], None]] = []
    for held in blocks:
        pending.append(return_gradients(held))
        if len(pending) > 1:
            pending.pop(0)()
    for add in pending:
        add()
    return [each.total() for each in (grad_q, *grad_kv)]
