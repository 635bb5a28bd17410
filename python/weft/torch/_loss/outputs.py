"""A transformers model's output with fields that are computed when they are read.

Wrappers such as DDP and accelerate's go through all of an output's values. They find a `Lazy`,
which is no tensor, and leave it alone. A read by name or index gives a real tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any


class Lazy:
    def __init__(self, compute: Callable[[], Any]) -> None:
        self.get = functools.cache(compute)

    def __repr__(self) -> str:
        return "<computed when the output is asked for it by name>"


def resolved(value: Any) -> Any:
    return value.get() if isinstance(value, Lazy) else value


@functools.cache
def _with_lazy_fields(base: Any) -> Any:
    class Output(base):  # type: ignore[misc]
        _weft_base = base

        def __post_init__(self) -> None:
            object.__setattr__(self, "__class__", base)  # which may read every field
            base.__post_init__(self)
            object.__setattr__(self, "__class__", Output)

        def __getattribute__(self, name: str) -> Any:
            return resolved(super().__getattribute__(name))

        def __getitem__(self, key: Any) -> Any:
            name = list(self)[key] if isinstance(key, int) else key
            return resolved(super().__getitem__(name))

        def get(self, key: str, default: object = None) -> Any:
            return resolved(super().get(key, default))

        def __reduce__(self) -> Any:
            return base(**{name: self[name] for name in self}).__reduce__()

    Output.__name__ = Output.__qualname__ = base.__name__
    return Output


def replaced(output: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of `output`, with `fields` in the place of its own."""
    base: Any = getattr(output, "_weft_base", type(output))
    values = dict(output.items()) | dict(fields)
    is_lazy = any(isinstance(each, Lazy) for each in values.values())
    return (_with_lazy_fields(base) if is_lazy else base)(**values)
