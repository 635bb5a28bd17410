"""Profile, solve, agree, apply and measure."""

from __future__ import annotations

import itertools
import math
import numbers
import struct
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from weft.torch._groups import AnyGroup
from weft.torch._recompute import files
from weft.torch._recompute.accounting import make_profile
from weft.torch._recompute.agreed_budget import Budget, agree_on_budget
from weft.torch._recompute.budget import charged, parse_budget
from weft.torch._recompute.checkpointing import Patch, attached, replacing_policy
from weft.torch._recompute.layers import Part, check_model, find_parts
from weft.torch._recompute.memory import Meter
from weft.torch._recompute.policy import RecomputePolicy, device_of, patches_for
from weft.torch._recompute.profile import (
    Plan,
    Profile,
    fastest_plan,
    full_plan,
    in_other_micro_batches,
    too_small,
    worst_profile,
)
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.resident import Growth, code_bytes_to_come, file_bytes
from weft.torch._recompute.snapshot import Snapshot
from weft.torch._recompute.tracing import Trace

# Plans to try, before falling back on the smallest.
_ATTEMPTS = 4
# A step that leaves this share of its peak behind is taken to be setting something up, as
# DistributedDataParallel's first two do, and is run again.
_WARM_UP_SHARE, _MOST_RUNS = 0.01, 3
# A saved profile whose prediction is off by this factor is of another batch.
_STALE = 1.1
# Resident memory differs from run to run, and the smallest budget that an error names must work.
_SPREAD_SHARE, _SPREAD_BYTES = 0.01, 4 << 20
# The files that a step reads in beyond this are taken to be data, not libraries.
_MOST_CODE_BYTES = 64 << 20
# A smaller budget might go to code alone.
_LEAST_BUDGET_WITH_CODE = 32 << 20


@dataclass
class _Trials:
    """Runs steps that leave no trace. Every method is a collective."""

    model: nn.Module
    step: Callable[[], object]
    device: torch.device
    snapshot: Snapshot
    ranks: Ranks
    growth: Growth
    files_before: int = field(default_factory=file_bytes)  # the snapshot has read mapped weights in
    other_bytes: int = 0  # what the last step had resident beside its tensors, on this rank
    code_bytes: int = 0  # the most that a rank has loaded

    def _step(self) -> None:
        self.step()
        self.snapshot.drop_new_gradients()

    def _run(self, meter: Meter, patches: Iterable[Patch]) -> bool:
        """Returns whether the step was past its warm-up on all ranks."""
        with self.ranks.together():
            try:
                with attached(patches), self.growth.under_lowest_limit(), meter.running():
                    self.growth.measure(self._step)
            finally:
                self.snapshot.restore()
        tensor_peak = max(meter.peaks.values())
        self.other_bytes = self.growth.other_bytes(tensor_peak, meter.live)
        loaded = max(self.ranks.gather(file_bytes() - self.files_before))
        self.code_bytes = min(max(0, loaded), _MOST_CODE_BYTES)
        return all(self.ranks.gather(meter.live <= _WARM_UP_SHARE * tensor_peak))

    def profile(self, parts: list[Part]) -> Profile:
        for _ in range(_MOST_RUNS):
            trace = Trace(parts, Meter(self.device))
            if self._run(trace.meter, trace.patches):
                break
        with self.ranks.checking():
            profile = make_profile(self.model, parts, trace, self.snapshot.replaced_buffers)
        return worst_profile(replace(profile, other_bytes=self.other_bytes), self.ranks)

    def peak(self, plan: Plan, profile: Profile) -> int:
        """The highest among the ranks."""
        others = in_other_micro_batches(plan.in_flight, plan.held_bytes)
        for _ in range(_MOST_RUNS):
            meter = Meter(self.device)
            is_steady = self._run(meter, patches_for(self.model, plan, profile))
            tensors = max(meter.peaks.values()) + others
            own = tensors + charged(self.other_bytes, tensors, self.ranks.threads)
            peak = max(self.ranks.gather(own))
            if is_steady or peak <= plan.budget_bytes:
                break
        return peak


