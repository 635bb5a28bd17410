"""A budget bounds the growth of resident memory, as /proc reports it."""

import ctypes
import ctypes.util
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from peaks import alone, peak_of, resident, watch_growth
from ranks import DEADLINE, on_torch_ranks
from torch import nn

import weft
from weft.torch import ContextParallel, RecomputePolicy, auto_recompute

MIB = 1 << 20
full = pytest.mark.full


def block(*inner, width=16):
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), up, nn.ReLU(), *inner, down)


class Training:
    """By default its layers keep 120 MiB."""

    def __init__(self, layers=10, rows=32768, make_layer=block):
        self.model = nn.Sequential(*(make_layer() for _ in range(layers)))
        self.batch = torch.randn(rows, 16)

    def step(self):
        self.model(self.batch).square().mean().backward()

    def run(self, steps=2):
        for _ in range(steps):
            self.step()
            self.model.zero_grad()

    def plan(self, budget, **options):
        return auto_recompute(self.model, self.step, budget, **options)

    def smallest_budget(self):
        with pytest.raises(weft.InvalidArgumentError, match="smallest possible") as caught:
            self.plan(0)
        return int(re.search(r"smallest possible is (\d+)", str(caught.value))[1])


def load_libraries():
    """A fork maps their pages anew. The model goes in a later collection, with its policy."""
    small = Training(2, 1024)
    small.plan(small.smallest_budget())


def check_budget(training, budget, steps=2, least=0.7, **options):
    """Planning counts too. The lower bound shows that the budget is what held it back."""
    load_libraries()
    growth = watch_growth()
    policy = training.plan(budget, **options)
    training.run(steps)
    assert policy.actions and least * budget < growth() <= 1.1 * budget


@alone
def test_freed_tensors_stay_within_the_budget():
    check_budget(Training(), 80 * MIB)


@full
@pytest.mark.parametrize(
    ("layers", "rows", "mib"), [(200, 1024, 64), (40, 8192, 72), (5, 200_000, 300)]
)
@alone
def test_tensors_of_any_size(layers, rows, mib):
    check_budget(Training(layers, rows), mib * MIB, steps=4)


class Recurrent(nn.Linear):
    def forward(self, x):
        for _ in range(200):
            x = super().forward(x).tanh()
        return x


@full
@alone
def test_planning_for_very_many_small_tensors():
    check_budget(Training(20, 512, lambda: Recurrent(16, 16)), 90 * MIB)


