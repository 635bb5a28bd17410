"""Orders the collectives that the callbacks of PyTorch's futures make.

A callback runs on the thread that completes its future, or at once if the future is complete, and
which of the two differs between ranks. So weft must see where each one is attached. PyTorch has no
hook for that, and `then` and `collect_all` return its own type, so this wraps that type's methods.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.futures import Future

import weft
from weft import _core
from weft._streams import continuation

T = TypeVar("T")

_Base: Any = torch._C.Future
_then, _add_done_callback, _wait = _Base.then, _Base.add_done_callback, _Base.wait

# The work that must end before a future can complete, where weft knows it.
_works: weakref.WeakKeyDictionary[Future[Any], weft.Work] = weakref.WeakKeyDictionary()


def future_after(work: weft.Work | None, outcome: Callable[[], T]) -> Future[T]:
    """Completes once `work`, if any, has ended, with what `outcome` then returns or raises."""
    ended: Future[None] = Future()
    # A cycle through C++ is never collected, so the callback lets go of `outcome` as it runs.
    pending = [outcome]
    # Raising inside `then` is the only way to fail a future so that C++ sees it fail.
    future: Future[T] = _then(ended, lambda _: pending.pop()())
    if work:
        _works[future] = work
    if work and not work.done():
        _core.work_notify(work._handle, lambda _: ended.set_result(None))
    else:
        ended.set_result(None)
    return future


def _ordered(future: Future[Any], callback: Callable[..., Any]) -> Callable[..., Any]:
    """What is not callable is left for PyTorch to refuse."""
    return continuation(callback, _works.get(future)) if callable(callback) else callback


@functools.wraps(_then)
def then(self: Future[Any], callback: Callable[..., Any], /) -> Future[Any]:
    child: Future[Any] = _then(self, _ordered(self, callback))
    if work := _works.get(self):
        _works[child] = work
    return child


@functools.wraps(_add_done_callback)
def add_done_callback(self: Future[Any], callback: Callable[..., Any], /) -> None:
    _add_done_callback(self, _ordered(self, callback))


@functools.wraps(_wait)
def wait(self: Future[Any], /) -> Any:
    # weft's wait sees Ctrl-C and deadlocks, which PyTorch's does not.
    if (work := _works.get(self)) and not work.done():
        try:
            work.synchronize()
        except weft.Error:
            if not work.done():  # the work's own failure reaches the caller through the future
                raise
    return _wait(self)


_Base.then, _Base.add_done_callback, _Base.wait = then, add_done_callback, wait
