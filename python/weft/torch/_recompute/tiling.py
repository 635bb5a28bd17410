"""Running a loss head or an MLP on a tile of the tokens at a time, forward and backward."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from weft.torch._loss.deferred import Projection
from weft.torch._loss.head import head_of, run_tiled
from weft.torch._recompute.checkpointing import run_checkpointed
from weft.torch._recompute.layers import Part
from weft.torch._recompute.patches import PolicyPatch
from weft.torch._recompute.state import Invocation
from weft.torch._recompute.tokenwise import as_tile, saved_bytes_a_token

TILE = "tile"

# Products of fewer tokens are slow, and more tiles than this save next to nothing.
_LEAST_TOKENS, _GOOD_TOKENS, _MOST_TILES = 256, 512, 16

# Gets a module's name as its backward pass begins, and how much more it would need without tiles.
Observer = Callable[[str, int], None]


class TiledHead(PolicyPatch):
    """On a transformers model, under the name of its head."""

    marker = "_weft_tiled_head"
    observer: Observer | None = None

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        projections: list[Projection] = []
        output = run_tiled(self.module, forward, args, kwargs, projections)
        if self.observer and projections and "loss" in output and output["loss"].requires_grad:
            hook = functools.partial(_observe, self.observer, self.name, projections)
            output["loss"].register_hook(hook)
        return output


def _observe(observer: Observer, name: str, projections: list[Projection], _grad: Tensor) -> None:
    """A projection holds the hidden states, so it must not outlast this."""
    if saved := sum(each.untiled_bytes() for each in projections):
        observer(name, saved)
    projections.clear()


class _SharedInput:
    """Saves a module's input once for all tiles, and before any runs. So the second run of a
    checkpoint around the module can stop there, and the tiles are computed twice, not thrice."""

    def __init__(self, hooks: Any, tokens: Tensor, tiles: int) -> None:
        pack, self._unpack = hooks
        self._packed, self._tiles = pack(tokens), tiles
        self._unpacked: dict[int, Tensor] = {}

    def _tile(self, index: int) -> Tensor:
        if index not in self._unpacked:
            tokens = self._unpack(self._packed).detach()
            tiles = tokens.flatten(0, -2).tensor_split(self._tiles)
            self._unpacked = dict(enumerate(as_tile(each, tokens) for each in tiles))
        return self._unpacked.pop(index)

    def hooks_for(self, index: int, shape: torch.Size) -> Any:
        return torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: None if tensor.shape == shape else tensor,
            lambda packed: self._tile(index) if packed is None else packed,
        )


class _Inside(threading.local):
    tile = False


_inside = _Inside()
# What `saved_bytes_a_token` found, by the conditions under which it ran.
_findings: WeakKeyDictionary[nn.Module, dict[object, int]] = WeakKeyDictionary()


def _run_tile(forward: Callable[..., Any], tile: Tensor) -> Any:
    was_inside, _inside.tile = _inside.tile, True
    try:
        return forward(tile)
    finally:
        _inside.tile = was_inside


class TiledModule(PolicyPatch):
    """A call that is short, or is not shown to treat each token alone, runs whole."""

    marker = "_weft_tiled"
    observer: Observer | None = None

    def _saved_bytes(self, forward: Callable[..., Any], tokens: Tensor) -> int:
        parts = tuple(
            (type(each), each.training, len(each._forward_hooks), len(each._forward_pre_hooks))
            for each in self.module.modules()
        )
        key = parts, tokens.ndim, tokens.dtype, torch.is_autocast_enabled(tokens.device.type)
        if key not in (found := _findings.setdefault(self.module, {})):
            found[key] = saved_bytes_a_token(
                self.module, functools.partial(_run_tile, forward), tokens
            )
        return found[key] * tokens.shape[:-1].numel()

    def _run_tiles(self, forward: Callable[..., Any], tokens: Tensor) -> Tensor:
        count = min(max(2, tokens.shape[:-1].numel() // _GOOD_TOKENS), _MOST_TILES)
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        shared = _SharedInput(hooks, tokens, count) if hooks else None
        rows, results = tokens.flatten(0, -2), []
        sizes = [len(rows) // count + (i < len(rows) % count) for i in range(count)]
        for index, part in enumerate(rows.split(sizes)):
            call = Invocation(_run_tile, (forward, tile := as_tile(part, tokens)), {})
            with shared.hooks_for(index, tile.shape) if shared else nullcontext():
                results.append(run_checkpointed(self.name, self.module, call))
        return torch.cat(results, -2).view(*tokens.shape[:-1], -1)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tokens = args[0] if len(args) == 1 and not kwargs and not _inside.tile else None
        is_batch = type(tokens) is Tensor and tokens.is_floating_point() and not tokens.is_nested
        if tokens is None or not is_batch or tokens.shape[:-1].numel() < 2 * _LEAST_TOKENS:
            return forward(*args, **kwargs)
        # The input stays in any case, and the tiles need as much again.
        if (saved := self._saved_bytes(forward, tokens) - tokens.nbytes) <= tokens.nbytes:
            return forward(*args, **kwargs)
        result = self._run_tiles(forward, tokens)
        if (observer := self.observer) and result.requires_grad:
            result.register_hook(lambda _: observer(self.name, saved))
        return result


def _heads(model: nn.Module) -> dict[str, nn.Module]:
    """The innermost model that has each head, by the head's name."""
    names = {module: name for name, module in model.named_modules()}
    return {names[head]: each for each in names if (head := head_of(each)) in names}


def _is_mlp(module: nn.Module) -> bool:
    return sum(each.ndim == 2 for each in module.parameters()) > 1


def candidates(model: nn.Module, parts: list[Part]) -> tuple[list[str], list[str]]:
    """The names of the heads, and of the modules that may be MLPs."""
    return list(_heads(model)), [part.name for part in parts if _is_mlp(part.module)]


def tile_patches(
    model: nn.Module, names: Iterable[str], observer: Observer | None = None
) -> Iterator[PolicyPatch]:
    heads = _heads(model)
    for name in names:
        patch = (
            TiledHead(name, heads[name])
            if name in heads
            else TiledModule(name, model.get_submodule(name))
        )
        patch.observer = observer
        yield patch
