"""The global variables and class attributes that a program's own functions name."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from weft.torch._state_kinds import ABSENT, is_infrastructure, read_cell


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
    package = module.partition(".")[0]
    if package in ("weft", "torch") or package in sys.stdlib_module_names:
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


def variables_of_function(function: types.FunctionType) -> Iterator[Variable]:
    """Its globals, and the attributes that it may use of the classes and modules among them."""
    namespace = function.__globals__
    if not _is_own(str(namespace.get("__name__"))):
        return
    used, names = _names_in(function.__code__)
    variables = [Variable(namespace, name) for name in used]
    yield from variables
    enclosed = (each for cell in function.__closure__ or () for each in read_cell(cell))
    for value in (*map(Variable.get, variables), *enclosed):
        if issubclass(type(value), types.ModuleType):
            if _is_own(value.__name__):
                yield from (Variable(vars(value), name) for name in names & vars(value).keys())
        elif issubclass(type(value), type):
            yield from variables_of_class(value, names)
        elif not is_infrastructure(value):
            yield from variables_of_class(type(value), names)


def variables_of_class(cls: type, names: Iterable[str]) -> Iterator[Variable]:
    """Its attributes of these names, and those that the methods among them use in turn."""
    bases = [base for base in cls.__mro__ if _is_own(base.__module__)]
    seen = set(waiting := list(names) if bases else [])
    for name in waiting:
        for base in bases:
            if name not in vars(base):
                continue
            yield Variable(base, name)
            if isinstance(method := vars(base)[name], types.FunctionType):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                waiting += (new := _names_in(code)[1] - seen)
                seen |= new
