"""Groups that use PyTorch's stores or know their job's ranks, and calls with their own timeouts."""

import json
import threading

import numpy as np
import pytest
import torch.distributed as dist
from ranks import on_ranks, run_ranks, wait_until

import weft


def assert_group_works(group):
    bits = np.array([1 << group.rank])
    group.all_reduce(bits)
    assert bits == (1 << group.size) - 1


@on_ranks(2)
def test_pytorch_stores_serve_groups_in_turn(world, tmp_path):
    port = np.zeros(1, np.int64)
    if world.rank == 0:
        tcp = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        port[0] = tcp.port
    world.broadcast(port)
    if world.rank == 1:
        tcp = dist.TCPStore("127.0.0.1", int(port[0]))
    for store in dist.FileStore(str(tmp_path / "store"), -1), tcp, dist.PrefixStore("a", tcp):
        for rank in world.rank, 1 - world.rank, world.rank:
            with weft.Group(rank, 2, store=store) as group:
                assert_group_works(group)
    world.barrier()  # the server stays until its client has finished


@on_ranks(1)
def test_threads_bootstrap_through_a_hash_store(_world):
    store, sums = dist.HashStore(), [np.array([1]), np.array([2])]

    def add(rank):
        with weft.Group(rank, 2, store=store) as group:
            group.all_reduce(sums[rank])

    other = threading.Thread(target=add, args=(1,))
    other.start()
    add(0)
    other.join()
    assert sums == [3, 3]


@on_ranks(1)
def test_wrong_stores_are_named(_world):
    for store in "/a/folder", {}, dist.HashStore:
        with pytest.raises(weft.InvalidArgumentError, match="must be a torch.distributed.Store"):
            weft.Group(0, 1, store=store)
    with pytest.raises(weft.InvalidArgumentError, match="returned b'.*must return a str"):
        weft.Group(0, 1, store=lambda _key, value: value.encode())


def test_job_ranks_name_the_members(tmp_path):
    names = ["rank 0 (rank 7 of the job)", "rank 1 (rank 900 of the job)"]

    def message(error, call):
        with pytest.raises(error) as raised:
            call()
        return str(raised.value)

    def check(rank):
        group = weft.Group(job_ranks=[7, 900])
        data = np.zeros(1 + rank)
        text = message(weft.MismatchError, lambda: group.all_reduce(data))
        assert f"{names[0]} has 1 elements, {names[1]} has 2" in text
        if rank == 0:
            group.send(data, 1)
        else:
            assert f"{names[0]} sent 1" in message(weft.MismatchError, lambda: group.recv(data, 0))
        turned = group.subset([1, 0])
        group.barrier()
        if rank == 1:
            turned.abort()
        assert "rank 0 (rank 900 of the job) aborted" in message(weft.AbortedError, turned.barrier)
        weft.trace_write(tmp_path)

        if rank == 0:
            alone = {"directory": tmp_path / "alone", "timeout": 0.01, "job_ranks": [7, 900]}
            text = message(weft.TimedOutError, lambda: weft.Group(0, 2, **alone))
            assert f"{names[0]} timed out in start-up" in text
            assert f"{names[1]} (never arrived)" in text

    run_ranks(2, check)
    (trace,) = tmp_path.glob("weft-*-rank900.json")
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {900}


@on_ranks(2)
def test_bad_job_ranks_fail_on_every_rank(world):
    with pytest.raises(weft.MismatchError, match="the ranks differ in job_ranks"):
        weft.Group(job_ranks=[4, 5 + world.rank])
    for job_ranks, rule in ([4], "has 1 entries"), ([4, 4], "rank 4 twice"), ([4, -1], "negative"):
        with pytest.raises(weft.InvalidArgumentError, match=rule):
            weft.Group(job_ranks=job_ranks)
        world.barrier()


@on_ranks(2)
def test_a_call_has_its_own_timeout(world):
    data = np.zeros(2)
    calls = [
        lambda group, **options: group.barrier(**options),
        lambda group, **options: group.all_reduce(data, **options),
        lambda group, **options: group.all_to_all(data, data.copy(), [1, 1], [1, 1], **options),
        lambda group, **options: group.recv(data, 1, **options),
    ]
    for call in calls:
        for async_op in False, True:
            with world.subset([0, 1]) as group:
                if world.rank == 0:
                    with pytest.raises(weft.TimedOutError, match=r"its timeout is 0\.01 s"):
                        call(group, async_op=async_op, timeout=0.01).wait()
                world.barrier()
    with pytest.raises(weft.InvalidArgumentError, match="timeout is -1"):
        world.barrier(timeout=-1)
    assert_group_works(world)


@on_ranks(2)
def test_other_calls_keep_their_timeouts(world):
    """A timeout's message shows which call had it."""
    with world.subset([0, 1]) as group:
        if world.rank == 0:
            before = group.recv(np.zeros(1), 1, tag=1, async_op=True)
            group.recv(np.zeros(1), 1, tag=2, async_op=True, timeout=0.2)
            after = group.recv(np.zeros(1), 1, tag=3, async_op=True)
            for work in after, before:
                with pytest.raises(weft.TimedOutError, match=r"tag 2 \(its timeout is 0\.2 s"):
                    work.wait()
        world.barrier()

    with world.subset([0, 1]) as group, world.subset([1, 0]) as other:
        if world.rank == 0:
            patient = threading.Thread(target=lambda: other.barrier(timeout=50))
            patient.start()
            wait_until(lambda: other.counters.collectives == 1)
            group.set_timeout(0.02)
            with pytest.raises(weft.TimedOutError, match=r"its timeout is 0\.02 s"):
                group.barrier()
        world.barrier()
        if world.rank == 0:
            patient.join()
        else:
            other.barrier()
        assert_group_works(other)
