"""Finding the plan whose measured peak fits a budget."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from weft.torch._recompute.agreed_budget import Budget
from weft.torch._recompute.budget import charged
from weft.torch._recompute.policy import RecomputePolicy
from weft.torch._recompute.profile import (
    Plan,
    Profile,
    fastest_plan,
    full_plan,
    too_small,
    worst_profile,
)
from weft.torch._recompute.resident import code_bytes_to_come
from weft.torch._recompute.tiling import candidates
from weft.torch._recompute.transfers import Speed
from weft.torch._recompute.trials import Trials

# Plans to try, before falling back on the smallest.
_ATTEMPTS = 4
# A saved profile whose prediction is off by this factor is of another batch.
_STALE = 1.1
# Resident memory differs from run to run, and the smallest budget that an error names must work.
_SPREAD_SHARE, _SPREAD_BYTES = 0.01, 4 << 20
# A smaller budget might go to code alone.
_LEAST_BUDGET_WITH_CODE = 32 << 20


class _Stale(Exception):
    """The saved profile is of another batch."""


@dataclass
class Request:
    trials: Trials
    budget: Budget
    in_flight: float
    speed: Speed | None
    tiles_heads: bool  # whatever the budget


class _Search:
    """Among the plans of one profile. Every method is a collective."""

    def __init__(self, request: Request, profile: Profile, is_saved: bool) -> None:
        self._request, self._profile, self._is_saved = request, profile, is_saved
        self._trials, self._budget = request.trials, request.budget
        self._peaks: dict[object, int] = {}

    def _fastest(self, budget: int, correction: int) -> Plan:
        request, trials = self._request, self._trials
        arguments = budget, request.in_flight, correction, trials.ranks, request.speed
        return replace(
            fastest_plan(self._profile, *arguments),
            swap_to=trials.target.name if trials.target else None,
        )

    def _measure(self, plan: Plan) -> int:
        if (key := (*plan.actions.items(), *plan.swapped)) not in self._peaks:
            self._peaks[key] = self._trials.peak(plan, self._profile)
        return self._peaks[key]

    def _code_bytes(self) -> int:
        """Library code gets room if there is any. Linux can drop it, so it fails no budget."""
        return 0 if self._budget.wanted < _LEAST_BUDGET_WITH_CODE else self._trials.code_bytes

    def _adopt(self, plan: Plan, predicted: int) -> RecomputePolicy:
        plan = replace(
            plan,
            budget_bytes=self._budget.for_peak(predicted),
            predicted_peak_bytes=predicted,
            correction_bytes=max(plan.correction_bytes, self._code_bytes()),
        )
        policy = RecomputePolicy(self._trials.model, plan, self._profile, self._measure(plan))
        return policy._limit_heap(self._trials.model, self._trials.growth)

    def by_prediction(self) -> RecomputePolicy | None:
        wanted, correction = self._budget.wanted, self._code_bytes()
        for attempt in range(_ATTEMPTS):
            plan = self._fastest(wanted, correction)
            if (predicted := plan.predicted_peak_bytes) > wanted:
                break
            if (peak := self._measure(plan) + self._code_bytes()) <= wanted:
                return self._adopt(plan, max(peak, predicted))
            if self._is_saved and self._measure(plan) > _STALE * predicted:
                raise _Stale
            # Correct by a growing multiple of the miss, in case a tighter plan misses by more.
            correction += (peak - predicted) << attempt
        return None

    def _last_resorts(self) -> list[Plan]:
        most, request = self._budget.most, self._request
        smallest = replace(self._fastest(0, 0), budget_bytes=most)
        full = full_plan(self._profile, most, request.in_flight, 0, self._trials.ranks)
        return [smallest] if smallest.swapped else [smallest, full]

    def is_near(self) -> bool:
        """Whether the smallest plan is worth a step, which may break the budget."""
        return self._fastest(0, 0).predicted_peak_bytes <= _STALE * self._budget.most

    def by_measurement(self) -> RecomputePolicy | None:
        """Measurements have the last word, so that the budget which the error names does work."""
        for limit, plan in itertools.product(self._budget, self._last_resorts()):
            if self._measure(plan) <= limit:
                return self._adopt(plan, self._measure(plan))
        return None

    def least_budget(self) -> int:
        trials, least = self._trials, min(map(self._measure, self._last_resorts()))
        if any(trials.ranks.gather(charged(trials.other_bytes, least, trials.ranks.threads))):
            least += int(_SPREAD_SHARE * least) + _SPREAD_BYTES + trials.code_bytes
        return least


def _profiles(request: Request, saved: Profile | None) -> Iterator[tuple[Profile, bool]]:
    """From the least tiled to the most, each with whether it is the last.

    The most tiled is taken first. It needs least memory, and shows which others cannot fit.
    """
    trials = request.trials
    heads, mlps = candidates(trials.model, trials.parts)
    first = saved or trials.profile(heads + mlps)
    tried = [set(first.tiled)]
    for level in [set(heads)] if request.tiles_heads else [set(), set(heads)]:
        whole = [each for name, each in first.tiled.items() if name not in level]
        may_fit = all(each.untiled_peak_bytes <= request.budget.most for each in whole)
        if may_fit and (tiled := level & first.tiled.keys()) not in tried:
            tried.append(tiled)
            yield trials.profile(sorted(tiled)), False
    can_tile_more = bool(heads + mlps) and first.tiled.keys().isdisjoint(mlps)
    yield first, saved is None or not can_tile_more
    yield from _profiles(request, None)


def fit(request: Request, saved: Profile | None) -> RecomputePolicy:
    """A collective."""
    trials = request.trials
    if saved:
        saved = worst_profile(saved, trials.ranks)
        # So that the first trial does not break the budget.
        trials.code_bytes = max(trials.ranks.gather(code_bytes_to_come()))
    for profile, is_last in _profiles(request, saved):
        search = _Search(request, profile, profile is saved)
        try:
            policy = search.by_prediction()
        except _Stale:
            return fit(request, None)
        if policy is None and (is_last or search.is_near()):
            policy = search.by_measurement()
        if policy:
            return policy
        if is_last:
            break
    raise too_small(trials.ranks, request.budget.most, search.least_budget())
