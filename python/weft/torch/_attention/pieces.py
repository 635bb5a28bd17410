"""Some queries against some keys, cut into the pieces that PyTorch's fused kernels take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# An irregular piece needs a bias of so many rows by its keys. Fewer would waste kernel launches.
_IRREGULAR_QUERIES = 512
# What the CUDA kernels ask of a head's size, of a bias's rows and of the log-sum-exp's.
_SIZE_MULTIPLE, _BIAS_MULTIPLE, _LSE_MULTIPLE = 8, 16, 32


class Piece(NamedTuple):
    queries: slice
    keys: slice
    causal: bool = False
    intervals: Tensor | None = None  # of an irregular one: [first or end, query], among its keys

    def on(self, device: torch.device) -> Piece:
        """Copying to a GPU at each use would make the host wait."""
        return (
            self if self.intervals is None else self._replace(intervals=self.intervals.to(device))
        )


def cut(intervals: Tensor, start: int = 0) -> Iterator[Piece]:
    """`intervals` is [first or end, query], in rows of the keys."""
    first, end = intervals
    count, sees = len(first), first < end
    if not sees.any():
        return
    queries, low, high = slice(start, start + count), int(first[sees].min()), int(end.max())
    steps = intervals.diff()
    if sees.all() and not steps.any():
        yield Piece(queries, slice(low, high))
    elif sees.all() and not steps[0].any() and (steps[1] == 1).all():
        if low < high - count:
            yield Piece(queries, slice(low, high - count))
        yield Piece(queries, slice(high - count, high), causal=True)
    elif count <= _IRREGULAR_QUERIES:
        yield Piece(queries, slice(low, high), intervals=intervals - low)
    else:
        # At the kink nearest the middle, where one run or document gives way to the next.
        kinks = steps.diff().any(0).nonzero().flatten() + 1
        middle = int(kinks[(kinks - count // 2).abs().argmin()]) if len(kinks) else count // 2
        yield from cut(intervals[:, :middle], start)
        yield from cut(intervals[:, middle:], start + middle)


def _pad(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return F.pad(tensor, (0, missing)) if missing else tensor


def _as_batch(tensor: Tensor) -> Tensor:
    return _pad(tensor, _SIZE_MULTIPLE).transpose(0, 1)[None]


def _from_batch(tensor: Tensor, size: int) -> Tensor:
    return tensor[0].transpose(0, 1)[..., :size]


def _bias(piece: Piece, q: Tensor, keys: int, blind_see_all: bool) -> Tensor | None:
    if piece.intervals is None:
        return None
    first, end = piece.intervals.to(q.device)[..., None]
    columns = torch.arange(keys + -keys % _BIAS_MULTIPLE, device=q.device)
    hidden = ((columns < first) | (columns >= end)) & ((first < end) | (not blind_see_all))
    bias = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    return bias[:, :keys].expand(1, q.shape[1], -1, -1)


def _has_flash(q: Tensor, bias: Tensor | None) -> bool:
    """Some GPUs lack the backward pass for larger heads."""
    if bias is not None or q.dtype == torch.float32 or q.shape[-1] > 128:
        return False
    return not q.is_cuda or torch.cuda.get_device_capability(q.device) >= (8, 0)


def forward(piece: Piece, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """On [token, head, size]. The log-sum-exp has a size of 1."""
    inputs = [_as_batch(each) for each in (q, k, v)]
    # Kernels differ in what they give a query that sees nothing, so none is given one.
    bias = _bias(piece, q, len(k), blind_see_all=True)
    if q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, 0.0, piece.causal, attn_mask=bias, scale=scale
        )
    elif _has_flash(q, bias):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(
            *inputs, 0.0, piece.causal, scale=scale
        )
    else:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *inputs, bias, True, 0.0, piece.causal, scale=scale
        )
    lse = _from_batch(lse[..., : len(q), None], 1)
    if piece.intervals is not None:
        first, end = piece.intervals.to(q.device)[..., None, None]
        lse = lse.masked_fill(first >= end, -torch.inf)
    return _from_batch(out, q.shape[-1]), lse


def backward(piece: Piece, tensors: list[Tensor], lse: Tensor, scale: float) -> list[Tensor]:
    """The gradients of q, k and v, from those of out, q, k, v and the merged out."""
    q, k = tensors[1:3]
    # A CUDA kernel takes the tokens of `out` to be dense.
    *inputs, out = (_as_batch(each.contiguous()) for each in tensors)
    lse = lse.masked_fill(lse == -torch.inf, 0)[..., 0].T[None].contiguous()
    bias = _bias(piece, q, len(k), blind_see_all=False)
    unused = torch.empty((), dtype=torch.int64, device=q.device)  # dropout's random state
    if q.is_cpu:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, out, lse, 0.0, piece.causal, attn_mask=bias, scale=scale
        )
    elif _has_flash(q, bias):
        lengths = None, None, len(q), len(k)
        grads = aten._scaled_dot_product_flash_attention_backward(
            *inputs, out, lse, *lengths, 0.0, piece.causal, unused, unused, scale=scale
        )
    else:
        saved = bias, out, _pad(lse, _LSE_MULTIPLE), unused, unused
        grads = aten._scaled_dot_product_efficient_attention_backward(
            *inputs, *saved, 0.0, [True, True, True, False], piece.causal, scale=scale
        )
    return [_from_batch(each, q.shape[-1]) for each in grads[:3]]
