"""Attention on DTensors that are sharded along the sequence.

A DTensor's shards are consecutive chunks, whatever the plan's layout. So the tokens go to where the
plan wants them, and the output comes back.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from weft.torch._all_to_all import all_to_all
from weft.torch._attention.plan import Plan
from weft.torch._attention.scores import Scores

TOKENS = 2


class Chunks:
    """How the plan's layout differs from a DTensor's."""

    def __init__(self, plan: Plan) -> None:
        rank, size = plan.group.rank, plan.group.size
        chunk = -(-plan.length // size)
        by_rank = [plan.positions(each) for each in range(size)]
        wanted = [each[each // chunk == rank] - rank * chunk for each in by_rank]
        self.order = torch.cat(wanted)
        self.send_counts = [len(each) for each in wanted]
        self.recv_counts: list[int] = (by_rank[rank] // chunk).bincount(minlength=size).tolist()


def _find_axis(
    plan: Plan, tensors: tuple[Tensor, Tensor, Tensor], scores: Scores
) -> tuple[DTensor, int] | str:
    """q and the mesh's dimension that splits the tokens, or what is wrong."""
    q, k, _ = tensors
    if not isinstance(q, DTensor) or not all(
        isinstance(each, DTensor)
        and (each.device_mesh, each.placements) == (q.device_mesh, q.placements)
        for each in tensors
    ):
        return "q, k and v must all be plain tensors, or DTensors with one mesh and placement"
    if any(each.ndim != 4 or each.shape[TOKENS] != plan.length for each in tensors):
        shapes = [list(each.shape) for each in tensors]
        return f"the DTensors have shapes {shapes}, but must be [batch, heads, {plan.length}, dim]"
    mesh, others = q.device_mesh, (Replicate(), Shard(0), Shard(1))
    axes = [axis for axis, each in enumerate(q.placements) if each not in others]
    if len(axes) != 1 or q.placements[axes[0]] != Shard(TOKENS):
        return (
            f"the placements are {q.placements}, but must be one Shard(2), and otherwise "
            "replicate or shard the batch or the heads"
        )
    if (mesh.get_local_rank(axes[0]), mesh.size(axes[0])) != (plan.group.rank, plan.group.size):
        return "the mesh's dimension that shards the tokens must be the ContextParallel's group"
    head_shards = 1
    for axis, placement in enumerate(q.placements):
        head_shards *= mesh.size(axis) if placement == Shard(1) else 1
    if q.shape[1] != k.shape[1] and k.shape[1] % head_shards != 0:
        return f"k has {k.shape[1]} heads, but must have a multiple of their {head_shards} shards"
    if head_shards > 1 and not (scores.sinks is None and scores.alibi_slopes is None):
        return "sinks and alibi_slopes need DTensors with all heads: pass the local tensors"
    if scores.dropout and (head_shards > 1 or Shard(0) in q.placements):
        return "dropout would repeat its mask on each shard of the heads or of the batch"
    return q, axes[0]


def attention(
    plan: Plan,
    chunks: Chunks,
    tensors: tuple[Tensor, Tensor, Tensor],
    scores: Scores,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    found = _find_axis(plan, tensors, scores)
    if isinstance(found, str):
        plan.group.refuse("attention_forward", found)
    q, axis = found
    group, order = q.device_mesh.get_group(axis), chunks.order.to(q.device)

    def to_plan(tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        by_token = tensor.to_local().movedim(TOKENS, 0)[order]
        return all_to_all(by_token, chunks.recv_counts, chunks.send_counts, group).movedim(
            0, TOKENS
        )

    out = attend(*(to_plan(each) for each in tensors)).movedim(TOKENS, 0)
    chunk = all_to_all(out, chunks.send_counts, chunks.recv_counts, group)[order.argsort()].movedim(
        0, TOKENS
    )
    _, heads, length, size = shape = torch.Size([*q.shape[:3], out.shape[3]])
    strides = heads * length * size, length * size, size, 1
    return DTensor.from_local(
        chunk.contiguous(), q.device_mesh, q.placements, shape=shape, stride=strides
    )
