"""The passes of `Tables` by PyTorch's indexing, for accelerators and for float64.

Every sum gathers its terms and adds them in C's order. A scatter would add in any order on a GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor

from weft.torch._experts.tables import Tables


def _sum_of_rows(
    rows: Tensor, indices: Tensor, weights: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Row i is the sum over j of weights[i, j] rows[indices[i, j]]. An index of -1 adds nothing."""
    total = rows.new_zeros((len(indices), rows.shape[1]), dtype=dtype)
    for j in range(indices.shape[1] if len(rows) else 0):
        term = rows[indices[:, j]].to(dtype)
        if weights is not None:
            term *= weights[:, j, None]
        total += term.masked_fill_(indices[:, j, None] < 0, 0)
    return total


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Indexing:
    def __init__(self, tables: Tables, device: torch.device) -> None:
        self._group, self._choices = tables.group, tables.choices
        self._matrix = tables.read("matrix").view(self._group.size, -1)
        row_of = tables.read("row_of")
        # For each row, its place among the choices of the received tokens.
        choice_of = row_of.argsort()[len(row_of) - tables.rows :]
        by_choice = (each.view(-1, tables.choices) for each in (row_of, tables.read("sent_as")))
        self._row_of, self._sent_as, self._token_of, self._choice_of = (
            each.to(device) for each in (*by_choice, tables.read("token_of"), choice_of)
        )

    def _exchange(self, outgoing: Tensor, matrix: Tensor) -> Tensor:
        with self._group._refusing("all_to_all_vc"):
            count, width = int(matrix[:, self._group.rank].sum()), outgoing.shape[1]
            incoming = outgoing.new_empty(count, width)
        self._group.all_to_all_vc(outgoing, incoming, matrix * width)
        return incoming

    def _to_experts(self, of_tokens: Tensor) -> Tensor:
        return self._exchange(of_tokens[self._token_of], self._matrix)

    def _sum_at_tokens(self, of_received: Tensor) -> Tensor:
        returned = self._exchange(of_received, self._matrix.T)
        return _sum_of_rows(returned, self._sent_as, None, returned.dtype)

    def dispatch(self, x: Tensor) -> Tensor:
        return self._to_experts(x)[self._choice_of // self._choices]

    def combine(self, y: Tensor, weights: Tensor | None) -> Tensor:
        received = None if weights is None else self._to_experts(weights)
        sums = _sum_of_rows(y, self._row_of, received, sum_type(y.dtype))
        return self._sum_at_tokens(sums).to(y.dtype)

    def combine_backward(
        self, grad: Tensor, y: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        of_rows = self.dispatch(grad)
        if weights is None:
            return of_rows, None
        received = self._to_experts(weights)
        of_y = (of_rows * received.view(-1, 1)[self._choice_of]).to(grad.dtype)
        if y is None:
            return of_y, None
        of_received = torch.zeros_like(received)
        of_received.view(-1)[self._choice_of] = (of_rows.to(weights.dtype) * y).sum(1)
        return of_y, self._sum_at_tokens(of_received)
