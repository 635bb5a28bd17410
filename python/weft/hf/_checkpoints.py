"""Resuming from a checkpoint, which is the Trainer's own but for one small file.

A resume skips as many batches as were trained on, so the batches must have the same rows as then.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer_utils import get_last_checkpoint

from weft.hf._ranks import Grid
from weft.hf._step import View
from weft.torch._patching import replacing

_FILE, _FORMAT, _VERSION = "weft.json", "weft-trainer", 1


class _Layout(NamedTuple):
    context_ranks: int
    groups: int


def note_layout(grid: Grid, folder: str) -> None:
    """In each host's folder. Ranks that write one file write the same bytes."""
    layout = _Layout(grid.context.size, grid.data.size)._asdict()
    if grid.context.rank == 0:
        Path(folder, _FILE).write_text(
            json.dumps({"format": _FORMAT, "version": _VERSION} | layout)
        )


def _layout_of(folder: str) -> _Layout:
    """A job without weft saved a random state for each of its data-parallel ranks."""
    if not (path := Path(folder, _FILE)).exists():
        return _Layout(1, max(1, len(list(Path(folder).glob("rng_state_*.pth")))))
    try:
        saved = json.loads(path.read_bytes())
        if (saved["format"], saved["version"]) == (_FORMAT, _VERSION):
            return _Layout(*(max(1, int(saved[name])) for name in _Layout._fields))
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is damaged, or is not of version {_VERSION} of {_FORMAT}")


def check_resume(trainer: Any, grid: Grid, given: object) -> None:
    arguments = trainer.args
    folder = get_last_checkpoint(arguments.output_dir) if given is True else given
    if not folder or arguments.ignore_data_skip:
        return
    state = Path(str(folder), "trainer_state.json")
    # Without a random state nothing tells the ranks, and the Trainer reports a missing state.
    if not state.exists() or not any(state.parent.glob("rng_state*.pth")):
        return
    rows = json.loads(state.read_bytes()).get("train_batch_size") or arguments.train_batch_size
    groups, now = _layout_of(str(folder)).groups, (grid.data.size, arguments.train_batch_size)
    if groups * rows != now[0] * now[1]:
        raise ValueError(
            f"{folder} was trained on {groups} data-parallel groups of {rows} rows, but this job "
            f"has {now[0]} of {now[1]}, and would skip other rows: keep their product, or set "
            "ignore_data_skip"
        )


def load_rng_state(
    trainer: Any, grid: Grid, original: Callable[..., None], checkpoint: str | None
) -> None:
    """The ranks of a group must stay in step, so all load the state of one saved rank."""
    if checkpoint is not None:
        ranks, groups = _layout_of(checkpoint)
        then = {
            "world_size": lambda: ranks * groups,
            "process_index": lambda: grid.data.rank % groups * ranks,
        }
        with replacing(trainer, "args", View(trainer.args, then)):
            original(checkpoint)
