"""Taking over transformers' attention interface, whichever implementation a model has.

A layer looks its function up in every call. Inside a block the lookup gives weft's, so neither the
model nor its configuration changes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.checks import seen_by
from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf import alibi, layers, masks
from weft.torch._attention.hf.formula import Formula, Function, check_function
from weft.torch._attention.hf.passes import BIAS, Reach, ShardPass, WholePass
from weft.torch._attention.hf.rotary import why_not_rotary
from weft.torch._attention.plan import Plan
from weft.torch._attention.scores import Scores

# The calls that have been compared with the formula, for layers outside a probed model.
_checked: WeakKeyDictionary[nn.Module, set[object]] = WeakKeyDictionary()


def _formula(function: Function, layer: Any, options: dict[str, Any]) -> Formula:
    causal, names_window = options.get("is_causal"), "sliding_window" in options
    has_scores = function.name != "sdpa"  # which applies neither a cap nor sinks
    drops = function.name != "eager" or getattr(layer, "training", True)
    return Formula(
        is_causal=bool(getattr(layer, "is_causal", True) if causal is None else causal),
        scaling=options.get("scaling"),
        softcap=options.get("softcap") if has_scores else None,
        s_aux=options.get("s_aux") if has_scores else None,
        dropout=options.get("dropout", 0.0) if drops else 0.0,
        sliding_window=options["sliding_window"] if names_window else layers.window_of(layer),
    )


def _is_known(function: Function, options: dict[str, Any]) -> bool:
    """transformers' own sdpa only passes its arguments to PyTorch. A cap it ignores or rejects."""
    source = getattr(function.call, "__module__", None)
    return source == "transformers.integrations.sdpa_attention" and options.get("softcap") is None


def _why_whole(layer: Any, plan: Plan, options: dict[str, Any]) -> str | None:
    if options.get("position_bias") is not None:
        return (
            f"{type(layer).__name__} adds a relative position bias to its scores, but attention "
            "across ranks can add none"
        )
    if plan.has_shards and options.get("indices") is not None:
        return f"{type(layer).__name__} chooses {layers.INDEXED_KEYS}"
    return None


def _why_not(mask: Any, options: dict[str, Any]) -> str | None:
    if options.get("output_attentions"):
        return layers.NO_WEIGHTS
    if mask is not None and not isinstance(mask, Tensor):
        return f"the mask is a {type(mask).__name__}, but must be a tensor or None"
    return None


def _why_not_unprobed(layer: Any, plan: Plan) -> str | None:
    """For a layer that is called without its model."""
    config = getattr(layer, "config", None)
    if plan.group.size == 1:
        return None
    if kinds := layers.other_kinds(config):
        return f"in the model of {type(layer).__name__}, {layers.why_not_kind(kinds[0])}"
    return why_not_rotary(config, plan.longest_document)


@_disable_dynamo
def _check_once(
    plan: Plan,
    function: Function,
    layer: Any,
    like: tuple[Tensor, ...],
    mask: Tensor | None,
    options: dict[str, Any],
    formula: Formula,
) -> None:
    known = _checked.setdefault(layer, set()) if isinstance(layer, nn.Module) else set()
    key = function, mask is None, formula._replace(s_aux=None), *options
    if key not in known:
        try:
            check_function(function, layer, like, mask, options, formula)
        except Unsplittable as error:
            plan.group.refuse("attention_forward", error)
        known.add(key)


def _attend(
    function: Function,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    """In the place of `function`, whose names the parameters have."""
    if (active := scope.current()) is None:
        return function.call(module, query, key, value, attention_mask, **options)
    plan, forward_pass, mask = active.plan, probe.current(), attention_mask
    formula, chunk = _formula(function, module, options), layers.chunk_of(module)
    # Whatever a checkpoint runs again has been checked in its first run.
    is_unprobed = not (
        isinstance(forward_pass, WholePass | ShardPass)
        or masks.in_probed_model()
        or scope.entered() is None
    )
    reason = _why_whole(module, plan, options)
    if isinstance(forward_pass, WholePass):
        if query.shape[2] != key.shape[2]:
            reason = f"{type(module).__name__} has cross-attention from one sequence to another"
        if reason:
            raise Unsplittable(reason, module)
    reason = reason or _why_not(mask, options)
    if is_unprobed:
        reason = reason or _why_not_unprobed(module, plan)
    if reason:
        plan.group.refuse("attention_forward", reason)

    mask, key_bias = alibi.split_mask(module, mask)
    # A mask overrides the layer's is_causal, and must itself agree with the plan.
    applied = formula if mask is None else formula._replace(is_causal=plan.causal)
    is_known = _is_known(function, options)
    call = function, module, (query, key, value), mask, options, applied
    if isinstance(forward_pass, WholePass):
        if mask is not None and not forward_pass.is_for_masks and seen_by(mask) is None:
            raise Unsplittable(BIAS, module)
        applies_window = not (is_known or forward_pass.is_for_masks) and check_function(*call)
        forward_pass.reach = Reach(formula.is_causal, formula.sliding_window, chunk, applies_window)
    elif is_unprobed and not is_known:
        _check_once(plan, *call)

    if key_bias is not None:
        scale = formula.scaling or query.shape[3] ** -0.5
        formula = formula._replace(scaling=scale)
        query, key, value = alibi.with_key_bias(query, key, value, key_bias, scale)
    out = active.attend(
        layers.rescaled(module, query, plan),
        key,
        value,
        mask,
        formula.dropout,
        mask is None and formula.is_causal,
        scale=formula.scaling,
        layers_window=formula.sliding_window,
        scores=Scores(float(formula.softcap or 0), 0.0, formula.s_aux),
        chunked=None if forward_pass else masks.chunked(plan, chunk),
    )
    return out.transpose(1, 2).contiguous(), None


@cache
def _take_over(functions: Any, mask_functions: Any) -> None:
    """The arguments are classes, since a model may have an instance of its own."""
    get_interface, get_function = functions.get_interface, functions.__getitem__
    get_mask_function = mask_functions.__getitem__

    def interface(self: Any, attn_implementation: str, default: Callable[..., Any]) -> Any:
        if scope.current() is not None:
            default = partial(_attend, Function("eager", default))
        return get_interface(self, attn_implementation, default)

    def function(self: Any, name: str) -> Any:
        found = get_function(self, name)
        return found if scope.current() is None else partial(_attend, Function(name, found))

    def mask_function(self: Any, name: str) -> Any:
        if scope.current() is None:
            return get_mask_function(self, name)
        if name != "eager" and getattr(probe.current(), "is_for_masks", False):
            name = "sdpa"
        # Flex attention also takes a tensor, which unlike its BlockMask can be checked.
        name = "eager" if name == "flex_attention" else name
        return partial(masks.make_mask, get_mask_function(self, name))

    functions.get_interface, functions.__getitem__ = interface, function
    mask_functions.__getitem__ = mask_function


@_disable_dynamo
def install() -> None:
    if models := sys.modules.get("transformers.modeling_utils"):
        mask_functions = sys.modules["transformers.masking_utils"].AttentionMaskInterface
        _take_over(models.AttentionInterface, mask_functions)
