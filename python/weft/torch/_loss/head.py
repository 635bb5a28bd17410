"""Running a transformers language model so that its own loss is `linear_cross_entropy`."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from weft.torch._arguments import by_name
from weft.torch._attention.gradients.data_parallel import sharded_parameters
from weft.torch._attention.guard import probe
from weft.torch._loss import deferred
from weft.torch._loss.deferred import Deferred, Projection
from weft.torch._loss.outputs import Lazy, replaced
from weft.torch._patching import replacing
from weft.torch._tensors import ORDINARY

# Fewer take less memory than the workspace of a tile.
_LEAST_LOGITS = 1 << 18
_FSDP = "torch.distributed.fsdp"


def head_of(model: Any) -> nn.Linear | None:
    """The plain `nn.Linear` whose logits go to a loss of transformers' own, if there is one."""
    if not hasattr(type(model), "get_output_embeddings"):
        return None
    head = model.get_output_embeddings()
    is_plain = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward
    functions = vars(model).get("_loss_function", F.cross_entropy), F.cross_entropy
    owners = [getattr(each, "__module__", "") for each in functions]
    is_known = all(each.startswith(("transformers.", "torch.")) for each in owners)
    return head if is_plain and is_known else None


class _DeferredHead:
    """Stands for a head's `forward`."""

    def __init__(self, head: nn.Linear, projections: list[Projection]) -> None:
        self._head, self.projections = head, projections
        owners = [getattr(each, "__module__", "") for each in head._forward_hooks.values()]
        self._has_fsdps_hook = any(each.startswith(_FSDP) for each in owners)
        self._has_others = not all(each.startswith(_FSDP) for each in owners)

    def _deferred(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = deferred.linear(hidden, weight, bias)
        self.projections.append(logits.projection)
        return logits

    @_disable_dynamo
    def __call__(self, hidden: Tensor) -> Any:
        weight: Tensor = self._head.weight
        bias: Tensor | None = self._head.bias
        is_small = hidden.shape[:-1].numel() * len(weight) < _LEAST_LOGITS
        is_plain = {type(hidden), type(weight)} <= ORDINARY
        if is_small or not is_plain or (self._has_fsdps_hook and self._has_others):
            return F.linear(hidden, weight, bias)
        # FSDP2 may free the gathered weight as soon as this call returns.
        if weight in sharded_parameters():
            weight, bias = weight.clone(), bias if bias is None else bias.clone()
        # Its backward pass starts from hooks on this call's results, so those must be real tensors.
        return (
            (hidden, weight, bias) if self._has_fsdps_hook else self._deferred(hidden, weight, bias)
        )

    @_disable_dynamo
    def _after_fsdp(self, _head: nn.Module, _args: object, result: Any) -> Tensor:
        return self._deferred(*result) if isinstance(result, tuple) else result

    @contextmanager
    def in_place(self) -> Generator[None]:
        head = self._head
        last = head.register_forward_hook(self._after_fsdp) if self._has_fsdps_hook else None
        with replacing(head, "forward", self), last or nullcontext():
            yield


@_disable_dynamo
def _without_deferred(output: Any) -> Any:
    logits = output.get("logits") if hasattr(output, "to_tuple") else None
    if isinstance(logits, Deferred) and not logits.projection.is_computed and "loss" in output:
        return replaced(output, {"logits": Lazy(logits.value)})
    return tree_map_only(Deferred, Deferred.value, output)


def run_tiled(
    model: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    projections: list[Projection] | None = None,
) -> Any:
    """Calls the model's `forward`, and adds the calls of its head to `projections`."""
    head = head_of(model) if by_name(model, args, kwargs).get("labels") is not None else None
    if head is None or probe.current():
        return forward(*args, **kwargs)
    present = vars(head).get("forward")
    if isinstance(present, _DeferredHead) and projections is not None:  # an outer call's
        present.projections = projections
    if present is not None:  # another's may do anything
        return forward(*args, **kwargs)
    with _DeferredHead(head, [] if projections is None else projections).in_place():
        return _without_deferred(forward(*args, **kwargs))
