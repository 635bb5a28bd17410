"""What Hugging Face models need beyond `scaled_dot_product_attention`."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

import weft
from weft.torch._attention import scope
from weft.torch._attention.plan import Plan

IGNORED_LABEL = -100
_ATTENTION_KINDS = ("attention", "full_attention", "sliding_attention", "chunked_attention")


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


def _why_not_across_ranks(layer: Any, plan: Plan) -> str | None:
    """What a model would do on its shard alone, without any sign of it in the call."""
    config = getattr(layer, "config", None)
    if config is None or plan.group.size == 1:
        return None
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _ATTENTION_KINDS:
            return f"the model has {kind} layers, which would see only this rank's tokens"
    if _kind_of(layer, config) == "chunked_attention" and config.attention_chunk_size < plan.length:
        return f"the model attends in chunks of {config.attention_chunk_size}: use no more tokens"
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get(_kind_of(layer, config), rope) or {}
    longest = max(max(row) for row in plan.documents or [[plan.length]])
    kind, most = rope.get("rope_type"), rope.get("original_max_position_embeddings", 0)
    most = config.max_position_embeddings if kind == "dynamic" else most
    if kind in ("dynamic", "longrope") and longest > most:
        return (
            f"past {most} tokens, {kind} rotary embeddings depend on the last position, which "
            "differs between ranks: give the model a fixed scaling"
        )
    return None


@cache
def _take_over(models: Any) -> None:
    original = models.ALL_ATTENTION_FUNCTIONS["sdpa"]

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
        out = active.attend(
            query,
            key,
            value,
            attention_mask,
            options.get("dropout", 0.0),
            attention_mask is None
            and (getattr(module, "is_causal", True) if causal is None else causal),
            scale=options.get("scaling"),
            layers_window=options.get("sliding_window", _window_in_config(module)),
        )
        return out.transpose(1, 2).contiguous(), None

    models.AttentionInterface.register("sdpa", attention)


@_disable_dynamo
def watch_windows() -> None:
    """A layer names its sliding window only to its attention function. The mask that it passes on
    does not show a window that is longer than the shard."""
    if models := sys.modules.get("transformers.modeling_utils"):
        _take_over(models)


def _within_documents(plan: Plan) -> Tensor:
    """Each token's position in its document, as [mask row, token]."""
    rows = []
    for row in plan.documents or [[plan.length]]:
        lengths = torch.tensor(row)
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        rows.append(torch.arange(plan.length) - starts)
    return torch.stack(rows)


def prepare_batch(plan: Plan, own: Tensor, input_ids: Tensor, labels: Tensor) -> dict[str, Any]:
    rows = plan.mask_rows
    shape = (rows if rows > 1 or input_ids.ndim != 2 else len(input_ids), plan.length)
    if not input_ids.shape == labels.shape == shape:
        raise weft.InvalidArgumentError(
            f"prepare_batch: the shapes are {list(input_ids.shape)} and {list(labels.shape)}, "
            f"but must both be [{rows if rows > 1 else 'batch'}, {plan.length}]"
        )
    positions, own = _within_documents(plan).to(input_ids.device), own.to(input_ids.device)
    # Shifted first, since a shard's next token may be another rank's. A document's first token
    # is nobody's next.
    shifted = F.pad(
        labels.masked_fill(positions == 0, IGNORED_LABEL)[:, 1:], (0, 1), value=IGNORED_LABEL
    )
    own_ids, own_labels = input_ids[:, own], shifted[:, own]
    return {
        "input_ids": own_ids,
        "position_ids": positions[:, own].expand_as(own_ids),
        # Without a mask, a gap in the positions is taken for the start of another document.
        "attention_mask": torch.ones_like(own_ids),
        "labels": own_labels,
        "shift_labels": own_labels,
        "num_items_in_batch": (shifted != IGNORED_LABEL).sum(),
        "use_cache": False,
    }
