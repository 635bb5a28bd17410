"""Which driver and NCCL weft loads, and what `weft doctor` says of them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mock_cuda
import pytest
from ranks import BIN

import weft


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return mock_cuda.build(tmp_path_factory.mktemp("mock"))


def run(*command, **settings):
    own = ("WEFT_CUDA_LIBRARY", "WEFT_NCCL_LIBRARY", "CUDA_VISIBLE_DEVICES")
    inherited = {name: value for name, value in os.environ.items() if name not in own}
    return subprocess.run(command, env=inherited | settings, capture_output=True, text=True)


def test_doctor_shows_the_driver_the_gpus_and_nccl(mock):
    settings = {"WEFT_CUDA_LIBRARY": mock, "WEFT_NCCL_LIBRARY": mock}
    result = run(BIN / "weft", "doctor", CUDA_VISIBLE_DEVICES="0,1", **settings)
    assert result.returncode == 0
    assert (
        f"CUDA driver       for CUDA 12.8, from {mock}\n"
        "GPU 0             Mock 0, 1.0 GiB\n"
        "GPU 1             Mock 1, 1.0 GiB\n"
        f"NCCL              2.28.9, from {mock}\n"
    ) in result.stdout

    result = run(BIN / "weft", "doctor", CUDA_VISIBLE_DEVICES="", **settings)
    assert result.returncode == 0
    assert "GPUs              none: cuInit failed with CUDA error 100" in result.stdout


def test_doctor_says_that_there_is_no_driver():
    has_driver = (
        run(sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')").returncode == 0
    )
    result = run(BIN / "weft", "doctor")
    assert result.returncode == 0
    assert ("CUDA driver       none: cannot load libcuda.so.1" in result.stdout) != has_driver
    assert ("GPUs              none: there is no driver" in result.stdout) != has_driver


@pytest.mark.parametrize("variable", ["WEFT_CUDA_LIBRARY", "WEFT_NCCL_LIBRARY"])
def test_doctor_names_a_wrong_library(variable):
    result = run(BIN / "weft", "doctor", **{variable: "libmissing.so"})
    assert result.returncode == 1
    assert "cannot load libmissing.so" in result.stdout
    assert f"correct {variable}, or unset it" in result.stdout


def test_the_nccl_that_pip_installed_is_found(mock, tmp_path):
    packages = tmp_path / "lib/python3.10/site-packages"
    (wheel := packages / "nvidia/nccl/lib").mkdir(parents=True)
    shutil.copy(mock, nccl := wheel / "libnccl.so.2")
    shutil.copytree(Path(weft.__file__).parent, packages / "weft")
    (tmp_path / "bin").mkdir()
    command = shutil.copy(BIN / "weft", tmp_path / "bin")

    assert f"NCCL              2.28.9, from {nccl}\n" in run(command, "doctor").stdout
    code = "import weft; weft.nccl_version(); print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-c", code, PYTHONPATH=str(packages)).stdout
    assert {line.split()[-1] for line in maps.splitlines() if "libnccl" in line} == {str(nccl)}
