"""ALiBi as transformers' models have it: a bias that grows with the key's position.

weft adds the model's own bias instead of passing `alibi_slopes`. Falcon rounds its bias to
bfloat16, so past 256 tokens that is no multiple of the distance, and the model has learnt it so.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from weft.torch._attention import scope
from weft.torch._attention.guard import probe
from weft.torch._attention.hf.passes import ShardPass, WholePass
from weft.torch._tensors import autocast

Builder = Callable[..., Tensor]


def with_key_bias(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds `bias`, of [batch or 1, heads, 1, keys], to the scores through two more features.

    The bias then travels with its key, and any kernel adds it. The second feature holds what the
    first loses to rounding.
    """
    q, k, v = (autocast(each) for each in (q, k, v))
    if k.shape[1] != q.shape[1]:
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    unscaled = (bias.mT.float() / scale).expand(*k.shape[:3], 1)
    rounded = unscaled.to(k.dtype)
    features = k, rounded, (unscaled - rounded).to(k.dtype)
    return F.pad(q, (0, 2), value=1), torch.cat(features, 3), v


def split_mask(layer: Any, mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Falcon's causal mask holds its bias. Gives the mask without it, and the bias, if any."""
    if mask is None or not getattr(getattr(layer, "config", None), "alibi", False):
        return mask, None
    lowest = torch.finfo(mask.dtype).min
    hidden, last = mask[:, :1] == lowest, mask[:, :, -1:]
    bias = last.masked_fill(last == lowest, 0)
    if probe.current() and not mask.equal(torch.where(hidden, lowest, bias)):
        return mask, None  # which attention refuses
    return torch.zeros_like(mask[:, :1]).masked_fill_(hidden, lowest), bias


def _by_real_tokens(
    build: Builder, active: scope.Scope, attention_mask: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """BLOOM and Falcon count the ones of the mask, and return [batch times heads, 1, keys]."""
    plan, shard, batch = active.plan, probe.current(), len(attention_mask)
    length, is_real = plan.length, plan.is_real
    own = plan.own_positions if is_real is None else plan.positions(plan.group.rank)[None]
    if isinstance(shard, ShardPass):
        own, length, is_real = shard.positions, shard.whole.length, shard.whole.is_real
    mask = attention_mask.new_ones(1, length) if is_real is None else is_real.to(attention_mask)
    whole = build(mask.expand(batch, -1), *args, **kwargs).view(batch, -1, length)
    return whole.take_along_dim(own[:, None].to(whole.device), 2).flatten(0, 1)[:, None]


def _from_the_end(
    build: Builder, active: scope.Scope, num_heads: int, _length: int, *args: Any, **kwargs: Any
) -> Tensor:
    """MPT counts back from the last token, and has one bias for all rows.

    Cached keys keep their bias, so new tokens count on from the prompt's last.
    """
    plan, shard = active.plan, probe.current()
    own, length, last = plan.positions(plan.group.rank), plan.length, plan.prompt_length - 1
    if isinstance(shard, ShardPass):
        own, length, last = shard.positions[0], shard.whole.length, -1
    whole = build(num_heads, length, *args, **kwargs)
    return whole[..., own] - whole[..., last, None]


_BUILDERS: dict[str, Builder] = {
    "build_alibi_tensor": _by_real_tokens,
    "build_mpt_alibi_tensor": _from_the_end,
}


def has_alibi(layer: nn.Module) -> bool:
    sources = [sys.modules[each.__module__] for each in type(layer).__mro__]
    return any(hasattr(source, name) for source in sources for name in _BUILDERS)


def _for_shards(original: Builder, for_shard: Builder) -> Builder:
    uncompiled = torch.compiler.disable(for_shard)

    @functools.wraps(original)
    def build(*args: Any, **kwargs: Any) -> Tensor:
        active = scope.current()
        if active is None or isinstance(probe.current(), WholePass):
            return original(*args, **kwargs)
        bias: Tensor = uncompiled(original, active, *args, **kwargs)
        return bias

    return build


@functools.cache
def _take_over(source_name: str) -> None:
    source = sys.modules[source_name]
    for name, for_shard in _BUILDERS.items():
        if hasattr(source, name):
            setattr(source, name, _for_shards(getattr(source, name), for_shard))


def take_over_alibi(model: nn.Module) -> None:
    """Inside a block, the model then builds the bias that its tokens have in the whole sequence."""
    _take_over(type(getattr(model, "base_model", model)).__module__)
