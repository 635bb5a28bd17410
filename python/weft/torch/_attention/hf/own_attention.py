"""Layers that write attention out instead of using transformers' interface, as BLOOM's do."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_map_only

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf.alibi import has_alibi, with_key_bias
from weft.torch._attention.hf.deferred import DeferredScores, DeferringScores, Steps
from weft.torch._attention.hf.passes import Reach, WholePass

_SHARED_ATTENTION = {"ALL_ATTENTION_FUNCTIONS", "scaled_dot_product_attention"}

_windows: WeakKeyDictionary[nn.Module, int | None] = WeakKeyDictionary()


def _window_of(layer: nn.Module) -> int | None:
    """GPT-Neo slices its mask from a buffer, and a short slice would not show the window."""
    if layer not in _windows:
        masks = [
            each[0, 0]
            for each in layer.buffers(recurse=False)
            if each.ndim == 4 and each.shape[2] == each.shape[3]
        ]
        spans = [int(each[-1].count_nonzero()) for each in masks if not each[-1, 0]]
        _windows[layer] = min(spans, default=None)
    return _windows[layer]


def _attend(active: scope.Scope, layer: nn.Module, steps: Steps, v: Tensor) -> Tensor:
    q, k, window = steps.q.to(v.dtype), steps.k.to(v.dtype), _window_of(layer)
    # For a single token, any added tensor of zeros has the shape of a bias.
    if steps.key_bias is not None and (q.shape[2] > 1 or has_alibi(layer) or steps.key_bias.any()):
        q, k, v = with_key_bias(q, k, v, steps.key_bias, steps.scale)
    if isinstance(forward_pass := probe.current(), WholePass):
        forward_pass.reach = Reach(
            active.plan.causal, window, applies_window=bool(window), is_written_out=True
        )
    return active.attend(
        q, k, v, steps.seen, steps.dropout, scale=steps.scale, layers_window=window
    )


@_disable_dynamo
def _run(
    active: scope.Scope, forward: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any
) -> Any:
    def refuse(reason: str) -> NoReturn:
        reason = f"{type(layer).__name__} {reason}, which weft's attention cannot do"
        # A fault that only padding shows must not make the layer whole for other batches.
        if isinstance(forward_pass := probe.current(), WholePass) and not forward_pass.is_for_masks:
            raise Unsplittable(reason, layer)
        active.plan.group.refuse("context_parallel", reason)

    hidden = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if probe.current() is None and hidden.shape[1] != active.plan.own_tokens:  # as of an image
        return forward(layer, *args, **kwargs)
    attend = functools.partial(_attend, active, layer)
    with DeferringScores(hidden.shape[0], hidden.shape[1], attend, refuse):
        results = forward(layer, *args, **kwargs)
    return tree_map_only(DeferredScores, lambda _: None, results)  # as sdpa gives no weights


@functools.cache
def _take_over(cls: type[nn.Module]) -> None:
    """For good, since a checkpoint's second run may come after the block."""
    original = cls.forward
    if _SHARED_ATTENTION.intersection(inspect.unwrap(original).__code__.co_names):
        return

    @functools.wraps(original)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (active := scope.current()) is None:
            return original(self, *args, **kwargs)
        return _run(active, original, self, args, kwargs)

    cls.forward = forward


def _is_attention(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__name__.endswith("Attention") and cls.forward.__module__.startswith("transformers")


def take_over_own_attention(model: Any) -> None:
    """Makes the model's innermost attention layers attend across ranks inside a block."""
    for layer in filter(_is_attention, model.modules()):
        if "BlockSparse" in type(layer).__name__:
            raise Unsplittable(
                f"{type(layer).__name__} chooses its blocks by the length of the shard: load the "
                'model with attention_type="original_full"'
            )
        if not any(map(_is_attention, layer.children())):
            _take_over(next(each for each in type(layer).__mro__ if "forward" in vars(each)))
