"""Checking that the backward pass gets the tensors that the first run saved.

Gradients depend on the forward pass only through its saved tensors. So whatever a second run found
changed, and could not restore, either shows in them or does no harm.
"""

from __future__ import annotations

import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import weft
from weft.torch._module_state import holds_values
from weft.torch._recompute.checksum import Checksum, is_on_cpu, local_values, memory_key
from weft.torch._recompute.environment import Unobserved
from weft.torch._recompute.state import CallState
from weft.torch._recompute.tensors import version_of

# A checksum reads every element of a tensor up to this size, and of the last activation, which
# depends on those before it. It takes samples of the others.
_WHOLE_ELEMENTS = 1 << 16
# The CPU's kernels that save a workspace of which parts are never written.
_WITH_WORKSPACE = re.compile("MkldnnRnn|EmbeddingBag|CtcLoss")
_PASSED_ON = (weft.Error, torch.OutOfMemoryError, torch.distributed.DistError)


@dataclass
class _Saving:
    packed: Any
    version: int
    requires_grad: bool
    original: Tensor | None = None  # if it is part of the state, and so alive anyway
    is_overwritten: bool = False
    checksum: Checksum | None = None


class SavedTensors:
    """Stands between autograd and the checkpoint of one call."""

    def __init__(self, state: CallState) -> None:
        self._state = state
        self._pack, self._unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)
        # The saved tensors that the first run may still write to, by their memory.
        self._open: dict[int | None, list[tuple[_Saving, Tensor]]] = {}
        self._last: tuple[torch.device, Tensor] | None = None
        self._last_activation: _Saving | None = None
        self.ends_at_random = False
        """Whether random numbers were drawn after the last tensor was saved."""

    @contextmanager
    def first_run(self) -> Generator[None]:
        def pack(tensor: Tensor) -> _Saving:
            packed = self._pack(tensor)
            with Unobserved():
                return self._note(tensor, packed)

        pack.__dict__ = vars(self._pack)  # by which a nested checkpoint knows another's hook
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack_checked):
                yield
            with Unobserved():
                for memory in list(self._open):
                    self._close(memory)
                if self._last:
                    device, state = self._last
                    self.ends_at_random = not torch.equal(_random_state(device), state)
        finally:
            self._open, self._last, self._last_activation = {}, None, None

    def _note(self, tensor: Tensor, packed: Any) -> _Saving:
        """A kernel may fill a tensor after it has been saved. So the checksum waits until nothing
        else refers to the tensor's memory."""
        saving = _Saving(packed, version_of(tensor), tensor.requires_grad)
        is_state = self._state.holds(tensor)
        if saving.requires_grad and not is_state:
            self._last_activation = saving
        for memory, group in list(self._open.items()):
            if memory and torch._C._storage_Use_Count(memory) <= len(group) + 1:
                self._close(memory)
        if is_state:
            saving.original = tensor.detach()
        elif type(tensor) is Tensor and holds_values(tensor):
            memory = tensor.untyped_storage()._cdata  # whose Python object is one more user
            self._open.setdefault(memory, []).append((saving, tensor.detach()))
        else:
            self._open.setdefault(None, []).append((saving, tensor))
        self._last = tensor.device, _random_state(tensor.device)
        return saving

    def _close(self, memory: int | None) -> None:
        group = self._open.pop(memory)
        holds_last = any(saving is self._last_activation for saving, _ in group)
        checksums: dict[object, Checksum] = {}  # several operators may save one tensor
        for saving, tensor in group:
            saving.is_overwritten = version_of(tensor) != saving.version
            values = local_values(tensor)
            # An accelerator's kernels save workspaces and seeds that they never wrote.
            if values is not None and (saving.requires_grad or is_on_cpu(values)):
                if (key := memory_key(values)) not in checksums:
                    whole = holds_last or values.numel() <= _WHOLE_ELEMENTS
                    checksums[key] = Checksum(values, whole)
                saving.checksum = checksums[key]

    def _unpack_checked(self, saving: _Saving) -> Tensor:
        state = self._state
        try:
            tensor: Tensor = self._unpack(saving.packed)
        except _PASSED_ON:
            raise
        except Exception as error:
            raise state.error(self._explain(error)) from error
        with Unobserved():
            original = saving.original
            if original is not None and version_of(original) != saving.version:
                raise state.error(
                    f"{state.name_of(original)} changed in place, but {_node()} needs the values "
                    "that it had: change it after the backward pass"
                )
            if saving.is_overwritten:
                raise state.error(
                    f"it changed a tensor in place that {_node()} had saved: make that operation "
                    "out of place"
                )
            if saving.checksum is not None and not state.is_trial:
                self._compare(saving.checksum, tensor, saving.requires_grad)
        return tensor if original is None else original

    def _explain(self, error: Exception) -> str:
        if "modified by an inplace operation" in str(error):
            return "an argument has changed in place since the call: pass a copy of it"
        if isinstance(error, torch.utils.checkpoint.CheckpointError) and "once" not in str(error):
            return (
                f"the second run saved other tensors than the first; {self._state.likely_cause()}"
            )
        return f"the second run failed with {type(error).__name__}: {error}"

    def _compare(self, checksum: Checksum, tensor: Tensor, requires_grad: bool) -> None:
        node, state = _node(), self._state

        def error() -> Exception:
            return state.error(
                f"the second run gave {node} other values than the first; {state.likely_cause()}"
            )

        values = local_values(tensor)
        if values is not None and (requires_grad or not _WITH_WORKSPACE.match(node)):
            checksum.check(values, error)


def _node() -> str:
    node = torch._C._current_autograd_node()
    return "the backward pass" if node is None else str(node.name())


def _random_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state
