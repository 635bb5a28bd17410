"""Attention from its definition."""

import numpy as np
import torch

# For four heads.
OPTIONS = {
    "softcap": 1.5,
    "sinks": torch.tensor([0.5, -1.0, 3.0, -torch.inf]),
    "alibi_slopes": torch.tensor([0.5, 0.0, 0.03, -0.01]),
    "dropout": 0.25,
}


def only(*names):
    return {name: OPTIONS[name] for name in names}


def results(attend, tensors, options):
    """From q, k, v and the output's gradient: the output, and the gradients of those and sinks."""
    *inputs, grad = (each.detach().requires_grad_() for each in tensors)
    leaves = {"sinks": options["sinks"].clone().requires_grad_()} if "sinks" in options else {}
    out = attend(*inputs, **options | leaves)
    return [out.detach(), *torch.autograd.grad(out, [*inputs, *leaves.values()], grad)]


def visible(length, causal=True, documents=None, window=None):
    """[batch row or 1, 1, query, key]."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    sees = ((distance >= 0) | (not causal)) & (distance.abs() < (window or length))
    rows = [[length]] if documents is None else documents
    rows = rows if isinstance(rows[0], list) else [rows]
    ids = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    return (sees & (ids[:, :, None] == ids[:, None]))[:, None]


def limits_of(length):
    """Masks of two batch rows for `Plan.masked`, as [first or end key, row, query], by name."""
    at = torch.arange(length)

    def documents(*rows):
        """Each row lists the first and the end token of its documents, in tenths of the length."""
        limits = torch.zeros(2, len(rows), length, dtype=torch.int64)
        for row, spans in enumerate(rows):
            for span in torch.tensor(spans).view(-1, 2) * length // 10:
                limits[:, row, span[0] : span[1]] = span[:, None]
        return limits

    chunks = torch.stack([at // 7 * 7, (at // 7 * 7 + 7).clamp_max(length)])[:, None]
    scattered = torch.stack([at * 13 % length, at * at % length]).sort(0).values[:, None]
    return {
        "left and right": documents([6, 10], [0, 1]),
        "between documents": documents([1, 3, 4, 5, 5, 9], [0, 2, 7, 10]),
        "an empty row": documents([], [0, 10]),
        "only padding": documents([]),
        "the same for each row": documents([2, 7]),
        "chunks": chunks,
        "keys without queries": documents([0, 3], [1, 2]).flip(2),
        "falling": torch.cat([scattered, scattered.flip(2)], 1),
    }


def within(limits):
    """[batch row or 1, 1, query, key]."""
    first, end = limits[:, :, None, :, None]
    keys = torch.arange(limits.shape[2])
    return (first <= keys) & (keys < end)


def limit(cp, limits):
    """Gives `cp.attention` the plan of a batch with these limits."""
    cp._attention.plan = cp._plan.masked(None, limits)
    return cp


def dropout_keeps(batch, heads, length, probability, seed):
    """[batch row, head, query, key], as docs/attention.md specifies it."""

    def word(which, row, head, position):
        x = np.uint32([which * 0x9E3779B9 % 2**32])
        for each in (seed % 2**32, seed >> 32, row, head, position):
            x = x ^ np.uint32(each)
            x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
            x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
            x = x ^ x >> 16
        return x

    row, head, query, key = np.ogrid[:batch, :heads, :length, :length]
    number = (word(1, row, head, query) ^ word(3, row, head, key)) * (word(2, row, head, query) | 1)
    return torch.from_numpy(number.view(np.int32) >= int(probability * 2**32) - 2**31)


def next_seed():
    """The seed that the next call with dropout will draw."""
    with torch.random.fork_rng(devices=[]):
        return int(torch.randint(2**63 - 1, ()))


def reference(q, k, v, causal=True, documents=None, window=None, scale=None, **options):
    return with_mask(q, k, v, visible(q.shape[2], causal, documents, window), scale, **options)


def with_mask(
    q, k, v, sees, scale=None, softcap=None, sinks=None, alibi_slopes=None, dropout=0.0, seed=None
):
    """A query that sees no key gives zeros."""
    batch, heads, length, size = q.shape
    k, v = (each.repeat_interleave(heads // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distance = (torch.arange(length)[:, None] - torch.arange(length)).abs()
        scores = scores - alibi_slopes.to(q)[:, None, None] * distance
    sees_any = sees.any(-1, keepdim=True)
    scores = scores.masked_fill(~sees & sees_any, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q)[:, None, None].expand(batch, -1, length, 1)], -1)
    weights = scores.softmax(-1)[..., :length] * sees_any
    if dropout:
        weights = weights * dropout_keeps(batch, heads, length, dropout, seed) / (1 - dropout)
    return weights @ v
