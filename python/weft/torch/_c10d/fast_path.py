"""Calls on ordinary CPU tensors, straight to C.

PyTorch's dispatcher and the back end's staging cost many times what a small call does. A fast path
takes the group's handle, the arguments of a back end's method, and `result`. It makes the same call
as that method, or does nothing and returns NotImplemented, which leaves every unusual case to the
back end. A blocking call has None as `result`. An asynchronous call has an empty list, which gets
the Work's result, and returns its handle.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

from torch import Tensor
from torch.distributed import Work

import weft
from weft import _core
from weft._arguments import NO_BUFFER
from weft.torch._c10d.reduction import OPS
from weft.torch._c10d.work import TorchWork

_OPS = {op: _core.OPS[name] for op, name in OPS.items()}

Result: TypeAlias = list[Tensor] | None
FastPath: TypeAlias = Callable[["_core.Handle", tuple[Any, ...], Result], Any]


class DirectWork(TorchWork):
    """The Work of a fast path. It has nothing to copy back, and is quick to make and to await."""

    __slots__ = ("_handle", "_result", "number", "timeout")

    def __init__(
        self, handle: _core.Handle, result: list[Tensor], number: int, timeout: timedelta
    ) -> None:
        Work.__init__(self)
        self._handle = handle
        self._result = result
        self.number = number
        self.timeout = timeout

    @property
    def _work(self) -> weft.Work:  # type: ignore[override]
        return weft.Work(self._handle)

    _transfer = _work

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            return super().wait(timeout)
        _core.work_wait(self._handle, 0)
        return True


def _keep(result: list[Tensor], outputs: list[Tensor], inputs: list[Tensor]) -> object:
    """Fills `result`, and returns what the call keeps alive. The caller may reuse its lists."""
    result += outputs
    return (*outputs, *inputs)


def _in_place(name: str, reduces: bool = False, rooted: bool = False) -> FastPath:
    """For a method that takes a list of one tensor."""

    def fast_path(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
        tensors, opts = args
        op = _OPS.get(hash(opts.reduceOp)) if reduces else 0
        if op is None or len(tensors) != 1 or (rooted and opts.rootTensor):
            return NotImplemented
        tensor, root = tensors[0], opts.rootRank if rooted else 0
        if result is not None:
            result.append(tensor)
        keep = None if result is None else (tensor,)
        return _core.tensor_collective(group, name, tensor, tensor, op, root, keep)

    return fast_path


def _single(name: str, reduces: bool = False, rooted: bool = False) -> FastPath:
    """For a method that takes an output and an input."""

    def fast_path(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
        output, input, opts = args
        if (op := _OPS.get(hash(opts.reduceOp)) if reduces else 0) is None:
            return NotImplemented
        root = opts.rootRank if rooted else 0
        keep = None if result is None else _keep(result, [output], [input])
        return _core.tensor_collective(group, name, output, input, op, root, keep)

    return fast_path


def _coalesced(single: FastPath) -> FastPath:
    """Functional collectives call a coalesced method with one output and one input."""

    def fast_path(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
        outputs, inputs, opts = args
        if len(outputs) != 1 or len(inputs) != 1:
            return NotImplemented
        return single(group, (outputs[0], inputs[0], opts), result)

    return fast_path


def _gathering(name: str, rooted: bool = False) -> FastPath:
    def fast_path(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
        lists, own, opts = args
        keep = None if result is None else _keep(result, lists[0] if lists else [], own)
        root = opts.rootRank if rooted else 0
        return _core.list_collective(group, name, own, lists, 0, root, keep)

    return fast_path


def _scattering(name: str, reduces: bool = False, rooted: bool = False) -> FastPath:
    def fast_path(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
        own, lists, opts = args
        if (op := _OPS.get(hash(opts.reduceOp)) if reduces else 0) is None:
            return NotImplemented
        keep = None if result is None else _keep(result, own, lists[0] if lists else [])
        root = opts.rootRank if rooted else 0
        return _core.list_collective(group, name, own, lists, op, root, keep)

    return fast_path


def _barrier(group: _core.Handle, _args: tuple[Any, ...], result: Result) -> Any:
    return _core.collective(group, "barrier", NO_BUFFER, NO_BUFFER, 0, 0, b"", None, result)


def _all_to_all_single(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
    output, input, output_splits, input_splits, _ = args
    keep = None if result is None else _keep(result, [output], [input])
    return _core.tensor_all_to_all(group, output, input, output_splits, input_splits, keep)


def _all_to_all(group: _core.Handle, args: tuple[Any, ...], result: Result) -> Any:
    outputs, inputs, _ = args
    keep = None if result is None else _keep(result, outputs, inputs)
    return _core.list_all_to_all(group, outputs, inputs, keep)


def _transfer(receives: bool, has_peer: bool = True) -> FastPath:
    def fast_path(group: _core.Handle, args: tuple[Any, ...], result: Any) -> Any:
        tensors, peer, tag = args if has_peer else (args[0], None, args[1])
        result += tensors
        return _core.tensor_transfer(group, receives, tensors, peer, tag)

    return fast_path


_all_gather = _single("all_gather")
_reduce_scatter = _single("reduce_scatter", reduces=True)

# Each with the number of arguments that it takes. ProcessGroup's methods have other forms too.
FAST_PATHS: dict[str, tuple[FastPath, int]] = {
    "barrier": (_barrier, 1),
    "broadcast": (_in_place("broadcast", rooted=True), 2),
    "allreduce": (_in_place("all_reduce", reduces=True), 2),
    "allreduce_coalesced": (_in_place("all_reduce", reduces=True), 2),
    "reduce": (_in_place("reduce", reduces=True, rooted=True), 2),
    "all_gather_single": (_all_gather, 3),
    "all_gather_single_coalesced": (_coalesced(_all_gather), 3),
    "reduce_scatter_single": (_reduce_scatter, 3),
    "reduce_scatter_single_coalesced": (_coalesced(_reduce_scatter), 3),
    "gather_single": (_single("gather", rooted=True), 3),
    "allgather": (_gathering("all_gather"), 3),
    "gather": (_gathering("gather", rooted=True), 3),
    "scatter": (_scattering("scatter", rooted=True), 3),
    "reduce_scatter": (_scattering("reduce_scatter", reduces=True), 3),
    "all_to_all_single": (_all_to_all_single, 5),
    "alltoall": (_all_to_all, 3),
    "send": (_transfer(receives=False), 3),
    "recv": (_transfer(receives=True), 3),
    "recv_anysource": (_transfer(receives=True, has_peer=False), 2),
}
