"""Running a transformers language model so that its own loss is `linear_cross_entropy`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from weft.torch._attention.gradients.data_parallel import sharded_parameters
from weft.torch._attention.guard import probe
from weft.torch._loss import deferred
from weft.torch._loss.deferred import Deferred, Projection
from weft.torch._loss.outputs import Lazy, replaced
from weft.torch._patching import replacing
from weft.torch._tensors import ORDINARY

# Fewer take less memory than the workspace of a tile.
_LEAST_LOGITS = 1 << 18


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


@_disable_dynamo
def _project(head: nn.Linear, projections: list[Projection], hidden: Tensor) -> Tensor:
    weight, bias = head.weight, head.bias
    is_small = hidden.shape[:-1].numel() * len(weight) < _LEAST_LOGITS
    if is_small or not {type(hidden), type(weight)} <= ORDINARY:
        return F.linear(hidden, weight, bias)
    # FSDP2 may free the gathered weight as soon as this call returns.
    if weight in sharded_parameters():
        weight, bias = (each if each is None else each.clone() for each in (weight, bias))
    logits = deferred.linear(hidden, weight, bias)
    projections.append(logits.projection)
    return logits


@_disable_dynamo
def _without_deferred(output: Any) -> Any:
    logits = dict(output.items()).get("logits") if hasattr(output, "to_tuple") else None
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
    head = head_of(model) if kwargs.get("labels") is not None else None
    own = None if head is None else vars(head).get("forward")
    # Another's `forward` may do anything. weft's is that of an outer call of this function.
    if head is None or (own and getattr(own, "func", None) is not _project) or probe.current():
        return forward(*args, **kwargs)
    project = functools.partial(_project, head, [] if projections is None else projections)
    with replacing(head, "forward", project):
        return _without_deferred(forward(*args, **kwargs))
