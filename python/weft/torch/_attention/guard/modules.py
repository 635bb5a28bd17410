"""The probe of any module, on the shard that it was given.

It keeps the shard's shape, because a module may hold tables that were made for that shard. It
compares the module's own pass with two others:

- Most tokens are replaced. If those that stay change too, the module mixes tokens.
- The tokens are also permuted. If they then change, the module has positions of its own, and those
  must differ between the ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import weft
from weft.torch._attention.guard import functions, records
from weft.torch._attention.guard.probe import (
    OTHER_MIXING,
    Pass,
    Probe,
    Sample,
    Unsplittable,
    by_token,
    first_difference,
    noise,
)
from weft.torch._attention.plan import Plan

_MOST_WATCHED, _MOST_GUESSES = 32, 16

Guess = dict[int, int]  # the dimension that holds the tokens, by the id of an argument


def _token_dims(tensor: Tensor, plan: Plan) -> list[int]:
    """The dimensions that may hold the shard's tokens."""
    if isinstance(tensor, nn.Parameter):
        return []
    dims = [dim for dim, size in enumerate(tensor.shape) if size == plan.own_tokens]
    # The last dimension of [batch, whole sequence, features] may have that size by chance.
    is_whole = tensor.ndim > 2 and tensor.shape[-2] == plan.length and dims == [tensor.ndim - 1]
    return [] if is_whole else dims


def _guesses(tensors: list[Tensor], plan: Plan) -> list[Guess]:
    options: list[list[int | None]] = []
    for tensor in tensors:
        dims = _token_dims(tensor, plan)
        may_be_features = tensor.is_floating_point() and dims == [tensor.ndim - 1]
        options.append([*dims, None] if may_be_features or not dims else [*dims])
    guesses = [
        {id(tensor): dim for tensor, dim in zip(tensors, dims, strict=True) if dim is not None}
        for dims in itertools.islice(itertools.product(*options), _MOST_GUESSES)
    ]
    # One tensor of [batch, features] is no reason to think that there are tokens.
    is_sequence = any(
        _token_dims(each, plan) and (each.ndim > 2 or not each.is_floating_point())
        for each in tensors
    )
    return [each for each in guesses if each] if is_sequence else guesses


class _Rearranged(Pass):
    """Index i holds the token that `source[i]` held. With no source, all hold the same token."""

    def __init__(self, source: Tensor | None, watched: Tensor, disturbs: bool = False) -> None:
        super().__init__(watched)
        self._source, self._disturbs = source, disturbs
        self.tokens = 0  # of the shard, until it is joined
        self.last: Tensor | None = None  # the latest result that may hold them
        self.has_shifted = False

    def observe(self, func: Any, args: Any, result: Any) -> None:
        if self.is_in_mixer:
            return
        if self.tokens and func is Tensor.__getitem__:
            self.has_shifted |= functions.shifts(self.tokens, *args)
        is_batch = isinstance(result, Tensor) and result.ndim > 2 and result.is_floating_point()
        if is_batch and self.tokens and self.tokens in result.shape:
            self.last = result

    def unshard(self, shard: Tensor, dim: int, length: int) -> Tensor:
        self.tokens = 0
        return super().unshard(shard, dim, length)

    def shard(self, shard: Tensor, dim: int) -> Tensor:
        if self._source is not None:
            return shard.index_select(dim, self._source.to(shard.device))
        token = shard.narrow(dim, 0, 1)
        token = noise(token.shape).to(token) if shard.is_floating_point() else token.new_ones(())
        return token.expand_as(shard).contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int) -> Tensor:
        out = super().attend(q, k, v, mask, window)
        if self._disturbs and self.watched is not None:  # in case no argument holds the tokens
            factors = out.new_full((out.shape[2], 1), -2).index_fill(
                0, self.watched.to(out.device), 1
            )
            out = out * factors
        return out


