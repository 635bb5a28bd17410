"""The settings of a Trainer that cannot work with its sequences split."""

from __future__ import annotations

import dis
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf.call import check_adapter, is_text_model

_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "RewardTrainer")
# DPO's losses that are no means over rows.
_OF_WHOLE_BATCHES = {"sft", "aot", "aot_unpaired"}


def trl_class(trainer: Any) -> str | None:
    names = (each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl."))
    return next(names, None)


def is_users(method: Any) -> bool:
    return not getattr(method, "__module__", "").startswith(("transformers.", "trl."))


def check_launch(trainer: Any) -> None:
    """Not a collective, since these ranks would not find each other."""
    launched = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    if str(trainer.args.world_size) != str(launched).strip():
        raise ValueError(
            f"the job has {launched} ranks, but the Trainer believes it has "
            f"{trainer.args.world_size}: without an accelerator, give its arguments use_cpu=True"
        )


def _of_wrappers(trainer: Any, has_budget: bool) -> Iterator[str]:
    arguments, accelerator = trainer.args, trainer.accelerator
    fsdp = getattr(accelerator.state, "fsdp_plugin", None)
    parallelism = getattr(accelerator, "parallelism_config", None)
    if trainer.is_deepspeed_enabled:
        yield "deepspeed is set, but only FSDP2 may shard the weights: set fsdp instead"
    if (fsdp and fsdp.fsdp_version != 2) or trainer.is_fsdp_xla_enabled:
        yield "fsdp is of version 1, but must be of version 2: set fsdp_config={'version': 2}"
    if has_budget and "CPUOffload" in type(getattr(fsdp, "cpu_offload", None)).__name__:
        yield "fsdp offloads the weights, but a memory_budget needs them on the device"
    for name in ("tp_size", "cp_size", "sp_size"):
        if (size := getattr(parallelism, name, None) or 1) > 1:
            yield f"parallelism_config has {name}={size}, but that must be 1: use context_ranks"
    if arguments.n_gpu > 1 or trainer.is_model_parallel:
        yield "one process drives several GPUs, but each needs its own: start with `weft run -n`"
    if arguments.torch_compile or accelerator.state.dynamo_plugin.backend != "NO":
        yield "torch_compile is set, but would compile weft's checks: compile the layers instead"


def _of_batches(arguments: Any, groups: int) -> Iterator[str]:
    if arguments.auto_find_batch_size:
        yield "auto_find_batch_size is set, but one rank would retry alone: set memory_budget"
    if getattr(arguments, "train_sampling_strategy", None) == "batch_rebalance":
        yield "train_sampling_strategy is 'batch_rebalance', which gives each rank other rows"
    if arguments.dataloader_num_workers > 1 and not getattr(arguments, "dataloader_in_order", True):
        yield "dataloader_in_order is False, but the ranks of a group need the same batches"
    if groups > 1 and not arguments.average_tokens_across_devices:
        yield "average_tokens_across_devices is False, which gives a mean of the groups' means"
    kinds = getattr(arguments, "loss_type", None) or ()
    whole = _OF_WHOLE_BATCHES.intersection([kinds] if isinstance(kinds, str) else kinds)
    if groups > 1 and whole:
        yield f"loss_type has {min(whole)!r}, which needs all rows: leave context_ranks out"


def _scales_by_all_ranks(method: Any) -> bool:
    if (code := getattr(inspect.unwrap(method), "__code__", None)) is None:
        return False
    loads = [each.argval for each in dis.get_instructions(code) if "LOAD" in each.opname]
    names = {name for each in loads for name in (each if isinstance(each, tuple) else [each])}
    return {"get_world_size", "num_items_in_batch"} <= names


def _of_losses(trainer: Any, has_budget: bool) -> Iterator[str]:
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield f"optim is {optimizer!r}, which steps before the ranks have summed their gradients"
    if (name := trl_class(trainer)) not in (None, *_TRL_TRAINERS):
        yield f"the trainer is TRL's {name}, but must be its {' or '.join(_TRL_TRAINERS)}"
    if has_budget and getattr(trainer.args, "activation_offloading", False):
        yield "activation_offloading is set beside a memory_budget: use swap_to='host'"
    if any(map(_scales_by_all_ranks, (trainer.compute_loss, trainer.compute_loss_func))):
        yield (
            "the loss uses num_items_in_batch and get_world_size(), which also counts the ranks "
            "that share a sequence: use self.accelerator.num_processes"
        )


def _of_model(model: Any, ranks: int, context_ranks: int) -> Iterator[str]:
    name = type(model).__name__
    if not any(map(is_text_model, model.modules())):
        yield f"{name} holds no transformers model that takes input_ids: use ContextParallel"
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        yield f"{name} has an encoder and a decoder, but weft cannot split cross-attention"
    sharded = (each for each in model.parameters() if isinstance(each, DTensor))
    if any(each.device_mesh.size() != ranks for each in sharded):
        yield f"{name} is sharded over some of the ranks, but only FSDP2 over all may shard it"
    try:
        check_adapter(model, True, context_ranks)
    except Unsplittable as error:
        yield str(error)


def check(trainer: Any, context_ranks: int, has_budget: bool) -> None:
    """Raises ValueError with all that is wrong."""
    ranks = trainer.args.world_size
    reasons = [
        *_of_wrappers(trainer, has_budget),
        *_of_batches(trainer.args, ranks // context_ranks),
        *_of_losses(trainer, has_budget),
        *_of_model(trainer.model, ranks, context_ranks),
    ]
    if reasons:
        raise ValueError("; ".join(reasons))
