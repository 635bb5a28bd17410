"""Reading a budget, and finding how much memory is free."""

import re

import numpy as np
import pytest
import torch

from weft.torch._recompute import budget


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("2GiB", 2 << 30),
        ("1.5 GB", 1_500_000_000),
        (" .5mib\n", 1 << 19),
        ("4.35 MB", 4_350_000),
        ("2\N{NO-BREAK SPACE}kB", 2000),
        ("123", 123),
        ("2e9", 2 * 10**9),
        (np.int64(7), 7),
        (2.5e3, 2500),
        (float("inf"), 2**53),
        ("Auto", None),
    ],
)
def test_budgets(text, want):
    assert budget.parse_budget(text) == want


@pytest.mark.parametrize(
    "text", ["", "2G", "1,5 GB", "-1GiB", "GiB", "50%", -1, np.nan, True, None]
)
def test_bad_budgets(text):
    with pytest.raises(ValueError, match=re.escape(f"budget is {text!r}")):
        budget.parse_budget(text)


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({}, 4096_000),
        (
            {
                "proc/self/cgroup": "0::/pod/job\n",
                "sys/fs/cgroup/pod/job/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": "9000\n",
                "sys/fs/cgroup/pod/memory.current": "5000\n",
                "sys/fs/cgroup/pod/memory.stat": "active_file 7\ninactive_file 1000\n",
            },
            2500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/unseen\n0::/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
            },
            3000,
        ),
    ],
)
def test_free_memory_of_a_container(tmp_path, files, want):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8000 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert budget.free_bytes(torch.device("cpu"), 2, tmp_path) == want
