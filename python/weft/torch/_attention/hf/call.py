"""A call of a transformers model inside a block: checked, completed and given its share."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from weft.torch._attention import padding, scope
from weft.torch._attention.gradients import data_parallel, engine
from weft.torch._attention.guard import batches, probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.hf import adapters, layers, masks, rotary, whole_layers
from weft.torch._attention.hf.alibi import take_over_alibi
from weft.torch._attention.hf.batch import EXACT_POSITIONS
from weft.torch._attention.hf.heads import OF_THE_LOSS, Head, NextTokens, Pooled, head_of
from weft.torch._attention.hf.layer_drop import SameLayers, drops_layers
from weft.torch._attention.hf.own_attention import take_over_own_attention
from weft.torch._attention.hf.pooling import POOLER_OUTPUT, with_fields
from weft.torch._attention.hf.positions import Positions
from weft.torch._attention.hf.probe import Loss, ProbeResult, probe_model, running_mixers_whole
from weft.torch._attention.hf.rows import Rows, by_row, read_rows
from weft.torch._attention.hf.trial import FailsUnsplit, Trial, trial_length
from weft.torch._attention.plan import NO_WINDOW, Plan
from weft.torch._groups import weft_group
from weft.torch._tensors import all_gather_ints

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids")
_TENSORS = (*_PER_TOKEN, *OF_THE_LOSS, "position_ids")
_CACHES = ("cache", "cache_params", "past_key_values", "state")

# Runs a probe, unless it has a result under the same conditions.
Probed = Callable[[object, Callable[[], Any]], Any]


def is_text_model(module: nn.Module) -> bool:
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
    return is_text_model(_without_peft(module))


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
        if caller is not model and isinstance(caller, nn.Module) and is_text_model(caller):
            raise Unsplittable(
                f"the block holds the backbone of {type(caller).__name__} but not its call, so "
                "weft cannot check its head: call the model in the block, not its forward method"
            )


def check_adapter(module: Any, is_split: bool, ranks: int) -> None:
    config = getattr(module, "active_peft_config", None)
    if is_split and getattr(config, "is_prompt_learning", False):
        raise Unsplittable(
            f"{type(config).__name__} puts virtual tokens before each rank's shard: use an "
            "adapter that changes weights, such as LoRA"
        )
    for name, each in getattr(module, "peft_config", {}).items():
        if ranks > 1 and getattr(each, "alora_invocation_tokens", None):
            raise Unsplittable(
                f"the adapter {name!r} has alora_invocation_tokens, but PEFT would search only "
                "this rank's tokens for them: use one that treats all tokens alike, such as LoRA"
            )


def _check_shapes(plan: Plan, arguments: dict[str, Any]) -> None:
    if 0 in plan.tokens:
        raise Unsplittable(
            f"the length is {plan.length}, but a transformers model needs a token on each of the "
            f"{plan.group.size} ranks: pad the batch"
        )
    for key in _PER_TOKEN:
        value = arguments.get(key)
        if isinstance(value, Tensor) and value.ndim in (2, 3) and value.shape[1] != plan.own_tokens:
            raise Unsplittable(
                f"{key} has shape {list(value.shape)}, but this rank holds {plan.own_tokens} of "
                f"the {plan.length} tokens: use cp.prepare_batch or cp.shard"
            )


def _check_others(head: Head, arguments: dict[str, Any]) -> None:
    """A collective, for the arguments that are no shards."""
    for key, value in arguments.items():
        if head.plan.has_shards and isinstance(value, Tensor) and key not in _TENSORS:
            raise Unsplittable(f"{head.name} was given {key}, which weft cannot split across ranks")
    if head.same_on_ranks:
        batches.compare("context_parallel", head.plan.group, head.same_on_ranks)


def _is_as_without_weft(plan: Plan, arguments: dict[str, Any]) -> bool:
    """One rank with one document needs nothing, unless the batch is masked or prepared."""
    if plan.is_split or plan.is_real is not None or plan.has_masked_batches:
        return False
    mask = by_row(arguments.get("attention_mask"))
    is_prepared = bool({"position_ids", "shift_labels"} & arguments.keys())
    return not is_prepared and (mask is None or bool(mask.all()))


def _conditions(head: Head, rows: Rows, arguments: dict[str, Any]) -> object:
    """What a probe's result depends on, besides the model's parts."""
    plan = head.plan
    settings = tuple(
        (key, value if isinstance(value, bool | str) else None) for key, value in arguments.items()
    )
    of_plan = trial_length(plan), plan.is_split, plan.has_documents, plan.causal, plan.window
    of_batch = head.has_loss, head.is_plain, rows.is_real is None, rows.starts is None
    of_model = hash(str(vars(head.model.config.get_text_config()))), *whole_layers.names(head.model)
    return of_plan, of_batch, settings, of_model


def _turn_cache_off(head: Head, arguments: dict[str, Any], mixers: tuple[str, ...]) -> None:
    """Such layers would fill it with the state of a shard, or of each of their runs."""
    has = f"{head.name} mixes tokens in {' and '.join(mixers)}"
    if head.plan.keep is not None:
        raise Unsplittable(f"{has}, but a split cache serves only attention: use model.generate")
    for key in arguments.keys() & _CACHES:
        raise Unsplittable(f"{has}, which take no {key} across ranks: leave it out")
    arguments["use_cache"] = False


def _check_window(head: Head) -> None:
    if head.plan.window == NO_WINDOW:
        return
    attending = [each for each in whole_layers.names(head.model) if each.endswith("Attention")]
    if attending:
        raise Unsplittable(
            f"window is {head.plan.window}, but {attending[0]} runs whole with the model's own "
            "mask: leave it unset"
        )


def _check_packing(head: Head, rows: Rows, arguments: dict[str, Any], found: ProbeResult) -> None:
    if rows.starts is None or rows.positions is None:
        return
    config = head.model.config.get_text_config()
    if head.plan.causal and arguments.get("use_cache", getattr(config, "use_cache", False)):
        raise Unsplittable(
            f"position_ids start several documents in a row, which {head.name} keeps apart only "
            "without a cache: pass use_cache=False"
        )
    positions, starts = torch.broadcast_tensors(rows.positions, rows.starts)
    if found.chunks and (positions[starts].any() or positions[:, 0].any()):
        raise Unsplittable(
            f"{head.name} counts its chunks by position_ids, so each packed document must start at "
            "position 0"
        )


def _any_without_keys(plan: Plan, window: int | None, is_read: Tensor) -> bool:
    for rank in range(plan.group.size):
        first, end = plan.intervals(rank, window or NO_WINDOW)
        if (is_read[:, plan.positions(rank)] & (first >= end)).any():
            return True
    return False


def _warn_of_padding_without_keys(
    head: Head, plan: Plan, is_read: Tensor, found: ProbeResult
) -> None:
    """A collective. Such padding is on the left, or beyond a real token's window or chunk."""
    plans = [plan, *filter(None, (masks.chunked(plan, size) for size in found.chunks))]
    cases = itertools.product(plans, found.padding.averaging)
    if any(_any_without_keys(each, window, is_read) for each, window in cases):
        remedy = (
            "pad on the right, with the configuration's pad_token_id"
            if isinstance(head, Pooled)
            else "give the padding and each row's first real token the label -100"
        )
        warnings.warn(
            f"{head.name} needs a result at padding that sees no key. weft's attention gives it "
            "zeros, as sdpa does, where the model's own would average all tokens. For the same "
            f"loss as without weft, {remedy}",
            stacklevel=1,
        )


