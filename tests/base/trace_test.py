import json
import os
import subprocess
import sys

import numpy as np
import pytest
from ranks import BIN, DEADLINE, on_ranks, run_ranks, wait_until

import weft


def merged_events(folder):
    (merged,) = folder.glob("weft-????????.json")
    return json.loads(merged.read_text(encoding="utf-8"))["traceEvents"]


def spans(events, rank):
    rows = {
        e["tid"]: e["args"]["name"]
        for e in events
        if e["name"] == "thread_name" and e["pid"] == rank
    }
    return [
        (rows[e["tid"]], e["name"], e["args"]["state"])
        for e in events
        if e["ph"] == "X" and e["pid"] == rank
    ]


def test_a_failure_writes_all_ranks_onto_one_timeline(tmp_path):
    def rank_main(rank):
        os.environ["WEFT_TRACE"] = str(tmp_path / "new")
        group = weft.Group()
        with weft.trace_span("forward"):
            group.all_reduce(np.ones(5))
        with pytest.raises(weft.MismatchError):
            group.broadcast(np.ones(1 + rank))

    run_ranks(3, rank_main)
    events = merged_events(tmp_path / "new")
    for rank in range(3):
        assert spans(events, rank) == [
            ("compute", "forward", "ok"),
            ("collectives", "all_reduce", "ok"),
            ("collectives", "broadcast", "mismatch"),
        ]
    assert (
        sum("differ in count" in e["args"]["message"] for e in events if e["name"] == "failure")
        == 3
    )
    reductions = [e for e in events if e["name"] == "all_reduce"]
    assert {(e["args"]["bytes"], e["args"]["sequence"]) for e in reductions} == {(40, 1)}
    # One clock: no rank leaves an all-reduce before the last has entered it.
    assert max(e["ts"] for e in reductions) <= min(e["ts"] + e["dur"] for e in reductions)


@on_ranks(2)
def test_a_request_shows_unfinished_calls(group, tmp_path):
    if group.rank == 1:
        wait_until(lambda: group.is_gone(0))
        return
    group.recv(np.empty(1), 1, async_op=True)
    group.barrier(async_op=True)
    group.barrier(async_op=True)
    weft.trace_write(tmp_path)
    found = spans(merged_events(tmp_path), 0)
    assert (found[0], found[2]) == (
        ("sends and receives", "recv", "running"),
        ("collectives", "barrier", "queued"),
    )
    group.abort()


@on_ranks(1)
def test_names_stay_text_and_old_records_go(group, tmp_path):
    for _ in range(5000):
        group.barrier()
    for name in ('"},\n\\ %s', "é" * 12):
        with weft.trace_span(name):
            pass
    weft.trace_write(tmp_path)
    names = [name for _, name, _ in spans(merged_events(tmp_path), 0)]
    assert names == ["barrier"] * 4094 + ['"},\n\\ %s', "é" * 11 + "\ufffd"]
    with pytest.raises(weft.Error, match='cannot use "/dev/null" as a folder'):
        weft.trace_write("/dev/null")


@on_ranks(1)
def test_a_failed_stream_function_shows_as_failed(group, tmp_path):
    with weft.Stream() as stream:
        stream.run(lambda: 1 / 0)
        with pytest.raises(weft.FunctionError):
            stream.wait()
    weft.trace_write(tmp_path)
    assert spans(merged_events(tmp_path), 0) == [("compute", "stream function", "function")]


def test_ranks_with_one_process_number_share_a_folder(tmp_path):
    container = ["unshare", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*container, "true"], capture_output=True).returncode != 0:
        pytest.skip("this needs the right to make PID namespaces")
    script = """
import sys, weft
with weft.Group() as group:
    for _ in range(100):
        group.barrier()
        weft.trace_write(sys.argv[1])
"""
    command = [BIN / "weft", "run", "-n", "2", *container, sys.executable, "-c", script, tmp_path]
    subprocess.run(command, check=True, timeout=DEADLINE)
    assert [len(spans(merged_events(tmp_path), rank)) for rank in range(2)] == [100, 100]
