"""A causal depthwise convolution across ranks.

The shard is convolved as if it were one document. Then the few tokens for which that is wrong, at
the start of a run or of a document, are computed again from their true windows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from weft.torch._attention.guard import probe
from weft.torch._attention.hybrid.checks import check_causal, check_shards
from weft.torch._attention.hybrid.layout import PADDING, Layout, layout_of
from weft.torch._attention.operators import note_use
from weft.torch._attention.plan import Plan
from weft.torch._tensors import autocast

_OPERATION = "causal_conv1d"


class Convolution(NamedTuple):
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    locally: Callable[[Tensor], Tensor]  # on one document, with the activation
    activation: Callable[[Tensor], Tensor] = lambda each: each
    dilation: int = 1


class _Edges(NamedTuple):
    """Indices are among the rank's tokens."""

    counts: list[int]  # of the tokens that each rank sends: those near the end of its runs
    read: Tensor  # the tokens that this rank sends, and then the others of its windows
    tokens: Tensor  # those to compute again
    windows: Tensor  # [token, tap], among all sent tokens followed by `read`
    is_seen: Tensor  # [1 or batch, 1, token, tap]


def _find_edges(layout: Layout, width: int, dilation: int) -> _Edges:
    own, reach = layout.own, (width - 1) * dilation
    tails = [
        [position for start, end in runs for position in range(max(start, end - reach), end)]
        for runs in layout.runs
    ]
    is_edge = (layout.origins[:, own] > own - reach).any(0)
    is_edge[:reach] = True
    is_edge[reach:] |= own[reach:] - own[: max(len(own) - reach, 0)] != reach
    tokens = is_edge.nonzero()[:, 0]

    wanted = own[tokens, None] - torch.arange(reach, -1, -dilation, device="cpu")
    origins = layout.origins[:, None, own[tokens], None]
    held = own[torch.isin(own, wanted)]
    read = torch.cat([own.new_tensor(tails[layout.rank]), held])
    sources = torch.cat([*map(own.new_tensor, tails), read])
    places = own.new_zeros(layout.origins.shape[1])
    places[sources] = torch.arange(len(sources), device="cpu")
    indices = torch.searchsorted(own, read), tokens, places[wanted.clamp(min=0)]
    return _Edges(list(map(len, tails)), *indices, (origins != PADDING) & (wanted >= origins))


_edges: WeakKeyDictionary[Layout, dict[object, _Edges]] = WeakKeyDictionary()


def _edges_of(layout: Layout, width: int, dilation: int, device: torch.device) -> _Edges:
    known, key = _edges.setdefault(layout, {}), (width, dilation, device)
    if key not in known:
        with torch.inference_mode(False):  # autograd may save them later
            counts, *tensors = _find_edges(layout, width, dilation)
            known[key] = _Edges(counts, *(each.to(device) for each in tensors))
    return known[key]


def convolve(layout: Layout, x: Tensor, convolution: Convolution) -> Tensor:
    """A collective on [batch, channels, this rank's tokens]. Padding must be finite."""
    weight, bias, dilation = convolution.weight, convolution.bias, convolution.dilation
    sizes = {"batch": len(x), "the shape of weight": list(weight.shape), "dilation": dilation}
    layout.compare(_OPERATION, sizes | {"the type": str(x.dtype), "a bias": bias is not None})
    edges = _edges_of(layout, weight.shape[1], dilation, x.device)
    read = x.index_select(2, edges.read).permute(2, 0, 1)
    sent = layout.all_gather(read[: edges.counts[layout.rank]], edges.counts)
    windows = torch.cat([sent, read]).index_select(0, edges.windows.flatten())
    windows = windows.view(*edges.windows.shape, *x.shape[:2]).permute(2, 3, 0, 1)

    exact = torch.promote_types(x.dtype, torch.float32)
    sums = (windows.where(edges.is_seen, 0).to(exact) * weight[:, None]).sum(3)
    again = convolution.activation(sums if bias is None else sums + bias[:, None])
    y = convolution.locally(x) if x.numel() else x
    return y.index_copy(2, edges.tokens, again.to(y.dtype))


def _on_one_document(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    return F.conv1d(padded, weight[:, None], bias, groups=len(weight))


def causal_conv1d(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with plan.group._refusing(_OPERATION):
        check_causal(plan)
        given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
        dims = {"x": "batch, channels, tokens", "weight": "channels, width", "bias": "channels"}
        x, *parameters = map(autocast, check_shards(plan, given, dims))
        for name, each in zip(("weight", "bias"), parameters, strict=False):
            if len(each) != x.shape[1] or not each.numel():
                raise ValueError(
                    f"{name} has shape {list(each.shape)}, but must have a number or more for "
                    f"each of x's {x.shape[1]} channels"
                )
            if each.dtype != x.dtype:
                raise ValueError(f"{name} is {each.dtype}, but must have the type of x, {x.dtype}")
        weight, bias = parameters[0], None if bias is None else parameters[1]
    if forward_pass := probe.current():
        forward_pass.note_mixer(_OPERATION, {"x": (x, 2)})
        return x.clone()
    note_use(plan)
    layout = layout_of(plan)
    convolution = Convolution(weight, bias, functools.partial(_on_one_document, weight, bias))
    if plan.is_real is None:
        return convolve(layout, x, convolution)
    is_real = plan.is_real[:, None, layout.own].to(x.device)
    return convolve(layout, x.where(is_real, 0), convolution).where(is_real, 0)
