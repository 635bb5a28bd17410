"""Watching a step under full recompute: what each module saves, and what each operator takes.

Every layer is checkpointed, and the trace holds no tensor. So it needs no memory of its own, and
yet sees each tensor that a layer would have kept, on its way to being dropped.
"""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import weft
from weft.torch import _device
from weft.torch._attention.guard import probe
from weft.torch._recompute.checkpointing import run_checkpointed
from weft.torch._recompute.layers import Part
from weft.torch._recompute.memory import Meter, bytes_of, plain_tensors
from weft.torch._recompute.patches import Patch
from weft.torch._recompute.reuse import costly_kind
from weft.torch._recompute.state import Invocation

# Identifies memory, even after it has been freed.
Storage: TypeAlias = StorageWeakRef

_SAMPLES = 64


class Event(NamedTuple):
    """An operator, or the saving of a tensor."""

    signature: int | None  # the same for the same work; None for a saving
    seconds: float  # since the last event, waits for other ranks included
    own_seconds: float = 0  # in the operator
    kind: str | None = None  # if it is costly
    results: tuple[Storage, ...] = ()


@dataclass(eq=False)
class Call:
    """A call of a module. `start` and the ends count the events of its layer's call."""

    name: str
    inputs: set[Storage]
    start: int
    end: int = 0
    replay_end: int = 0  # a second run stops at the last saving
    saved: set[Storage] = field(default_factory=set)  # outside its children
    children: list[Call] = field(default_factory=list)


@dataclass(eq=False)
class LayerCall:
    name: str
    round: int  # calls of different rounds never hold memory at the same time
    calls: list[Call] = field(default_factory=list)  # the layer's own is first
    events: list[Event] = field(default_factory=list)
    written: dict[Storage, int] = field(default_factory=dict)  # by how many events, at the latest
    samples: dict[Storage, list[int]] = field(default_factory=dict)
    dropped: set[Storage] | None = None  # what was gone when the backward pass began
    replays: int = 0


