"""The C library's solver, as `include/weft/recompute.h` describes it."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

import weft
from weft import _core
from weft._arguments import integer

NO_PARENT = -1
_LAYOUT = struct.Struct("iiqqqd")


class Node(NamedTuple):
    """A weft_recompute_module."""

    parent: int
    pinned: int
    kept_bytes: int
    boundary_bytes: int
    working_bytes: int
    seconds: float


class Solution(NamedTuple):
    """If nothing fits, `recompute` is None and only `least_budget` counts."""

    recompute: bytes | None
    worst: list[Node]
    peak: int
    held: int
    least_budget: int
    extra_seconds: float
    loss_seconds: float


def solve(
    nodes: Sequence[Node],
    budget: int,
    in_flight: float = 1,
    count_recomputation: bool = False,
    group: weft.Group | None = None,
) -> Solution:
    """With a group it is a collective, for the worst of all ranks' nodes."""
    packed = b"".join(_LAYOUT.pack(*node) for node in nodes)
    handles = () if group is None else (group._handle,)
    flags, worst, plan = _core.recompute_solve(
        packed, budget, in_flight, count_recomputation, *handles
    )
    return Solution(flags, list(map(Node._make, _LAYOUT.iter_unpack(worst))), *plan)


def micro_batches_in_flight(stage: int, stages: int, micro_batches: int, chunks: int = 1) -> float:
    """How many micro-batches a pipeline's `stage` holds at most, with `chunks` virtual stages each.

    It is for schedules that alternate forward and backward passes.
    """
    return _core.recompute_in_flight(
        integer(stage, "stage"),
        integer(stages, "stages"),
        integer(micro_batches, "micro_batches"),
        integer(chunks, "chunks"),
    )
