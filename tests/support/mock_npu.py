"""Gives PyTorch an NPU: the simulation of torch_npu in npu/, on the mock of ACL and HCCL.

usage: python mock_npu.py SCRIPT [ARGUMENT...]

WEFT_TEST_CHIP names the chip, and PER_STREAM_QUEUE=1 gives each stream its own task queue. A
process may set both until it first uses the NPU.
"""

import atexit
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mock_cuda import ROOT, run_script

PACKAGES = ROOT / "tests/support/npu"


def _build(folder):
    """The mock and the simulation's C++ half, which takes ten seconds unless ccache has it."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    cached = ["ccache"] if shutil.which("ccache") else []
    common = ["-fPIC", "-pthread", f"-I{ROOT / 'src'}", f"-I{ROOT / 'tests'}"]

    def run(*command):
        subprocess.run([*command, *common], check=True, cwd=folder)

    sources = [*ROOT.glob("tests/npu/mock/*.c"), *ROOT.glob("tests/gpu/mock/common/*.c")]
    options = ["-D_GNU_SOURCE", "-O1", "-fvisibility=hidden"]
    for source in sources:
        run(*cached, "cc", *options, "-c", source, "-o", f"{source.parent.name}-{source.stem}.c.o")
    mock = folder / "libmock_cann.so"
    run("cc", "-shared", "-Wl,-Bsymbolic", *folder.glob("*.c.o"), "-lm", "-o", mock)

    for source in PACKAGES.glob("torch_npu/csrc/*.cpp"):
        options = ["-std=c++20", "-Wall", "-isystem", torch / "include"]
        run(*cached, "c++", *options, "-c", source, "-o", f"{source.name}.o")
    libraries = [mock, f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    run("c++", "-shared", *folder.glob("*.cpp.o"), *libraries, "-o", "libtorch_npu.so")


def prepare():
    """Makes `import torch_npu` work. Child processes that call it too get the same libraries."""
    if not (folder := os.environ.get("WEFT_TEST_MOCK_NPU")):
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="weft-mock-"))
        _build(Path(folder))
    mock = f"{folder}/libmock_cann.so"
    os.environ.update(WEFT_TEST_MOCK_NPU=folder, WEFT_ACL_LIBRARY=mock, WEFT_HCCL_LIBRARY=mock)
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or the real torch_npu would load
    sys.path.insert(1, str(PACKAGES))


def load():
    prepare()
    importlib.import_module("torch_npu")


if __name__ == "__main__":
    load()
    run_script()
