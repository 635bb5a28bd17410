"""Keeping the results of a first run's costly operators for its second run."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

ATTENTION, PRODUCT = "attention", "product"

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm", "convolution"}
# What scaled_dot_product_attention runs on an NPU.
_NPU_ATTENTION = {"npu_fusion_attention", "npu_fusion_attention_v3"}


def costly_kind(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """Whether an operator is attention or a matrix product whose result can be reused."""
    schema = getattr(operator, "_schema", None)
    if schema is None or schema.is_mutable:
        return None
    namespace, name = schema.name.split("::")
    if namespace == "aten" and name in _PRODUCTS:
        return PRODUCT
    is_npus = namespace == "npu" and name in _NPU_ATTENTION
    if not is_npus and (namespace not in ("aten", "weft") or "attention" not in name):
        return None
    # Skipping it would shift the random numbers of whatever comes after.
    given = dict(zip((each.name for each in schema.arguments), args, strict=False), **kwargs)
    return None if given.get("dropout_p") or given.get("keep_prob", 1) != 1 else ATTENTION


def selective_contexts(kinds: tuple[str, ...], products: int) -> Any:
    """What Reuse does, in the form that the compiler understands."""
    seen: Counter[bool] = Counter()

    def choose(context: Any, operator: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        kind = costly_kind(operator, args, kwargs)
        seen[context.is_recompute] += kind == PRODUCT
        if kind in kinds and (kind != PRODUCT or seen[context.is_recompute] <= products):
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.MUST_RECOMPUTE

    return create_selective_checkpoint_contexts(choose)


class _Result(NamedTuple):
    leaves: list[Any]  # as packed by the saved-tensor hooks around the call
    structure: pytree.TreeSpec
    versions: dict[int, tuple[weakref.ref[Tensor], int]]  # of the leaves that are tensors

    def is_intact(self) -> bool:
        pairs = ((reference(), version) for reference, version in self.versions.values())
        return all(tensor is None or tensor._version == version for tensor, version in pairs)


def _detached(tensor: Tensor) -> Tensor:
    """Below autograd, a view shares its base's version only if this key is on."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


class Reuse(TorchDispatchMode):
    """The mode of both runs. An operator whose result is used up or overwritten runs again.

    PyTorch's selective checkpointing raises instead. It also wants every operator of the two runs
    to match, which they do not once autocast has cached a weight's cast.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, kinds: tuple[str, ...], products: int) -> None:
        """A second run stops at the last saved tensor, so it needs only the first `products`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._kinds, self._products = kinds, products
        self._hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
        self._seen: Counter[str] = Counter()
        self._kept: dict[object, _Result] = {}
        self._ready: dict[object, Any] | None = None

    def _convert(self, result: _Result, hook: Callable[[Any], Any]) -> None:
        for i in result.versions:
            result.leaves[i] = hook(result.leaves[i])

    def end_first_run(self) -> None:
        self._kept = {key: each for key, each in self._kept.items() if each.is_intact()}
        for result in self._kept.values() if self._hooks else ():
            self._convert(result, self._hooks[0])

    def begin_second_run(self) -> None:
        kept, self._kept, self._ready = self._kept, {}, {}
        self._seen.clear()
        for key, result in kept.items():
            if result.is_intact():
                if self._hooks:
                    self._convert(result, self._hooks[1])
                self._ready[key] = pytree.tree_unflatten(result.leaves, result.structure)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        kind = costly_kind(operator, args, kwargs)
        if kind is None or kind not in self._kinds:
            return operator(*args, **kwargs)
        self._seen[kind] += 1
        key = (operator, self._seen[kind])
        if self._ready is not None:
            return self._ready.pop(key) if key in self._ready else operator(*args, **kwargs)
        result = operator(*args, **kwargs)
        if kind != PRODUCT or self._seen[kind] <= self._products:
            leaves, structure = pytree.tree_flatten(result)
            self._kept[key] = kept = _Result(leaves, structure, {})
            for i, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    leaves[i] = alias = _detached(leaf)
                    kept.versions[i] = weakref.ref(alias), alias._version
        return result
