"""Taking over `scaled_dot_product_attention` inside `with cp:`.

Replacing the operator's kernel catches every caller, also those that imported it by name. The
replacement stays once made, because a checkpointed forward may run again after its block has ended.
Autograd numbers its nodes, so the node that is running then tells which block it came from.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

import weft

# Checkpoints of so many `with` blocks can wait for their backward pass at once.
_REMEMBERED_BLOCKS = 1 << 14


class Attends(Protocol):
    def _scaled_dot_product_attention(self, *args: Any, **kwargs: Any) -> Tensor: ...


@dataclass
class _Block:
    owner: weakref.ref[Attends]
    graph_task: int  # the backward pass in which it was entered, or -1
    thread: object
    first_node: int
    end_node: float = float("inf")
    calls: int = 0


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.identity = object()
        self.has_attended_locally = False
        self.open: list[_Block] = []
        # Blocks whose nodes are running now. A nested checkpoint's nodes were made inside those.
        self.replaying: list[_Block] = []


_thread = _ThreadState()
_blocks: deque[_Block] = deque(maxlen=_REMEMBERED_BLOCKS)


def _block_being_replayed() -> _Block | None:
    node = torch._C._current_autograd_node()
    number = -1 if node is None else node._sequence_nr()
    blocks = [each for each in reversed(list(_blocks)) if each.first_node <= number < each.end_node]
    # Each thread numbers its own nodes. One that ran no attention itself is replaying another's.
    own = [each for each in blocks if each.thread is _thread.identity]
    block = next(iter(own if own or _thread.has_attended_locally else blocks), None)
    replaying = _thread.replaying
    if node is None or block is None:
        return replaying[-1] if replaying else None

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
    if _thread.open and _thread.open[-1].graph_task == task:
        return _thread.open[-1]
    return None if task == -1 else _block_being_replayed()


def _kernel(*args: Any, **kwargs: Any) -> Tensor:
    block = _current_block()
    if block is None:
        _thread.has_attended_locally = True
        local: Tensor = torch.ops.aten.scaled_dot_product_attention.default.decompose(
            *args, **kwargs
        )
        return local
    owner = block.owner()
    if owner is None:
        raise weft.InvalidArgumentError(
            "attention: keep the ContextParallel until the backward pass has run"
        )
    if torch.compiler.is_compiling():
        raise weft.InvalidArgumentError(
            "attention: a compiled graph would outlast `with cp:`; call cp.attention in it instead"
        )
    return owner._scaled_dot_product_attention(*args, **kwargs)


@cache
def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for key in ("AutogradCPU", "CPU"):
            library.impl("scaled_dot_product_attention", _kernel, key)
    return library


def enter(owner: Attends) -> None:
    _install()
    block = _Block(
        weakref.ref(owner),
        torch._C._current_graph_task_id(),
        _thread.identity,
        torch._C._autograd._get_sequence_nr(),
    )
    _thread.open.append(block)
    _blocks.append(block)


def note_call(owner: Attends) -> None:
    for block in _thread.open:
        block.calls += block.owner() is owner


def leave() -> int:
    """Returns how many attention calls the block saw."""
    block = _thread.open.pop()
    block.end_node = torch._C._autograd._get_sequence_nr()
    return block.calls
