"""Cuts a mask into bands, and packs the bands into problems that need no mask tensor."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor


class Band(NamedTuple):
    """As in FlashAttention, the diagonal ends at the last query and the last key.

    A query sees from `left` keys before the diagonal to `right` keys after it; None is no limit.
    Every query sees a key, since kernels differ in what they give one that does not.
    """

    queries: range
    keys: range
    left: int | None
    right: int | None

    @staticmethod
    def between(queries: range, top: range, bottom: range) -> Band:
        """From the keys that the first query sees, and those of the last."""
        left = None if bottom.start == top.start else len(bottom) - 1
        right = None if bottom.stop == top.stop else len(queries) - 1 - (bottom.stop - top.stop)
        return Band(queries, range(top.start, bottom.stop), left, right)

    def seen_by(self, query: int) -> range:
        first, end = self.keys.start, self.keys.stop
        diagonal = end - (self.queries.stop - query)
        return range(
            first if self.left is None else max(first, diagonal - self.left),
            end if self.right is None else min(end, diagonal + self.right + 1),
        )

    def is_kept_by(self, left: int | None, right: int | None) -> bool:
        """Whether a kernel with these limits computes this band."""
        if left is None and right is None:
            return self.left is None and self.right is None
        # Flash takes the number of keys for "no limit", which is too few for more queries.
        return (
            len(self.queries) <= len(self.keys)
            and _is_same_limit(self.left, left, len(self.keys))
            and _is_same_limit(self.right, right, len(self.queries))
        )

    def height_for(self, area: int) -> int:
        """The most queries of a tile with up to so many pairs of a query and a key."""
        height = area // len(self.keys)
        if self.left is None or self.right is None:
            return height
        more = self.left + self.right  # keys than queries
        return max(height, (isqrt(more**2 + 4 * area) - more) // 2)

    def tiles(self, height: int) -> Iterator[Band]:
        for start in range(0, len(self.queries), height):
            queries = self.queries[start : start + height]
            yield Band.between(queries, self.seen_by(queries[0]), self.seen_by(queries[-1]))


def _is_same_limit(own: int | None, other: int | None, tokens: int) -> bool:
    return own == other or (own is None and other is not None and other >= tokens - 1)


class Problem(NamedTuple):
    """The work of one kernel call: a band, or several that follow each other without a gap."""

    bands: tuple[Band, ...]
    left: int | None
    right: int | None
    most_queries: int
    most_keys: int

    @staticmethod
    def of(band: Band) -> Problem:
        return Problem((band,), band.left, band.right, len(band.queries), len(band.keys))

    @property
    def queries(self) -> range:
        return range(self.bands[0].queries.start, self.bands[-1].queries.stop)

    @property
    def keys(self) -> range:
        return range(self.bands[0].keys.start, self.bands[-1].keys.stop)

    @property
    def is_full(self) -> bool:
        return self.left is None and self.right is None and len(self.bands) == 1

    def intervals(self) -> Tensor:
        """[first or end key, query], counted from the problem's first key."""
        ends = [(b.keys.start, b.keys.stop, b.keys.stop - b.queries.stop) for b in self.bands]
        counts = torch.tensor([len(band.queries) for band in self.bands], device="cpu")
        first, end, shift = torch.tensor(ends, device="cpu").repeat_interleave(counts, 0).T
        diagonal = torch.arange(self.queries.start, self.queries.stop, device="cpu") + shift
        if self.left is not None:
            first = first.maximum(diagonal - self.left)
        if self.right is not None:
            end = end.minimum(diagonal + self.right + 1)
        return (torch.stack([first, end]) - self.keys.start).int()

    def joined(self, band: Band) -> Problem | None:
        if (band.queries.start, band.keys.start) != (self.queries.stop, self.keys.stop):
            return None
        bands = *self.bands, band
        left = band.left if self.left is None else self.left
        right = band.right if self.right is None else self.right
        unchecked = [band] if (left, right) == (self.left, self.right) else bands
        if not all(each.is_kept_by(left, right) for each in unchecked):
            return None
        most = max(self.most_queries, len(band.queries)), max(self.most_keys, len(band.keys))
        return Problem(bands, left, right, *most)


def _where(condition: Tensor) -> list[int]:
    return condition.nonzero().flatten().tolist()


def cut(intervals: Tensor) -> Iterator[Band]:
    """`intervals` is [first or end key, query]. A query that sees no key is in no band."""
    first, end = intervals
    if not len(first):
        return
    # Runs of queries that share no key with each other, such as documents.
    sees, edge = first < end, torch.ones(1, dtype=torch.bool, device="cpu")
    apart = (first[1:] >= end[:-1]) | ~(sees[1:] & sees[:-1])
    tops = _where(torch.cat([edge, apart]) & sees)
    bottoms = _where(torch.cat([apart, edge]) & sees)
    # Between two corners both ends are straight lines, so only corners need to be compared.
    corners = [each + 1 for each in _where(intervals.diff(n=2).any(0))]
    corners = sorted({*corners, *tops, *bottoms})
    keys_of = dict(zip(corners, map(range, *intervals[:, corners].tolist()), strict=True))

    def seen_by(query: int) -> range:
        return keys_of.get(query) or range(*intervals[:, query].tolist())

    def band_through(rows: list[int]) -> Band | None:
        seen = [seen_by(row) for row in rows]
        band = Band.between(range(rows[0], rows[-1] + 1), seen[0], seen[-1])
        fits = band.is_kept_by(band.left, band.right) and list(map(band.seen_by, rows)) == seen
        return band if fits else None

    for top, bottom in zip(tops, bottoms, strict=True):
        while top <= bottom:
            rows, band = [top], Band(range(top, top + 1), seen_by(top), None, None)
            while rows[-1] < bottom:
                rows.append(corners[bisect_right(corners, rows[-1])])
                if (longer := band_through(rows)) is None:
                    break
                band = longer
            yield band
            top = band.queries.stop


def pack(bands: Iterable[Band], is_taken: Callable[[Problem], bool]) -> list[Problem]:
    """Joins neighbours for a kernel that takes sequences of variable length."""
    problems: list[Problem] = []
    for band in bands:
        if problems and (longer := problems[-1].joined(band)) and is_taken(longer):
            problems[-1] = longer
        else:
            problems.append(Problem.of(band))
    return problems
