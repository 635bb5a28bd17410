"""Rotary embeddings that change for all tokens once any position passes a threshold."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass


def _thresholds(config: Any) -> list[tuple[str, int]]:
    """The kinds of embedding that change, each with the most tokens for which it does not."""
    table, found = getattr(config, "rope_parameters", None) or {}, []
    for rope in [table, *(each for each in table.values() if isinstance(each, dict))]:
        kind = rope.get("rope_type", "default")
        if "dynamic" in kind:
            found.append((kind, config.max_position_embeddings))
        elif kind == "longrope" or (kind != "default" and "long_mscale" in rope):
            found.append((kind, rope.get("original_max_position_embeddings", 0)))
    return found


def why_not_rotary(config: Any, longest: int) -> str | None:
    """For embeddings that do not get the last position."""
    for kind, most in _thresholds(config):
        if longest > most:
            return (
                f"past {most} tokens, {kind} rotary embeddings depend on the last position, which "
                "differs between ranks: give the model a fixed scaling"
            )
    return None


@_disable_dynamo
def _last_position(active: scope.Scope, position_ids: Tensor) -> Tensor:
    """A collective outside a probe."""
    last, forward_pass = position_ids.max().reshape(1), probe.current()
    if forward_pass is None:
        last = last.cpu()
        active.plan.group.all_reduce(last, op="max")
    elif isinstance(forward_pass, WholePass):
        forward_pass.last_position = last
    elif isinstance(forward_pass, ShardPass) and forward_pass.whole.last_position is not None:
        last = forward_pass.whole.last_position
    else:  # the probe of a module around the model, which moves positions between its passes
        last = last.new_full((1,), active.plan.length - 1)
    return last.to(position_ids.device)


def _with_last_position(original: Callable[..., Any]) -> Callable[..., Any]:
    """The embedding gets one more token, at the whole sequence's last position."""

    @functools.wraps(original)
    def forward(self: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (active := scope.current()) is None or not _thresholds(self.config):
            return original(self, x, position_ids, *args, **kwargs)
        last = _last_position(active, position_ids).expand(*position_ids.shape[:-1], 1)
        result = original(self, x, torch.cat([position_ids, last], -1), *args, **kwargs)
        return tree_map_only(Tensor, lambda each: each[..., :-1, :], result)

    vars(forward)["_weft_original"] = original
    return forward


def _supply_last_position(model: nn.Module) -> bool:
    """Replaces the `forward` of the classes of the model's embeddings that need it.

    Returns whether there are such embeddings, and all of them take transformers' usual arguments.
    """
    embeddings = [
        each
        for each in model.modules()
        if hasattr(each, "rope_type") and _thresholds(getattr(each, "config", None))
    ]
    for embedding in embeddings:
        cls = type(embedding)
        names = list(inspect.signature(cls.forward).parameters)
        if names[1:3] != ["x", "position_ids"] or "forward" in vars(embedding):
            return False
        if not hasattr(cls.forward, "_weft_original"):
            cls.forward = _with_last_position(cls.forward)
    return bool(embeddings)


def prepare(model: Any, longest: int) -> None:
    """Raises Unsplittable unless the model's embeddings are right for so many positions."""
    config = model.config.get_text_config()
    is_right = not _thresholds(config) or _supply_last_position(model)
    if not is_right and (reason := why_not_rotary(config, longest)):
        raise probe.Unsplittable(reason)
