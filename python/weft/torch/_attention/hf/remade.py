"""What a model makes once for all its layers from the padding and the length: masks and distances.

The model gets a mask of ones and sees only a shard. So its recurrent layers get the true padding
from here, and a layer that runs whole gets its masks made anew, by the model's own functions.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.hybrid.documents import ByDocument
from weft.torch._attention.hybrid.layout import Span
from weft.torch._attention.plan import Plan
from weft.torch._patching import wrap_function

_RECURRENT_MASK = "create_recurrent_attention_mask"
_MAKERS = re.compile(r"create_(?!recurrent)\w+_mask|get_relative_distance")

# By a result's storage, which a checkpoint's detached copy shares: its shape and how to remake it.
_recipes = WeakIdKeyDictionary()


def _padding(plan: Plan) -> tuple[Tensor | None, Tensor]:
    """Which tokens are real, and the positions of those that the model has."""
    forward_pass = probe.current()
    if isinstance(forward_pass, ShardPass):
        return forward_pass.whole.is_real, forward_pass.positions[0]
    if isinstance(forward_pass, WholePass):
        return forward_pass.is_real, torch.arange(forward_pass.length, device="cpu")
    return None if forward_pass else plan.is_real, plan.positions(plan.group.rank)


@_disable_dynamo
def _recurrent_mask(plan: Plan, device: torch.device) -> Tensor | None:
    is_real, own = _padding(plan)
    return None if is_real is None else is_real[:, own].to(device, torch.int64)


def _make_recurrent_mask(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (active := scope.current()) is None or isinstance(probe.current(), WholePass):
        return original(*args, **kwargs)
    return _recurrent_mask(active.plan, _embeddings(args, kwargs).device)


def with_padding(plan: Plan, kwargs: dict[str, Any]) -> dict[str, Any]:
    """For a layer that gets the model's mask of ones as it is, as Mamba's does."""
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or by_document(mask) is not mask:
        return kwargs
    is_real = _recurrent_mask(plan, mask.device)
    if is_real is None or is_real.shape[1] != mask.shape[1]:
        return kwargs
    return kwargs | {"attention_mask": mask * is_real.to(mask.dtype)}


def supply_padding(source: ModuleType) -> None:
    wrap_function(source, _RECURRENT_MASK, _make_recurrent_mask)


def _embeddings(args: Any, kwargs: dict[str, Any]) -> Tensor:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    embeddings: Tensor = kwargs["inputs_embeds"] if "inputs_embeds" in kwargs else next(tensors)
    return embeddings


@_disable_dynamo
def _make_and_note(plan: Plan, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    made, given = original(*args, **kwargs), kwargs.get("attention_mask")
    if not isinstance(made, Tensor) or (given is not None and given.ndim != 2):
        return made
    embeddings, (is_real, _) = _embeddings(args, kwargs), _padding(plan)
    like = embeddings.new_zeros((len(embeddings), 1, *embeddings.shape[2:]))
    # Each document runs by itself, so no positions need to tell them apart.
    kwargs = kwargs | dict.fromkeys({"attention_mask", "position_ids"} & kwargs.keys())
    arguments = tree_map(lambda each: like if each is embeddings else each, (args, kwargs))

    def remake(rows: slice, tokens: Span) -> Any:
        whole = like[rows].expand(-1, tokens.end - tokens.start, -1)
        args, kwargs = tree_map(lambda each: whole if each is like else each, arguments)
        if is_real is not None and "attention_mask" in kwargs:
            mask = is_real.expand(len(like), -1)[rows, slice(*tokens)]
            kwargs["attention_mask"] = mask.to(like.device, torch.int64)
        with scope.outside():
            return original(*args, **kwargs)

    _recipes[made.untyped_storage()] = made.shape, ByDocument(remake)
    return made


def _make(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (active := scope.current()) is None:
        return original(*args, **kwargs)
    return _make_and_note(active.plan, original, args, kwargs)


def note_makers(source: ModuleType) -> None:
    for name in filter(_MAKERS.fullmatch, list(vars(source))):
        wrap_function(source, name, _make)


def by_document(value: Any) -> Any:
    """How to make `value` anew, if it is the result of one of those functions."""
    if type(value) is not Tensor:
        return value
    shape, recipe = _recipes.get(value.untyped_storage(), (None, None))
    return recipe if shape == value.shape else value
