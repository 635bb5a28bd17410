"""How much of a slow link's time hides behind computing. bench/network.py starts its two ranks.

Each limits its own host's eth0, so that a transfer takes half as long as the computing beside it.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from timing import print_heading, print_row, time_interleaved

import weft.torch

Run = Callable[[], object]

REPEATS = 7
TOKENS, HEADS, HEAD_SIZE = 4096, 4, 64
ROWS, DEPTH, COLUMNS = 2048, 2048, 2048


def limit_link(bytes_per_second: float | None) -> None:
    change = ["del", "dev", "eth0", "root"]
    if bytes_per_second:
        change = ["add", "dev", "eth0", "root", "tbf", "rate", f"{bytes_per_second:.0f}bps"]
        change += ["burst", "128k", "latency", "100ms"]
    subprocess.check_call(["tc", "qdisc", *change])


def seconds_of(run: Run) -> float:
    return time_interleaved({"": run}, 1)[""]


def compare(name: str, work: Run, transfer: Run, transfer_bytes: int, share: float) -> None:
    """`share` is the part of `work` that runs beside its `transfer`."""
    work()
    samples = []
    for _ in range(REPEATS):
        fast = seconds_of(work)
        limit_link(rate := transfer_bytes / (share * fast / 2))
        samples.append((rate, fast, seconds_of(work), seconds_of(transfer)))
        limit_link(None)
    rate, fast, slow, alone = map(statistics.median, zip(*samples, strict=True))
    milliseconds = (f"{1e3 * seconds:.1f}" for seconds in (share * fast, alone, fast, slow))
    kept, unhidden = f"**{fast / slow:.0%}**", f"{fast / (fast + alone):.0%}"
    print_row(name, f"{rate / 1e6:.0f}", *milliseconds, kept, unhidden)


def compare_attention() -> None:
    plan = weft.torch.ContextParallel(TOKENS, causal=False, method="ring")
    q, k, v = torch.randn(3, 1, HEADS, TOKENS // 2, HEAD_SIZE)
    block, arrived = torch.randn(2, 2 * k.numel())
    peer = 1 - dist.get_rank()
    swap = [dist.P2POp(dist.isend, block, peer), dist.P2POp(dist.irecv, arrived, peer)]
    compare(
        "Ring attention, forward",
        lambda: plan.attention(q, k, v),
        lambda: [work.wait() for work in dist.batch_isend_irecv(swap)],
        block.nbytes,
        share=0.5,
    )


def compare_matmul() -> None:
    x, weight = torch.randn(ROWS, DEPTH), weft.torch.pack_weight(torch.randn(DEPTH, COLUMNS))
    sums = torch.zeros(ROWS, COLUMNS)
    compare(
        "Matrix product with all-reduce",
        lambda: weft.torch.grouped_matmul_all_reduce([x], [weight]),
        lambda: dist.all_reduce(sums),
        sums.nbytes,
        share=1,
    )


def main() -> None:
    if "WEFT_TEST_NAMESPACES" not in os.environ:
        sys.exit("this changes the host's eth0, so only bench/network.py may start it")
    dist.init_process_group("weft")
    print_heading(
        "Operation",
        "Link, MB/s",
        "Computing, ms",
        "Transfer, ms",
        "Fast link, ms",
        "Slow link, ms",
        "Speed kept",
        "Without overlap",
    )
    compare_attention()
    compare_matmul()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
