"""Running a module under PyTorch's checkpointing, so that its second run repeats the first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from weft.torch._recompute.environment import Unobserved
from weft.torch._recompute.patches import PolicyPatch
from weft.torch._recompute.reuse import ATTENTION, PRODUCT, Reuse, selective_contexts
from weft.torch._recompute.saved import SavedTensors
from weft.torch._recompute.state import CallState, Invocation
from weft.torch._recompute.tensors import CHANGING

RECOMPUTE = "recompute"
# The ways to recompute a module, and which results of its first run each of them reuses.
ACTIONS = {RECOMPUTE: (), "keep_attention": (ATTENTION,), "keep_products": (ATTENTION, PRODUCT)}


class _Runs:
    """What checkpoint calls with the inputs: in the forward pass, and then in each backward."""

    def __init__(self, call: Invocation, state: CallState, reuse: Reuse | None) -> None:
        self._call: Invocation | None = call
        self._state, self._reuse = state, reuse
        self._runs_to_end = False

    def __call__(self, *inputs: Tensor) -> Any:
        call, self._call = self._call, None
        result = self._first(call) if call else self._second(inputs)
        # A second run stops when the last tensor is saved, which is before RReLU's kernel fills it.
        if self._runs_to_end:
            with Unobserved():
                torch.empty(0, device="cpu", requires_grad=True).sin()
        return result

    def _first(self, call: Invocation) -> Any:
        saved = SavedTensors(self._state)
        with saved.first_run(), self._reuse or nullcontext():
            result = call.run()
        self._state.end_first_run()
        self._runs_to_end = saved.ends_at_random
        return result

    def _second(self, inputs: tuple[Tensor, ...]) -> Any:
        if self._reuse:
            self._reuse.begin_second_run()
        with self._state.restored(inputs) as call, self._reuse or nullcontext():
            return call.run()


def run_checkpointed(
    name: str,
    module: nn.Module,
    call: Invocation,
    reuse: Reuse | None = None,
    is_trial: bool = False,
) -> Any:
    """A trial checks nothing, since its gradients are dropped."""
    inputs = call.inputs()
    runs = _Runs(call, CallState(name, module, call, inputs, is_trial), reuse)
    result = checkpoint(runs, *inputs, use_reentrant=False, preserve_rng_state=False)
    if reuse:
        reuse.end_first_run()
    return result


class Recomputed(PolicyPatch):
    """`changing` names the tensors that the module changes in place, each with its owner."""

    marker = "_weft_recomputed"

    def __init__(
        self,
        name: str,
        module: nn.Module,
        action: str,
        products: int,
        changing: Iterable[tuple[nn.Module, str]] = (),
    ) -> None:
        super().__init__(name, module)
        self.reused, self.products, self.changing = ACTIONS[action], products, list(changing)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._compiled(forward, args, kwargs)
        for owner, name in self.changing:  # which may be a new tensor by now
            if isinstance(tensor := getattr(owner, name, None), Tensor):
                CHANGING[tensor] = True
        reuse = Reuse(self.reused, self.products) if self.reused else None
        return run_checkpointed(self.name, self.module, Invocation(forward, args, kwargs), reuse)

    def _compiled(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Its second run is a graph, unless the compiler gives up and leaves both to Python."""
        in_python: list[Callable[[], Any]] = []

        def run() -> Any:
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            if not in_python:
                call = Invocation(forward, args, kwargs)
                state = CallState(self.name, self.module, call, inputs := call.inputs(), False)
                in_python.append(functools.partial(_Runs(call, state, None), *inputs))
            return in_python[0]()

        options: dict[str, Any] = {}
        if self.reused:
            options["context_fn"] = functools.partial(
                selective_contexts, self.reused, self.products
            )
        return checkpoint(run, use_reentrant=False, **options)
