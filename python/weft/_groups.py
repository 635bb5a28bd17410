"""Groups of ranks, and meshes of them."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import time
import warnings
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from weft import _core
from weft._arguments import dimensions, integer, milliseconds
from weft._calls import Calls
from weft._device import GpuStreams
from weft._errors import (
    AbortedError,
    Error,
    ForkedError,
    InvalidArgumentError,
    TimedOutError,
    unrecorded,
    was_raised,
)
from weft._exit import at_worker_exit, fail_at_exit, is_failing
from weft._streams import HOST, Stream

_URGENT_CLOSE_MS = 500  # as in a failed exit of the process

_groups: weakref.WeakSet[Group] = weakref.WeakSet()


class _SharedBytes:
    """The base of an array from `Group.alloc`: the memory goes when the last view does."""

    def __init__(self, handle: _core.Handle, address: int, size: int) -> None:
        self._handle = handle
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }


@runtime_checkable
class _TorchStore(Protocol):
    """What start-up uses of a `torch.distributed.Store`."""

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes: ...


def _agree_function(store: Callable[[str, str], str] | _TorchStore) -> Callable[[str, str], str]:
    if isinstance(store, type) or not (isinstance(store, _TorchStore) or callable(store)):
        raise InvalidArgumentError(
            f"store is {store!r}, but must be a torch.distributed.Store or a function of a key and "
            "a value; a folder goes in `directory`"
        )

    def agree(key: str, value: str) -> str:
        if isinstance(store, _TorchStore):
            return store.compare_set(key, "", value).decode()
        stored: object = store(key, value)
        if not isinstance(stored, str):
            raise InvalidArgumentError(f"the store returned {stored!r}, but must return a str")
        return stored

    return agree


def _rank_list(ranks: Iterable[int], name: str) -> bytes:
    if not isinstance(ranks, Iterable):
        raise InvalidArgumentError(f"{name} is {ranks!r}, but must be a list of ranks")
    return array("i", [integer(rank, "a rank") for rank in ranks]).tobytes()


@dataclass(frozen=True)
class Counters:
    """What a rank has asked of a group since it was made, the algorithms' own calls included."""

    collectives: int  # refused ones too
    exchanges: int  # sends, receives and batches of them; a batch counts once
    bytes_sent: int  # of the buffers, for other ranks
    bytes_received: int
    network_messages: int  # what has really left for other hosts, headers included
    network_bytes: int


