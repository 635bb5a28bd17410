"""weft over TCP:  python bench/network.py [mpi] [gloo] [overlap] [local]

mpi and gloo compare weft with those libraries on 2 ranks over loopback, and mpi also times the bare
exchange that bounds a small broadcast. overlap runs bench/slow_link.py on two hosts, and local runs
bench/local_send.c. All parts run in network namespaces of their own, which takes root or user
namespaces.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import mpis
from timing import chosen_parts, print_heading, print_row

import weft

# Open MPI's root waits for its receiver only from 64 KiB on.
EAGER_SIZES = ["16", "1K", "6K", "48K"]
SIZES = [*EAGER_SIZES, "96K", "160K", "384K", "1M", "1536K", "6M", "16M", "64M"]
# A connection's congestion control can hold either library back for a whole launch.
LAUNCHES = int(os.environ.get("WEFT_BENCH_LAUNCHES", "5"))
CALLS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
OVER_LOOPBACK = {"WEFT_BACKEND": "ucx", "GLOO_SOCKET_IFNAME": "lo"}


class Cell(NamedTuple):
    time_us: float
    speed: float  # against the rival

    def __str__(self) -> str:
        return f"{self.time_us:.{1 if self.time_us < 100 else 0}f}, **{self.speed:.2f}x**"


def time_against(
    rival: Path, mpi: mpis.Mpi, sizes: Sequence[str], calls: Sequence[str]
) -> dict[str, list[Cell]]:
    """Each call's medians over the launches."""
    launcher = [mpi.mpiexec, "-n", 2, "--bind-to", "core", "--allow-run-as-root"]
    launcher += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
    launcher += ["--mca", "btl_tcp_if_include", "lo"]
    arguments = ["--rival", rival, "--repeats", 3, "--sizes", ",".join(sizes), *calls]
    # Two builds of UCX cannot share a process, so weft takes the one that Open MPI links, if any.
    library = mpi.home / "lib/libucp.so.0"
    ucx = {"WEFT_UCX_LIBRARY": str(library)} if library.exists() else {}
    launches = [mpis.run_bench(launcher, arguments, OVER_LOOPBACK | ucx) for _ in range(LAUNCHES)]

    table = defaultdict(list)
    for rows in zip(*launches, strict=True):
        speed = median(row["rival_time_us"] / row["time_us"] for row in rows)
        table[rows[0]["operation"]].append(Cell(median(row["time_us"] for row in rows), speed))
    return table


def print_broadcast_bound(mpi: mpis.Mpi, against_mpi: Sequence[Cell]) -> None:
    rival = mpis.BUILD_FOLDER / "tcp.so"
    flags = ["-O2", "-shared", "-fPIC", "-Iinclude", "-Icli"]
    compiler = os.environ.get("CC", "cc")
    subprocess.check_call([compiler, *flags, "bench/tcp_rival.c", "-o", rival], cwd=mpis.ROOT)
    against_bare = time_against(rival, mpi, EAGER_SIZES, ["broadcast"])["broadcast"]
    bounds = [
        Cell(bare.time_us * bare.speed, cell.speed / bare.speed)
        for bare, cell in zip(against_bare, against_mpi, strict=False)
    ]

    print("A checked broadcast needs a message each way. On a bare socket that takes:\n")
    print_heading("Broadcast", *EAGER_SIZES)
    print_row("The bare exchange, against Open MPI", *bounds)
    print_row("weft, against the bare exchange", *against_bare)
    print(flush=True)


def compare_open_mpi() -> None:
    mpi = mpis.find("Open MPI")
    table = time_against(mpi.rival, mpi, SIZES, CALLS)

    print(f"weft's microseconds, and its speed against Open MPI {mpi.version()}:\n")
    print_heading("Call", *SIZES)
    for call in CALLS:
        print_row(call, *table[call])
    mean = geometric_mean(cell.speed for row in table.values() for cell in row)
    print(f"\nGeometric mean: **{mean:.2f}x**\n", flush=True)
    print_broadcast_bound(mpi, table["broadcast"])


def compare_gloo() -> None:
    print("Through PyTorch, microseconds for weft and for Gloo, and their ratio:\n", flush=True)
    command = [mpis.WEFT, "run", "-n", "2", sys.executable, mpis.ROOT / "bench/collectives.py"]
    subprocess.check_call([str(word) for word in command], env=os.environ | OVER_LOOPBACK)
    print(flush=True)


def time_overlap() -> None:
    """Each host gets one core, which its rank's network threads share with its computing."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}
    cores = sorted(os.sched_getaffinity(0))
    script = [sys.executable, str(mpis.ROOT / "bench/slow_link.py")]
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"host{rank}", "taskset", "-c", str(cores[-rank]), *script],
            env=os.environ | job | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    if [rank.wait() for rank in ranks] != [0, 0]:
        sys.exit("a rank of slow_link.py failed")


def time_local_send() -> None:
    """The second host gets a boot id of its own, or its rank would count as sharing the cores."""
    package = Path(weft.__file__).parent
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29501"}
    with tempfile.TemporaryDirectory() as folder:
        program, boot_id = Path(folder, "local_send"), Path(folder, "boot_id")
        boot_id.write_text(f"{uuid.uuid4()}\n")
        flags = ["-O2", "-D_GNU_SOURCE", f"-I{package / 'include'}", f"-L{package / 'lib'}"]
        flags += [f"-Wl,-rpath,{package / 'lib'}", "-lweft"]
        source = mpis.ROOT / "bench/local_send.c"
        subprocess.check_call([os.environ.get("CC", "cc"), source, "-o", program, *flags])
        mount = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$1"'
        hosts = [["host0"], ["host0"], ["host1", "sh", "-c", mount, str(boot_id)]]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", *host, program], env=os.environ | job | {"RANK": str(rank)}
            )
            for rank, host in enumerate(hosts)
        ]
        if [rank.wait() for rank in ranks] != [0, 0, 0]:
            sys.exit("a rank of local_send.c failed")


PARTS = {
    "mpi": compare_open_mpi,
    "gloo": compare_gloo,
    "overlap": time_overlap,
    "local": time_local_send,
}


def main() -> None:
    chosen = chosen_parts(PARTS)
    if "WEFT_TEST_NAMESPACES" not in os.environ:
        if "mpi" in chosen:
            mpis.find("Open MPI")  # while there is still a way out, to download it
        namespaces = str(mpis.ROOT / "tests/support/namespaces.sh")
        os.execv(namespaces, [namespaces, "2", sys.executable, __file__, *chosen])
    for part in chosen:
        PARTS[part]()


if __name__ == "__main__":
    main()
