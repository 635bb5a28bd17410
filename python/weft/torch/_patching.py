"""Replacing an attribute of one object for a while."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager

_NONE = object()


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
