"""Which ACL and HCCL weft loads, which accelerator it chooses, and what `weft doctor` says."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mock_cann
import mock_cuda
import pytest
from ranks import BIN, DEADLINE

OWN = ("WEFT_ACL_", "WEFT_HCCL_", "WEFT_ACCELERATOR", "WEFT_TEST_CHIP", "ASCEND_")
# Takes a stream of device 0, and prints the error or the mock that has made the stream.
CHOICE = """
import ctypes, os, weft
try:
    weft.Stream(0)
except weft.Error as error:
    print(error)
for name in ("CUDA", "ACL"):
    controls = (ctypes.c_int * 16).in_dll(ctypes.CDLL(os.environ[f"WEFT_{name}_LIBRARY"]), "mock")
    if any(controls):
        print(name)
"""


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return mock_cann.build(tmp_path_factory.mktemp("mock"))


@pytest.fixture(scope="module")
def ascend(mock):
    return {"WEFT_ACL_LIBRARY": mock, "WEFT_HCCL_LIBRARY": mock}


@pytest.fixture(scope="module")
def both(ascend, tmp_path_factory):
    cuda = mock_cuda.build(tmp_path_factory.mktemp("mock"))
    gpu = {"WEFT_CUDA_LIBRARY": cuda, "WEFT_NCCL_LIBRARY": cuda, "CUDA_VISIBLE_DEVICES": "0"}
    return ascend | gpu


def run(*command, **settings):
    """Hides any CANN that this machine has."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(OWN)}
    folders = inherited.get("LD_LIBRARY_PATH", "").split(":")
    others = [each for each in folders if not Path(each, "libhccl.so").exists()]
    inherited["LD_LIBRARY_PATH"] = ":".join(others)
    options = {"capture_output": True, "text": True, "timeout": DEADLINE}
    return subprocess.run(command, env=inherited | settings, **options)


def doctor(status, **settings):
    result = run(BIN / "weft", "doctor", **settings)
    assert result.returncode == status
    return result.stdout


def python(code, **settings):
    result = run(sys.executable, "-c", code, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("chip", "family"),
    [
        ("Ascend910B1", "A2"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9391", "A3"),
        ("Ascend950PR_9599", "950"),
    ],
)
def test_doctor_shows_acl_the_npus_and_hccl(mock, ascend, chip, family):
    assert (
        f"ACL               1.17.0, from {mock}\n"
        f"NPUs              2 x {chip} ({family})\n"
        f"HCCL              capability 12 with HcclAlltoAllVC, from {mock}\n"
    ) in doctor(0, WEFT_TEST_CHIP=chip, ASCEND_RT_VISIBLE_DEVICES="0,1", **ascend)


def test_an_old_cann_is_told_from_a_recent_one(mock, tmp_path):
    old = mock_cann.build(tmp_path, is_old=True)
    report = doctor(0, WEFT_ACL_LIBRARY=old, WEFT_HCCL_LIBRARY=old)
    assert f"1.12.0, from {old}, whose streams wait on the host\n" in report
    assert f"capability 5 without HcclAlltoAllVC, from {old}\n" in report
    code = "import weft; print(weft.hccl_version())"
    assert [python(code, WEFT_HCCL_LIBRARY=each) for each in (old, mock)] == ["5", "12"]


def test_doctor_says_that_there_is_no_npu(ascend):
    report = doctor(0)
    assert "ACL               none: cannot load libascendcl.so" in report
    assert "NPUs              none: there is no ACL" in report
    assert "HCCL              none: CANN 8.1 or later is needed: cannot load libhccl.so" in report

    report = doctor(0, ASCEND_RT_VISIBLE_DEVICES="", **ascend)
    assert "NPUs              none: aclrtGetDeviceCount failed with ACL error 207004" in report


@pytest.mark.parametrize("variable", ["WEFT_ACL_LIBRARY", "WEFT_HCCL_LIBRARY"])
@pytest.mark.parametrize(
    ("file", "reason"), [("libmissing.so", "cannot load libmissing.so"), ("libm.so.6", "6 lacks ")]
)
def test_doctor_names_a_wrong_library(variable, file, reason):
    report = doctor(1, **{variable: file})
    assert reason in report and f"correct {variable}, or unset it" in report


def test_npus_without_hccl_are_a_problem(mock):
    assert "source CANN's set_env.sh" in doctor(1, WEFT_ACL_LIBRARY=mock)


def test_acl_has_a_second_name(mock, tmp_path):
    shutil.copy(mock, hccl := tmp_path / "libhccl.so")
    for name in ("libacl_rt.so", "libascendcl.so"):
        shutil.copy(mock, tmp_path / name)
        report = doctor(0, LD_LIBRARY_PATH=str(tmp_path))
        assert f"1.17.0, from {tmp_path / name}\n" in report and f"VC, from {hccl}\n" in report


@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend910ProB", "Ascend310P3"])
def test_a_chip_that_cannot_abort_is_refused(both, chip):
    message = f"the NPU is an {chip}, but must be an A2, an A3 or a 950"
    assert message in doctor(1, WEFT_TEST_CHIP=chip, **both)
    assert message in python(CHOICE, WEFT_TEST_CHIP=chip, WEFT_ACCELERATOR="ascend", **both)


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, "CUDA"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "ACL"),
        ({"WEFT_ACCELERATOR": "ascend"}, "ACL"),
        ({"WEFT_ACCELERATOR": "cuda"}, "CUDA"),
    ],
)
def test_the_setting_chooses_or_else_the_devices(both, settings, outcome):
    assert python(CHOICE, **both | settings) == outcome


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"WEFT_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "CUDA error 100"),
        ({"WEFT_ACCELERATOR": "ascend", "ASCEND_RT_VISIBLE_DEVICES": ""}, "ACL error 207004"),
        ({"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}, "; and no NPU: "),
        ({"WEFT_ACCELERATOR": "tpu"}, 'WEFT_ACCELERATOR is "tpu", but must be cuda or ascend'),
    ],
)
def test_no_other_accelerator_stands_in(both, settings, reason):
    [error] = python(CHOICE, **both | settings).splitlines()
    assert reason in error


def test_doctor_checks_the_choice(both):
    report = doctor(0, WEFT_ACCELERATOR="ascend", **both)
    assert "accelerator       NPUs, as WEFT_ACCELERATOR says" in report
    assert "must be cuda or ascend" in doctor(1, WEFT_ACCELERATOR="tpu", **both)
    report = doctor(1, WEFT_ACCELERATOR="ascend", ASCEND_RT_VISIBLE_DEVICES="", **both)
    assert "chooses NPUs, but there are none" in report


@pytest.mark.parametrize(
    ("first", "settings", "reason"),
    [
        ("weft.Stream(0)", {}, "this process uses GPUs"),
        ("", {"WEFT_ACCELERATOR": "cuda"}, "WEFT_ACCELERATOR chooses GPUs"),
    ],
)
def test_a_process_has_one_kind_of_accelerator(both, first, settings, reason):
    code = f"import weft\n{first}\nweft.Stream.wrap_acl(0, 0)"
    assert reason in run(sys.executable, "-c", code, **both | settings).stderr
