"""Timing rivals side by side."""

from __future__ import annotations

import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mpis import run_bench

import weft.torch


def chosen_parts(parts: Collection[str]) -> list[str]:
    """Those that the command line names, or all."""
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"there is no part {min(unknown)!r}, only {', '.join(parts)}")
    return sys.argv[1:] or list(parts)


def resident(field: str) -> int:
    """Bytes of this process: VmRSS now, or VmHWM at its peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) << 10


def start_with_gloo() -> dict[str, Any]:
    """The same ranks as a group of weft's and as one of Gloo's."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("weft")
    return {"weft": dist.new_group(), "Gloo": dist.new_group(backend="gloo")}


def time_once(run: Callable[[], object], calls: int) -> float:
    """Seconds a call, on the rank that took longest."""
    group = weft.torch.weft_group() if dist.is_initialized() else None
    if group:
        group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    seconds = torch.tensor((time.perf_counter() - start) / calls)
    if group:
        group.all_reduce(seconds, op="max")
    return float(seconds)


def time_interleaved(
    rivals: Mapping[str, Callable[[], object]], repeats: int, least_seconds: float = 0.0
) -> dict[str, float]:
    """Median seconds a call. The rivals are interleaved, so a slow spell hits them alike."""
    calls = dict.fromkeys(rivals, 1)
    for name, run in rivals.items():
        while time_once(run, calls[name]) * calls[name] < least_seconds:
            calls[name] *= 2
    rounds = [
        {name: time_once(run, calls[name]) for name, run in rivals.items()} for _ in range(repeats)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in rivals}


def rounds_of(rivals: Mapping[str, Callable[[], object]], count: int) -> list[dict[str, float]]:
    """Each round's seconds. The order is shuffled, since each inherits the last one's caches."""
    rng = random.Random(0)  # the same on all ranks
    orders = (rng.sample(list(rivals), len(rivals)) for _ in range(count))
    return [{name: time_once(rivals[name], 1) for name in order} for order in orders]


def rounds_with_peak(
    rivals: Mapping[str, Callable[[], object]], gflop: float, count: int, dtype: str = "float32"
) -> list[dict[str, float]]:
    """Likewise, with the seconds that `gflop` would take at the core's "peak" in that round."""
    peaks: list[float] = []

    def measure_peak() -> None:
        peaks.append(run_bench([], ["limits", "-n", 1, "--sizes", 16, "-d", dtype])[-1]["gflop_s"])

    rounds = rounds_of({"peak": measure_peak, **rivals}, count)
    return [each | {"peak": gflop / peak} for each, peak in zip(rounds, peaks, strict=True)]


def median_ratio(rounds: list[dict[str, float]], above: str, below: str) -> float:
    """Within a round the machine's speed is about the same, so that is where to compare."""
    return statistics.median(each[above] / each[below] for each in rounds)


def print_row(*cells: object) -> None:
    """Of a Markdown table, from one rank."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print_row("---", *["--:"] * (len(cells) - 1))
