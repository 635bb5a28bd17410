"""Checking that the ranks of a context group split the same batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import weft
from weft.torch._tensors import all_gather_ints

# For a result of `cp.shard`, the digest of the whole.
_sources = WeakTensorKeyDictionary()


def digest(tensor: Tensor) -> Tensor:
    """A digest of a tensor's elements and their order, as one int64 on its device."""
    if tensor.is_floating_point():
        tensor = tensor.detach().float().view(torch.int32)
    weights = torch.arange(1, tensor.numel() + 1, device=tensor.device) * 0x5851F42D4C957F2D
    weights = (weights ^ (weights >> 31)) | 1
    return ((tensor.flatten().long() + 0x14057B7EF767814F) * weights).sum()


def note_source(shard: Tensor, whole: Tensor) -> None:
    """Only token ids and labels count: the ranks may round the same floats differently."""
    if whole.dtype in (torch.int32, torch.int64) and whole.ndim <= 2 and whole not in _sources:
        _sources[shard] = digest(whole)


def source_of(values: Iterable[object]) -> int:
    """A digest of the tensors that any of `values` were sharded from, or 0."""
    digests = [_sources[each] for each in values if isinstance(each, Tensor) and each in _sources]
    return hash(tuple(map(int, digests))) if digests else 0


def check_same(operation: str, what: str, digests: list[int]) -> None:
    """Takes the ranks' digests, of which 0 means unknown."""
    known = {digest: rank for rank, digest in reversed(list(enumerate(digests))) if digest}
    if len(known) > 1:
        first, second, *_ = sorted(known.values())
        raise weft.MismatchError(
            f"{operation}: the ranks differ in the batch: rank {first} and rank {second} have "
            f"other {what}, but the ranks of a context group must all split the same batch. Give "
            "the sampler the data-parallel rank, and a generator of its own with one seed"
        )


def compare(operation: str, group: weft.Group, named: Mapping[str, Tensor | None]) -> None:
    """A collective that fails unless the ranks have the same whole tensors."""
    with group._refusing(operation):
        digests = [
            1 if each is None else hash((*each.shape, int(digest(each)))) for each in named.values()
        ]
    for name, of_ranks in zip(named, all_gather_ints(group, digests), strict=True):
        check_same(operation, name, of_ranks)