def _fit(
    trials: _Trials, parts: list[Part], saved: Profile | None, budget: Budget, in_flight: float
) -> RecomputePolicy:
    ranks, (wanted, most) = trials.ranks, budget
    profile = worst_profile(saved, ranks) if saved else trials.profile(parts)
    peaks: dict[object, int] = {}

    def measure(plan: Plan) -> int:
        if (actions := tuple(plan.actions.items())) not in peaks:
            peaks[actions] = trials.peak(plan, profile)
        return peaks[actions]

    def adopt(plan: Plan, predicted: int) -> RecomputePolicy:
        plan = replace(
            plan,
            budget_bytes=budget.for_peak(predicted),
            predicted_peak_bytes=predicted,
            correction_bytes=max(plan.correction_bytes, code_bytes()),
        )
        policy = RecomputePolicy(trials.model, plan, profile, measure(plan))
        return policy._limit_heap(trials.model, trials.growth)

    def code_bytes() -> int:
        """Library code gets room if there is any. Linux can drop it, so it fails no budget."""
        return 0 if wanted < _LEAST_BUDGET_WITH_CODE else trials.code_bytes

    if saved:  # so that the first trial does not break the budget
        trials.code_bytes = max(ranks.gather(code_bytes_to_come()))
    correction = code_bytes()
    for attempt in range(_ATTEMPTS):
        plan = fastest_plan(profile, wanted, in_flight, correction, ranks)
        if (predicted := plan.predicted_peak_bytes) > wanted:
            break
        if (peak := measure(plan) + code_bytes()) <= wanted:
            return adopt(plan, max(peak, predicted))
        if saved and measure(plan) > _STALE * predicted:
            return _fit(trials, parts, None, budget, in_flight)
        # Correct by a growing multiple of the miss, in case a tighter plan misses by more.
        correction += (peak - predicted) << attempt

    # Measurements have the last word, so that the budget which the error names does work.
    smallest = replace(fastest_plan(profile, 0, in_flight, 0, ranks), budget_bytes=most)
    last_resorts = (smallest, full_plan(profile, most, in_flight, 0, ranks))
    for limit, plan in itertools.product(budget, last_resorts):
        if measure(plan) <= limit:
            return adopt(plan, measure(plan))
    least = min(map(measure, last_resorts))
    if any(ranks.gather(charged(trials.other_bytes, least, ranks.threads))):
        least += int(_SPREAD_SHARE * least) + _SPREAD_BYTES + trials.code_bytes
    raise too_small(ranks, most, least)


def _saved_profile(source: RecomputePolicy | files.AnyPath, model: nn.Module) -> Profile:
    if isinstance(source, RecomputePolicy):
        profile, name = source._profile, "the policy"
    else:
        profile, name = files.read(source)[1], str(source)
    files.check_is_for(model, profile, name)
    return profile


def _most_in_flight(own: float, ranks: Ranks) -> float:
    """Positive doubles are in the order of their bits."""
    (bits,) = struct.unpack("q", struct.pack("d", own))
    return float(struct.unpack("d", struct.pack("q", max(ranks.gather(bits))))[0])


def auto_recompute(
    model: nn.Module,
    step: Callable[[], object],
    budget: float | str,
    group: AnyGroup = None,
    *,
    profile: RecomputePolicy | files.AnyPath | None = None,
    in_flight: float = 1,
    layers: Iterable[nn.Module] | None = None,
) -> RecomputePolicy:
    """Makes `model` recompute what is cheapest to, so that `step` stays within `budget`.

    `step` runs one forward and backward pass. The budget is how far the process's memory may grow
    in it: bytes, text such as "2GiB", or "auto" for what the optimizer will leave free. This calls
    `step` twice or more, and then restores the model's state and the random state.

    It is a collective of the ranks that share these layers: `group`, or a mesh of all their axes.
    `profile` is an earlier policy or its file, and saves profiling. `in_flight` is how many
    micro-batches like `step`'s are held at once. `layers` overrides which modules are layers.
    """
    ranks = Ranks("auto_recompute", group)
    with ExitStack() as stack:
        with ranks.checking():
            check_model(model)
            if not callable(step):
                raise ValueError(f"step is a {type(step).__name__}, but must be a function")
            if not isinstance(in_flight, numbers.Real) or not 1 <= float(in_flight) < math.inf:
                raise ValueError(f"in_flight is {in_flight!r}, but must be a number from 1 up")
            own_budget = parse_budget(budget)
            device = device_of(model)
            saved = None if profile is None else _saved_profile(profile, model)
            if saved and layers is None:
                names = (each.name for each in saved.modules if each.parent is None)
                layers = map(model.get_submodule, names)
            parts = find_parts(model, layers)
            stack.enter_context(replacing_policy(model))
            growth = Growth(device)
            snapshot = Snapshot(model, device, stack.enter_context(tempfile.TemporaryFile()))
        ranks.check_same("whether they pass a profile", saved is None)
        return _fit(
            _Trials(model, step, device, snapshot, ranks, growth),
            parts,
            saved,
            agree_on_budget(own_budget, model, device, ranks),
            _most_in_flight(in_flight, ranks),
        )
