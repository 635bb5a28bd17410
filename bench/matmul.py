"""The fused matmul against the unfused pair of calls, and its product against the core's peak.

weft run -n 2 python bench/matmul.py [fused] [product] [layouts] [row_counts]
"""

from __future__ import annotations

import os

# NumPy's OpenBLAS reads it when it is loaded.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import itertools
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from timing import (
    chosen_parts,
    median_ratio,
    print_heading,
    print_row,
    rounds_of,
    rounds_with_peak,
    start_with_gloo,
    time_interleaved,
)
from torch import Tensor

import weft.torch

SIXTEENTHS = (1, 3, 2, 1, 4, 1, 2, 2)  # of the rows, for each group
COLUMNS = 2048
TYPES = torch.float32, torch.bfloat16
# Rows in all, k, and how many rounds are timed.
CASES = [
    (16, 256, 1001),
    (16, 2048, 101),
    (512, 256, 201),
    (512, 2048, 81),
    (4096, 256, 201),
    (4096, 2048, 41),
]
# A group's rows: around the kernels' limits and register blocks, and between the powers of two.
ROWS = (*range(1, 10), 12, 13, 16, 17, 19, 25, 32, 33, 49, 64, 65, 96, 97, 128, 200, 300, 512, 1021)
# The groups, k, n and the most rows. Eight weights come from memory, and one from the cache.
WEIGHTS = [(1, 2048, 2048, 1021), (1, 1000, 3000, 200), (8, 2048, 2048, 19)]


class Layer:
    """Each rival allocates its output, as in a model."""

    def __init__(self, rows: int, depth: int, dtype: torch.dtype = torch.float32) -> None:
        self.counts = [rows * share // 16 for share in SIXTEENTHS]
        self.x = torch.randn(rows, depth).to(dtype)
        self.weight = (torch.randn(len(SIXTEENTHS), depth, COLUMNS) / depth**0.5).to(dtype)
        self.gflop = 2e-9 * rows * depth * COLUMNS

    def by_weft(self, function: Any = weft.torch.grouped_matmul, weight: Any = None) -> Tensor:
        weight = self.weight if weight is None else weight
        y: Tensor = function(
            self.x, weight, group_list=self.counts, split_item=3, group_list_type=1
        )[0]
        return y

    def group_by_group(self, multiply: Callable[..., object]) -> Tensor:
        y = self.x.new_empty(len(self.x), COLUMNS)
        parts = self.x.split(self.counts), self.weight, y.split(self.counts)
        for x, w, out in zip(*parts, strict=True):
            multiply(x, w, out=out)
        return y


def openblas(x: Tensor, w: Tensor, out: Tensor) -> None:
    np.matmul(x.numpy(), w.numpy(), out=out.numpy())


def summed(product: Callable[[], Tensor], group: Any) -> Tensor:
    y = product()
    dist.all_reduce(y, group=group)
    return y


def check_alike(rivals: Mapping[str, Callable[[], Tensor]], tolerance: float = 1e-4) -> None:
    first, *others = (run() for run in rivals.values())
    for other in others:
        torch.testing.assert_close(first, other, atol=tolerance, rtol=tolerance)


def fused(groups: dict[str, Any]) -> None:
    print_heading(
        "Rows, k",
        "Fused, ms",
        "PyTorch + Gloo",
        "Ratio",
        "weft, unfused",
        "Ratio",
        "weft's all-reduce",
        "Saved",
    )
    ratios = []
    for rows, depth, count in CASES:
        layer = Layer(rows, depth)
        rivals: dict[str, Callable[[], Any]] = {
            "Gloo": partial(summed, partial(layer.group_by_group, torch.mm), groups["Gloo"]),
            "fused": partial(layer.by_weft, weft.torch.grouped_matmul_all_reduce),
            "unfused": partial(summed, layer.by_weft, groups["weft"]),
        }
        check_alike(rivals)
        rivals["sum"] = partial(dist.all_reduce, torch.zeros(rows, COLUMNS), group=groups["weft"])
        rounds = rounds_of(rivals, count)

        ms = {name: f"{1e3 * statistics.median(r[name] for r in rounds):.2f}" for name in rivals}
        gloo, unfused = (median_ratio(rounds, name, "fused") for name in ("Gloo", "unfused"))
        saved = statistics.median(r["unfused"] - r["fused"] for r in rounds)
        ratios.append(gloo)
        print_row(
            f"{rows}, {depth}",
            ms["fused"],
            ms["Gloo"],
            f"{gloo:.2f}x",
            ms["unfused"],
            f"{unfused:.2f}x",
            ms["sum"],
            f"{1e3 * saved:.2f}",
        )
    print_row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}x", *[""] * 4)


