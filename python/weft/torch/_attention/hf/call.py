"""A call of a transformers model inside a block: checked, completed and given its share."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from weft.torch._attention import scope
from weft.torch._attention.guard import batches, probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf import adapters, layers, masks, rotary
from weft.torch._attention.hf.batch import has_edited_labels
from weft.torch._attention.hf.probe import (
    POOLER_OUTPUT,
    FailsUnsplit,
    ProbeResult,
    is_split,
    probe_length,
    probe_model,
)
from weft.torch._attention.plan import Plan

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids")
_OF_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")
_TENSORS = (*_PER_TOKEN, *_OF_THE_LOSS, "position_ids")


def _is_text_model(module: nn.Module) -> bool:
    """A subclass of the user's with a head of its own counts as any other module."""
    cls = type(module)
    if getattr(cls, "main_input_name", None) != "input_ids":
        return False
    return cls.forward.__module__.startswith("transformers") or hasattr(cls, "generate")


def _without_peft(module: Any) -> Any:
    """PEFT's wrappers stand for their model, because they call its `forward` directly."""
    if not type(module).__module__.startswith("peft.") or not hasattr(module, "peft_config"):
        return module
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module.model


def is_model(module: nn.Module) -> bool:
    return _is_text_model(_without_peft(module))


def _inputs(model: nn.Module, arguments: dict[str, Any]) -> Tensor:
    inputs = arguments.get("input_ids", arguments.get("inputs_embeds"))
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise Unsplittable(
            f"{type(model).__name__} needs input_ids or inputs_embeds of [batch, tokens]"
        )
    return inputs


def _positional_names(*modules: nn.Module) -> list[str]:
    for module in modules:
        _, *parameters = inspect.signature(type(module).forward).parameters.values()
        if names := [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]:
            return names
    return []


def _check_caller(model: nn.Module) -> None:
    """A direct call of `forward` bypasses the guard, which then sees only the backbone."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if caller is not model and isinstance(caller, nn.Module) and _is_text_model(caller):
            raise Unsplittable(
                f"the block holds the backbone of {type(caller).__name__} but not its call, so "
                "weft cannot check its head: call the model in the block, not its forward method"
            )


def _check_adapter(plan: Plan, module: Any) -> None:
    config = getattr(module, "active_peft_config", None)
    if is_split(plan) and getattr(config, "is_prompt_learning", False):
        raise Unsplittable(
            f"{type(config).__name__} puts virtual tokens before each rank's shard: use an "
            "adapter that changes weights, such as LoRA"
        )


def _check_arguments(plan: Plan, model: Any, arguments: dict[str, Any]) -> None:
    name = type(model).__name__
    for key in _PER_TOKEN:
        value = arguments.get(key)
        if isinstance(value, Tensor) and value.ndim in (2, 3) and value.shape[1] != plan.own_tokens:
            raise Unsplittable(
                f"{key} has shape {list(value.shape)}, but this rank holds {plan.own_tokens} of "
                f"the {plan.length} tokens: use cp.prepare_batch or cp.shard"
            )
    if "labels" in arguments and (is_split(plan) or "shift_labels" in arguments):
        if not (model.can_generate() and plan.causal):
            raise Unsplittable(
                f"{name} has labels, but only the loss of a causal language model can be split: "
                "pass none, and compute a loss of your own"
            )
        if any(key not in arguments for key in _OF_THE_LOSS):
            raise Unsplittable(
                f"{name} would shift and average the labels within this rank's tokens: take them "
                "from cp.prepare_batch, with shift_labels and num_items_in_batch"
            )
        if has_edited_labels(arguments):
            raise Unsplittable(
                f"the labels of {name} have changed since cp.prepare_batch shifted and counted "
                "them: change them before, and pass them to it"
            )
    if plan.group.size == 1:
        return
    keep = arguments.get("logits_to_keep", 0)
    if isinstance(keep, Tensor) or keep != 0:
        raise Unsplittable(
            f"logits_to_keep is {keep}, but must be 0, since {name} would count within this rank's "
            "tokens: choose among the logits by cp.positions"
        )
    for key, value in arguments.items():
        if isinstance(value, Tensor) and key not in _TENSORS:
            raise Unsplittable(f"{name} was given {key}, which weft cannot split across ranks")


def _check_own_positions(plan: Plan, model: Any, given: Tensor, has_mask: bool) -> None:
    """A collective, for positions other than the plan's. They may be offset, or have gaps."""
    whole = plan.gather(given, given.ndim - 1).cpu()
    within = plan.document_positions[:, 1:] > 0
    falls = (whole.diff() <= 0) & within
    if whole.ndim <= 2 and falls.any():
        token = int(falls.nonzero()[0, -1]) + 1
        raise Unsplittable(
            f"position_ids do not rise at token {token} of the whole sequence, but must rise "
            "within each document: pass cp.positions, and give ContextParallel the documents"
        )
    if whole.ndim <= 2 and not has_mask and ((whole.diff() > 1) & within).any():
        raise Unsplittable(
            "position_ids have a gap, which without a mask starts another document in one process: "
            "give ContextParallel the documents, or pass an attention_mask of ones"
        )
    if plan.group.size > 1:
        rotary.prepare(model, int(whole.max()) + 1)


