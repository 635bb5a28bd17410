"""Runs PyTorch's CUDA build on the mocks of CUDA and NCCL.

usage: python mock_cuda.py SCRIPT [ARGUMENT...]

Tensors, streams, events, futures, the caching allocator and autograd's device threads are PyTorch's
own. Only the libraries under it are mocks (tests/gpu), and the kernels (mock_kernels.py).
"""

import atexit
import ctypes
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def build(folder):
    """One library is the runtime, the driver and NCCL. PyTorch asks for the driver by its name."""
    library = Path(folder, "libmock_cuda.so")
    sources = [*ROOT.glob("tests/gpu/mock/**/*.c"), *ROOT.glob("tests/gpu/runtime/*.c")]
    paths = [f"-I{ROOT / each}" for each in ("src", "include")]
    options = ["-D_GNU_SOURCE", "-shared", "-fPIC", "-pthread"]
    linker = "-Wl,-Bsymbolic,-soname,libcuda.so.1"
    subprocess.run(["cc", *options, linker, *paths, *sources, "-lm", "-o", library], check=True)
    return str(library)


def load():
    """Child processes that call it too get the same library."""
    assert "torch" not in sys.modules, "PyTorch has already bound the real CUDA runtime"
    if not (path := os.environ.get("WEFT_TEST_MOCK")):
        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="weft-mock-"))
        os.environ["WEFT_TEST_MOCK"] = path = build(folder)
    os.environ.update(WEFT_CUDA_LIBRARY=path, WEFT_NCCL_LIBRARY=path)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    import mock_attention
    import mock_cuda_kernels
    import torch

    # NVML counts the GPUs without starting CUDA. PyTorch applies CUDA_VISIBLE_DEVICES itself.
    torch.cuda._raw_device_count_nvml = lambda: 8
    mock_cuda_kernels.install(library)
    mock_attention.install()


def run_script():
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    load()
    run_script()
