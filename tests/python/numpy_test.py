import dataclasses
import gc
import json
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import BIN, DEADLINE, ROOT, on_ranks, run_ranks, wait_until

import weft


def data_of(rank, count, dtype):
    return np.random.default_rng(rank).integers(0, 4, count).astype(dtype)


def finish(work):
    if work is not None:
        work.wait()


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(1, 3)
def test_moving_any_type(group, async_op):
    rank, size = group.rank, group.size
    for dtype in (
        "bool",
        "int8",
        "uint16",
        "float16",
        "float64",
        "complex64",
        "S3",
        ">i4",
        "M8[s]",
    ):
        every = np.stack([data_of(peer, 2 * size, dtype) for peer in range(size)], dtype=dtype)
        mine, counts = every[rank], list(range(size))

        def check(method, want, *arguments, dtype=dtype, **options):
            got = np.zeros(want.shape, dtype)
            finish(method(*arguments, got, **options, async_op=async_op))
            assert_array_equal(got, want)

        check(group.all_gather, every, mine)
        check(
            group.all_gather,
            np.concatenate([every[p, :p] for p in counts], dtype=dtype),
            mine[:rank],
            counts=counts,
        )
        check(group.gather, every if rank == 0 else np.zeros_like(every), mine)
        check(group.scatter, every[0, 2 * rank : 2 * rank + 2], mine if rank == 0 else None)
        packed, root = np.concatenate([every[p, :p] for p in counts], dtype=dtype), size // 2
        at_root = packed if rank == root else np.zeros_like(packed)
        check(group.gather, at_root, mine[:rank], root=root, counts=counts)
        check(group.scatter, mine[:rank], at_root, root=root, counts=counts)
        check(group.all_to_all, every[:, 2 * rank : 2 * rank + 2], mine)
        check(
            group.all_to_all, every[:, rank], mine, send_counts=[1] * size, recv_counts=[1] * size
        )
        check(group.all_to_all_vc, every[:, rank], mine, matrix=np.ones((size, size), int))
        data = mine.copy()
        finish(group.broadcast(data, size - 1, async_op=async_op))
        assert_array_equal(data, every[-1])


@on_ranks(3)
def test_gather_and_scatter_with_counts(group, tmp_path):
    rank, counts = group.rank, [2, 0, 3]
    whole = np.array([1.0, 2, 3, 4, 5]) if rank == 2 else None
    own = whole[2:] if rank == 2 else np.zeros(counts[rank])
    group.scatter(whole, own, 2, counts)
    assert own.tolist() == [[1, 2], [], [3, 4, 5]][rank]
    own *= 10
    group.gather(own, whole, 2, counts)
    assert rank != 2 or whole.tolist() == [10, 20, 30, 40, 50]

    folder = tmp_path / str(rank)
    folder.mkdir()
    weft.trace_write(folder)
    events = json.loads(next(folder.glob("*-rank*.json")).read_text())["traceEvents"]
    recorded = {e["name"]: e["args"]["bytes"] for e in events if e["name"].endswith("_v")}
    assert recorded == {"scatter_v": 8 * counts[rank], "gather_v": 40 if rank == 2 else 0}

    with pytest.raises(weft.MismatchError, match=r"gather_v .*counts\[0\]: rank 0 has 2, rank 1"):
        group.gather(own, whole, 2, [1, 0, 3] if rank == 1 else counts)
    with pytest.raises(
        weft.InvalidArgumentError if rank == 0 else weft.RefusedError,
        match="scatter_v: dst has 1 elements, but the counts make rank 0 receive 2",
    ):
        group.scatter(whole, own[:1] if rank == 0 else own, 2, counts)


@on_ranks(3)
def test_reductions_match_numpys(group):
    ufuncs = {
        "sum": np.add,
        "product": np.multiply,
        "min": np.minimum,
        "max": np.maximum,
        "bit_and": np.bitwise_and,
        "bit_or": np.bitwise_or,
        "bit_xor": np.bitwise_xor,
    }
    for dtype in "?bBhHiIlLefd":
        every = np.stack([data_of(peer, 6, dtype) for peer in range(3)])
        for op, ufunc in list(ufuncs.items())[: 4 if dtype in "efd" else None]:
            want, mine = ufunc.reduce(every, dtype=dtype), every[group.rank]
            whole, part, uneven, at_root = (
                np.empty_like(want),
                np.empty(2, dtype),
                np.empty(group.rank + 1, dtype),
                mine.copy(),
            )
            group.all_reduce(mine, whole, op)
            group.reduce_scatter(mine, part, op)
            group.reduce_scatter(mine, uneven, op, counts=[1, 2, 3])
            group.reduce(at_root, op=op, root=1)
            assert_array_equal(whole, want)
            assert_array_equal(part, np.split(want, 3)[group.rank])
            assert_array_equal(uneven, np.split(want, [1, 3])[group.rank])
            assert_array_equal(at_root, want if group.rank == 1 else mine)
    value = np.array(group.rank * (1 + 2j))
    group.all_reduce(value, op="avg")
    assert value == 1 + 2j


