"""What a transformers model says of its layers only in its configuration and their attributes.

All of it follows from the layer alone, because a checkpoint's second run has nothing else. The
probe compares it with the model's masks.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf import rotary
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.plan import Plan

_ATTENTION_KINDS = ("attention", "full_attention", "sliding_attention", "chunked_attention")
_PER_TOKEN_KINDS = ("mlp", "moe")
# Their mixing shows at any length, and their attention is of the usual kinds.
_RECURRENT_KINDS = ("linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding")

INDEXED_KEYS = "each query's keys by scoring all tokens, but would score only this rank's"
NO_WEIGHTS = "output_attentions is set, but attention across ranks never holds the weights"


def _kind_of(layer: Any, config: Any) -> str | None:
    kinds, index = getattr(config, "layer_types", None), getattr(layer, "layer_idx", None)
    return kinds[index] if kinds and index is not None and index < len(kinds) else None


def _makes_no_window_mask(layer: Any) -> bool:
    """Moshi's window is only that of its cache."""
    source = type(layer).__module__
    return (
        source.startswith("transformers.models.")
        and hasattr(sys.modules[source], "create_causal_mask")
        and not hasattr(sys.modules[source], "create_sliding_window_causal_mask")
    )


def window_of(layer: Any) -> int | None:
    """For layers that do not name theirs. A key that the model's class does not know is unused."""
    config: Any = getattr(layer, "config", None)
    slides = _kind_of(layer, config) in ("sliding_attention", "hybrid_sliding", None)
    if slides and hasattr(type(config), "sliding_window") and not _makes_no_window_mask(layer):
        window: int | None = config.sliding_window
        return window
    return None


def chunk_of(layer: Any) -> int | None:
    """A layer with chunks attends within each run of so many tokens."""
    config: Any = getattr(layer, "config", None)
    is_chunked = _kind_of(layer, config) == "chunked_attention"
    return getattr(config, "attention_chunk_size", None) if is_chunked else None


def rescaled(layer: Any, query: Tensor, plan: Plan) -> Tensor:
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


def other_kinds(config: Any) -> list[str]:
    """The kinds of layer in which more than plain attention mixes tokens."""
    kinds = dict.fromkeys(getattr(config, "layer_types", None) or ())
    return [each for each in kinds if each not in (*_ATTENTION_KINDS, *_PER_TOKEN_KINDS)]


def why_not_kind(kind: str) -> str:
    if "indexed" in kind or "sparse" in kind:
        return f"the {kind} layers choose {INDEXED_KEYS}"
    return f"the {kind} layers mix tokens outside attention, but would see only this rank's"


def sparse_attention(model: Any) -> list[nn.Module]:
    """The layers that choose or compress keys. That shows only in a sequence too long to probe."""
    config = model.config.get_text_config()
    kinds = [each for each in other_kinds(config) if each not in _RECURRENT_KINDS]
    found = [
        layer
        for layer in model.modules()
        if type(layer).__name__.endswith("Attention")
        and (
            _kind_of(layer, config) in kinds
            or any(type(each).__name__.endswith("Indexer") for each in layer.children())
        )
    ]
    if missing := set(kinds) - {_kind_of(each, config) for each in found}:
        raise Unsplittable(f"in {type(model).__name__}, {why_not_kind(min(missing))}")
    return found


def check_model(plan: Plan, model: Any, arguments: dict[str, Any]) -> None:
    """Raises Unsplittable for what needs no probe to be seen."""
    name, config = type(model).__name__, model.config
    if arguments.get("output_attentions", getattr(config, "output_attentions", False)):
        raise Unsplittable(NO_WEIGHTS)
    if not plan.has_shards:
        return
    has_decoder = "decoder_input_ids" in inspect.signature(type(model).forward).parameters
    if has_decoder or "encoder_hidden_states" in arguments:
        raise Unsplittable(
            f"{name} has cross-attention from one sequence to another, but a ContextParallel "
            "splits a single sequence: call only an encoder or a decoder inside the block"
        )
    if hasattr(config, "local_attn_chunk_length"):
        raise Unsplittable(f"{name} chooses its blocks and its padding by the length of the shard")
    rotary.prepare(model, plan.longest_document)
