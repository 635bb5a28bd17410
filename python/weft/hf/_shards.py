"""Finding a loss that uses a shard's activations, as a forward hook inside a model sees them."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import weft
from weft.torch._attention.gradients.graph import leaf_of

_WHOLE = "weft.whole"


def mark_whole(result: Tensor) -> Tensor:
    node: Any = result.grad_fn
    if node is not None:
        node.metadata[_WHOLE] = True
    return result


class Shards:
    """Autograd numbers its nodes, so a number tells whether a node was made on a shard."""

    def __init__(self) -> None:
        self._numbers: list[range] = []

    @contextmanager
    def running(self) -> Generator[None]:
        first = torch._C._autograd._get_sequence_nr()
        yield
        self._numbers.append(range(first, torch._C._autograd._get_sequence_nr()))

    def check(self, loss: Tensor) -> None:
        nodes: list[Any] = [loss.grad_fn]
        seen = {None}
        while nodes:
            if (
                (node := nodes.pop()) in seen
                or leaf_of(node) is not None
                or _WHOLE in node.metadata
            ):
                continue
            if any(node._sequence_nr() in each for each in self._numbers):
                raise weft.InvalidArgumentError(
                    "parallelize: the loss uses activations from inside the model, as a forward "
                    "hook gets them, but those are of this rank's tokens alone: take them from the "
                    "model's outputs, as with output_hidden_states=True"
                )
            seen.add(node)
            nodes += (each for each, _ in node.next_functions)
