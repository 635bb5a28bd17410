"""Grouped matrix products, alone or fused with their sum over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from weft import InvalidArgumentError
from weft._arguments import integer
from weft.torch._c10d.dispatch import is_intercepted, refusing_undispatched
from weft.torch._groups import AnyGroup, name_of, weft_group
from weft.torch._matmul import operators, shortcut
from weft.torch._matmul.dtensor import Layout, has_dtensor
from weft.torch._matmul.operands import PANEL_COLUMNS, Operands
from weft.torch._tensors import autocast, check_no_tangent, values_of


@dataclass(frozen=True)
class PackedWeight:
    """What `pack_weight` gives. The format is the same on every machine, so it can be saved."""

    panels: Tensor
    columns: int


# A saved one names its class, so that must be the public name, and one that torch.load accepts.
PackedWeight.__module__ = "weft.torch"
torch.serialization.add_safe_globals([PackedWeight])

Tensors: TypeAlias = Tensor | Sequence[Tensor]
Weights: TypeAlias = Tensors | PackedWeight | Sequence[PackedWeight]
GroupList: TypeAlias = Tensor | Sequence[int] | None


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or is_intercepted()


def pack_weight(weight: Tensor) -> PackedWeight:
    """Copies a [k, n] or [groups, k, n] weight into the order in which products read it."""
    if isinstance(weight, Tensor) and weight.is_cpu and not _is_traced():
        weight = values_of(weight, "pack_weight: the weight")
    if not isinstance(weight, Tensor) or weight.ndim not in (2, 3):
        found = list(weight.shape) if isinstance(weight, Tensor) else f"a {type(weight).__name__}"
        raise InvalidArgumentError(
            f"pack_weight: the weight is {found}, but must be [k, n] or [groups, k, n]"
        )
    columns = weight.shape[-1]
    panels = -(-columns // PANEL_COLUMNS)
    padded = weight.new_zeros((*weight.shape[:-1], panels * PANEL_COLUMNS))
    padded[..., :columns] = weight.detach()
    by_panel = padded.unflatten(-1, (panels, PANEL_COLUMNS)).transpose(-3, -2)
    return PackedWeight(by_panel.contiguous(), columns)


def _as_list(given: Any, name: str, kind: type) -> list[Any]:
    items = list(given) if hasattr(given, "__iter__") and not isinstance(given, Tensor) else [given]
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise InvalidArgumentError(
                f"{name}[{index}] is a {type(item).__name__}, but must be a {kind.__name__}"
            )
    return items


def _read_group_list(given: Any) -> list[int]:
    entries = given.tolist() if hasattr(given, "tolist") else given
    if entries is not None and not isinstance(entries, list | tuple | range):
        raise InvalidArgumentError(f"group_list is {entries!r}, but must be a list of integers")
    if torch.compiler.is_compiling():  # where they may be symbols
        return list(entries or ())
    return [integer(entry, f"group_list[{i}]", 64) for i, entry in enumerate(entries or ())]


def _read(
    x: Any, weight: Any, bias: Any, group_list: Any, split_item: int, group_list_type: int
) -> Operands:
    if split_item not in (0, 1, 2, 3):
        raise InvalidArgumentError(f"split_item is {split_item!r}, but must be 0, 1, 2 or 3")
    if group_list_type not in (0, 1):
        raise InvalidArgumentError(
            f"group_list_type is {group_list_type!r}, but must be 0 for ends or 1 for counts"
        )
    weights = _as_list(weight, "weight", object)
    packed = len(weights) > 0 and isinstance(weights[0], PackedWeight)
    weights = _as_list(weights, "weight", PackedWeight if packed else Tensor)
    operands = Operands(
        _as_list(x, "x", Tensor),
        [w.panels for w in weights] if packed else weights,
        [] if bias is None else _as_list(bias, "bias", Tensor),
        _read_group_list(group_list),
        group_list_type == 1,
        split_item >= 2,
        [w.columns for w in weights] if packed else [],
    )
    if not torch.compiler.is_compiling():
        check_no_tangent(*operands.tensors())
    return operands


def _for_this_rank(
    operands: Operands, reduction: str = "", group: AnyGroup = None
) -> tuple[Operands, Layout | None]:
    """What this rank multiplies, and if there were DTensors, their layout."""
    layout = Layout(operands, reduction, group) if has_dtensor(operands) else None
    if layout is not None:
        operands = layout.local_operands()
    if torch._C._is_any_autocast_enabled():
        operands = operands.converted(lambda tensor, _name: autocast(tensor))
    return operands, layout


def _needs_operator(operands: Operands) -> bool:
    """PyTorch's dispatcher costs as much as a small product, so plain inference bypasses it."""
    return _is_traced() or any(
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or (tensor.requires_grad and torch.is_grad_enabled())
        for tensor in operands.tensors()
    )


