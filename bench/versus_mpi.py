"""weft's collectives against three MPIs and the machine's limits:  python bench/versus_mpi.py

Each part launches `weft bench` several times, and takes the median. The options narrow the parts
that compare with MPI.
"""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean, median

import mpis
from mpis import Row
from plots import SIZES, plot_bandwidth
from timing import print_heading, print_row

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv")
LARGE = {label: size for label, size in SIZES.items() if size >= 1 << 20}
LAUNCHES = int(os.environ.get("WEFT_BENCH_LAUNCHES", "3"))
REPEATS = 3
# Most sizes lie between powers of two, because a library is weakest just past its thresholds.
KIB, MIB = 1 << 10, 1 << 20
PAIR_SIZES = (
    16,
    200,
    KIB,
    1536,
    6 * KIB,
    32 * KIB,
    48 * KIB,
    160 * KIB,
    MIB,
    1536 * KIB,
    6 * MIB,
    16 * MIB,
    64 * MIB,
)
CROWDED_SIZES = (KIB, 6 * KIB, 48 * KIB, 160 * KIB, MIB, 6 * MIB)
# The options of `weft bench` for each state of the source buffer.
SOURCES = {"unchanged": (), "rewritten": ("--rewrite",)}


def label(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size / unit:.4g} {name}"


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
        first = by_mpi[self.rival][0]
        self.name = f"{first['operation']} of {label(first['bytes'])}"
        time = middle([row for rows in by_mpi.values() for row in rows], "time_us")
        self.times = {"weft": time} | {
            name: middle(rows, "rival_time_us") for name, rows in by_mpi.items()
        }

    def __str__(self) -> str:
        return f"{microseconds(self.times['weft'])}, **{self.ratio:.2f}x** {self.rival[0]}"


Table = dict[str, list[Cell]]


def microseconds(time: float) -> str:
    return f"{time:.{2 if time < 10 else 1 if time < 100 else 0}f}"


def time_interleaved(names: Iterable[str], ranks: int, *arguments: object) -> Table:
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


def compare(
    chosen: Namespace, names: Sequence[str], ranks: int, sizes: Sequence[int], *more: str
) -> Table:
    """Prints the table of the chosen operations."""
    arguments = [*options(sizes), *more, *chosen.operations]
    table = time_interleaved(names, ranks, *arguments)
    print_heading("Call", *map(label, sizes))
    for operation, row in table.items():
        print_row(operation, *row)
    print()
    return table


def summary(table: Table) -> str:
    cells = [cell for row in table.values() for cell in row]
    worst, mean = (
        min(cells, key=lambda cell: cell.ratio),
        geometric_mean(cell.ratio for cell in cells),
    )
    return (
        f"geometric mean {mean:.2f}x, worst cell {worst.ratio:.2f}x ({worst.name}), "
        f"{sum(cell.ratio < 1 for cell in cells)} of {len(cells)} cells under 1x."
    )


def pairs(chosen: Namespace) -> None:
    """2 ranks: weft's microseconds, and its speed against the fastest MPI (O, M or I)"""
    names, sizes = chosen.mpis or list(mpis.PACKAGES), chosen.sizes or PAIR_SIZES
    print(*(f"{name} {mpis.find(name).version()}" for name in names), sep=", ", end="\n\n")
    for source in chosen.sources:
        table = compare(chosen, names, 2, sizes, *SOURCES[source])
        print(f"Source {source}: {summary(table)}\n", flush=True)
        times = {
            operation: {name: [cell.times[name] for cell in row] for name in row[0].times}
            for operation, row in table.items()
        }
        labels = {label(size): size for size in sizes}
        plot_bandwidth(
            f"versus_mpi_{source}", f"2 ranks, float32, source {source}", times, 3, labels
        )


def shared(chosen: Namespace) -> None:
    """All-reduce in weft_alloc's buffers, likewise"""
    sizes = chosen.sizes or list(LARGE.values())
    arguments = [*options(sizes), "--shared", "all_reduce"]
    print_heading("all_reduce", *map(label, sizes), "Geometric mean")
    for title, more in {"Out of place": [], "In place": ["--in-place"]}.items():
        row = time_interleaved(chosen.mpis or mpis.PACKAGES, 2, *arguments, *more)["all_reduce"]
        print_row(title, *row, f"**{geometric_mean(cell.ratio for cell in row):.2f}x**")


def crowded(chosen: Namespace) -> None:
    """More ranks than cores, from 1 KiB, against the faster of Open MPI and Intel MPI"""
    # MPICH spins without yielding the core, so each of its calls takes milliseconds.
    names = chosen.mpis or [name for name in mpis.PACKAGES if name != "MPICH"]
    sizes = chosen.sizes or CROWDED_SIZES
    cores = len(os.sched_getaffinity(0))
    for ranks in chosen.ranks or (2 * cores, 4 * cores):
        for source in chosen.sources:
            table = compare(chosen, names, ranks, sizes, *SOURCES[source])
            print(f"{ranks} ranks, source {source}: {summary(table)}\n", flush=True)


def halves(_: Namespace) -> None:
    """All-reduce of 16-bit floats: the speed against float32's, for the same bytes"""
    types = ("float16", "bfloat16", "float32")
    rows = alone(*options(SIZES.values()), "--type", ",".join(types), "all_reduce")
    by_type = {name: [each for each in rows if each[0]["type"] == name] for name in types}
    print_heading("Type", *SIZES, "Geometric mean")
    for name in ("bfloat16", "float16"):
        ratios = list(map(median_ratio, by_type["float32"], by_type[name]))
        print_row(name, *(f"{ratio:.2f}x" for ratio in (*ratios, geometric_mean(ratios))))


def limits(_: Namespace) -> None:
    """What the machine allows 2 ranks"""
    all_reduce, flags, _copy, peak = alone(*options([16]), "all_reduce", "limits")
    copies = alone(*options(LARGE.values()), "limits")[1:-1]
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


def level(_: Namespace) -> None:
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


PARTS: dict[str, Callable[[Namespace], None]] = {
    part.__name__: part for part in (limits, pairs, shared, halves, crowded, level)
}


def parse_size(text: str) -> int:
    unit = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}.get(text[-1:], 1)
    return int(float(text.rstrip("KMG")) * unit)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (all)")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--sizes", nargs="+", type=parse_size, help="such as 200 1.5K 6M")
    parser.add_argument("--mpis", nargs="+", choices=mpis.PACKAGES.values())
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--ranks", nargs="+", type=int, help="of the part crowded")
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    chosen.mpis = [name for name, each in mpis.PACKAGES.items() if each in (chosen.mpis or ())]
    return chosen


def main() -> None:
    chosen = parse_arguments()
    for name in chosen.parts or PARTS:
        print(f"\n## {PARTS[name].__doc__}\n", flush=True)
        PARTS[name](chosen)


if __name__ == "__main__":
    main()
