"""Reading the arguments of a module's call."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn


def by_name(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The names are those of the class's `forward`, since the instance's may be a wrapper."""
    names = list(inspect.signature(type(module).forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs
