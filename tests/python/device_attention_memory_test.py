"""The memory of cp.attention on a GPU or an NPU is linear in the length."""

import itertools
import tracemalloc
from functools import partial

import mock_attention
import pytest
import torch
import torch.distributed as dist
from attention import (
    OPTIONS,
    only,
    results,
)
from gpu_attention import EFFICIENT, FLASH, Recorder, ways_of
from gpus import REAL
from ranks import FULL, on_torch_ranks
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from weft.torch import ContextParallel


def peaks_of(gpu, length, dtype, mask, way, attend=None, **options):
    """Bytes on the GPU, of CPU tensors and of Python's objects, from planning to the gradients."""
    gpu.module.synchronize()
    gpu.module.reset_peak_memory_stats()
    before = gpu.module.memory_stats()["requested_bytes.all.current"]
    tracemalloc.clear_traces()
    # Autograd's thread would free these gradients during the next measurement.
    with Recorder() as recorder, torch.autograd.set_multithreading_enabled(False):
        recorder.note = lambda *_: None
        cp = ContextParallel(length, **mask, **way)
        shapes = [(1, heads, len(cp.positions), 8) for heads in (4, 2, 2, 4)]
        tensors = [torch.zeros(each, dtype=dtype, device=gpu.device) for each in shapes]
        with cp:
            results(attend or cp.attention, tensors, options)
    objects = tracemalloc.get_traced_memory()[1]
    on_gpu = gpu.module.memory_stats()["requested_bytes.all.peak"] - before
    return on_gpu, recorder.host_peak, objects


def growing_masks(length):
    return {
        "full": {"causal": False},
        "causal": {},
        "short window": {"window": 100},
        "long window": {"causal": False, "window": length // 3},
        "short documents": {"documents": [32] * (length // 32)},
        "long and short documents": {"documents": [length // 2] + [16] * (length // 32)},
        "documents in a window": {
            "documents": [length // 4, 3 * length // 4],
            "window": length // 8,
        },
    }


@on_torch_ranks(1, 2)
def test_memory_grows_with_the_length_and_not_its_square(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    mock_attention.computes = False
    tracemalloc.start()  # for good: stopping it can crash a thread that is entering Python
    short, long, ways = 2048 * size, 8192 * size, ways_of(size)
    cases = itertools.product(growing_masks(short), (torch.float16, torch.float32))
    # Flash spreads a small problem over more multiprocessors, with bounded partial results.
    spares = 2**24 if REAL else 0, 0, 0
    # cuDNN would compile for every length. check_one_call shows that it gets no other tensor.
    with sdpa_kernel([FLASH, EFFICIENT]):
        for index, (name, dtype) in enumerate(cases):
            for way in ways if FULL else [ways[index * 4 % len(ways)]]:
                few, many = (
                    peaks_of(gpu, n, dtype, growing_masks(n)[name], way) for n in (short, long)
                )
                # Four times the tokens. A square would be 16 times, and a byte for each pair more.
                print(f"{name}, {dtype}, {way}: from {few} to {many} bytes")
                for before, after, spare in zip(few, many, spares, strict=True):
                    assert after <= 5.5 * before + spare, (name, way, few, many)
                assert sum(many) < (long // size) ** 2, (name, way, many)

        # A mask of the caller's, which takes no memory itself, is compared with the plan.
        ones = torch.ones((), dtype=torch.bool, device=gpu.device).expand(1, 1, 1, long // size)
        attend = partial(scaled_dot_product_attention, attn_mask=ones, enable_gqa=True)
        peaks = peaks_of(gpu, long, torch.float16, {"causal": False}, {}, attend)
        assert sum(peaks) < (long // size) ** 2


@on_torch_ranks(1, pytest.param(2, marks=pytest.mark.full))
def test_memory_grows_with_the_length_under_every_option(rank, open_gpu):
    """It starts at only four tiles a rank, since the mock must compute the plain operators."""
    gpu, size = open_gpu(rank), dist.get_world_size()
    mock_attention.computes = False
    tracemalloc.start()
    ways, cases = (
        itertools.cycle(ways_of(size)),
        ((OPTIONS, 512), (only("sinks", "alibi_slopes"), 1024)),
    )
    names = growing_masks(512) if FULL or REAL else ("causal", "short documents")
    for name, (options, tokens) in itertools.product(names, cases):
        way = next(ways)
        few, many = (
            peaks_of(gpu, n, torch.bfloat16, growing_masks(n)[name], way, **options)[0]
            for n in (tokens * size, 4 * tokens * size)
        )
        print(f"{name}, {[*options]}, {way}: from {few} to {many} bytes")
        assert many <= 5.5 * few, (name, way, few, many)
