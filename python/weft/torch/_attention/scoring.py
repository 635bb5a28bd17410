"""The score options in the form that the kernels take, for the tokens and heads of each call."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from weft.torch._attention.dropout import Dropout, hash_heads
from weft.torch._attention.scores import Scores
from weft.torch._attention.uploads import upload


class Origins(NamedTuple):
    """Where some tokens of a pass come from."""

    positions: Tensor  # int32
    rows: Tensor | None  # of the batch, if they are laid end to end


class Alibi(NamedTuple):
    slopes: Tensor
    query_positions: Tensor
    key_positions: Tensor

    def part(self, heads: slice, queries: slice, keys: slice) -> Alibi:
        return Alibi(self.slopes[heads], self.query_positions[queries], self.key_positions[keys])

    def distances(self) -> Tensor:
        """[query, key]."""
        return (self.query_positions[:, None] - self.key_positions).float().abs_()

    def write_bias(self, bias: Tensor, hidden: Tensor, unit: float = 1) -> Tensor:
        """Fills [1, head, query, key] in multiples of `unit`, also where keys are hidden.

        Each query's largest bias is taken out, so that 16 bits suffice at any distance. It is
        returned as [1, query, head, 1], and is what a kernel's log-sum-exp then lacks.
        """
        distances, factors = self.distances(), self.slopes.neg()[None, :, None, None]
        nearest = distances.masked_fill(hidden, torch.inf).amin(1, keepdim=True)
        farthest = distances.masked_fill(hidden, 0).amax(1, keepdim=True)
        largest = torch.maximum(factors * nearest, factors * farthest)
        torch.addcmul(largest / -unit, factors / unit, distances, out=bias)
        return largest.transpose(1, 2)


class Scoring(NamedTuple):
    """How some queries and keys give weights. No kernel sees the sinks."""

    scale: float
    softcap: float = 0.0
    alibi: Alibi | None = None
    dropout: Dropout | None = None

    def part(self, heads: slice, queries: slice, keys: slice) -> Scoring:
        alibi = self.alibi and self.alibi.part(heads, queries, keys)
        dropout = self.dropout and self.dropout.part(heads, queries, keys)
        return Scoring(self.scale, self.softcap, alibi, dropout)


def needs_origins(scores: Scores) -> bool:
    return scores.alibi_slopes is not None or scores.dropout > 0


class Scorer:
    """The options of a pass. It holds what all of its steps share."""

    def __init__(
        self,
        scale: float,
        scores: Scores,
        batch: int,
        heads: int,
        share: slice | None,
        queries: Origins | None,
    ) -> None:
        """In a team, `share` has this rank's heads, which are numbered across the batch rows."""
        alibi = dropout = None
        if queries and scores.alibi_slopes is not None:
            slopes = upload(scores.alibi_slopes, queries.positions.device)
            slopes = slopes if share is None else slopes.repeat(batch)[share]
            alibi = Alibi(slopes, queries.positions, queries.positions)
        if queries and scores.dropout:
            hashes = hash_heads(0 if scores.seed is None else int(scores.seed), batch, heads)
            hashes = hashes if share is None else hashes.flatten(1)[:, None, share]
            self._hashes = upload(hashes, queries.positions.device)
            of_queries = _by_token(self._hashes[:2], queries)
            dropout = Dropout.of_queries(scores.dropout, of_queries, queries.positions)
        self._scoring = Scoring(scale, scores.softcap, alibi, dropout)

    def on(self, keys: Origins | None) -> Scoring:
        """For all queries, and the keys of one step."""
        if keys is None:
            return self._scoring
        scale, softcap, alibi, dropout = self._scoring
        alibi = alibi and alibi._replace(key_positions=keys.positions)
        dropout = dropout and dropout.with_keys(_by_token(self._hashes[2], keys), keys.positions)
        return Scoring(scale, softcap, alibi, dropout)


def _by_token(by_row: Tensor, tokens: Origins) -> Tensor:
    """From [..., batch row, head] to the pass's [..., batch, head, 1 or token]."""
    if tokens.rows is None:
        return by_row[..., None]
    return by_row.mT.index_select(-1, tokens.rows).unsqueeze(-3)
