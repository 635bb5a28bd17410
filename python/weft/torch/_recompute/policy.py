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
from weft.torch._recompute.checkpointing import Recomputed, replacing_policy
from weft.torch._recompute.layers import check_model
from weft.torch._recompute.profile import (
    Plan,
    Profile,
    extra_seconds,
    fastest_plan,
    too_small,
    worst_profile,
)
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.resident import Growth, code_bytes_to_come


def device_of(model: nn.Module) -> torch.device:
    """The accelerator, if the model is partly on one."""
    devices = {each.device for each in model.parameters()} - {torch.device("cpu")}
    if len(devices) > 1 or torch.device("meta") in devices:
        names = ", ".join(sorted(map(str, devices)))
        raise ValueError(f"the model is on {names}, but must be on one real device")
    return next(iter(devices), torch.device("cpu"))


def patches_for(model: nn.Module, plan: Plan, profile: Profile) -> Iterator[Recomputed]:
    splits = (name.rpartition(".") for name in profile.changing_buffers)
    changing = [(model.get_submodule(owner), name) for owner, _, name in splits]
    for each in profile.modules:
        if action := plan.actions.get(each.name):
            module = model.get_submodule(each.name)
            inside = set(module.modules())
            own = [(owner, name) for owner, name in changing if owner in inside]
            yield Recomputed(each.name, module, action, each.costs[action].products, own)


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    text = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"{{{text}}}" if numbers[1:] else text


class RecomputePolicy:
    """Which of a model's modules are recomputed. `auto_recompute` and `load` make and apply one."""

    def __init__(
        self, model: nn.Module, plan: Plan, profile: Profile, measured_peak_bytes: int | None
    ) -> None:
        self._plan, self._profile = plan, profile
        self.budget_bytes = plan.budget_bytes
        """The smallest among the ranks."""
        self.predicted_peak_bytes = plan.predicted_peak_bytes
        self.measured_peak_bytes = measured_peak_bytes
        """The highest among the ranks, or None if the policy was loaded."""
        self.actions = dict(plan.actions)
        """By the module's name. Modules outside these keep their activations."""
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
        for patch in self._patches:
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
    ) -> RecomputePolicy:
        """A collective that applies a saved policy, or plans for `budget` from the saved profile.

        It runs no step, so it cannot notice a larger batch. `auto_recompute(profile=path)` does.
        """
        ranks = Ranks("RecomputePolicy.load", group)
        with ranks.checking():
            check_model(model)
            device = device_of(model)
            plan, profile = files.read(path)
            files.check_is_for(model, profile, path)
            own_budget = plan.budget_bytes if budget is None else parse_budget(budget)
            growth = Growth(device)
        ranks.check_same("their saved plans", (plan, budget is None))
        if budget is not None:
            profile = worst_profile(profile, ranks)
            wanted, most = agreed = agree_on_budget(own_budget, model, device, ranks)
            plan = fastest_plan(profile, wanted, plan.in_flight, plan.correction_bytes, ranks)
            if plan.predicted_peak_bytes > most:
                raise too_small(ranks, most, plan.predicted_peak_bytes)
            plan = replace(plan, budget_bytes=agreed.for_peak(plan.predicted_peak_bytes))
        with replacing_policy(model):
            return cls(model, plan, profile, None)._limit_heap(model, growth)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """One for the modules that differ only in the number of their layer."""
        alike = defaultdict(list)
        layer = ""
        for module in self._profile.modules:
            layer = module.name if module.parent is None else layer
            if action := self._plan.actions.get(module.name):
                stem = layer.rstrip("0123456789")
                cost = module.costs[action]
                alike[stem, module.name.removeprefix(layer), action].append(
                    (
                        layer.removeprefix(stem),
                        module.kept_bytes - cost.held_bytes,
                        cost.nanoseconds,
                    )
                )
        for (stem, rest, action), members in alike.items():
            numbers, saved, nanoseconds = zip(*members, strict=True)
            name = stem + _ranges([int(number) for number in numbers if number]) + rest
            yield name, action, format_bytes(max(0, sum(saved))), f"{sum(nanoseconds) / 1e6:.1f} ms"

    def __str__(self) -> str:
        rows = [
            ("Module", "Action", "Saves", "Extra time"),
            *self._rows(),
            ("all others" if self._plan.actions else "all", "keep", "", ""),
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
