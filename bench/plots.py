"""Plots of bandwidth against size, a panel for each operation."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

SIZES = {
    "16 B": 16,
    "1 KiB": 1 << 10,
    "32 KiB": 32 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "64 MiB": 64 << 20,
}

# By operation and library: microseconds for each size.
Times = Mapping[str, Mapping[str, Sequence[float]]]


def plot_bandwidth(
    name: str, title: str, times: Times, columns: int, labels: Mapping[str, int] = SIZES
) -> None:
    """Writes NAME.png into the folder WEFT_BENCH_OUTPUT, if that is set."""
    folder = os.environ.get("WEFT_BENCH_OUTPUT")
    if folder is None:
        return
    rows, sizes = -(-len(times) // columns), list(labels.values())
    figure = Figure(figsize=(3.3 * columns, 2.7 * rows + 0.4), layout="constrained")
    for index, (operation, libraries) in enumerate(times.items()):
        panel = figure.add_subplot(rows, columns, index + 1, title=operation)
        for library, cells in libraries.items():
            rates = [size / time / 1e3 for size, time in zip(sizes, cells, strict=True)]
            panel.plot(list(labels), rates, marker="o", markersize=3, label=library)
        panel.tick_params(labelsize=7)
        panel.tick_params("x", labelrotation=90 if len(sizes) > len(SIZES) else 0)
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.3)
    figure.axes[0].legend(loc="upper left", fontsize=8)
    figure.suptitle(title)
    figure.supxlabel("A rank's buffer")
    figure.supylabel("GB/s")
    figure.savefig(Path(folder) / f"{name}.png", dpi=90)
