"""The Work that the back end's calls return."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult

import weft
from weft._device import GpuWork
from weft._errors import unrecorded
from weft.torch import _device
from weft.torch._c10d.futures import future_after
from weft.torch._c10d.staging import Copies, copy_back

NO_TIMEOUT = timedelta(milliseconds=-1)  # in PyTorch's options: use the group's timeout


def _work_result(error: Exception | None) -> int:
    failure = WorkResult.TIMEOUT if isinstance(error, weft.TimedOutError) else WorkResult.COMM_ERROR
    return int((WorkResult.SUCCESS if error is None else failure).value)


def _queue_copy_back(work: GpuWork, copies: Copies) -> GpuWork:
    tensors = [tensor for pair in copies for tensor in pair]
    return _device.accelerator().run_after(work, lambda: copy_back(copies), tensors)


def _device_future(
    work: GpuWork | None, result: list[Tensor]
) -> torch.futures.Future[list[Tensor]]:
    """Complete at once, as NCCL's futures are. It makes its users' streams wait for the work."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=[result[0].device])
    with _device.accelerator().using(work.stream) if work else nullcontext():
        future.set_result(list(result))
    return future


class TorchWork(dist.Work):
    """Completes once `work`, if any, has ended and the staging tensors have been copied back.

    On an accelerator, waiting blocks the current stream and not the host, as on NCCL.
    """

    number = 0  # the call's sequence number
    timeout = NO_TIMEOUT
    _copies: Copies = ()
    _future: torch.futures.Future[list[Tensor]] | None = None

    def __init__(
        self,
        work: weft.Work | None,
        result: Sequence[Tensor],
        copies: Copies = (),
    ) -> None:
        super().__init__()
        self._transfer = work
        if copies and isinstance(work, GpuWork):
            work, copies = _queue_copy_back(work, copies), ()
        self._work = work
        self._result = list(result)
        self._copies = copies
        self._copying = threading.Lock()
        if copies and work:
            self.get_future()  # so that the results arrive even if nobody waits
        elif copies:
            self._copy_back()

    def _get_sequence_number(self) -> int:
        return self.number

    def _ended(self) -> bool:
        return self._work is None or self._work.done()

    def _copy_back(self) -> None:
        if self._copies:
            with self._copying:
                copy_back(self._copies)
                self._copies = ()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work:
            self._work.wait(timeout.total_seconds() if timeout else None)
        self._copy_back()
        return True

    def exception(self) -> Any:
        try:
            if self._work and self._ended():
                self._work.synchronize()
                self._copy_back()
        except weft.Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        done = self._ended()
        if done and self._copies:
            self.exception()  # copies the results back, without raising
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        if isinstance(self._work, GpuWork):
            self._work.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def _source_rank(self) -> int:
        sender = self._transfer.sender if self._transfer else None
        if sender is None:
            raise weft.InvalidArgumentError("only a receive that has ended has a source rank")
        return sender

    source_rank = _source_rank

    def _is_on_gpu(self) -> bool:
        # An all-gather of several tensors a rank has lists here.
        return bool(self._result) and _device.holds(self._result[0])

    def get_future_result(self) -> torch.futures.Future[int]:
        """How the work ended. PyTorch's flight recorder uses this to detect a call that hangs."""
        return future_after(self._work, unrecorded()(lambda: _work_result(self.exception())))

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        with unrecorded():  # nobody may ever look at the future
            if self._future is None and self._is_on_gpu() and self.is_success():
                self._future = _device_future(cast(GpuWork | None, self._work), self._result)
            if self._future is None:
                self._future = future_after(self._work, self.result)
        return self._future
