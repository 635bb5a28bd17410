"""The passes of the probe of a transformers model: one on a short sequence, and one a shard."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from weft.torch._attention.checks import band, seen_by
from weft.torch._attention.guard.probe import Pass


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
        self._local_masks: list[tuple[Tensor, int]] = []

    def note_local_mask(self, mask: Tensor, size: int) -> None:
        """A window or a chunk of `size` tokens, which may be too long to show in `mask`."""
        self._local_masks.append((mask, size if self._causal else size + 1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int) -> Tensor:
        masked = next((size for each, size in self._local_masks if each is mask), math.inf)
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


class ShardPass(Pass):
    """The model runs as on a rank that holds `positions`, of shape [1, token]."""

    def __init__(self, positions: Tensor, whole: WholePass) -> None:
        super().__init__()
        self.positions, self.whole = positions, whole
