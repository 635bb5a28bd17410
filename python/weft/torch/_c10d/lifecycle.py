"""Creating, splitting, shrinking, reconfiguring and closing a back end's weft.Group."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch._C._distributed_c10d import ErrorType, PrefixStore, Store, TCPStore
from torch.distributed.distributed_c10d import SHRINK_ABORT, GroupName

import weft
from weft._exit import is_failing
from weft.torch._c10d.teardown import raised_after_teardown
from weft.torch._c10d.work import TorchWork
from weft.torch._compat import Backend, check_may_sit_out_split

NAME = "weft"

_Self = TypeVar("_Self", bound="BackendLifecycle")


@dataclass
class Options(Backend.Options):
    """For `pg_options` of `init_process_group`, `new_group`, `split_group` and `shrink_group`."""

    is_high_priority_stream: bool = False

    def __post_init__(self) -> None:
        Backend.Options.__init__(self, NAME)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.is_high_priority_stream,)

    def __copy__(self) -> Options:
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Options:
        return replace(self)


Options.__module__ = "weft.torch"  # so that pickles hold the public name


def create_group(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    options: object = None,
    job_ranks: Sequence[int] | None = None,
    job: weft.Group | None = None,
) -> weft.Group:
    """The weft.Group of the ranks that share `store`. With `job` and `job_ranks`, it is a subgroup.

    `job.subset` would not do for `new_group`. A subset is identified by its members alone, whereas
    the store also tells apart two threads' groups, or a timed-out group and the next.
    """
    if config := getattr(options, "hccl_config", None):
        warnings.warn(
            f"weft ignores hccl_config, which is {config}: set HCCL's variables instead, such as "
            "HCCL_BUFFSIZE",
            stacklevel=2,
        )
    return weft.Group(
        rank,
        size,
        store=store,
        timeout=timeout.total_seconds(),
        high_priority=getattr(options, "is_high_priority_stream", False),
        job_ranks=job_ranks,
        job=job,
        as_subgroup=job is not None and job_ranks is not None,
    )


# PyTorch's own ProcessGroup may hold only the C++ half of a back end. This list keeps the Python
# halves alive.
_bare_backends: list[BackendLifecycle] = []


def keep_alive(backend: _Self) -> _Self:
    _bare_backends[:] = [each for each in _bare_backends if not each.group.closed] + [backend]
    return backend


class BackendLifecycle(Backend):
    """`global_ranks` are the members' ranks in PyTorch's default group, and empty for that one.

    `job_ranks` are the ranks in weft's messages. The two differ once the default group has shrunk.
    """

    def __init__(
        self,
        group: weft.Group,
        timeout: timedelta,
        global_ranks: Sequence[int] = (),
        job_ranks: Sequence[int] = (),
        rank_and_size: tuple[int, int] | None = None,
    ) -> None:
        self.rank_and_size = rank_and_size or (group.rank, group.size)
        super().__init__(*self.rank_and_size)
        self.group = group
        self.global_ranks = list(global_ranks)
        self.job_ranks = list(job_ranks or range(self.rank_and_size[1]))
        self.timeout = timeout
        self._group_name = GroupName("")
        self._has_shrunk = False  # so some members may be stuck

    def rank(self) -> int:
        return self.rank_and_size[0]

    def size(self) -> int:
        return self.rank_and_size[1]

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Backend.Options:
        """A new object each time, because a split may write the child's settings into it."""
        options = Options()
        options._timeout = self.timeout
        options.global_ranks_in_group = self.global_ranks
        options.group_name = self._group_name
        return options

    def _set_group_uid(self, name: GroupName) -> None:
        self._group_name = name
        super()._set_group_uid(name)  # type: ignore[misc]

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.group.set_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def get_error(self) -> ErrorType:
        try:
            self.group.batch_send_recv([])  # sends nothing, and fails if the group is broken
        except weft.TimedOutError:
            return ErrorType.TIMEOUT
        except weft.Error:
            return ErrorType.COMM_ERROR
        return ErrorType.SUCCESS

    def abort(self) -> None:
        self.group.abort()

    def shutdown(self) -> None:
        with raised_after_teardown():
            self.group._close(is_urgent=self._has_shrunk or is_failing())

    supports_splitting = supports_shrinking = True

    # ---- Derived groups

    def _subset(self: _Self, ranks: Sequence[int], timeout: timedelta, opts: Any) -> _Self:
        group = self.group.subset(
            ranks,
            timeout=timeout.total_seconds(),
            high_priority=getattr(opts, "is_high_priority_stream", False),
        )
        global_ranks = [self.global_ranks[rank] for rank in ranks] if self.global_ranks else ranks
        job_ranks = [self.job_ranks[rank] for rank in ranks]
        return keep_alive(type(self)(group, timeout, global_ranks, job_ranks))

    def split(self: _Self, _store: Store, ranks: list[int], opts: Backend.Options) -> _Self | None:
        if self.group.rank in ranks:
            return self._subset(ranks, opts._timeout, opts)
        check_may_sit_out_split(self.group.rank, ranks)
        return None

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """PyTorch calls this on the ranks that a new group leaves out. On weft they do nothing."""

    def shrink(
        self: _Self, excluded: list[int], flags: int = 0, opts: Backend.Options | None = None
    ) -> _Self:
        """The excluded ranks take no part, so they may be dead or stuck."""
        if flags & SHRINK_ABORT:
            # Abort first, to release the survivors that still wait for an excluded rank.
            self.group.abort(f"it shrinks, without the ranks {excluded}")
        survivors = [rank for rank in range(self.group.size) if rank not in excluded]
        timeout = self.timeout if opts is None or isinstance(opts, Options) else opts._timeout
        smaller = self._subset(survivors, timeout, opts)
        self._has_shrunk = True
        if not self.global_ranks:  # it becomes the default group
            smaller.global_ranks = []
        return smaller

    def merge(self: _Self, store: Store, opts: Backend.Options, rank: int, size: int) -> _Self:
        return keep_alive(
            type(self)(create_group(store, rank, size, opts._timeout, opts), opts._timeout)
        )

    # ---- Reconfiguring: the same process group gets other members

    has_own_process_group = False

    @property
    def supports_reconfigure(self) -> bool:
        """Only a WeftProcessGroup asks this object for its rank. The C++ class fixes its own."""
        return self.has_own_process_group

    def enter_process_group(self, store: Store) -> None:
        """Notes that a WeftProcessGroup holds this object from now on."""
        self.has_own_process_group = True
        _bare_backends[:] = [each for each in _bare_backends if each is not self]
        self._store = store
        self._token = secrets.token_hex(8)
        self._used_uuids: set[int] = set()

    def get_reconfigure_handle(self) -> str:
        """Names this rank and its TCPStore, if it has one: the new members need not share it."""
        if not self.supports_reconfigure:
            raise weft.InvalidArgumentError("a mixed or shrunk group cannot be reconfigured")
        store = self._store
        while isinstance(store, PrefixStore):
            store = store.underlying_store
        address = f"{store.host}:{store.port}" if isinstance(store, TCPStore) else ""
        return f"{NAME}:{self._token}:{address}"

    def reconfigure(self, opts: Any) -> TorchWork:
        """The new members bootstrap through the first handle's store. Pending work fails."""
        own, given = self.get_reconfigure_handle(), opts.handles
        handles = sorted(given) if isinstance(given, set) else list(given)
        if own not in handles or len(set(handles)) != len(handles):
            raise weft.InvalidArgumentError(
                f"reconfigure: the handles are {handles}, but must differ and include this rank's"
            )
        if opts.uuid in self._used_uuids:
            raise weft.InvalidArgumentError(f"reconfigure: uuid {opts.uuid} has been used before")
        self._used_uuids.add(opts.uuid)
        timeout = self.timeout if opts.timeout is None else opts.timeout
        host, _, port = handles[0].split(":", 2)[-1].rpartition(":")
        store = TCPStore(host, int(port), timeout=timeout) if host else self._store
        store = PrefixStore(f"{NAME}/reconfigure/{handles[0]}/{opts.uuid}", store)
        group = create_group(store, handles.index(own), len(handles), timeout)
        old, self.group, self.rank_and_size = self.group, group, (group.rank, group.size)
        self.global_ranks, self.job_ranks = [], list(range(group.size))
        self.set_timeout(self.timeout)
        old._close(is_urgent=True)
        return TorchWork(None, [])
