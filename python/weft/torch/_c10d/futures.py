"""Orders the collectives that the callbacks of PyTorch's futures make.

A callback runs on the thread that completes its future, or at once if the future is complete, and
ranks may differ in that. So weft must see where each callback is attached. PyTorch has no
hook for that, and `then` and `collect_all` return its own type, so this wraps that type's methods.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.futures import Future

import weft
from weft import _core
from weft._streams import continuation

T = TypeVar("T")

_Base: Any = torch._C.Future
_then, _add_done_callback, _wait = _Base.then, _Base.add_done_callback, _Base.wait
_collect_all = torch._C._collect_all


@dataclass(eq=False)
class _Dependencies:
    """What must end before a future can complete or a callback can run, as far as weft knows."""

    works: Sequence[weft.Work] = ()
    futures: Sequence[_Dependencies] = ()  # emptied once the callback has started
    number: int = field(default_factory=itertools.count().__next__)
    is_callback: bool = False

    def closure(self) -> Iterator[_Dependencies]:
        seen, stack = {self}, [self]
        while stack:
            yield (each := stack.pop())
            stack += (unseen := set(each.futures) - seen)
            seen |= unseen


class _Running(threading.local):
    def __init__(self) -> None:
        self.callbacks: list[tuple[_Dependencies, _Dependencies]] = []  # each with its future


_dependencies: weakref.WeakKeyDictionary[Future[Any], _Dependencies] = weakref.WeakKeyDictionary()
_running = _Running()


def _of(future: Future[Any]) -> _Dependencies:
    return _dependencies.get(future) or _dependencies.setdefault(future, _Dependencies())


def future_after(work: weft.Work | None, outcome: Callable[[], T]) -> Future[T]:
    """Completes once `work`, if any, has ended, with what `outcome` then returns or raises."""
    ended: Future[None] = Future()
    # A cycle through C++ is never collected, so the callback lets go of `outcome` as it runs.
    pending = [outcome]
    # Raising inside `then` is the only way to fail a future so that C++ sees it fail.
    future: Future[T] = _then(ended, lambda _: pending.pop()())
    if work:
        _dependencies[future] = _Dependencies([work])
    if work and not work.done():
        _core.work_notify(work._handle, lambda _: ended.set_result(None))
    else:
        ended.set_result(None)
    return future


def _ordered(future: Future[Any], callback: Callable[..., Any]) -> tuple[Any, _Dependencies]:
    source = _of(future)
    own = _Dependencies(source.works, [source], is_callback=True)
    if not callable(callback):  # PyTorch refuses it
        return callback, own
    pending = [(continuation(callback, own.works[-1] if own.works else None), own)]

    def run(completed: Future[Any]) -> Any:
        ordered, own = pending.pop()
        _running.callbacks.append((own, own.futures[0]))
        own.futures = ()
        try:
            return ordered(completed)
        finally:
            _running.callbacks.pop()

    return run, own


def _check_not_behind_caller(awaited: _Dependencies) -> None:
    """The thread that completes a future runs its callbacks one by one."""
    for each, (callback, source) in itertools.product(awaited.closure(), _running.callbacks):
        is_next = each.is_callback and source in each.futures and each.number > callback.number
        if each is callback or is_next:
            raise weft.InvalidArgumentError(
                "wait: the future completes only after the callback that waits for it has "
                "returned: attach the rest of that callback with `then`"
            )


@functools.wraps(_then)
def then(self: Future[Any], callback: Callable[..., Any], /) -> Future[Any]:
    run, dependencies = _ordered(self, callback)
    child: Future[Any] = _then(self, run)
    _dependencies[child] = dependencies
    return child


@functools.wraps(_add_done_callback)
def add_done_callback(self: Future[Any], callback: Callable[..., Any], /) -> None:
    _add_done_callback(self, _ordered(self, callback)[0])


@functools.wraps(_collect_all)
def collect_all(futures: list[Future[Any]], /) -> Future[Any]:
    collected: Any = _collect_all(futures)  # type: ignore[arg-type]
    parts = [_of(each) for each in futures]
    _dependencies[collected] = _Dependencies([w for each in parts for w in each.works], parts)
    return collected  # type: ignore[no-any-return]


@functools.wraps(_wait)
def wait(self: Future[Any], /) -> Any:
    if (awaited := _dependencies.get(self)) and not self.done():
        if _running.callbacks:
            _check_not_behind_caller(awaited)
        # weft's wait sees Ctrl-C and deadlocks, which PyTorch's does not.
        for work in awaited.works:
            try:
                work.synchronize()
            except weft.Error:
                if not work.done():
                    raise
                break  # the work's own failure reaches the caller through the future
    return _wait(self)


_Base.then, _Base.add_done_callback, _Base.wait = then, add_done_callback, wait
torch._C._collect_all = collect_all  # type: ignore[assignment]