@on_ranks(2)
def test_one_rank_with_a_bad_argument_fails_both(group):
    src, dst, good = np.ones(4, np.float32), np.zeros(4, np.float32), [[1, 3], [2, 1]]
    read_only = np.frombuffer(bytes(16), np.float32)
    cases = {
        "the matrix has 1 entries, but the group has 2 ranks": (src, dst, [[1, 3]]),
        r"count\[1\] has 1 entries": (src, dst, [[1, 3], [2]]),
        r"count\[0\] is 1, but must be a list": (src, dst, [1, 3]),
        "the matrix is None": (src, dst, None),
        r"count\[1\]\[0\] is -3": (src, dst, np.array([[1, 3], [-3, 1]])),
        r"count\[0\]\[1\] is 1.5, but must be an integer": (src, dst, np.array([[1, 1.5], [2, 1]])),
        r"count\[0\]\[0\] is nan": (src, dst, [[np.nan, 3], [2, 1]]),
        "overflows 64 bits": (src, dst, [[2**64, 3], [2, 1]]),
        "sum overflows": (src, dst, [[2**62, 2**62], [2, 1]]),
        "src is float32 and dst is int32": (src, dst.view(np.int32), good),
        "src is a 0-dimensional": (np.array(1, np.float32), dst, good),
        "src has 2 elements, but the counts make rank 1 send 3": (src[:2], dst, good),
        "dst has 3 elements, but the counts make rank 1 receive 4": (src, dst[:3], good),
        "overlap": (dst[1:], dst, good),
        "dst is read-only": (src, read_only, good),
        "src has strides": (np.ones(8, np.float32)[::2], dst, good),
        "src is a list": ([1, 2, 3], dst, good),
        "Python objects": (np.array([None] * 4), dst, good),
    }
    for message, arguments in cases.items():
        with pytest.raises(
            weft.InvalidArgumentError if group.rank == 1 else weft.RefusedError,
            match=f"all_to_all_vc: .*{message}",
        ):
            group.all_to_all_vc(*(arguments if group.rank == 1 else (src, dst, good)))
        assert not dst.any()
    for message, options in {
        "op is 'mean'": {"op": "mean"},
        "root is 1.5": {"root": 1.5},
        "stream is 7": {"stream": 7},
    }.items():
        with pytest.raises(weft.Error, match=message):
            group.reduce(src, **(options if group.rank == 1 else {}))
    with pytest.raises(weft.InvalidArgumentError, match="complex numbers allow only"):
        group.all_reduce(np.ones(1, complex), op="product")

    group.all_to_all_vc(src, dst, [[1.0, 3.0], [np.int8(2), np.float32(1)]])
    assert dst.tolist() == [1, 1, 1, group.rank]


@on_ranks(3)
def test_sends_and_receives(group):
    after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
    large, small = np.empty(200_000), np.empty(1, np.int8)
    group.batch_send_recv(
        [
            weft.Send(np.full(200_000, float(group.rank)), after),
            weft.Send(np.int8([7]), group.rank, 5),
            weft.Recv(small, group.rank, 5),
            weft.Recv(large, before),
        ]
    )
    assert (large == before).all() and small == 7

    work = group.recv(small, tag=2, async_op=True)
    group.send(np.int8([group.rank]), after, 2)
    wait_until(work.done)
    assert work.sender == small == before
    with pytest.raises(weft.InvalidArgumentError, match=r"ops\[1\]: peer is 'x'"):
        group.batch_send_recv([weft.Send(small, 0), weft.Send(small, "x")])


@on_ranks(2)
def test_streams_order_functions_and_calls(group):
    data, seen, gate = np.zeros(3), [], threading.Event()
    with weft.Stream(high_priority=True) as stream:
        stream.run(gate.wait)
        stream.run(lambda: data.fill(group.rank + 1))
        assert group.all_reduce(data, stream=stream) is None
        event = stream.record()
        own = weft.Stream.from_id(group.collective_stream().id)
        own.wait_for(event)
        with pytest.raises(weft.InvalidArgumentError, match="must be a weft.Work"):
            own.wait_for(stream)
        own.run(lambda: seen.append(data.tolist())).on_done(seen.append)
        with pytest.raises(weft.TimedOutError):
            event.wait(0.01)
        gate.set()
        wait_until(lambda: len(seen) == 2)
        assert seen == [[3, 3, 3], None] and stream.high_priority and not own.high_priority

        stream.run(lambda: 1 / group.rank)
        group.all_reduce(data, stream=stream)
        with pytest.raises(
            weft.RefusedError if group.rank else weft.FunctionError, match="ZeroDivisionError"
        ):
            stream.wait()
    with pytest.raises(weft.InvalidArgumentError, match="no stream has the id"):
        stream.wait()


