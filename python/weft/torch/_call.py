"""One call of the back end: its turn in the group, from its tensors to its Work."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator, Sequence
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


def is_intercepted() -> bool:
    """Whether a dispatch mode is active. One that traces may rightly keep a call from weft."""
    return torch._C._len_torch_dispatch_stack() > 0


NO_VALUES = "PyTorch did not pass the call on: a tensor is meta, fake or otherwise without values"


@contextlib.contextmanager
def taking_turn(group: weft.Group, name: str) -> Generator[None]:
    """For a block that calls a collective operator: refuses the call if that never reaches weft.

    PyTorch's dispatcher may reject a tensor, or serve it with a kernel that only computes shapes.
    The other ranks would then pair their call with this rank's next.
    """
    before = group.counters.collectives
    try:
        yield
    except Exception as error:
        if group.counters.collectives == before:
            group.refuse(name, error)
        raise
    if group.counters.collectives == before and not is_intercepted():
        group.refuse(name, NO_VALUES)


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
