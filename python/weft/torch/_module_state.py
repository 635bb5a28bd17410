"""A module's state: all that its forward pass can read or change, apart from its arguments.

That is what can be reached from the module and its submodules: attributes, hooks and their
closures, the globals that the program's own code names, and the objects inside any of these.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from weft.torch._state_kinds import Kind, kind_of
from weft.torch._state_variables import Variable, VariableFinder

SMALL_BYTES = 1 << 14
"""A tensor up to this size is cheap enough to copy in case it changes."""

# A hook may lead to a trainer and its data set, so a walk ends at this depth, and does not enter
# the items of a container with more parts than this.
_DEEPEST, _MOST_PARTS = 10, 512
_ATOMS = {type(None), bool, int, float, str, bytes, object, torch.dtype, torch.device}
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class _Node:
    """An object as it was. Its parts are nodes, or objects that a copy shares with it."""

    __slots__ = ("make", "parts", "write")
    parts: list[Any]

    def __init__(self, make: Any, write: Callable[[Any, list[Any]], object] | None) -> None:
        self.make, self.write = make, write


class Walk:
    """Records the state of a module, and of any other values that are added.

    The record refers to no mutable object but modules. So an autograd graph can hold it without a
    cycle through, say, a list that collects the graph's tensors, which Python could not free.
    """

    def __init__(self, root: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.variables: list[tuple[Variable, Any]] = []
        """Each with the record of its value."""
        self._records: dict[int, Any] = {}
        self._originals: list[tuple[Kind, Any, list[Any]]] = []
        self._values: dict[tuple[int, str], tuple[Variable, Any]] = {}
        self._finder = VariableFinder()

        modules = list(root.modules())
        self._records.update((id(each), each) for each in modules)
        for each in modules:
            self._add_module(each, 0)

    def add(self, value: Any, depth: int = 0) -> Any:
        """Returns the record of a value, for `rebuild`."""
        if id(value) in self._records:
            return self._records[id(value)]
        cls = type(value)
        if kind := kind_of(value):
            return self._add_object(value, kind, depth) if depth < _DEEPEST else value
        record = self._records[id(value)] = value
        if issubclass(cls, Tensor):
            record = self._records[id(value)] = _Node(len(self.tensors), None)
            self.tensors.append(value)
        elif issubclass(cls, _GENERATORS) and cls is not random.SystemRandom:
            self.generators.append(value)
        elif issubclass(cls, nn.Module):  # such as a parent, whose other children do not run
            self._share(vars(value).get("_modules"))
            self._add_module(value, depth)
        else:
            self._add_variables(self._finder.discover(value), depth + 1)
        return record

    def _share(self, value: Any) -> None:
        self._records[id(value)] = value

    def _add_object(self, value: Any, kind: Kind, depth: int) -> Any:
        node, parts = _Node(kind.maker(value), kind.write), kind.read(value)
        self._originals.append((kind, value, parts))
        if kind.write:
            self._records[id(value)] = node
        node.parts = parts
        if 0 < len(parts) <= _MOST_PARTS or (parts and depth == 0):
            node.parts = [
                each if type(each) in _ATOMS else self.add(each, depth + 1) for each in parts
            ]
        if not kind.write:
            is_constant = _Node not in map(type, node.parts)
            self._records[id(value)] = value if is_constant else node
        self._add_variables(self._finder.discover(value), depth + 1)
        return self._records[id(value)]

    def _add_module(self, module: nn.Module, depth: int) -> None:
        cls: type = type(module)
        if _is_wrapper(cls):
            return
        if vars(module).get("_is_fsdp_managed_module"):  # FSDP swaps these as it gathers them
            self._share(module._parameters)
        if isinstance(module, torch.jit.ScriptModule):
            self.add(list(module.buffers(recurse=False)))
        self._add_variables([Variable(module, "__dict__"), Variable(module, "__class__")], depth)
        self._add_variables(self._finder.discover(module), depth + 1)

    def _add_variables(self, variables: Iterable[Variable], depth: int) -> None:
        for variable in variables:
            if (key := (id(variable.owner), variable.name)) not in self._values:
                self._values[key] = variable, (value := variable.get())
                self.variables.append((variable, self.add(value, depth)))

    def _changed(self) -> Iterator[tuple[Kind, Any, list[Any]]]:
        for kind, value, parts in self._originals:
            if kind.write and list(map(id, kind.read(value))) != list(map(id, parts)):
                yield kind, value, parts

    def has_changed(self) -> bool:
        """Whether any object or variable has other contents. Tensors' values do not count."""
        is_rebound = any(variable.get() is not value for variable, value in self._values.values())
        return is_rebound or any(self._changed())

    def undo(self) -> None:
        """Gives every object and variable the contents that it had. Tensors keep their values."""
        for variable, value in self._values.values():
            variable.set(value)
        for kind, value, parts in self._changed():
            assert kind.write
            kind.write(value, parts)


