"""Telling cheaply whether two tensors have the same values, when only one exists at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from weft.torch._module_state import holds_values
from weft.torch._recompute.environment import Unobserved
from weft.torch._tensors import is_wrapper, wait_for_lazy_view

_SAMPLES = 1024
# By what share of its norm a tensor may differ. Kernels that add with atomics differ from run to
# run: on the CPU in float32 only, but on an accelerator also in 16 bits.
_CPU_TOLERANCE, _ACCELERATOR_TOLERANCE = 1e-5, 5e-2

# Comparisons on an accelerator, which are read together when the backward pass ends.
_pending: list[tuple[Tensor, Callable[[], Exception]]] = []


def is_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu


def local_values(tensor: Tensor) -> Tensor | None:
    """The ordinary tensor that holds its values, if there is one."""
    if type(tensor) is not Tensor:
        if isinstance(tensor, AsyncCollectiveTensor):
            wait_for_lazy_view(tensor)
            return local_values(tensor.trigger_wait())
        if is_traceable_wrapper_subclass(tensor):
            inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
            return local_values(inner) if isinstance(inner, Tensor) else None
    if is_wrapper(tensor) or not holds_values(tensor) or not tensor.numel():
        return None
    return tensor.detach() if tensor.requires_grad else tensor


def memory_key(values: Tensor) -> object:
    """Live tensors with equal keys have equal values, and so can share a checksum."""
    is_flat = values.is_contiguous()
    layout = (values.numel(), values.shape[-1:]) if is_flat else (values.shape, values.stride())
    return values.data_ptr(), values.dtype, layout, values.is_conj(), values.is_neg()


@functools.lru_cache(maxsize=256)
def _sample_indices(count: int) -> np.ndarray:
    """Evenly spread, at a step that shares no factor with any dimension."""
    step = max(1, count // _SAMPLES)
    while math.gcd(step, count) != 1:
        step += 1
    return np.arange((count - 1) % step, count, step)


def _line(values: Tensor, whole: bool) -> Tensor:
    """Samples of the elements, and with `whole` also the sum of each row."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    elif values.itemsize == 1 or not values.is_signed():  # which take lacks
        values = values.view(getattr(torch, f"int{8 * values.itemsize}"))
    if (count := values.numel()) < 2 * _SAMPLES:
        return values.to(torch.float32, copy=True).reshape(-1)
    indices = _sample_indices(count)
    if values.is_cpu:
        line = values.take(torch.from_numpy(indices))
    else:
        step = int(indices[1] - indices[0])
        line = values.take(torch.arange(int(indices[0]), count, step, device=values.device))
    if whole and values.is_floating_point():
        line = torch.cat([line, values.sum(-1 if values.shape[-1] > 8 else None).reshape(-1)])
    return line.float()


@functools.lru_cache(maxsize=16)
def _weights(count: int) -> np.ndarray:
    return np.sin(np.arange(count)) + 0.25


class Checksum:
    """A weighted sum and the norm of some of a tensor's elements. Sums allow for a tolerance."""

    def __init__(self, values: Tensor, whole: bool) -> None:
        self._whole = whole
        self._sums = self._sums_of(values)
        self._checked: object = None

    def _sums_of(self, values: Tensor) -> tuple[float, float] | Tensor:
        line = _line(values, self._whole)
        if is_on_cpu(values):
            array = line.nan_to_num_(2, 1, -1).numpy().astype(np.float64)
            weights = _weights(1 << len(array).bit_length())[: len(array)]
            return float((array * weights).sum()), math.sqrt((array * array).sum())
        ramp = torch.arange(len(line), dtype=torch.float32, device=line.device)
        return torch.stack([ramp.sin_().add_(0.25).dot(line), torch.linalg.vector_norm(line)])

    def check(self, values: Tensor, error: Callable[[], Exception]) -> None:
        """Raises if `values` differ. On an accelerator that happens as the backward pass ends, so
        that the host waits for the device only once."""
        task = torch._C._current_graph_task_id()
        if task != -1 and self._checked == (task, memory_key(values)):
            return
        self._checked = task, memory_key(values)
        first, second = self._sums, self._sums_of(values)
        if isinstance(first, tuple):
            assert isinstance(second, tuple)
            if math.dist(first, second) > _CPU_TOLERANCE * first[1]:
                raise error()
            return
        assert isinstance(second, Tensor)
        is_close = (first - second).abs() <= _ACCELERATOR_TOLERANCE * first[1]
        _pending.append((first[1].isfinite() & ~is_close.all(), error))
        if task == -1:
            _read_pending()
        else:
            torch.autograd.Variable._execution_engine.queue_callback(_read_pending)


def _read_pending() -> None:
    checks, _pending[:] = list(_pending), []
    for device in {differs.device for differs, _ in checks}:
        own = [each for each in checks if each[0].device == device]
        with Unobserved():
            flags = torch.stack([differs for differs, _ in own]).tolist()
        if any(flags):
            raise own[flags.index(True)][1]()
