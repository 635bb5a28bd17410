"""Attention against the core's peak, against PyTorch and against itself.

weft run -n 2 python bench/attention.py [PART...]

The parts are ranks, kernel, bfloat16, options, masks, balance and memory.
"""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import torch
from mpis import WEFT
from timing import (
    chosen_parts,
    median_ratio,
    print_heading,
    print_row,
    resident,
    rounds_of,
    rounds_with_peak,
    time_interleaved,
)
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import weft.torch
from weft.torch import ContextParallel

SHORT, LONG = 4096, 16384
REPEATS = 15

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def inputs(*shape: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.randn(1, *shape).to(dtype).requires_grad_() for _ in range(3)]


def passes_of(
    rivals: dict[str, tuple[Attend, list[Tensor]]],
) -> list[Mapping[str, Callable[[], object]]]:
    """The calls forward, and backward. The rivals' results must agree."""
    forward = {name: partial(attend, *qkv) for name, (attend, qkv) in rivals.items()}
    outputs = {name: run() for name, run in forward.items()}
    backward = {
        name: partial(torch.autograd.grad, out, rivals[name][1], out.detach(), retain_graph=True)
        for name, out in outputs.items()
    }
    first, *others = ((outputs[name], *backward[name]()) for name in rivals)
    for other in others:
        for got, want in zip(first, other, strict=True):
            assert (got - want).norm() <= max(torch.finfo(got.dtype).eps * 2, 1e-5) * want.norm()
    return [forward, backward]


def against_the_peak(alone: weft.Group, dtype: str, masks: Sequence[str]) -> None:
    print(f"\nGFLOP/s on one core, {dtype}, 4 heads of {SHORT} tokens\n")
    print_heading("Head size, mask", "Pass", "Peak", "weft", "Of the peak", "PyTorch", "Ratio")
    for head_size, mask in product((64, 128), masks):
        causal = mask == "causal"
        cp = ContextParallel(SHORT, alone, causal)
        qkv = inputs(4, SHORT, head_size, dtype=getattr(torch, dtype))
        pytorch = partial(scaled_dot_product_attention, is_causal=causal)
        passes = passes_of({"weft": (cp.attention, qkv), "PyTorch": (pytorch, qkv)})
        gflop = 4 * 2 * SHORT**2 * head_size * (0.5 if causal else 1) / 1e9  # of one product
        forward = rounds_with_peak(passes[0], 2 * gflop, REPEATS, dtype)
        backward = rounds_with_peak(passes[1], 5 * gflop, REPEATS, dtype)
        both = [
            {rival: first[rival] + second[rival] for rival in first}
            for first, second in zip(forward, backward, strict=True)
        ]
        for name, products, rounds in (
            ("forward", 2, forward),
            ("backward", 5, backward),
            ("both", 7, both),
        ):
            peak, ours, theirs = (
                f"{products * gflop / median(each[rival] for each in rounds):.1f}"
                for rival in ("peak", "weft", "PyTorch")
            )
            print_row(
                f"{head_size}, {mask}",
                name,
                peak,
                ours,
                f"{median_ratio(rounds, 'peak', 'weft'):.1%}",
                theirs,
                f"{median_ratio(rounds, 'PyTorch', 'weft'):.2f}x",
            )


def kernel(alone: weft.Group) -> None:
    against_the_peak(alone, "float32", ("full", "causal"))


def bfloat16(alone: weft.Group) -> None:
    """The peak is that of the BF16 instructions."""
    if weft.isa() == "avx512_bf16":
        against_the_peak(alone, "bfloat16", ("causal",))
    else:
        print(f"\nbfloat16: not measured, since {weft.isa()} has no BF16 instructions")


def eager_attention(hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, **option: Any) -> Tensor:
    """As in transformers' models. `hidden` is the causal mask's bias, with ALiBi's if any."""
    scores = q @ k.mT * q.shape[3] ** -0.5
    if cap := option.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    scores = scores + hidden
    if "sinks" in option:
        sinks = option["sinks"].to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    else:
        weights = scores.softmax(-1)
    return torch.nn.functional.dropout(weights, option.get("dropout", 0.0)) @ v


