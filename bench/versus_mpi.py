"""weft's collectives against Open MPI, MPICH and the machine's limits:  python bench/versus_mpi.py

Arguments select the parts. Each launches `weft bench` several times, and takes the median.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, median

import mpis
from mpis import Row
from plots import SIZES, plot_bandwidth
from timing import chosen_parts, print_heading, print_row

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv")
LARGE = {label: size for label, size in SIZES.items() if size >= 1 << 20}
LAUNCHES = int(os.environ.get("WEFT_BENCH_LAUNCHES", "5"))
REPEATS = 5


def options(sizes: Iterable[int]) -> list[object]:
    return ["--sizes", ",".join(map(str, sizes)), "--repeats", REPEATS]


def alone(*arguments: object) -> list[list[Row]]:
    """Each row of a run of weft on 2 ranks, as every launch gave it."""
    launches = [mpis.run_bench([], arguments) for _ in range(LAUNCHES)]
    return [list(rows) for rows in zip(*launches, strict=True)]


def middle(rows: Sequence[Row], field: str) -> float:
    return float(median(row[field] for row in rows))


def median_ratio(above: Sequence[Row], below: Sequence[Row], field: str = "time_us") -> float:
    """Of figures from one launch, because the machine changes from one launch to the next."""
    return float(median(a[field] / b["time_us"] for a, b in zip(above, below, strict=True)))


class Cell:
    """One operation and size, against the MPI that did best in it."""

    def __init__(self, by_mpi: dict[str, list[Row]]) -> None:
        ratios = {name: median_ratio(rows, rows, "rival_time_us") for name, rows in by_mpi.items()}
        self.rival = min(ratios, key=ratios.__getitem__)
        self.ratio = ratios[self.rival]
        time = middle([row for rows in by_mpi.values() for row in rows], "time_us")
        self.times = {"weft": time} | {
            name: middle(rows, "rival_time_us") for name, rows in by_mpi.items()
        }

    def __str__(self) -> str:
        return f"{microseconds(self.times['weft'])}, **{self.ratio:.2f}x** {self.rival[0]}"


def microseconds(time: float) -> str:
    return f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"


def time_interleaved(names: Iterable[str], ranks: int, *arguments: object) -> dict[str, list[Cell]]:
    """The cells of each operation. The MPIs alternate, launch by launch."""
    launches: dict[str, list[list[Row]]] = {name: [] for name in names}
    for _ in range(LAUNCHES):
        for name, done in launches.items():
            done.append(mpis.find(name).time_interleaved(ranks, *arguments))
    cells = defaultdict(list)
    for index, row in enumerate(next(iter(launches.values()))[0]):
        by_mpi = {name: [rows[index] for rows in done] for name, done in launches.items()}
        cells[row["operation"]].append(Cell(by_mpi))
    return cells


def print_comparison(cells: dict[str, list[Cell]], labels: Iterable[str]) -> None:
    print_heading("Call", *labels)
    for operation, row in cells.items():
        print_row(operation, *row)
    ratios = [cell.ratio for row in cells.values() for cell in row]
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x, worst cell {min(ratios):.2f}x.")


def pairs() -> None:
    """2 ranks: weft's microseconds, and its speed against the faster MPI (O or M)"""
    print(*(f"{name} {mpis.find(name).version()}" for name in mpis.PACKAGES), sep=", ", end="\n\n")
    cells = time_interleaved(mpis.PACKAGES, 2, *options(SIZES.values()), *OPERATIONS)
    print_comparison(cells, SIZES)
    times = {
        operation: {name: [cell.times[name] for cell in row] for name in row[0].times}
        for operation, row in cells.items()
    }
    plot_bandwidth("versus_mpi", "2 ranks, float32", times, columns=3)


def shared() -> None:
    """All-reduce in weft_alloc's buffers, likewise"""
    arguments = [*options(LARGE.values()), "--shared", "all_reduce"]
    print_heading("all_reduce", *LARGE, "Geometric mean")
    for title, more in {"Out of place": [], "In place": ["--in-place"]}.items():
        row = time_interleaved(mpis.PACKAGES, 2, *arguments, *more)["all_reduce"]
        print_row(title, *row, f"**{geometric_mean(cell.ratio for cell in row):.2f}x**")


def crowded() -> None:
    """More ranks than cores, against Open MPI"""
    for ranks in (factor * len(os.sched_getaffinity(0)) for factor in (2, 4)):
        print(f"{ranks} ranks\n")
        print_comparison(
            time_interleaved(["Open MPI"], ranks, *options(SIZES.values()), *OPERATIONS), SIZES
        )
        print()


def halves() -> None:
    """All-reduce of 16-bit floats: the speed against float32's, for the same bytes"""
    types = ("float16", "bfloat16", "float32")
    rows = alone(*options(SIZES.values()), "--type", ",".join(types), "all_reduce")
    by_type = {name: [each for each in rows if each[0]["type"] == name] for name in types}
    print_heading("Type", *SIZES, "Geometric mean")
    for name in ("bfloat16", "float16"):
        ratios = list(map(median_ratio, by_type["float32"], by_type[name]))
        print_row(name, *(f"{ratio:.2f}x" for ratio in (*ratios, geometric_mean(ratios))))


def limits() -> None:
    """What the machine allows 2 ranks"""
    all_reduce, flags, _, peak = alone(*options([16]), "all_reduce", "limits")
    _, *copies, _ = alone(*options(LARGE.values()), "limits")
    print_heading("Limit", "Median", "Least", "Most")
    for title, rows, field, digits in (
        ("Flag exchange (µs)", flags, "time_us", 3),
        *(
            (f"memcpy of {label}, both at once (GB/s a core)", rows, "gb_s", 1)
            for label, rows in zip(LARGE, copies, strict=True)
        ),
        ("Multiply-add, both at once (GFLOP/s a core)", peak, "gflop_s", 0),
    ):
        values = [row[field] for row in rows]
        print_row(title, *(f"{pick(values):.{digits}f}" for pick in (median, min, max)))
    print(f"\nAn all-reduce of 16 B takes {median_ratio(all_reduce, flags):.2f} flag exchanges.")


def level() -> None:
    """From 64 MiB to 640 MiB"""
    sizes = (64 << 20, 640 << 20)
    print_heading("Call", "GB/s at 64 MiB", "At 640 MiB", "Time a byte", "Other memory (MiB)")
    for operation in OPERATIONS:
        small, large = both = alone(*options(sizes), "--repeats", 3, operation)
        # The benchmark touches all of both buffers, except where one of them is a single block.
        buffers = 1.5 if operation in ("all_gather", "reduce_scatter") else 2
        others = [
            (middle(rows, "peak_resident_bytes") - buffers * size) / 2**20
            for rows, size in zip(both, sizes, strict=True)
        ]
        print_row(
            operation,
            *(f"{middle(rows, 'algorithm_gb_s'):.1f}" for rows in both),
            f"{median_ratio(large, small) * sizes[0] / sizes[1]:.2f}x",
            " and ".join(f"{each:.1f}" for each in others),
        )


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (limits, pairs, shared, halves, crowded, level)
}


def main() -> None:
    for name in chosen_parts(PARTS):
        print(f"\n## {PARTS[name].__doc__}\n", flush=True)
        PARTS[name]()


if __name__ == "__main__":
    main()
