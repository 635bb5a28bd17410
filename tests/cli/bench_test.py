import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from ranks import BIN, DEADLINE, ROOT

COLLECTIVES = [
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"),
    *("reduce", "gather", "scatter"),
]
SMALL = ["--length", "101", "--kv-heads", "2", "--repeats", "1"]
SMALL += ["-b", "48", "-e", "48K", "-f", "1024"]


def weft(*arguments, **variables):
    return subprocess.run(
        [BIN / "weft", *arguments],
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        env=os.environ | variables,
    )


def output(*arguments, status=0):
    result = weft(*arguments)
    assert result.returncode == status, result.stderr
    return result.stdout


@pytest.mark.parametrize("options", [["-n", "1"], ["-n", "3"], ["-n", "2", "--shared", "--full"]])
def test_bench_as_json(options):
    report = json.loads(output("bench", "--json", *SMALL, *options))
    assert report["ranks"] == int(options[1])
    assert [(row["operation"], row.get("bytes")) for row in report["results"]] == [
        *((name, size) for name in COLLECTIVES for size in (48, 48 << 10)),
        ("attention_forward", None),
        ("attention_backward", None),
    ]
    assert all(row["wrong"] == 0 and row["time_us"] > 0 for row in report["results"])


def results(*arguments, status=0):
    return json.loads(output(*arguments, "--json", "--repeats", "1", status=status))["results"]


def test_types_and_sizes_in_place():
    types = {"int8": 1, "uint64": 8, "float16": 2, "bfloat16": 2, "float64": 8}
    options = ["-n", "5", "--in-place", "--sizes", "8,40K", "-d", ",".join(types)]
    rows = results("bench", "all_reduce", *options)
    assert [(row["bytes"], row["type"], row["count"], row["wrong"]) for row in rows] == [
        (size, name, size // width, 0) for size in (8, 40 << 10) for name, width in types.items()
    ]
    assert rows[-1]["bus_gb_s"] == pytest.approx(rows[-1]["algorithm_gb_s"] * 8 / 5, abs=1e-3)


def test_limits():
    rows = results("bench", "limits", "--sizes", "1M")
    assert [row["operation"] for row in rows] == ["flag_exchange", "copy", "multiply_add"]
    assert rows[1]["gb_s"] == pytest.approx(2**20 / rows[1]["time_us"] / 1e3, rel=1e-2, abs=1e-3)


def test_the_peak_of_bfloat16_needs_its_instructions():
    has_them = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    *_, peak = results("bench", "limits", "--sizes", "16", "-d", "bfloat16")
    assert peak["operation"] == ("bfloat16_dot" if has_them else "multiply_add")


def bench_with_rival(name, folder):
    rival = folder / "rival.so"
    source = ROOT / f"tests/cli/{name}_rival.c"
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-I{ROOT}/include", source, "-o", rival])
    return ["run", "-n", "2", BIN / "weft", "bench", "--rival", rival]


def test_rewrite_gives_every_call_a_fresh_source(tmp_path):
    command = [*bench_with_rival("spoiling", tmp_path), "--sizes", "200,48K,160K", "--in-place"]
    assert "the source is stale" in weft(*command, "all_gather").stderr

    rows = results(*command, "--rewrite", "all_reduce", "all_gather", "broadcast", status=1)
    assert [row["wrong"] for row in rows] == [0] * 9


def test_a_rivals_wrong_results_and_failures_are_reported(tmp_path):
    command = [*bench_with_rival("idle", tmp_path), "--sizes", "8K"]

    rows = results(*command, "all_to_all", "broadcast", status=1)
    assert [(row["wrong"], row["rival_wrong"]) for row in rows] == [(0, 4096), (0, 2048)]
    for name, message in (("gather", "2048 elements were wrong"), ("scatter", "has no scatter")):
        result = weft(*command, name)
        assert result.returncode == 1
        assert message in result.stderr


def test_bench_as_a_table_under_weft_run():
    lines = output("run", "-n", "3", BIN / "weft", "bench", "broadcast", *SMALL).splitlines()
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
        (["bench", "-d", "float32,bool"], '--type is "bool"'),
        (["bench", "--sizes", "1K,,2K"], '--sizes is ""'),
        (["bench", "--sizes", ",".join(["1"] * 64)], "more than 63 sizes"),
        (["bench", "--sizes", "1K", "-e", "2K"], "cannot be combined"),
        (["bench", "--rival", "./nothing.so"], "must define weft_rival"),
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


def test_doctor_shows_what_the_probe_chose():
    shown = weft("doctor", WEFT_ONE_COPY="0").stdout
    assert re.search(r"shared memory +chunks of (64|128|256) KiB.*, by (rep movsb|vector)", shown)
    assert re.search("one copy +off, by WEFT_ONE_COPY", shown)
    assert re.search("one copy +(process_vm_readv is|off, since)", weft("doctor").stdout)


def test_doctor_says_how_to_mend_things():
    result = weft("doctor", WEFT_ISA="mmx")
    assert result.returncode == 1
    assert 'PROBLEM: WEFT_ISA is "mmx"' in result.stdout
    assert "To mend it: unset WEFT_ISA" in result.stdout
    assert "self-test         PROBLEM" in result.stdout


@pytest.mark.parametrize("name", ["WEFT_COMPARE_FIRST", "WEFT_BFLOAT16_KERNELS"])
def test_doctor_checks_a_setting_that_its_self_test_does_not_read(name):
    result = weft("doctor", **{name: "maybe"})
    assert result.returncode == 1
    assert f'PROBLEM: {name} is "maybe"' in result.stdout


def test_doctor_names_a_rank_without_a_size():
    result = weft("doctor", PALS_RANKID="1")
    assert result.returncode == 1
    assert re.search("PROBLEM: .*PALS_RANKID", result.stdout)
