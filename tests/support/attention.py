"""Attention from its definition."""

import torch


def visible(length, causal=True, documents=None, window=None):
    """[batch row or 1, 1, query, key]."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    sees = ((distance >= 0) | (not causal)) & (distance.abs() < (window or length))
    rows = [[length]] if documents is None else documents
    rows = rows if isinstance(rows[0], list) else [rows]
    ids = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    return (sees & (ids[:, :, None] == ids[:, None]))[:, None]


def reference(q, k, v, causal=True, documents=None, window=None, scale=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    sees = visible(q.shape[2], causal, documents, window)
    return scores.masked_fill(~sees, -torch.inf).softmax(-1) @ v
