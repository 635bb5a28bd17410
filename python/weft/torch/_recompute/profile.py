"""What a model's modules cost, and the plans that the solver makes of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple

from torch import nn

from weft.torch._recompute.budget import charged, format_bytes
from weft.torch._recompute.checkpointing import ACTIONS, RECOMPUTE
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.solver import NO_PARENT, Node, solve
from weft.torch._recompute.transfers import Speed

# Python's share of swapping a layer.
_SWAP_NANOSECONDS = 500_000

# These classes are also the format of saved files: see files.py before changing one.


@dataclass(frozen=True)
class Cost:
    """The cost of one way to recompute a module."""

    held_bytes: int
    nanoseconds: int
    products: int  # how many matrix products a second run reaches


@dataclass(frozen=True)
class ModuleProfile:
    name: str
    type: str
    parent: str | None
    kept_bytes: int
    working_bytes: int
    costs: dict[str, Cost]  # of the actions that are possible


@dataclass(frozen=True)
class Tiling:
    saved_bytes: int
    untiled_peak_bytes: int  # no plan in which the module runs whole needs less
    nanoseconds: int  # to run its tiles again


@dataclass(frozen=True)
class Profile:
    parameters: dict[str, str]
    changing_buffers: list[str]
    full_peak_bytes: int  # as measured with every layer recomputed
    head_bytes: int  # the most in use beyond what the layers hold, while all of them do
    modules: list[ModuleProfile]  # parents first, and layers in the order in which they run
    other_bytes: int = 0  # resident beside the tensors; the sizes above are without it
    batch_elements: int = 0  # of the model's largest argument, if the step called the model
    tiled: dict[str, Tiling] = field(default_factory=dict)  # while it was taken, and in any plan


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    in_flight: float
    correction_bytes: int  # by how much measurements have exceeded the profile's predictions
    predicted_peak_bytes: int
    held_bytes: int
    actions: dict[str, str]  # of the modules that are recomputed
    swapped: dict[str, Cost] = field(default_factory=dict)  # what each such layer moves, and waits
    swap_to: str | None = None


def describe_parameters(model: nn.Module) -> dict[str, str]:
    return {
        name: f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}"
        for name, each in model.named_parameters()
    }


class _Choice(NamedTuple):
    """A way to treat a module, other than keeping it."""

    name: str
    action: str | None
    cost: Cost | None  # None if it is not possible
    swapped: Cost | None = None


def _swapping(layer: ModuleProfile, speed: Speed) -> Iterator[_Choice]:
    """What a layer would hold, whether it is kept or recomputed, can be swapped instead."""
    forward = layer.costs[RECOMPUTE].nanoseconds if RECOMPUTE in layer.costs else 0
    for action, cost in [(None, Cost(layer.kept_bytes, 0, 0)), *layer.costs.items()]:
        wait = _SWAP_NANOSECONDS + speed.wait(cost.held_bytes, forward)
        both = Cost(0, cost.nanoseconds + wait, 0)
        yield _Choice(layer.name, action, both, Cost(cost.held_bytes, wait, 0))


def _choices(module: ModuleProfile, speed: Speed | None, window: int) -> Iterator[_Choice]:
    """A layer may swap up to `window` bytes."""
    yield from (_Choice(module.name, action, module.costs.get(action)) for action in ACTIONS)
    for each in _swapping(module, speed) if speed and module.parent is None else ():
        if each.swapped and 0 < each.swapped.held_bytes <= window:
            yield each


def _nodes(
    profile: Profile, speed: Speed | None = None, window: int = 0
) -> tuple[list[Node], list[_Choice]]:
    """A module's choices exclude each other, as nested nodes do. The last node is the head."""
    nodes: list[Node] = []
    choices: list[_Choice] = []
    innermost: dict[str | None, int] = {None: NO_PARENT}
    for module in profile.modules:
        parent = innermost[module.parent]
        for choice in _choices(module, speed, window):
            cost = choice.cost or Cost(0, 0, 0)
            sizes = (module.kept_bytes, cost.held_bytes, module.working_bytes)
            nodes.append(Node(parent, choice.cost is None, *sizes, cost.nanoseconds / 1e9))
            choices.append(choice)
            parent = len(nodes) - 1
        innermost[module.name] = parent
    return [*nodes, Node(NO_PARENT, True, 0, 0, profile.head_bytes, 0)], choices


def _with_nodes(module: ModuleProfile, nodes: list[Node]) -> ModuleProfile:
    """Leaves out actions that save nothing or reuse nothing, but not what full recompute does."""
    costs: dict[str, Cost] = {}
    for action, node in zip(ACTIONS, nodes, strict=True):
        held = node.boundary_bytes
        helps = held < node.kept_bytes and all(held > each.held_bytes for each in costs.values())
        if not node.pinned and (helps or (action == RECOMPUTE and module.parent is None)):
            costs[action] = Cost(held, round(node.seconds * 1e9), module.costs[action].products)
    return replace(
        module, kept_bytes=nodes[0].kept_bytes, working_bytes=nodes[0].working_bytes, costs=costs
    )


