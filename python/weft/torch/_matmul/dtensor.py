"""Grouped products of DTensors: from their placements to this rank's operands, and back.

Along each dimension of the mesh, the placements must be those of one of `_SPLITS`. A plain tensor
is taken to have the placement that the split needs, as PyTorch's parallel styles take their input.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from weft import InvalidArgumentError
from weft.torch._groups import AnyGroup, name_of, named
from weft.torch._matmul.operands import Operands

_WHOLE = "whole"


class _Split(NamedTuple):
    """Along what each operand is sharded. None: it must be plain, or for the bias absent."""

    x: str | None
    weight: str
    bias: str | None


_REPLICATED = _Split(_WHOLE, _WHOLE, _WHOLE)
_COLUMNS = _Split(_WHOLE, "n", "n")
_ROWS = _Split("rows", _WHOLE, _WHOLE)
_EXPERTS = _Split(None, "groups", "groups")
_DEPTH = _Split("k", "k", None)
_SUMMED = _Split("k", "k", _WHOLE)  # along the group of a fused product
_SPLITS = _REPLICATED, _COLUMNS, _ROWS, _EXPERTS, _DEPTH

# Each operand's dimensions, from its last.
_DIMENSIONS = {"x": ("k", "rows"), "weight": ("n", "k", "groups"), "bias": ("n", "groups")}


def has_dtensor(operands: Operands) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in operands.tensors())


def _sharded_along(name: str, tensor: Tensor, axis: int) -> str | None:
    if not isinstance(tensor, DTensor):
        return None
    placement = tensor.placements[axis]
    if type(placement) is not Shard:
        return _WHOLE if placement.is_replicate() else "partial or strided"
    names = _DIMENSIONS[name]
    return names[min((-1 - placement.dim) % tensor.ndim, len(names) - 1)]


def _fits(split: _Split, operands: Operands, axis: int) -> bool:
    if split.bias is None and operands.bias:
        return False
    return all(
        _sharded_along(name, tensor, axis) in (None, wanted)
        for name, wanted in zip(_DIMENSIONS, split, strict=True)
        for tensor in getattr(operands, name)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _same_ranks(axis_name: str, group_name: str) -> bool:
    axis, group = named(axis_name), named(group_name)
    if not isinstance(axis, dist.ProcessGroup) or not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError("with DTensors the group must be a process group or a mesh")
    return dist.get_process_group_ranks(axis) == dist.get_process_group_ranks(group)


def _mesh_of(operands: Operands) -> DeviceMesh:
    for name in _DIMENSIONS:
        kinds = [isinstance(tensor, DTensor) for tensor in getattr(operands, name)]
        if any(kinds) and not all(kinds):
            raise InvalidArgumentError(f"{name} holds DTensors and others, but must hold one kind")
    first, *others = [t.device_mesh for t in operands.tensors() if isinstance(t, DTensor)]
    if any(mesh != first for mesh in others):
        raise InvalidArgumentError("the DTensors are on different meshes, but must share one")
    return first


def _summed_axis(mesh: DeviceMesh, group: AnyGroup) -> int:
    for axis in range(mesh.ndim):
        if _same_ranks(name_of(mesh.get_group(axis)), name_of(group)):
            return axis
    raise InvalidArgumentError("the group must be one dimension of the DTensors' mesh")


def _split_along(operands: Operands, axis: int, reduction: str, is_summed: bool) -> _Split:
    keeps_rows = not (operands.group_list or operands.stacked or reduction == "reduce_scatter")
    if is_summed:
        allowed = [_SUMMED]
        rule = "x and the weight must be sharded along k, and the bias replicated"
    elif any(isinstance(weight, DTensor) for weight in operands.weight):
        allowed = [split for split in _SPLITS if split != _ROWS or keeps_rows]
        rule = "they must split the product by columns, rows, groups or, without a bias, k"
    else:
        allowed, rule = [], "the weight must be a DTensor too"
    for split in allowed:
        if _fits(split, operands, axis):
            return split
    found = [
        f"{name} is {tensor.placements[axis]!r}"
        for name in _DIMENSIONS
        for tensor in getattr(operands, name)[:1]
        if isinstance(tensor, DTensor)
    ]
    raise InvalidArgumentError(
        f"along dimension {axis} of the mesh {' and '.join(found)}, but {rule}"
    )


class Layout:
    """How the DTensors among the operands of a product divide it. `reduction` is "" for none."""

    def __init__(self, operands: Operands, reduction: str, group: AnyGroup) -> None:
        self._operands = operands
        self._mesh = mesh = _mesh_of(operands)
        self._scatters = reduction == "reduce_scatter"
        self._gives_dtensors = any(isinstance(x, DTensor) for x in operands.x)
        summed = _summed_axis(mesh, group) if reduction else -1
        self._splits = [
            _split_along(operands, axis, reduction, axis == summed) for axis in range(mesh.ndim)
        ]
        if self._scatters and self._gives_dtensors:
            for rows, *_ in operands.output_shapes():
                if rows % mesh.size(summed) != 0:  # a DTensor would cut them elsewhere
                    raise InvalidArgumentError(
                        f"an output has {rows} rows, but as a DTensor must have a multiple of "
                        f"{mesh.size(summed)}"
                    )

    def _local(self, tensor: Tensor, partial_under: _Split) -> Tensor:
        """Under the split `partial_under`, each rank computes a partial sum of the gradient."""
        is_partial = [split == partial_under for split in self._splits]
        if not isinstance(tensor, DTensor):
            if not any(is_partial) or not tensor.requires_grad:
                return tensor
            tensor = DTensor.from_local(tensor, self._mesh, [Replicate()] * self._mesh.ndim)
        gradient = [
            Partial() if partial else placement
            for partial, placement in zip(is_partial, tensor.placements, strict=True)
        ]
        return tensor.to_local(grad_placements=gradient)

    def local_operands(self) -> Operands:
        x, weight, bias, *rest = self._operands
        return Operands(
            [self._local(tensor, _COLUMNS) for tensor in x],
            [self._local(tensor, _ROWS) for tensor in weight],
            [self._local(tensor, _ROWS) for tensor in bias],
            *rest,  # type: ignore[arg-type]
        )

    def _placement(self, axis: int, index: int, ndim: int) -> Placement:
        split = self._splits[axis]
        if split == _ROWS:
            x: Any = self._operands.x[index]
            return Shard(x.placements[axis].dim)
        if split == _COLUMNS:
            return Shard(ndim - 1)
        if split == _SUMMED and self._scatters:
            return Shard(0)
        return Partial() if split == _DEPTH else Replicate()

    def results(self, outputs: list[Tensor]) -> list[Tensor]:
        """DTensors if x holds such, and otherwise this rank's outputs as they are."""
        if not self._gives_dtensors:
            return outputs
        shapes = self._operands.output_shapes()
        return [
            DTensor.from_local(
                output,
                self._mesh,
                [self._placement(axis, index, output.ndim) for axis in range(self._mesh.ndim)],
                shape=torch.Size(shapes[index]),
                stride=tuple(make_contiguous_strides_for(shapes[index])),
            )
            for index, output in enumerate(outputs)
        ]
