"""Reductions that HCCL lacks, composed of one that it has and of torch_npu's kernels."""

from __future__ import annotations

import functools
from typing import cast

import torch
from torch import Tensor

from weft._calls import Calls
from weft._device import GpuWork
from weft._streams import Work
from weft.torch import _device
from weft.torch._tensors import name_type, values_of

_ARITHMETIC = "sum", "product", "min", "max"

# For a type and a reduction, the type in which HCCL reduces. An average is a sum and a division,
# and a sum of float16 could overflow where its average does not.
_WIDE_TYPES = {
    (torch.float16, "avg"): torch.float32,
    (torch.complex32, "avg"): torch.complex64,
    **{
        (dtype, "avg"): dtype
        for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble)
    },
    (torch.bfloat16, "product"): torch.float32,
    (torch.int16, "product"): torch.int32,
    **{(torch.uint8, op): torch.int32 for op in _ARITHMETIC},
    **{(torch.uint16, op): torch.int32 for op in _ARITHMETIC},
    **{(torch.uint32, op): torch.int64 for op in _ARITHMETIC},
}


def _named(tensor: Tensor, dtype: torch.dtype, op: str, layout: str = "") -> Tensor:
    """Makes the ranks compare the caller's type and reduction, which C does not see."""
    purpose = "an average" if op == "avg" else "a wider reduction"
    name = f"{layout or str(dtype).removeprefix('torch.')} for {purpose}"
    name_type(tensor, name, tensor.dtype.to_real())
    return tensor


@functools.cache
def _learn_names() -> None:
    """A mismatch can show only the names of types that this rank knows."""
    for (dtype, op), wide in _WIDE_TYPES.items():
        _named(torch.empty(0, dtype=wide, device="meta"), dtype, op)


class Composition:
    """One call's `src`, `dst` and `op` as C gets them, and the kernels before and after it."""

    def __init__(
        self, calls: Calls, src: Tensor, dst: Tensor | None, op: str, async_op: bool
    ) -> None:
        self.op = "sum" if op == "avg" else op
        self._divisor = calls.size if op == "avg" else None
        wide, layout = _WIDE_TYPES[src.dtype, op], getattr(src, "_weft_type_name", "")
        self._is_widened = wide != src.dtype

        def stand_in(tensor: Tensor) -> Tensor:
            alias = tensor.new_empty(tensor.shape, dtype=wide) if self._is_widened else tensor.data
            return _named(alias, src.dtype, op, layout)

        self.src = stand_in(src)
        self.dst = self.src if dst is src else None if dst is None else stand_in(dst)
        self._output = None if dst is None else dst.data
        if self._is_widened:
            copy_in = functools.partial(self.src.copy_, src.detach())
            stream = calls._stream(src.get_device(), p2p=False)
            _device.accelerator().run_before(stream, copy_in, (self.src, src), not async_op)

    def _write_output(self) -> None:
        assert self.dst is not None and self._output is not None
        with torch._C._InferenceMode(True):  # the only mode that may write to inference tensors
            if self._divisor:
                parts = torch.view_as_real(self.dst) if self.dst.is_complex() else self.dst
                parts.div_(self._divisor)
            if self._is_widened:
                self._output.copy_(self.dst)

    def finish(self, work: Work | None) -> Work | None:
        """Takes C's call, and returns the whole one. A blocking call has no work."""
        if self.dst is None or self._output is None:
            return work
        if work is None:
            self._write_output()
            return None
        tensors = self.dst, self._output
        return _device.accelerator().run_after(cast(GpuWork, work), self._write_output, tensors)


def _compose(
    calls: Calls, src: Tensor, dst: Tensor | None, op: str, async_op: bool
) -> Composition | None:
    if not _device.is_npu(src):
        return None
    _learn_names()
    if (src.dtype, op) not in _WIDE_TYPES:
        return None
    own = values_of(src, "src", in_place=True)
    output = own if dst is src else None if dst is None else values_of(dst, "dst", in_place=True)
    return Composition(calls, own, output, op, async_op)


def compose_reductions() -> None:
    Calls._compose = _compose
