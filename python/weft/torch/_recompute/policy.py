"""A plan that has been applied to a model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from weft.torch._groups import AnyGroup
from weft.torch._recompute import files
from weft.torch._recompute.actions import device_of, patches_for, slowest_speed
from weft.torch._recompute.agreed_budget import agree_on_budget
from weft.torch._recompute.budget import format_bytes, parse_budget
from weft.torch._recompute.layers import check_model
from weft.torch._recompute.patches import replacing_policy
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
from weft.torch._recompute.scaling import Scaled
from weft.torch._recompute.swapping import SWAP
from weft.torch._recompute.tiling import TILE
from weft.torch._recompute.transfers import Speed, Target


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

    def _scale(self, model: nn.Module, ranks: Ranks, speed: Speed | None) -> RecomputePolicy:
        """Makes the policy follow batches that are larger than the profile's."""
        if self._profile.batch_elements:
            self._patches.append(Scaled(model, self._plan, self._profile, ranks, speed))
            self._patches[-1].attach()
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
        speed = slowest_speed(target, ranks)
        if budget is not None:
            profile = worst_profile(profile, ranks)
            wanted, most = agreed = agree_on_budget(own_budget, model, device, ranks)
            plan = fastest_plan(
                profile, wanted, plan.in_flight, plan.correction_bytes, ranks, speed
            )
            if plan.predicted_peak_bytes > most:
                raise too_small(ranks, most, plan.predicted_peak_bytes)
            plan = replace(plan, budget_bytes=agreed.for_peak(plan.predicted_peak_bytes))
        with replacing_policy(model):
            policy = cls(
                model, replace(plan, swap_to=target.name if target else None), profile, None
            )
            return policy._scale(model, ranks, speed)._limit_heap(model, growth)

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
