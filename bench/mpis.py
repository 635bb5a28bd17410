"""Getting Open MPI, MPICH and Intel MPI, and running `weft bench` with one of them as its rival.

OPENMPI_HOME, MPICH_HOME and INTELMPI_HOME name installations to use. Otherwise the first two come
from conda-forge, and Intel MPI, which exists only for x86-64, from PyPI.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BUILD_FOLDER = ROOT / "build" / "mpi"
WEFT = Path(sys.executable).parent / "weft"
PACKAGES = {"Open MPI": "openmpi", "MPICH": "mpich"}
if platform.machine() == "x86_64":
    PACKAGES["Intel MPI"] = "intelmpi"

Row = dict[str, Any]


def run_bench(
    launcher: Sequence[object], arguments: Sequence[object], variables: Mapping[str, str] = {}
) -> list[Row]:
    """The rows of `weft bench`, which fails if any element was wrong."""
    command = [str(word) for word in (*launcher, WEFT, "bench", "--json", *arguments)]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    rows: list[Row] = json.loads(output)["results"]
    return rows


@dataclass(frozen=True)
class Mpi:
    name: str
    home: Path
    rival: Path  # for `weft bench --rival`

    @property
    def mpiexec(self) -> Path:
        return self.home / "bin" / "mpiexec"

    def version(self) -> str:
        text = subprocess.check_output([self.mpiexec, "--version"], text=True)
        return str(re.findall(r"\d+\.\d+\S*", text)[0])

    def on_this_host(self, ranks: int) -> list[object]:
        """The launcher, with shared memory and a core for each rank if there are enough."""
        crowded = ranks > len(os.sched_getaffinity(0))
        options = ["--bind-to", "none" if crowded else "core"]
        if self.name == "Open MPI":
            options += ["--allow-run-as-root", "--oversubscribe"]
            options += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
        elif self.name == "MPICH":
            options += ["-iface", "lo"]
        else:
            # Intel MPI binds its ranks by default, and finds its tuning files under its root.
            options = ["-iface", "lo", "-genv", "I_MPI_ROOT", str(self.home)]
            options += ["-genv", "I_MPI_FABRICS", "shm"]
            if crowded:
                options += ["-genv", "I_MPI_PIN", "0", "-genv", "I_MPI_WAIT_MODE", "1"]
        return [self.mpiexec, "-n", ranks, *options]

    def time_interleaved(self, ranks: int, *arguments: object) -> list[Row]:
        """Both libraries live in the same processes, and alternate on the same buffers."""
        with tempfile.TemporaryDirectory() as store:
            return run_bench(
                self.on_this_host(ranks),
                ["--rival", self.rival, *arguments],
                {"WEFT_STORE": store, "UCX_NET_DEVICES": "lo"},
            )


def _install(package: str) -> Path:
    variable, home = f"{package.upper()}_HOME", BUILD_FOLDER / package
    if variable in os.environ:
        return Path(os.environ[variable]).resolve()
    if (home / "bin" / "mpiexec").exists():
        return home
    if package == "intelmpi":
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--ignore-installed"]
        subprocess.check_call([*pip, "--prefix", home, "impi-rt", "impi-devel"], stdout=sys.stderr)
    else:
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            sys.exit(f"{package} is needed: install micromamba, or set {variable} to its prefix")
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.check_call(
            [conda, "create", "--yes", "--quiet", "--prefix", home, *channel, package],
            stdout=sys.stderr,
        )
    return home


@cache
def find(name: str) -> Mpi:
    """One of PACKAGES, installed and with its rival library built."""
    home, rival = _install(PACKAGES[name]), BUILD_FOLDER / f"{PACKAGES[name]}.so"
    BUILD_FOLDER.mkdir(parents=True, exist_ok=True)
    # conda-forge's wrappers would look for its own compiler.
    compiler = dict.fromkeys(("OMPI_CC", "MPICH_CC", "I_MPI_CC"), os.environ.get("CC", "cc"))
    flags = ["-O2", "-shared", "-fPIC", "-Iinclude", "-Icli", f"-Wl,-rpath,{home / 'lib'}"]
    subprocess.check_call(
        [home / "bin" / "mpicc", *flags, "bench/mpi_rival.c", "-o", rival],
        cwd=ROOT,
        env=os.environ | compiler | {"I_MPI_ROOT": str(home)},
    )
    return Mpi(name, home, rival)
