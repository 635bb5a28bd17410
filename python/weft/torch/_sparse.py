"""Summing sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import weft
from weft.torch._reduction import Reduction
from weft.torch._tensors import all_gather_rows


def own_term(tensors: Sequence[Tensor], reduction: Reduction) -> Tensor:
    """What this rank adds: the sum of its tensors, coalesced."""
    if reduction.op != "sum":
        raise ValueError(f"the reduction is {reduction.op}, but sparse tensors allow only sum")
    own = sum((tensor.detach() for tensor in tensors[1:]), tensors[0].detach()).coalesce()
    if reduction.factor is not None:
        reduction.scale((own := own.clone()).values())
    return own


def all_reduce_sparse(
    group: weft.Group, own: Tensor, outputs: list[Tensor], async_op: bool, timeout: float | None
) -> None:
    """Always blocks, because the later steps depend on the sizes that the first finds."""
    facts = torch.tensor([own._nnz(), own.sparse_dim(), *own.shape], device="cpu")
    everyones = facts.new_empty((group.size, len(facts)))
    group.all_gather(facts, everyones, timeout=timeout)
    for rank, (_, *layout) in enumerate(everyones.tolist()):
        if layout != (first := everyones[0, 1:].tolist()):
            raise weft.MismatchError(
                "all_reduce: the ranks differ in sparse dimensions and shape: rank 0 has "
                f"{first}, rank {rank} has {layout}"
            )

    rows = everyones[:, 0].tolist()
    indices = all_gather_rows(group, own.indices().T, rows, timeout).T
    values = all_gather_rows(group, own.values(), rows, timeout)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()
    with torch.no_grad():
        for tensor in outputs:
            tensor.copy_(total)
