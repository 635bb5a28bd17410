"""What a Work does differently for CUDA tensors: it orders streams, and leaves the host alone."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from weft._device import GpuWork
from weft.torch._c10d.staging import Copies, copy_back


def _behind(work: GpuWork) -> torch.cuda.Stream:
    """The work's own stream, where anything that is queued now comes after it."""
    return torch.cuda.ExternalStream(work.stream.id, work.stream.device)


def copy_back_behind(work: GpuWork, copies: Copies) -> GpuWork:
    """Queues the copies now, so that they happen once, whichever streams wait for the result."""
    stream = _behind(work)
    with torch.cuda.stream(stream):
        copy_back(copies)
    for pair in copies:
        for tensor in pair:
            tensor.record_stream(stream)
    return work.extended()


def future_of(work: GpuWork | None, result: Sequence[Tensor]) -> torch.futures.Future[list[Tensor]]:
    """It is complete at once, as NCCL's are, and makes its users' streams wait for the work."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[result[0].device])
    context: AbstractContextManager[object]
    context = torch.cuda.stream(_behind(work)) if work else nullcontext()
    with context:
        future.set_result(list(result))
    return future
