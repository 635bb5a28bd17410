"""The passes of the probe of a transformers model: one on a short sequence, and one a shard."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weft.torch._attention.checks import band, seen_by
from weft.torch._attention.guard.probe import Mixer, Pass, Unsplittable

BIAS = "a layer's mask is a bias, but attention across ranks can add none"


class Reach(NamedTuple):
    """Which keys a layer's queries see if it gets no mask, as weft reads the layer."""

    is_causal: bool
    window: int | None = None
    chunk: int | None = None
    applies_window: bool = False  # so does the layer's own function
    is_written_out: bool = False  # with a plain softmax, whatever the type of its mask


@dataclass
class _Mask:
    tensor: Tensor | None
    size: int  # of its window or chunk as transformers counts it, or 0
    span: float  # as weft does
    kind: str | None  # "window" or "chunk"; None if its rule is neither, or cannot be asked
    is_needed: bool  # a layer that got it does not say as much by itself


class WholePass(Pass):
    """The model runs as it would without weft. Its masks must be those that weft would apply."""

    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.length = 0
        self.is_real: Tensor | None = None
        """Which tokens of a padded trial are not padding."""
        self.origins: Tensor | None = None
        """Where each token's document begins, in a packed trial."""
        self.mixes = True
        """The layers that weft splits or runs whole do mix tokens in this pass."""
        self.mixer_inputs: list[dict[str, Tensor]] = []
        self.has_whole_layers = self.keeps_masks = False
        """A layer that runs whole has read a mask, so none may be skipped for a short shard."""
        self.is_for_masks = False
        """The pass shows the masks of padded or packed rows, so they must be tensors."""
        self.expert_counts: Tensor | None = None
        self.last_position: Tensor | None = None
        self.reach: Reach | None = None
        """That of the layer which is about to attend, if it does so through the interface."""
        self.chunks: set[int] = set()
        self.longest = math.inf
        """Up to this length, the model's masks and weft's windows agree."""
        self.why_not_longer = ""
        self._causal = causal
        self._masks: list[_Mask] = []

    def note_mask(self, mask: Tensor | None, size: int, rule: Callable[..., Tensor] | None) -> None:
        """One that transformers has made. Its window or chunk may be too long to show in it."""
        span, kind = math.inf, None if rule is None else "window"
        if size and mask is not None:
            span = size if self._causal else size + 1
            if rule is not None:
                kind = _kind_of_rule(rule, self._causal, int(span), mask.device)
        self._masks.append(_Mask(mask, size, span, kind, kind is None))

    def needless_masks(self) -> tuple[int, ...]:
        """The sizes of the masks that say no more than their layers do."""
        is_understood = self.attention_calls or self.mixers
        needed = {each.size for each in self._masks if each.is_needed or not is_understood}
        return tuple(sorted({each.size for each in self._masks} - needed))

    def tokens_of(self, own_tokens: int) -> int:
        return self.length

    def observe(self, func: Any, args: Any, result: Any) -> None:
        for mask in self._masks if self.is_in_mixer else ():
            if mask.tensor is not None and any(each is mask.tensor for each in args):
                mask.is_needed = self.keeps_masks = True

    def mix(self, mixer: Mixer) -> Any:
        """The model's own mixer, except in a packed row, whose documents it would not part."""
        if not self.mixes:
            return super().mix(mixer)
        self.note_mixer(mixer.name, mixer.shards)
        self.mixer_inputs.append({key: each.clone() for key, (each, _) in mixer.shards.items()})
        if self.origins is None:
            return self.within_mixer(mixer.run_as_given)
        everything = torch.arange(self.length, device="cpu")
        return self.within_mixer(
            mixer.run_on_whole, self.mixer_inputs[-1], self.origins, everything
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int) -> Tensor:
        reach, self.reach, tokens = self.reach, None, q.shape[2]
        made = next(
            (each for each in self._masks if mask is not None and each.tensor is mask), None
        )
        if reach is None or (mask is not None and made is None):
            for each in self._masks:  # the model may have used any of them
                each.is_needed = True
        reach = reach or Reach(self._causal)
        masked, kind = (made.span, made.kind) if made else (math.inf, "window")
        # Of a window that the user gave, all that matters is whether it stands for the mask's.
        named = reach.window or (window if window == masked else math.inf)
        if made:
            said = (reach.chunk, "chunk") if reach.chunk else (reach.window or math.inf, "window")
            made.is_needed |= said != (masked, kind) or reach.is_causal != self._causal
        if reach.chunk:
            self.chunks.add(reach.chunk)

        is_shown = reach.applies_window or (mask is not None and named < tokens)
        seen = None if mask is None else seen_by(mask)
        if mask is not None and seen is None:
            self._limit(0, BIAS)
        elif seen is not None and not _is_band(seen, self._causal, named, reach.chunk):
            self._limit(0, "a layer's mask is not the causal one with its window")
        elif kind == "chunk" or reach.chunk:
            if (reach.chunk, kind, reach.window) != (masked, "chunk", None):
                self._limit(
                    min(reach.chunk or math.inf, masked, named),
                    f"a layer's chunk is {_length(reach.chunk or math.inf)}, but its mask has a "
                    f"{kind or 'rule'} of {_length(masked)}",
                )
        elif named != masked and not is_shown:
            self._limit(
                min(named, masked),
                f"a layer's window is {_length(named)}, but that of its mask is {_length(masked)}",
            )
        return super().attend(q, k, v, mask, window)

    def _limit(self, longest: float, reason: str) -> None:
        if longest < self.longest:
            self.longest, self.why_not_longer = longest, reason


