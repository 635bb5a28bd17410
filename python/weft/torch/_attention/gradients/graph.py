"""Which parts of an autograd graph hold a rank's tokens, and which are the same on all ranks."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

Node = Any

_SHARD = "weft.shard"
# Autograd numbers its nodes. This is the next number at each recent call of attention, which finds
# the call in a compiled or checkpointed node too.
_attention_calls: deque[int] = deque(maxlen=1 << 14)


class Source(enum.Flag):
    """What a node's values come from. With neither, they come from parameters and constants."""

    NEITHER = 0
    SHARD = enum.auto()
    WHOLE = enum.auto()  # the results of cp.unshard and cp.sum
    BOTH = SHARD | WHOLE


def note_attention() -> None:
    _attention_calls.append(torch._C._autograd._get_sequence_nr())


def mark_sharded(shard: Tensor) -> None:
    node: Node = shard.grad_fn
    if node is not None:
        node.metadata[_SHARD] = True


def is_checkpoint(node: Node) -> bool:
    """A reentrant one, whose parameters are not in the graph."""
    return isinstance(node, BackwardCFunction) and "Checkpoint" in type(node).__name__


def _inputs(node: Node) -> Iterator[Node]:
    return (each for each, _ in node.next_functions if each is not None)


def _leaf_of(node: Node) -> Tensor | None:
    """Autocast shares one cast between all uses of a weight, so that cast stands for the weight."""
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def parameter_edges(node: Node) -> Iterator[tuple[int, nn.Parameter]]:
    """The parameters among a node's inputs, each with its index."""
    for index, (each, _) in enumerate(node.next_functions):
        if isinstance(leaf := _leaf_of(each), nn.Parameter):
            yield index, leaf


class Graph:
    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes: list[Node] = []
        """Each comes after its inputs. Leaves are left out."""
        self.leaves: list[Tensor] = []
        seen: set[Node] = set()
        stack = [(None, iter(roots))]
        while stack:
            node = next((each for each in stack[-1][1] if each not in seen), None)
            if node is None:
                if (finished := stack.pop()[0]) is not None:
                    self.nodes.append(finished)
                continue
            seen.add(node)
            if (leaf := _leaf_of(node)) is None:
                stack.append((node, _inputs(node)))
            else:
                self.leaves.append(leaf)
        self._seen = seen  # keeps the nodes' identities

    def attention_nodes(self) -> set[Node]:
        functions = [each for each in self.nodes if isinstance(each, BackwardCFunction)]
        calls = set(_attention_calls) if functions else set()
        found = {each for each in functions if each._sequence_nr() + 1 in calls}
        if checkpoints := set(filter(is_checkpoint, functions)):
            first = min(each._sequence_nr() for each in checkpoints)
            last = max(each._sequence_nr() for each in self.nodes)
            found |= checkpoints if any(first < call <= last + 1 for call in calls) else set()
        return found

    def sources(self, replicating: set[Node]) -> dict[Node, Source]:
        """A node of parameters alone, such as a transpose, takes the sources of its users."""
        sharded = self.attention_nodes()
        for node in reversed(self.nodes):
            if node in replicating or node in sharded:
                sharded.update(_inputs(node))

        sources: dict[Node, Source] = {}
        for node in self.nodes:
            source = Source.SHARD if node in sharded or _SHARD in node.metadata else Source.NEITHER
            for each in _inputs(node):
                source |= sources.get(each, Source.NEITHER)
            sources[node] = Source.WHOLE if node in replicating else source

        of_parameters = {node for node, source in sources.items() if not source}
        for node in reversed(self.nodes):
            for each in of_parameters.intersection(_inputs(node)):
                sources[each] |= sources[node]
        return sources
