"""From a plan to the patches that carry its actions out."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.patches import PolicyPatch
from weft.torch._recompute.profile import (
    Plan,
    Profile,
)
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.swapping import Swapped
from weft.torch._recompute.tiling import tile_patches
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
