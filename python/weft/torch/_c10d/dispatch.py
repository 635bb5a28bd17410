"""Tracks a call through PyTorch's dispatcher, which may drop the call or replace its tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import weft
from weft.torch._c10d.work import TorchWork
from weft.torch._tensors import is_wrapper, values_of


def is_intercepted() -> bool:
    """Whether a dispatch mode is active. A mode that traces or replays may rightly drop a call."""
    return torch._C._len_torch_dispatch_stack() > 0


def _tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    found = []
    for each in arguments:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _tensors_in(each)
    return found


def why_undispatched(arguments: Iterable[Any], error: Exception | None) -> Exception:
    """Why a call did not reach weft. A tensor without values says more than PyTorch's `error`."""
    tensors = _tensors_in(arguments)
    try:
        if not tensors and isinstance(error, NotImplementedError):
            raise weft.InvalidArgumentError("the list of tensors is empty, but must hold one")
        for tensor in tensors:
            values_of(tensor, "a tensor")
    except weft.InvalidArgumentError as reason:
        reason.__cause__ = error
        return reason
    return error or weft.InvalidArgumentError("PyTorch's dispatcher did not pass the call on")


@contextlib.contextmanager
def refusing_undispatched(group: weft.Group, name: str, *arguments: Any) -> Generator[None]:
    """For a block that calls a collective operator: refuses the call if that never reaches weft.

    The dispatcher may reject a tensor, or serve it with a kernel that only computes shapes. The
    other ranks would then pair their call with this rank's next. `arguments` are searched for the
    tensor at fault.
    """
    before = group.counters.collectives
    try:
        yield
    except weft.InvalidArgumentError as error:
        if group.counters.collectives == before:
            group.refuse(name, error)
        raise
    except Exception as error:
        if group.counters.collectives == before and not is_intercepted():
            group.refuse(name, why_undispatched(arguments, error))
        raise
    if group.counters.collectives == before and not is_intercepted():
        group.refuse(name, why_undispatched(arguments, None))


def _storages_of(tensor: Tensor) -> set[int]:
    """Its own storage, and those of the tensors among a wrapper's attributes."""
    found = set()
    with contextlib.suppress(RuntimeError):  # it has none
        found.add(tensor.untyped_storage()._cdata)
    if is_wrapper(tensor):
        for inner in _tensors_in(tree_leaves(torch._utils._get_obj_state(tensor))):
            found |= _storages_of(inner)
    return found


class Dispatch:
    """What the process group and the back end tell each other about one call."""

    __slots__ = ("_tensors", "_wrapper", "group", "opts", "reached", "work")

    def __init__(self, group: weft.Group, arguments: tuple[Any, ...]) -> None:
        self.group = group
        # Two of PyTorch's operators lose the timeout of these options.
        self.opts = arguments[-1] if arguments and hasattr(type(arguments[-1]), "asyncOp") else None
        self.reached = False
        self.work: TorchWork | None = None
        self._tensors = _tensors_in(arguments)
        wrapper = next(filter(is_wrapper, self._tensors), None)
        self._wrapper = None if wrapper is None or is_intercepted() else wrapper

    def check_output(self, output: Tensor) -> None:
        """A wrapper subclass may hand over a temporary, in which the result would be lost."""
        if self._wrapper is None or output.numel() == 0:
            return
        storage = output.untyped_storage()._cdata
        if not any(storage in _storages_of(tensor) for tensor in self._tensors):
            raise weft.InvalidArgumentError(
                f"a {type(self._wrapper).__name__} passed on a copy of an output, but must pass "
                "memory of its own"
            )


class _Current(threading.local):
    dispatch: Dispatch | None = None
    coalesced: list[TorchWork] | None = None  # the Works that `end_coalescing` waits for

    def dispatch_in(self, group: weft.Group) -> Dispatch | None:
        """The dispatch in progress, or None, as for a hook's call in another group."""
        dispatch = self.dispatch
        return dispatch if dispatch and dispatch.group is group else None


current = _Current()
