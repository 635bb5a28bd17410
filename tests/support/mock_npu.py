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

import mock_cann
from mock_cuda import ROOT, run_script

PACKAGES = ROOT / "tests/support/npu"


def _build(folder):
    """The mock and the simulation's C++ half, which takes ten seconds unless ccache has it."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    compiler = [*(["ccache"] if shutil.which("ccache") else []), "c++", "-fPIC", "-pthread"]
    paths = [f"-I{ROOT / 'src'}", f"-I{ROOT / 'tests'}", "-isystem", torch / "include"]
    for source in PACKAGES.glob("torch_npu/csrc/*.cpp"):
        command = [*compiler, "-std=c++20", "-Wall", *paths, "-c", source]
        subprocess.run(command, check=True, cwd=folder)
    libraries = [mock_cann.build(folder), f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    command = [*compiler, "-shared", *folder.glob("*.o"), *libraries, "-o", "libtorch_npu.so"]
    subprocess.run(command, check=True, cwd=folder)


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
