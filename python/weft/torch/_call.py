"""One call of the back end: its turn in the group, from its tensors to its Work."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import weft
from weft.torch._staging import Staging
from weft.torch._work import TorchWork


class _Made(threading.local):
    """While either is a list, the Works that this thread makes are noted in it."""

    works: list[TorchWork] | None = None  # for the process group, which returns the last
    coalesced: list[TorchWork] | None = None  # for `end_coalescing`, which waits for all


made = _Made()

_UNPROFILED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Shows the block in PyTorch's profiler, and costs nearly nothing while that is off."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(f"weft:{name}")
    return _UNPROFILED


class Call(Staging):
    """As a context, it turns an exception before `start` into a refusal."""

    __slots__ = ("_asynchronous", "_group", "_name", "_started", "_work")

    def __init__(self, group: weft.Group, name: str, opts: Any) -> None:
        Staging.__init__(self, "reduce" in name)
        self._group = group
        self._name = name
        self._asynchronous = getattr(opts, "asyncOp", True)
        self._work: weft.Work | None = None
        self._started = False

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not self._started:
            self._group.refuse(self._name, error)

    def start(self, method: Callable[..., weft.Work | None], *args: Any) -> None:
        self._started = True
        with profiled(self._name):
            self._work = method(*args, async_op=self._asynchronous)

    def work(self, result: Sequence[Tensor]) -> TorchWork:
        work = TorchWork(self._work, result, self._copies)
        if made.works is not None:
            made.works.append(work)
        if made.coalesced is not None:
            made.coalesced.append(work)
        return work