def _plan_of_batch(head: Head, rows: Rows, found: ProbeResult) -> Plan:
    """A collective."""
    plan = head.plan
    if not rows.is_masked and not plan.has_masked_batches:
        return plan
    is_read = None if rows.is_real is None else head.read_tokens()
    attends = (
        torch.ones(1, plan.length, dtype=torch.bool, device="cpu")
        if plan.reads_padding
        else is_read
    )
    masked = padding.masked(plan, rows.is_real, rows.starts, attends)
    # What a model numbers by itself does not start again where position_ids do.
    masked.own_positions = plan.own_positions
    if is_read is not None:
        _warn_of_padding_without_keys(head, masked, is_read, found)
    return masked


def _position_ids(head: Head, rows: Rows, arguments: dict[str, Any], found: ProbeResult) -> Tensor:
    """A collective. Without positions of the caller's, these are the model's own."""
    plan, inputs = head.plan, _inputs(head.model, arguments)
    plans = plan.own_positions.to(inputs.device).expand(len(inputs), -1)
    given: Tensor = arguments.get("position_ids", plans)
    if rows.positions is not None:
        if plan.group.size > 1:
            rotary.prepare(head.model, int(rows.positions.max()) + 1)
        return given
    if found.positions.counts_tokens:
        input_ids = plan.gather(inputs, 1) if "input_ids" in arguments else None
        whole = found.positions.counted(input_ids, plan.document_positions)
    elif found.padding.numbering and rows.is_real is not None:
        whole = found.padding.numbering(rows.is_real, plan.document_positions)
    else:
        return given
    return whole[:, plan.positions(plan.group.rank)].to(inputs.device)


