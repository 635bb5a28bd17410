"""How a process exits: whether it is failing, its status, and hooks in forked workers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from weft import _core
from weft._errors import Error

_watched_pids: set[int] = set()
_failed_pids: set[int] = set()


def is_failing() -> bool:
    """Whether this thread is handling an error, as in a `finally` clause or in `__exit__`."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return not isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration | None)


def fail_at_exit(failure: Error | None) -> None:
    """For a failure that there is no caller to raise to: the process must not end with status 0."""
    if failure:
        print(
            f"weft: a call on the device failed, and nothing raised it: {failure}", file=sys.stderr
        )
        _failed_pids.add(os.getpid())
        _core.fail_exit()


def _set_worker_status() -> None:
    if os.getpid() in _failed_pids and not is_failing():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def at_worker_exit(finalize: Callable[[], None]) -> None:
    """If this process is a forked worker of multiprocessing, runs `finalize` once as it ends."""
    if "multiprocessing" not in sys.modules or os.getpid() in _watched_pids:
        return
    import multiprocessing.util

    # A forked worker of multiprocessing ends with `os._exit`, which runs no exit handler.
    _watched_pids.add(os.getpid())
    if multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        multiprocessing.util.Finalize(None, finalize, exitpriority=0)
        multiprocessing.util.Finalize(None, _set_worker_status, exitpriority=-sys.maxsize)
