"""weft over TCP:  python bench/network.py [mpi] [gloo] [overlap] [local]

mpi and gloo compare weft with those libraries on 2 ranks over loopback. overlap runs
bench/slow_link.py on two hosts, and local runs bench/local_send.c. All parts run in network
namespaces of their own, which takes root or user namespaces.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import mpis
from timing import chosen_parts

import weft

SIZES = {
    "16 B": "16",
    "1 KiB": "1K",
    "32 KiB": "32K",
    "1 MiB": "1M",
    "16 MiB": "16M",
    "64 MiB": "64M",
}
CALLS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
OVER_LOOPBACK = {"WEFT_BACKEND": "ucx", "GLOO_SOCKET_IFNAME": "lo"}


def compare_open_mpi() -> None:
    mpi = mpis.find("Open MPI")
    launcher = [mpi.mpiexec, "-n", 2, "--bind-to", "core", "--allow-run-as-root"]
    launcher += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
    launcher += ["--mca", "btl_tcp_if_include", "lo"]
    arguments = ["--rival", mpi.rival, "--sizes", ",".join(SIZES.values()), *CALLS]
    # Two builds of UCX cannot share a process, so weft takes the one that Open MPI links, if any.
    library = mpi.home / "lib/libucp.so.0"
    ucx = {"WEFT_UCX_LIBRARY": str(library)} if library.exists() else {}
    rows = mpis.run_bench(launcher, arguments, OVER_LOOPBACK | ucx)

    print(f"Microseconds for weft and for Open MPI {mpi.version()}, and their ratio:\n")
    print("| Call |", " | ".join(SIZES), "|\n| --- |" + " --: |" * len(SIZES))
    for call in CALLS:
        times = [(row["time_us"], row["rival_time_us"]) for row in rows if row["operation"] == call]
        cells = [f"{ours:.0f} / {theirs:.0f}, **{theirs / ours:.2f}x**" for ours, theirs in times]
        print(f"| {call} |", " | ".join(cells), "|")
    mean = statistics.geometric_mean(row["rival_time_us"] / row["time_us"] for row in rows)
    print(f"\nGeometric mean: **{mean:.2f}x**\n", flush=True)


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
