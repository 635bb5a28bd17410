"""The layers of a transformers model that weft cannot split, and so runs whole."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any
from weakref import WeakSet

from torch import nn
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf import layers, recurrent, remade
from weft.torch._attention.hybrid.documents import Call
from weft.torch._attention.hybrid.whole import run_across_ranks
from weft.torch._attention.plan import Plan

_whole: WeakSet[nn.Module] = WeakSet()


@_disable_dynamo
def _run(plan: Plan, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    call = Call(layer, args, remade.with_padding(plan, kwargs))
    call.leaves = list(map(remade.by_document, call.leaves))
    if (forward_pass := probe.current()) is None:
        return run_across_ranks(plan.without_padding(), forward, call)
    try:
        call.find_tokens([forward_pass.tokens_of(plan.own_tokens)])
    except ValueError as error:
        raise Unsplittable(str(error)) from None
    as_given = functools.partial(call.run, forward, args, kwargs)
    return forward_pass.mix(call.as_mixer(forward, as_given))


@functools.cache
def _take_over(cls: Any) -> None:
    """For good, since a checkpoint's second run may come after the block."""
    original = cls.forward

    @functools.wraps(original)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (active := scope.current()) is None or self not in _whole:
            return original(self, *args, **kwargs)
        return _run(active.plan, self, original.__get__(self), args, kwargs)

    cls.forward = forward


def _sources(model: nn.Module) -> list[ModuleType]:
    names = {type(each).__module__ for each in model.modules()}
    return [sys.modules[each] for each in names if each.startswith("transformers.models.")]


def _add(model: nn.Module, found: Iterable[nn.Module]) -> None:
    new = [each for each in found if each not in _whole]
    for cls in dict.fromkeys(map(type, new)):
        warnings.warn(
            f"weft cannot split {cls.__name__}, so each rank runs it on all tokens. That gives the "
            "right results, but more ranks make these layers no faster",
            stacklevel=1,
        )
        _take_over(cls)
    _whole.update(new)
    for source in _sources(model):
        remade.note_makers(source)


def add_with_its_like(model: nn.Module, layer: nn.Module | None) -> bool:
    """False if the layer is whole already, or if it is more than one layer."""
    if layer is None or layer in _whole or hasattr(layer, "main_input_name"):
        return False
    if any(hasattr(each, "gradient_checkpointing") for each in list(layer.modules())[1:]):
        return False
    _add(model, [each for each in model.modules() if type(each) is type(layer)])
    return True


def names(model: nn.Module) -> list[str]:
    return sorted({type(each).__name__ for each in model.modules() if each in _whole})


def is_hybrid(model: Any) -> bool:
    """Whether its configuration or its source says that more than attention mixes tokens."""
    has_kinds = layers.other_kinds(model.config.get_text_config())
    return bool(has_kinds) or any(map(recurrent.has_functions, _sources(model)))


def take_over_hybrid_layers(model: Any) -> None:
    for source in _sources(model):
        recurrent.take_over(source)
        remade.supply_padding(source)
    if sparse := layers.sparse_attention(model):
        _add(model, sparse)
