"""Running a module under PyTorch's checkpointing, so that its second run repeats the first."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from weft.torch._recompute.state import CallState

ATTENTION, PRODUCT = "attention", "product"
RECOMPUTE = "recompute"
# The ways to recompute a module, and which results of its first run each of them reuses.
ACTIONS = {RECOMPUTE: (), "keep_attention": (ATTENTION,), "keep_products": (ATTENTION, PRODUCT)}

_IN_FORCE = "_weft_recomputed"
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm", "convolution"}
_OPTIONS: dict[str, Any] = {"use_reentrant": False}
if "respect_saved_tensors_hooks" in inspect.signature(checkpoint).parameters:
    _OPTIONS["respect_saved_tensors_hooks"] = True


def costly_kind(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """Whether an operator is attention or a matrix product whose result can be reused."""
    schema = getattr(operator, "_schema", None)
    if schema is None or schema.is_mutable:
        return None
    namespace, name = schema.name.split("::")
    if namespace == "aten" and name in _PRODUCTS:
        return PRODUCT
    if namespace not in ("aten", "weft") or "attention" not in name:
        return None
    # Skipping it would shift the random numbers of whatever comes after.
    given = dict(zip((each.name for each in schema.arguments), args, strict=False), **kwargs)
    return None if given.get("dropout_p") else ATTENTION


def _selective_contexts(reused: tuple[str, ...], products: int) -> Any:
    """A second run stops at the last saved tensor, so it needs only the first `products`."""
    seen: Counter[bool] = Counter()

    def choose(context: Any, operator: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        kind = costly_kind(operator, args, kwargs)
        seen[context.is_recompute] += kind == PRODUCT
        if kind in reused and (kind != PRODUCT or seen[context.is_recompute] <= products):
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.MUST_RECOMPUTE

    return create_selective_checkpoint_contexts(choose)


def _is_cache(value: object) -> bool:
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _copy_cache(value: Any) -> Any:
    """A Hugging Face key-value cache that shares only its tensors with `value`."""
    if type(value) in (list, dict):
        return pytree.tree_map(_copy_cache, value, is_leaf=_is_cache)
    if not _is_cache(value):
        return value
    twin = copy.copy(value)
    vars(twin).update(_copy_cache(vars(value)))
    return twin


class _Call:
    """One call of a forward method, and the state that a second run must find again."""

    def __init__(self, forward: Callable[..., Any], arguments: object, state: CallState) -> None:
        self.forward = forward
        self.first_arguments: Any = arguments
        leaves, self.structure = pytree.tree_flatten(arguments, is_leaf=_is_cache)
        self.tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        self.places = list(self.tensors)
        self.others = [None if isinstance(leaf, Tensor) else _copy_cache(leaf) for leaf in leaves]
        self.state = state

    def take_tensors(self) -> list[Tensor]:
        """They become checkpoint's own arguments, since it guards only those against change."""
        return [self.tensors.pop(place) for place in self.places]

    def __call__(self, *tensors: Tensor) -> Any:
        if self.first_arguments:
            (args, kwargs), self.first_arguments = self.first_arguments, None
            return self.forward(*args, **kwargs)
        leaves = _copy_cache(self.others)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        with self.state.restored():
            return self.forward(*args, **kwargs)


def run_checkpointed(
    forward: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    state: CallState,
    **options: Any,
) -> Any:
    call = _Call(forward, arguments, state)
    return checkpoint(call, *call.take_tensors(), **options, **_OPTIONS)


class Patch:
    """Stands in for a module's forward method. Names and hooks stay, and a copy gets its own."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    def attach(self) -> None:
        self.replaced = vars(self.module).get("forward")
        vars(self.module)["forward"] = self

    def detach(self) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            if self.replaced:
                vars(self.module)["forward"] = self.replaced


@contextmanager
def attached(patches: Iterable[Patch]) -> Generator[None]:
    patches = list(patches)
    for patch in patches:
        patch.attach()
    try:
        yield
    finally:
        for patch in patches:
            patch.detach()


class Recomputed(Patch):
    """`buffers` are those that the module changes, which a second run must not do again."""

    def __init__(
        self, module: nn.Module, action: str, products: int, buffers: list[tuple[nn.Module, str]]
    ) -> None:
        super().__init__(module)
        self.reused, self.products, self.buffers = ACTIONS[action], products, buffers
        self.is_in_place = False

    def attach(self) -> None:
        if not self.is_in_place:
            super().attach()
        self.is_in_place = True
        vars(self.module)[_IN_FORCE] = self

    def detach(self) -> None:
        """If something has wrapped it since, it stays in place and passes calls through."""
        if vars(self.module).get(_IN_FORCE) is self:
            del vars(self.module)[_IN_FORCE]
            self.is_in_place = vars(self.module).get("forward") is not self
            super().detach()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not torch.is_grad_enabled() or getattr(self.module, _IN_FORCE, None) is not self:
            return forward(*args, **kwargs)
        options: dict[str, Any] = {}
        if self.reused:
            options["context_fn"] = functools.partial(
                _selective_contexts, self.reused, self.products
            )
        if torch.compiler.is_compiling():  # its second run is a graph, without side effects
            return checkpoint(lambda: forward(*args, **kwargs), use_reentrant=False, **options)
        return run_checkpointed(
            forward, (args, kwargs), CallState(self.module, self.buffers), **options
        )


@contextmanager
def replacing_policy(model: nn.Module) -> Generator[None]:
    """Takes any earlier policy off the model, and puts it back if the block fails."""
    earlier = [vars(each)[_IN_FORCE] for each in model.modules() if _IN_FORCE in vars(each)]
    for patch in earlier:
        patch.detach()
    try:
        yield
    except BaseException:
        for patch in earlier:
            patch.attach()
        raise
