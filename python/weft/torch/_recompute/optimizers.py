"""The memory that a model's optimizers have yet to take."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from weft.torch._recompute.memory import plain_tensors

# Of an optimizer that is unknown, or not made yet: as many as AdamW's.
_USUAL_COPIES = 2


class Needs(NamedTuple):
    state_bytes: int  # of PyTorch's optimizers that exist
    guessed_bytes: int  # of the state of all others
    stepping_bytes: int  # in an optimizer's step, beside the state: new gradients and temporaries


def _copies(optimizer: optim.Optimizer, options: Mapping[str, Any]) -> int | None:
    """How many copies of each parameter the optimizer's state holds, if that is known."""
    momentum = bool(options.get("momentum"))
    if isinstance(optimizer, optim.SGD | optim.Muon):
        return int(momentum)
    if isinstance(optimizer, optim.RMSprop):
        return 1 + momentum + bool(options["centered"])
    if isinstance(optimizer, optim.Adam):  # and AdamW
        return 2 + bool(options["amsgrad"])
    if isinstance(optimizer, optim.Adafactor):  # a row and a column
        return 0
    if isinstance(optimizer, optim.Adagrad | optim.ASGD):
        return 1
    if isinstance(optimizer, optim.LBFGS):
        return 2 * int(options["history_size"]) + 2
    is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
    return _USUAL_COPIES if is_pytorchs else None


def _temporary_bytes(options: Mapping[str, Any], sizes: list[int], device: torch.device) -> int:
    """A step handles one parameter at a time, or with `foreach` all of a group's at once."""
    if options.get("fused") or not sizes:
        return 0
    divides = "eps" in options  # by the root of a moment
    decays = bool(options.get("weight_decay")) and not options.get("decoupled_weight_decay")
    changed_gradients = int(decays or bool(options.get("maximize")))
    if options.get("foreach") or (options.get("foreach") is None and device.type != "cpu"):
        return (divides + changed_gradients) * sum(sizes)
    # The root, the quotient, and the quotient of the parameter before.
    pairs = zip([0, *sizes], sizes, strict=False)
    return max(divides * (2 * size + last) + changed_gradients * size for last, size in pairs)


def _trained(parameters: Iterable[Tensor], device: torch.device) -> dict[Tensor, int]:
    """With the bytes of this rank's shard."""
    return {
        each: sum(part.nbytes for part in plain_tensors(each) if part.device == device)
        for each in parameters
        if each.requires_grad
    }


def _optimizers_of(parameters: set[Tensor]) -> Iterator[optim.Optimizer]:
    """A parameter does not know its optimizer, so this searches the process's objects."""
    gc.collect()
    for each in gc.get_objects():
        if issubclass(type(each), optim.Optimizer):
            groups = getattr(each, "param_groups", ())
            if any(not parameters.isdisjoint(group["params"]) for group in groups):
                yield each


def _is_wrapper(optimizer: optim.Optimizer) -> bool:
    """Such as ZeroRedundancyOptimizer, whose inner optimizer has this rank's share."""
    return any(isinstance(each, optim.Optimizer) for each in vars(optimizer).values())


def needs_of(model: nn.Module, device: torch.device) -> Needs:
    own = _trained(model.parameters(), device)
    unclaimed = dict(own)
    # Their gradients, and so a step's temporaries, have only the rows that were looked up.
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    sparse = {each.weight for each in tables if each.sparse}
    known: dict[Tensor, int] = {}
    guessed: dict[Tensor, int] = {}
    temporaries = 0
    for optimizer in _optimizers_of(set(own)):
        for group in optimizer.param_groups:
            sizes = _trained(group["params"], device)
            for parameter in sizes:
                unclaimed.pop(parameter, None)
            if _is_wrapper(optimizer):
                continue
            copies = _copies(optimizer, group)
            table, count = (guessed, _USUAL_COPIES) if copies is None else (known, copies)
            for parameter, size in sizes.items():
                if not optimizer.state.get(parameter):
                    table[parameter] = max(table.get(parameter, 0), count * size)
            if copies is not None:
                dense = [size for each, size in sizes.items() if each not in sparse]
                temporaries = max(temporaries, _temporary_bytes(group, dense, device))
    gradients = sum(size for each, size in own.items() if each.grad is None and each not in sparse)
    return Needs(
        sum(known.values()),
        sum(guessed.values()) + _USUAL_COPIES * sum(unclaimed.values()),
        gradients + temporaries,
    )