def grouped_matmul(
    x: Tensors,
    weight: Weights,
    bias: Tensors | None = None,
    group_list: GroupList = None,
    split_item: int = 0,
    group_list_type: int = 0,
) -> list[Tensor]:
    """x[g] @ weight[g] + bias[g] for each group g, summed in float32 and rounded once.

    `x` holds a tensor for each group, or one whose rows `group_list` divides: by their cumulative
    ends, or with `group_list_type=1` by their counts. `weight` holds a [k, n] tensor for each
    group, or one [groups, k, n]. With `split_item` 0 or 1 the result holds a tensor for each group,
    and with 2 or 3 one for all, with their rows stacked.
    """
    arguments = x, weight, bias, group_list, split_item, group_list_type
    if not _is_traced() and (layer := shortcut.read(*arguments)):
        return [shortcut.multiply(*layer)]
    try:
        given = _read(*arguments)
        operands, layout = _for_this_rank(given)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"grouped_matmul: {error}") from None
    if _needs_operator(operands):
        outputs: list[Tensor] = operators.local_operator(*operands)
    else:
        outputs = operators.multiply(operands)
    return outputs if layout is None else layout.results(outputs)


def _read_strictly(
    x: Any, weight: Any, bias: Any, group_list: Any, split_item: int, group_list_type: int
) -> Operands:
    operands = _read(x, weight, bias, group_list, split_item, group_list_type)
    if (len(operands.group_list) > 0) != (split_item in (1, 3)):
        rule = "must be empty" if operands.group_list else "is required"
        raise InvalidArgumentError(f"split_item is {split_item}, so group_list {rule}")
    if not operands.x:
        raise InvalidArgumentError("x is empty, but must hold a tensor")
    return operands


def _fused(reduction: str, group: AnyGroup, *arguments: Any) -> list[Tensor]:
    if torch.compiler.is_compiling():
        operands, layout = _for_this_rank(_read_strictly(*arguments), reduction, group)
        outputs: list[Tensor] = operators.sum_operator(*operands, reduction, name_of(group))
        return outputs if layout is None else layout.results(outputs)

    ranks, name = weft_group(group), f"grouped_matmul_{reduction}"
    if reduction == "all_reduce" and not is_intercepted():
        with ranks._refusing(name):
            layer = shortcut.read(*arguments)
        if layer and (y := shortcut.multiply_and_all_reduce(layer, ranks)) is not None:
            return [y]
    with ranks._refusing(name):
        operands, layout = _for_this_rank(_read_strictly(*arguments), reduction, group)
        if any(tensor.is_meta for tensor in operands.tensors()):
            raise InvalidArgumentError("a tensor is on the meta device, but must have values")
    if _needs_operator(operands):
        with refusing_undispatched(ranks, name, operands):
            outputs = operators.sum_operator(*operands, reduction, name_of(group))
    else:
        outputs = operators.multiply_and_sum(operands, reduction, ranks)
    return outputs if layout is None else layout.results(outputs)


def grouped_matmul_all_reduce(
    x: Tensors,
    weight: Weights,
    group: AnyGroup = None,
    bias: Tensors | None = None,
    group_list: GroupList = None,
    split_item: int = 0,
    group_list_type: int = 0,
) -> list[Tensor]:
    """A collective: `grouped_matmul` summed over the ranks, each of which may have its own k.

    Every rank gets the same bits. The bias counts once: all ranks pass it, and rank 0's is added.
    `group_list` is required with `split_item` 1 and 3, and empty otherwise. As in any
    tensor-parallel layer, the backward pass takes the gradient to be the same on all ranks.
    """
    return _fused("all_reduce", group, x, weight, bias, group_list, split_item, group_list_type)


def grouped_matmul_reduce_scatter(
    x: Tensors,
    weight: Weights,
    group: AnyGroup = None,
    bias: Tensors | None = None,
    group_list: GroupList = None,
    split_item: int = 0,
    group_list_type: int = 0,
) -> list[Tensor]:
    """Of each tensor that `grouped_matmul_all_reduce` gives, `tensor.tensor_split(size)[rank]`."""
    return _fused("reduce_scatter", group, x, weight, bias, group_list, split_item, group_list_type)
