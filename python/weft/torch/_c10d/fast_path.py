"""Blocking collectives on ordinary tensors, straight to C.

PyTorch's dispatcher and a Work cost many times what a small collective does. A fast path takes the
back end and the arguments of its method. It makes the same call and returns True, or does
nothing and returns False, which leaves every unusual case to the back end.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

from torch import Tensor

from weft import _core
from weft._arguments import NO_BUFFER, Buffer
from weft._streams import HOST
from weft.torch._c10d.backend import WeftBackend
from weft.torch._c10d.reduction import OPS
from weft.torch._tensors import host_buffer

_OPS = {op: _core.OPS[name] for op, name in OPS.items()}

FastPath = Callable[[WeftBackend, tuple[Any, ...]], bool]


def _addresses(parts: list[Tensor], like: Buffer) -> list[int] | None:
    """The addresses of `parts`, if all have the size and type of `like` and none is repeated."""
    addresses = [like[0]]
    for part in parts:
        block = host_buffer(part)
        if block is None or block[1] != like[1] or block[2] != like[2]:
            return None
        addresses.append(block[0])
    # Gloo allows one tensor to appear several times.
    return addresses[1:] if len(set(addresses)) == len(addresses) else None


def _for_tensors(name: str, reduces: bool = False, rooted: bool = False) -> FastPath:
    """For a method that takes an output and an input, or a list of one tensor that is both."""

    def fast_path(backend: WeftBackend, args: tuple[Any, ...]) -> bool:
        group = backend.group
        if len(args) == 3:
            dst, src = host_buffer(args[0]), host_buffer(args[1])
        else:
            dst = src = host_buffer(args[0][0]) if len(args[0]) == 1 else None
        op = _OPS.get(hash(args[-1].reduceOp)) if reduces else 0
        root = args[-1].rootRank if rooted else 0
        if src is None or dst is None or op is None or not 0 <= root < group.size:
            return False
        if rooted and args[-1].rootTensor:
            return False
        backend.calls += 1
        _core.collective(group._handle, name, src, dst, op, root, b"", None, None)
        return True

    return fast_path


def _for_lists(name: str, reduces: bool = False, rooted: bool = False) -> FastPath:
    """For a method that gathers into a list or scatters from one. If `rooted`, only there."""
    scatters = "scatter" in name

    def fast_path(backend: WeftBackend, args: tuple[Any, ...]) -> bool:
        group, (outputs, inputs, opts) = backend.group, args
        own, lists = (outputs, inputs) if scatters else (inputs, outputs)
        single = host_buffer(own[0]) if len(own) == 1 else None
        op = _OPS.get(hash(opts.reduceOp)) if reduces else 0
        root = opts.rootRank if rooted else 0
        if single is None or op is None or not 0 <= root < group.size:
            return False
        addresses: list[int] | None = []
        if not rooted or root == group.rank:
            is_whole = len(lists) == 1 and len(lists[0]) == group.size
            addresses = _addresses(lists[0], single) if is_whole else None
        elif lists:
            return False
        if addresses is None:
            return False
        backend.calls += 1
        _core.list_collective(group._handle, name, single, addresses, op, root)
        return True

    return fast_path


def _barrier(backend: WeftBackend, _args: tuple[Any, ...]) -> bool:
    group = backend.group
    if group._current.device != HOST:  # the back end first waits for the GPU's calls
        return False
    backend.calls += 1
    _core.collective(group._handle, "barrier", NO_BUFFER, NO_BUFFER, 0, 0, b"", None, None)
    return True


def _all_to_all(backend: WeftBackend, args: tuple[Any, ...]) -> bool:
    group, (output, input, output_splits, input_splits, _) = backend.group, args
    src, dst, size = host_buffer(input), host_buffer(output), group.size
    if output_splits or input_splits or not (src and dst and input.ndim and output.ndim):
        return False
    if src[0] == dst[0] or input.shape[0] % size or output.shape[0] % size:
        return False
    counts = array("q", [src[1] // size] * size + [dst[1] // size] * size).tobytes()
    backend.calls += 1
    _core.collective(group._handle, "all_to_all_v", src, dst, 0, 0, counts, None, None)
    return True


FAST_PATHS: dict[str, FastPath] = {
    "barrier": _barrier,
    "broadcast": _for_tensors("broadcast", rooted=True),
    "allreduce": _for_tensors("all_reduce", reduces=True),
    "reduce": _for_tensors("reduce", reduces=True, rooted=True),
    "all_gather_single": _for_tensors("all_gather"),
    "reduce_scatter_single": _for_tensors("reduce_scatter", reduces=True),
    "allgather": _for_lists("all_gather"),
    "gather": _for_lists("gather", rooted=True),
    "scatter": _for_lists("scatter", rooted=True),
    "reduce_scatter": _for_lists("reduce_scatter", reduces=True),
    "all_to_all_single": _all_to_all,
}
