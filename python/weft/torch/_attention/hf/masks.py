"""transformers' masks inside a block. The plan stands for those that the probe has understood."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

import torch
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._attention.plan import Plan

_SKIPS = ("allow_is_causal_skip", "allow_is_bidirectional_skip")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_probed = False
        self.needless: tuple[int, ...] = ()
        self.keeps_others = False


_thread = _ThreadState()


@contextmanager
def leaving_out(sizes: tuple[int, ...], keeps_others: bool = False) -> Generator[None]:
    """Around the call of a probed model, with its WholePass's needless_masks and keeps_masks."""
    outer = _thread.is_probed, _thread.needless, _thread.keeps_others
    # A checkpoint's second run is outside the call, and must run the same operators as the first.
    _thread.is_probed, _thread.needless = True, () if scope.checkpoint_frames() else sizes
    _thread.keeps_others = keeps_others
    try:
        yield
    finally:
        _thread.is_probed, _thread.needless, _thread.keeps_others = outer


def in_probed_model() -> bool:
    return _thread.is_probed


def make_mask(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """In the place of a function of transformers' mask interface."""
    forward_pass, size = probe.current(), options.get("local_size") or 0
    # transformers allows no skip if the mask has a part that depends on the tokens.
    is_plain = any(options.get(name) for name in _SKIPS)
    unskipped = options | dict.fromkeys(_SKIPS, False)
    if isinstance(forward_pass, WholePass):
        made = original(*args, **unskipped if size or forward_pass.has_whole_layers else options)
        forward_pass.note_mask(made, size, options.get("mask_function") if is_plain else None)
        return made
    needless, keeps_others = _thread.needless, _thread.keeps_others
    if isinstance(forward_pass, ShardPass):
        needless, keeps_others = forward_pass.whole.needless_masks(), forward_pass.whole.keeps_masks
    if is_plain and size in needless:
        return None
    return original(*args, **unskipped if keeps_others else options)


@_disable_dynamo
def _add_chunked(plan: Plan, size: int) -> None:
    """Chunks count from a document's first token that is not padding."""
    tokens = torch.arange(plan.length, device="cpu")
    first, end = tokens - plan.document_positions, torch.tensor(plan.length, device="cpu")
    if plan.key_limits is not None:
        first, end = first.maximum(plan.key_limits[0]), plan.key_limits[1]
    start = tokens - (tokens - first) % size
    end = end.minimum(start + size)
    plan.chunked[size] = plan.masked(plan.documents, torch.stack([start.clamp(first, end), end]))


def chunked(plan: Plan, size: int | None) -> Plan | None:
    """The plan of layers with such chunks, unless one chunk holds all. At first a collective."""
    if size is None or size >= plan.longest_document:
        return None
    if size not in plan.chunked:
        _add_chunked(plan, size)
    return plan.chunked[size]
