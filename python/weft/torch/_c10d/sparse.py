"""Summing sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import weft
from weft._calls import Calls
from weft.torch._c10d.reduction import Reduction
from weft.torch._tensors import all_gather_rows


class SparseSum:
    """One all-reduce of this rank's `tensors`, which all get the sum."""

    def __init__(self, tensors: Sequence[Tensor], reduction: Reduction) -> None:
        if reduction.op != "sum":
            raise ValueError(f"the reduction is {reduction.op}, but sparse tensors allow only sum")
        reduction.check_factor(tensors[0].dtype)
        self._tensors, self._reduction = tensors, reduction
        self._own = tensors[0]
        self._header = np.array([0, self._own.sparse_dim(), *self._own.shape], np.int64)

    def read(self) -> None:
        """Finds what this rank adds: the sum of its tensors, coalesced."""
        first, *others = (tensor.detach() for tensor in self._tensors)
        self._own = sum(others, first).coalesce()
        if self._reduction.factor is not None:
            self._own = self._own.clone()
            self._reduction.scale(self._own.values())
        self._header[0] = self._own._nnz()

    def all_reduce(self, first: Calls, group: weft.Group, timeout: float | None) -> None:
        """Always blocks, because the later steps depend on the sizes that the first finds."""
        gathered = np.empty((group.size, len(self._header)), np.int64)
        first.all_gather(self._header, gathered, timeout=timeout)
        for rank, (_, *layout) in enumerate(gathered.tolist()):
            if layout != (expected := gathered[0, 1:].tolist()):
                raise weft.MismatchError(
                    "all_reduce: the ranks differ in sparse dimensions and shape: rank 0 has "
                    f"{expected}, rank {rank} has {layout}"
                )

        own, rows = self._own, gathered[:, 0].tolist()
        indices = all_gather_rows(group, own.indices().T, rows, timeout).T
        values = all_gather_rows(group, own.values(), rows, timeout)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        total = total.coalesce()
        with torch.no_grad():
            for tensor in self._tensors:
                tensor.copy_(total)