def product() -> None:
    print("\nGFLOP/s on one core, float32, 4096 rows, k = 2048\n")
    print_heading("Peak", "weft", "Of the peak", "PyTorch", "OpenBLAS", "Against the faster")
    layer = Layer(4096, 2048)
    rivals = {
        "weft": partial(layer.by_weft),
        "PyTorch": partial(layer.group_by_group, torch.mm),
        "OpenBLAS": partial(layer.group_by_group, openblas),
    }
    check_alike(rivals)
    rounds = rounds_with_peak(rivals, layer.gflop, 21)
    peak, ours, *theirs = (
        f"{layer.gflop / statistics.median(each[name] for each in rounds):.1f}"
        for name in ("peak", *rivals)
    )
    against = min(median_ratio(rounds, name, "weft") for name in ("PyTorch", "OpenBLAS"))
    print_row(peak, ours, f"{median_ratio(rounds, 'peak', 'weft'):.0%}", *theirs, f"{against:.2f}x")


def is_measured(dtype: torch.dtype) -> bool:
    """Without BF16 instructions PyTorch emulates them, so slowly that a ratio says nothing."""
    return dtype != torch.bfloat16 or "bf16" in Path("/proc/cpuinfo").read_text()


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layouts() -> None:
    print("\nMilliseconds on one core, k = 2048\n")
    print_heading("Rows, type, weight", "PyTorch", "weft", "Ratio", "weft, packed", "Ratio")
    for rows, dtype in ((16, torch.float32), (16, torch.bfloat16), (512, torch.float32)):
        if not is_measured(dtype):
            print_row(f"{rows}, {name_of(dtype)}", "not measured", *[""] * 4)
            continue
        layer = Layer(rows, 2048, dtype)
        packed = weft.torch.pack_weight(layer.weight)
        for order in ("[k, n]", "[n, k]"):
            rivals = {
                "PyTorch": partial(layer.group_by_group, torch.mm),
                "weft": partial(layer.by_weft),
                "packed": partial(layer.by_weft, weight=packed),
            }
            check_alike(rivals, 1e-4 if dtype == torch.float32 else 0.05)
            theirs, *ours = time_interleaved(rivals, 3).values()
            cells = [cell for s in ours for cell in (f"{1e3 * s:.1f}", f"{theirs / s:.2f}x")]
            print_row(f"{rows}, {name_of(dtype)}, {order}", f"{1e3 * theirs:.1f}", *cells)
            layer.weight = layer.weight.mT.contiguous().mT


def speed_against_pytorch(weight: Tensor, rows: int) -> float:
    """With so many rows in each group. PyTorch gets its views for free, and allocates nothing."""
    groups, depth, columns = weight.shape
    x = torch.randn(groups * rows, depth).to(weight.dtype)
    y = x.new_empty(len(x), columns)
    parts = list(zip(x.split(rows), weight, y.split(rows), strict=True))
    arguments = (x, weight[0]) if groups == 1 else (x, weight, None, [rows] * groups, 3, 1)

    def by_pytorch() -> Tensor:
        for left, right, out in parts:
            torch.mm(left, right, out=out)
        return y

    rivals = {"PyTorch": by_pytorch, "weft": lambda: weft.torch.grouped_matmul(*arguments)[0]}
    check_alike(rivals, 1e-4 if weight.dtype == torch.float32 else 0.05)
    return median_ratio(rounds_of(rivals, 7 + 40 // rows), "PyTorch", "weft")


def row_counts() -> None:
    print("\nSpeed against PyTorch on one core, over a group's row counts\n")
    print_heading("Groups, k, n", "Type, weight", "Rows", "Geometric mean", "Worst", "At rows")
    worst = []
    for (groups, depth, columns, most), dtype in itertools.product(WEIGHTS, TYPES):
        shape = f"{groups}, {depth}, {columns}"
        if not is_measured(dtype):
            print_row(shape, name_of(dtype), "", "not measured", "", "")
            continue
        plain = (torch.randn(depth, columns) / depth**0.5).to(dtype).repeat(groups, 1, 1)
        for order, weight in (("[k, n]", plain), ("[n, k]", plain.mT.contiguous().mT)):
            speeds = {m: speed_against_pytorch(weight, m) for m in ROWS if m <= most}
            least, at = min((speed, m) for m, speed in speeds.items())
            mean, kind = statistics.geometric_mean(speeds.values()), f"{name_of(dtype)}, {order}"
            print_row(shape, kind, f"1 to {most}", f"{mean:.2f}x", f"{least:.2f}x", at)
            worst.append((least, at, kind))
    least, at, kind = min(worst)
    print_row("The worst row count", kind, "", "", f"{least:.2f}x", at)


def main() -> None:
    wanted = chosen_parts(["fused", "product", "layouts", "row_counts"])
    torch.set_num_threads(1)
    groups = start_with_gloo()
    rank = dist.get_rank()
    if rank == 0:
        print(f"{weft.isa()}, PyTorch {torch.__version__}, NumPy {np.__version__}\n")
    if "fused" in wanted:
        fused(groups)
    dist.destroy_process_group()
    # The rest is rank 0's alone, and starts a job of its own.
    for name in ("RANK", "WORLD_SIZE", "WEFT_RANK", "WEFT_SIZE", "WEFT_KEY"):
        os.environ.pop(name, None)
    for part in (product, layouts, row_counts):
        if rank == 0 and part.__name__ in wanted:
            part()


if __name__ == "__main__":
    main()
