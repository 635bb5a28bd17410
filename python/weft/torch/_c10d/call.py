"""One call of the back end, from staging its tensors to returning its Work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import weft
from weft._calls import Calls
from weft.torch import _device
from weft.torch._c10d.dispatch import Dispatch, current
from weft.torch._c10d.reduction import Reduction
from weft.torch._c10d.staging import Staging, copy_back
from weft.torch._c10d.work import NO_TIMEOUT, TorchWork

_UNPROFILED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Shows the block in PyTorch's profiler, and costs nearly nothing while that is off."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(f"weft:{name}")
    return _UNPROFILED


class Call(Staging):
    """As a context manager, a Call turns an exception before `start` into a refusal."""

    __slots__ = (
        "_asynchronous",
        "_dispatch",
        "_group",
        "_name",
        "_started",
        "_timeout",
        "_work",
        "reported",
    )

    def __init__(
        self,
        group: weft.Group,
        name: str,
        asynchronous: bool = True,
        reduction: Reduction | None = None,
        timeout: float | None = None,
        dispatch: Dispatch | None = None,
    ) -> None:
        Staging.__init__(self, reduction)
        self._group = group
        self._dispatch = dispatch
        self._name = name
        self._asynchronous = asynchronous
        self._timeout = timeout
        self._work: weft.Work | None = None
        self._started = False
        self.reported = 0, NO_TIMEOUT  # what its Work gives as sequence number and timeout

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not self._started:
            self._group.refuse(self._name, error)

    @property
    def reduction(self) -> Reduction:
        assert self._reduction is not None
        return self._reduction

    def output(self, tensor: Tensor) -> Tensor:
        tensor = Staging.output(self, tensor)
        if self._dispatch:
            self._dispatch.check_output(tensor)
        return tensor

    def _fill_on_gpu(self, function: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        """Runs `function` after the group's earlier collectives. A send does not wait for those."""
        if self._name == "send":
            function()
            return
        stream = self._group.collective_stream(tensors[0].get_device())
        blocking = not self._asynchronous or tensors[0].is_sparse
        _device.accelerator().run_before(stream, function, tensors, blocking)

    def _staged(self, method: object) -> Calls:
        fills, copies = self.fills, self.copies
        copy_in = (lambda: [fill() for fill in fills]) if fills else None
        copy_out = None
        # Otherwise the Work copies back: receives are not ordered, and a GPU orders by streams.
        is_collective = method is not Calls.batch_send_recv
        if copies and self._asynchronous and is_collective and copies[0][0].is_cpu:
            copy_out, self.copies = functools.partial(copy_back, copies), []
        return self._group._staged(copy_in, copy_out) if copy_in or copy_out else self._group

    def start(self, method: Callable[..., weft.Work | None], *args: Any) -> None:
        """Calls `method`, which is one of `Calls` or like them, between this call's copies."""
        calls = self._staged(method) if self.fills or self.copies else self._group
        self._started = True
        with profiled(self._name):
            self._work = method(calls, *args, async_op=self._asynchronous, timeout=self._timeout)

    def run(self, function: Callable[..., None], *args: Any) -> None:
        """Like `start`, for a function that blocks for several collectives.

        `function` uses its first argument for the first collective only: each use copies in again.
        """
        self._asynchronous = False
        self.start(lambda first, async_op, timeout: function(first, *args, timeout))

    def has_ended(self) -> bool:
        return self._work is None or self._work.done()

    def work(self, result: Sequence[Any]) -> TorchWork:
        work = TorchWork(self._work, result, self.copies)
        work.number, work.timeout = self.reported
        if self._dispatch:
            self._dispatch.work = work
        if current.coalesced is not None:
            current.coalesced.append(work)
        return work
