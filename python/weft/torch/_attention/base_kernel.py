"""The interface of the attention kernels.

Tensors are [batch, token, head, size]. k and v may have fewer heads than q, and v another size. The
log-sum-exp is float32, with a size of 1. A backward pass takes the `out` and `lse` of all keys, not
just its own.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from weft.torch._attention.problems import Problem
from weft.torch._attention.scoring import Scoring
from weft.torch._attention.uploads import Uploader

Saved: TypeAlias = Sequence[Tensor]  # out, its gradient and the log-sum-exp
Grads: TypeAlias = Sequence[Tensor]  # of q, k and v


class Kernel(ABC):
    """A kernel that is set up for one problem."""

    # A problem that it does not take is cut into tiles, each with a mask tensor. A tile has the
    # first number of queries if they see all keys, and up to the second if they see fewer.
    tile_heights: ClassVar[tuple[int, int] | None] = None
    most_tile_keys: ClassVar[int] = sys.maxsize
    most_heads: ClassVar[int] = sys.maxsize  # of q, in one call

    def __init__(self, problem: Problem, upload: Uploader) -> None:
        self.problem, self.is_tile = problem, not self.takes(problem)
        self.is_packed = len(problem.bands) > 1 and not self.is_tile
        """Whether the kernel gets sequences of variable length."""
        has_several = len(problem.bands) > 1 and self.is_tile
        self._intervals = upload(problem.intervals()) if has_several else None

    @staticmethod
    @abstractmethod
    def takes(problem: Problem) -> bool:
        """Whether the kernel computes the problem without a mask tensor."""

    @staticmethod
    def takes_sizes(head_size: int, value_size: int) -> bool:
        return True

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        """The gradients of q, k and v."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """`forward`, for any value size."""
        if self.takes_sizes(q.shape[3], v.shape[3]):
            return self.forward(q, k, v, scoring)
        q, k, wide = _widened(q, k, v)
        out, lse = self.forward(q, k, wide, scoring)
        return out[..., : v.shape[3]], lse

    def gradients(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        """`backward`, for any value size."""
        if self.takes_sizes(q.shape[3], v.shape[3]):
            return self.backward(q, k, v, saved, scoring)
        wide_q, wide_k, wide_v, out, grad = _widened(q, k, v, *saved[:2])
        grads = self.backward(wide_q, wide_k, wide_v, (out, grad, saved[2]), scoring)
        return [each[..., : like.shape[3]] for each, like in zip(grads, (q, k, v), strict=True)]

    def hidden(self, like: Tensor) -> Tensor:
        """A tile's mask, as [query, key]."""
        problem = self.problem
        queries, keys = len(problem.queries), len(problem.keys)
        if self._intervals is not None:
            first, end = self._intervals[..., None]
            indices = torch.arange(keys, dtype=first.dtype, device=like.device)
            return torch.logical_or(indices < first, indices >= end)
        seen = like.new_ones((queries, keys), dtype=torch.bool)
        if problem.left is not None:
            seen.triu_(keys - queries - problem.left)
        if problem.right is not None:
            seen.tril_(keys - queries + problem.right)
        return seen.logical_not_()


Kernels: TypeAlias = tuple[type[Kernel], ...]


def _widened(*tensors: Tensor) -> list[Tensor]:
    """With zeros up to the largest size among them, which change no product."""
    size = max(each.shape[3] for each in tensors)
    return [F.pad(each, (0, gap)) if (gap := size - each.shape[3]) else each for each in tensors]
