"""A real model on weft and on Gloo:  weft run -n 2 python bench/models.py

Arguments select the parts.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from timing import chosen_parts, print_heading, print_row, start_with_gloo, time_interleaved
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import weft.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_TOKENS = 64
DECODED_TOKENS = 8
REPEATS = 5

Step = Callable[[], Tensor]


def load() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def mesh_of(group: dist.ProcessGroup) -> DeviceMesh:
    """With a name of its own. DTensor's caches would take two meshes of the same ranks for one, and
    send both libraries' calls to the first."""
    return DeviceMesh.from_group(group, "cpu", mesh_dim_names=(dist.get_backend(group),))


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
    model, mesh = load(), mesh_of(group)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return training_step(model)


def tensor_parallel(group: dist.ProcessGroup) -> Step:
    """Splits the feed-forward layers. The model's 3 KV heads do not divide between 2 ranks."""
    model, mesh = load(), mesh_of(group)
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

    def decode() -> Tensor:
        prompt = torch.tensor([[504]])
        tokens: Tensor = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=DECODED_TOKENS,
            max_new_tokens=DECODED_TOKENS,
        )
        return tokens

    return decode


def check(steps: dict[str, Step], group: dist.ProcessGroup) -> None:
    """Both steps give the same result, and only weft's goes through weft's `group`."""
    results = []
    for name, step in steps.items():
        before = weft.torch.weft_group(group).counters.collectives
        results.append(step())
        calls = weft.torch.weft_group(group).counters.collectives - before
        if (calls > 0) != (name == "weft"):
            raise RuntimeError(f"{name}'s step made {calls} calls through weft")
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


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
        check(steps, groups["weft"])
        ours, gloos = time_interleaved(steps, REPEATS).values()
        print_row(title, f"{ours:.2f}", f"{gloos:.2f}", f"{gloos / ours:.2f}x")
        del steps
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
