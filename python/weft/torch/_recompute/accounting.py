"""From a trace to a profile: whose each saved tensor is, and what a second run would take."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from weft.torch._recompute.checkpointing import ACTIONS, RECOMPUTE
from weft.torch._recompute.layers import Part
from weft.torch._recompute.profile import Cost, ModuleProfile, Profile, Tiling, describe_parameters
from weft.torch._recompute.reuse import PRODUCT
from weft.torch._recompute.state import named_tensors
from weft.torch._recompute.tensors import CHANGING, is_copied_as_bytes
from weft.torch._recompute.tracing import Call, Event, LayerCall, Storage, Trace, changes_input

# Python's share: of a checkpoint and the copy of its state, of checking each tensor that it saves,
# and of each operator in a selective one.
_CHECKPOINT_SECONDS = 800e-6
_SAVING_SECONDS = 100e-6
_DISPATCH_SECONDS = 30e-6


class _Use(NamedTuple):
    """One call's part in a module's costs. Its actions are those that were possible."""

    name: str
    round: int
    own_bytes: int  # kept outside its children
    costs: dict[str, Cost]


def _smooth(layers: Iterable[LayerCall]) -> None:
    """Layers that do the same work share median times, so that no plan chases noise."""
    alike: defaultdict[object, list[LayerCall]] = defaultdict(list)
    for layer in layers:
        alike[tuple(event.signature for event in layer.events)].append(layer)
    for peers in alike.values():
        for i, events in enumerate(zip(*(peer.events for peer in peers), strict=True)):
            seconds = statistics.median_low(event.seconds for event in events)
            own_seconds = statistics.median_low(event.own_seconds for event in events)
            for peer in peers:
                peer.events[i] = peer.events[i]._replace(seconds=seconds, own_seconds=own_seconds)


def _savings(call: Call) -> Counter[Storage]:
    """How many calls inside this one save each storage."""
    return sum(map(_savings, call.children), Counter(call.saved))


def _operators(events: list[Event]) -> int:
    return sum(event.signature is not None for event in events)


class _LayerAccounts:
    """For one call of a layer. A saved tensor is the innermost module's that all its savers are in.

    Tensors that full recompute does not free belong to none, apart from the layer's own inputs.
    """

    def __init__(
        self, trace: Trace, layer: LayerCall, users: Counter[Storage], copies: dict[str, int]
    ) -> None:
        self.trace, self.layer, self.copies = trace, layer, copies
        self.savings = _savings(layer.calls[0])
        inputs = {each for each in layer.calls[0].inputs if users[each] == 1}
        # What layers share, such as a mask, is gone only if the traced step has swapped it.
        self.owned = ((layer.dropped or set()) - layer.calls[0].inputs) | inputs
        on_cpu = trace.meter.device.type == "cpu"
        self.random_state_bytes = torch.get_rng_state().nbytes if on_cpu else 0

    def _bytes(self, storages: set[Storage]) -> int:
        return sum(self.trace.sizes[each] for each in storages & self.owned)

    def _costs(self, call: Call, held_anyway: set[Storage]) -> Iterator[tuple[str, Cost]]:
        if not call.replay_end:  # it saves nothing, so its checkpoint goes at once
            yield from (
                (action, Cost(0, round(1e9 * _CHECKPOINT_SECONDS), 0)) for action in ACTIONS
            )
            return
        if changes_input(self.layer, call):
            return
        events = self.layer.events[call.start : call.end]
        replayed = events[: call.replay_end - call.start]
        for action, kinds in ACTIONS.items():
            reused = [event for event in replayed if event.kind in kinds]
            results = {each for event in reused for each in event.results}
            # A kept result serves one second run, and only if nothing has overwritten it.
            if kinds and (self.layer.replays > 1 or results & self.layer.written.keys()):
                continue
            held = self._bytes((call.inputs | results) - held_anyway)
            held += self.random_state_bytes + self.copies[call.name]
            seconds = _CHECKPOINT_SECONDS + sum(event.seconds for event in replayed)
            seconds += _SAVING_SECONDS * (len(events) - _operators(events))
            if kinds:
                seconds += _DISPATCH_SECONDS * (_operators(events) + _operators(replayed))
                seconds -= sum(event.own_seconds for event in reused)
            products = sum(event.kind == PRODUCT for event in reused)
            yield action, Cost(held, round(1e9 * seconds), products)

    def _alone_in_saving(self, call: Call) -> set[Storage]:
        return {each for each, count in _savings(call).items() if count == self.savings[each]}

    def uses(self, call: Call, saved_above: set[Storage]) -> Iterator[_Use]:
        alone = self._alone_in_saving(call)
        own = alone.difference(*map(self._alone_in_saving, call.children))
        costs = dict(self._costs(call, saved_above | (_savings(call).keys() - alone)))
        yield _Use(call.name, self.layer.round, self._bytes(own), costs)
        for child in call.children:
            yield from self.uses(child, saved_above | call.saved)


def _most_at_once(sizes: Iterable[tuple[int, int]]) -> int:
    """The most bytes in any one round, from pairs of round and bytes."""
    by_round: Counter[int] = Counter()
    for round_, size in sizes:
        by_round[round_] += size
    return max(by_round.values(), default=0)


def _total_costs(uses: list[_Use]) -> dict[str, Cost]:
    """A module that did not run here costs nothing, and leaves the choice to other ranks."""
    return {
        action: Cost(
            _most_at_once((use.round, use.costs[action].held_bytes) for use in uses),
            sum(use.costs[action].nanoseconds for use in uses),
            max((use.costs[action].products for use in uses), default=0),
        )
        for action in ACTIONS
        if all(action in use.costs for use in uses)
    }


def _uses_by_module(trace: Trace, copies: dict[str, int]) -> defaultdict[str, list[_Use]]:
    users = Counter(
        storage
        for layer in trace.layer_calls
        for storage in layer.calls[0].inputs | _savings(layer.calls[0]).keys()
    )
    uses = defaultdict(list)
    for layer in trace.layer_calls:
        for use in _LayerAccounts(trace, layer, users, copies).uses(layer.calls[0], set()):
            uses[use.name].append(use)
    return uses


def _in_running_order(parts: list[Part], order: dict[str, int]) -> list[Part]:
    """A layer that did not run stays behind the one that was defined before it."""
    indices, index = {}, -1
    for part in parts:
        indices[part.name] = index = order.get(part.name, index)
    return sorted(parts, key=lambda part: indices[part.name])


def _forward_nanoseconds(trace: Trace, name: str) -> int:
    calls = ((layer, call) for layer in trace.layer_calls for call in layer.calls)
    spans = (layer.events[call.start : call.end] for layer, call in calls if call.name == name)
    return round(1e9 * sum(event.seconds for span in spans for event in span))


def make_profile(
    model: nn.Module, parts: list[Part], trace: Trace, replaced_buffers: set[str], swaps: bool
) -> Profile:
    """If the traced step `swaps` the layers' inputs, the profile is still of one that does not."""
    if not any(layer.replays for layer in trace.layer_calls):
        raise ValueError(
            "no backward pass went through the model's layers, but step must run the model "
            "with gradients enabled and call backward()"
        )
    if not any(trace.meter.peaks.values()):
        raise ValueError(f"step allocated no tensor on {trace.meter.device} in this thread")
    _smooth(trace.layer_calls)
    # A checkpoint copies these. The trace's did not, since it could not know them yet.
    changing = {
        name: each
        for name, each in named_tensors(model)
        if each in CHANGING or name in replaced_buffers
    }
    sizes = {id(each): each.nbytes for each in changing.values() if not is_copied_as_bytes(each)}
    copies = {
        part.name: sum(sizes.get(id(each), 0) for _, each in named_tensors(part.module))
        for part in parts
    }
    uses = _uses_by_module(trace, copies)
    kept: Counter[str | None] = Counter()
    for part in reversed(parts):
        kept[part.name] += _most_at_once((use.round, use.own_bytes) for use in uses[part.name])
        kept[part.parent] += kept[part.name]

    # What a phase needed beyond the checkpoints of the layers before it, it needs under any plan.
    peaks, modules = trace.meter.peaks, []
    held = copied = full_peak = 0
    for name, module, parent in _in_running_order(parts, trace.order):
        costs, working = _total_costs(uses[name]), 0
        if name in trace.order:
            own_copies = _most_at_once((use.round, copies[name]) for use in uses[name])
            peak = peaks[trace.order[name]] + swaps * held + copied + 2 * own_copies
            working, full_peak = max(0, peak - held), max(full_peak, peak)
            held += costs[RECOMPUTE].held_bytes
            copied += own_copies
        if name in trace.strays:
            costs = {}
        modules.append(
            ModuleProfile(name, type(module).__name__, parent, kept[name], working, costs)
        )
    peak = peaks.get(len(trace.order), 0) + swaps * held + copied
    return Profile(
        describe_parameters(model),
        sorted(changing.keys() | replaced_buffers),
        max(full_peak, peak),
        max(0, peak - held),
        modules,
        tiled={
            name: Tiling(*sizes, _forward_nanoseconds(trace, name))
            for name, sizes in trace.untiled.items()
        },
    )
