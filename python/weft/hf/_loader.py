"""Data loaders that give the ranks of a context group the same rows.

Every group goes through the batches of one process, and takes its own rows of each. So the order,
the length and a resume are that process's, and a short last batch repeats no row.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import data_loader
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from transformers.trainer_pt_utils import find_batch_size

import weft
from weft.hf._ranks import Grid

_SHORT = "weft_short_batch"


@dataclass(frozen=True)
class ShortBatch:
    """A last batch. A group without rows gets one of another's, which must count for nothing."""

    own_rows: int
    all_rows: int


def short_batch(batch: Mapping[str, Any]) -> ShortBatch | None:
    short: ShortBatch | None = batch.get(_SHORT)
    return short


def has_rows(batch: Mapping[str, Any]) -> bool:
    return (short := short_batch(batch)) is None or short.own_rows > 0


def unmarked(batch: Any) -> Any:
    """A copy, since a step may take keys out of it."""
    batch = copy.copy(batch)
    batch.pop(_SHORT, None)
    return batch


def note_last_rows(accelerator: Any, grid: Grid, batch: Mapping[str, Any]) -> None:
    """An evaluation weighs its last batch by them, and a stream has no length to tell."""
    loader = accelerator.gradient_state.active_dataloader
    if loader is not None and loader.end_of_dataloader and loader.remainder < 0:
        short = short_batch(batch)
        loader.remainder = (
            short.all_rows if short else (find_batch_size(batch) or 0) * grid.data.size
        )


@dataclass(frozen=True)
class _Share:
    group: int
    groups: int
    rows: int  # of a group

    def indices(self, count: int) -> range:
        return range(count)[self.group * self.rows :][: self.rows]

    def collate(self, collate: Callable[..., Any], examples: Sequence[Any]) -> Any:
        own = self.indices(len(examples))
        batch = collate([examples[i] for i in own or [0]])
        if len(examples) < self.groups * self.rows and isinstance(batch, Mapping):
            batch[_SHORT] = ShortBatch(len(own), len(examples))  # type: ignore[index]
        return batch


class _OwnRows:
    """A data set that reads only the examples of a batch that this group collates."""

    def __init__(self, dataset: Any, share: _Share) -> None:
        self._dataset, self._share = dataset, share

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        own = self._share.indices(len(indices)) or range(1)
        wanted, read_all = (
            indices[own.start : own.stop],
            getattr(self._dataset, "__getitems__", None),
        )
        examples = read_all(wanted) if read_all else [self._dataset[i] for i in wanted]
        return [*[None] * own.start, *examples, *[None] * (len(indices) - own.stop)]


def _refuse(reason: str) -> weft.Error:
    return weft.InvalidArgumentError(f"parallelize: {reason}")


def _check_unsharded(loader: Any) -> None:
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    for each in samplers:
        if getattr(each, "num_replicas", 1) > 1:
            raise _refuse(
                f"a data loader's {type(each).__name__} gives each rank other rows, but a context "
                "group must share them: use a plain sampler, and accelerator.prepare the loader"
            )


def check_loader(grid: Grid, loader: Any) -> None:
    """Of a subclass that makes its own."""
    if isinstance(loader, DataLoader):
        _check_unsharded(loader)
    if getattr(loader, "_weft_grid", None) is not grid and (
        grid.data.size > 1 or getattr(loader, "_is_accelerate_prepared", False)
    ):
        raise _refuse(
            "a data loader does not give each context group its own rows: pass it through "
            "accelerator.prepare after parallelize"
        )


def _with_shares(loader: DataLoader[Any], grid: Grid, is_split: bool) -> None:
    groups, given = grid.data.size, loader.batch_size or 1
    if is_split and given % groups:
        raise _refuse(
            f"split_batches is set and the batch has {given} rows, but those must divide among "
            f"the {groups} data-parallel groups"
        )
    share = _Share(grid.data.rank, groups, given // groups if is_split else given)
    rows = groups * share.rows
    vars(loader).update(batch_size=rows)
    vars(loader).update(collate_fn=functools.partial(share.collate, loader.collate_fn))
    if not isinstance(loader.dataset, IterableDataset):
        vars(loader).update(batch_sampler=BatchSampler(loader.sampler, rows, loader.drop_last))
        vars(loader).update(dataset=_OwnRows(loader.dataset, share))


def prepare_data_loader(
    accelerator: Any, grid: Grid, loader: Any, device_placement: bool | None = None, **_: Any
) -> Any:
    """In the place of the accelerator's method."""
    if getattr(loader, "_is_accelerate_prepared", False):
        return loader
    _check_unsharded(loader)
    loader, seed = copy.copy(loader), loader.worker_init_fn
    if isinstance(seed, functools.partial) and "rank" in seed.keywords:
        # A stream may be shuffled by its worker's seed, and all groups must find one order.
        rank = 0 if isinstance(loader.dataset, IterableDataset) else grid.data.rank
        loader.worker_init_fn = functools.partial(seed, rank=rank)
    # A batch sampler of the user's has no rows to multiply, so its batches are dealt out.
    deals = loader.batch_size is None
    if grid.data.size > 1 and not deals:
        _with_shares(loader, grid, accelerator.split_batches)
    prepared = data_loader.prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=grid.data.size if deals else 1,
        process_index=grid.data.rank if deals else 0,
        split_batches=deals and accelerator.split_batches,
        put_on_device=accelerator.device_placement
        if device_placement is None
        else device_placement,
        rng_types=accelerator.rng_types.copy(),
        dispatch_batches=False,
        use_seedable_sampler=accelerator.use_seedable_sampler,
        data_seed=accelerator.dataloader_config.data_seed,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )
    prepared._weft_grid = grid
    accelerator._dataloaders.append(prepared)
    return prepared
