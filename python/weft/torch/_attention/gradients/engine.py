"""Planning each backward pass that involves a reduced gradient, `cp.unshard` or `cp.sum`.

Hooks alone cannot do it: they run too late to see the graph, or to tell a pass through attention
from one that is the same on all ranks. So the function that starts autograd's engine is replaced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from weft.torch._attention.gradients import data_parallel, detached, reduction, replication
from weft.torch._attention.gradients.graph import Graph
from weft.torch._attention.gradients.reduction import Total, total_in, totals

# The passes under way that go through attention. A reentrant checkpoint starts one inside another,
# on any thread.
_split_passes: list[object] = []


def _is_nested() -> bool:
    return torch._C._current_graph_task_id() != -1


def _roots(outputs: Iterable[Any]) -> list[Any]:
    nodes = (each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs)
    return [each for each in nodes if each is not None]


def _keep_total(leaf: Tensor, total: Total, undo: ExitStack) -> None:
    """A pass without attention may be the last before the optimizer's step, so the total stays."""
    if total.copy is None and leaf.grad is not None:
        total.copy = leaf.grad.detach().clone()
    undo.callback(_note_total, leaf, total)


def _note_total(leaf: Tensor, total: Total) -> None:
    """After the pass, in which DistributedDataParallel may have replaced the gradient."""
    reduction.note_total(leaf, leaf.grad, total)


def _keep_whole(backward: replication.Backward, parameters: set[Tensor], undo: ExitStack) -> None:
    """A parameter that no shard uses may have an optimizer of its own, and never be reduced."""
    for parameter in filter(parameters.__contains__, backward.whole_only):
        total = total_in(parameter.grad)
        holds_no_share = parameter.grad is None or (total is not None and total.copy is None)
        if holds_no_share and not data_parallel.will_scale(parameter):
            if total:
                reduction.forget_total(parameter.grad)
            backward.kept_whole.add(parameter)
            undo.callback(_note_total, parameter, Total(backward.group.rank))


def _plan_accumulation(
    graph: Graph, parameters: set[Tensor], backward: replication.Backward | None, undo: ExitStack
) -> None:
    if backward:
        _keep_whole(backward, parameters, undo)
    if backward or (_is_nested() and _split_passes) or graph.attention_nodes():
        _split_passes.append(graph)
        undo.callback(_split_passes.remove, graph)
        reduction.count_once(each.grad for each in parameters)
        return
    for parameter in parameters:
        if total := total_in(parameter.grad):
            _keep_total(parameter, total, undo)


@_disable_dynamo
def _plan(outputs: Any, inputs: Any, accumulates: bool, undo: ExitStack) -> Callable[[Any], None]:
    """Returns what checks the pass once it has run, and takes its result."""
    graph, owners = Graph(_roots(outputs)), data_parallel.sharded_parameters()
    given = [each for each in inputs if isinstance(each, Tensor) and each.is_leaf]
    parameters = {owners.get(each, each) for each in (given if inputs else graph.leaves)}
    backward = None
    if not _is_nested() and ((nodes := replication.replicating_nodes(graph)) or detached.groups):
        sources = graph.sources(nodes)
        backward = replication.Backward(graph, nodes, sources, undo) if nodes else None
        detached.watch(graph, sources, owners, undo)
    if accumulates:
        _plan_accumulation(graph, parameters, backward, undo)
    elif backward:
        backward.kept_whole.update(backward.whole_only)

    def finish(result: Any) -> None:
        if backward:
            backward.check()
        if not accumulates:
            # A program may make these the parameters' gradients, and reduce them.
            for each, grad in zip(inputs, result, strict=True):
                if backward and each in backward.kept_whole:
                    reduction.note_total(each, grad, Total(backward.group.rank))
        elif not _is_nested():
            # DDP and FSDP2 need no call of reduce_gradients, which would check these.
            for group in list(detached.groups):
                detached.check("backward", group, data_parallel.summed_among(group, parameters))

    return finish


@_disable_dynamo
def _needs_plan() -> bool:
    if not _is_nested():
        reduction.follow_replaced_gradients()
    return bool(totals or detached.groups or replication.is_pending())


@functools.cache
def install() -> None:
    run = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_backward(t_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _needs_plan():
            return run(t_outputs, *args, **kwargs)
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
        with ExitStack() as undo:
            finish = _plan(t_outputs, inputs, kwargs.get("accumulate_grad", False), undo)
            result = run(t_outputs, *args, **kwargs)
        finish(result)
        return result

    torch.autograd._engine_run_backward = run_backward  # type: ignore[attr-defined]
