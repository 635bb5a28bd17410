"""Selects the tests of a run, and reports those that it skipped."""

import importlib
import os
import sys
from pathlib import Path

import pytest

# Idle OpenMP threads would spin, and take the cores from other ranks.
os.environ["OMP_WAIT_POLICY"] = "passive"

# torch.compile imports these on first use, which would cost each rank over a second.
COMPILER = (
    "torch._dynamo.backends.common",
    "torch._inductor.pattern_matcher",
    "torch._inductor.debug",
)


def _needs_device(path):
    return Path(path).name.startswith("device_")


def _has_device():
    return "WEFT_TEST_GPUS" in os.environ or "WEFT_TEST_NPUS" in os.environ


def pytest_configure(config):
    """A mock device must be there before PyTorch, and for the whole process. So the files named
    device_* run apart from the others: with WEFT_TEST_GPUS or WEFT_TEST_NPUS set to mock or real,
    or on the mock GPU when nothing else is named."""
    if all(map(_needs_device, config.args)) and not _has_device():
        os.environ["WEFT_TEST_GPUS"] = "mock"
    if "WEFT_TEST_GPUS" in os.environ:
        # Otherwise is_available() starts CUDA, after which no fork of this process can use it.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if "WEFT_TEST_NPUS" in os.environ:
        os.environ["PYTORCH_HAL_BASED_NPU_CHECK"] = "1"  # likewise
    for variable, mock in (("WEFT_TEST_GPUS", "mock_cuda"), ("WEFT_TEST_NPUS", "mock_npu")):
        if os.environ.get(variable, "real") != "real":
            importlib.import_module(mock).load()


def pytest_ignore_collect(collection_path):
    return (_needs_device(collection_path) and not _has_device()) or None


@pytest.fixture
def open_gpu():
    """A rank calls it with its number, and gets its gpus.Gpu, which may be an NPU."""
    if not _has_device():
        pytest.fail("name only files that begin with device_, or use `make test-gpu GPUS=mock`")
    return importlib.import_module("gpus").Gpu


def _is_wanted(item):
    if item.get_closest_marker("full") and "WEFT_TEST_FULL" not in os.environ:
        return False
    only_on = item.get_closest_marker("only_on")
    return not only_on or only_on.args == ("npu" if "WEFT_TEST_NPUS" in os.environ else "cuda",)


def pytest_collection_modifyitems(config, items):
    """Tests marked `full` run only with WEFT_TEST_FULL set, and `only_on` only on that device."""
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)


def pytest_collection_finish():
    if "torch" in sys.modules:
        importlib.import_module("new_names")
    if "torch._dynamo" in sys.modules:
        for name in COMPILER:
            importlib.import_module(name)


def pytest_terminal_summary(terminalreporter):
    """In the words of the C tests. CI fails unless .ci/allowed-skips lists the line."""
    for outcome in ("skipped", "xfailed", "xpassed"):
        for report in terminalreporter.stats.get(outcome, []):
            reason = report.longrepr[2] if outcome == "skipped" else f"xfail: {report.wasxfail}"
            terminalreporter.write_line(f"skipped: {report.nodeid} ({reason})")
