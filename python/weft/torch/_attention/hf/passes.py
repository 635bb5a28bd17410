"""The passes of the probe of a transformers model: one on a short sequence, and one a shard."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from weft.torch._attention.checks import band, seen_by
from weft.torch._attention.guard.probe import Pass


@dataclass
class _LocalMask:
    tensor: Tensor
    size: int  # as transformers counts it
    span: int  # as weft does
    is_needed: bool  # it is no plain window, or a layer that got it did not name that


class WholePass(Pass):
    """The model runs as it would without weft. Its masks must be those that weft would apply."""

    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.expert_counts: Tensor | None = None
        self.layers_window: int | None = None
        """That of the layer which is about to attend."""
        self.longest = math.inf
        """Up to this length, the model's masks and weft's windows agree."""
        self.why_not_longer = ""
        self._causal = causal
        self._local_masks: list[_LocalMask] = []

    def note_local_mask(self, mask: Tensor, size: int, rule: Callable[..., Tensor] | None) -> None:
        """A window or a chunk of `size` tokens, which may be too long to show in `mask`."""
        span = size if self._causal else size + 1
        is_window = rule is not None and _is_window(rule, self._causal, span, mask.device)
        self._local_masks.append(_LocalMask(mask, size, span, not is_window))

    def named_windows(self) -> frozenset[int]:
        """The sizes of the masks that say no more than the windows that their layers name."""
        needed = {each.size for each in self._local_masks if each.is_needed}
        return frozenset({each.size for each in self._local_masks} - needed)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int) -> Tensor:
        masked = math.inf
        if local := next((each for each in self._local_masks if each.tensor is mask), None):
            masked = local.span
            local.is_needed |= self.layers_window != masked
        elif mask is not None:  # the model may have made it from any of them
            for each in self._local_masks:
                each.is_needed = True
        # Of a window that the user gave, all that matters is whether it stands for the mask's.
        named = self.layers_window or (window if window == masked else math.inf)
        is_shown = mask is not None and named < q.shape[2]
        if mask is not None and not _is_band(mask, self._causal, min(named, q.shape[2])):
            self._limit(0, "a layer's mask is a bias, or is not the causal one with its window")
        elif named != masked and not is_shown:
            self._limit(
                min(named, masked),
                f"a layer's window is {_length(named)}, but that of its mask, or its chunk, is "
                f"{_length(masked)}",
            )
        self.layers_window = None
        return super().attend(q, k, v, mask, window)

    def _limit(self, longest: float, reason: str) -> None:
        if longest < self.longest:
            self.longest, self.why_not_longer = longest, reason


def _length(tokens: float) -> str:
    return "unlimited" if tokens == math.inf else f"{tokens} tokens"


def _is_band(mask: Tensor, causal: bool, window: float) -> bool:
    seen = seen_by(mask)
    wanted = band(mask.shape[-1], causal, int(window), mask.device)
    return seen is not None and bool(torch.all(seen == wanted))


def _is_window(rule: Callable[..., Tensor], causal: bool, span: int, device: torch.device) -> bool:
    """Asks the rule of a mask about the first queries for which a chunk would differ."""
    keys = torch.arange(2 * span + 2, device=device)
    queries, first = keys[span : span + 2, None], keys[:1]
    wanted = (queries - span < keys) & (keys < queries + (1 if causal else span))
    return bool(torch.all(rule(first, first, queries, keys) == wanted))


class ShardPass(Pass):
    """The model runs as on a rank that holds `positions`, of shape [1, token]."""

    def __init__(self, positions: Tensor, whole: WholePass) -> None:
        super().__init__()
        self.positions, self.whole = positions, whole
