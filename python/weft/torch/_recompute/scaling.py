"""Keeping the budget on a batch that is larger than the one which was planned for.

No step can be run for such a batch, so the whole profile is scaled by its size. That overrates the
gradients, and so errs on the safe side.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from weft.torch._attention import scope
from weft.torch._recompute.actions import patches_for
from weft.torch._recompute.budget import format_bytes
from weft.torch._recompute.layers import Part
from weft.torch._recompute.patches import Patch, PolicyPatch, attached, suspended
from weft.torch._recompute.profile import Cost, Plan, Profile, Tiling, fastest_plan
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.tiling import candidates
from weft.torch._recompute.transfers import Speed

# Sizes are rounded up to this many steps a doubling, and each step is solved once.
_STEPS = 16
# It runs before the model's `forward` is looked up, so it can still replace that.
_CALL = "_call_impl"


def _elements(args: Any, kwargs: Any) -> int:
    """Of the largest argument; in a block, as on the rank that has the most tokens."""
    sizes = (each.numel() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
    own, plan = max(sizes, default=0), getattr(scope.entered(), "plan", None)
    return own * max(plan.tokens) // plan.own_tokens if plan and plan.own_tokens else own


class Measured(Patch):
    """Finds the size of a profile's batch."""

    method, elements = _CALL, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.elements = max(self.elements, _elements(args, kwargs))
        return self.__wrapped__(*args, **kwargs)


def _scaled(profile: Profile, factor: float) -> Profile:
    def more(size: int) -> int:
        return math.ceil(size * factor)

    modules = [
        replace(
            each,
            kept_bytes=math.floor(each.kept_bytes * factor),  # no less than its children's sum
            working_bytes=more(each.working_bytes),
            costs={
                action: Cost(more(cost.held_bytes), more(cost.nanoseconds), cost.products)
                for action, cost in each.costs.items()
            },
        )
        for each in profile.modules
    ]
    return replace(
        profile,
        full_peak_bytes=more(profile.full_peak_bytes),
        head_bytes=more(profile.head_bytes),
        modules=modules,
        other_bytes=more(profile.other_bytes),
    )


class Scaled(PolicyPatch):
    """On the whole model. For a larger batch it puts another plan in force during the call."""

    method, marker = _CALL, "_weft_scaled"

    def __init__(
        self, model: nn.Module, plan: Plan, profile: Profile, ranks: Ranks, speed: Speed | None
    ) -> None:
        super().__init__("", model)
        self._plan, self._profile, self._speed = plan, profile, speed
        self._ranks, self._alone = ranks.size, ranks.alone()
        self._plans: dict[int, tuple[Plan, Profile]] = {}

    def _warn(self, factor: float, reason: str) -> None:
        warnings.warn(
            f"auto_recompute: a batch is up to {factor:.2f} times as large as the one that was "
            f"planned for, and may exceed the budget of {format_bytes(self._plan.budget_bytes)}: "
            f"{reason}; plan on the largest batch",
            RuntimeWarning,
            stacklevel=2,
        )

    def _solve(self, factor: float) -> tuple[Plan, Profile]:
        old, profile, model = self._plan, _scaled(self._profile, factor), self.module
        arguments = old.budget_bytes, old.in_flight, old.correction_bytes, self._alone, self._speed
        plan = replace(fastest_plan(profile, *arguments), swap_to=old.swap_to)
        if plan.predicted_peak_bytes > plan.budget_bytes:
            self._warn(factor, "it gets the smallest plan, with every head and MLP tiled")
            parts = [Part(m.name, model.get_submodule(m.name), m.parent) for m in profile.modules]
            heads, mlps = candidates(model, parts)
            profile = replace(profile, tiled=dict.fromkeys(heads + mlps, Tiling(0, 0, 0)))
        return plan, profile

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        factor = _elements(args, kwargs) / self._profile.batch_elements
        if factor <= 1 or factor * self._plan.predicted_peak_bytes <= self._plan.budget_bytes:
            return forward(*args, **kwargs)
        factor = 2 ** ((step := math.ceil(_STEPS * math.log2(factor))) / _STEPS)
        # Ranks whose layers communicate need one plan, and only those of a block have one batch.
        block = scope.entered()
        if self._ranks > (block.plan.group.size if block else 1):
            self._warn(factor, "its ranks cannot agree on another plan here")
            return forward(*args, **kwargs)
        if step not in self._plans:
            self._plans[step] = self._solve(factor)
        with suspended(self.module), attached(patches_for(self.module, *self._plans[step])):
            return forward(*args, **kwargs)
