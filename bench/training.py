"""The example's training step against plain PyTorch:  weft run -n 2 python bench/training.py

The ranks split one sequence. For comparison, rank 0 trains on all of it alone, on all their cores.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Generator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from models import MODEL
from timing import print_heading, print_row, resident
from torch import Tensor

import weft.torch

WARM_UP_TOKENS = 256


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


def backward_across_ranks(model: Any, ids: Tensor) -> Tensor:
    cp = weft.torch.ContextParallel(ids.shape[1])
    with cp:
        loss: Tensor = model(**cp.prepare_batch(ids)).loss
    loss.backward()
    cp.reduce_gradients(model)
    dist.all_reduce(loss := loss.detach())
    return loss


def backward_alone(model: Any, ids: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def trainer(layers: int, backward: Callable[[Any, Tensor], Tensor]) -> Callable[[Tensor], Step]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="sdpa", num_hidden_layers=layers
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())

    def step(ids: Tensor) -> Step:
        # Gives back what earlier steps have freed, and starts the peak afresh.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = resident("VmRSS"), time.perf_counter()
        loss = backward(model, ids)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        return Step(float(loss), seconds, resident("VmHWM") - before - gradient_bytes)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    dist.init_process_group("weft")

    split = trainer(arguments.layers, backward_across_ranks)
    alone = trainer(arguments.layers, backward_alone) if dist.get_rank() == 0 else None
    ours: list[Any] = []
    plain = []
    for length in (WARM_UP_TOKENS, *[arguments.length] * arguments.repeats):
        ids = torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(len(ours)))
        dist.barrier()
        figures = torch.tensor(split(ids), dtype=torch.float64)
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        ours.append(Step(*figures.tolist()))
        if alone:
            with on_all_cores():
                plain.append(alone(ids))
            torch.testing.assert_close(ours[-1].loss, plain[-1].loss, rtol=1e-4, atol=0)

    if alone:
        print(f"{MODEL}, {arguments.layers} layers, {arguments.length} tokens\n")
        (seconds, size), (plain_seconds, plain_size) = (
            (median(step.seconds for step in run), median(step.activations for step in run) / 2**30)
            for run in (ours[1:], plain[1:])
        )
        print_heading("A step", "weft", "Plain PyTorch", "Ratio")
        speed = f"**{plain_seconds / seconds:.2f}x** as fast"
        print_row("Seconds", f"{seconds:.1f}", f"{plain_seconds:.1f}", speed)
        share = f"**{size / plain_size:.2f}** of it"
        print_row("Activations of a process (GiB)", f"{size:.2f}", f"{plain_size:.2f}", share)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
