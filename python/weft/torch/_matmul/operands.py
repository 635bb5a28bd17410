"""The arguments of a grouped product, their shapes, and what they must satisfy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weft import InvalidArgumentError
from weft.torch import _device
from weft.torch._compat import at_least_zero
from weft.torch._tensors import FLOAT_TYPES, values_of

PANEL_COLUMNS = 16


def host_values(tensor: Tensor, name: str) -> Tensor:
    """C reads CPU tensors. On other devices PyTorch multiplies, and takes any strides."""
    return values_of(tensor, name) if tensor.is_cpu else _device.in_plain_format(tensor)


class Operands(NamedTuple):
    """The arguments, as the operators take them. What was not given is an empty list."""

    x: list[Tensor]
    weight: list[Tensor]
    bias: list[Tensor]
    group_list: list[int]
    counts: bool  # group_list holds counts, and not ends
    stacked: bool  # there is one output
    packed_columns: list[int]  # n of each weight, if they are packed

    def tensors(self) -> list[Tensor]:
        return [*self.x, *self.weight, *self.bias]

    def converted(self, convert: Callable[[Tensor, str], Tensor]) -> Operands:
        """With `convert(tensor, name)` in the place of each tensor."""
        return Operands(
            [convert(tensor, "x") for tensor in self.x],
            [convert(tensor, "a weight") for tensor in self.weight],
            [convert(tensor, "a bias") for tensor in self.bias],
            self.group_list,
            self.counts,
            self.stacked,
            self.packed_columns,
        )

    def group_rows(self) -> list[int]:
        if not self.group_list:
            return [math.prod(x.shape[:-1]) for x in self.x]
        if self.counts:
            return self.group_list
        return [end - start for start, end in itertools.pairwise([0, *self.group_list])]

    def group_columns(self) -> list[int]:
        columns = self.packed_columns or [w.shape[-1] if w.ndim else 0 for w in self.weight]
        return columns * self.weight[0].shape[0] if self.has_one_weight() else columns

    def weights(self) -> Sequence[Tensor]:
        return self.weight[0].unbind() if self.has_one_weight() else self.weight

    def biases(self) -> Sequence[Tensor]:
        return (
            self.bias[0].unbind() if len(self.bias) == 1 and self.bias[0].ndim == 2 else self.bias
        )

    def has_one_weight(self) -> bool:
        return len(self.weight) == 1 and self.weight[0].ndim == (4 if self.packed_columns else 3)

    def output_shapes(self) -> list[tuple[int, ...]]:
        """Also of operands that `check` refuses, so that compiling does not fail on one rank."""
        columns = self.group_columns()
        if self.stacked:
            return [(sum(math.prod(x.shape[:-1]) for x in self.x), columns[0] if columns else 0)]
        if self.group_list:
            rows: list[Any] = [at_least_zero(each) for each in self.group_rows()]
            return list(zip(rows, columns, strict=False))
        return [(*(x.shape[:-1] or (1,)), n) for x, n in zip(self.x, columns, strict=False)]

    def check(self) -> None:
        _check_kinds(self)
        if self.group_list:
            _check_group_list(self)
        groups = len(self.group_list or self.x)
        if groups == 0:
            raise InvalidArgumentError("x is empty, but must hold a tensor")
        columns, biases = self.group_columns(), self.biases()
        for name, given in (("weights", columns), ("biases", biases or columns)):
            if len(given) != groups:
                source = "group_list" if self.group_list else "x"
                raise InvalidArgumentError(
                    f"{source} has {groups} groups, but there are {len(given)} {name}"
                )
        # Where all groups have the same shapes, the first stands for them.
        alike = self.group_list and self.has_one_weight() and not biases
        weights = [self.weight[0][0]] if alike else self.weights()
        for index, (w, n) in enumerate(zip(weights, columns, strict=False)):
            x = self.x[0 if self.group_list else index]
            _check_shapes(
                index, x, w, biases[index] if biases else None, n, bool(self.packed_columns)
            )
            if self.stacked and n != columns[0]:
                raise InvalidArgumentError(
                    f"group {index} has {n} columns and group 0 has {columns[0]}, but they must "
                    "be equal to share one output"
                )


def _check_kinds(operands: Operands) -> None:
    first = next(iter(operands.x), None)
    if first is None:
        return
    if first.dtype not in FLOAT_TYPES:
        raise InvalidArgumentError(
            f"x[0] is {first.dtype}, but must be float32, bfloat16 or float16"
        )
    wide_bias = bool(operands.bias) and operands.bias[0].dtype == torch.float32
    for name, tensors, dtype in (
        ("x", operands.x, first.dtype),
        ("weight", operands.weight, first.dtype),
        ("bias", operands.bias, torch.float32 if wide_bias else first.dtype),
    ):
        for index, tensor in enumerate(tensors):
            if tensor.dtype != dtype:
                like = "bias[0]" if name == "bias" and wide_bias else "x[0]"
                raise InvalidArgumentError(
                    f"{name}[{index}] is {tensor.dtype}, but must be {dtype}, as {like} is"
                )
            if tensor.device != first.device or tensor.layout is not torch.strided:
                raise InvalidArgumentError(
                    f"{name}[{index}] is {tensor.layout} on {tensor.device}, but must be dense and "
                    f"on {first.device}, as x[0] is"
                )


def _check_group_list(operands: Operands) -> None:
    entries = operands.group_list
    if len(operands.x) != 1 or operands.x[0].ndim != 2:
        raise InvalidArgumentError(
            f"x has shapes {[list(x.shape) for x in operands.x]}, but with a group_list it must be "
            "one [rows, k] tensor"
        )
    rows = operands.group_rows()
    for index, count in enumerate(rows):
        if count < 0:
            least = (
                "0" if operands.counts or index == 0 else f"{entries[index - 1]}, where it starts"
            )
            raise InvalidArgumentError(
                f"group {index}: group_list[{index}] is {entries[index]}, "
                f"but must be at least {least}"
            )
    if sum(rows) != len(operands.x[0]):
        raise InvalidArgumentError(
            f"group {len(rows) - 1}: group_list ends at row {sum(rows)}, but x has "
            f"{len(operands.x[0])} rows"
        )


def _check_shapes(
    index: int, x: Tensor, w: Tensor, bias: Tensor | None, n: int, packed: bool
) -> None:
    if x.ndim < 2:
        raise InvalidArgumentError(f"group {index}: x is {list(x.shape)}, but must be [rows, k]")
    k = x.shape[-1]
    shape = (-(-n // PANEL_COLUMNS), k, PANEL_COLUMNS) if packed else (k, n)
    if w.shape != shape:
        raise InvalidArgumentError(
            f"group {index}: x has {k} columns, so the {'packed ' * packed}weight must be "
            f"{list(shape)}, but is {list(w.shape)}"
        )
    if bias is not None and bias.shape != (n,):
        raise InvalidArgumentError(
            f"group {index}: the bias is {list(bias.shape)}, but must be [{n}]"
        )
