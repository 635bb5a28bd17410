"""Taking over `scaled_dot_product_attention` inside `with cp:`.

Replacing the operator's kernel catches every caller, also those that imported it by name. The
replacement stays once made, because a checkpointed forward may run again after its block has ended.
Autograd numbers its nodes, so the node that is running then tells which block it came from.

A compiled graph would bake that choice in. So a block also enters a function mode, which the
compiler traces through and keeps its graphs apart by.
"""

from __future__ import annotations

import math
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import weft
from weft.torch import _device
from weft.torch._attention.guard import functions, probe
from weft.torch._attention.plan import Plan
from weft.torch._compat import traceable
from weft.torch._support import set_function_modes

# Checkpoints of so many `with` blocks can wait for their backward pass at once.
_REMEMBERED_BLOCKS = 1 << 14

_SCOPE = "weft.scope"
_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default

NO_ATTENTION = (
    "`with cp:` saw no call of scaled_dot_product_attention, so the model attends to this rank's "
    "tokens alone: call that function, or cp.attention"
)


class Scope(TorchFunctionMode):
    """What `with` enters. It lives as long as its ContextParallel, or as a batch's graph."""

    def __init__(
        self, plan: Plan, attend: Callable[..., Tensor], for_plan: Callable[[Plan], Scope]
    ) -> None:
        super().__init__()
        self.plan = plan
        self.attend = attend  # takes the arguments of scaled_dot_product_attention
        self.for_plan = for_plan
        self.nested: dict[int, Scope] = {}
        """With this plan, by window: for the blocks inside that were begun for its origins."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention and torch.compiler.is_compiling():
            return self.attend(*args, **(kwargs or {}))
        functions.check(self.plan, func, args, kwargs or {})
        checkpoint = torch.ops.higher_order.tag_activation_checkpoint
        if func is checkpoint and torch.compiler.is_dynamo_compiling():
            args = (_traced_within(self, args[0]), *args[1:])
        return traceable(func)(*args, **(kwargs or {}))


def _traced_within(mode: TorchFunctionMode, function: Callable[..., Any]) -> Callable[..., Any]:
    """A mode is off while it handles a call, and so would be in a checkpointed function."""

    def within(*args: Any, **kwargs: Any) -> Any:
        # There the compiler refuses side effects, even one that is undone at once.
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        unchecked(lambda: torch.overrides._push_mode(mode))
        result = function(*args, **kwargs)
        unchecked(lambda: torch.overrides._pop_mode())
        return result

    return within


def _checkpoint_state() -> tuple[object, bool]:
    """Differs inside a checkpoint of either kind from outside it."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True), torch.is_grad_enabled()


def checkpoint_frames() -> int:
    """Above 0 inside a checkpoint."""
    frame: FrameType | None = sys._getframe()
    count = 0
    while frame is not None:
        count += frame.f_globals is vars(torch.utils.checkpoint)
        frame = frame.f_back
    return count


@dataclass
class _Block:
    scope: weakref.ref[Scope]
    graph_task: int  # the backward pass in which it was entered, or -1
    thread: object
    checkpoint_state: object  # on entry; None once it is known to hold a checkpoint
    checkpoint_frames: int
    first_node: int
    end_node: float = math.inf
    calls: int = 0


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.identity = object()
        self.has_attended_locally = False
        self.open: list[_Block] = []
        # Blocks whose nodes are running now. A nested checkpoint's nodes were made inside those.
        self.replaying: list[_Block] = []
        self.decoding: Scope | None = None
        self.is_outside = False


_thread = _ThreadState()
_blocks: deque[_Block] = deque(maxlen=_REMEMBERED_BLOCKS)


def _block_being_replayed() -> _Block | None:
    node = torch._C._current_autograd_node()
    number = -1 if node is None else node._sequence_nr()
    blocks = [each for each in reversed(list(_blocks)) if each.first_node <= number < each.end_node]
    # Each thread numbers its own nodes. One that ran no attention itself is replaying another's.
    own = [each for each in blocks if each.thread is _thread.identity]
    blocks = own if own or _thread.has_attended_locally else blocks
    block = max(blocks, key=lambda each: (each.first_node, -each.end_node), default=None)
    replaying = _thread.replaying
    if node is None or block is None:
        return replaying[-1] if replaying else None
    # A block that is still open also spans the nodes that the replay of an inner one has made.
    inner = replaying[-1] if replaying and block.end_node == math.inf else block
    if block.first_node <= inner.first_node and inner.end_node <= number:
        block = inner

    def leave(*_: object) -> None:
        hook.remove()
        replaying[-1:] = []

    replaying.append(block)
    hook = node.register_hook(leave)
    return block


def _current_block() -> _Block | None:
    task = torch._C._current_graph_task_id()
    if task == -1:
        _thread.replaying.clear()  # left by a backward pass that raised
    if not _thread.open or _thread.open[-1].graph_task != task:
        return None if task == -1 else _block_being_replayed()
    block = _thread.open[-1]
    # A checkpoint around the whole block enters it again, and may hold local attention too.
    if block.checkpoint_state is not None and (
        block.checkpoint_state != _checkpoint_state() or not torch.is_grad_enabled()
    ):
        block.checkpoint_state = None
        _blocks.append(block)
    return block


def current() -> Scope | None:
    """The scope of the block that this code runs in, or first ran in."""
    if torch.compiler.is_dynamo_compiling():
        modes = torch.overrides._get_current_function_mode_stack()
        scopes = [mode for mode in modes if isinstance(mode, Scope)]
        return scopes[-1] if scopes else None
    if _thread.is_outside:
        return None
    if _thread.decoding is not None:
        return _thread.decoding
    block = _current_block()
    if block is None:
        return None
    if (scope := block.scope()) is None:
        raise weft.InvalidArgumentError(
            "attention: keep the ContextParallel until the backward pass has run"
        )
    return scope


