"""float32 attention on one core, against PyTorch's:  weft run -n 1 python bench/attention.py"""

from __future__ import annotations

import os
from functools import partial

import torch
from timing import print_heading, print_row, race
from torch.nn.functional import scaled_dot_product_attention

import weft.torch

LENGTH = 4096
HEADS = 4
REPEATS = 9


def compare(group: weft.Group, head_size: int, causal: bool) -> None:
    cp = weft.torch.ContextParallel(LENGTH, group, causal)
    q, k, v = (torch.randn(1, HEADS, LENGTH, head_size, requires_grad=True) for _ in range(3))
    grad = torch.randn_like(q)
    forward = {
        "weft": partial(cp.attention, q, k, v),
        "PyTorch": partial(scaled_dot_product_attention, q, k, v, is_causal=causal),
    }
    outputs = {name: run() for name, run in forward.items()}
    backward = {
        name: partial(torch.autograd.grad, out, (q, k, v), grad, retain_graph=True)
        for name, out in outputs.items()
    }
    torch.testing.assert_close(
        *[(outputs[name], backward[name]()) for name in outputs], atol=2e-5, rtol=1e-4
    )

    work = HEADS * LENGTH**2 * head_size * (0.5 if causal else 1) / 1e9
    cells = []
    for factor, seconds in ((4, race(forward, REPEATS)), (10, race(backward, REPEATS))):
        cells += [f"{factor * work / each:.1f}" for each in seconds.values()]
        cells.append(f"{seconds['PyTorch'] / seconds['weft']:.2f}x")
    print_row(f"{head_size}, {'causal' if causal else 'full'}", *cells)


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    print(f"GFLOP/s, {HEADS} heads of {LENGTH} tokens, {weft.isa()}, PyTorch {torch.__version__}")
    print_heading(
        "Head size, mask", "Forward: weft", "PyTorch", "Ratio", "Backward: weft", "PyTorch", "Ratio"
    )
    with weft.Group(0, 1) as group:
        for head_size in (64, 128):
            for causal in (False, True):
                compare(group, head_size, causal)


if __name__ == "__main__":
    main()