@full
@alone
def test_many_steps_of_changing_size_on_several_threads():
    torch.set_num_threads(4)
    load_libraries()
    training = Training()
    whole, growth = training.batch, watch_growth()
    training.plan(80 * MIB)
    with ThreadPoolExecutor(1) as thread:  # which has a heap of its own
        for rows in range(len(whole), len(whole) // 2, -500):
            training.batch = whole[:rows]
            thread.submit(training.run, 1).result()
    assert growth() <= 1.1 * 80 * MIB


@full
@alone
def test_an_optimizers_state_comes_on_top():
    training = Training()
    training.model.table = nn.Identity()
    table = training.model.table.weight = nn.Parameter(torch.randn(8, MIB))
    optimizer = torch.optim.AdamW(training.model.parameters(), fused=True)
    load_libraries()
    growth = watch_growth()

    def step():
        training.step()
        table.sum().backward()

    auto_recompute(training.model, step, 80 * MIB, layers=training.model[:-1])
    for _ in range(5):
        step()
        optimizer.step()
        optimizer.zero_grad()
    assert growth() <= 1.1 * 80 * MIB + 2 * table.nbytes


@full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@alone
def test_a_compiled_model(backend):
    training = Training()
    training.plan(80 * MIB)
    training.model.compile(backend=backend)
    training.run(1)  # the compiler's own memory is no part of a step
    growth = watch_growth()
    training.run(4)
    assert growth() <= 1.1 * 80 * MIB


@full
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc", "tcmalloc_minimal"])
def test_allocators_that_keep_all_they_get(allocator):
    settings = {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
        "MALLOC_CONF": "dirty_decay_ms:-1",
        "TCMALLOC_RELEASE_RATE": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if allocator != "glibc":
        if not (library := ctypes.util.find_library(allocator)):
            pytest.skip(f"no lib{allocator}")
        settings["LD_PRELOAD"] = library
    # The batch shrinks, since these allocators would reuse blocks of equal sizes perfectly.
    program = """
from resident_test import *
torch.set_num_threads(1)
load_libraries()
training = Training()
whole, growth = training.batch, watch_growth()
training.plan(80 * MIB)
for rows in range(len(whole), len(whole) // 4, -3000):
    training.batch = whole[:rows]
    training.run(1)
assert growth() <= 1.1 * 80 * MIB, growth() / MIB
"""
    command = sys.executable, "-c", program
    subprocess.run(command, env=os.environ | settings, check=True, timeout=DEADLINE)


@full
@alone
def test_a_small_budget_works_on_many_threads():
    """Their stacks and buffers take more than the budget."""
    torch.set_num_threads(64)
    assert Training(4, 4096).plan("6 MiB").actions


def stays_resident():
    """Whether 48 MiB of freed tensors do, while a larger one is made. Each lies between two that
    live on."""
    growth = watch_growth()
    tensors = [torch.ones(MIB // 4) for _ in range(96)]
    del tensors[::2]
    torch.ones(12 * MIB)
    return growth() > 120 * MIB


@alone
def test_the_limit_ends_with_the_policy():
    ctypes.CDLL(None).mallopt(-3, 32 * MIB)  # M_MMAP_THRESHOLD
    training = Training(2, 8)
    first, second = training.plan(MIB), training.plan(MIB)
    first.remove()  # which the second has replaced
    with pytest.raises(weft.InvalidArgumentError):
        training.plan(0)
    assert not stays_resident()
    second.remove()
    assert stays_resident()
    training.plan(MIB)
    del training, first, second
    gc.collect()
    assert stays_resident()


class WithBuffer(nn.Module):
    """As an operator that works in memory from malloc."""

    def forward(self, x):
        np.ones(36 * MIB, np.uint8)
        return x


def with_buffers():
    return Training(make_layer=lambda: block(WithBuffer()))


@full
@alone
def test_an_operators_own_buffer_counts():
    check_budget(with_buffers(), 110 * MIB)


@full
@alone
def test_a_buffer_counts_although_it_comes_before_the_peak():
    """From the second step on, it comes on top of the freed tensors that the C library has kept.
    That may be none, and then the step takes only its tensors' 58 MiB."""
    training = Training()
    training.model[0].insert(0, WithBuffer())
    training.model[0].requires_grad_(False)  # so that it never runs again in the backward pass
    check_budget(training, 100 * MIB, steps=4, least=0.5)
    assert peak_of(training.step) + 36 * MIB <= 1.1 * 100 * MIB  # had it kept them all


@full
@alone
def test_the_smallest_budget_is_real():
    load_libraries()
    training, growth = with_buffers(), watch_growth()
    least = training.smallest_budget()
    training.plan(least)
    training.run()
    assert 0.8 * least < growth() <= 1.1 * least


@full
@pytest.mark.parametrize("way", ["load", "load for another budget", "profile"])
def test_a_saved_policy_in_another_process(way, tmp_path):
    path = tmp_path / "policy.json"

    def follow():
        load_libraries()
        training, growth = with_buffers(), watch_growth()
        if way == "profile":
            training.plan(110 * MIB, profile=path)
        else:
            RecomputePolicy.load(path, training.model, None if way == "load" else 110 * MIB)
        training.run(3)
        assert growth() <= 1.1 * 110 * MIB

    alone(lambda: with_buffers().plan((110 if way == "load" else 140) * MIB).save(path))()
    alone(follow)()


@full
def test_a_profile_leaves_room_for_code_that_its_process_had_loaded(tmp_path):
    path = tmp_path / "policy.json"

    def follow():
        training, growth = Training(), watch_growth()
        training.plan(80 * MIB, profile=path)
        training.run()
        assert growth() <= 1.1 * 80 * MIB

    alone(lambda: (load_libraries(), Training().plan(80 * MIB).save(path)))()
    alone(follow)()


class Attention(nn.Module):
    """Its workspace is larger than what it keeps."""

    def __init__(self, cp):
        super().__init__()
        self.cp, self.up = cp, nn.Linear(16, 128)

    def forward(self, x):
        heads = self.up(x).view(1, len(x), 2, 64).transpose(1, 2)
        return x + self.cp.attention(heads, heads, heads)[0, 0, :, :16]


def check_attention(method, **options):
    load_libraries()
    cp = ContextParallel(8192 * dist.get_world_size(), window=16, method=method, **options)
    training = Training(3, 8192, lambda: Attention(cp))
    growth = watch_growth()
    least = training.smallest_budget()
    training.plan(least)  # when the workspace exists already
    training.run(1)
    assert 0.7 * least < growth() <= 1.1 * least


@on_torch_ranks(2)
def test_attentions_workspace_counts(_rank):
    check_attention("ulysses")


@full
@pytest.mark.parametrize("method", ["ring", "all_gather", "hybrid"])
@on_torch_ranks(4)
def test_the_workspace_of_every_method_counts(_rank, method):
    check_attention(method, **({"team_size": 2} if method == "hybrid" else {}))


@full
@on_torch_ranks(2)
def test_plans_share_one_workspace(_rank):
    plans = [ContextParallel(16384, window=16, method="ulysses") for _ in range(6)]
    heads, sizes = torch.randn(1, 2, 8192, 64), []
    for cp in plans:
        cp.attention(heads, heads, heads)
        ctypes.CDLL(None).malloc_trim(0)
        sizes.append(resident())
    assert sizes[-1] - sizes[0] < 2 * heads.nbytes


@full
@on_torch_ranks(2)
def test_shared_memory_counts(_rank):
    training, shared = Training(), weft.torch.alloc((8, MIB), torch.float32)
    training.model.register_forward_hook(lambda *_: [shared.fill_(1), None][1])
    check_budget(training, 110 * MIB)
