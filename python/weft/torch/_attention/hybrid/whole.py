"""Running a module on all tokens, of which each rank keeps its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

import weft
from weft.torch._attention import scope
from weft.torch._attention.checks import check_finds_mask
from weft.torch._attention.guard import probe
from weft.torch._attention.hybrid.documents import OPERATION, Call
from weft.torch._attention.hybrid.layout import Layout, layout_of
from weft.torch._attention.operators import note_use
from weft.torch._attention.plan import Plan
from weft.torch._recompute.checkpointing import run_checkpointed
from weft.torch._recompute.state import Invocation
from weft.torch._tensors import values_of


def _gather_and_run(layout: Layout, call: Call, forward: Callable[..., Any], *shards: Any) -> Any:
    leaves, counts = list(shards), list(map(len, layout.positions))
    order = torch.cat(layout.positions).argsort()
    for index, dim in call.dims.items():
        by_rank = layout.all_gather(leaves[index].movedim(dim, 0), counts)
        leaves[index] = by_rank.movedim(0, dim).index_select(dim, order.to(by_rank.device))
    return call.run_by_document(forward, leaves, layout.origins, layout.own)


def run_across_ranks(plan: Plan, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
    """A collective. Only the shards are kept for the backward pass, which gathers them again."""
    layout, group = layout_of(plan), plan.group
    with group._refusing(OPERATION):
        tensors = {path: values_of(each, path) for path, each in call.tensors().items()}
    same = {"the module": call.name, "its tensors": [f"{k}: {v.dtype}" for k, v in tensors.items()]}
    shapes = layout.compare(OPERATION, same, [list(each.shape) for each in tensors.values()])
    with group._refusing(OPERATION):
        call.find_tokens(plan.tokens, shapes)
    leaves = [tensors.get(*each) for each in zip(call.paths, call.leaves, strict=True)]
    call.leaves = []  # the checkpoint saves them, where hooks can swap them
    note_use(plan)
    invocation = Invocation(_gather_and_run, (layout, call, forward, *leaves), {})
    if group.size == 1 or not torch.is_grad_enabled():
        return invocation.run()
    return run_checkpointed("a module that runs whole", module, invocation)


def _run_repeated(plan: Plan, forward: Callable[..., Any], call: Call, tokens: int) -> Any:
    """For a probe. The module may need the whole length, so it gets the shard over and over."""
    length, leaves = plan.length if tokens == plan.own_tokens else tokens, list(call.leaves)
    repeated = torch.arange(length, device="cpu") % tokens
    for index, dim in call.dims.items():
        leaves[index] = leaves[index].index_select(dim, repeated.to(leaves[index].device))
    origins = layout_of(plan).origins if length == plan.length else repeated[None] * 0
    return call.run_by_document(forward, leaves, origins, repeated[:tokens])


@_disable_dynamo
def _forward(
    find_plan: Callable[[], Plan],
    dim: int | None,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if scope.is_outside():  # in another module that runs whole
        return forward(*args, **kwargs)
    plan, call = find_plan(), Call(module, args, kwargs, dim)
    if forward_pass := probe.current():
        call.find_tokens([tokens := forward_pass.tokens_of(plan.own_tokens)])
        run = functools.partial(_run_repeated, plan, forward, call, tokens)
        return forward_pass.mix(call.as_mixer(forward, run))
    with plan.group._refusing(OPERATION):
        check_finds_mask(plan)
    return run_across_ranks(plan, module, forward, call)


def run_whole(plan: Plan, module: nn.Module, dim: int | None) -> None:
    """A partial holds the module, so that a deep copy of the module runs its own weights."""
    if not isinstance(module, nn.Module):
        raise weft.InvalidArgumentError(
            f"{OPERATION}: module is a {type(module).__name__}, but must be a module"
        )
    if not isinstance(dim, int | None):
        raise weft.InvalidArgumentError(f"{OPERATION}: dim is {dim!r}, but must be an int or None")

    def find_plan() -> Plan:
        return plan if (active := scope.current()) is None else active.plan

    forward = module.forward
    if isinstance(forward, functools.partial) and forward.func is _forward:
        forward = forward.args[-1]
    module.forward = functools.partial(_forward, find_plan, dim, module, forward)
