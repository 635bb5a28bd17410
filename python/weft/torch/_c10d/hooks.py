"""Which hooks a process group has.

Hooks run in PyTorch's dispatcher, so a group that has any must not take the fast paths. PyTorch
keeps hooks in C++ and has no query for them. So this module wraps the functions that attach and
remove hooks, and tells the group's back end.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from weft.torch._c10d.backend import backend_of
from weft.torch._compat import HOOK_CLASSES, HOOK_TIMES

_RECORDER_SIZES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"

# For the handle of each attached hook, what takes it off its group's list.
_removers: WeakKeyDictionary[Any, Callable[[], None]] = WeakKeyDictionary()


def _hooks_of(group: dist.ProcessGroup) -> set[object]:
    backend = backend_of(group, "cpu")
    return backend.hooks if backend else set()


def _is_implicit_recorder(kind: type, group: dist.ProcessGroup) -> bool:
    """Whether this is the flight recorder that PyTorch attaches by default to a new group.

    That recorder would miss the calls that take a fast path, and a partial record misleads.
    """
    backend = backend_of(group, "cpu")
    return (
        kind.__name__ == "FlightRecorderHook"
        and backend is not None
        and backend.has_own_process_group
        and group not in dist.distributed_c10d._world.pg_map
        and not any(map(os.getenv, _RECORDER_SIZES))
    )


def _watch_class(kind: Any) -> None:
    attach, remove = kind.attach, kind.remove

    @functools.wraps(attach)
    def watched_attach(pg: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        handle = attach(pg, *args, **kwargs)
        if _is_implicit_recorder(kind, pg):
            remove(handle)
        else:
            hooks, entry = _hooks_of(pg), object()
            hooks.add(entry)
            _removers[handle] = functools.partial(hooks.discard, entry)
        return handle

    @functools.wraps(remove)
    def watched_remove(handle: Any) -> None:
        remove(handle)
        if remover := _removers.pop(handle, None):
            remover()

    kind.attach, kind.remove = staticmethod(watched_attach), watched_remove


def _watch_method(name: str, when: str, change: Callable[[set[object], object], None]) -> None:
    method = getattr(dist.ProcessGroup, name)

    @functools.wraps(method)
    def watched(group: dist.ProcessGroup, hook_id: int, *args: Any, **kwargs: Any) -> None:
        method(group, hook_id, *args, **kwargs)
        change(_hooks_of(group), (when, hook_id))

    setattr(dist.ProcessGroup, name, watched)


def watch_hooks() -> None:
    for kind in HOOK_CLASSES:
        _watch_class(kind)
    for when in HOOK_TIMES:
        _watch_method(f"register_{when}_hook", when, set.add)
        _watch_method(f"unregister_{when}_hook", when, set.discard)
