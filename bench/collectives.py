"""torch.distributed on weft and on Gloo:  weft run -n 2 python bench/collectives.py

Each cell has microseconds for weft and for Gloo, and their ratio. Size is one rank's whole buffer.
Arguments select the calls.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from plots import SIZES, plot_bandwidth
from timing import chosen_parts, print_heading, print_row, start_with_gloo, time_interleaved
from torch import Tensor

REPEATS = 9
SAMPLE_SECONDS = 0.01

# Before PyTorch 2.13 they have other names.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

Calls = dict[str, tuple[Callable[..., object], Tensor]]


def calls_for(size: int) -> Calls:
    """Each call, with the tensor that it writes. It still needs its group."""
    ranks = dist.get_world_size()
    count = max(1, size // 4 // ranks)
    random = torch.Generator().manual_seed(dist.get_rank())
    src, dst = (torch.randint(100, (ranks * count,), generator=random).float() for _ in range(2))
    srcs, dsts, is_root = list(src.chunk(ranks)), list(dst.chunk(ranks)), dist.get_rank() == 0
    return {
        # Sums grow to infinity, which takes no longer.
        "all_reduce": (partial(dist.all_reduce, dst), dst),
        "all_gather_single": (partial(ALL_GATHER, dst, src[:count]), dst),
        "reduce_scatter_single": (partial(REDUCE_SCATTER, dst[:count], src), dst),
        "all_to_all_single": (partial(dist.all_to_all_single, dst, src), dst),
        "broadcast": (partial(dist.broadcast, dst, 0), dst),
        "reduce": (partial(dist.reduce, dst, 0), dst if is_root else src),
        "all_gather": (partial(dist.all_gather, dsts, src[:count]), dst),
        "reduce_scatter": (partial(dist.reduce_scatter, dst[:count], srcs), dst),
        "all_to_all": (partial(dist.all_to_all, dsts, srcs), dst),
        "gather": (partial(dist.gather, src[:count], dsts if is_root else None, 0), dst),
        "scatter": (partial(dist.scatter, dst[:count], srcs if is_root else None, 0), dst),
    }


def compare(name: str, size: int, groups: dict[str, dist.ProcessGroup]) -> dict[str, float]:
    """Microseconds a call."""
    rivals, results = {}, []
    for rival, group in groups.items():
        call, written = calls_for(size)[name]
        rivals[rival] = partial(call, group=group)
        rivals[rival]()
        results.append(written.clone())
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return {
        rival: time * 1e6
        for rival, time in time_interleaved(rivals, REPEATS, SAMPLE_SECONDS).items()
    }


def describe(ours: float, gloos: float) -> str:
    return f"{ours:.0f} / {gloos:.0f}, **{gloos / ours:.1f}x**"


def main() -> None:
    groups = start_with_gloo()
    times = {}
    print_heading("Call", *SIZES)
    for name in chosen_parts(calls_for(0)):
        cells = [compare(name, size, groups) for size in SIZES.values()]
        times[name] = {rival: [cell[rival] for cell in cells] for rival in groups}
        print_row(name, *(describe(*cell.values()) for cell in cells))
    if dist.get_rank() == 0:
        plot_bandwidth("versus_gloo", "torch.distributed, 2 ranks, float32", times, columns=5)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
