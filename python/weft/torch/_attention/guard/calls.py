"""Guarding the modules that a block calls.

`nn.Module.__call__` is replaced, as the attention kernel is, and falls through outside a block. A
global hook would not do: it gets no keyword arguments, and `torch.compile` warns of it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _disable_current_modes

from weft.torch._attention import scope
from weft.torch._attention.gradients import data_parallel
from weft.torch._attention.guard import batches, functions, probe
from weft.torch._attention.guard.modules import probe_module
from weft.torch._attention.guard.records import tensors_in
from weft.torch._attention.hf import call as hf_call
from weft.torch._tensors import all_gather_ints, is_wrapper


class _Inside(threading.local):
    def __init__(self) -> None:
        self.transformers_model = False


_inside = _Inside()
# What the probes found, by the conditions under which they ran.
_probe_results: WeakKeyDictionary[nn.Module, dict[object, Any]] = WeakKeyDictionary()


class _Call(NamedTuple):
    args: Any
    kwargs: dict[str, Any]
    finish: Callable[[Any], Any] = lambda result: result


def _is_due(module: nn.Module) -> bool:
    """Whether a call of `module` inside a block needs the guard."""
    if _inside.transformers_model:
        return False
    module = _uncompiled(module)
    if isinstance(module, DistributedDataParallel) or hf_call.is_model(module):
        return True
    # PyTorch's own layers and compiled graphs are left to the list of functions.
    is_layer = type(module).__module__.startswith("torch.nn.") and not module._modules
    return not (
        functions.coverage.is_probed or is_layer or isinstance(module, torch.fx.GraphModule)
    )


def _uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def _set(undo: ExitStack, state: object, name: str) -> None:
    undo.callback(setattr, state, name, getattr(state, name))
    setattr(state, name, True)


def _probed(
    active: scope.Scope, module: nn.Module, conditions: object, examine: Callable[[], Any]
) -> Any:
    """What `examine` finds. It runs again when the conditions or the module's parts change."""
    parts = tuple((type(each), each.training) for each in module.modules())
    results, key = _probe_results.setdefault(module, {}), (hash(parts), conditions)
    if results.get(key) is None:
        # A checkpoint or a counter of operators around the call must not see the probe.
        with scope.own_block(active), torch.no_grad(), _disable_current_modes():
            try:
                results[key] = examine()
            finally:
                # PyTorch 2.10 would reuse the probe's casts of the weights, which have no gradient.
                torch.clear_autocast_cache()
    return results[key]


def _check_module(
    active: scope.Scope, module: nn.Module, forward: Callable[..., Any], call: _Call
) -> None:
    plan, tensors = active.plan, [each for _, each in tensors_in((call.args, call.kwargs))]
    if plan.group.size == 1 or min(plan.tokens) < 2:
        return
    # A DTensor stands for the whole sequence, and a lazy module has no weights yet.
    if any(map(is_wrapper, tensors)) or any(map(nn.parameter.is_lazy, module.parameters())):
        return
    conditions = plan.length.bit_length(), tuple(each.ndim for each in tensors), *call.kwargs
    examine = functools.partial(probe_module, plan, module, forward, call.args, call.kwargs)
    # Only a module that attends is sure to be called on every rank.
    if _probed(active, module, conditions, examine):
        (sources,) = all_gather_ints(plan.group, [batches.source_of(tensors)])
        batches.check_same("context_parallel", "tokens or labels", sources)


@_disable_dynamo
def _begin(module: nn.Module, forward: Callable[..., Any], call: _Call, undo: ExitStack) -> _Call:
    active, inner = scope.entered(), _uncompiled(module)
    if active is None or torch.compiler.is_compiling():
        return call
    plan = active.plan
    try:
        if isinstance(inner, DistributedDataParallel) or not functions.coverage.is_probed:
            data_parallel.adopt(plan.group, inner)
        if isinstance(inner, DistributedDataParallel):
            return call
        _set(undo, functions.coverage, "is_probed")
        if not hf_call.is_model(inner):
            _check_module(active, inner, forward, call)
            return call
        _set(undo, _inside, "transformers_model")
        probed = functools.partial(_probed, active, inner)
        return _Call(*hf_call.prepare(plan, inner, forward, call.args, call.kwargs, probed, undo))
    except probe.Unsplittable as error:
        plan.group.refuse("context_parallel", error)


def _call_guarded(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    with ExitStack() as undo:
        call = _begin(module, forward, _Call(args, kwargs), undo)
        result = forward(*call.args, **call.kwargs)
    return call.finish(result)


@functools.cache
def _guard() -> Callable[..., Any]:
    reason = "weft checks a model that `with cp:` calls: compile the model, not code around it"
    guard: Callable[..., Any] = torch.compiler.disable(
        _call_guarded, recursive=False, reason=reason
    )
    return guard


@_disable_dynamo
@functools.cache
def install() -> None:
    guard, unguarded = _guard(), nn.Module.__call__

    def call_module(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if scope.entered() is None or not _is_due(self):
            return unguarded(self, *args, **kwargs)
        return guard(self, functools.partial(unguarded, self), args, kwargs)

    # As the outermost frame of every compiled module, it would soon reach the recompile limit.
    torch._dynamo.eval_frame.skip_code(call_module.__code__)
    nn.Module.__call__ = call_module  # type: ignore[method-assign]


def call_wrapped(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls the `forward` of a module of `cp.wrap`, whose block begins only inside its call."""
    if scope.entered() is None or not _is_due(module):
        return forward(*args, **kwargs)
    return _guard()(module, forward, args, kwargs)
