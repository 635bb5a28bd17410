"""`cp.unshard` and `cp.sum`, after which every rank computes the whole loss.

Their gradients need no communication, but are right only if all ranks do compute the same. And a
parameter that is used after them gets its whole gradient on every rank, where others get a share.
So a backward pass through them is planned beforehand, and checked afterwards.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import weft
from weft.torch._attention.gradients import detached
from weft.torch._attention.gradients.graph import (
    Graph,
    Node,
    Source,
    is_checkpoint,
    mark_share,
    parameter_edges,
)
from weft.torch._attention.gradients.signatures import differing, signature
from weft.torch._attention.guard import probe
from weft.torch._attention.plan import Plan

_alive: WeakSet[Node] = WeakSet()

_RULE = "after cp.unshard or cp.sum, every rank must compute the same, whole loss"


class _Replicate(torch.autograd.Function):
    """`unshard` along `dim`, or with None `sum`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, plan: Plan, dim: int | None) -> Tensor:
        ctx.plan, ctx.dim, ctx.is_planned = plan, dim, False
        if dim is not None:
            return plan.gather(tensor, dim)
        plan.group.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: Plan = ctx.plan
        if not ctx.is_planned and plan.group.size > 1:
            raise weft.InvalidArgumentError(
                "backward: cp.unshard or cp.sum ran inside a reentrant checkpoint, which hides "
                "what follows them: pass use_reentrant=False"
            )
        if ctx.dim is not None:
            grad = grad.index_select(ctx.dim, plan.positions(plan.group.rank).to(grad.device))
        return grad, None, None


def _replicate(plan: Plan, tensor: Tensor, dim: int | None) -> Tensor:
    result: Tensor = _Replicate.apply(tensor, plan, dim)
    if plan.group.size > 1 and (dim is not None or result.is_floating_point()):
        detached.groups.add(plan.group)
    if plan.group.size > 1 and result.grad_fn is not None:
        _alive.add(result.grad_fn)
    return result


def unshard(plan: Plan, tensor: Tensor, dim: int) -> Tensor:
    if forward_pass := probe.current():
        return forward_pass.unshard(tensor, dim, plan.length)
    return _replicate(plan, tensor, dim)


def total(plan: Plan, tensor: Tensor) -> Tensor:
    return torch.ones_like(tensor) if probe.current() else _replicate(plan, tensor, None)


class _Share(torch.autograd.Function):
    """The shares add up to the loss, so every rank passes back the whole gradient."""

    @staticmethod
    def forward(_ctx: Any, loss: Tensor, ranks: int) -> Tensor:
        return loss / ranks

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def as_share(plan: Plan, loss: Tensor) -> Tensor:
    """This rank's share of a whole loss."""
    share: Tensor = _Share.apply(loss, plan.group.size)
    mark_share(share)
    return share


def is_pending() -> bool:
    return bool(_alive)


class Backward:
    """One backward pass through `cp.unshard` or `cp.sum`. Its hooks last until `undo` closes."""

    def __init__(
        self, graph: Graph, nodes: set[Node], sources: dict[Node, Source], undo: ExitStack
    ) -> None:
        groups = {each.plan.group for each in nodes}
        if len(groups) > 1:
            raise weft.InvalidArgumentError(
                "backward: the loss uses cp.unshard or cp.sum of several groups, but may use one"
            )
        self.group: weft.Group = groups.pop()
        self._signatures: list[tuple[str, Tensor]] = []
        self._undo = undo
        for node in nodes:
            self._watch(node)

        uses: dict[nn.Parameter, Source] = {}
        for node, source in graph.with_users(sources).items():
            edges = list(parameter_edges(node))
            if Source.WHOLE in source and is_checkpoint(node):
                raise weft.InvalidArgumentError(
                    "backward: a reentrant checkpoint follows cp.unshard or cp.sum, and hides its "
                    "parameters: pass use_reentrant=False"
                )
            if edges and source == Source.BOTH:
                raise weft.InvalidArgumentError(
                    f"backward: a parameter of shape {list(edges[0][1].shape)} meets both this "
                    f"rank's tokens and a result of cp.unshard or cp.sum, but {_RULE}: complete "
                    "each share with cp.sum first"
                )
            if edges and source == Source.WHOLE:
                self._share(node, edges)
            for _, parameter in edges:
                uses[parameter] = uses.get(parameter, Source.NEITHER) | (source or Source.SHARD)
        if node := graph.used_on_both_sides(sources):
            raise weft.InvalidArgumentError(
                f"backward: the result of {node.name()} is used both for this rank's tokens and "
                "after cp.unshard or cp.sum, where its gradient would count once a rank: compute "
                "it again for the second use, or complete the share with cp.sum first"
            )
        self.whole_only = [each for each, source in uses.items() if source == Source.WHOLE]
        """The parameters that no shard uses."""
        self.kept_whole: set[nn.Parameter] = set()
        """Those of them whose whole gradient every rank is to keep."""

    def _watch(self, node: Node) -> None:
        what = "the gradient of " + ("cp.sum's" if node.dim is None else "cp.unshard's") + " result"

        def hook(grads: tuple[Tensor | None, ...]) -> None:
            self._signatures += [(what, signature(each)) for each in grads if each is not None]

        node.is_planned = True
        self._undo.callback(setattr, node, "is_planned", False)
        self._undo.enter_context(node.register_prehook(hook))

    def _share(self, node: Node, edges: list[tuple[int, nn.Parameter]]) -> None:
        """Leaves the whole gradients on these edges to the first rank, so that they count once."""

        def hook(inputs: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
            grads = list(inputs)
            for index, parameter in edges:
                if (grad := grads[index]) is None:
                    continue
                what = f"the gradient of a parameter of shape {list(grad.shape)}"
                self._signatures.append((what, signature(grad)))
                if self.group.rank > 0 and parameter not in self.kept_whole:
                    grads[index] = torch.zeros_like(grad)
            return tuple(grads)

        self._undo.enter_context(node.register_hook(hook))

    def check(self) -> None:
        """A collective."""
        if not self._signatures:
            return
        names, signatures = zip(*self._signatures, strict=True)
        for name, differs in zip(names, differing(self.group, signatures), strict=True):
            if differs:
                raise weft.MismatchError(
                    f"backward: the ranks differ in {name}, but {_RULE}, and their results must "
                    "not meet a rank's own tokens again. Compute all terms from the results of "
                    "cp.unshard, or detach those. Discard the gradients of this pass"
                )


def replicating_nodes(graph: Graph) -> set[Node]:
    nodes = {each for each in graph.nodes if isinstance(each, _Replicate._backward_cls)}
    return nodes & set(_alive)
