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


def _are_like(group: weft.Group, parts: list[Tensor], own: Tensor) -> bool:
    """Whether there is a tensor like `own` for each rank."""
    shape, dtype = own.shape, own.dtype
    return len(parts) == group.size and all(
        type(part) is Tensor
        and part.shape == shape
        and part.dtype is dtype
        and part.is_cpu
        and not part.requires_grad
        for part in parts
    )


def _gather_parts(
    group: weft.Group, name: str, own: Tensor, parts: list[Tensor], root: int = 0
) -> bool:
    src = _buffer(own)
    if src is None or not _are_like(group, parts, own):
        return False
    if parts[0].is_inference() and not torch.is_inference_mode_enabled():
        return False
    stack = own.new_empty((group.size, *own.shape))
    _run(group, name, src, (stack.data_ptr(), src[1] * group.size, src[2]), 0, root)
    torch.unbind_copy(stack, out=parts)
    return True


def _scatter_parts(
    group: weft.Group,
    name: str,
    parts: list[Tensor],
    own: Tensor,
    op: int | None = 0,
    root: int = 0,
) -> bool:
    if not _are_like(group, parts, own):
        return False
    stack = torch.stack(parts)
    return _run(group, name, _buffer(stack), _buffer(own), op, root)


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
    return len(outputs) == len(inputs) == 1 and _gather_parts(
        group, "all_gather", inputs[0], outputs[0]
    )


def gather(group: weft.Group, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> bool:
    root = opts.rootRank
    if root != group.rank:
        return len(inputs) == 1 and _run(group, "gather", _buffer(inputs[0]), NO_BUFFER, 0, root)
    return len(outputs) == len(inputs) == 1 and _gather_parts(
        group, "gather", inputs[0], outputs[0], root
    )


def scatter(
    group: weft.Group, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> bool:
    root = opts.rootRank
    if root != group.rank:
        return len(outputs) == 1 and _run(group, "scatter", NO_BUFFER, _buffer(outputs[0]), 0, root)
    return len(outputs) == len(inputs) == 1 and _scatter_parts(
        group, "scatter", inputs[0], outputs[0], 0, root
    )


def reduce_scatter(
    group: weft.Group, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> bool:
    return len(outputs) == len(inputs) == 1 and _scatter_parts(
        group, "reduce_scatter", inputs[0], outputs[0], _op(opts)
    )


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
