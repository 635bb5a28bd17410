"""Mistakes in a program's set-up, which `reduce_gradients` finds before the first step."""

from __future__ import annotations

from weakref import WeakSet

from torch import nn

import weft
from weft.torch._attention.gradients.signatures import differing, signature

# The groups that have ever prepared a batch, and those that have ever run attention.
prepared: WeakSet[weft.Group] = WeakSet()
attended: WeakSet[weft.Group] = WeakSet()
_checked: WeakSet[nn.Module] = WeakSet()


def check(group: weft.Group, model: nn.Module, named: list[tuple[str, nn.Parameter]]) -> None:
    """A collective."""
    if group not in attended:
        if group in prepared and any(hasattr(each, "generate") for each in model.modules()):
            raise weft.InvalidArgumentError(
                "reduce_gradients: the batch was split, but no attention has run across the "
                "ranks: call the model inside `with cp:`"
            )
    elif named and model not in _checked:
        differs = differing(group, [signature(each) for _, each in named])
        if any(differs):
            raise weft.MismatchError(
                f"reduce_gradients: the ranks differ in {named[differs.index(True)][0]}, but must "
                "all have the same weights: make the model after one seed, or broadcast it"
            )
        _checked.add(model)
