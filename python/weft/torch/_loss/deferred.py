"""Logits that are not computed until something other than their cross-entropy needs them.

A model's code after its head runs unchanged, on a tensor without memory that records reshaping,
scaling and a tanh. `F.cross_entropy` of it is `linear_cross_entropy`. Any other use first computes
the logits as the model would have, so nothing has to be assumed of that code.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

import weft
from weft.torch._loss.cross_entropy import is_factor, linear_cross_entropy, product_type

_FACTS = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "layout", "requires_grad"}
_FACTS |= {"grad_fn", "is_cpu", "is_cuda", "is_nested", "is_floating_point", "__hash__", "__len__"}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_SAMPLES = 1024


class Projection:
    """One call of a head. Its logits may be asked for later, under other modes."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.dtype = weight, bias, product_type(hidden, weight)
        self.elements = hidden.shape[:-1].numel() * len(weight)
        self.results: list[weakref.ref[Deferred]] = []
        """In the order in which they were made."""
        self.is_computed = False
        self.loss_formula: _Formula | None = None
        """That of the logits whose cross-entropy was taken."""
        self._has_grad = torch.is_grad_enabled()
        self._autocasts = torch.is_autocast_enabled(hidden.device.type)
        self._version, self._samples = weight._version, self._sample()

    def _sample(self) -> Tensor:
        """Fused optimizers leave the version as it is."""
        return self.weight.detach()[:: len(self.weight) // _SAMPLES | 1, 0].clone()

    @contextmanager
    def modes(self) -> Generator[None]:
        if self._has_grad and not torch._C._is_fwd_grad_enabled():
            raise weft.InvalidArgumentError(
                "tile: the model gives its logits to an autograd.Function, which would get no "
                "gradient for them: use F.cross_entropy, or pass no labels"
            )
        dtype = self.dtype if self._autocasts else None
        with (
            torch.set_grad_enabled(self._has_grad),
            torch.autocast(self.weight.device.type, dtype, self._autocasts),
        ):
            yield

    def untiled_bytes(self) -> int:
        """How much more the start of a backward pass would need at least with all logits."""
        if (formula := self.loss_formula) is None or self.is_computed:
            return 0
        softmax = formula.hidden.shape[:-1].numel() * len(self.weight) * formula.dtype.itemsize
        # A soft cap's tanh, and the logits themselves if the caller still has them.
        copies = (formula.outer is not None) + any(each() is not None for each in self.results)
        # The log-softmax and two of its gradients come before the gradients that are here already.
        gradients = 4 * (self.weight.numel() * self.weight.requires_grad + formula.hidden.numel())
        return max(
            3 * softmax - gradients + copies * self.elements * self.dtype.itemsize, softmax // 2
        )

    def compute_results(self) -> None:
        """All at once, since a later change in place to one must not reach another."""
        is_same = self._sample().isclose(self._samples, 0, 0, equal_nan=True).all()
        if self.weight._version != self._version or not is_same:
            raise weft.InvalidArgumentError(
                "tile: the logits were left to be computed when they are read, but the head's "
                "weight has changed since: read them before the optimizer's step"
            )
        with self.modes():
            for reference in self.results:
                if (result := reference()) is not None:
                    result.compute()
        self.is_computed = True


class _Formula(NamedTuple):
    """The logits are `outer` * tanh(`inner` * z), or `inner` * z without an `outer`."""

    hidden: Tensor
    dtype: torch.dtype
    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: object) -> _Formula | None:
        if not is_factor(factor):
            return None
        assert isinstance(factor, int | float)
        if self.outer is None:
            return self._replace(inner=self.inner * factor)
        return self._replace(outer=self.outer * factor)


def _rearranged(formula: _Formula, shape: torch.Size, call: Callable[..., Any]) -> _Formula | None:
    like = call(torch.empty(shape, dtype=formula.dtype, device="meta"))
    if like.shape[-1:] != shape[-1:] or like.dtype != formula.dtype:
        return None
    return formula._replace(
        hidden=formula.hidden.reshape(*like.shape[:-1], formula.hidden.shape[-1])
    )


