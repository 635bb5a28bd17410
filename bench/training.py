"""A Trainer's step against plain PyTorch's:  weft run -n 2 python bench/training.py

The ranks split one sequence. For comparison, rank 0 trains on all of it alone, on all their cores.
The planner's tiles are timed in the same rounds.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from models import MODEL
from timing import print_heading, print_row, resident
from torch import Tensor

import weft.hf
from weft.torch._loss import head
from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.patches import Patch, attached
from weft.torch._recompute.tiling import tile_patches

WARM_UP_TOKENS = 1024
PLAIN = "Plain PyTorch"


class Step(NamedTuple):
    loss: float
    seconds: float
    activations: int  # bytes that the process has grown by at its peak, less the gradients'


def move_to(cores: set[int], threads: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
    torch.set_num_threads(threads)


@contextlib.contextmanager
def on_all_cores() -> Generator[None]:
    """With the threads of all ranks, which `weft run` keeps within any CPU quota."""
    own, threads = os.sched_getaffinity(0), torch.get_num_threads()
    move_to(os.sched_getaffinity(os.getppid()), threads * dist.get_world_size())
    yield
    move_to(own, threads)


def load(layers: int) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="sdpa", num_hidden_layers=layers
    ).train()


def measured(model: Any, backward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Step]:
    """The weights stay as they are, so that all ways have one loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())

    def step(ids: Tensor) -> Step:
        # Gives back what earlier steps have freed, and starts the peak afresh.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = resident("VmRSS"), time.perf_counter()
        loss = backward(ids)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        return Step(float(loss), seconds, resident("VmHWM") - before - gradient_bytes)

    return step


def plain_step(layers: int) -> Callable[[Tensor], Step]:
    model = load(layers)

    def backward(ids: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss.detach()

    return measured(model, backward)


def split_step(model: Any) -> Callable[[Tensor], Step]:
    arguments = transformers.TrainingArguments(tempfile.gettempdir(), use_cpu=True)
    trainer = weft.hf.parallelize(transformers.Trainer(model, arguments))

    def backward(ids: Tensor) -> Tensor:
        (batch,), count = trainer.get_batch_samples(
            iter([{"input_ids": ids, "labels": ids}]), 1, "cpu"
        )
        loss: Tensor = trainer.training_step(model, batch, count)
        return loss

    step = measured(model, backward)

    def on_all_ranks(ids: Tensor) -> Step:
        dist.barrier()
        dist.all_reduce(figures := torch.tensor(step(ids), dtype=torch.float64), dist.ReduceOp.MAX)
        return Step(*figures.tolist())

    return on_all_ranks


def ways(model: Any) -> dict[str, Callable[[], contextlib.AbstractContextManager[Any]]]:
    """The planner tiles MLPs only if recomputing is not enough, so that is what they add to."""
    layers = {f"model.layers.{i}": each for i, each in enumerate(model.model.layers)}

    def recomputed(tiled: list[str]) -> contextlib.AbstractContextManager[Any]:
        patches: list[Patch] = [*tile_patches(model, tiled)]
        return attached(
            patches + [Recomputed(*each, "keep_attention", 0) for each in layers.items()]
        )

    return {
        "weft": contextlib.nullcontext,
        "weft, without tiles for the head": lambda: mock.patch.object(
            head, "_LEAST_LOGITS", 1 << 62
        ),
        "weft, `keep_attention`": lambda: recomputed([]),
        "weft, `keep_attention` and tiled MLPs": lambda: recomputed(
            [f"{each}.mlp" for each in layers]
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    dist.init_process_group("weft")

    split = split_step(model := load(arguments.layers))
    alone = plain_step(arguments.layers) if dist.get_rank() == 0 else None
    runs: dict[str, list[Step]] = {name: [] for name in (PLAIN, *ways(model))}
    for seed, length in enumerate((WARM_UP_TOKENS, *[arguments.length] * arguments.repeats)):
        ids = torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(seed))
        for name, way in ways(model).items():
            with way():
                runs[name].append(split(ids))
        if alone:
            with on_all_cores():
                runs[PLAIN].append(alone(ids))
            for run in runs.values():
                torch.testing.assert_close(run[-1].loss, runs[PLAIN][-1].loss, rtol=1e-4, atol=0)

    if alone:
        print(f"{MODEL}, {arguments.layers} layers, {arguments.length} tokens\n")
        print_heading("A step", "Seconds", "Speed", "Activations of a process, GiB")
        seconds = {name: median(step.seconds for step in run[1:]) for name, run in runs.items()}
        for name, run in runs.items():
            size = median(step.activations for step in run[1:]) / 2**30
            print_row(
                name,
                f"{seconds[name]:.1f}",
                f"{seconds[PLAIN] / seconds[name]:.2f}x",
                f"{size:.2f}",
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