def _worst_tiled(profile: Profile, ranks: Ranks) -> dict[str, Tiling]:
    """A collective. A rank with few tokens may have run whole what another has tiled."""
    worst: dict[str, Tiling] = {}
    for own in ranks.gather_json({name: astuple(each) for name, each in profile.tiled.items()}):
        for name, values in own.items():
            worst[name] = Tiling(*map(max, values, astuple(worst.get(name, Tiling(0, 0, 0)))))
    return dict(sorted(worst.items()))


def worst_profile(profile: Profile, ranks: Ranks) -> Profile:
    """A collective, so that any rank's saved file serves them all."""
    ranks.check_same("their layers", [(each.name, each.parent) for each in profile.modules])
    worst = solve(_nodes(profile)[0], 2**63 - 1, group=ranks.group).worst
    ways = len(ACTIONS)
    return replace(
        profile,
        full_peak_bytes=max(ranks.gather(profile.full_peak_bytes)),
        other_bytes=max(ranks.gather(profile.other_bytes)),
        batch_elements=max(ranks.gather(profile.batch_elements)),
        head_bytes=worst[-1].working_bytes,
        tiled=_worst_tiled(profile, ranks),
        modules=[
            _with_nodes(module, worst[i * ways : (i + 1) * ways])
            for i, module in enumerate(profile.modules)
        ],
    )


def extra_seconds(plan: Plan, profile: Profile) -> float:
    costs = {module.name: module.costs for module in profile.modules}
    spent: list[Cost | Tiling] = [costs[name][action] for name, action in plan.actions.items()]
    spent += (*plan.swapped.values(), *profile.tiled.values())
    return sum(each.nanoseconds for each in spent) / 1e9


def in_other_micro_batches(in_flight: float, held: int) -> int:
    return math.ceil((in_flight - 1) * held)


def too_small(ranks: Ranks, budget: int, least: int) -> Exception:
    return ranks.error(
        f"the budget is {budget} bytes ({format_bytes(budget)}), but the smallest possible is "
        f"{least} ({format_bytes(least + least // 2000)})"  # rounded up, so that it works too
    )


def _beside_tensors(profile: Profile, budget: int, ranks: Ranks) -> int:
    """A plan's tensors may fill the budget."""
    return charged(profile.other_bytes, max(budget, profile.full_peak_bytes), ranks.threads)


def full_plan(
    profile: Profile, budget: int, in_flight: float, correction: int, ranks: Ranks
) -> Plan:
    """Recomputes every layer, which is the one plan whose peak the profile has measured."""
    layers = [each for each in profile.modules if each.parent is None]
    costs = {each.name: each.costs[RECOMPUTE] for each in layers if RECOMPUTE in each.costs}
    held = sum(
        costs[each.name].held_bytes if each.name in costs else each.kept_bytes for each in layers
    )
    peak = profile.full_peak_bytes + in_other_micro_batches(in_flight, held)
    peak += _beside_tensors(profile, budget, ranks)
    return Plan(budget, in_flight, correction, peak, held, dict.fromkeys(costs, RECOMPUTE))


def _windows(profile: Profile, speed: Speed | None) -> list[int]:
    """One layer's swapped tensors are in transit at any time, so the largest need room all along.
    The solver gets a problem for each size that this room can have, and one without swapping."""
    layers = [each for each in profile.modules if each.parent is None]
    sizes = {
        choice.swapped.held_bytes
        for layer in layers
        for choice in (_swapping(layer, speed) if speed else ())
        if choice.swapped
    }
    return sorted({0, *sizes})


def fastest_plan(
    profile: Profile,
    budget: int,
    in_flight: float,
    correction: int,
    ranks: Ranks,
    speed: Speed | None = None,
) -> Plan:
    """A collective, with the same arguments on all ranks. If none fits, it is the smallest plan.

    With a `speed`, layers may be swapped.
    """
    beside = _beside_tensors(profile, budget, ranks) + correction

    def with_window(window: int) -> Plan:
        nodes, choices = _nodes(profile, speed, window)
        found = solve(nodes, max(0, budget - beside - window), in_flight, group=ranks.group)
        if found.recompute is None:
            found = solve(nodes, found.least_budget, in_flight, group=ranks.group)
        chosen = list(itertools.compress(choices, found.recompute or b""))
        actions = {each.name: each.action for each in chosen if each.action}
        swapped = {each.name: each.swapped for each in chosen if each.swapped}
        peak = found.peak + beside + window
        return Plan(budget, in_flight, correction, peak, found.held, actions, swapped)

    best = min(
        map(with_window, _windows(profile, speed)),
        key=lambda plan: (max(budget, plan.predicted_peak_bytes), extra_seconds(plan, profile)),
    )
    full = full_plan(profile, budget, in_flight, correction, ranks)
    is_no_better = best.predicted_peak_bytes >= full.predicted_peak_bytes
    return full if best.predicted_peak_bytes > budget and is_no_better else best
