"""A real model on weft and on Gloo:  weft run -n 2 python bench/models.py

Arguments select the parts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from timing import chosen_parts, print_heading, print_row, race, start_with_gloo
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_TOKENS = 64
DECODED_TOKENS = 8
REPEATS = 5

Step = Callable[[], Tensor]


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def training_step(model: Any) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    tokens = torch.arange(TRAINING_TOKENS)[None] * (7 + dist.get_rank())

    def step() -> Tensor:
        loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def data_parallel(group: dist.ProcessGroup) -> Step:
    return training_step(DistributedDataParallel(load(), process_group=group))


def fully_sharded(group: dist.ProcessGroup) -> Step:
    model, mesh = load(), DeviceMesh.from_group(group, "cpu")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return training_step(model)


def tensor_parallel(group: dist.ProcessGroup) -> Step:
    """Splits the feed-forward layers. The model's 3 KV heads do not divide between 2 ranks."""
    model, mesh = load(), DeviceMesh.from_group(group, "cpu")
    for layer in model.model.layers:
        parallelize_module(
            layer.mlp,
            mesh,
            {
                "gate_proj": ColwiseParallel(),
                "up_proj": ColwiseParallel(),
                "down_proj": RowwiseParallel(),
            },
        )

    @torch.no_grad()
    def decode() -> Tensor:
        token, cache = torch.tensor([[504]]), transformers.DynamicCache(config=model.config)
        for _ in range(DECODED_TOKENS):
            token = model(input_ids=token, past_key_values=cache, use_cache=True).logits.argmax(-1)
        return token

    return decode


PARTS = {
    "ddp": (f"DistributedDataParallel step, {TRAINING_TOKENS} tokens a rank", data_parallel),
    "fsdp": (f"FSDP2 step, {TRAINING_TOKENS} tokens a rank", fully_sharded),
    "decode": (f"Tensor-parallel decoding, {DECODED_TOKENS} tokens", tensor_parallel),
}


def main() -> None:
    names = chosen_parts(PARTS)
    transformers.logging.disable_progress_bar()
    groups = start_with_gloo()
    print_heading("Work", "weft (s)", "Gloo (s)", "Ratio")
    for title, prepare in map(PARTS.__getitem__, names):
        steps = {name: prepare(group) for name, group in groups.items()}
        ours, gloos = race(steps, REPEATS).values()
        torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=0)
        print_row(title, f"{ours:.2f}", f"{gloos:.2f}", f"{gloos / ours:.2f}x")
        del steps
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
