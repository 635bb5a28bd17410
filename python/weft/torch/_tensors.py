"""From a tensor to its values in memory. Importing this lets any weft.Group take tensors."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor, wait_tensor

from weft import _core
from weft._arguments import DESCRIBERS, Buffer, element_type
from weft._device import GpuStreams
from weft._errors import InvalidArgumentError
from weft._groups import Group
from weft.torch import _device

# What attention and matrix products compute in, with C's codes.
FLOAT_TYPES = {
    getattr(torch, name): _core.DTYPES[name] for name in ("float32", "bfloat16", "float16")
}

# The classes whose memory is known to hold their values.
ORDINARY: set[type] = {Tensor, torch.nn.Parameter}


def values_of(tensor: Tensor, name: str, *, in_place: bool = False, lazy: bool = False) -> Tensor:
    """An ordinary tensor whose memory, read by its strides, holds the values of `tensor`.

    Every tensor passes through here before C gets its address. The result may be a copy, and
    gradients flow through it. What has no such values raises, under `name`.

    With `in_place` the result is never a copy, so that it can be written. It may then still have a
    lazy sign or an NPU's private format: write it with PyTorch's operators unless it `is_plain`.
    With `lazy` an input keeps those too, so that it can be read later.
    """
    if host_buffer(tensor):
        return tensor
    if type(tensor) not in ORDINARY:
        tensor = _unwrap(tensor, name, in_place)
    if not tensor.is_cpu and not _device.holds(tensor):
        raise InvalidArgumentError(
            f"{name} is on {tensor.device}, but must be on the CPU or CUDA, or on an NPU"
        )
    if kind := _special_kind(tensor):
        raise InvalidArgumentError(f"{name} is {kind}, but must be dense")
    if tensor._is_zerotensor():
        if in_place:
            raise InvalidArgumentError(f"{name} is a zero tensor, but must have memory")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    _check_memory(tensor, name, in_place)
    if in_place or lazy:
        return tensor
    return _device.in_plain_format(tensor).resolve_conj().resolve_neg()


def is_plain(tensor: Tensor) -> bool:
    """Whether the memory of a result of `values_of`, read in order, is its elements."""
    return tensor.is_contiguous() and not (
        tensor.is_conj() or tensor.is_neg() or _device.has_private_format(tensor)
    )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class runs the operators, and so alone knows what its values are."""
    kind = type(tensor)
    return kind not in ORDINARY and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def autocast(tensor: Tensor) -> Tensor:
    """As autocast treats the operands of PyTorch's own products and attention."""
    device = tensor.device.type
    if device not in ("cpu", *_device.TYPES) or not torch.is_autocast_enabled(device):
        return tensor
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if eligible else tensor


