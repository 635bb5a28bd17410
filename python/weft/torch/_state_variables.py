"""The global variables and class attributes that a program's own functions name."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Set
from typing import Any

from weft.torch._state_kinds import ABSENT, INFRASTRUCTURE, module_of


class Variable:
    """An entry of a namespace, an attribute of a class, or an object's __dict__ or __class__."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, ABSENT)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, ABSENT)
        return object.__getattribute__(self.owner, self.name)

    def set(self, value: Any) -> None:
        owner, name = self.owner, self.name
        if value is self.get():
            return
        if isinstance(owner, dict):
            owner.pop(name) if value is ABSENT else owner.update({name: value})
        elif isinstance(owner, type):
            delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
        else:
            object.__setattr__(owner, name, value)


@functools.lru_cache(maxsize=4096)
def _is_own(module: str) -> bool:
    """Whether a Python module is the program's. A library's globals are its set-up, not state."""
    # transformers is often run from a checkout, and weft registers its attention there.
    if module.partition(".")[0] in (*INFRASTRUCTURE, "transformers"):
        return False
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module == "__main__" or not ("site-packages" in path or "dist-packages" in path)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it and the functions inside it use, and all their names."""
    used = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return (
        frozenset(used).union(*(each[0] for each in inner)),
        frozenset(code.co_names).union(*(each[1] for each in inner)),
    )


class VariableFinder:
    """Pairs each name that the program's functions use with each class and Python module in reach.

    That finds `Block.calls` and `settings.SCALE`, and the methods that may be called in turn.
    """

    def __init__(self) -> None:
        self._names = {"forward", "__call__", "__torch_function__", "__torch_dispatch__"}
        self._owners: dict[int, Any] = {}
        self._classes: set[type] = set()

    def discover(self, value: Any) -> list[Variable]:
        """Returns the variables that have come into reach with `value`."""
        cls = type(value)
        if cls is types.FunctionType:
            return self._discover_function(value) + self._discover_function(inspect.unwrap(value))
        if cls in (types.MethodType, staticmethod, classmethod, property):
            return self.discover(value.fget if cls is property else value.__func__)
        if cls is types.ModuleType:
            return self._discover_owners([vars(value)] if _is_own(value.__name__) else [])
        cls = value if issubclass(cls, type) else cls
        if cls in self._classes:
            return []
        self._classes.add(cls)
        return self._discover_owners([base for base in cls.__mro__ if _is_own(module_of(base))])

    def _discover_function(self, function: Any) -> list[Variable]:
        namespace = getattr(function, "__globals__", None)
        if namespace is None or not _is_own(str(namespace.get("__name__"))):
            return []
        used, names = _names_in(function.__code__)
        self._names |= (new := names - self._names)
        return [*(Variable(namespace, each) for each in used), *_among(self._owners.values(), new)]

    def _discover_owners(self, owners: list[Any]) -> list[Variable]:
        new = {id(each): each for each in owners if id(each) not in self._owners}
        self._owners.update(new)
        return list(_among(new.values(), self._names))


def _among(owners: Iterable[Any], names: Set[str]) -> Iterator[Variable]:
    for owner in owners:
        for name in (owner if isinstance(owner, dict) else vars(owner)).keys() & names:
            yield Variable(owner, name)
