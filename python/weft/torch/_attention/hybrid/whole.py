"""Running a module on all tokens, of which each rank keeps its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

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


def run_across_ranks(plan: Plan, forward: Callable[..., Any], call: Call) -> Any:
    """A collective. Only the shards are kept for the backward pass, which gathers them again."""
    layout, group = layout_of(plan), plan.group
    with group._refusing(OPERATION):
        tensors = {path: values_of(each, path) for path, each in call.tensors().items()}
    shapes = layout.compare(OPERATION, call.settings(), [list(x.shape) for x in tensors.values()])
    with group._refusing(OPERATION):
        call.find_tokens(plan.tokens, shapes)
    call.settle(forward)
    leaves = [tensors.get(*each) for each in zip(call.paths, call.leaves, strict=True)]
    call.leaves = []  # the checkpoint saves them, where hooks can swap them
    note_use(plan)
    invocation = Invocation(_gather_and_run, (layout, call, forward, *leaves), {})
    try:
        if group.size == 1 or not torch.is_grad_enabled():
            return invocation.run()
        return run_checkpointed("a module that runs whole", call.module, invocation)
    except probe.Unsplittable as error:
        group.refuse(OPERATION, error)
