"""LayerDrop, by which a model in training skips layers at random.

The ranks' generators differ after dropout on unequal shards, even with one seed. A rank that
skipped other layers would attend to the keys of the wrong layer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.overrides import TorchFunctionMode

import weft
from weft.torch._attention.guard import probe
from weft.torch._compat import traceable


def drops_layers(model: nn.Module) -> bool:
    return any(each.training and vars(each).get("layerdrop") for each in model.modules())


class SameLayers(TorchFunctionMode):
    """Every rank gets rank 0's `torch.rand([])`, which such a model draws before each layer."""

    def __init__(self, group: weft.Group) -> None:
        super().__init__()
        self._group = group

    @_disable_dynamo
    def _agreed(self, draw: Tensor) -> Tensor:
        if probe.current() is not None:  # which must see every layer
            return torch.ones_like(draw)
        self._group.broadcast(draw := draw.cpu())
        return draw

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = traceable(func)(*args, **(kwargs or {}))
        return self._agreed(result) if func is torch.rand and result.ndim == 0 else result
