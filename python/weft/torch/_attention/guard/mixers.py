"""Finding the layer that mixes tokens, which must run whole or be refused."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import Sample, by_token, first_difference

# By module, whether it has returned, and index: the module that made a tensor, and its values.
_Trace = dict[tuple[str, bool, int], tuple[str, Tensor]]


def _is_layer(module: nn.Module, arguments: Any, tokens: int) -> bool:
    """A model's own module on [batch, tokens, ...], and not a step of one, such as a Conv1d."""
    first = next((each for each in tree_leaves(arguments) if isinstance(each, Tensor)), None)
    is_pytorchs = type(module).__module__.startswith("torch.nn.")
    return not is_pytorchs and first is not None and first.shape[1:2] == (tokens,)


def _trace(model: nn.Module, run: Callable[[], object], tokens: int) -> _Trace:
    """The per-token tensors that modules take and return, in the order of their making."""
    trace: _Trace = {}
    running = [""]

    def note(name: str, has_returned: bool, values: Any) -> None:
        if (forward_pass := probe.current()) and forward_pass.is_in_mixer:
            return
        for index, each in enumerate(tree_leaves(values)):
            is_floats = type(each) is Tensor and each.is_floating_point() and each.ndim > 2
            if is_floats and each.shape.count(tokens) == 1:
                rows = by_token(each, each.shape.index(tokens))
                trace.setdefault((name, has_returned, index), (running[-1], rows))

    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        note(name, False, (args, kwargs))
        running.append(name if _is_layer(module, (args, kwargs), tokens) else running[-1])

    def after(name: str, _module: nn.Module, _args: Any, result: Any) -> None:
        note(name, True, result)
        running.pop()

    with ExitStack() as hooks:
        for name, each in model.named_modules():
            hooks.enter_context(
                each.register_forward_pre_hook(partial(before, name), with_kwargs=True)
            )
            hooks.enter_context(each.register_forward_hook(partial(after, name)))
        run()
    return trace


def _spoil(_module: nn.Module, _args: Any, embeddings: Tensor) -> Tensor:
    embeddings = embeddings.clone()
    embeddings[:, ::2] = math.nan
    return embeddings


def first_mixer(
    model: nn.Module, run: Callable[[Tensor], object], inputs: Tensor, embedding: nn.Module | None
) -> str | None:
    """The name of the first layer in which a token's results depend on other tokens.

    `run` makes a pass of a probe on `inputs` of [1, token, ...]. With an `embedding`, the other
    tokens become NaN, which shows even a dependence that is smaller than rounding.
    """
    changed, tokens = inputs.clone(), inputs.shape[1]
    changed[:, ::2] = math.nan if embedding and inputs.is_floating_point() else inputs[:, -2:-1]
    first = _trace(model, partial(run, inputs), tokens)
    with embedding.register_forward_hook(_spoil) if embedding else nullcontext():
        second = _trace(model, partial(run, changed), tokens)
    wanted, got = (
        [Sample(trace[key][0], trace[key][1][1::2]) for key in first if key in second]
        for trace in (first, second)
    )
    name = first_difference(wanted, got)
    return name if name in dict(model.named_modules()) else None
