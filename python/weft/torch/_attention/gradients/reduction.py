"""Summing gradients over a context group, each contribution once.

After a reduction every rank holds the same total. If a further micro-batch is added to it, the next
reduction must not sum that total again, so all ranks but the first take it out.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakTensorKeyDictionary

import weft
from weft.torch import _device
from weft.torch._attention.gradients import data_parallel, detached
from weft.torch._attention.gradients.signatures import differing, signature
from weft.torch._attention.guard import setup


@dataclass
class Total:
    """Says that a gradient holds a total, which every rank of the group has."""

    rank: int
    # The parameters reduced with it. DDP and FSDP2 add to those that a rank's tokens miss.
    siblings: list[weakref.ref[Tensor]] = field(default_factory=list)
    grad: weakref.ref[Tensor] | None = None  # which holds it; None once it has been taken out
    copy: Tensor | None = None  # of the total, once something has been added to it
    version: int = 0  # of the gradient, after that addition


# By the gradient, so that an entry ends with `zero_grad`.
totals = WeakTensorKeyDictionary()
_latest = WeakTensorKeyDictionary()  # the same, by the parameter


def note_total(parameter: Tensor, grad: Tensor | None, total: Total) -> None:
    if grad is not None:
        total.grad, total.version = weakref.ref(grad), grad._version
        totals[grad] = _latest[parameter] = total


def forget_total(grad: Tensor | None) -> None:
    totals.pop(grad).grad = None


def follow_replaced_gradients() -> None:
    """Before a backward pass. A program or DDP may have put a copy in the place of a total, and
    after `zero_grad` DDP may bring the old tensor back with new values."""
    for parameter, total in list(_latest.items()):
        grad = total.grad and total.grad()
        if grad is not None and grad is parameter.grad:
            continue
        del _latest[parameter]
        if grad is not None:
            del totals[grad]
        if total.grad and parameter.grad is not None and parameter.grad not in totals:
            note_total(parameter, parameter.grad, total)
            total.version = -1  # as after a change in place


def total_in(grad: Tensor | None) -> Total | None:
    total: Total | None = None if grad is None else totals.get(grad)
    if grad is None or total is None or total.copy is None or total.version == grad._version:
        return total
    if _local(grad).any():
        raise weft.InvalidArgumentError(
            "reduce_gradients: a gradient was reduced, added to and then changed in place, so "
            "its reduced part is unknown: reduce it before changing it"
        )
    forget_total(grad)  # zeroed in place
    return None


def _count_once(grad: Tensor | None) -> None:
    if grad is None or (total := total_in(grad)) is None:
        return
    forget_total(grad)
    if total.rank > 0:
        local = _local(grad).detach()
        local.zero_() if total.copy is None else local.sub_(_local(total.copy))


def count_once(grads: Iterable[Tensor | None]) -> None:
    """Leaves the totals in `grads`, and in their siblings, on the first rank alone."""
    for grad in grads:
        if total := total_in(grad):
            _count_once(grad)
            for sibling in total.siblings:
                _count_once(getattr(sibling(), "grad", None))


def _local(grad: Tensor) -> Tensor:
    return grad._local_tensor if isinstance(grad, DTensor) else grad


def _forget_overwritten(group: weft.Group, parameters: list[nn.Parameter]) -> None:
    """A program may have written its own values over a total."""
    signatures = [signature(each.grad) for each in parameters]
    for parameter, differs in zip(parameters, differing(group, signatures), strict=True):
        if differs:
            forget_total(parameter.grad)


def reduce_gradient(group: weft.Group, parameter: nn.Parameter, op: str) -> Tensor:
    """A missing gradient counts as zeros."""
    grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    parameter.grad = grad = grad if grad.layout == torch.strided else grad.to_dense()
    local = _local(grad).detach()
    group.all_reduce(result := _device.in_plain_format(local).contiguous(), op=op)
    if result is not local:
        local.copy_(result)
    return grad


def reduce_gradients(group: weft.Group, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        group.refuse("reduce_gradients", f"model is a {type(model).__name__}, but must be a module")
    if group.size == 1:
        return
    named = data_parallel.unsummed(group, model)
    setup.check(group, model, named)
    with group._refusing("reduce_gradients"):
        found = [total_in(each.grad) for _, each in named]
    # A rank's tokens may miss a parameter, such as an expert, that another's reach.
    flags = torch.tensor(
        [
            [each.grad is not None for _, each in named],
            [each is None or each.copy is not None for each in found],
            [data_parallel.is_scaled(each) for _, each in named],
        ],
        dtype=torch.bool,
        device="cpu",
    )
    group.all_reduce(flags, op="max")
    reached, changed, scaled = flags
    parameters = [each for _, each in named]

    detached.check("reduce_gradients", group, named)
    if kept := list(itertools.compress(parameters, (~changed).tolist())):
        _forget_overwritten(group, kept)
    siblings: list[weakref.ref[Tensor]] = []
    for parameter, is_reached, is_changed, is_scaled in zip(
        parameters, reached.tolist(), changed.tolist(), scaled.tolist(), strict=True
    ):
        if is_reached and is_scaled:
            _count_once(parameter.grad)
            reduce_gradient(group, parameter, "avg")
        elif is_reached and (is_changed or parameter.grad not in totals):
            _count_once(parameter.grad)
            note_total(
                parameter, reduce_gradient(group, parameter, "sum"), Total(group.rank, siblings)
            )
            siblings.append(weakref.ref(parameter))