class _Outcome(NamedTuple):
    attention: list[Sample]
    outputs: list[list[Sample]]  # for each per-token output, a sample for each guess at its tokens
    pooled: list[Sample]  # outputs without tokens, each as one row
    shifts_for_loss: bool

    def samples(self) -> list[Sample]:
        return [*self.attention, *(each[0] for each in self.outputs)]

    def difference(self, other: _Outcome) -> str | None:
        """The name of the first per-token result that differs."""
        if list(map(len, self.outputs)) != list(map(len, other.outputs)):
            return "the shapes of its results"
        if name := first_difference(self.attention, other.attention):
            return name
        for own, others in zip(self.outputs, other.outputs, strict=True):
            if all(
                first_difference([*self.attention, right], [*other.attention, got])
                for right, got in zip(own, others, strict=True)
            ):
                return own[0].name
        return None


class _Examination:
    def __init__(
        self, plan: Plan, module: nn.Module, forward: Callable[..., Any], arguments: Any
    ) -> None:
        self._plan, self._forward, self._name = plan, forward, type(module).__name__
        self._arguments = arguments
        self._tensors = {id(each): each for _, each in records.tensors_in(arguments)}
        self._guesses = _guesses(list(self._tensors.values()), plan)
        others = [each for each in tree_leaves(arguments) if id(each) not in self._guesses[0]]
        self._probe = Probe(module, others)

        tokens, rng = plan.own_tokens, torch.Generator().manual_seed(0)
        self._in_order = torch.arange(tokens, device="cpu")
        shuffled = torch.randperm(tokens, generator=rng, device="cpu")
        self._watched = shuffled[: min(max(2, tokens // 4), _MOST_WATCHED, tokens - 1)]
        self._replaced = self._watched[self._in_order % len(self._watched)]
        self._replaced[self._watched] = self._watched
        self._permutation = torch.empty_like(shuffled)  # a cycle, so that no token keeps its index
        self._permutation[shuffled] = shuffled.roll(1)

    def _run(self, forward_pass: _Rearranged, guess: Guess) -> _Outcome:
        arranged = {key: forward_pass.shard(self._tensors[key], dim) for key, dim in guess.items()}
        args, kwargs = records.replaced(self._arguments, arranged)
        tokens = forward_pass.tokens = self._plan.own_tokens
        result = self._probe.run(forward_pass, lambda: self._forward(*args, **kwargs))

        outputs = {
            f"its output{path}": each
            for path, each in records.tensors_in(result)
            if each.is_floating_point()
        }
        has_loss = any(each.ndim == 0 for each in outputs.values())
        outcome = _Outcome(forward_pass.samples, [], [], has_loss and forward_pass.has_shifted)
        # A loss alone would hide whatever follows the last attention.
        if forward_pass.last is not None and not any(each.ndim for each in outputs.values()):
            outputs["the input of its loss"] = forward_pass.last
        for name, output in outputs.items():
            if not output.ndim:
                continue
            views = [(output, dim) for dim in _token_dims(output, self._plan)]
            if not views and len(output) % tokens == 0 < len(output):  # joined with the batch
                views = [
                    (output.unflatten(0, (-1, tokens)), 1),
                    (output.unflatten(0, (tokens, -1)), 0),
                ]
            if views:
                outcome.outputs.append([forward_pass.sample(name, *view) for view in views])
            elif self._plan.length not in output.shape:
                outcome.pooled.append(Sample(name, by_token(output[None], 0)))
        return outcome

    def _own_pass(self) -> _Outcome:
        return self._run(_Rearranged(self._in_order, self._watched), self._guesses[0])

    def _try(self, forward_pass: _Rearranged, guess: Guess) -> _Outcome | None:
        """None if the module rejects the arguments, as it may after a wrong guess."""
        try:
            return self._run(forward_pass, guess)
        except weft.Error:
            raise
        except Exception:
            return None

    def _examine(self, own: _Outcome) -> None:
        moved = self._replaced[self._permutation], self._permutation.argsort()[self._watched]
        if not own.attention and {} in self._guesses:  # nothing shows that it gets any tokens
            return None
        if own.shifts_for_loss:
            raise Unsplittable(
                f"{self._name} slices the shard as [:-1] or [1:] to pair each token with the next, "
                "but the next may be another rank's: shift the labels before cp.shard"
            )
        for guess in self._guesses:
            other = self._try(_Rearranged(*moved, disturbs=True), guess)
            if other and not own.difference(other):
                return self._check_pooled(own, other, guess)
        where = "its results"
        for guess in self._guesses:
            other = self._try(_Rearranged(self._replaced, self._watched, disturbs=True), guess)
            if other and not (difference := own.difference(other)):
                self._check_positions(guess)
                return self._check_pooled(own, other, guess)
            where = difference or where if other else where
        raise Unsplittable(
            f"{self._name} mixes tokens outside attention, {OTHER_MIXING}: {where} at one token "
            "changed with the others, of which a rank has only a part. Give the layer that mixes "
            "them to cp.run_whole, unless a hook does"
        )

    def _check_positions(self, guess: Guess) -> None:
        """A collective. Where all tokens are equal, only their positions tell the results apart."""
        plan, ranks = self._plan, range(self._plan.group.size)
        watched = self._in_order[: min(*plan.tokens, _MOST_WATCHED)]
        outcome = self._try(_Rearranged(None, watched), guess)
        samples = outcome.samples() if outcome else []
        alike = [Sample(name, values[:1].expand_as(values)) for name, values in samples]
        # The first q, k and v each count, since rotary positions in q would hide wrong ones in v.
        names = [first_difference(alike[i : i + 1], samples[i : i + 1]) for i in range(3)]
        names.append(first_difference(alike, samples))
        own = torch.zeros(len(names), len(watched), 8, device="cpu")
        for projection, name in zip(own, names, strict=True):
            if name is not None:
                values = dict(samples)[name].float().cpu()
                projection.copy_(values @ noise((values.shape[1], 8)))
        plan.group.all_gather(own, gathered := own.new_empty((len(ranks), *own.shape)))

        positions = [plan.document_positions[:, plan.positions(rank)[watched]] for rank in ranks]
        if all(torch.equal(each, positions[0]) for each in positions):
            return
        for name, by_rank in zip(names, gathered.unbind(1), strict=True):
            first = by_rank[0]
            if (by_rank - first).norm() < 0.1 * (first - first[0]).norm():
                raise Unsplittable(
                    f"{self._name} uses the same positions on every rank, as {name} shows, but a "
                    "token's position must be that in the whole sequence: take it from cp.positions"
                )

    def _check_pooled(self, own: _Outcome, other: _Outcome, guess: Guess) -> None:
        """An output without tokens may be a sum over them, which the caller can complete."""
        if not first_difference(own.pooled, other.pooled):
            return
        halves = [
            self._try(_Rearranged(half, self._in_order[:1]), guess)
            for half in self._in_order.tensor_split(2)
        ]
        name = own.pooled[0].name
        if halves[0] and halves[1] and len(halves[0].pooled) == len(halves[1].pooled):
            parts = zip(halves[0].pooled, halves[1].pooled, strict=True)
            sums = [Sample(first.name, first.values + second.values) for first, second in parts]
            name = first_difference(own.pooled, sums) or ""
        if name:
            raise Unsplittable(
                f"{self._name} pools this rank's tokens alone into {name}, as a head on the mean "
                "or on the last token does: pool with cp.sum, or after cp.unshard"
            )

    def conclude(self) -> bool | None:
        plan = self._plan
        if not any({plan.own_tokens, plan.length} & {*t.shape} for t in self._tensors.values()):
            return False
        first = self._try(_Rearranged(self._in_order, self._watched), self._guesses[0])
        if first is None:
            return None
        passes = iter([first])
        self._probe.conclude(
            lambda: self._examine(next(passes, None) or self._own_pass()),
            lambda: self._own_pass().samples(),
        )
        return bool(first.attention)


def probe_module(
    plan: Plan, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> bool | None:
    """Raises Unsplittable, or says whether the module calls attention.

    None means that the call fails by itself, and so will tell its caller why.
    """
    return _Examination(plan, module, forward, (args, kwargs)).conclude()