class Trace:
    """The meter's phase is the number of layers that may be holding memory, in `order`."""

    def __init__(self, parts: list[Part], meter: Meter) -> None:
        self.meter = meter
        self.parents = {part.name: part.parent for part in parts}
        self.modules = {part.name: part.module for part in parts}
        self.patches = [_Traced(part, self) for part in parts]
        self.layer_calls: list[LayerCall] = []
        self.order: dict[str, int] = {}
        self.sizes: dict[Storage, int] = {}
        self.strays: set[str] = set()
        """Modules that also ran outside their parents."""
        self.untiled: dict[str, tuple[int, int]] = {}
        """For each module that ran on tiles: what that saved, and the least peak without it."""
        self._holding: list[LayerCall] = []
        self._round = 0
        self._stack: list[Call] = []
        self._replaying = False
        self._clock = 0.0

    def _now(self) -> float:
        # Another stream may hold a transfer that cannot end until this rank has gone on.
        if (device := self.meter.device).type != "cpu":
            torch.get_device_module(device).current_stream(device).synchronize()
        return time.perf_counter()

    @contextmanager
    def _off_the_clock(self) -> Generator[float]:
        """Yields the seconds since the last event."""
        start = self._now()
        with torch._C._DisableTorchDispatch():
            yield start - self._clock
        self._clock += self._now() - start

    def _record(self, event: Event) -> None:
        self.layer_calls[-1].events.append(event)
        self._clock += event.seconds

    def _see(self, tree: object, watch: bool = False) -> set[Storage]:
        """Samples of watched tensors reveal writes that bypass the dispatcher, as weft's do."""
        layer, storages = self.layer_calls[-1], set()
        for tensor in plain_tensors(tree):
            memory = tensor.untyped_storage()
            storages.add(storage := Storage(memory))
            self.sizes[storage] = memory.nbytes() if tensor.device == self.meter.device else 0
            # The bytes of an NPU's private format cannot be read, and weft never writes them.
            if (watch or storage in layer.samples) and not _device.has_private_format(tensor):
                samples = bytes_of(memory)[:: memory.nbytes() // _SAMPLES | 1].tolist()
                if layer.samples.get(storage, samples) != samples:
                    layer.written[storage] = len(layer.events)
                layer.samples[storage] = samples
        return storages

    def _begin_phase(self, running: LayerCall | None) -> None:
        phases = [self.order[call.name] + 1 for call in self._holding]
        self.meter.begin_phase(max([self.order[running.name] if running else 0, *phases]))

    def note_tiled(self, name: str, saved: int) -> None:
        peak = self.meter.in_use() + saved
        self.untiled[name] = max(self.untiled.get(name, (0, 0)), (saved, peak))

    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        with self._off_the_clock():
            self._see((args, kwargs))
        start = self._now()
        result = operator(*args, **kwargs)
        own_seconds = self._now() - start
        with self._off_the_clock() as seconds:
            kind = costly_kind(operator, args, kwargs)
            results = tuple(self._see(result, watch=True)) if kind else ()
            self._record(
                Event(_signature(operator, args, kwargs), seconds, own_seconds, kind, results)
            )
            layer = self.layer_calls[-1]
            for storage in self._see(_written(operator, args, kwargs)):
                layer.written[storage] = len(layer.events)
        return result

    def _note_saved(self, tensor: Tensor) -> None:
        with self._off_the_clock() as seconds:
            self._stack[-1].saved |= self._see(tensor)
            self._record(Event(None, seconds))
            for call in self._stack:
                call.replay_end = len(self.layer_calls[-1].events)

    def run(self, name: str, forward: Any, args: Any, kwargs: Any) -> Any:
        if self._replaying or not torch.is_grad_enabled() or probe.current():
            return forward(*args, **kwargs)
        if self.parents[name] != (self._stack[-1].name if self._stack else None):
            self.strays.add(name)
            return forward(*args, **kwargs)
        return (self._run_module if self._stack else self._run_layer)(name, forward, args, kwargs)

    def _run_module(self, name: str, forward: Any, args: Any, kwargs: Any) -> Any:
        layer = self.layer_calls[-1]
        with self._off_the_clock():
            call = Call(name, self._see((args, kwargs), watch=True), len(layer.events))
        layer.calls.append(call)
        if self._stack:
            self._stack[-1].children.append(call)
        self._stack.append(call)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._stack.pop()
        with self._off_the_clock():
            self._see((args, kwargs))
        call.end = len(layer.events)
        return result

    def _run_layer(self, name: str, forward: Any, args: Any, kwargs: Any) -> Any:
        self._round += not self._holding
        self.order.setdefault(name, len(self.order))
        self.layer_calls.append(layer := LayerCall(name, self._round))

        def run_either(*args: Any, **kwargs: Any) -> Any:
            if layer.calls:
                return self._replay(layer, forward, args, kwargs)
            pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)

            def note_and_pack(tensor: Tensor) -> Any:
                self._note_saved(tensor)
                return pack(tensor)

            self._clock = self._now()
            with torch.autograd.graph.saved_tensors_hooks(note_and_pack, unpack), _Operators(self):
                return self._run_module(name, forward, args, kwargs)

        self._begin_phase(layer)
        call = Invocation(run_either, args, kwargs)
        result = run_checkpointed(name, self.modules[name], call, is_trial=True)
        if layer.calls[0].replay_end:
            if changes_input(layer, layer.calls[0]):
                raise weft.InvalidArgumentError(
                    f"auto_recompute: the layer {name} changes its input in place, so it cannot "
                    "run twice: make that operation out of place, or pass `layers` without it"
                )
            self._holding.append(layer)
        self._begin_phase(None)
        return result

    def _replay(self, layer: LayerCall, forward: Any, args: Any, kwargs: Any) -> Any:
        for waiting in self._holding:
            if waiting.dropped is None:
                seen = (each for call in waiting.calls for each in (*call.inputs, *call.saved))
                waiting.dropped = {each for each in (*seen, *waiting.samples) if each.expired()}
        layer.replays += 1
        self._holding = [call for call in self._holding if call is not layer]
        self._begin_phase(layer)
        self._replaying = True
        try:
            # Some operators save other tensors while a mode is active, and the runs must match.
            with _Operators(None):
                return forward(*args, **kwargs)
        finally:
            self._replaying = False


def changes_input(layer: LayerCall, call: Call) -> bool:
    return any(layer.written.get(storage, 0) > call.start for storage in call.inputs)


def _signature(operator: Any, args: Any, kwargs: Any) -> int:
    def describe(value: object) -> object:
        if isinstance(value, Tensor):
            return (None if value.is_nested else value.shape), value.dtype
        return value if isinstance(value, int | str | None) else type(value)

    return hash((operator, *map(describe, pytree.tree_leaves((args, kwargs)))))


def _written(operator: Any, args: Any, kwargs: Any) -> object:
    schema = getattr(operator, "_schema", None)
    if schema is None:
        return ()
    # torch.distributed's schemas do not declare their outputs, which come first.
    if schema.name.startswith("c10d::") and schema.name.endswith("_"):
        return args[0]
    return [
        args[i] if i < len(args) else kwargs.get(each.name)
        for i, each in enumerate(schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: Trace | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = trace

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.trace:
            return self.trace.run_operator(operator, args, kwargs or {})
        return operator(*args, **(kwargs or {}))


class _Traced(Patch):
    def __init__(self, part: Part, trace: Trace) -> None:
        super().__init__(part.module)
        self.name = part.name
        self.trace = trace

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace.run(self.name, self.__wrapped__, args, kwargs)