def _position_ids(
    plan: Plan, model: Any, arguments: dict[str, Any], probe_result: ProbeResult
) -> Tensor:
    """A collective, which also compares the ranks' batches.

    Positions that are left out, or are the plan's, stand for the model's own numbering.
    """
    inputs = _inputs(model, arguments)
    plans = plan.own_positions.to(inputs.device)
    given: Tensor = arguments.get("position_ids", plans)
    if not isinstance(given, Tensor) or given.shape[-1:] != (plan.own_tokens,):
        raise Unsplittable(f"position_ids must be a tensor of this rank's {plan.own_tokens} tokens")
    is_plans = bool((given.to(plans.device) == plans).all())
    sources, agree = batches.exchange(plan.group, [batches.source_of(arguments.values()), is_plans])
    batches.check_same("context_parallel", "tokens or labels", sources)
    if not all(agree):
        _check_own_positions(plan, model, given, "attention_mask" in arguments)
    elif probe_result.positions.counts_tokens:
        input_ids = plan.gather(inputs, 1) if "input_ids" in arguments else None
        whole = probe_result.positions.counted(input_ids, plan.document_positions)
        return whole[:, plan.positions(plan.group.rank)].to(inputs.device)
    return given if "position_ids" in arguments else plans.expand(len(inputs), -1)


def _conditions(plan: Plan, model: Any, arguments: dict[str, Any]) -> object:
    """What a probe's result depends on, besides the model's parts."""
    settings = tuple(
        (key, value if isinstance(value, bool | str) else None) for key, value in arguments.items()
    )
    config = str(vars(model.config.get_text_config()))
    return probe_length(plan), is_split(plan), plan.causal, plan.window, settings, hash(config)


def _adapt(
    plan: Plan, model: Any, arguments: dict[str, Any], probe_result: ProbeResult, undo: ExitStack
) -> tuple[Tensor, Tensor] | None:
    """Completes `arguments`. Returns the labels and their count if weft must compute the loss."""
    if plan.longest_document > probe_result.longest:
        raise Unsplittable(f"in {type(model).__name__}, {probe_result.why_not_longer}")
    is_padded = "attention_mask" in arguments and not arguments["attention_mask"].all()
    undo.enter_context(masks.leaving_out(() if is_padded else probe_result.needless_masks))
    for size in probe_result.chunks:  # before any compiled code needs it
        masks.chunked(plan, size)
    position_ids = _position_ids(plan, model, arguments, probe_result)
    is_complete = position_ids is arguments.get("position_ids") and "attention_mask" in arguments
    is_plain = is_complete and not (
        probe_result.positions.needs_hooks or probe_result.replaces_loss
    )
    if not is_plain and scope.checkpoint_frames():
        raise Unsplittable(
            f"a checkpoint holds all of {type(model).__name__}, whose second run would lack the "
            "positions and the loss that weft supplies: checkpoint its layers instead"
        )
    arguments["position_ids"] = position_ids
    probe_result.positions.hook(plan.own_positions, undo)
    return _pop_labels(arguments) if probe_result.replaces_loss else None


