import json
import os
import subprocess

import pytest
from ranks import BIN

COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
SMALL = [
    "-b",
    "48",
    "-e",
    "48K",
    "-f",
    "1024",
    "--length",
    "101",
    "--kv-heads",
    "2",
    "--repeats",
    "1",
]


def weft(*arguments, **variables):
    return subprocess.run(
        [BIN / "weft", *arguments],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | variables,
    )


@pytest.mark.parametrize("options", [["-n", "1"], ["-n", "3"], ["-n", "2", "--shared", "--full"]])
def test_bench_as_json(options):
    report = json.loads(weft("bench", "--json", *SMALL, *options).stdout)
    assert report["ranks"] == int(options[1])
    assert [(row["operation"], row.get("bytes")) for row in report["results"]] == [
        *((name, size) for name in COLLECTIVES for size in (48, 48 << 10)),
        ("attention_forward", None),
        ("attention_backward", None),
    ]
    assert all(row["wrong"] == 0 and row["time_us"] > 0 for row in report["results"])


def test_bench_as_a_table_under_weft_run():
    lines = weft("run", "-n", "3", BIN / "weft", "bench", "broadcast", *SMALL).stdout.splitlines()
    assert "3 ranks" in lines[0]
    assert [line.split()[:2] for line in lines[2:]] == [
        ["operation", "bytes"],
        ["broadcast", "48"],
        ["broadcast", "49152"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "gossip"], 'no benchmark "gossip"'),
        (["bench", "-b", "2K", "-e", "1K"], "must not pass --max-bytes"),
        (["bench", "-f", "1"], '--factor is "1"'),
        (["bench", "attention", "--kv-heads", "3"], "must divide the 4 heads"),
        (["dance"], 'no command "dance"'),
    ],
)
def test_bad_usage(arguments, message):
    result = weft(*arguments)
    assert result.returncode != 0
    assert message in result.stderr


def test_doctor_on_a_healthy_machine():
    result = weft("doctor", WEFT_ISA="generic")
    assert result.returncode == 0
    for topic in (
        "instruction set   generic",
        "back ends",
        "cores",
        "descriptors",
        "self-test         passed",
    ):
        assert topic in result.stdout


def test_doctor_says_how_to_mend_things():
    result = weft("doctor", WEFT_ISA="mmx")
    assert result.returncode == 1
    assert 'PROBLEM: WEFT_ISA is "mmx"' in result.stdout
    assert "To mend it: unset WEFT_ISA" in result.stdout
    assert "self-test         PROBLEM" in result.stdout
