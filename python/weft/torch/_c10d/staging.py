"""Staging tensors: contiguous copies of the tensors that weft cannot use in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from weft.torch._c10d.reduction import Reduction
from weft.torch._tensors import host_buffer, is_plain, name_type, values_of

# The caller's tensors, each with the staging tensor that gets its result.
Copies: TypeAlias = Sequence[tuple[Tensor, Tensor]]


def copy_back(copies: Copies) -> None:
    # Inference mode, because only it may write both to leaves and to inference tensors.
    with torch._C._InferenceMode(True):
        for tensor, staging in copies:
            tensor.copy_(_shaped_as(staging, tensor))


def _shaped_as(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if tensor.shape == other.shape else tensor.reshape(other.shape)


class Staging:
    """The tensors of one call. A staging tensor is on the same device as the caller's tensor.

    Earlier calls may still be writing the caller's tensors, so `fill` defers each copy until this
    call runs.
    """

    __slots__ = ("_layout", "_reduction", "copies", "fills")

    def __init__(self, reduction: Reduction | None) -> None:
        self._reduction = reduction
        self._layout = ""  # of a coalesced call
        self.fills: list[Callable[[], object]] = []
        self.copies: list[tuple[Tensor, Tensor]] = []

    def _fill_on_gpu(self, function: Callable[[], object], _tensors: Sequence[Tensor]) -> None:
        function()

    def fill(self, staging: Tensor, function: Callable[[], object], *sources: Tensor) -> Tensor:
        """Returns `staging`, which `function` fills from `sources` before the call reads it."""
        if not staging.is_cpu:
            self._fill_on_gpu(function, (staging, *sources))
        elif staging.is_inference():  # the stream's thread is not in that mode
            self.fills.append(torch.inference_mode()(function))
        else:
            self.fills.append(function)
        return staging

    def output(self, tensor: Tensor) -> Tensor:
        """The ordinary tensor in which the values of a caller's output lie."""
        return values_of(tensor, "an output", in_place=True)

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        return self._reduction.dtype_for(tensor.dtype) if self._reduction else tensor.dtype

    def _usable(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and self._dtype_for(tensor) == tensor.dtype

    def _scaled(self, copy: Tensor) -> Tensor:
        reduction = self._reduction
        if reduction is None or reduction.factor is None:
            return copy
        reduction.check_factor(copy.dtype)
        factors = [reduction.factor] if isinstance(reduction.factor, Tensor) else []
        return self.fill(copy, lambda: reduction.scale(copy), *factors)

    def copy_of(self, tensor: Tensor) -> Tensor:
        source = tensor.detach() if tensor.requires_grad else tensor
        # Not `empty_like`, which on an NPU keeps a private format.
        copy = source.new_empty(source.shape, dtype=self._dtype_for(tensor))
        return self.fill(copy, lambda: copy.copy_(source), source)

    def _readable(self, tensor: Tensor) -> Tensor:
        if self._usable(tensor) and (not self._reduction or self._reduction.factor is None):
            return tensor
        return self._scaled(self.copy_of(tensor))

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy that weft can read."""
        if not self._reduction and host_buffer(tensor):
            return tensor
        return self._readable(values_of(tensor, "an input", lazy=True))

    def read_reduced(self, tensors: Sequence[Tensor], reduction: Reduction) -> Tensor:
        """The reduction of two or more tensors that are alike."""
        inputs = [self.read(tensor) for tensor in tensors]
        reduction.combine([each.new_empty(0) for each in inputs])  # raises if it cannot be done
        total = inputs[0].new_empty(inputs[0].shape)
        return self.fill(total, lambda: total.copy_(reduction.combine(inputs)), *inputs)

    def write(self, tensor: Tensor) -> Tensor:
        """The tensor, or a staging tensor that is copied to it after the call."""
        tensor = self.output(tensor)
        return tensor if self._usable(tensor) else self.write_all([tensor])

    def update(self, tensor: Tensor) -> Tensor:
        """For a tensor that is read and written."""
        tensor = self.output(tensor)
        staging = self._readable(tensor)
        if staging is not tensor:
            self.copies.append((tensor, staging))
        return staging

    def copy_to(self, tensors: Sequence[Tensor], staging: Tensor) -> Tensor:
        """Returns `staging`, which is copied to each of `tensors` after the call."""
        self.copies += [(self.output(tensor), staging) for tensor in tensors]
        return staging

    def compare_each(self, tensors: Sequence[Tensor]) -> None:
        """Makes the ranks compare the size and type of each tensor, though these are joined."""
        if len(tensors) > 1:
            self._layout = " + ".join(f"{each.numel()} of {each.dtype}" for each in tensors)

    def _joined(
        self, tensors: Sequence[Tensor], rows: int
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """A joint buffer, and each tensor's part of it. Row i has block i of every tensor."""
        dtypes = [self._dtype_for(tensor) for tensor in tensors]
        mixed = len(set(dtypes)) > 1
        if mixed and self._reduction:
            raise ValueError(f"the tensors' types are {dtypes}, but a reduction needs one")
        # Mixed types travel as bytes, each part aligned for any type.
        widths = [tensor.numel() // rows * (tensor.itemsize if mixed else 1) for tensor in tensors]
        padded_widths = [-(-width // 16) * 16 for width in widths] if mixed else widths
        dtype = torch.uint8 if mixed or not dtypes else dtypes[0]
        like = tensors[0] if tensors else torch.empty(0, device="cpu")
        joined = like.new_empty((rows, sum(padded_widths)), dtype=dtype)
        if self._layout:
            name_type(joined, self._layout)
        parts = joined.split_with_sizes(padded_widths, 1)
        return joined, [
            (tensor, part[:, :width].view(each) if mixed else part)
            for tensor, part, width, each in zip(tensors, parts, widths, dtypes, strict=True)
            if width
        ]

    def read_all(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        """The tensors' elements, one tensor after the other in each of `rows`."""
        sources = [values_of(each, "an input", lazy=True).detach() for each in tensors]
        joined, parts = self._joined(sources, rows)
        self.fill(
            joined, lambda: [part.copy_(_shaped_as(each, part)) for each, part in parts], *sources
        )
        return self._scaled(joined)

    def write_all(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        joined, parts = self._joined([self.output(each) for each in tensors], rows)
        self.copies += parts
        return joined