@on_ranks(2)
def test_a_dropped_handle_keeps_its_array_until_the_work_ends(group):
    data, signal = np.ones(1000), np.ones(1)
    if group.rank == 1:
        group.recv(signal, 0)
        group.all_reduce(data)
        assert (data == 2).all()
        return
    alive = weakref.ref(data)
    group.all_reduce(data, async_op=True)
    del data
    gc.collect()
    assert alive() is not None
    group.send(signal, 1)
    wait_until(lambda: alive() is None)


def members(group, world):
    ranks = np.empty(group.size, int)
    group.all_gather(np.array(world.rank), ranks)
    return ranks.tolist()


@on_ranks(4)
def test_subgroups_and_meshes(group):
    if group.rank != 2:
        assert members(group.subset([3, 0, 1]), group) == [3, 0, 1]
    half = group.split(None if group.rank == 0 else group.rank % 2, -group.rank)
    assert (half and members(half, group)) == [None, [3, 1], [2], [3, 1]][group.rank]
    mesh = weft.Mesh(group, dp=2, cp=1, tp=2)
    assert (mesh.coordinate("dp"), mesh.coordinate("tp")) == divmod(group.rank, 2)
    assert members(mesh.group("dp"), group) == [group.rank % 2, group.rank % 2 + 2]
    assert members(mesh.group("tp", "dp"), group) == [0, 2, 1, 3]
    assert mesh.group("dp") is mesh.group("dp")


def shared_mappings():
    with open("/proc/self/maps") as maps:
        return sum("memfd:weft" in line for line in maps)


@on_ranks(2)
def test_shared_arrays_live_as_long_as_their_views(group):
    with pytest.raises(weft.Error, match="must not be negative"):
        group.alloc(1 - 2 * group.rank)
    assert group.alloc((0, 3)).shape == (0, 3)
    row = group.alloc((2, 5000), np.int32)[1]
    row += group.rank + 1
    group.all_reduce(row)
    group.close()
    assert (row == 3).all() and shared_mappings() > 0
    del row
    assert shared_mappings() == 0


@on_ranks(3)
def test_counters(group):
    assert group.counters == weft.Counters(0, 0, 0, 0, 0, 0)
    group.broadcast(np.zeros(10, np.int32), root=1)
    with pytest.raises(weft.InvalidArgumentError):
        group.broadcast(np.zeros(10), root=3)
    after, before = (group.rank + 1) % 3, (group.rank - 1) % 3
    group.batch_send_recv([weft.Send(np.zeros(3), after), weft.Recv(np.zeros(3), before)])
    group.batch_send_recv([weft.Send(np.zeros(3), group.rank), weft.Recv(np.zeros(3), group.rank)])

    counters = group.counters
    assert (counters.collectives, counters.exchanges) == (2, 2)
    assert counters.bytes_sent == 24 + (80 if group.rank == 1 else 0)
    assert counters.bytes_received == 24 + (0 if group.rank == 1 else 40)
    with pytest.raises(dataclasses.FrozenInstanceError):
        counters.collectives = 0


@on_ranks(2)
def test_a_group_says_where_its_ranks_are(group):
    assert (group.backend, group.host(0), group.host(1)) == ("shm", 0, 0)
    for query in (group.host, group.is_gone):
        with pytest.raises(weft.InvalidArgumentError, match="rank is 2, but must be from 0 to 1"):
            query(2)


def test_ranks_can_bootstrap_through_a_directory(tmp_path):
    def rank_main(rank):
        os.environ.clear()
        group = weft.Group(1 - rank, 2, directory=tmp_path / "store")
        assert members(group, group) == [0, 1] and group.rank == 1 - rank

    run_ranks(2, rank_main)


@on_ranks(2)
def test_a_store_may_use_another_group(group):
    def rank_0s(_key, value):
        if not value:  # only a look, which not every rank takes
            return value
        group.broadcast(text := np.array(value))
        return str(text)

    assert members(weft.Group(1 - group.rank, 2, store=rank_0s), group) == [1, 0]


def test_the_mixture_of_experts_example():
    output = subprocess.check_output(
        [BIN / "weft", "run", "-n", "4", sys.executable, ROOT / "examples/moe.py"],
        text=True,
        timeout=DEADLINE,
    )
    assert output.count("came back right") == 4
