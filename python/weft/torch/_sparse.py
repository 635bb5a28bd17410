"""Summing sparse tensors."""

from __future__ import annotations

import torch
from torch import Tensor

import weft
from weft.torch._tensors import all_gather_rows


def all_reduce_sparse(group: weft.Group, tensor: Tensor, async_op: bool = False) -> None:
    """Always blocks, because the later steps depend on the sizes that the first finds."""
    own = tensor.detach().coalesce()
    facts = torch.tensor([own._nnz(), own.sparse_dim(), *own.shape], device="cpu")
    everyones = facts.new_empty((group.size, len(facts)))
    group.all_gather(facts, everyones)
    for rank, (_, *layout) in enumerate(everyones.tolist()):
        if layout != (first := everyones[0, 1:].tolist()):
            raise weft.MismatchError(
                "all_reduce: the ranks differ in sparse dimensions and shape: rank 0 has "
                f"{first}, rank {rank} has {layout}"
            )

    rows = everyones[:, 0].tolist()
    indices = all_gather_rows(group, own.indices().T, rows).T
    values = all_gather_rows(group, own.values(), rows)
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
