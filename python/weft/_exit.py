"""Finishing groups' pending work when Python exits. The C library does the rest in `exit`."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import weakref
from typing import TYPE_CHECKING

from weft import _core
from weft._errors import Error

if TYPE_CHECKING:
    from weft._groups import Group

_groups: weakref.WeakSet[Group] = weakref.WeakSet()
_watched_pids: set[int] = set()


def is_failing() -> bool:
    """Whether this thread is handling an error, as in a `finally` clause or in `__exit__`."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return not isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration | None)


def _before_exit() -> None:
    """Queued calls may need Python, for a stream's function or a staged tensor."""
    for group in [] if hasattr(sys, "last_value") else list(_groups):
        for stream in group.collective_stream, group.p2p_stream:
            with contextlib.suppress(Error):
                stream().wait()
    _core.prepare_exit()


def _before_worker_exit() -> None:
    for group in [each for each in _groups if not each.closed]:
        group._finalize(in_haste=is_failing())


def finalize_at_exit(group: Group) -> None:
    _groups.add(group)
    if "multiprocessing" not in sys.modules or os.getpid() in _watched_pids:
        return
    import multiprocessing.util

    # A forked worker of multiprocessing ends with `os._exit`, which runs no exit handler.
    _watched_pids.add(os.getpid())
    if multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        multiprocessing.util.Finalize(None, _before_worker_exit, exitpriority=0)


atexit.register(_before_exit)
