"""What a model's modules cost, and the plans that the solver makes of it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from torch import nn

from weft.torch._recompute.budget import charged, format_bytes
from weft.torch._recompute.checkpointing import ACTIONS, RECOMPUTE
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.solver import NO_PARENT, Node, solve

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
class Profile:
    parameters: dict[str, str]
    changing_buffers: list[str]
    full_peak_bytes: int  # as measured with every layer recomputed
    head_bytes: int  # the most in use beyond what the layers hold, while all of them do
    modules: list[ModuleProfile]  # parents first, and layers in the order in which they run
    other_bytes: int = 0  # resident beside the tensors; the sizes above are without it


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    in_flight: float
    correction_bytes: int  # by how much measurements have exceeded the profile's predictions
    predicted_peak_bytes: int
    held_bytes: int
    actions: dict[str, str]  # of the modules that are not kept


def describe_parameters(model: nn.Module) -> dict[str, str]:
    return {
        name: f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}"
        for name, each in model.named_parameters()
    }


def _nodes(profile: Profile) -> list[Node]:
    """A module's actions exclude each other, as nested nodes do. The last node is the head."""
    nodes: list[Node] = []
    innermost: dict[str | None, int] = {None: NO_PARENT}
    for module in profile.modules:
        parent = innermost[module.parent]
        for action in ACTIONS:
            cost = module.costs.get(action, Cost(0, 0, 0))
            sizes = (module.kept_bytes, cost.held_bytes, module.working_bytes)
            nodes.append(Node(parent, action not in module.costs, *sizes, cost.nanoseconds / 1e9))
            parent = len(nodes) - 1
        innermost[module.name] = parent
    return [*nodes, Node(NO_PARENT, True, 0, 0, profile.head_bytes, 0)]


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


def worst_profile(profile: Profile, ranks: Ranks) -> Profile:
    """A collective, so that any rank's saved file serves them all."""
    ranks.check_same("their layers", [(each.name, each.parent) for each in profile.modules])
    worst = solve(_nodes(profile), 2**63 - 1, group=ranks.group).worst
    ways = len(ACTIONS)
    return replace(
        profile,
        full_peak_bytes=max(ranks.gather(profile.full_peak_bytes)),
        other_bytes=max(ranks.gather(profile.other_bytes)),
        head_bytes=worst[-1].working_bytes,
        modules=[
            _with_nodes(module, worst[i * ways : (i + 1) * ways])
            for i, module in enumerate(profile.modules)
        ],
    )


def extra_seconds(plan: Plan, profile: Profile) -> float:
    costs = {module.name: module.costs for module in profile.modules}
    return sum(costs[name][action].nanoseconds for name, action in plan.actions.items()) / 1e9


def in_other_micro_batches(in_flight: float, held: int) -> int:
    return math.ceil((in_flight - 1) * held)


def too_small(ranks: Ranks, budget: int, least: int) -> Exception:
    return ranks.error(
        f"the budget is {budget} bytes ({format_bytes(budget)}), but the smallest possible is "
        f"{least} ({format_bytes(least)})"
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


def fastest_plan(
    profile: Profile, budget: int, in_flight: float, correction: int, ranks: Ranks
) -> Plan:
    """A collective, with the same arguments on all ranks. If none fits, it is the smallest plan."""
    nodes = _nodes(profile)
    added = _beside_tensors(profile, budget, ranks) + correction
    found = solve(nodes, max(0, budget - added), in_flight, group=ranks.group)
    if found.recompute is None:
        found = solve(nodes, found.least_budget, in_flight, group=ranks.group)
    peak, full = found.peak + added, full_plan(profile, budget, in_flight, correction, ranks)
    if peak > budget and peak >= full.predicted_peak_bytes:
        return full
    choices = ((module.name, action) for module in profile.modules for action in ACTIONS)
    actions = dict(itertools.compress(choices, found.recompute or b""))
    return Plan(budget, in_flight, correction, peak, found.held, actions)