def _hide_padding(head: Head, arguments: dict[str, Any]) -> None:
    """The plan has the padding. Without a mask, a gap in the positions would start a document."""
    inputs, mask = _inputs(head.model, arguments), arguments.get("attention_mask")
    if mask is None:
        arguments["attention_mask"] = inputs.new_ones(inputs.shape[:2], dtype=torch.int64)
    elif by_row(mask) is not None:
        arguments["attention_mask"] = torch.ones_like(mask)


def _adapt(
    head: Head, rows: Rows, arguments: dict[str, Any], found: ProbeResult, undo: ExitStack
) -> scope.Batch | None:
    """A collective that completes `arguments`, and enters the batch's plan if it has its own."""
    if isinstance(head, NextTokens):
        head.replaces_loss = found.loss is not Loss.SHARE
        if found.loss is Loss.UNSHIFTED:
            head.check_labels_are_text()
    elif isinstance(head, Pooled):
        head.reads_all_padding = found.padding.is_read
    uses_no_cache = arguments.get("use_cache") is False
    if found.mixers:
        _turn_cache_off(head, arguments, found.mixers)
        _check_window(head)
    _check_packing(head, rows, arguments, found)
    plan = _plan_of_batch(head, rows, found)
    if plan.longest_document > found.longest:
        raise Unsplittable(f"in {head.name}, {found.why_not_longer}")
    position_ids = _position_ids(head, rows, arguments, found)
    is_complete = position_ids is arguments.get("position_ids") and "attention_mask" in arguments
    arguments["position_ids"] = position_ids.contiguous()  # other strides would recompile
    _hide_padding(head, arguments)
    if not head.is_plain:  # its results may be the same on all ranks
        engine.install()
    head.begin(arguments, rows.is_real, undo)
    is_plain = plan is head.plan and head.is_plain and not found.positions.needs_hooks
    is_plain &= not found.mixers or (uses_no_cache and not found.keeps_masks)
    if scope.checkpoint_frames() and (not (is_complete and is_plain) or drops_layers(head.model)):
        raise Unsplittable(
            f"a checkpoint holds all of {head.name}, whose second run would lack the positions, "
            "the mask, the loss or the LayerDrop that weft supplies: checkpoint its layers instead"
        )
    undo.enter_context(masks.leaving_out(found.needless_masks, found.keeps_masks))
    for size in found.chunks:  # before any compiled code needs it
        masks.chunked(plan, size)
    found.positions.hook(plan.own_positions, undo)
    return None if plan is head.plan else undo.enter_context(scope.Batch(plan))


def _find_whole_layers(trial: Trial) -> bool:
    """What else is wrong, the outer probe or the model's own will say."""
    with suppress(Unsplittable, FailsUnsplit):
        running_mixers_whole(trial.head.model, trial.blame_a_layer)
    return True


def _adapt_to_outer_probe(head: Head, arguments: dict[str, Any], undo: ExitStack) -> None:
    """For the probe of a module around the model, whose tokens are out of order."""
    if whole_layers.is_hybrid(head.model) or whole_layers.names(head.model):
        arguments["use_cache"] = False
    positions = head.plan.own_positions
    undo.enter_context(masks.leaving_out(()))
    Positions(head.model).hook(positions, undo)
    if isinstance(head, NextTokens):
        head.replaces_loss = True  # its own loss may shift within the shard
    arguments.setdefault("position_ids", positions.to(_inputs(head.model, arguments).device))
    _hide_padding(head, arguments)
    head.begin(arguments, None, undo)


