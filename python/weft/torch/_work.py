"""One call of the back end: its stand-in tensors, its turns in the group, and its Work."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import weft
from weft.torch._tensors import check_dense, is_plain


class TorchWork(dist.Work):
    """Ends when all `works` have, and the stand-ins have been copied to the caller's tensors."""

    def __init__(
        self,
        works: Sequence[weft.Work],
        result: Sequence[Tensor],
        copies: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        super().__init__()
        self._works = works
        self._result = list(result)
        self._copies = copies
        self._copying = threading.Lock()
        self._future: torch.futures.Future[list[Tensor]] | None = None
        if copies and works:
            self.get_future()  # so that the results arrive even if nobody waits
        elif copies:
            self._copy_back()

    def _copy_back(self) -> None:
        # Inference mode, because only it may write both to leaves and to inference tensors.
        with self._copying, torch.inference_mode():
            for tensor, stand_in in self._copies:
                tensor.copy_(stand_in.view(tensor.shape))
            self._copies = ()

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout.total_seconds() if timeout else None)
        if self._copies:
            self._copy_back()
        return True

    def exception(self) -> Any:
        try:
            if all(work.done() for work in self._works):
                self.wait()
        except weft.Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        done = all(work.done() for work in self._works)
        if done:
            self.exception()  # copies the results back, without raising
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        """There is no device to wait for."""

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def _source_rank(self) -> int:
        sender = self._works[0].sender if self._works else None
        if sender is None:
            raise weft.InvalidArgumentError("only a receive that has ended has a source rank")
        return sender

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self._future is None:
            ended: torch.futures.Future[None] = torch.futures.Future()
            # Raising inside `then` is the only way to fail a future so that C++ sees it fail.
            self._future = ended.then(_Outcome(self))
            _when_all_done(list(self._works), lambda: ended.set_result(None))
        return self._future


class _Outcome:
    """Lets go of the work once it has run, or a cycle through C++ would keep both for ever."""

    def __init__(self, work: TorchWork) -> None:
        self._work = [work]

    def __call__(self, _: object) -> list[Tensor]:
        return self._work.pop().result()


def _when_all_done(works: list[weft.Work], then: Callable[[], None]) -> None:
    pending = [work for work in works if not work.done()]
    if pending:
        pending[-1].on_done(lambda _: _when_all_done(pending, then))
    else:
        then()


class _Made(threading.local):
    works: list[TorchWork] | None = None


# While `works` is a list, the Works that this thread makes are noted in it.
made = _Made()


_UNPROFILED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Shows the block in PyTorch's profiler, and costs nearly nothing while that is off."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(f"weft:{name}")
    return _UNPROFILED


def _is_float8(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.is_floating_point()


class Call:
    """Each `with` block is one turn in the group: by `start`, or by a refusal if the block raises.

    Failures wait for `work`, so that all ranks take as many turns in a coalesced call.
    """

    __slots__ = ("_asynchronous", "_copies", "_failure", "_group", "_name", "_reduces", "_works")

    def __init__(self, group: weft.Group, name: str, opts: Any) -> None:
        self._group = group
        self._name = name
        self._reduces = "reduce" in name
        self._asynchronous = getattr(opts, "asyncOp", True)
        self._works: list[weft.Work] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._failure: weft.Error | None = None

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.start(lambda async_op: self._group.refuse(self._name, error))
        return True

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        return torch.float32 if self._reduces and _is_float8(tensor) else tensor.dtype

    def _usable(self, tensor: Tensor) -> bool:
        check_dense(tensor, "a tensor")
        return is_plain(tensor) and not (self._reduces and _is_float8(tensor))

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy that weft can read."""
        if self._usable(tensor):
            return tensor
        return torch.empty(tensor.shape, dtype=self._dtype_for(tensor), device="cpu").copy_(
            tensor.detach()
        )

    def write(self, tensor: Tensor) -> Tensor:
        """The tensor, or a stand-in that is copied to it in the end."""
        return tensor if self._usable(tensor) else self.write_all([tensor])

    def update(self, tensor: Tensor) -> Tensor:
        stand_in = self.read(tensor)
        if stand_in is not tensor:
            self._copies.append((tensor, stand_in))
        return stand_in

    def _joined(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        for tensor in tensors:
            check_dense(tensor, "a tensor")
            if tensor.dtype != tensors[0].dtype:
                raise ValueError(
                    f"a list holds {tensors[0].dtype} and {tensor.dtype}, but needs one type"
                )
        sizes = [tensor.numel() for tensor in tensors]
        joined = torch.empty(sum(sizes), dtype=self._dtype_for(tensors[0]), device="cpu")
        return joined, list(zip(tensors, joined.split_with_sizes(sizes), strict=True))

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """The tensors' elements, one after the other."""
        joined, parts = self._joined(tensors)
        for tensor, part in parts:
            part.view(tensor.shape).copy_(tensor.detach())
        return joined

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        joined, parts = self._joined(tensors)
        self._copies += parts
        return joined

    def start(self, method: Callable[..., weft.Work | None], *args: Any) -> None:
        try:
            with profiled(self._name):
                work = method(*args, async_op=self._asynchronous)
        except weft.Error as error:
            self._failure = self._failure or error
        else:
            if work is not None:
                self._works.append(work)

    def work(self, result: Sequence[Tensor]) -> TorchWork:
        if self._failure is not None:
            raise self._failure
        work = TorchWork(self._works, result, self._copies)
        if made.works is not None:
            made.works.append(work)
        return work
