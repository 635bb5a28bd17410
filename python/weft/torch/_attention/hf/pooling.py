"""Running a model's backbone on the shard, and its head on all tokens."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

import weft
from weft.torch._arguments import by_name
from weft.torch._attention.gradients import replication
from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._attention.plan import Plan
from weft.torch._patching import replacing

HIDDEN, POOLER_OUTPUT = "last_hidden_state", "pooler_output"
# The arguments by which a head chooses its tokens.
WHOLE_INPUTS = ("input_ids", "attention_mask")


def with_fields(output: Any, fields: dict[str, Any]) -> Any:
    return type(output)(**{**output, **fields}) if fields else output


def usual_tokens(plan: Plan, model: Any, input_ids: Tensor | None, length: int) -> Tensor:
    """An encoder's first token, and a decoder's last: that of the row, or before the pad tokens."""
    tokens = torch.arange(length, device="cpu")[None]
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    if not plan.causal:
        return tokens == 0
    if input_ids is None or pad is None:
        return tokens == length - 1
    return tokens == (tokens * input_ids.cpu().ne(pad)).amax(1, keepdim=True)


@_disable_dynamo
def _finish(finish: Callable[[Any], Any], output: Any) -> Any:
    return finish(output)


@contextmanager
def backbone_on(
    model: Any, shards: dict[str, Tensor], finish: Callable[[Any], Any]
) -> Generator[None]:
    """The backbone gets `shards` instead of the model's arguments, and `finish` gets its output."""
    backbone = model.base_model
    if backbone is model:
        raise Unsplittable(f"{type(model).__name__} pools the tokens, but names no backbone")
    forward = backbone.forward

    def on_shard(*args: Any, **kwargs: Any) -> Any:
        return _finish(finish, forward(**by_name(backbone, args, kwargs) | shards))

    with replacing(backbone, "forward", on_shard):
        yield


@contextmanager
def _first_ranks_generator(group: weft.Group, device: torch.device) -> Generator[None]:
    """A head's dropout must draw one mask on all ranks. Generators that agree go on agreeing."""
    module: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    own = module.get_rng_state(*where)
    group.broadcast(first := own.clone())
    module.set_rng_state(first, *where)
    try:
        yield
    finally:
        if not own.equal(first):
            module.set_rng_state(own, *where)


def in_the_graph(tensor: Tensor) -> Tensor:
    """After a frozen backbone, the backward pass must still see that the head's input is whole."""
    is_hidden = torch.is_grad_enabled() and not tensor.requires_grad
    return tensor.detach().requires_grad_() if is_hidden else tensor


def join(plan: Plan, is_training: bool, undo: ExitStack, output: Any) -> Any:
    """A collective that gives the backbone's output for all tokens. A pooler reads the first."""
    fields = {HIDDEN: replication.unshard(plan, in_the_graph(output[HIDDEN]), 1)}
    if (pooled := output.get(POOLER_OUTPUT)) is not None:
        has_first = (plan.positions(plan.group.rank) == 0).any().to(pooled.device)
        fields[POOLER_OUTPUT] = replication.total(plan, in_the_graph(pooled).where(has_first, 0))
    if is_training and probe.current() is None:
        undo.enter_context(_first_ranks_generator(plan.group, output[HIDDEN].device))
    return with_fields(output, fields)