def _finish(head: Head, batch: scope.Batch | None, wants_tuple: bool, output: Any) -> Any:
    if batch:
        batch.keep_for_backward(output)
    fields: dict[str, Any] = head.results(output)
    if head.plan.group.size > 1 and output.get(POOLER_OUTPUT) is not None:
        fields[POOLER_OUTPUT] = None  # which is that of the shard's first token
    output = with_fields(output, fields)
    return output.to_tuple() if wants_tuple else output


def _probe_in_step(
    head: Head,
    rows: Rows,
    module: nn.Module,
    invoke: Callable[[dict[str, Any]], Any],
    arguments: dict[str, Any],
    probed: Probed,
) -> ProbeResult:
    """Under FSDP2 each pass is a collective, but another batch or configuration may need more
    passes. So the ranks tell each other of theirs, and those that are done run idle ones."""
    conditions, peers = _conditions(head, rows, arguments), data_parallel.gathering_group(module)

    def any_runs(own: bool) -> bool:
        return peers is not None and any(*all_gather_ints(weft_group(peers), [own]))

    def announced(arguments: dict[str, Any]) -> Any:
        any_runs(True)
        return invoke(arguments)

    def idle() -> None:
        Trial(head, module, invoke, arguments).run_whole()

    found: ProbeResult = probed(
        conditions, functools.partial(probe_model, head, rows, module, announced, arguments)
    )
    while any_runs(False):
        probed(None, idle)
    return found


def prepare(
    plan: Plan,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    probed: Probed,
    undo: ExitStack,
) -> tuple[Any, dict[str, Any], Callable[[Any], Any]]:
    """The arguments for `forward`, and a function for its result. `undo` closes after the call."""
    model: Any = _without_peft(module)
    names = _positional_names(module, model)[: len(args)]
    given = dict(zip(names, args, strict=False)) | kwargs
    arguments = {key: value for key, value in given.items() if value is not None}
    take_over_own_attention(model)
    take_over_alibi(model)
    whole_layers.take_over_hybrid_layers(model)
    if _is_as_without_weft(plan, arguments) and not whole_layers.is_hybrid(model):
        return args, kwargs, lambda output: output
    wants_tuple = not arguments.pop("return_dict", model.config.return_dict)
    is_exact = arguments.pop(EXACT_POSITIONS, False) and "position_ids" in arguments

    def split(arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # Sorted, because another order of the keywords would recompile.
        rest = {key: arguments[key] for key in sorted(arguments) if key not in names}
        return [arguments.get(key) for key in names], rest | {"return_dict": True}

    def invoke(arguments: dict[str, Any]) -> Any:
        args, kwargs = split(arguments)
        return forward(*args, **kwargs)

    inputs = _inputs(model, arguments)
    if drops_layers(model):
        undo.enter_context(SameLayers(plan.group))
    if probe.current() is not None:
        head = head_of(plan, model, arguments)
        probed("layers", lambda: _find_whole_layers(Trial(head, module, invoke, arguments)))
        _adapt_to_outer_probe(head, arguments, undo)
        return *split(arguments), functools.partial(_finish, head, None, wants_tuple)

    _check_caller(model)
    check_adapter(module, plan.is_split, plan.group.size)
    layers.check_model(plan, model, arguments)
    _check_shapes(plan, arguments)
    rows = read_rows(plan, arguments, len(inputs), is_exact)
    head = head_of(plan, model, arguments)
    _check_others(head, arguments)
    adapters.share_balancing_loss(sys.modules[type(model).forward.__module__])
    try:
        found = _probe_in_step(head, rows, module, invoke, arguments, probed)
    except FailsUnsplit as error:
        # The call itself will probably raise the model's own error, which says more.
        _adapt(head, rows, arguments, ProbeResult(Positions(model)), undo)
        reason = str(error)
        return *split(arguments), lambda _: plan.group.refuse("context_parallel", reason)
    batch = _adapt(head, rows, arguments, found, undo)
    return *split(arguments), functools.partial(_finish, head, batch, wants_tuple)
