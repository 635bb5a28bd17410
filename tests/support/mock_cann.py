"""Builds the mock of ACL and HCCL, which is one library."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def build(folder, is_old=False):
    library = Path(folder, "libmock_cann_old.so" if is_old else "libmock_cann.so")
    sources = [*ROOT.glob("tests/npu/mock/*.c"), *ROOT.glob("tests/gpu/mock/common/*.c")]
    paths = [f"-I{ROOT / each}" for each in ("src", "tests")]
    macros = ["-D_GNU_SOURCE", f"-DMOCK_IS_OLD={int(is_old)}"]
    options = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-Bsymbolic"]
    subprocess.run(["cc", *options, *macros, *paths, *sources, "-lm", "-o", library], check=True)
    return str(library)
