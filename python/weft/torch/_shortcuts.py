"""Blocking collectives on ordinary tensors, straight to C.

PyTorch's dispatcher and a Work cost many times what a small collective does. Each function here
makes the same call as the back end's method of its name and returns True, or does nothing and
returns False. All that is unusual is left to the back end.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import weft
from weft import _core
from weft._arguments import NO_BUFFER, Buffer
from weft.torch._backend import OPS

_TYPES = {
    getattr(torch, name): code
    for name, code in _core.DTYPES.items()
    if name != "bytes" and "float8" not in name
}
_OPS = {op.value: _core.OPS[name] for op, name in OPS.items()}
_ORDINARY = (Tensor, torch.nn.Parameter)


def _buffer(tensor: Tensor) -> Buffer | None:
    if type(tensor) not in _ORDINARY or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    code = _TYPES.get(tensor.dtype)
    if code is None or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return tensor.data_ptr(), tensor.numel(), code


def _run(
    group: weft.Group,
    name: str,
    src: Buffer | None,
    dst: Buffer | None,
    op: int | None = 0,
    root: int = 0,
    counts: bytes = b"",
) -> bool:
    if src is None or dst is None or op is None or not 0 <= root < group.size:
        return False
    _core.collective(group._handle, name, src, dst, op, root, counts, None, None)
    return True


def _op(opts: Any) -> int | None:
    return _OPS.get(opts.reduceOp.op.value)


def _run_list(
    group: weft.Group,
    name: str,
    own: list[Tensor],
    lists: list[list[Tensor]],
    op: int | None = 0,
    root: int = 0,
) -> bool:
    single = _buffer(own[0]) if len(own) == len(lists) == 1 else None
    if single is None or op is None:
        return False
    addresses = []
    for part in lists[0]:
        block = _buffer(part)
        if block is None or block[1:] != single[1:]:
            return False
        addresses.append(block[0])
    # Gloo lets one tensor stand in several places.
    if len({single[0], *addresses}) != group.size + 1:
        return False
    _core.list_collective(group._handle, name, single, addresses, op, root)
    return True


def barrier(group: weft.Group, opts: Any) -> bool:
    return opts.timeout.days < 0 and _run(group, "barrier", NO_BUFFER, NO_BUFFER)


def broadcast(group: weft.Group, tensors: list[Tensor], opts: Any) -> bool:
    return len(tensors) == 1 and _run(
        group, "broadcast", NO_BUFFER, _buffer(tensors[0]), 0, opts.rootRank
    )


def allreduce(group: weft.Group, tensors: list[Tensor], opts: Any) -> bool:
    data = _buffer(tensors[0]) if len(tensors) == 1 else None
    return _run(group, "all_reduce", data, data, _op(opts))


def reduce(group: weft.Group, tensors: list[Tensor], opts: Any) -> bool:
    data = _buffer(tensors[0]) if len(tensors) == 1 else None
    return _run(group, "reduce", data, data, _op(opts), opts.rootRank)


def all_gather_single(group: weft.Group, output: Tensor, input: Tensor, _opts: Any) -> bool:
    return _run(group, "all_gather", _buffer(input), _buffer(output))


def reduce_scatter_single(group: weft.Group, output: Tensor, input: Tensor, opts: Any) -> bool:
    return _run(group, "reduce_scatter", _buffer(input), _buffer(output), _op(opts))


def allgather(
    group: weft.Group, outputs: list[list[Tensor]], inputs: list[Tensor], _opts: Any
) -> bool:
    return _run_list(group, "all_gather", inputs, outputs)


def gather(group: weft.Group, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> bool:
    root = opts.rootRank
    if root != group.rank:
        return len(inputs) == 1 and _run(group, "gather", _buffer(inputs[0]), NO_BUFFER, 0, root)
    return _run_list(group, "gather", inputs, outputs, 0, root)


def scatter(
    group: weft.Group, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> bool:
    root = opts.rootRank
    if root != group.rank:
        return len(outputs) == 1 and _run(group, "scatter", NO_BUFFER, _buffer(outputs[0]), 0, root)
    return _run_list(group, "scatter", outputs, inputs, 0, root)


def reduce_scatter(
    group: weft.Group, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> bool:
    return _run_list(group, "reduce_scatter", outputs, inputs, _op(opts))


def all_to_all_single(
    group: weft.Group,
    output: Tensor,
    input: Tensor,
    output_splits: list[int],
    input_splits: list[int],
    _opts: Any,
) -> bool:
    src, dst, size = _buffer(input), _buffer(output), group.size
    if output_splits or input_splits or not (src and dst and input.ndim and output.ndim):
        return False
    if src[0] == dst[0] or input.shape[0] % size or output.shape[0] % size:
        return False
    counts = array("q", [src[1] // size] * size + [dst[1] // size] * size).tobytes()
    return _run(group, "all_to_all_v", src, dst, 0, 0, counts)


SHORTCUTS: dict[str, Callable[..., bool]] = {
    each.__name__: each
    for each in (
        barrier,
        broadcast,
        allreduce,
        reduce,
        all_gather_single,
        reduce_scatter_single,
        allgather,
        gather,
        scatter,
        reduce_scatter,
        all_to_all_single,
    )
}
