"""Grouped products on any device, out of PyTorch's products and weft's collectives."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import weft
from weft.torch._matmul.problems import Problem, overlaps, unpack

# The sums are reduced in chunks of about this many floats, each while the next is computed.
CHUNK_FLOATS = 1 << 21


def _operand(matrix: Tensor) -> Tensor:
    """Only CUDA multiplies 16-bit floats into float32."""
    return matrix if matrix.device.type == "cuda" else matrix.float()


def _weight(problem: Problem) -> Tensor:
    return _operand(unpack(problem.w, problem.y.shape[1]) if problem.w.ndim == 3 else problem.w)


def _multiply(x: Tensor, w: Tensor, bias: Tensor | None, sums: Tensor) -> None:
    if w.dtype == torch.float32:
        torch.mm(_operand(x), w, out=sums)
    else:
        torch.mm(x, w, out_dtype=torch.float32, out=sums)
    if bias is not None:
        sums += bias


def multiply(problems: Sequence[Problem]) -> None:
    for problem in problems:
        y = problem.y
        # An NPU multiplies only into a contiguous tensor.
        is_direct = y.dtype == torch.float32 and y.is_contiguous()
        sums = y if is_direct else y.new_empty(y.shape, dtype=torch.float32)
        _multiply(problem.x, _weight(problem), problem.bias, sums)
        y.copy_(sums)


class Sum:
    """The sum over the ranks. The constructor allocates, since a rank can then still refuse."""

    def __init__(self, problems: Sequence[Problem], products: Tensor | None = None) -> None:
        """`products` are this rank's in float32, if the caller has computed them."""
        self._problems = problems
        self._scatters = bool(problems[0].shares)
        self._multiplies = products is None
        if products is None:
            products = self._floats([len(p.x) * p.y.shape[1] for p in problems])
        self._partials = products.view(-1)
        sizes = [p.y.numel() for p in problems]
        self._sums = self._floats(sizes) if self._scatters else self._partials
        self._results = self._sums.split_with_sizes(sizes)

    def _floats(self, sizes: list[int]) -> Tensor:
        return self._problems[0].y.new_empty(sum(sizes), dtype=torch.float32)

    def run(self, group: weft.Group) -> None:
        try:
            works = self._start(group)
        except Exception as error:
            # The others have queued calls that this rank will never make.
            group.abort(f"a grouped product failed: {error}")
            raise
        for work in filter(None, works):
            work.wait()
        for problem, sums in zip(self._problems, self._results, strict=True):
            problem.y.copy_(sums.view(problem.y.shape))

    def _start(self, group: weft.Group) -> list[weft.Work | None]:
        works = []
        made = sent = received = 0
        for problem in self._problems:
            w, n = _weight(problem) if self._multiplies else None, problem.y.shape[1]
            bias = problem.bias if group.rank == 0 else None
            height = max(CHUNK_FLOATS // max(n, 1), 1)
            for row in range(0, len(problem.x), height):
                x = problem.x[row : row + height]
                partials = self._partials[made : made + len(x) * n]
                if w is not None:
                    _multiply(x, w, bias, partials.view(len(x), n))
                made += len(partials)
                if self._scatters:
                    counts = [rows * n for rows in overlaps(row, len(x), problem.shares)]
                    own = self._sums[received : received + counts[group.rank]]
                    works.append(group.reduce_scatter(partials, own, counts=counts, async_op=True))
                    received += len(own)
                elif made - sent >= CHUNK_FLOATS // 2 or made == len(self._partials) > sent:
                    works.append(group.all_reduce(self._partials[sent:made], async_op=True))
                    sent = made
        return works
