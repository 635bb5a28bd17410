"""The action `swap`, to files."""

import itertools
import os
import random
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from budgets import smallest_budget
from peaks import alone, outcome
from ranks import die, on_torch_ranks, run_ranks, wait_until
from torch import nn

import weft
from weft.torch import ContextParallel, auto_recompute
from weft.torch._recompute import swapping, transfers
from weft.torch._recompute.patches import attached
from weft.torch._recompute.profile import Cost, ModuleProfile, Profile, extra_seconds, fastest_plan
from weft.torch._recompute.ranks import Ranks


class Block(nn.Module):
    def __init__(self, activation=nn.GELU):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.activation = nn.Sequential(activation(), nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return x + self.out(self.activation(mixed))


def training(layers=24, **options):
    model, x = nn.Sequential(*(Block(**options) for _ in range(layers))), torch.randn(4, 512, 32)
    return model, lambda: model(x).square().mean().backward()


def swapped(model, folder):
    target = transfers.Target(folder, torch.device("cpu"))
    return attached(swapping.Swapped(name, layer, target) for name, layer in model.named_children())


def open_files(folder):
    links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return [each for each in links if each.startswith(f"{folder}/")]


@alone
def test_it_fits_a_budget_that_recomputing_cannot_and_keeps_the_bits(tmp_path):
    model, step = training()
    _, want = outcome(model, step)
    budget = 2 * smallest_budget(model, step) // 3
    policy = auto_recompute(model, step, budget, swap_to=tmp_path)
    peak, got = outcome(model, step)
    assert "swap" in policy.actions.values() and got == want
    assert peak <= policy.measured_peak_bytes <= budget
    assert not open_files(tmp_path) and not list(tmp_path.iterdir())
    assert not auto_recompute(model, step, "1GiB", swap_to=tmp_path).actions


@pytest.mark.parametrize("activation", [nn.GELU, nn.RReLU])
@alone
def test_a_kept_layer_swaps_and_serves_several_backward_passes(activation, tmp_path):
    """RReLU saves its noise before it has drawn it."""
    model, _ = training(4, activation=activation)
    x = torch.randn(2, 128, 32)

    def step():
        first, second = (model(each).square().mean() for each in (x, 2 * x))
        first.backward(retain_graph=True)
        (first + second).backward()

    none, want = outcome(model, step)
    with swapped(model, tmp_path):
        peak, got = outcome(model, step)
    assert got == want and peak < none / 2


@alone
def test_tensors_are_fetched_a_layer_ahead(tmp_path, monkeypatch):
    (model, step), events, load = training(4), [], transfers._InFile.load
    monkeypatch.setattr(transfers._InFile, "load", lambda *a: (events.append("load"), load(*a))[1])
    for name, layer in model.named_children():
        layer.qkv.weight.register_hook(lambda _, name=name: events.append(name))
    with swapped(model, tmp_path):
        step()
    assert events == ["load", "3", "load", "2", "load", "1", "0"]


@alone
def test_a_change_in_place_is_an_error_as_without_swapping(tmp_path):
    model, x = training(3)[0], torch.randn(2, 128, 32)
    with swapped(model, tmp_path):
        loss = model(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="0 saved .* modified by an inplace operation"):
        loss.backward()


@alone
def test_a_full_disk_and_other_bad_places(tmp_path):
    model, step = training(4)
    (tmp_path / "file").touch()
    for place, message in [
        ("host", "the model is on the CPU"),
        *(
            (each, "must be 'host', a folder that exists")
            for each in ("cpu", "", 1, tmp_path / "file")
        ),
    ]:
        with pytest.raises(weft.InvalidArgumentError, match=f"swap_to is .*{message}"):
            auto_recompute(model, step, "1GiB", swap_to=place)
    _, want = outcome(model, step)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with swapped(model, tmp_path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with pytest.raises(
            weft.ResourceError, match=f"swap: cannot keep .* MiB in {tmp_path}: File"
        ):
            step()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert outcome(model, step)[1] == want


def test_a_killed_job_leaves_no_file(tmp_path):
    def rank_main(rank):
        if rank == 0:
            torch.set_num_threads(1)
            model, _ = training(4)
            with swapped(model, tmp_path / "swap"):
                loss = model(torch.randn(2, 128, 32))
            assert loss.requires_grad and len(open_files(tmp_path / "swap")) == 4
            (tmp_path / "dying").touch()
            die()
        wait_until((tmp_path / "dying").exists)

    (tmp_path / "swap").mkdir()
    run_ranks(2, rank_main)
    assert not list((tmp_path / "swap").iterdir())


@on_torch_ranks(2)
def test_ranks_swap_to_their_own_folders(rank, tmp_path):
    (folder := tmp_path / str(rank)).mkdir()
    model, cp = training()[0], ContextParallel(1001)
    x = cp.shard(torch.randn(4, 1001, 32), 1)

    def step():
        with cp:
            loss = model(x).square().sum()
        loss.backward()

    _, want = outcome(model, step)
    policy = auto_recompute(model, step, 2 * smallest_budget(model, step) // 3, swap_to=folder)
    assert "swap" in policy.actions.values() and outcome(model, step)[1] == want
    with pytest.raises(weft.MismatchError, match="whether they swap"):
        auto_recompute(model, step, "1GiB", swap_to=folder if rank else None)


def random_profile(rng):
    def layer(name):
        kept, held = rng.randrange(40, 100), sorted(rng.sample(range(1, 40), 2))
        times = sorted(rng.sample(range(10**6, 10**7), 2), reverse=True)
        costs = dict(
            zip(("recompute", "keep_attention"), map(Cost, held, times, (0, 0)), strict=True)
        )
        return ModuleProfile(name, "Block", None, kept, kept + rng.randrange(30), costs)

    return Profile({}, [], 10**6, rng.randrange(100), [layer(str(i)) for i in range(4)])


def every_plan(profile, speed):
    """The peak and the nanoseconds of each, by the model that docs/recompute.md gives."""
    options = list(itertools.product((None, "recompute", "keep_attention"), (False, True)))
    for plan in itertools.product(options, repeat=len(profile.modules)):
        held = peak = in_transit = time = 0
        for layer, (action, swaps) in zip(profile.modules, plan, strict=True):
            cost = layer.costs.get(action, Cost(layer.kept_bytes, 0, 0))
            peak, time = max(peak, held + layer.working_bytes), time + cost.nanoseconds
            if swaps:
                in_transit = max(in_transit, cost.held_bytes)
                time += 500_000 + speed.wait(cost.held_bytes, layer.costs["recompute"].nanoseconds)
            else:
                held += cost.held_bytes
        yield max(peak, held + profile.head_bytes) + in_transit, time


@alone
def test_plans_are_the_fastest_by_brute_force():
    rng, ranks, swaps = random.Random(0), Ranks("test", None), 0
    for _ in range(40):
        profile = random_profile(rng)
        speed = transfers.Speed(rng.randrange(10**3, 5 * 10**5) << 20, rng.random() < 0.5)
        plans = list(every_plan(profile, speed))
        least = min(plans)[0]
        for budget in (0, least, *rng.sample(range(least, least + 250), 4)):
            plan = fastest_plan(profile, budget, 1, 0, ranks, speed)
            fastest = min(time for peak, time in plans if peak <= max(budget, least))
            assert plan.predicted_peak_bytes <= max(budget, least)
            assert extra_seconds(plan, profile) == pytest.approx(fastest / 1e9)
            swaps += replace(plan, swapped={}) != plan
    assert 40 < swaps < 220
