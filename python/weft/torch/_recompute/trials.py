"""The steps that planning runs: to take a profile, and to measure a plan's peak."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import nn

from weft.torch._recompute.accounting import make_profile
from weft.torch._recompute.actions import patches_for
from weft.torch._recompute.budget import charged
from weft.torch._recompute.layers import Part
from weft.torch._recompute.memory import Meter
from weft.torch._recompute.patches import Patch, attached
from weft.torch._recompute.profile import (
    Plan,
    Profile,
    in_other_micro_batches,
    worst_profile,
)
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.resident import Growth, file_bytes
from weft.torch._recompute.scaling import Measured
from weft.torch._recompute.snapshot import Snapshot
from weft.torch._recompute.swapping import Swapped
from weft.torch._recompute.tiling import tile_patches
from weft.torch._recompute.tracing import Trace
from weft.torch._recompute.transfers import Target

# A step that leaves this share of its peak behind is taken to be setting something up, as
# DistributedDataParallel's first two do, and is run again.
_WARM_UP_SHARE, _MOST_RUNS = 0.01, 3
# The files that a step reads in beyond this are taken to be data, not libraries.
_MOST_CODE_BYTES = 64 << 20


@dataclass
class Trials:
    """Runs steps that leave no trace. Every method is a collective."""

    model: nn.Module
    step: Callable[[], object]
    device: torch.device
    snapshot: Snapshot
    ranks: Ranks
    growth: Growth
    parts: list[Part]
    target: Target | None
    files_before: int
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

    def profile(self, tiled: list[str]) -> Profile:
        """With every layer recomputed, and swapped if it can be, so that it needs least memory."""
        layers = [part for part in self.parts if part.parent is None]
        for _ in range(_MOST_RUNS):
            trace = Trace(self.parts, Meter(self.device))
            patches: list[Patch] = [
                *tile_patches(self.model, tiled, trace.note_tiled),
                *trace.patches,
            ]
            if self.target:
                patches += (Swapped(name, module, self.target, False) for name, module, _ in layers)
            if self._run(trace.meter, [*patches, batch := Measured(self.model)]):
                break
        with self.ranks.checking():
            replaced, swaps = self.snapshot.replaced_buffers, self.target is not None
            profile = make_profile(self.model, self.parts, trace, replaced, swaps)
        profile = replace(profile, other_bytes=self.other_bytes, batch_elements=batch.elements)
        return worst_profile(profile, self.ranks)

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
