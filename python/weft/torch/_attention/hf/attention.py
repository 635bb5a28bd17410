"""Replaces transformers' `sdpa` function, which is the only place that learns a layer's window."""

from __future__ import annotations

import sys
import threading
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.plan import Plan

_ATTENTION_KINDS = ("attention", "full_attention", "sliding_attention", "chunked_attention")


class _ThreadState(threading.local):
    windows: frozenset[int] = frozenset()


_thread = _ThreadState()


@contextmanager
def without_masks_for(windows: frozenset[int]) -> Generator[None]:
    """The probe has found that the layers name these windows, so a mask would only repeat them."""
    outer, _thread.windows = _thread.windows, windows
    try:
        yield
    finally:
        _thread.windows = outer


def _needs_no_mask(window: int) -> bool:
    if isinstance(forward_pass := probe.current(), ShardPass):
        return window in forward_pass.whole.named_windows()
    # A checkpoint's second run is outside the call, and must run the same operators as the first.
    return window in _thread.windows and not scope.checkpoint_frames()


def _kind_of(layer: Any, config: Any) -> str | None:
    kinds, index = getattr(config, "layer_types", None), getattr(layer, "layer_idx", None)
    return kinds[index] if kinds and index is not None and index < len(kinds) else None


def _window_in_config(layer: Any) -> int | None:
    """For layers that do not name theirs. A key that the model's class does not know is unused."""
    config = getattr(layer, "config", None)
    slides = _kind_of(layer, config) in ("sliding_attention", None)
    return (
        config.sliding_window
        if config and slides and hasattr(type(config), "sliding_window")
        else None
    )


def why_not_rotary(config: Any, longest: int) -> str | None:
    """Some rotary embeddings change for all tokens once any position passes a threshold."""
    table = getattr(config, "rope_parameters", None) or {}
    for rope in [table, *(each for each in table.values() if isinstance(each, dict))]:
        kind, most = rope.get("rope_type"), rope.get("original_max_position_embeddings", 0)
        most = config.max_position_embeddings if kind == "dynamic" else most
        switches = kind in ("dynamic", "longrope") or (kind != "default" and "long_mscale" in rope)
        if switches and longest > most:
            return (
                f"past {most} tokens, {kind} rotary embeddings depend on the last position, which "
                "differs between ranks: give the model a fixed scaling"
            )
    return None


def _why_not_across_ranks(layer: Any, plan: Plan) -> str | None:
    """What a model may do only on a long sequence, where no probe sees it."""
    config = getattr(layer, "config", None)
    if config is None or plan.group.size == 1:
        return None
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _ATTENTION_KINDS:
            return f"the model has {kind} layers, which would see only this rank's tokens"
    if _kind_of(layer, config) == "chunked_attention" and config.attention_chunk_size < plan.length:
        return f"the model attends in chunks of {config.attention_chunk_size}: use no more tokens"
    return why_not_rotary(config, plan.longest_document)


def _rescaled(layer: Any, query: Tensor, plan: Plan) -> Tensor:
    """Llama 4 scales a query by its index in the shard. This makes that its position."""
    forward_pass = probe.current()
    is_tuned = getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope
    if not is_tuned or isinstance(forward_pass, WholePass):
        return query

    def scale(positions: Tensor) -> Tensor:
        steps = torch.floor((positions.to(query.device) + 1.0) / layer.floor_scale)
        factors: Tensor = 1 + layer.attn_scale * torch.log1p(steps)
        return factors[:, None, :, None]

    positions = (
        forward_pass.positions if isinstance(forward_pass, ShardPass) else plan.own_positions
    )
    if positions.shape[1] != query.shape[2]:  # attention refuses this
        return query
    indices = torch.arange(query.shape[2], device=query.device)[None]
    return (query * (scale(positions) / scale(indices))).to(query.dtype)


@cache
def _take_over(models: Any, masks: Any) -> None:
    original, original_mask = (
        models.ALL_ATTENTION_FUNCTIONS["sdpa"],
        masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"],
    )

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        active = scope.current()
        # What the original does with these, it refuses or turns into a bias.
        if active is None or any(
            options.get(name) is not None for name in ("softcap", "position_bias")
        ):
            return original(module, query, key, value, attention_mask, **options)
        if reason := _why_not_across_ranks(module, active.plan):
            active.plan.group.refuse("attention_forward", reason)
        causal = options.get("is_causal")
        window = options.get("sliding_window", _window_in_config(module))
        if isinstance(forward_pass := probe.current(), WholePass):
            forward_pass.layers_window = window
        out = active.attend(
            _rescaled(module, query, active.plan),
            key,
            value,
            attention_mask,
            options.get("dropout", 0.0),
            attention_mask is None
            and (getattr(module, "is_causal", True) if causal is None else causal),
            scale=options.get("scaling"),
            layers_window=window,
        )
        return out.transpose(1, 2).contiguous(), None

    def mask(*args: Any, **options: Any) -> Any:
        size = options.get("local_size")
        if size is None or torch.compiler.is_compiling():
            return original_mask(*args, **options)
        if not isinstance(forward_pass := probe.current(), WholePass):
            # The size only keeps transformers from leaving the mask out. Padding still does that.
            options["local_size"] = None if _needs_no_mask(size) else size
            return original_mask(*args, **options)
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        made = original_mask(*args, **options | always)
        # Only a mask that may be left out has a rule that takes any index.
        rule = options.get("mask_function") if any(map(options.get, always)) else None
        forward_pass.note_local_mask(made, size, rule)
        return made

    models.AttentionInterface.register("sdpa", attention)
    masks.AttentionMaskInterface.register("sdpa", mask)


@_disable_dynamo
def install() -> None:
    if models := sys.modules.get("transformers.modeling_utils"):
        _take_over(models, sys.modules["transformers.masking_utils"])
