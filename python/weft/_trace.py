"""The flight recorder."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import contextmanager

from weft import _core


def trace_write(folder: str | os.PathLike[str] | None = None) -> None:
    """Writes this rank's latest calls into `folder` or WEFT_TRACE, merged with the other ranks'."""
    _core.trace_write(None if folder is None else os.fsencode(folder))


@contextmanager
def trace_span(name: str) -> Generator[None]:
    """Shows the block as a computation on the timeline."""
    span = _core.trace_begin(name)
    try:
        yield
    finally:
        _core.trace_end(span)
