"""One call of the back end: its stand-in tensors, its turn in the group, and its Work."""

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
    """Ends when `work`, if any, has, and the stand-ins have been copied to the caller's tensors."""

    def __init__(
        self,
        work: weft.Work | None,
        result: Sequence[Tensor],
        copies: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        super().__init__()
        self._work = work
        self._result = list(result)
        self._copies = copies
        self._copying = threading.Lock()
        self._future: torch.futures.Future[list[Tensor]] | None = None
        if copies and work:
            self.get_future()  # so that the results arrive even if nobody waits
        elif copies:
            self._copy_back()

    def _ended(self) -> bool:
        return self._work is None or self._work.done()

    def _copy_back(self) -> None:
        # Inference mode, because only it may write both to leaves and to inference tensors.
        with self._copying, torch.inference_mode():
            for tensor, stand_in in self._copies:
                tensor.copy_(stand_in.reshape(tensor.shape))
            self._copies = ()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work:
            self._work.wait(timeout.total_seconds() if timeout else None)
        if self._copies:
            self._copy_back()
        return True

    def exception(self) -> Any:
        try:
            if self._ended():
                self.wait()
        except weft.Error as error:
            return error
        return None

    def is_completed(self) -> bool:
        done = self._ended()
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
        sender = self._work.sender if self._work else None
        if sender is None:
            raise weft.InvalidArgumentError("only a receive that has ended has a source rank")
        return sender

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self._future is None:
            ended: torch.futures.Future[None] = torch.futures.Future()
            # Raising inside `then` is the only way to fail a future so that C++ sees it fail.
            self._future = ended.then(_Outcome(self))
            if self._work and not self._ended():
                self._work.on_done(lambda _: ended.set_result(None))
            else:
                ended.set_result(None)
        return self._future


class _Outcome:
    """Lets go of the work once it has run, or a cycle through C++ would keep both for ever."""

    def __init__(self, work: TorchWork) -> None:
        self._work = [work]

    def __call__(self, _: object) -> list[Tensor]:
        return self._work.pop().result()


class _Made(threading.local):
    works: list[TorchWork] | None = None


# While `works` is a list, the Works that this thread makes are noted in it.
made = _Made()


_UNPROFILED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """Shows the block in PyTorch's profiler, and costs nearly nothing while that is off."""
    if torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function(f"weft:{name}")
    return _UNPROFILED


def _is_float8(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.is_floating_point()


class Call:
    """One turn in the group. As a context, it turns an exception before `start` into a refusal."""

    __slots__ = ("_asynchronous", "_copies", "_group", "_name", "_reduces", "_started", "_work")

    def __init__(self, group: weft.Group, name: str, opts: Any) -> None:
        self._group = group
        self._name = name
        self._reduces = "reduce" in name
        self._asynchronous = getattr(opts, "asyncOp", True)
        self._work: weft.Work | None = None
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._started = False

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not self._started:
            self._group.refuse(self._name, error)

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

    def _joined(
        self, tensors: Sequence[Tensor], rows: int
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Room for the tensors, and each one's part of it. Row i has block i of every tensor."""
        for tensor in tensors:
            check_dense(tensor, "a tensor")
        dtypes = [self._dtype_for(tensor) for tensor in tensors]
        mixed = len(set(dtypes)) > 1
        if mixed and self._reduces:
            raise ValueError(f"the tensors' types are {dtypes}, but a reduction needs one")
        # Mixed types travel as bytes, each part aligned for any type.
        widths = [tensor.numel() // rows * (tensor.itemsize if mixed else 1) for tensor in tensors]
        places = [-(-width // 16) * 16 for width in widths] if mixed else widths
        dtype = torch.uint8 if mixed or not dtypes else dtypes[0]
        joined = torch.empty((rows, sum(places)), dtype=dtype, device="cpu")
        parts = joined.split_with_sizes(places, 1)
        return joined, [
            (tensor, part[:, :width].view(each))
            for tensor, part, width, each in zip(tensors, parts, widths, dtypes, strict=True)
            if width
        ]

    def read_all(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        """The tensors' elements, one tensor after the other in each of `rows`."""
        joined, parts = self._joined(tensors, rows)
        for tensor, part in parts:
            part.copy_(tensor.detach().reshape(part.shape))
        return joined

    def write_all(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        joined, parts = self._joined(tensors, rows)
        self._copies += parts
        return joined

    def start(self, method: Callable[..., weft.Work | None], *args: Any) -> None:
        self._started = True
        with profiled(self._name):
            self._work = method(*args, async_op=self._asynchronous)

    def work(self, result: Sequence[Tensor]) -> TorchWork:
        work = TorchWork(self._work, result, self._copies)
        if made.works is not None:
            made.works.append(work)
        return work
