"""The longest sequence that trains in 4 GiB a rank:  weft run -n 2 python bench/longest.py

The memory is a step's growth of resident memory, with all gradients there from its start. It is
linear in both the tokens and the layers, so four short steps give the length. One step of the whole
model at that length then confirms it. So that this takes minutes and not days, weft's rows pack
documents, which changes attention's time but not its memory.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from models import MODEL
from timing import print_heading, print_row, resident
from torch.utils.checkpoint import checkpoint

import weft.torch
from weft import _core
from weft.torch._recompute.checkpointing import RECOMPUTE, Recomputed
from weft.torch._recompute.patches import Patch, attached
from weft.torch._recompute.swapping import SWAP, Swapped
from weft.torch._recompute.tiling import TILE, tile_patches
from weft.torch._recompute.transfers import Target

DOCUMENT, GIB = 256, 1 << 30
M_MMAP_THRESHOLD = -3


class Way(NamedTuple):
    title: str
    trial_tokens: int
    actions: tuple[str, ...] = ()
    is_split: bool = True


WAYS = (
    Way("Plain PyTorch, one process", 1024, is_split=False),
    Way("With gradient checkpointing", 2048, (RECOMPUTE,), is_split=False),
    Way("weft, split alone", 2048),
    Way("And `recompute`", 4096, (RECOMPUTE,)),
    Way("And `tile`", 16384, (RECOMPUTE, TILE)),
    Way("And `swap`, to files", 16384, (RECOMPUTE, TILE, SWAP)),
)


def patches(model: Any, actions: tuple[str, ...], folder: str) -> Iterator[Patch]:
    """The smallest plan that these actions allow."""
    layers = {f"model.layers.{i}": each for i, each in enumerate(model.model.layers)}
    target = Target(folder, model.device)
    if TILE in actions:
        yield from tile_patches(model, ["lm_head", *(f"{name}.mlp" for name in layers)])
    for name, layer in layers.items():
        if RECOMPUTE in actions:
            yield Recomputed(name, layer, RECOMPUTE, 0)
        if SWAP in actions:
            yield Swapped(name, layer, target)


def run_step(model: Any, way: Way, tokens: int, folder: str) -> None:
    ids = torch.randint(1000, (1, tokens), generator=torch.Generator().manual_seed(0))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if way.is_split:
        documents = [DOCUMENT] * (tokens // DOCUMENT)
        cp = weft.torch.ContextParallel(
            tokens, documents=documents, method="ring", layout="head_tail"
        )
        with attached(patches(model, way.actions, folder)):
            with cp:
                loss = model(**cp.prepare_batch(ids)).loss
            loss.backward()
    elif dist.get_rank() == 0:
        if way.actions:
            for layer in model.model.layers:
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def peak(way: Way, layers: int, tokens: int, folder: str) -> int:
    """The highest among the ranks."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="sdpa", num_hidden_layers=layers
    ).train()
    _core.heap_trim(True)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run_step(model, way, tokens, folder)
    dist.all_reduce(growth := torch.tensor(resident("VmHWM") - before), dist.ReduceOp.MAX)
    return int(growth)


def longest(way: Way, layers: int, budget: int, folder: str) -> tuple[int, int]:
    """The length, and the whole model's peak at it."""

    def estimate(tokens: int) -> int:
        # With fewer, swapping would have no layer to fetch ahead.
        three, four = (peak(way, each, tokens, folder) for each in (3, 4))
        return three + (four - three) * (layers - 3)

    peak(way, 2, 4 * DOCUMENT, folder)  # which loads the libraries' code
    tokens, used = way.trial_tokens, estimate(way.trial_tokens)
    slope = (estimate(2 * tokens) - used) / tokens
    while True:
        tokens = int(tokens + (0.98 * budget - used) / slope) // DOCUMENT * DOCUMENT
        if dist.get_rank() == 0:
            print(f"Trying {tokens:,} tokens", file=sys.stderr)
        if (used := peak(way, layers, tokens, folder)) <= budget:
            return tokens, used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4, help="for each rank")
    parser.add_argument("--swap-to", default=tempfile.gettempdir())
    parser.add_argument("--only", default="", help="the ways whose title has this text")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    # Every tensor goes back to the system when it is freed, with weft or without.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    dist.init_process_group("weft")
    layers = transformers.AutoConfig.from_pretrained(MODEL).num_hidden_layers
    if dist.get_rank() == 0:
        print(f"{MODEL}, {dist.get_world_size()} ranks of {arguments.gib:g} GiB\n")
        print_heading("Training", "Tokens", "Peak, GiB")
    for way in filter(lambda each: arguments.only in each.title, WAYS):
        tokens, used = longest(way, layers, int(arguments.gib * GIB), arguments.swap_to)
        if dist.get_rank() == 0:
            print_row(way.title, f"{tokens:,}", f"{used / GIB:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
