"""Showing that a module treats each token alone, as an MLP does, so that it can run on tiles."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from weft.torch._attention import scope
from weft.torch._attention.guard.probe import Pass, Probe, Sample, first_difference, noise
from weft.torch._module_state import Walk

_TOKENS = 8
_RESHAPERS = ("torch.", "transformers.", "peft.")
# A few tokens would not show a limit such as an expert's capacity, and no trial may communicate.
# So a module may call only these, whose effect on other tokens the trial does show.
_FUNCTIONS = frozenset(
    """linear addmm matmul add sub rsub mul div neg pow square sqrt rsqrt exp erf tanh sigmoid clamp
    relu leaky_relu elu gelu silu mish softplus glu dropout layer_norm rms_norm mean
    view reshape flatten unflatten contiguous chunk split unbind cat getitem t clone
    to type_as float size dim numel is_floating_point get set_grad_enabled""".split()  # noqa: SIM905
)


class _Unsuited(Exception):
    pass


def _caller() -> str:
    """The module of the code that has called into PyTorch."""
    return str(sys._getframe(2).f_globals.get("__name__"))


class _OnlyKnown(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        # Code that knows the length may act on it. These libraries only reshape by it.
        is_size = name in ("size", "numel") or getattr(func, "__self__", None) is Tensor.shape
        if name not in _FUNCTIONS or (is_size and not _caller().startswith(_RESHAPERS)):
            raise _Unsuited
        return func(*args, **(kwargs or {}))


def as_tile(rows: Tensor, like: Tensor) -> Tensor:
    """[tokens, features] with as many dimensions as the module was given."""
    return rows.view(*[1] * (like.ndim - 2), *rows.shape)


def _run(module: nn.Module, forward: Callable[..., Any], tile: Tensor) -> tuple[Tensor, int]:
    """The result, and the bytes that autograd saves."""
    sizes = {}

    def note(tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    def run() -> Any:
        walk = Walk(module)
        with torch.autograd.graph.saved_tensors_hooks(note, note), _OnlyKnown():
            result = forward(tile)
        if walk.has_changed() or tile._version:
            raise _Unsuited
        return result

    result = Probe(module, None).run(Pass(), run)
    if type(result) is not Tensor or result.shape[:-1] != tile.shape[:-1]:
        raise _Unsuited
    return result.detach().flatten(0, -2), sum(sizes.values())


def saved_bytes_a_token(module: nn.Module, forward: Callable[..., Any], like: Tensor) -> int:
    """What the module saves for an input such as `like`, or 0 if it cannot run on tiles."""
    inner = [each for each in module.modules() if each is not module]
    if any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks for each in inner
    ):
        return 0  # a hook would see only tiles
    with scope.suspended(), _disable_current_modes():
        rows = noise((_TOKENS, like.shape[-1])).to(like)
        tiles = [as_tile(each, like).clone() for each in (rows, *rows.chunk(2))]
        try:
            (whole, more), (first, less), (second, _) = (
                _run(module, forward, each.requires_grad_()) for each in tiles
            )
        except Exception:  # the call itself will raise what is the module's own fault
            return 0
        finally:
            torch.clear_autocast_cache()
        if first_difference(
            *([Sample("its result", each)] for each in (whole, torch.cat([first, second])))
        ):
            return 0
    return (more - less) // (_TOKENS // 2)
