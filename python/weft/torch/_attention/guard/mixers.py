"""Finding the layer that mixes tokens, for a refusal to name."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from weft.torch._attention.guard.probe import Sample, by_token, first_difference

# By module, whether it has returned, and index: the module that made a tensor, and its values.
_Trace = dict[tuple[str, bool, int], tuple[str, Tensor]]


def _trace(model: nn.Module, run: Callable[[], object], tokens: int) -> _Trace:
    """The per-token tensors that modules take and return, in the order of their making."""
    trace: _Trace = {}
    running = [""]

    def note(name: str, has_returned: bool, values: Any) -> None:
        for index, each in enumerate(tree_leaves(values)):
            is_floats = type(each) is Tensor and each.is_floating_point() and each.ndim > 2
            if is_floats and each.shape.count(tokens) == 1:
                rows = by_token(each, each.shape.index(tokens))
                trace.setdefault((name, has_returned, index), (running[-1], rows))

    def before(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        note(name, False, (args, kwargs))
        running.append(name)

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


def first_mixer(model: nn.Module, run: Callable[[Tensor], object], inputs: Tensor) -> str | None:
    """The first module in which a token's results depend on other tokens, outside attention.

    `run` makes a pass of a probe on `inputs` of [1, token, ...].
    """
    changed, tokens = inputs.clone(), inputs.shape[1]
    changed[:, ::2] = inputs[:, -2:-1]
    first, second = (_trace(model, partial(run, each), tokens) for each in (inputs, changed))
    wanted, got = (
        [Sample(trace[key][0], trace[key][1][1::2]) for key in first if key in second]
        for trace in (first, second)
    )
    name = first_difference(wanted, got)
    modules = dict(model.named_modules())
    return f"{type(modules[name]).__name__} ({name})" if name and name in modules else None
