"""Which parts of an autograd graph hold a rank's tokens, and which are the same on all ranks."""

from __future__ import annotations

import enum
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

Node = Any

_SHARD, _SHARE = "weft.shard", "weft.share"
_PRODUCTS = re.compile(r"(Add|Badd|B)?[Mm]m|(Add)?[Mm]v|Dot|Linear|Convolution|Embedding")
_SCALINGS = re.compile(r"Mul|Div")
_SUMS = re.compile(r"Add|Sub|Stack")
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


def mark_share(share: Tensor) -> None:
    """A whole loss that has become a share. What came before it stays whole."""
    node: Node = share.grad_fn
    if node is not None:
        node.metadata[_SHARD] = node.metadata[_SHARE] = True


def is_checkpoint(node: Node) -> bool:
    """A reentrant one, whose parameters are not in the graph."""
    return isinstance(node, BackwardCFunction) and "Checkpoint" in type(node).__name__


def _is(node: Node, operations: re.Pattern[str]) -> bool:
    return bool(operations.fullmatch(type(node).__name__.partition("Backward")[0]))


def _shape(node: Node, output: int = 0) -> list[int]:
    return list(node._input_metadata[output].shape)


def _broadcasts(node: Node) -> bool:
    """Whether an input is broadcast, as a temperature is over logits and weight decay is not."""
    return any(each and _shape(each, at) != _shape(node) for each, at in node.next_functions)


def _operands(node: Node) -> list[tuple[int, Node | None]]:
    """The inputs of a product, without its bias, each with its index. A constant is None."""
    if not _is(node, _PRODUCTS) and not (_is(node, _SCALINGS) and _broadcasts(node)):
        return []
    edges = [(index, each) for index, (each, _) in enumerate(node.next_functions)]
    if len(edges) == 1:  # an embedding's indices have no edge
        return [*edges, (1, None)]
    return edges[-2:] if type(node).__name__.startswith(("Add", "Badd")) else edges[:2]


def _inputs(node: Node) -> Iterator[Node]:
    return (each for each, _ in node.next_functions if each is not None)


def leaf_of(node: Node) -> Tensor | None:
    """Autocast shares one cast between all uses of a weight, so that cast stands for the weight."""
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def parameter_edges(node: Node) -> Iterator[tuple[int, nn.Parameter]]:
    """The parameters among a node's inputs, each with its index."""
    for index, (each, _) in enumerate(node.next_functions):
        if isinstance(leaf := leaf_of(each), nn.Parameter):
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
            if (leaf := leaf_of(node)) is None:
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

    def _after(self, origins: set[Node]) -> set[Node]:
        """`origins`, and the nodes that depend on them."""
        found = set(origins)
        for node in self.nodes:
            if not found.isdisjoint(_inputs(node)):
                found.add(node)
        return found

    def _products_with_data(self) -> list[Node]:
        """The products with an operand that depends on no parameter."""
        trained = self._after({each for each in self.nodes if any(parameter_edges(each))})
        return [
            node
            for node in self.nodes
            if any(
                each not in trained and not isinstance(leaf_of(each), nn.Parameter)
                for _, each in _operands(node)
            )
        ]

    def parameters_multiplied_by_data(self) -> Iterator[tuple[Node, int, nn.Parameter]]:
        """Yields the product's node, the index of the operand, and the parameter."""
        for node in self._products_with_data():
            for index, each in _operands(node):
                while each is not None and leaf_of(each) is None:
                    each = next(_inputs(each), None)
                if isinstance(leaf := leaf_of(each), nn.Parameter):
                    yield node, index, leaf

    def used_on_both_sides(self, sources: dict[Node, Source]) -> Node | None:
        """A node that feeds a shard, is combined with a whole value too, and may hold no tokens.

        Its gradient would be partly a share and partly whole. A share of the loss does not count.
        """
        if Source.BOTH not in sources.values():
            return None
        tokens = self._after(
            self.attention_nodes() | {each for each in self.nodes if _SHARD in each.metadata}
        )
        data = self._after(set(self._products_with_data()))
        for node in self.nodes:
            for each in _inputs(node) if sources[node] == Source.BOTH else ():
                if sources.get(each) != Source.SHARD or each in tokens:
                    continue
                if not (_is(node, _SUMS) and each in data and not _shape(each)):
                    return each
        return None

    def sources(self, replicating: set[Node]) -> dict[Node, Source]:
        """Whatever leads into attention or into one of `replicating` counts as a shard."""
        sharded = self.attention_nodes()
        for node in reversed(self.nodes):
            if node in replicating or (node in sharded and _SHARE not in node.metadata):
                sharded.update(_inputs(node))

        sources: dict[Node, Source] = {}
        for node in self.nodes:
            source = Source.SHARD if node in sharded or _SHARD in node.metadata else Source.NEITHER
            for each in () if _SHARE in node.metadata else _inputs(node):
                source |= sources.get(each, Source.NEITHER)
            sources[node] = Source.WHOLE if node in replicating else source
        return sources

    def with_users(self, sources: dict[Node, Source]) -> dict[Node, Source]:
        """A node of parameters alone, such as a transpose, takes the sources of its users."""
        sources = dict(sources)
        of_parameters = {node for node, source in sources.items() if not source}
        for node in reversed(self.nodes):
            for each in of_parameters.intersection(_inputs(node)):
                sources[each] |= sources[node]
        return sources
