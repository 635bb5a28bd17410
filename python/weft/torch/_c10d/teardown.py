"""Lets `destroy_process_group` finish before it raises what a group's closing raised.

PyTorch closes the groups one by one, and then forgets them. An error from one would leave the rest
open, and all of them registered.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Generator
from typing import Any

import torch.distributed as dist

from weft.torch._support import wrap_in_place


class _Teardown(threading.local):
    errors: list[Exception] | None = None  # a list while `destroy_process_group` runs


_teardown = _Teardown()


@contextlib.contextmanager
def raised_after_teardown() -> Generator[None]:
    """Inside `destroy_process_group`, keeps the block's error until that has ended."""
    try:
        yield
    except Exception as error:
        if _teardown.errors is None:
            raise
        _teardown.errors.append(error)


def _destroy_process_group(destroy: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    errors: list[Exception] = []
    outer, _teardown.errors = _teardown.errors, errors
    try:
        destroy(*args, **kwargs)
    finally:
        _teardown.errors = outer
        for error in errors[1:]:
            warnings.warn(f"closing another group failed too: {error}", RuntimeWarning, 3)
        if errors:
            raise errors[0]


def watch_teardown() -> None:
    wrap_in_place(dist.destroy_process_group, _destroy_process_group)
