"""`cp.run_whole`. No probe compares such a module with itself, so its calls are watched instead."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

import weft
from weft.torch._attention import scope
from weft.torch._attention.checks import check_finds_mask
from weft.torch._attention.guard import probe
from weft.torch._attention.hybrid.documents import OPERATION, Call
from weft.torch._attention.hybrid.layout import layout_of
from weft.torch._attention.hybrid.whole import run_across_ranks
from weft.torch._attention.plan import Plan
from weft.torch._module_state import Walk, preserved

_TRIAL_LENGTHS = 11, 13

# By a module's arguments: the dimensions of each result that have followed the trials' lengths.
_result_dims: WeakKeyDictionary[nn.Module, dict[object, list[list[int]]]] = WeakKeyDictionary()


def _is_switch(value: object) -> bool:
    return isinstance(value, bool | str)


class _WatchedCall(Call):
    def settings(self) -> dict[str, object]:
        given = zip(self.paths, self.leaves, strict=True)
        plain = {path: repr(each) for path, each in given if isinstance(each, int | float | str)}
        return super().settings() | {"training": self.module.training, "its arguments": plain}

    def settle(self, forward: Callable[..., Any]) -> None:
        """A size that equals the length may be a number of features. Two other lengths tell."""
        known = _result_dims.setdefault(self.module, {})
        key = (
            self.module.training,
            *self.paths,
            *self.dims.items(),
            *filter(_is_switch, self.leaves),
        )
        if key not in known and not any(map(nn.parameter.is_lazy, self.module.parameters())):
            known[key] = []
            # The module may need the whole length.
            with suppress(Exception), preserved(self.module), _disable_current_modes():
                first, second = (self._dims_of_length(forward, each) for each in _TRIAL_LENGTHS)
                known[key] = [sorted(a & b) for a, b in zip(first, second, strict=True)]
        self._result_dims = known.get(key, [])

    @torch.no_grad()
    def _dims_of_length(self, forward: Callable[..., Any], length: int) -> list[set[int]]:
        leaves = list(self.leaves)
        for index, dim in self.dims.items():
            shape = [length if at == dim else size for at, size in enumerate(leaves[index].shape)]
            leaves[index] = leaves[index].new_ones(shape)
        walk = self._walk(*(given := self.arguments(leaves)))
        try:
            results = tree_leaves(super().run(forward, *given))
        finally:
            walk.undo()
            torch.clear_autocast_cache()  # whose casts of the weights have no gradient
        shapes = (each.shape if isinstance(each, Tensor) else () for each in results)
        return [{dim for dim, size in enumerate(each) if size == length} for each in shapes]

    def dim_of_result(self, index: int, result: Tensor, tokens: int) -> int | None:
        if index >= len(self._result_dims):
            return super().dim_of_result(index, result, tokens)
        dims = [each for each in self._result_dims[index] if result.shape[each:][:1] == (tokens,)]
        return dims[0] if len(dims) == 1 else None

    @staticmethod
    def _walk(args: Any, kwargs: Any) -> Walk:
        walk = Walk(nn.Module())
        for each in (*args, *kwargs.values()):
            if not callable(each):
                walk.add(each)
        return walk

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        walk = self._walk(args, kwargs)
        result = super().run(forward, args, kwargs)
        if walk.has_changed():
            raise probe.Unsplittable(
                f"{self.name} writes to a list, a dictionary or an object among its arguments, but "
                "runs once for each document and rank: return what it writes, a row for each token"
            )
        return result


def _run_repeated(plan: Plan, forward: Callable[..., Any], call: Call, tokens: int) -> Any:
    """For a probe. The module may need the whole length, so it gets the shard over and over."""
    length, leaves = plan.length if tokens == plan.own_tokens else tokens, list(call.leaves)
    repeated = torch.arange(length, device="cpu") % tokens
    for index, dim in call.dims.items():
        leaves[index] = leaves[index].index_select(dim, repeated.to(leaves[index].device))
    origins = layout_of(plan).origins if length == plan.length else repeated[None] * 0
    return call.run_by_document(forward, leaves, origins, repeated[:tokens])


class _PlanOutsideBlocks:
    """A deep copy of the module shares it, and a pickle has none."""

    def __init__(self, plan: Plan | None = None) -> None:
        self._plan = plan

    def __deepcopy__(self, _memo: object) -> _PlanOutsideBlocks:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PlanOutsideBlocks, ()

    def here(self) -> Plan:
        if (plan := self._plan if (active := scope.current()) is None else active.plan) is None:
            raise weft.InvalidArgumentError(
                f"{OPERATION}: the module was loaded from a pickle, and so has no plan: call it "
                "inside `with cp:`, or give it to cp.run_whole again"
            )
        return plan


@_disable_dynamo
def _forward(
    plans: _PlanOutsideBlocks,
    dim: int | None,
    module: nn.Module,
    forward: Callable[..., Any] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    forward = forward or type(module).forward.__get__(module)
    if scope.is_outside():  # in another module that runs whole
        return forward(*args, **kwargs)
    plan, call = plans.here(), _WatchedCall(module, args, kwargs, dim)
    if forward_pass := probe.current():
        call.find_tokens([tokens := forward_pass.tokens_of(plan.own_tokens)])
        forward_pass.within_mixer(call.settle, forward)
        run = functools.partial(_run_repeated, plan, forward, call, tokens)
        return forward_pass.mix(call.as_mixer(forward, run))
    with plan.group._refusing(OPERATION):
        check_finds_mask(plan)
    return run_across_ranks(plan, forward, call)


def run_whole(plan: Plan, module: nn.Module, dim: int | None) -> None:
    """A partial holds the module, so that a deep copy of the module runs its own weights."""
    if not isinstance(module, nn.Module):
        raise weft.InvalidArgumentError(
            f"{OPERATION}: module is a {type(module).__name__}, but must be a module"
        )
    if not isinstance(dim, int | None):
        raise weft.InvalidArgumentError(f"{OPERATION}: dim is {dim!r}, but must be an int or None")
    forward = vars(module).get("forward")
    if isinstance(forward, functools.partial) and forward.func is _forward:
        forward = forward.args[-1]
    module.forward = functools.partial(_forward, _PlanOutsideBlocks(plan), dim, module, forward)
