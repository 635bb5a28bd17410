"""Taking over the functions by which transformers' models convolve and run their recurrences.

The models zero their padding themselves, and then run over it. So these functions follow only the
plan's documents, and the results at padding are those of one process too.
"""

from __future__ import annotations

import functools
import importlib.util
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hybrid import any_device
from weft.torch._attention.hybrid.checks import check_causal, check_shards
from weft.torch._attention.hybrid.chunked import Inputs
from weft.torch._attention.hybrid.convolution import Convolution, convolve
from weft.torch._attention.hybrid.layout import Layout, Span, layout_of
from weft.torch._attention.hybrid.recurrence import plain_kernel, recur
from weft.torch._attention.operators import note_use
from weft.torch._attention.plan import Plan
from weft.torch._patching import wrap_function
from weft.torch._tensors import FLOAT_TYPES

Function = Callable[..., Any]

# The arguments that must be unset: a cache's, a fused kernel's own packing, and a fused gate.
_UNSUPPORTED = (
    *("initial_state", "initial_states", "output_final_state", "return_final_states"),
    *("cu_seqlens", "seq_idx", "z"),
)


class _Tokens(NamedTuple):
    """The plan's tokens or, in a probe, a trial's."""

    layout: Layout
    plan: Plan | None = None

    def recur(self, inputs: Inputs, scale: float, kernel: any_device.Kernel) -> Tensor:
        if self.plan is None:
            return any_device.recur(self.layout, kernel, inputs)
        return recur(self.plan, inputs, scale, kernel)


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _has_fused_kernel(package: str, like: Tensor) -> bool:
    return like.is_cuda and _is_installed(package)


def _convolution(
    tokens: _Tokens,
    original: Function,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    dilated = {"dilation": options["dilation"]} if "dilation" in options else {}
    convolution = Convolution(
        weight,
        bias,
        lambda x: original(x, weight, bias, activation=activation, **dilated),
        sys.modules["transformers.activations"].ACT2FN[activation or "linear"],
        **dilated,
    )
    return convolve(tokens.layout, hidden_states, convolution)


def _normalized(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _delta_rule(
    tokens: _Tokens,
    original: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    def fused(inputs: Inputs, state: Tensor | None) -> Any:
        q, k, v, g, beta = inputs
        return original(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=True)

    scale, dtype = (
        query.shape[3] ** -0.5,
        value.dtype if value.dtype in FLOAT_TYPES else torch.float,
    )
    q, k = (_normalized(each) if use_qk_l2norm_in_kernel else each for each in (query, key))
    kernel = plain_kernel(True, scale)
    if _has_fused_kernel("fla", value):
        kernel = kernel._replace(run=fused)
    inputs = Inputs(q.to(dtype), k.to(dtype), value.to(dtype), g, beta)
    return tokens.recur(inputs, scale, kernel).to(query.dtype), None


def _scan(
    tokens: _Tokens,
    original: Function,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    def fused(inputs: Inputs, state: Tensor | None) -> Any:
        first = None if state is None else state.mT.contiguous()
        options = {"chunk_size": chunk_size, "initial_states": first, "return_final_states": True}
        out, last = original(inputs.v, inputs.beta, A, inputs.k, inputs.q, **options)
        return out.to(inputs.v.dtype), last.float().mT

    dt = dt if dt_bias is None else dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit).float()
    kernel, x = plain_kernel(False, 1.0), hidden_states
    if _has_fused_kernel("mamba_ssm", x):
        kernel = kernel._replace(run=fused)
    else:
        x, B, C = x.float(), B.float(), C.float()
    out = tokens.recur(Inputs(C, B, x, A.float() * dt, dt), 1.0, kernel)
    return out if D is None else (out + D[:, None] * x).to(out.dtype)


class _Replacement(NamedTuple):
    function: Function
    dims: dict[str, str]  # of each argument that has tokens; the first is like the result
    names: str  # of the arguments that may come by position

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names.split(), args, strict=False)) | kwargs

    def shards(self, arguments: dict[str, Any]) -> probe.Shards:
        dims = {key: each.split(", ").index("tokens") for key, each in self.dims.items()}
        return {key: (arguments[key], dim) for key, dim in dims.items()}

    def checked_shards(self, plan: Plan, arguments: dict[str, Any]) -> dict[str, Tensor]:
        given = {key: arguments[key] for key in self.dims}
        return dict(zip(given, check_shards(plan, given, self.dims), strict=True))


_ROWS, _GATES = "batch, tokens, heads, size", "batch, tokens, heads"
_REPLACEMENTS = {
    "causal_conv1d_fn": _Replacement(
        _convolution,
        {"hidden_states": "batch, channels, tokens"},
        "hidden_states weight bias activation",
    ),
    "torch_chunk_gated_delta_rule": _Replacement(
        _delta_rule,
        {"value": _ROWS, "query": _ROWS, "key": _ROWS, "g": _GATES, "beta": _GATES},
        "query key value g beta",
    ),
    "mamba2_chunk_scan": _Replacement(
        _scan,
        {"hidden_states": _ROWS, "dt": _GATES, "B": _ROWS, "C": _ROWS},
        "hidden_states dt A B C chunk_size",
    ),
}


def _trial_layout(origins: Tensor) -> Layout:
    """In three runs, so that the probe also shows whether a kernel passes states on."""
    length = origins.shape[1]
    layout = Layout(None, [torch.arange(length, device="cpu")], origins)
    layout.runs = [[Span(length * i // 3, length * (i + 1) // 3) for i in range(3)]]
    return layout


@_disable_dynamo
def _run(plan: Plan, name: str, original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    replacement = _REPLACEMENTS[name]
    arguments = replacement.arguments(args, kwargs)
    with plan.group._refusing(name):
        check_causal(plan)
        for key in _UNSUPPORTED:
            if arguments.get(key) is not None and arguments[key] is not False:
                raise ValueError(f"{key} is set, but a split layer takes no cache and no packing")
        if (forward_pass := probe.current()) is None:
            arguments |= replacement.checked_shards(plan, arguments)
    if forward_pass is None:
        note_use(plan := plan.without_padding())
        return replacement.function(_Tokens(layout_of(plan), plan), original, **arguments)

    shards = replacement.shards(arguments)
    _, dim = next(iter(shards.values()))

    def on_whole(wholes: dict[str, Tensor], origins: Tensor, own: Tensor) -> Any:
        tokens = _Tokens(_trial_layout(origins))
        result = replacement.function(tokens, original, **arguments | wholes)
        out = result[0] if isinstance(result, tuple) else result
        out = out.index_select(dim, own.to(out.device))
        return (out, None) if isinstance(result, tuple) else out

    return forward_pass.mix(probe.Mixer(name, shards, lambda: original(*args, **kwargs), on_whole))


def _call(name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (active := scope.current()) is None:
        return original(*args, **kwargs)
    return _run(active.plan, name, original, args, kwargs)


def _decline(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Without its kernel for the whole layer, a Mamba-2 layer calls the other functions."""
    return original(*args, **kwargs) if scope.current() is None else None


def has_functions(source: ModuleType) -> bool:
    return not _REPLACEMENTS.keys().isdisjoint(vars(source))


def take_over(source: ModuleType) -> None:
    """For good, since a checkpoint's second run may come after the block."""
    if hasattr(source, "is_fast_path_available"):  # its layers choose among the kernels themselves
        return
    for name in _REPLACEMENTS:
        wrap_function(source, name, functools.partial(_call, name))
    wrap_function(source, "mamba2_split_conv1d_scan_combined", _decline)