def check_no_tangent(*tensors: Tensor) -> None:
    """Refuses forward-mode tangents, which weft's operators would drop."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise InvalidArgumentError("a tensor has a tangent, but gradients go only backwards")


def _unwrap(tensor: Tensor, name: str, in_place: bool) -> Tensor:
    kind = type(tensor).__name__
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"{name} is a {kind}, but must be a tensor")
    if isinstance(tensor, AsyncCollectiveTensor):
        wait_for_lazy_view(tensor)
        # Only an operator on the wrapper keeps its place in the autograd graph.
        tracked = tensor.requires_grad and torch.is_grad_enabled() and not in_place
        inner: Tensor = tensor.clone() if tracked else tensor.trigger_wait()
        return inner if type(inner) in ORDINARY else _unwrap(inner, name, in_place)
    if is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor):
        hint = ": pass its to_local() or full_tensor()" if hasattr(tensor, "to_local") else ""
        raise InvalidArgumentError(
            f"{name} is a {kind}, but must be a tensor whose memory holds its values{hint}"
        )
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


def wait_for_lazy_view(pending: AsyncCollectiveTensor) -> None:
    """PyTorch would resolve the sign into a copy, and then wait for that copy instead."""
    view = pending.elem
    if view.is_conj() or view.is_neg():
        view = view.conj() if view.is_conj() else view
        wait_tensor(torch._neg_view(view) if view.is_neg() else view)
        pending.completed = True


def _special_kind(tensor: Tensor) -> str:
    if tensor.is_nested:
        return "nested"
    if tensor.layout is not torch.strided:
        return str(tensor.layout)
    if tensor.is_quantized:
        return "quantized"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "wrapped by a transform of torch.func"
    return ""


def _check_memory(tensor: Tensor, name: str, in_place: bool) -> None:
    """Checks that the elements lie in the storage and, if they are written, do not overlap."""
    count, shape, strides = tensor.numel(), tensor.shape, tensor.stride()
    if count == 0:
        return
    span, interleaved = 1, False
    for step, n in sorted(zip(strides, shape, strict=True)):
        interleaved |= n > 1 and step < span
        span += (n - 1) * step

    # FSDP, for one, frees a parameter's storage and keeps its shape.
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    if held < needed:
        raise InvalidArgumentError(f"{name} has a storage of {held} bytes, but needs {needed}")

    if in_place and interleaved and (span < count or _distinct_offsets(tensor, span) < count):
        raise InvalidArgumentError(
            f"{name} has shape {list(shape)} and strides {strides}, but its elements must not "
            "share memory"
        )


def _distinct_offsets(tensor: Tensor, span: int) -> int:
    """Dimensions can interleave without overlapping, so only the offsets themselves tell."""
    return len(torch.arange(span, device="cpu").as_strided(tensor.shape, tensor.stride()).unique())


@cache
def element_type_of(dtype: torch.dtype) -> tuple[int, int]:
    return element_type(str(dtype).removeprefix("torch."), dtype.itemsize)


# The types of which C takes one element for one, and can reduce.
_DIRECT_TYPES = {
    getattr(torch, name): code
    for name, code in _core.DTYPES.items()
    if name != "bytes" and "float8" not in name
}

_core.use_tensors(Tensor.__dlpack_c_exchange_api__, ORDINARY, _DIRECT_TYPES)

# The buffer of a plain CPU tensor that `values_of` would return as it is, or else None. This is the
# quick test for small calls, and may return None for a usable tensor.
host_buffer = _core.host_buffer


def shared_zeros(group: Group, shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
    """A collective: a tensor in memory from `group.alloc`."""
    with group._refusing("alloc"):
        # NumPy lacks some of PyTorch's types, but has one of each size.
        same_size = "complex128" if dtype.itemsize == 16 else f"i{dtype.itemsize}"
    return torch.from_numpy(group.alloc(shape, same_size)).view(dtype)


def name_type(tensor: Tensor, name: str, dtype: torch.dtype | None = None) -> None:
    """Makes the ranks compare `name` as the tensor's type, unless that has a name of its own.

    `dtype` replaces the tensor's, so that a complex one can be named by the type of its parts.
    """
    if (base := _core.DTYPES.get(str(dtype or tensor.dtype).removeprefix("torch."))) is not None:
        tensor.__dict__.update(_weft_type=_core.dtype_named(base, name), _weft_type_name=name)


def _named(buffer: Buffer, tensor: Tensor) -> Buffer:
    return buffer[0], buffer[1], getattr(tensor, "_weft_type", buffer[2])


def _describe(tensor: Tensor, name: str, _written: bool) -> tuple[Buffer, int]:
    if buffer := host_buffer(tensor):
        return _named(buffer, tensor), 1
    tensor = values_of(tensor, name, in_place=True)  # nothing would keep a copy alive
    if not is_plain(tensor):
        if _device.has_private_format(tensor):
            raise InvalidArgumentError(
                f"{name} has the private format {_device.torch_npu().get_npu_format(tensor)}, but "
                "must have a plain one: pass torch_npu.npu_format_cast(tensor, 2)"
            )
        raise InvalidArgumentError(
            f"{name} has strides {tensor.stride()} or a lazy sign, but must be contiguous"
        )
    code, parts = element_type_of(tensor.dtype)
    return _named((tensor.data_ptr(), tensor.numel() * parts, code), tensor), parts


DESCRIBERS[Tensor] = _describe
GpuStreams.framework = _device.accelerator


def all_gather_rows(
    group: Group, own: Tensor, rows: list[int], timeout: float | None = None
) -> Tensor:
    """Joins the ranks' tensors along dimension 0, where rank i has `rows[i]`."""
    with group._refusing("all_gather"):
        own = values_of(own, "the tensor").contiguous()
        whole = own.new_empty((sum(rows), *own.shape[1:]))
    counts = [count * math.prod(own.shape[1:]) for count in rows]
    group.all_gather(own, whole, counts, timeout=timeout)
    return whole


def all_gather_ints(group: Group, values: Sequence[int]) -> list[list[int]]:
    """Row i of the result holds every rank's `values[i]`."""
    gathered = np.empty((group.size, len(values)), np.int64)
    group.all_gather(np.array(values, np.int64), gathered)
    by_value: list[list[int]] = gathered.T.tolist()
    return by_value


def all_gather_json(group: Group, value: object) -> list[Any]:
    """Every rank's `value`, as JSON gives it back."""
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    (sizes,) = all_gather_ints(group, [len(own)])
    group.all_gather(own, joined := np.empty(sum(sizes), np.uint8), sizes)
    return [json.loads(each.tobytes()) for each in np.split(joined, np.cumsum(sizes)[:-1])]
