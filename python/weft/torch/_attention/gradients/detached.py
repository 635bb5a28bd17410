"""Finding parameters behind a result of `cp.unshard` or `cp.sum` that has no gradient.

Such a parameter gets its whole gradient on every rank, but no graph shows why: its input is a
constant, as a frozen model's shard is. Only the values tell, since shares differ between the ranks.
"""

from __future__ import annotations

from contextlib import ExitStack
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

import weft
from weft.torch._attention.gradients.graph import Graph, Node, Source
from weft.torch._attention.gradients.signatures import differing, signature

# The groups that have replicated a tensor since their last check.
groups: WeakSet[weft.Group] = WeakSet()
# For a parameter, the signature of a gradient that passed through its product with data.
_signatures = WeakTensorKeyDictionary()


def watch(
    graph: Graph, sources: dict[Node, Source], owners: dict[Tensor, Tensor], undo: ExitStack
) -> None:
    """`owners` maps the graph's parameters to those that keep the gradients, where they differ."""
    if all(sources.values()):
        return
    by_use = graph.with_users(sources)
    for node, index, parameter in graph.parameters_multiplied_by_data():
        owner = owners.get(parameter, parameter)

        def hook(grads: tuple[Tensor, ...], _: object, at: int = index, of: Tensor = owner) -> None:
            _signatures[of] = signature(grads[at])

        # A parameter that only the whole loss uses is already counted once.
        if not sources[node] and by_use[node] != Source.WHOLE:
            undo.enter_context(node.register_hook(hook))


def check(operation: str, group: weft.Group, named: list[tuple[str, nn.Parameter]]) -> None:
    """A collective."""
    if group not in groups or not named:
        return
    groups.discard(group)
    nothing = signature(None)
    signatures = [_signatures.pop(each, nothing) for _, each in named]
    differs = differing(group, signatures)
    for (name, _), own, is_share in zip(named, signatures, differs, strict=True):
        if not is_share and own[0] > 0 and torch.isfinite(own).all():
            raise weft.InvalidArgumentError(
                f"{operation}: every rank has the same gradient of {name}, which would count "
                f"{group.size} times. It follows a cp.unshard or cp.sum that has no gradient: "
                "detach their input instead of their result, and call requires_grad_() on it"
            )
