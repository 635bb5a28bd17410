"""What a forward method reads and changes besides its arguments: buffers and random state."""

from __future__ import annotations

import random
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

_ABSENT: Any = object()


def plain_attributes(module: nn.Module) -> dict[str, object]:
    """Those that may go with a buffer, as the length of a table that grows does."""
    attributes = vars(module).items()
    return {name: each for name, each in attributes if isinstance(each, int | float | None)}


class RandomState:
    """Python's, NumPy's, and that of the generators which a module or its parts hold."""

    def __init__(self, module: nn.Module) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._generators = [
            (each, each.get_state())
            for part in module.modules()
            for each in vars(part).values()
            if isinstance(each, torch.Generator)
        ]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._generators:
            generator.set_state(state)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


class CallState:
    """What a second run must find again, and that checkpointing does not restore by itself."""

    def __init__(self, module: nn.Module, buffers: list[tuple[nn.Module, str]]) -> None:
        self._module, self._random = module, RandomState(module)
        self._entries: list[tuple[dict[str, Any], str, Any]] = []
        for owner, name in buffers:
            self._entries.append((owner._buffers, name, _copy(owner._buffers.get(name, _ABSENT))))
        for owner in {owner for owner, _ in buffers}:
            self._entries += [(vars(owner), *each) for each in plain_attributes(owner).items()]

    @contextmanager
    def restored(self) -> Generator[None]:
        with ExitStack() as undo:
            with torch._C._DisableTorchDispatch():  # selective checkpointing counts operators
                undo.callback(RandomState(self._module).restore)
                self._random.restore()
                for table, name, value in self._entries:
                    undo.callback(_put, table, name, table.get(name, _ABSENT))
                    _put(table, name, _copy(value))
            yield
