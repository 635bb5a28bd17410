"""Replacing an attribute of one object for a while, or a function of a module for good."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

_NONE = object()
_wrapped: set[Callable[..., Any]] = set()


@contextmanager
def replacing(owner: object, name: str, value: object) -> Generator[None]:
    """In the object's own dictionary, so that its class is untouched and no trace remains."""
    before = vars(owner).get(name, _NONE)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _NONE:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before


def wrap_function(source: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes the module's calls of `name`, if it has that, run `wrapper(original, ...)`."""
    if (original := vars(source).get(name)) is None or original in _wrapped:
        return

    @functools.wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    _wrapped.add(function)
    setattr(source, name, function)
