"""Thousands of ranks on this host: how long a job takes, what it holds, and `weft status` on it."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import weft

ROOT = Path(__file__).resolve().parent.parent
WEFT = Path(sys.executable).parent / "weft"
SIZES = (64, 256, 1024, 2048, 4096)
RUNS = 3


def build(source: Path, folder: str) -> Path:
    library, program = Path(weft.__file__).parent / "lib", Path(folder) / source.stem
    linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-lweft"]
    subprocess.check_call(["cc", "-O2", f"-I{ROOT / 'include'}", source, "-o", program, *linking])
    return program


def time_job(program: Path, ranks: int) -> float:
    start = time.perf_counter()
    output = subprocess.check_output([WEFT, "run", "-n", str(ranks), program], text=True)
    seconds = time.perf_counter() - start
    assert output.count(f"there are {ranks} ranks") == ranks
    return seconds


def kibibytes(path: Path, field: str) -> int:
    return int(path.read_text().partition(f"\n{field}:")[2].split()[0])


def inspect_stalled_job(program: Path, ranks: int) -> tuple[float, int, int]:
    """The seconds of `weft status`, and a waiting rank's KiB and descriptors."""
    command: list[str | Path] = [WEFT, "run", "-n", str(ranks), program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout
        job.stdout.readline()
        time.sleep(1)
        start = time.perf_counter()
        answer = json.loads(subprocess.check_output([WEFT, "status", "--json", str(job.pid)]))
        seconds = time.perf_counter() - start
        assert answer["groups"][0]["waiting_for"] == [0]
        process = Path(f"/proc/{answer['ranks'][ranks // 2]['pid']}")
        memory = kibibytes(process / "smaps_rollup", "Pss") + kibibytes(process / "status", "VmPTE")
        descriptors = len(os.listdir(process / "fd"))
    assert job.returncode == 0
    return seconds, memory, descriptors


def main() -> None:
    print("| Ranks | The whole job, s | A rank's KiB | Its descriptors | `weft status`, s |")
    print("|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        example = build(ROOT / "examples/all_reduce.c", folder)
        stalling = build(ROOT / "bench/stalled_job.c", folder)
        for ranks in SIZES:
            job = statistics.median(time_job(example, ranks) for _ in range(RUNS))
            status, memory, descriptors = inspect_stalled_job(stalling, ranks)
            print(
                f"| {ranks:,} | {job:.2f} | {memory} | {descriptors} | {status:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