class Group(Calls):
    """Ranks that communicate. Any thread may use it; collectives run in the order of the calls."""

    closed = True  # until it has formed
    _has_aborted = False
    _has_reported = False  # a failure on the GPU

    def __init__(
        self,
        rank: int | None = None,
        size: int | None = None,
        *,
        store: Callable[[str, str], str] | _TorchStore | None = None,
        directory: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        high_priority: bool = False,
        backend: str | None = None,
        host_label: str | None = None,
        job_ranks: Iterable[int] | None = None,
        job: Group | None = None,
        as_subgroup: bool = False,
        started_apart: bool = False,
    ) -> None:
        """Joins all ranks of the job, as launched unless `rank` and `size` say otherwise.

        Without `weft run` the ranks bootstrap through a `directory` or a `store`. A store is one of
        PyTorch's, or a function `store(key, value)` that atomically stores `value` unless `key` is
        taken, and returns what is stored. An empty `value` is a lookup: the function must not take
        the key, and returns "" if the key is free.

        If the group is part of a larger job, `job_ranks` lists each member's rank there, for error
        messages and traces. `job` is a group that all members are in: its secret then admits them,
        whoever else can use the store. With `as_subgroup`, on all members, the new group takes
        its back end and hosts from `job`, and shares that group's runtime.

        With `started_apart` the members may belong to different jobs, whose launchers' secrets and
        stores are then not used. `directory` may be "tcp://HOST:PORT", where rank 0 serves a store.
        """
        if not isinstance(job, Group | None):
            raise InvalidArgumentError(f"job is {job!r}, but must be a weft.Group")
        if (rank is None) != (size is None) or size == 0:
            raise InvalidArgumentError(
                f"rank is {rank} and size is {size}, but give both, or neither"
            )
        self._adopt(
            _core.group_create(
                (milliseconds(timeout), high_priority),
                integer(rank or 0, "rank"),
                integer(size or 0, "size"),
                None if store is None else _agree_function(store),
                None if directory is None else os.fsencode(directory),
                backend,
                host_label,
                None if job_ranks is None else _rank_list(job_ranks, "job_ranks"),
                as_subgroup,
                started_apart,
                *([job._handle] if job else []),
            )
        )

    def _adopt(self, handle: _core.Handle) -> None:
        self._handle = handle
        self._gpu = GpuStreams(handle)
        self._formed_at = time.monotonic()
        self.closed = False
        self.rank, self.size = _core.group_rank_and_size(handle)
        _groups.add(self)
        at_worker_exit(_before_worker_exit)

    @classmethod
    def _of(cls, handle: _core.Handle) -> Group:
        group = cls.__new__(cls)
        group._adopt(handle)
        return group

    def subset(
        self, ranks: Iterable[int], *, timeout: float | None = None, high_priority: bool = False
    ) -> Group:
        """A group of these ranks, in this order. Only they call, even if this group is broken."""
        members = _rank_list(ranks, "ranks")
        return self._of(
            _core.group_subset(self._handle, members, (milliseconds(timeout), high_priority))
        )

    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        timeout: float | None = None,
        high_priority: bool = False,
    ) -> Group | None:
        """A collective: ranks of one `color` form a group, ordered by `key`. None joins none."""
        with self._refusing("group_split"):
            choice = (-1 if color is None else integer(color, "color"), integer(key, "key"))
            options = (milliseconds(timeout), high_priority)
        handle = _core.group_split(self._handle, *choice, options)
        return None if handle is None else self._of(handle)

    def alloc(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """A collective: zeros that peers read directly, if every rank's source is in its own."""
        with self._refusing("alloc"):
            element = np.dtype(dtype)
            if element.hasobject or element.itemsize == 0:
                raise InvalidArgumentError(f"the type is {element}, which is not plain data")
            sizes = dimensions(shape)
            size = integer(math.prod(sizes) * element.itemsize, "the size in bytes", 64)
        memory = np.asarray(_SharedBytes(*_core.alloc(self._handle, size), size))
        return memory.view(element).reshape(sizes)

    @property
    def counters(self) -> Counters:
        """A call counts from the moment it is made; its network traffic, as that leaves."""
        return Counters(*_core.group_counters(self._handle))

    def collective_stream(self, device: int = HOST) -> Stream:
        """The stream that runs the collectives on a GPU, or by default on the host.

        It is made on first use, and never changes.
        """
        return self._stream(device, p2p=False)

    def p2p_stream(self, device: int = HOST) -> Stream:
        """Likewise, the stream that starts sends and receives."""
        return self._stream(device, p2p=True)

    def connect_gpu(self, device: int) -> None:
        """Connects the ranks' GPUs for collectives now, as the first collective would."""
        self._gpu.prepare(device := integer(device, "device"))
        _core.group_connect_gpu(self._handle, device)

    def synchronize(self) -> None:
        """Waits for the calls on a GPU and for the current stream; raises their failure."""
        self._wait_for_gpu(p2p=True)
        _core.group_synchronize_gpu(self._handle)

    def _wait_for_gpu(self, p2p: bool) -> None:
        if (device := self._gpu.device) != HOST:
            self.collective_stream(device).wait()
            if p2p:
                self.p2p_stream(device).wait()
            self._gpu.current(device).wait()

    @property
    def backend(self) -> str:
        """What moves host memory: "shm", "ucx" or "hosts"."""
        return _core.group_backend(self._handle)

    def _checked_rank(self, rank: int, name: str = "rank") -> int:
        if not 0 <= integer(rank, name) < self.size:
            raise InvalidArgumentError(f"{name} is {rank}, but must be from 0 to {self.size - 1}")
        return rank

    def host(self, rank: int) -> int:
        """The host of `rank`. Hosts are numbered from 0, in the order of their lowest ranks."""
        return _core.group_host(self._handle, self._checked_rank(rank))

    def is_gone(self, rank: int) -> bool:
        """Whether `rank` has died, exited or closed the group."""
        return _core.group_is_gone(self._handle, self._checked_rank(rank))

    def set_timeout(self, timeout: float | None) -> None:
        """Seconds that this rank's later calls wait; None restores the default."""
        _core.group_set_timeout(self._handle, milliseconds(timeout))

    def abort(self, reason: str | None = None) -> None:
        """Breaks the group, and so ends every wait in it on every rank."""
        if not self.closed:
            self._has_aborted = True
            _core.group_abort(self._handle, reason)

    def close(self) -> None:
        """Leaves the group once its pending work has ended, and what it has sent has arrived.

        That takes as long as the peers live, up to the timeout, which raises TimedOutError. A
        receive without a message fails instead. While an exception is being handled, it waits for
        half a second at most. Call `abort` first to leave at once.

        It raises the failure of a call on the GPU, unless that has been raised before.
        """
        self._close(is_urgent=is_failing())

    def _close(self, is_urgent: bool) -> None:
        if self.closed:
            return
        self.closed = True
        try:
            failure = self._finalize(is_urgent)
        finally:
            _core.group_close(self._handle)
            self._gpu.close()
        if failure and is_failing():  # the error that is being handled goes on
            fail_at_exit(failure)
        elif failure:
            raise failure

    def _finalize(self, is_urgent: bool) -> Error | None:
        """Returns a failure on the GPU that the program has not been told of.

        `is_urgent` bounds the wait, since a failing rank's peers may wait for it in another group.
        """
        if not is_urgent:
            self._wait_for_replays()
        try:
            with unrecorded():
                _core.group_finalize(self._handle, _URGENT_CLOSE_MS if is_urgent else 0)
        except ForkedError:
            return None
        except Error as error:
            if not self._gpu_failure():
                if isinstance(error, TimedOutError) and not is_urgent:
                    raise
                message = f"the group was closed with unfinished work: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)
        return self._take_unseen_failure()

    def _wait_for_replays(self) -> None:
        """Only the stream that launched a CUDA graph knows of the graph's replays."""
        if self._gpu.device != HOST:
            with contextlib.suppress(Error), unrecorded():
                self._gpu.current(self._gpu.device).wait()

    def _gpu_failure(self) -> Error | None:
        try:
            with unrecorded():
                _core.group_synchronize_gpu(self._handle)
        except Error as error:
            return None if isinstance(error, ForkedError) else error
        return None

    def _take_unseen_failure(self) -> Error | None:
        failure = None if self._has_reported else self._gpu_failure()
        if failure is None or (self._has_aborted and isinstance(failure, AbortedError)):
            return None
        self._has_reported = True
        return None if was_raised(failure, self._formed_at) else failure

    def __del__(self) -> None:
        if not self.closed and not sys.is_finalizing():
            fail_at_exit(self._take_unseen_failure())

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weft.Group: rank {self.rank} of {self.size}>"


class Mesh:
    """The ranks of a group on a grid with named axes: `Mesh(group, dp=2, cp=2, tp=2)`."""

    def __init__(self, group: Group, /, **axes: int) -> None:
        """A collective of `group`. The last axis varies fastest."""
        with group._refusing("mesh_create"):
            self.axes = {name: integer(size, f"axis {name}") for name, size in axes.items()}
        self._group = group
        self._handle = _core.mesh_create(group._handle, tuple(self.axes.items()))
        self._groups: dict[tuple[str, ...], Group] = {}

    def coordinate(self, axis: str) -> int:
        """This rank's index along `axis`."""
        return _core.mesh_coordinate(self._group._handle, self._handle, axis)

    def group(self, *axes: str) -> Group:
        """The ranks that differ from this one along `axes` only. Their first call makes it."""
        if axes not in self._groups or self._groups[axes].closed:
            self._groups[axes] = Group._of(
                _core.mesh_group(self._group._handle, self._handle, axes)
            )
        return self._groups[axes]


def _open_groups() -> list[Group]:
    return [group for group in _groups if not group.closed]


def synchronize() -> None:
    """Waits for the calls on a GPU of all open groups, and raises the failure of any."""
    for group in _open_groups():
        with contextlib.suppress(ForkedError):  # a parent's group
            group.synchronize()


def _before_exit() -> None:
    """Queued calls may need Python, for a stream's function or a staged tensor."""
    for group in [] if hasattr(sys, "last_value") else _open_groups():
        for stream in group.collective_stream, group.p2p_stream:
            with contextlib.suppress(Error), unrecorded():
                stream().wait()
        group._wait_for_replays()
        if group._gpu_failure():
            fail_at_exit(group._finalize(is_urgent=True))
    _core.prepare_exit()


def close_borrowing_groups() -> None:
    """For an exit handler: closes the groups that run on streams of the framework's."""
    for group in _open_groups():
        if group._gpu.lent:
            try:
                group._close(is_urgent=hasattr(sys, "last_value"))
            except Error as error:
                fail_at_exit(error)


def _before_worker_exit() -> None:
    for group in _open_groups():
        fail_at_exit(group._finalize(is_urgent=is_failing()))


atexit.register(_before_exit)  # the C library does the rest in `exit`