def options_of_size(cp: ContextParallel, dtype: torch.dtype, size: int) -> None:
    heads, distance = 4, torch.arange(SHORT)[:, None] - torch.arange(SHORT)
    slopes = 2.0 ** (-8 * torch.arange(1, heads + 1) / heads)
    causal = torch.zeros(SHORT, SHORT, dtype=dtype).masked_fill(distance < 0, -torch.inf)
    # A larger key and a smaller value make the same number of operations in the forward pass.
    cases: dict[str, tuple[dict[str, Any], int]] = {
        "plain": ({}, 0),
        "softcap": ({"softcap": 50.0}, 0),
        "sinks": ({"sinks": torch.randn(heads, requires_grad=True)}, 0),
        "alibi_slopes": ({"alibi_slopes": slopes}, 0),
        "dropout": ({"dropout": 0.1}, 0),
        "value size": ({}, size // 4),
    }

    def step(attend: Attend, shift: int) -> Callable[[], object]:
        q, k, _ = inputs(heads, SHORT, size + shift, dtype=dtype)
        v, grad, _ = inputs(heads, SHORT, size - shift, dtype=dtype)
        return lambda: torch.autograd.grad(attend(q, k, v), (q, k, v), grad)

    ours = {
        name: step(partial(cp.attention, **option), shift)
        for name, (option, shift) in cases.items()
    }
    rounds = rounds_of(ours, REPEATS)
    for name, (option, shift) in list(cases.items())[1:]:
        bias = -(slopes[:, None, None] * distance).to(dtype) if "alibi_slopes" in option else 0
        eager = step(partial(eager_attention, causal + bias, **option), shift)
        beside_eager = rounds_of({"weft": ours[name], "eager": eager}, 3)
        print_row(
            f"{str(dtype).removeprefix('torch.')}, {size}",
            name,
            f"{median_ratio(rounds, 'plain', name):.2f}",
            f"{median_ratio(beside_eager, 'eager', 'weft'):.1f}x",
        )


def options(alone: weft.Group) -> None:
    print(f"\nScore options on one core, causal, 4 heads of {SHORT} tokens, both passes\n")
    print_heading("Type, head size", "Option", "Of plain attention's speed", "Against eager")
    for dtype, size in product((torch.float32, torch.bfloat16), (64, 128)):
        options_of_size(ContextParallel(SHORT, alone), dtype, size)


def both_passes(cp: ContextParallel, heads: int = 2, size: int = 64) -> Callable[[], object]:
    q, k, v = qkv = inputs(heads, len(cp.positions), size)
    grad = torch.randn_like(q)
    return lambda: torch.autograd.grad(cp.attention(q, k, v), qkv, grad)


def ranks(alone: weft.Group) -> None:
    """Runs on all ranks."""
    world = weft.torch.weft_group()
    rivals = {
        "1 rank": both_passes(ContextParallel(LONG, alone)) if world.rank == 0 else lambda: None
    }
    for method in ("ring", "all_gather", "ulysses"):
        rivals[method] = both_passes(ContextParallel(LONG, method=method))
    # What the machine gives two busy cores that exchange nothing.
    rivals["a head each, alone"] = both_passes(ContextParallel(LONG, alone), heads=1)
    for warm_up in rivals.values():
        warm_up()
    rounds = rounds_of(rivals, REPEATS)
    if world.rank == 0:
        print(f"\n{world.size} ranks against 1, causal, 2 heads of {LONG} tokens, both passes\n")
    print_heading("Method", "Seconds", "Speed")
    for name in rivals:
        seconds = median(each[name] for each in rounds)
        print_row(name, f"{seconds:.3f}", f"{median_ratio(rounds, '1 rank', name):.2f}x")


def pairs_of(documents: list[int] | None, window: int | None, length: int) -> Tensor:
    """How many keys each causal query sees."""
    within = torch.cat([torch.arange(1, each + 1) for each in documents or [length]])
    return within.clamp(max=window or length)


def masks(alone: weft.Group) -> None:
    print(f"\nMasks on one core, 2 heads of {LONG} tokens, both passes\n")
    documents = [2900, 210, 1800, 2400, 700, 1500, 90, 1650, 1300, 480, 1204, 900, 1250]
    cases: dict[str, dict[str, Any]] = {
        "causal": {"documents": None, "window": None},
        f"{len(documents)} uneven documents": {"documents": documents, "window": None},
        "window of 841": {"documents": None, "window": 841},
    }
    rivals = {
        name: both_passes(ContextParallel(LONG, alone, **mask)) for name, mask in cases.items()
    }
    seconds = time_interleaved(rivals, REPEATS)
    print_heading("Mask", "Of the causal work", "Seconds", "Speed")
    for name, mask in cases.items():
        share = pairs_of(**mask, length=LONG).sum() / pairs_of(None, None, LONG).sum()
        print_row(
            name,
            f"{share:.1%}",
            f"{seconds[name]:.3f}",
            f"{seconds['causal'] / seconds[name]:.1f}x",
        )


def busiest(size: int, cases: list[dict[str, Any]]) -> list[float]:
    """The ranks are threads, since they only plan."""
    length = 2048 * size

    def work(store: str, rank: int) -> list[int]:
        with weft.Group(rank, size, directory=store) as group:
            plans = [ContextParallel(length, group, **mask, layout="balanced") for mask in cases]
            return [
                int(pairs_of(**mask, length=length)[cp.positions].sum())
                for mask, cp in zip(cases, plans, strict=True)
            ]

    with tempfile.TemporaryDirectory() as store, ThreadPoolExecutor(size) as pool:
        by_rank = torch.tensor(list(pool.map(partial(work, store), range(size)))).double()
    excess: list[float] = (by_rank.amax(0) / by_rank.mean(0) - 1).tolist()
    return excess


def balance(_alone: weft.Group) -> None:
    print("\nThe busiest rank's work over the mean, balanced layout, 2,048 tokens a rank\n")
    print_heading("Ranks", "Worst of 3 sets of documents", "Worst of 3 windows")
    for size in (2, 3, 4, 8, 16, 32, 64):
        length = 2048 * size
        cases: list[dict[str, Any]] = []
        for count in (2, size + 1, 4 * size):
            ends = [0, *sorted(random.Random(count).sample(range(1, length), count)), length]
            cases.append({"documents": torch.tensor(ends).diff().tolist(), "window": None})
        cases += [{"documents": None, "window": each} for each in (128, 2048, length // 2)]
        excess = busiest(size, cases)
        print_row(size, f"{max(excess[:3]):.1%}", f"{max(excess[3:]):.1%}")


def footprint(length: int) -> None:
    """A rank of `memory`'s jobs. The small call loads what any call needs."""
    with weft.Group() as group:
        both_passes(ContextParallel(8, group), 1, 32)()
        Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
        before = resident("VmRSS")
        both_passes(ContextParallel(length, group, method="ring"), 1, 32)()
        sys.stdout.write(f"{resident('VmHWM') - before}\n")  # one write, as other ranks print too


def memory(_alone: weft.Group) -> None:
    print("\nA rank's peak memory in both passes of the ring, tensors included, 1 head of 32\n")
    print_heading("Tokens", "Ranks", "MiB", "Bytes for each of its tokens")
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    for length in (8192, 81920):
        for size in (2, 4):
            command = [WEFT, "run", "-n", size, sys.executable, __file__, "--footprint", length]
            most = max(map(int, subprocess.check_output(list(map(str, command))).split()))
            print_row(length, size, f"{most / 2**20:.1f}", f"{most * size / length:.0f}")


def main() -> None:
    parts = {
        each.__name__: each for each in (ranks, kernel, bfloat16, options, masks, balance, memory)
    }
    wanted = chosen_parts(parts)
    torch.distributed.init_process_group("weft")
    rank = torch.distributed.get_rank()
    with weft.Group(0, 1) as alone:
        if rank == 0:
            print(f"{weft.isa()}, PyTorch {torch.__version__}")
        if "ranks" in wanted:
            ranks(alone)
        torch.distributed.destroy_process_group()
        # The rest is rank 0's alone, and starts jobs of its own.
        for name in ("RANK", "WORLD_SIZE", "WEFT_RANK", "WEFT_SIZE", "WEFT_KEY"):
            os.environ.pop(name, None)
        for name in wanted if rank == 0 else ():
            if name != "ranks":
                parts[name](alone)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--footprint"]:
        footprint(int(sys.argv[2]))
    else:
        main()
