"""Finding a model's repeated layers, and the modules inside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Part(NamedTuple):
    """A layer, or a module inside one."""

    name: str
    module: nn.Module
    parent: str | None


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_block(module: nn.Module) -> bool:
    return _has_parameters(module) and next(module.children(), None) is not None


def _repeated(modules: Iterable[nn.Module]) -> list[nn.Module]:
    modules = list(modules)
    counts = Counter(map(type, modules))
    return [module for module in modules if counts[type(module)] > 1]


def _in_lists(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """The outermost blocks that are in a list, of whatever classes."""
    is_list = isinstance(module, _LISTS)
    is_stack = is_list and _repeated(filter(_is_block, module.children()))
    if listed and _is_callable(module) and not is_stack and _has_parameters(module):
        yield module
        return
    for child in module.children():
        yield from _in_lists(child, is_list and (_is_block(child) or not _is_callable(module)))


def _among_siblings(module: nn.Module) -> list[nn.Module]:
    """The outermost modules that have a sibling of their class."""
    return _repeated(filter(_has_parameters, module.children())) or [
        layer for child in module.children() for layer in _among_siblings(child)
    ]


def _inside(module: nn.Module, parent: str, names: dict[nn.Module, str]) -> Iterator[Part]:
    """Takes each module out of `names`, so that a shared one appears once."""
    for child in module.children():
        if child not in names:
            continue
        name = names.pop(child)
        if _is_callable(child):
            yield Part(name, child, parent)
        yield from _inside(child, name if _is_callable(child) else parent, names)


def find_parts(model: nn.Module, layers: Iterable[nn.Module] | None) -> list[Part]:
    """Each layer, followed by the modules inside it."""
    if layers is None:
        layers = list(_in_lists(model)) or _among_siblings(model)
    layers = list(dict.fromkeys(layers))
    if not layers:
        raise ValueError(f"found no repeated layers in {type(model).__name__}: pass `layers`")

    names = {module: name for name, module in model.named_modules()}
    nested = {inner for layer in layers if layer in names for inner in list(layer.modules())[1:]}
    for layer in layers:
        if layer not in names or layer in nested or not _is_callable(layer):
            raise ValueError(
                f"a layer is a {type(layer).__name__}, but each must be a module of the model "
                "that has a forward method and lies in no other layer"
            )
    parts = []
    for layer in layers:
        name = names.pop(layer)
        parts += [Part(name, layer, None), *_inside(layer, name, names)]
    return parts


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    if any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules()):
        raise ValueError(
            "the model checkpoints its layers itself: call its gradient_checkpointing_disable()"
        )
