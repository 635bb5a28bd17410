"""A model's linear layers in a step of decoding on CPUs, where reading the weights takes the time.

weft's kernel for few rows reads them faster than PyTorch's. The head is the largest, so each rank
computes only its share of the logits.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

import weft
from weft.torch._attention import scope
from weft.torch._matmul import shortcut
from weft.torch._matmul.problems import even_shares
from weft.torch._tensors import ORDINARY, all_gather_rows


def _whole(layer: nn.Linear, input: Tensor) -> Tensor:
    parameters: Any = layer._parameters
    return shortcut.linear(input, parameters["weight"], parameters["bias"])


def _in_shares(layer: nn.Linear, input: Tensor) -> Tensor:
    """Another thread may call the model meanwhile, outside any step."""
    if (step := scope.current()) is None or scope.entered() is not None:
        return _whole(layer, input)
    group = step.plan.group
    shares = even_shares(len(layer.weight), group.size)
    own = slice(sum(shares[: group.rank]), sum(shares[: group.rank + 1]))
    part = shortcut.linear(
        input, layer.weight[own], None if layer.bias is None else layer.bias[own]
    )
    return all_gather_rows(group, part.movedim(-1, 0), shares).movedim(0, -1).contiguous()


def _is_plain(layer: Any) -> bool:
    weight = layer._parameters.get("weight")
    has_forward = type(layer) is nn.Linear and "forward" not in vars(layer)
    return has_forward and type(weight) in ORDINARY and weight.is_cpu


class Linears:
    """Entered for each step."""

    def __init__(self, model: Any, group: weft.Group) -> None:
        head = model.get_output_embeddings() if group.size > 1 else None
        self._forwards = [
            (vars(each), functools.partial(_in_shares if each is head else _whole, each))
            for each in filter(_is_plain, model.modules())
        ]

    def __enter__(self) -> None:
        for attributes, forward in self._forwards:
            attributes["forward"] = forward

    def __exit__(self, *_: object) -> None:
        for attributes, _forward in self._forwards:
            attributes.pop("forward", None)
