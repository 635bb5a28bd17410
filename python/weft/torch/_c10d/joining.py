"""Process groups whose members were started apart.

`torch.distributed` looks a group up in its tables, so a joined one is entered there. It stays out
of the table of names, whose length PyTorch puts into the names of the job's later groups.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import (
    HashStore,
    PrefixStore,
    Store,
    _register_process_group,
    _unregister_process_group,
)
from torch.distributed.constants import default_pg_timeout
from torch.distributed.distributed_c10d import GroupName, _world

import weft
from weft._arguments import integer
from weft.torch._c10d.backend import WeftBackend
from weft.torch._c10d.lifecycle import NAME
from weft.torch._c10d.process_group import WeftProcessGroup, supported_devices
from weft.torch._support import wrap_in_place

_NO_FOLDER = re.compile(r"(?!tcp://)\w+://.*|[^/]+:\d+|\s*|\s.*|.*\s", re.DOTALL)

_joined: list[WeftProcessGroup] = []
_numbers = itertools.count()


def _register(group: WeftProcessGroup) -> None:
    """Its ranks are the only ones that its members share, so `src` and `dst` mean those."""
    _world.pg_map[group] = NAME, group.get_group_store()
    _world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    _world.pg_backend_config[group] = ",".join(f"{each}:{NAME}" for each in supported_devices())
    _register_process_group(group.group_name, group)


def _forget(group: WeftProcessGroup) -> None:
    _joined.remove(group)
    for table in _world.pg_map, _world.pg_group_ranks, _world.pg_backend_config:
        table.pop(group, None)
    _unregister_process_group(group.group_name)


def _get_rank(original: Callable[..., int], group: Any = None) -> int:
    """PyTorch would look up this process's rank in the default group."""
    rank: int = group.rank() if group in _joined else original(group)
    return rank


def _destroy_process_group(original: Callable[..., None], group: Any = None) -> None:
    """A joined group outlasts the default group, with which PyTorch clears its tables."""
    if group in _joined:
        _forget(group)
        group.shutdown()
        return
    try:
        original(group)
    finally:
        for each in _joined:
            if each not in _world.pg_map:
                _register(each)


@functools.cache
def _install() -> None:
    wrap_in_place(dist.get_rank, _get_rank)
    wrap_in_place(dist.destroy_process_group, _destroy_process_group)


def _read_address(address: object) -> dict[str, Any]:
    if isinstance(address, Store):
        return {"store": PrefixStore(f"{NAME}/join", address)}
    if isinstance(address, os.PathLike) or (
        isinstance(address, str) and not _NO_FOLDER.fullmatch(address)
    ):
        return {"directory": address}
    raise weft.InvalidArgumentError(
        f'join: address is {address!r}, but must be "tcp://HOST:PORT", a folder or a Store'
    )


def join(
    address: str | os.PathLike[str] | Store,
    rank: int,
    size: int,
    timeout: timedelta | float | None = None,
) -> dist.ProcessGroup:
    """A group of `size` processes from any jobs. It returns when all have joined at `address`.

    That is "tcp://HOST:PORT" on rank 0's host, a folder that all see, or a Store. `timeout`, which
    may be in seconds, holds for joining and for each later call. The default group is not needed,
    and not changed. If a member dies, destroy the group and join again.
    """
    timeout = default_pg_timeout if timeout is None else timeout
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    place, rank, size = _read_address(address), integer(rank, "rank"), integer(size, "size")
    ranks = weft.Group(rank, size, timeout=seconds, started_apart=True, **place)
    backend = WeftBackend(ranks, timedelta(seconds=min(seconds, 2**32)))
    group = WeftProcessGroup(place.get("store") or HashStore(), backend, supported_devices())
    group._set_group_name(GroupName(f"{NAME}.join.{next(_numbers)}"))

    _install()
    for closed in [each for each in _joined if each._backend.group.closed]:
        _forget(closed)
    _joined.append(group)
    _register(group)
    return group
