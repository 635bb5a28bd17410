"""Giving a shard its positions, in models that do not simply take `position_ids`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from weft.torch._attention.guard.probe import Unsplittable

_COUNTER = "create_position_ids_from_input_ids"


def among_real_tokens(is_real: Tensor, positions: Tensor) -> Tensor:
    """`positions`, which count from each document's start, without the padding. That gets -1."""
    earlier = is_real.cumsum(1) - is_real.long()
    starts = torch.arange(positions.shape[1], device="cpu") - positions
    earlier, starts = torch.broadcast_tensors(earlier, starts)
    return torch.where(is_real, earlier - earlier.gather(1, starts), -1)


def holding_over_padding(is_real: Tensor, positions: Tensor) -> Tensor:
    """Likewise, but padding gets the position of the last real token, or 0, as in DeepSeek-V4."""
    counted = among_real_tokens(is_real, positions)
    return counted.where(is_real, counted.cummax(1).values.clamp(min=0))


Numbering = Callable[[Tensor, Tensor], Tensor]  # of padded rows, as these two are


class Positions:
    """How a model gets its tokens' positions."""

    def __init__(self, model: nn.Module) -> None:
        self._counter = next(filter(_counts_tokens, model.modules()), None)
        self._rotates = hasattr(getattr(model, "config", None), "rotary_value")
        self._tables = [
            table
            for owner in model.modules()
            if (table := owner._modules.get("embed_positions")) is not None
            and _takes_positions(table)
            and not _takes_positions(owner)
        ]

    @property
    def counts_tokens(self) -> bool:
        """RoBERTa numbers the tokens that are not padding, from the padding index on."""
        return self._counter is not None

    @property
    def needs_hooks(self) -> bool:
        """BART's decoder takes no positions, and hands indices to its position embedding."""
        return bool(self._tables)

    def counted(self, input_ids: Tensor | None, positions: Tensor) -> Tensor:
        """For whole rows, where `positions` count from the start of each document."""
        padding = getattr(self._counter, "padding_idx", 0)
        if input_ids is None:
            return positions + padding + 1
        return among_real_tokens(input_ids.cpu().ne(padding), positions) + padding + 1

    def hook(self, positions: Tensor, undo: ExitStack) -> None:
        """Until `undo` closes, the position embeddings are those of `positions`."""

        def before(table: nn.Module, args: Any, kwargs: Any) -> Any:
            device = next(table.parameters()).device
            return args, kwargs | {"position_ids": positions.flatten().to(device)}

        def by_row(_table: nn.Module, _args: Any, out: Tensor) -> Tensor:
            return out.reshape(*positions.shape, -1)

        if self._rotates and len(positions) > 1:
            raise Unsplittable(
                "RoFormer rotates all rows of a batch by the same positions, so they must have the "
                "same documents"
            )
        for table in self._tables:
            undo.enter_context(table.register_forward_pre_hook(before, with_kwargs=True))
            if not self._rotates:
                undo.enter_context(table.register_forward_hook(by_row))


def _takes_positions(module: nn.Module) -> bool:
    return "position_ids" in inspect.signature(type(module).forward).parameters


def _counts_tokens(module: nn.Module) -> bool:
    """By a method, or in older models by a function of its source file."""
    embeds = hasattr(module, "padding_idx") and hasattr(module, "word_embeddings")
    return hasattr(module, _COUNTER) or (
        embeds and hasattr(sys.modules.get(type(module).__module__), _COUNTER)
    )
