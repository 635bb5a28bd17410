"""Stand-ins for the tensors that weft cannot use where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from weft.torch._reduction import Reduction
from weft.torch._tensors import is_plain, values_of

# The caller's tensors, each with the stand-in that gets its result.
Copies: TypeAlias = Sequence[tuple[Tensor, Tensor]]


def copy_back(copies: Copies) -> None:
    # Inference mode, because only it may write both to leaves and to inference tensors.
    with torch.inference_mode():
        for tensor, stand_in in copies:
            tensor.copy_(stand_in.reshape(tensor.shape))


class Staging:
    """The tensors of one call. Stand-ins lie on their tensors' device."""

    __slots__ = ("_reduction", "copies")

    def __init__(self, reduction: Reduction | None) -> None:
        self._reduction = reduction
        self.copies: list[tuple[Tensor, Tensor]] = []

    def output(self, tensor: Tensor) -> Tensor:
        """The ordinary tensor in which the values of a caller's output lie."""
        return values_of(tensor, "an output", in_place=True)

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        return self._reduction.dtype_for(tensor.dtype) if self._reduction else tensor.dtype

    def _usable(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and self._dtype_for(tensor) == tensor.dtype

    def _scaled(self, copy: Tensor) -> Tensor:
        return self._reduction.scale(copy) if self._reduction else copy

    def _readable(self, tensor: Tensor) -> Tensor:
        if self._usable(tensor) and (not self._reduction or self._reduction.factor is None):
            return tensor
        copy = tensor.new_empty(tensor.shape, dtype=self._dtype_for(tensor))
        return self._scaled(copy.copy_(tensor.detach()))

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy that weft can read."""
        return self._readable(values_of(tensor, "an input"))

    def write(self, tensor: Tensor) -> Tensor:
        """The tensor, or a stand-in that is copied to it in the end."""
        tensor = self.output(tensor)
        return tensor if self._usable(tensor) else self.write_all([tensor])

    def update(self, tensor: Tensor) -> Tensor:
        """For a tensor that is read and written."""
        tensor = self.output(tensor)
        stand_in = self._readable(tensor)
        if stand_in is not tensor:
            self.copies.append((tensor, stand_in))
        return stand_in

    def copy_to(self, tensors: Sequence[Tensor], stand_in: Tensor) -> Tensor:
        """Gives each of the tensors what `stand_in` holds in the end, and returns that."""
        self.copies += [(self.output(tensor), stand_in) for tensor in tensors]
        return stand_in

    def _joined(
        self, tensors: Sequence[Tensor], rows: int
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Room for the tensors, and each one's part of it. Row i has block i of every tensor."""
        dtypes = [self._dtype_for(tensor) for tensor in tensors]
        mixed = len(set(dtypes)) > 1
        if mixed and self._reduction:
            raise ValueError(f"the tensors' types are {dtypes}, but a reduction needs one")
        # Mixed types travel as bytes, each part aligned for any type.
        widths = [tensor.numel() // rows * (tensor.itemsize if mixed else 1) for tensor in tensors]
        places = [-(-width // 16) * 16 for width in widths] if mixed else widths
        dtype = torch.uint8 if mixed or not dtypes else dtypes[0]
        like = tensors[0] if tensors else torch.empty(0, device="cpu")
        joined = like.new_empty((rows, sum(places)), dtype=dtype)
        parts = joined.split_with_sizes(places, 1)
        return joined, [
            (tensor, part[:, :width].view(each))
            for tensor, part, width, each in zip(tensors, parts, widths, dtypes, strict=True)
            if width
        ]

    def read_all(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        """The tensors' elements, one tensor after the other in each of `rows`."""
        joined, parts = self._joined([values_of(each, "an input") for each in tensors], rows)
        for tensor, part in parts:
            part.copy_(tensor.detach().reshape(part.shape))
        return self._scaled(joined)

    def write_all(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        joined, parts = self._joined([self.output(each) for each in tensors], rows)
        self.copies += parts
        return joined