def entered() -> Scope | None:
    """As `current`, but None in a backward pass: what runs again there has been checked."""
    if torch.compiler.is_dynamo_compiling():
        return current()
    if not _thread.open or _thread.is_outside or torch._C._current_graph_task_id() != -1:
        return None
    return _thread.open[-1].scope()


@_disable_dynamo
def _kernel(attend_locally: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    scope = current()
    if scope is None:
        # Replays do not count: a GPU's backward thread runs those of every other.
        is_first_run = torch._C._current_graph_task_id() == -1
        _thread.has_attended_locally |= is_first_run and not _thread.is_outside
        return attend_locally(*args, **kwargs)
    if torch.compiler.is_compiling():
        raise weft.InvalidArgumentError(
            "attention: the compiler cannot see this call of scaled_dot_product_attention, so its "
            "graph would outlast `with cp:`; call cp.attention, or leave this module uncompiled"
        )
    return scope.attend(*args, **kwargs)


def _present_kernel(key: str) -> Callable[..., Tensor]:
    """torch_npu has a fused kernel of its own. PyTorch's would build an S by S tensor on an NPU."""
    if "PrivateUse1" not in key:
        return _OPERATOR.decompose
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return partial(torch.library.get_kernel(_OPERATOR, key).call_boxed, keys)


@cache
def _install(backend: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    present = {key: _present_kernel(key) for key in (f"Autograd{backend}", backend)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for key, kernel in present.items():
            library.impl(_OPERATOR, partial(_kernel, kernel), key)
    return library


@_disable_dynamo
def enter(scope: Scope) -> None:
    _install("CPU")
    _install("CUDA")
    if _device.accelerator().type == "npu":
        _install("PrivateUse1")
        functions.add_npu_operators()
    block = _Block(
        weakref.ref(scope),
        torch._C._current_graph_task_id(),
        _thread.identity,
        _checkpoint_state(),
        checkpoint_frames(),
        torch._C._autograd._get_sequence_nr(),
    )
    _thread.open.append(block)
    torch.overrides._push_mode(scope)


@_disable_dynamo
def leave(failed: bool) -> None:
    torch.overrides._pop_mode()
    block = _thread.open.pop()
    block.end_node = torch._C._autograd._get_sequence_nr()
    if block.calls == 0 and not failed and probe.current() is None:
        raise weft.InvalidArgumentError(NO_ATTENTION)


@contextmanager
def own_block(scope: Scope) -> Generator[None]:
    """For a probe, which runs without gradients, and so would look like a checkpoint."""
    enter(scope)
    try:
        yield
    finally:
        leave(failed=True)


@contextmanager
def decoding(scope: Scope) -> Generator[None]:
    """For new tokens, whose model has been checked on the prompt. It has no block and enters no
    mode, which would cost more than the operators of one token."""
    _thread.decoding = scope
    try:
        yield
    finally:
        _thread.decoding = None


class Batch:
    """A block for a model's call, which is the current one but for the plan of its batch."""

    def __init__(self, plan: Plan) -> None:
        outer = entered()
        assert outer is not None
        self._outer, self._scope = outer, outer.for_plan(plan)

    def __enter__(self) -> Batch:
        # In the place of the outer mode, so that operators pass only one, and graphs serve both.
        self._replaces = torch.overrides._get_current_function_mode() is self._outer
        if self._replaces:
            torch.overrides._pop_mode()
        enter(self._scope)
        self._block = _thread.open[-1]
        return self

    def __exit__(self, *_: object) -> None:
        leave(failed=True)
        if self._replaces:
            torch.overrides._push_mode(self._outer)

    def keep_for_backward(self, output: object) -> None:
        """Each of the block's nodes keeps the plan alive, since any may start a second run."""
        nodes: list[Any] = [getattr(each, "grad_fn", None) for each in tree_leaves(output)]
        while nodes:
            node = nodes.pop()
            number = -1 if node is None else node._sequence_nr()
            is_inside = self._block.first_node <= number < self._block.end_node
            if is_inside and _SCOPE not in node.metadata:
                node.metadata[_SCOPE] = self._scope
                nodes += (each for each, _ in node.next_functions)


@contextmanager
def suspended() -> Generator[None]:
    """Attention inside is PyTorch's own, and no function mode from outside is on."""
    blocks, _thread.open = _thread.open, []
    has_attended, _thread.has_attended_locally = _thread.has_attended_locally, True
    modes = torch.overrides._get_current_function_mode_stack()
    set_function_modes([])
    try:
        yield
    finally:
        set_function_modes(modes)
        _thread.open, _thread.has_attended_locally = blocks, has_attended


@contextmanager
def outside() -> Generator[None]:
    """For a module that runs whole. It is in no block, also if a backward pass runs it."""
    modes, before = torch.overrides._get_current_function_mode_stack(), _thread.is_outside
    set_function_modes([each for each in modes if not isinstance(each, Scope)])
    _thread.is_outside = True
    try:
        yield
    finally:
        _thread.is_outside = before
        set_function_modes(modes)


def is_outside() -> bool:
    return _thread.is_outside


def check_compiled_call() -> None:
    """The backward pass would run the compiled function again without the mode, and so locally."""
    if _thread.open and checkpoint_frames() > _thread.open[-1].checkpoint_frames:
        raise ValueError(
            "a checkpoint holds a compiled function that needs `with cp:`: compile the checkpoint "
            "with it, or checkpoint cp.wrap(module)"
        )


def note_call(plan: Plan) -> None:
    for block in _thread.open:
        block.calls += (scope := block.scope()) is not None and (
            scope.plan is plan or scope.plan.number in plan.origins
        )