def _pop_labels(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    _, labels, count = (arguments.pop(key) for key in _OF_THE_LOSS)
    return labels, count


def _finish(
    plan: Plan, labels: tuple[Tensor, Tensor] | None, wants_tuple: bool, output: Any
) -> Any:
    fields: dict[str, Tensor | None] = {}
    if labels:
        fields["loss"] = adapters.loss_share(output["logits"], *labels)
    if plan.group.size > 1 and output.get(POOLER_OUTPUT) is not None:
        fields[POOLER_OUTPUT] = None
    if fields:
        output = type(output)(**{**output, **fields})
    return output.to_tuple() if wants_tuple else output


def prepare(
    plan: Plan,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    probed: Callable[[object, Callable[[], ProbeResult]], ProbeResult],
    undo: ExitStack,
) -> tuple[Any, dict[str, Any], Callable[[Any], Any]]:
    """The arguments for `forward`, and a function for its result. `undo` closes after the call."""
    model: Any = _without_peft(module)
    names = _positional_names(module, model)[: len(args)]
    given = dict(zip(names, args, strict=False)) | kwargs
    has_loss = model.can_generate() or "labels" in _positional_names(model)
    arguments = {
        key: value
        for key, value in given.items()
        if value is not None and (has_loss or key not in _OF_THE_LOSS)
    }
    if not is_split(plan) and not {"position_ids", "shift_labels"} & arguments.keys():
        return args, kwargs, lambda output: output
    wants_tuple = not arguments.pop("return_dict", model.config.return_dict)

    def split(arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        rest = {key: value for key, value in arguments.items() if key not in names}
        return [arguments.get(key) for key in names], rest | {"return_dict": True}

    def invoke(arguments: dict[str, Any]) -> Any:
        args, kwargs = split(arguments)
        return forward(*args, **kwargs)

    inputs, labels, refusal = _inputs(model, arguments), None, ""
    if probe.current() is None:
        _check_caller(model)
        _check_adapter(plan, module)
        layers.check_model(plan, model, arguments)
        _check_arguments(plan, model, arguments)
        adapters.share_balancing_loss(model)
        examine = functools.partial(probe_model, plan, module, model, invoke, arguments)
        try:
            probe_result = probed(_conditions(plan, model, arguments), examine)
        except FailsUnsplit as error:
            # The call itself will probably raise the model's own error, which says more.
            probe_result, refusal = ProbeResult(adapters.Positions(model)), str(error)
        labels = _adapt(plan, model, arguments, probe_result, undo)
    else:  # the probe of a module around this one, whose tokens are out of order
        undo.enter_context(masks.leaving_out(()))
        adapters.Positions(model).hook(plan.own_positions, undo)
        if all(key in arguments for key in _OF_THE_LOSS):  # its own loss may shift within the shard
            labels = _pop_labels(arguments)
        arguments.setdefault("position_ids", plan.own_positions.to(inputs.device))
    # Without a mask, a gap in the positions is taken for the start of another document.
    arguments.setdefault("attention_mask", inputs.new_ones(inputs.shape[:2], dtype=torch.int64))
    if refusal:
        return *split(arguments), lambda _: plan.group.refuse("context_parallel", refusal)
    return *split(arguments), functools.partial(_finish, plan, labels, wants_tuple)
