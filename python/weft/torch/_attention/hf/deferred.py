"""Attention scores that are recorded instead of computed.

A layer that writes attention out multiplies queries by keys, scales and masks the result, takes its
softmax and multiplies that by the values. The first product gives a `DeferredScores`, which notes
the steps in between, and the second runs them as one call of attention. Any other step is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = ("matmul", "__matmul__", "bmm")
# What a layer, a hook or the memory planner may ask of a tensor without reading it.
_PROPERTIES = (
    *("shape", "size", "dtype", "device", "ndim", "dim", "requires_grad", "numel"),
    *("layout", "is_meta", "is_nested", "is_cpu", "untyped_storage"),
)
_CASTS = ("to", "float", "type_as", "contiguous")
# Older models hide a key by adding this, and newer ones by adding the type's least value.
_HIDING = -1e4


@dataclass(frozen=True)
class Steps:
    """What a layer has done so far. Tensors are [batch, heads, queries or keys, size or keys]."""

    q: Tensor
    k: Tensor
    scale: float = 1.0
    key_bias: Tensor | None = None  # the same for all queries
    seen: Tensor | None = None
    zeroed: Tensor | None = None  # scores that were multiplied by 0, and are yet to be hidden
    has_softmax: bool = False
    dropout: float = 0.0


class DeferringScores(TorchFunctionMode):
    """For one call of a layer, on `batch` rows of `tokens` tokens."""

    def __init__(
        self,
        batch: int,
        tokens: int,
        attend: Callable[[Steps, Tensor], Tensor],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        super().__init__()
        self.batch, self.tokens, self.attend, self.refuse = batch, tokens, attend, refuse
        self._has_begun = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._has_begun or name not in (*_PRODUCTS, "baddbmm"):
            return func(*args, **kwargs)
        *added, q, k = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        if not (self._has_heads(q) and self._has_heads(k.mT) and q.shape == k.mT.shape):
            return func(*args, **kwargs)
        self._has_begun = True
        steps = Steps(self.by_head(q), self.by_head(k.mT), kwargs.get("alpha", 1.0))
        scores = DeferredScores.of(self, steps, q.new_empty(()).expand(*q.shape[:-1], self.tokens))
        return scores + added[0] * kwargs.get("beta", 1) if added else scores

    def _has_heads(self, tensor: Tensor) -> bool:
        is_batched = len(tensor) == self.batch if tensor.ndim == 4 else tensor.ndim == 3
        return is_batched and len(tensor) % self.batch == 0 and tensor.shape[-2] == self.tokens

    def by_head(self, tensor: Tensor) -> Tensor:
        """Undoes the folding of the heads into the batch that `bmm` needs."""
        return torch.unflatten(tensor, 0, (self.batch, -1)) if tensor.ndim == 3 else tensor


class DeferredScores(Tensor):
    """Has the shape and type of the scores, or of the weights, but no values."""

    layer: DeferringScores
    steps: Steps
    like: Tensor
    is_used = False  # a step in place would not reach an earlier view

    @staticmethod
    def of(layer: DeferringScores, steps: Steps, like: Tensor) -> DeferredScores:
        scores = like.as_subclass(DeferredScores)
        scores.layer, scores.steps, scores.like = layer, steps, like
        return scores

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        self = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if name in _PROPERTIES or (name == "expand_as" and args[0] is not self):
            return func(*(self.like if each is self else each for each in args), **kwargs)
        if self.is_used:
            self.layer.refuse("uses its attention scores twice")
        result = self._apply(name, func, args, kwargs) if self._is_operand(name, args) else None
        self.is_used = result is not self
        if result is None:
            what = "weights" if self.steps.has_softmax else "scores"
            self.layer.refuse(f"applies {name.strip('_')} to its attention {what}")
        return result

    def _is_operand(self, name: str, args: Any) -> bool:
        """Whether this tensor is where the steps below expect it."""
        at = 1 if name == "where" else 0
        commutes = name in ("add", "mul") and len(args) == 2
        return commutes or (len(args) > at and args[at] is self)

    def _apply(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """None for a step that attention does not have."""
        layer, like = self.layer, self.like
        others = [each for each in args if each is not self]
        if name in _CASTS:
            plain = [each.like if isinstance(each, DeferredScores) else each for each in others]
            like = func(like.new_empty(()), *plain, **kwargs).expand(like.shape)
            return self.of(layer, self.steps, like)
        if any(isinstance(each, DeferredScores) for each in others):
            return None
        if name in ("view", "reshape"):
            like, q = func(like, *others, **kwargs), self.steps.q
            is_kept = like.shape[:-1] in (q.shape[:-1], (len(q) * q.shape[1], layer.tokens))
            return self.of(layer, self.steps, like) if is_kept else None
        if self.steps.has_softmax:
            return self._apply_to_weights(name, others, kwargs)
        if name == "softmax":
            dim = kwargs.get("dim", *others[:1])
            if dim not in (-1, like.ndim - 1) or self.steps.zeroed is not None:
                return None
            like = like.new_empty((), dtype=kwargs.get("dtype")).expand(like.shape)
            return self.of(layer, replace(self.steps, has_softmax=True), like)
        steps = None if kwargs else self._changed(name.removesuffix("_"), *others)
        if steps and name.endswith("_"):
            self.steps = steps
            return self
        return self.of(layer, steps, like) if steps else None

    def _apply_to_weights(
        self, name: str, others: list[Any], kwargs: dict[str, Any]
    ) -> Tensor | None:
        if name == "dropout" and not self.steps.dropout:
            steps = replace(self.steps, dropout=kwargs["p"] * kwargs["training"])
            return self.of(self.layer, steps, self.like)
        if name not in _PRODUCTS or (v := others[0]).shape[:-1] != self.like.shape[:-1]:
            return None
        return self.layer.attend(self.steps, self.layer.by_head(v)).reshape(v.shape)

    def _changed(self, name: str, operand: Any = None, value: Any = None) -> Steps | None:
        """The steps after one more on the scores."""
        steps = self.steps
        is_plain = steps.key_bias is None and steps.seen is None and steps.zeroed is None
        if name in ("mul", "div") and isinstance(operand, int | float) and is_plain:
            return replace(steps, scale=steps.scale * (operand if name == "mul" else 1 / operand))
        if not isinstance(operand, Tensor):
            return steps if name == "add" and operand == 0 else None
        if name in ("max", "maximum"):  # keeps the sum of two masks from overflowing
            return steps if operand.ndim == 0 and operand <= _HIDING else None
        operand = self._broadcast(operand)
        if name in ("masked_fill", "where") and torch.as_tensor(value).max() <= _HIDING:
            return _with_mask(steps, operand if name == "where" else ~operand)
        if name == "mul" and is_plain and ((operand == 0) | (operand == 1)).all():
            return steps if operand.all() else replace(steps, zeroed=operand == 0)
        if name != "add":
            return None
        if operand.shape[1:3] == (steps.q.shape[1], 1) and steps.key_bias is None:
            return replace(steps, key_bias=operand)
        seen = operand == 0
        if operand.requires_grad or not (seen | (operand <= _HIDING)).all():
            self.layer.refuse("adds a bias to its attention scores that depends on the query")
        return steps if seen.all() else _with_mask(steps, seen)

    def _broadcast(self, operand: Tensor) -> Tensor:
        """With four dimensions, of which none only repeats."""
        operand = operand[tuple(slice(None if step else 1) for step in operand.stride())]
        if self.like.ndim == operand.ndim == 3 and len(operand) > 1:
            return self.layer.by_head(operand)
        return operand[(None,) * (4 - operand.ndim)]


def _with_mask(steps: Steps, seen: Tensor) -> Steps:
    seen = seen if steps.seen is None else steps.seen & seen
    is_hidden = steps.zeroed is None or not (steps.zeroed & seen).any()
    return replace(steps, seen=seen, zeroed=None if is_hidden else steps.zeroed)
