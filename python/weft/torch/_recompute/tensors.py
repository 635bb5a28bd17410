"""The tensors in a module's state, and the copies that replace them in a second run."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from weft.torch._module_state import SMALL_BYTES, holds_values
from weft.torch._tensors import ORDINARY, is_wrapper

_HEAD_BYTES = 1024

CHANGING = WeakIdKeyDictionary()
"""The tensors that a forward pass is known to change in place. Each call copies them first."""


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_small(tensor: Tensor) -> bool:
    return holds_values(tensor) and tensor.nbytes <= SMALL_BYTES


class _Mark(NamedTuple):
    """Tells whether a tensor has changed. Writes through `.data` leave the version as it is."""

    version: int
    layout: tuple[torch.dtype, torch.Size, tuple[int, ...]] | None = None
    data: bytes = b""  # on the CPU: all of a small tensor, and the head of a large one
    is_whole: bool = False


def _mark(tensor: Tensor) -> _Mark:
    is_raw = type(tensor) in ORDINARY and tensor.is_cpu and holds_values(tensor)
    if not is_raw or tensor.is_conj() or tensor.is_neg():
        return _Mark(version_of(tensor))
    shape, strides = tensor.shape, tensor.stride()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = (last + 1) * tensor.itemsize if tensor.numel() else 0
    data = ctypes.string_at(tensor.data_ptr(), span if span <= SMALL_BYTES else _HEAD_BYTES)
    return _Mark(version_of(tensor), (tensor.dtype, shape, strides), data, span <= SMALL_BYTES)


def is_copied_as_bytes(tensor: Tensor) -> bool:
    """Then a call's copy of it is no tensor memory."""
    return _mark(tensor).is_whole


def leaf_like(tensor: Tensor, values: Tensor, requires_grad: bool) -> Tensor:
    """A leaf that has `values`, with the class and the attributes of `tensor`."""
    if not is_wrapper(tensor):  # whose own detach and clone see to both
        if type(values) is not type(tensor):
            values = Tensor._make_subclass(type(tensor), values)
        vars(values).update(vars(tensor))
    return values.requires_grad_() if requires_grad else values


class StateTensor:
    """A tensor as the first run found it. A second run reads it, but writes only to a copy.

    A trial, which does not yet know what changes, copies no large tensor.
    """

    def __init__(self, tensor: Tensor, is_trial: bool) -> None:
        self._is_trial = is_trial
        self._requires_grad, self._was_leaf = tensor.requires_grad, tensor.is_leaf
        self.tensor = tensor
        self._mark = _mark(tensor)
        self._copy: Tensor | None = None
        self.is_written = False
        """By the first run."""
        if not self._mark.is_whole and (
            (is_small(tensor) and not isinstance(tensor, nn.Parameter))
            or (not is_trial and tensor in CHANGING)
        ):
            self._copy = tensor.detach().clone()

    def end_first_run(self) -> None:
        self.is_written = self.has_changed()
        if self.is_written:
            CHANGING[self.tensor] = True
        if not self.tensor.is_leaf:  # its graph may hold this call
            self.tensor = leaf_like(self.tensor, self.tensor.detach(), self._requires_grad)

    def has_changed(self) -> bool:
        return _mark(self.tensor) != self._mark

    def is_lost(self) -> bool:
        """Whether it has changed, with no copy of the values that it had."""
        return self._copy is None and not self._mark.is_whole and self.has_changed()

    def present_mark(self) -> object:
        return _mark(self.tensor)

    def for_second_run(self) -> Tensor:
        tensor, mark = self.tensor, self._mark
        if self._copy is not None:
            values = self._copy.clone()
        elif mark.layout and mark.is_whole and self.has_changed():
            dtype, shape, strides = mark.layout
            values = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            ctypes.memmove(values.data_ptr(), mark.data, len(mark.data))
        elif self.is_written and not self._is_trial:
            values = tensor.detach().clone()
        elif tensor.requires_grad != self._requires_grad or tensor._backward_hooks:
            values = tensor.detach()  # which takes any hook that the run registers again
        else:
            return tensor
        result = leaf_like(tensor, values, self._requires_grad)
        # Autograd lets no operator write to a leaf that needs a gradient.
        return result.clone() if self.is_written and not self._was_leaf else result
