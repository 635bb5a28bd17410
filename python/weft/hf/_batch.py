"""From the arguments that one process gives a model to those of a rank."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.models.auto import modeling_auto

from weft.torch import ContextParallel
from weft.torch._arguments import by_name
from weft.torch._attention.hf.batch import IGNORED_LABEL, TOKEN_LABELS
from weft.torch._attention.hf.heads import OF_THE_LOSS

COUNT = "num_items_in_batch"

# A collator's keys for flash attention's kernels, which repeat what position_ids say.
_OF_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_PREPARED = ("input_ids", "labels", "attention_mask", "position_ids")
_SHARDED = ("inputs_embeds", "token_type_ids")


def is_causal(model: Any) -> bool:
    """As the model's layers or its type say. The probe refuses a model for which this is wrong."""
    said = [vars(each)["is_causal"] for each in model.modules() if "is_causal" in vars(each)]
    if said or model.can_generate():
        return any(said) or bool(model.can_generate())
    is_encoder = model.config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return getattr(model.config, "is_decoder", False) or not is_encoder


def given_arguments(model: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in by_name(model, args, kwargs).items() if value is not None}


def tokens_of(arguments: dict[str, Any]) -> Any:
    return arguments.get("input_ids", arguments.get("inputs_embeds"))


def prepare(cp: ContextParallel, arguments: dict[str, Any]) -> dict[str, Any]:
    """A collective. If a head predicts the next token, COUNT is this batch's own."""
    given = {key: arguments.get(key) for key in _PREPARED}
    if "input_ids" not in arguments:
        given["input_ids"] = arguments["inputs_embeds"][..., 0].detach().long().zero_()
    batch = cp.prepare_batch(**given)  # type: ignore[arg-type]
    if "input_ids" not in arguments:
        del batch["input_ids"]
    if "labels" not in arguments:
        batch = {key: batch[key] for key in batch if key not in (*OF_THE_LOSS, TOKEN_LABELS)}
    if isinstance(shifted := arguments.get("shift_labels"), Tensor):
        own = cp.shard(shifted, 1)
        batch |= {"labels": own, "shift_labels": own, COUNT: (shifted != IGNORED_LABEL).sum()}
    dropped = (*_PREPARED, *OF_THE_LOSS, *_OF_PACKING)
    others = {key: value for key, value in arguments.items() if key not in dropped}
    return others | batch | {key: cp.shard(others[key], 1) for key in _SHARDED if key in others}
