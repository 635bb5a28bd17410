"""Checking that the ranks of a generation have the same model, prompt and settings."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig

import weft
from weft.torch._attention.guard import batches
from weft.torch._groups import weft_group
from weft.torch._recompute.checksum import local_values
from weft.torch._tensors import all_gather_ints

_RUN_WORDS = 1024
_OF_ADAPTERS = ("_active_adapter", "_disable_adapters")  # PEFT's
_SAME_SHARDS = "With tensor parallelism, pass a group of ranks that hold the same shards"


def _as_json(value: Any) -> object:
    return value.tolist() if isinstance(value, Tensor) else type(value).__name__


def _compare_values(group: weft.Group, named: Mapping[str, Any]) -> None:
    texts = [json.dumps(each, default=_as_json, sort_keys=True) for each in named.values()]
    digests = all_gather_ints(group, [zlib.crc32(each.encode()) for each in texts])
    for name, text, of_ranks in zip(named, texts, digests, strict=True):
        if others := [rank for rank, each in enumerate(of_ranks) if each != of_ranks[group.rank]]:
            raise weft.MismatchError(
                f"generate: the ranks differ in {name}: rank {group.rank} has {text[:200]}, and "
                f"rank {others[0]} has another value"
            )


def compare_call(group: weft.Group, prompt: dict[str, Any], config: GenerationConfig) -> None:
    """A collective. transformers derives `max_length` from the rest, so that comes last."""
    names = "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"
    digests = {name: int(batches.digest(prompt[name])) if name in prompt else 0 for name in names}
    shape = {"the shape of the prompt": list(prompt["attention_mask"].shape)}
    keys = sorted(vars(GenerationConfig()), key=lambda key: (key.endswith("_length"), key))
    settings = {key: getattr(config, key, None) for key in keys if not key.startswith("_")}
    _compare_values(group, shape | {f"{k} (a digest)": v for k, v in digests.items()} | settings)


def _sums(tensor: Tensor) -> Tensor:
    """Of the bits, for runs of words. That reads the tensor once, at the memory's speed."""
    if (values := local_values(tensor)) is None:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    words = values.reshape(-1).view(torch.uint8)
    if len(words) % 8 == words.storage_offset() % 8 == 0:
        words = words.view(torch.int64)
    runs, rest = words.tensor_split([len(words) - len(words) % _RUN_WORDS])
    return torch.cat([runs.view(-1, _RUN_WORDS).sum(1), rest.long()]).cpu()


def _weights_of(model: Any) -> dict[str, Tensor]:
    """Buffers that are not saved may depend on a rank's earlier calls."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                named[f"{prefix}.{name}"] = buffer
    return named


def compare_models(group: weft.Group, model: Any) -> None:
    """A collective. It reads all weights, since many writes leave a tensor's version as it is."""
    if group.size == 1:
        return
    sums = {name: _sums(each) for name, each in _weights_of(model).items()}
    config = {k: v for k, v in model.config.to_dict().items() if not k.startswith("_")}
    config.pop("quantization_config", None)  # which may list modules in any order
    adapters = [
        [*map(vars(each).get, _OF_ADAPTERS), vars(each).get("scaling")]
        for each in model.modules()
        if _OF_ADAPTERS[0] in vars(each)
    ]
    parts = {"the number of weights": len(sums), "the active adapters": adapters}
    _compare_values(group, parts | {"the configuration's keys": sorted(config)})
    _compare_values(group, {f"config.{key}": config[key] for key in sorted(config)})
    [of_ranks] = all_gather_ints(group, [int(batches.digest(torch.cat([*sums.values()])))])
    if len(set(of_ranks)) > 1:
        digests = all_gather_ints(group, [int(batches.digest(each)) for each in sums.values()])
        name = next((k for k, each in zip(sums, digests, strict=True) if len(set(each)) > 1), "")
        raise weft.MismatchError(
            f"generate: the ranks differ in {name}, but must all have the same weights. "
            + _SAME_SHARDS
        )


def tensor_parallel_groups(model: Any) -> list[weft.Group]:
    """Those over which the parameters are split. Their ranks must take the same tokens too."""
    meshes = dict.fromkeys(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    groups = (each.get_group(dim) for each in meshes for dim in range(each.ndim))
    return [weft_group(each) for each in dict.fromkeys(groups) if each.size() > 1]
