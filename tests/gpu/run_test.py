"""`make test-gpu` and `make test-npu` tell a pass from a run that showed nothing."""

import importlib.util
import os
import subprocess
import sys
import time

import mock_cann
import pytest
from ranks import DEADLINE, ROOT

_spec = importlib.util.spec_from_file_location("run", ROOT / "tests/gpu/run.py")
run = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(run)


@pytest.mark.parametrize("device", ["GPU", "NPU"])
def test_without_a_device_the_last_line_says_so(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "ASCEND_RT_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        ["make", f"test-{device.lower()}", f"PYTHON={sys.executable}", f"BUILD={tmp_path}"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], **hidden},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
    )
    assert result.returncode != 0 and f"no {device} was found" in result.stdout.splitlines()[-1]
    assert not any(tmp_path.iterdir())


def test_each_rank_needs_an_npu(tmp_path):
    os.rename(mock_cann.build(tmp_path), tmp_path / "libascendcl.so")

    def probe(visible):
        variables = {"LD_LIBRARY_PATH": str(tmp_path), "ASCEND_RT_VISIBLE_DEVICES": visible}
        command = [sys.executable, run.__file__, "--npus", "real", "--probe"]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert result.returncode == bool(result.stdout)
        return result.stdout

    assert probe("") == "no NPU was found: ACL answered with error 207004\n"
    assert probe("0,1") == "the tests need 3 NPUs and found 2: HCCL refuses two ranks on one\n"
    assert probe("0,1,2") == ""


def test_every_test_is_in_a_part():
    for folder, pattern, listed in (
        ("python", "device_{}_test.py", [each.python_tests for each in run.PARTS.values()]),
        ("gpu", "{}_test.c", [each.c_tests for each in run.PARTS.values()]),
    ):
        files = {each.name for each in (ROOT / "tests" / folder).glob(pattern.format("*"))}
        assert files <= {pattern.format(name) for names in listed for name in names}


@pytest.mark.parametrize(
    ("program", "tests", "problem"),
    [
        ("print('7: 3 passed, 0 failed')", 3, ""),
        ("print('3 passed'); print('7: skipped: a (only the mock can make its fault)')", 3, ""),
        ("print('3 passed'); print('skipped: a (it needs more GPUs)')", 3, "skipped a (it needs"),
        ("print('skipped: a (only the mock can make its fault)')", 0, "it ran no test"),
        ("print('no tests ran')", 0, "a program ran no test"),
        ("print('1 failed, 2 passed'); exit(1)", 2, "exit status 1"),
    ],
)
def test_what_counts_as_a_pass(program, tests, problem, tmp_path):
    session = run.Session(tmp_path, 1, True, DEADLINE)
    session.tests = lambda _part: [([sys.executable, "-c", program], {})]
    result = session.run("ddp")
    assert result.tests == tests
    assert result.problem.startswith(problem) and bool(result.problem) == bool(problem)


def test_a_part_that_hangs_is_ended_and_the_next_one_runs(tmp_path):
    session = run.Session(tmp_path, 1, True, DEADLINE)
    scripts, seconds = iter(["sleep 1000", "echo 1 passed"]), iter([0.1, DEADLINE])
    session.tests = lambda _part: [(["sh", "-c", next(scripts)], {})]
    session.deadline = lambda _stage: time.monotonic() + next(seconds)
    assert [each.problem for each in session.run_all(["ddp", "failures"])] == ["out of time", ""]
