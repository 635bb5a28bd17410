"""A plan that has been applied to a model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from weft.torch._groups import AnyGroup
from weft.torch._recompute import files
from weft.torch._recompute.agreed_budget import agree_on_budget
from weft.torch._recompute.budget import format_bytes, parse_budget
from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.layers import check_model
from weft.torch._recompute.patches import PolicyPatch, replacing_policy
from weft.torch._recompute.profile import (
    ModuleProfile,
    Plan,
    Profile,
    extra_seconds,
    fastest_plan,
    too_small,
    worst_profile,
)
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.resident import Growth, code_bytes_to_come
from weft.torch._recompute.swapping import SWAP, Swapped
from weft.torch._recompute.tiling import TILE, tile_patches
from weft.torch._recompute.transfers import Speed, Target


def device_of(model: nn.Module) -> torch.device:
    """The accelerator, if the model is partly on one."""
    devices = {each.device for each in model.parameters()} - {torch.device("cpu")}
    if len(devices) > 1 or torch.device("meta") in devices:
        names = ", ".join(sorted(map(str, devices)))
        raise ValueError(f"the model is on {names}, but must be on one real device")
    return next(iter(devices), torch.device("cpu"))


def patches_for(model: nn.Module, plan: Plan, profile: Profile) -> Iterator[PolicyPatch]:
    """The innermost come first."""
    yield from tile_patches(model, profile.tiled)
    splits = (name.rpartition(".") for name in profile.changing_buffers)
    changing = [(model.get_submodule(owner), name) for owner, _, name in splits]
    for each in profile.modules:
        if action := plan.actions.get(each.name):
            module = model.get_submodule(each.name)
            inside = set(module.modules())
            own = [(owner, name) for owner, name in changing if owner in inside]
            yield Recomputed(each.name, module, action, each.costs[action].products, own)
    if plan.swapped:
        target = Target(plan.swap_to, device_of(model))
        yield from (Swapped(name, model.get_submodule(name), target) for name in plan.swapped)


def slowest_speed(target: Target | None, ranks: Ranks) -> Speed | None:
    """A collective."""
    ranks.check_same("whether they swap", target is None)
    if target is None:
        return None
    with ranks.together():
        own = target.measure()
    return own._replace(nanoseconds_a_mib=max(ranks.gather(own.nanoseconds_a_mib)))


def swapping_to(plan: Plan, target: Target | None) -> Plan:
    """Each rank may have a folder of its own."""
    return replace(plan, swap_to=target.name if target and plan.swapped else None)


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"{{{text}}}" if numbers[1:] else text


class RecomputePolicy:
    """How a model's modules save memory. `auto_recompute` and `load` make and apply one."""

    def __init__(
        self, model: nn.Module, plan: Plan, profile: Profile, measured_peak_bytes: int | None
    ) -> None:
        self._plan, self._profile = plan, profile
        self.budget_bytes = plan.budget_bytes
        """The smallest among the ranks."""
        self.predicted_peak_bytes = plan.predicted_peak_bytes
        self.measured_peak_bytes = measured_peak_bytes
        """The highest among the ranks, or None if the policy was loaded."""
        self.actions = (
            plan.actions | dict.fromkeys(profile.tiled, TILE) | dict.fromkeys(plan.swapped, SWAP)
        )
        """By the module's name. Modules outside these keep their activations. A layer that is
        swapped may be recomputed too, as the policy's text shows."""
        self.extra_seconds = extra_seconds(plan, profile)
        """Predicted, for one step."""
        self._patches = list(patches_for(model, plan, profile))
        for patch in self._patches:
            patch.attach()
        self._growth: Growth | None = None

    def _limit_heap(self, model: nn.Module, growth: Growth) -> RecomputePolicy:
        """Leaves room for what is not a tensor, since that comes without warning."""
        others = self._profile.other_bytes + max(self._plan.correction_bytes, code_bytes_to_come())
        growth.limit(model, self.budget_bytes - others)
        self._growth = growth
        return self

    def remove(self) -> None:
        """Makes the model keep all activations again, and the allocator its freed memory."""
        if self._growth:
            self._growth.lift_limit()
        for patch in reversed(self._patches):
            patch.detach()

    def save(self, path: files.AnyPath) -> None:
        """Writes the policy and its profile as JSON. It is not a collective."""
        files.write(path, self._plan, self._profile)

    @classmethod
    def load(
        cls,
        path: files.AnyPath,
        model: nn.Module,
        budget: float | str | None = None,
        group: AnyGroup = None,
        *,
        swap_to: files.AnyPath | None = None,
    ) -> RecomputePolicy:
        """A collective that applies a saved policy, or plans for `budget` from the saved profile.

        It runs no step, so it cannot notice a larger batch. `auto_recompute(profile=path)` does.
        `swap_to` replaces the saved one.
        """
        ranks = Ranks("RecomputePolicy.load", group)
        with ranks.checking():
            check_model(model)
            device = device_of(model)
            plan, profile = files.read(path)
            files.check_is_for(model, profile, path)
            own_budget = plan.budget_bytes if budget is None else parse_budget(budget)
            swap_to = plan.swap_to if swap_to is None else swap_to
            target = None if swap_to is None else Target(swap_to, device)
            growth = Growth(device)
        common = replace(plan, swap_to=None), list(profile.tiled), budget is None
        ranks.check_same("their saved plans", common)
        if budget is not None:
            profile = worst_profile(profile, ranks)
            wanted, most = agreed = agree_on_budget(own_budget, model, device, ranks)
            speed = slowest_speed(target, ranks)
            plan = fastest_plan(
                profile, wanted, plan.in_flight, plan.correction_bytes, ranks, speed
            )
            if plan.predicted_peak_bytes > most:
                raise too_small(ranks, most, plan.predicted_peak_bytes)
            plan = replace(plan, budget_bytes=agreed.for_peak(plan.predicted_peak_bytes))
        with replacing_policy(model):
            return cls(model, swapping_to(plan, target), profile, None)._limit_heap(model, growth)

    def _effects(self, name: str, module: ModuleProfile | None) -> Iterator[tuple[str, int, int]]:
        """Each action on a module, with the bytes that it saves and its nanoseconds."""
        if tiling := self._profile.tiled.get(name):
            yield TILE, tiling.saved_bytes, tiling.nanoseconds
        if module and (action := self._plan.actions.get(name)):
            cost = module.costs[action]
            yield action, module.kept_bytes - cost.held_bytes, cost.nanoseconds
        if swapped := self._plan.swapped.get(name):
            yield SWAP, swapped.held_bytes, swapped.nanoseconds

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """One for the modules that differ only in the number of their layer."""
        modules = {each.name: each for each in self._profile.modules}
        alike = defaultdict(list)
        layer = ""
        for name in modules | self._profile.tiled:
            module = modules.get(name)
            layer = name if module is None or module.parent is None else layer
            stem = layer.rstrip("0123456789")
            for action, *figures in self._effects(name, module):
                key = stem, name.removeprefix(layer), action
                alike[key].append((layer.removeprefix(stem), *figures))
        for (stem, rest, action), members in alike.items():
            numbers, saved, nanoseconds = zip(*members, strict=True)
            name = stem + _ranges([int(number) for number in numbers if number]) + rest
            yield name, action, format_bytes(max(0, sum(saved))), f"{sum(nanoseconds) / 1e6:.1f} ms"

    def __str__(self) -> str:
        rows = [
            ("Module", "Action", "Saves", "Extra time"),
            *self._rows(),
            ("all others" if self.actions else "all", "keep", "", ""),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map("{:{}{}}".format, row, "<<>>", widths)).rstrip() for row in rows]
        measured = (
            ""
            if self.measured_peak_bytes is None
            else f", measured {format_bytes(self.measured_peak_bytes)}"
        )
        return "\n".join(lines) + (
            f"\nBudget {format_bytes(self.budget_bytes)}, predicted peak "
            f"{format_bytes(self.predicted_peak_bytes)}{measured}, "
            f"extra time {1e3 * self.extra_seconds:.1f} ms a step"
        )

    __repr__ = __str__