def _sliced(formula: _Formula, shape: torch.Size, index: object) -> _Formula | None:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(each, slice) or each is ... for each in parts):
        return None
    hidden, like = formula.hidden[parts], torch.empty(shape, device="meta")[parts]
    is_whole = (hidden.shape[-1], like.shape[-1]) == (formula.hidden.shape[-1], shape[-1])
    return formula._replace(hidden=hidden) if is_whole else None


def _converted(formula: _Formula, call: Callable[..., Any]) -> _Formula | None:
    like = call(formula.hidden.new_empty(0, dtype=formula.dtype))
    is_same = like.is_floating_point() and like.device == formula.hidden.device
    return formula._replace(dtype=like.dtype) if is_same else None


class Deferred(Tensor):
    projection: Projection
    formula: _Formula
    _make: Callable[[], Tensor] | None
    _value: Tensor

    @staticmethod
    def __new__(
        cls: Any, projection: Projection, formula: _Formula, make: Callable[[], Tensor]
    ) -> Deferred:
        shape = (*formula.hidden.shape[:-1], len(projection.weight))
        self: Deferred = Tensor._make_wrapper_subclass(
            cls, shape, dtype=formula.dtype, device=formula.hidden.device
        )
        self.projection, self.formula, self._make = projection, formula, make
        projection.results.append(weakref.ref(self))
        return self

    def compute(self) -> Tensor:
        if self._make is not None:
            self._value, self._make = self._make(), None
        return self._value

    def value(self) -> Tensor:
        if not self.projection.is_computed:
            self.projection.compute_results()
        return self.compute()

    def _formula_after(self, name: str, operands: Any, call: Callable[..., Any]) -> _Formula | None:
        formula = self.formula
        if name in ("view", "reshape", "flatten", "contiguous"):
            return _rearranged(formula, self.shape, call)
        if name in ("float", "to"):
            return _converted(formula, call)
        if name == "tanh" and formula.outer is None:
            return formula._replace(outer=1.0)
        if len(operands) != 1:
            return None
        if name == "__getitem__":
            return _sliced(formula, self.shape, operands[0])
        if name in ("mul", "__mul__", "__rmul__"):
            return formula.times(operands[0])
        if name in ("div", "__truediv__") and is_factor(operands[0]):
            return formula.times(1 / operands[0])
        return None

    def _cross_entropy(self, given: dict[str, Any]) -> Tensor | None:
        labels, formula, projection = given["target"], self.formula, self.projection
        is_plain = not given.get("label_smoothing") and all(
            given.get(each) is None for each in ("weight", "size_average", "reduce")
        )
        if not is_plain or self.ndim != 2 or labels.is_floating_point():
            return None
        options: dict[str, Any] = {
            key: given[key] for key in ("ignore_index", "reduction") if key in given
        }
        options |= {"softcap": formula.outer, "scale": formula.inner * (formula.outer or 1)}
        with projection.modes():
            loss: Tensor = linear_cross_entropy(
                formula.hidden, projection.weight, labels, projection.bias, **options
            )
        projection.loss_formula = formula
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)

    def _after(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of `func` of this tensor and `args`, if it needs no logits."""
        if func is F.cross_entropy:
            return self._cross_entropy(_CROSS_ENTROPY.bind(self, *args, **kwargs).arguments)

        def call(tensor: Tensor) -> Any:
            return func(tensor, *args, **kwargs)

        formula = self._formula_after(func.__name__, (*args, *kwargs.values()), call)
        return formula and Deferred(self.projection, formula, lambda: call(self.compute()))

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (func.__self__.__name__ if name == "__get__" else name) in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = args[0] if args else None
        is_open = isinstance(first, Deferred) and name and not first.projection.is_computed
        if is_open and (result := args[0]._after(func, args[1:], kwargs)) is not None:
            return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Deferred:
    """Stands for `F.linear`."""
    projection = Projection(hidden, weight, bias)
    formula = _Formula(hidden, projection.dtype)
    return Deferred(projection, formula, lambda: F.linear(hidden, weight, bias))
