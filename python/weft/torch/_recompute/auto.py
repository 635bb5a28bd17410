"""`auto_recompute`: its arguments, and the state that it restores."""

from __future__ import annotations

import math
import numbers
import struct
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

from torch import nn

from weft.torch._groups import AnyGroup
from weft.torch._recompute import files
from weft.torch._recompute.actions import device_of, slowest_speed
from weft.torch._recompute.agreed_budget import agree_on_budget
from weft.torch._recompute.budget import parse_budget
from weft.torch._recompute.fitting import Request, fit
from weft.torch._recompute.layers import check_model, find_parts
from weft.torch._recompute.patches import replacing_policy
from weft.torch._recompute.policy import RecomputePolicy
from weft.torch._recompute.profile import (
    Profile,
)
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.resident import Growth, Remains, file_bytes
from weft.torch._recompute.snapshot import Snapshot
from weft.torch._recompute.transfers import Target
from weft.torch._recompute.trials import Trials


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
    swap_to: files.AnyPath | None = None,
) -> RecomputePolicy:
    """Makes `model` recompute, swap or tile what it must, so that `step` stays within `budget`.

    `step` runs one forward and backward pass. The budget is how far the process's memory may grow
    in it: bytes, text such as "2GiB", or "auto" for what the optimizer will leave free. This calls
    `step` twice or more, and then restores the model's state and the random state.

    It is a collective of the ranks that share these layers: `group`, or a mesh of all their axes.
    `profile` is an earlier policy or its file, and saves profiling. `in_flight` is how many
    micro-batches like `step`'s are held at once. `layers` overrides which modules are layers.
    With `swap_to`, "host" or a folder, saved tensors may move to pinned memory or to files there.
    """
    ranks = Ranks("auto_recompute", group)
    options = Options(swap_to, profile, in_flight, layers)
    return plan_memory(ranks, model, step, budget, options)[0]


class Options(NamedTuple):
    swap_to: files.AnyPath | None
    profile: RecomputePolicy | files.AnyPath | None = None
    in_flight: float = 1
    layers: Iterable[nn.Module] | None = None
    is_for_trainer: bool = False  # which tiles heads whatever the budget, and plans again itself
    earlier: Remains = Remains()


def plan_memory(
    ranks: Ranks,
    model: nn.Module,
    step: Callable[[], object],
    budget: float | str,
    options: Options,
) -> tuple[RecomputePolicy, Remains]:
    swap_to, profile, in_flight, layers, is_for_trainer, earlier = options
    with ExitStack() as stack:
        with ranks.checking():
            check_model(model)
            if not callable(step):
                raise ValueError(f"step is a {type(step).__name__}, but must be a function")
            if not isinstance(in_flight, numbers.Real) or not 1 <= float(in_flight) < math.inf:
                raise ValueError(f"in_flight is {in_flight!r}, but must be a number from 1 up")
            own_budget = parse_budget(budget)
            device = device_of(model)
            target = None if swap_to is None else Target(swap_to, device)
            saved = None if profile is None else _saved_profile(profile, model)
            if saved and layers is None:
                names = (each.name for each in saved.modules if each.parent is None)
                layers = map(model.get_submodule, names)
            parts = find_parts(model, layers)
            stack.enter_context(replacing_policy(model))
            growth = Growth(device, earlier.private_bytes)
            snapshot = Snapshot(model, device, stack.enter_context(tempfile.TemporaryFile()))
        ranks.check_same("whether they pass a profile", saved is None)
        files_before = file_bytes() - earlier.code_bytes  # the snapshot has read mapped weights in
        trials = Trials(model, step, device, snapshot, ranks, growth, parts, target, files_before)
        request = Request(
            trials,
            agree_on_budget(own_budget, model, device, ranks),
            _most_in_flight(in_flight, ranks),
            slowest_speed(target, ranks),
            is_for_trainer,
        )
        policy = fit(request, saved)
        if not is_for_trainer:
            policy._scale(model, ranks, request.speed)
        return policy, Remains(growth.remaining_bytes(), trials.code_bytes)