def _length(tokens: float) -> str:
    return "unlimited" if tokens == math.inf else f"{tokens} tokens"


def _is_band(seen: Tensor, causal: bool, window: float, chunk: int | None) -> bool:
    tokens = seen.shape[-1]
    chunks = torch.arange(tokens, device=seen.device) // (chunk or tokens)
    wanted = band(tokens, causal, int(min(window, tokens)), seen.device)
    return bool(torch.all(seen == (wanted & (chunks[:, None] == chunks))))


def _kind_of_rule(
    rule: Callable[..., Tensor], causal: bool, span: int, device: torch.device
) -> str | None:
    """Asks the rule of a mask about the queries around the end of the first chunk."""
    keys = torch.arange(2 * span + 2, device=device)
    queries, first = keys[span - 1 : span + 2, None], keys[:1]
    seen = rule(first, first, queries, keys)
    if torch.all(seen == ((queries - span < keys) & (keys < queries + (1 if causal else span)))):
        return "window"
    is_chunk = torch.all(seen == ((keys // span == queries // span) & (keys <= queries)))
    return "chunk" if causal and is_chunk else None


class ShardPass(Pass):
    """The model runs as on a rank that holds `positions`, of shape [1, token]."""

    def __init__(self, positions: Tensor, whole: WholePass) -> None:
        super().__init__()
        self.positions, self.whole = positions, whole
        self._mixer_inputs = iter(whole.mixer_inputs)

    def tokens_of(self, own_tokens: int) -> int:
        return self.positions.shape[1]

    def mix(self, mixer: Mixer) -> Any:
        """As weft runs it, with the other ranks' tokens from the whole pass."""
        own, length, inputs = self.positions[0], self.whole.length, next(self._mixer_inputs, {})
        if not inputs or not inputs.keys() <= mixer.shards.keys():
            raise Unsplittable(f"{mixer.name} gets other arguments on a shard than on all tokens")
        self.note_mixer(mixer.name, {key: mixer.shards[key] for key in inputs})
        wholes = {
            key: inputs[key].clone()
            if key in inputs
            else each.index_select(dim, own.new_zeros(length).to(each.device))
            for key, (each, dim) in mixer.shards.items()
        }
        origins = own.new_zeros(1, length) if self.whole.origins is None else self.whole.origins
        return self.within_mixer(mixer.run_on_whole, wholes, origins, own)
