"""Small calls through torch.distributed:  weft run -n 2 python bench/small_calls.py

A row has the microseconds of a call of 16 B on weft, blocking and then asynchronous with its wait,
and blocking on Gloo. Arguments select the calls.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from collectives import REPEATS, SAMPLE_SECONDS, calls_for
from timing import chosen_parts, print_heading, print_row, start_with_gloo, time_interleaved

BYTES = 16


def round_trip(data: torch.Tensor, rank: int, group: dist.ProcessGroup, async_op: bool) -> Any:
    """Between each even rank and the next."""
    steps: Any = (dist.isend, dist.irecv) if async_op else (dist.send, dist.recv)
    work = steps[rank % 2](data, rank ^ 1, group)
    if async_op:
        work.wait()
    return steps[1 - rank % 2](data, rank ^ 1, group)


def small_calls() -> dict[str, Callable[..., Any]]:
    calls = {name: call for name, (call, _) in calls_for(BYTES).items()}
    data = torch.zeros(BYTES, dtype=torch.uint8)
    return calls | {
        "barrier": dist.barrier,
        "send_recv": partial(round_trip, data, dist.get_rank()),
    }


def compare(call: Callable[..., Any], groups: dict[str, dist.ProcessGroup]) -> list[float]:
    ours, gloos = groups.values()
    rivals = {
        "blocking": lambda: call(group=ours, async_op=False),
        "asynchronous": lambda: call(group=ours, async_op=True).wait(),
        "Gloo": lambda: call(group=gloos, async_op=False),
    }
    return [time * 1e6 for time in time_interleaved(rivals, REPEATS, SAMPLE_SECONDS).values()]


def main() -> None:
    groups = start_with_gloo()
    calls = small_calls()
    print_heading("Call", "Blocking", "Asynchronous", "In blocking calls", "Gloo", "Against Gloo")
    for name in chosen_parts(calls):
        blocking, asynchronous, gloos = compare(calls[name], groups)
        print_row(
            name,
            f"{blocking:.1f}",
            f"{asynchronous:.1f}",
            f"**{asynchronous / blocking:.2f}**",
            f"{gloos:.0f}",
            f"**{gloos / blocking:.1f}x**",
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