@functools.lru_cache(maxsize=4096)
def _is_wrapper(cls: type) -> bool:
    """The attributes of DistributedDataParallel and its like must agree with their C++ half."""
    return any(
        "forward" in vars(base)
        and base.__module__.startswith(("torch.nn.parallel", "torch.distributed", "deepspeed"))
        for base in cls.__mro__
    )


def rebuild(records: Iterable[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """New objects like those that a walk recorded, with `tensors` in place of the walk's."""
    return _rebuild(records, tensors, {})


def _rebuild(
    records: Iterable[Any], tensors: Sequence[Tensor], built: dict[_Node, Any]
) -> list[Any]:
    values = list(records)
    for i, node in enumerate(values):
        if type(node) is not _Node:
            continue
        if node in built:
            values[i] = built[node]
        elif type(node.make) is int:
            values[i] = tensors[node.make]
        elif node.write is None:
            values[i] = built[node] = node.make(_rebuild(node.parts, tensors, built))
        else:
            values[i] = built[node] = node.make()
            if node.parts:
                node.write(values[i], _rebuild(node.parts, tensors, built))
    return values


class RandomState:
    """That of PyTorch on the CPU and on `devices`, of Python, of NumPy, and of `generators`."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[Any]) -> None:
        self._devices = {each for each in devices if each.type not in ("cpu", "meta")}
        self._generators = list(generators)
        self._states = [(write, read()) for read, write in self._accessors()]

    def _accessors(self) -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
        for device in self._devices:
            module = torch.get_device_module(device)
            yield (
                functools.partial(module.get_rng_state, device),
                functools.partial(module.set_rng_state, device=device),
            )
        generators: list[Any] = [torch.default_generator, random, np.random, *self._generators]
        for each in generators:
            if each is random or isinstance(each, random.Random):
                yield each.getstate, each.setstate
            elif isinstance(each, np.random.Generator):
                attribute = (each.bit_generator, "state")
                yield functools.partial(getattr, *attribute), functools.partial(setattr, *attribute)
            else:
                yield each.get_state, each.set_state

    def now(self) -> RandomState:
        """The present state of the same generators."""
        return RandomState(self._devices, self._generators)

    def restore(self) -> None:
        for write, state in self._states:
            write(state)


def holds_values(tensor: Tensor) -> bool:
    """Whether it is dense and has memory, which a sharding library may have freed."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > 0


def _restorer(tensor: Tensor) -> Callable[[], None]:
    alias, was_leaf = tensor.detach(), tensor.is_leaf
    copy, version = alias.clone(), tensor._version

    def restore() -> None:
        if was_leaf and not tensor.is_leaf and tensor._base is None:
            tensor.detach_()
        if type(alias) is Tensor:  # it may have been resized, or given other memory
            tensor.data = alias
        if type(alias) is not Tensor or not torch.equal(alias, copy):
            alias.copy_(copy)
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    return restore


@contextmanager
def preserved(model: nn.Module) -> Generator[None]:
    """Undoes what the block's forward and backward passes do to `model` and the random state.

    The gradients are None inside the block. Parameters over SMALL_BYTES are not copied, so a change
    to their values stays.
    """
    walk = Walk(model)
    parameters = list(model.parameters())
    gradients = [each.grad for each in parameters]
    restorers = [
        _restorer(each)
        for each in walk.tensors
        if holds_values(each)
        and not each.is_inference()
        and (not isinstance(each, nn.Parameter) or each.nbytes <= SMALL_BYTES)
    ]
    random_state = RandomState((each.device for each in parameters), walk.generators)
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        walk.undo()
        for restore in restorers:
            restore()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        random_state.restore()
