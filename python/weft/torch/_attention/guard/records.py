"""The tensors in a call's arguments or result, also inside objects such as a dataclass."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map

_DEPTH = 3


def _fields(value: Any) -> dict[str, Any]:
    """Modules and functions hold no batch, and neither does a ContextParallel."""
    if callable(value) or type(value).__module__.startswith(("weft.", "builtins")):
        return {}
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _leaves(value: Any) -> list[tuple[str, Any]]:
    try:
        return [(keystr(path), leaf) for path, leaf in tree_leaves_with_path(value)]
    except ValueError:  # a container that was registered without keys, as transformers 5.9's are
        return [(f"[{index}]", leaf) for index, leaf in enumerate(tree_leaves(value))]


def tensors_in(value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with its path."""
    for path, leaf in _leaves(value):
        if isinstance(leaf, Tensor):
            yield path, leaf
        elif depth > 0:
            for name, field in _fields(leaf).items():
                for rest, tensor in tensors_in(field, depth - 1):
                    yield f"{path}.{name}{rest}", tensor


def replaced(value: Any, tensors: dict[int, Tensor], depth: int = _DEPTH) -> Any:
    """`value` with `tensors` in the place of those with their ids. What holds one is copied."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return tensors.get(id(leaf), leaf)
        if not any(id(each) in tensors for _, each in tensors_in(leaf, depth)):
            return leaf
        clone = copy.copy(leaf)
        for name, field in _fields(leaf).items():
            object.__setattr__(clone, name, replaced(field, tensors, depth - 1))
        return clone

    return tree_map(replace, value)
