"""Dropout's mask from PyTorch's operators. It is that of src/kernel/dropout.h, bit for bit.

Words are int32, since devices have few operators for unsigned types.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from weft.torch import _device


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _hash(hashes: Tensor, words: Tensor | int) -> Tensor:
    """The masks clear the copies of the sign that a shift brings in."""
    x = hashes ^ words
    x = (x ^ ((x >> 16) & 0xFFFF)) * _signed(0x85EBCA6B)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _signed(0xC2B2AE35)
    return x ^ ((x >> 16) & 0xFFFF)


def hash_heads(seed: int, batch: int, heads: int) -> Tensor:
    """The hashes of all but the position, on the host: [query, multiplier or key, row, head]."""
    kinds = [[[_signed(kind * 0x9E3779B9)]] for kind in (1, 2, 3)]
    hashes = torch.tensor(kinds, dtype=torch.int32, device="cpu")
    rows, columns = (torch.arange(n, dtype=torch.int32, device="cpu") for n in (batch, heads))
    for words in (_signed(seed), _signed(seed >> 32), rows[:, None], columns):
        hashes = _hash(hashes, words)
    return hashes


class Dropout(NamedTuple):
    """The words are [batch, head, token]."""

    probability: float
    query_words: Tensor
    multipliers: Tensor
    key_words: Tensor

    @staticmethod
    def of_queries(probability: float, hashes: Tensor, positions: Tensor) -> Dropout:
        """`hashes` are [query or multiplier, batch, head, 1 or token]. It has no keys yet."""
        words, multipliers = _hash(hashes, positions)
        return Dropout(probability, words, multipliers | 1, words[..., :0])

    def with_keys(self, hashes: Tensor, positions: Tensor) -> Dropout:
        return self._replace(key_words=_hash(hashes, positions))

    def part(self, heads: slice, queries: slice, keys: slice) -> Dropout:
        words, multipliers = (
            self.query_words[:, heads, queries],
            self.multipliers[:, heads, queries],
        )
        return Dropout(self.probability, words, multipliers, self.key_words[:, heads, keys])

    @property
    def scale(self) -> float:
        """Of the weights that are kept."""
        return 1 / (1 - self.probability)

    def dropped(self) -> Tensor:
        """[batch, head, query, key]."""
        numbers = self.query_words[..., None] ^ self.key_words[:, :, None]
        return numbers.mul_(self.multipliers[..., None]) < int(self.probability * 2**32) - 2**31


def _sample(device: torch.device) -> Tensor:
    hashes = hash_heads(0, 2, 2).to(device)[..., None]
    positions = torch.arange(32, dtype=torch.int32, device=device)
    dropout = Dropout.of_queries(0.3, hashes[:2], positions).with_keys(hashes[2], positions)
    return dropout.dropped().cpu()


@cache
def _draws_as_the_host(device: torch.device) -> bool:
    """Products must wrap around, which Ascend's documents do not promise. The host waits."""
    return _sample(device).equal(_sample(torch.device("cpu")))


def check_dropout(device: torch.device) -> None:
    if _device.is_capturing():
        raise ValueError("dropout cannot be captured in a graph, which would repeat its mask")
    if not _draws_as_the_host(device):
        raise ValueError(f"dropout needs int32 arithmetic that wraps around, which {device} lacks")
