"""PyTorch's later groups are subgroups of the default group, and yet independent of each other."""

import contextlib
import inspect
import itertools
import os
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from ranks import BIN, die, on_torch_ranks, run_ranks, wait_until
from strangers_test import listening_ports
from torch.distributed.device_mesh import init_device_mesh

import weft
import weft.torch
from weft.torch import weft_group

TIMEOUT = timedelta(seconds=60)


@pytest.fixture
def two_hosts(monkeypatch):
    """The even ranks are on one host, and the odd ranks on another."""
    doctor = subprocess.run([BIN / "weft", "doctor"], capture_output=True, text=True)
    if "over UCX" not in doctor.stdout:
        pytest.skip("weft has no UCX here")
    monkeypatch.setenv("WEFT_TEST_HOSTS", "01")


@pytest.fixture(params=["one_host", "two_hosts"])
def hosts(request):
    if request.param == "two_hosts":
        request.getfixturevalue("two_hosts")


def members(group):
    """Each member's rank in the job, in the group's order."""
    ranks = torch.empty(group.size(), dtype=torch.int64)
    dist.all_gather_single(ranks, torch.tensor([dist.get_rank()]), group)
    return ranks.tolist()


class Resources(NamedTuple):
    monitor_threads: int
    ucx_contexts: int
    listeners: int


@pytest.mark.usefixtures("two_hosts")
def test_later_groups_share_the_default_groups_runtime(tmp_path):
    def rank_main(rank):
        log = tmp_path / f"ucx{rank}.log"
        os.environ.update(UCX_LOG_LEVEL="debug", UCX_LOG_FILE=str(log))

        def resources():
            threads = []
            for path in Path("/proc/self/task").glob("*/comm"):
                with contextlib.suppress(OSError):  # the thread has ended
                    threads.append(path.read_text().strip())
            contexts = log.read_text().count("created ucp context")
            return Resources(threads.count("weft-monitor"), contexts, len(listening_ports()))

        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("weft", None, TIMEOUT, 4, rank, store)
        # Over TCP each UCX worker listens too, and each group across hosts has its own worker.
        assert resources() == Resources(1, 1, 1 + 1)

        groups = [dist.new_group(ranks, TIMEOUT) for ranks in 5 * [[0, 1, 2, 3], [1, 2, 3]]]
        groups += init_device_mesh("cpu", (2, 2)).get_all_groups()
        groups.append(dist.group.WORLD.split_group([0, 1, 2, 3]))
        groups = [group for group in groups if isinstance(group, dist.ProcessGroup)]
        assert all(rank in members(group) for group in groups)
        workers = sum(weft_group(group).backend == "hosts" for group in groups)
        assert workers == (12 if rank else 7)  # one axis of the mesh lies within a host
        assert resources() == Resources(1, 1, 2 + workers)

        with weft.Group(rank, 4, store=store):  # the control: a root group shares nothing
            assert resources() == Resources(2, 2, 4 + workers)
        groups[-1].shutdown()  # PyTorch keeps no list of the groups that this method splits off
        dist.destroy_process_group()
        assert resources() == Resources(0, 2, 0)  # the log counts the contexts ever made

    run_ranks(4, rank_main)


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(3)
def test_only_members_call_and_their_order_holds(rank):
    if rank > 0:
        assert members(dist.new_group([2, 1], TIMEOUT, use_local_synchronization=True)) == [1, 2]
    if rank > 0 and "sort_ranks" in inspect.signature(dist.new_group).parameters:
        group = dist.new_group([2, 1], TIMEOUT, use_local_synchronization=True, sort_ranks=False)
        assert members(group) == [2, 1]
        with pytest.raises(weft.MismatchError, match=r"rank 0 \(rank 2 of the job\) has 2 elem"):
            dist.all_reduce(torch.ones(rank), group=group)
    dist.barrier()


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(2)
def test_two_threads_make_groups_of_the_same_ranks_at_once(rank):
    world = dist.distributed_c10d._world
    with ThreadPoolExecutor() as pool:
        if rank == 1:
            dist.barrier()  # rank 0 is now inside both calls
        futures = []
        for _ in range(2):
            count = world.group_count  # it names the group, so the threads must start in order
            futures.append(pool.submit(dist.new_group, timeout=TIMEOUT))
            wait_until(lambda count=count: world.group_count > count)
        if rank == 0:
            dist.barrier()
        groups = [future.result() for future in futures]
    # If the ranks had paired the groups crosswise, the counts would differ.
    for count, group in enumerate(groups, 1):
        dist.all_reduce(total := torch.ones(count), group=group)
        assert total.tolist() == [2] * count


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(2)
def test_a_late_rank_does_not_join_the_next_group(rank):
    if rank == 1:
        dist.barrier()
    late = rf"^group_create: rank {rank} timed out in start-up.* rank {1 - rank} \(never arrived\)"
    with pytest.raises(weft.TimedOutError, match=late):
        dist.new_group(timeout=timedelta(seconds=0.3))
    if rank == 0:
        dist.barrier()
    assert members(dist.new_group(timeout=TIMEOUT)) == [0, 1]


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(4)
def test_rank_lists_that_differ(rank):
    # In the second case the lowest ranks differ too, and only one list spans both hosts.
    for lists in {0: [0, 1, 2], 1: [0, 1, 3]}, {1: [1, 2], 2: [0, 2]}:
        if rank in lists:
            with pytest.raises(
                weft.MismatchError, match="^group_create: the ranks differ in job_ranks"
            ):
                dist.new_group(lists[rank], TIMEOUT)
        else:
            dist.new_group([(rank + 1) % 4])  # PyTorch names a group by counting these calls
        dist.barrier()


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(3)
def test_a_timeout_names_every_missing_rank(rank):
    if rank == 2:
        late = r"waiting for rank 0 \(never arrived\), rank 1 \(never arrived\)"
        with pytest.raises(weft.TimedOutError, match=late):
            dist.new_group(timeout=timedelta(seconds=0.3))
    dist.barrier()


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(3)
def test_a_broken_group_leaves_the_others_working(rank):
    first, second = dist.new_group(timeout=TIMEOUT), dist.new_group(timeout=TIMEOUT)
    for broken in first, dist.group.WORLD:
        dist.barrier(second)
        if rank == 1:
            weft_group(broken).abort()
        with pytest.raises(weft.AbortedError, match="rank 1 aborted"):
            dist.barrier(broken)
        assert members(second) == members(dist.new_group(timeout=TIMEOUT)) == [0, 1, 2]


@pytest.mark.usefixtures("hosts")
@on_torch_ranks(3)
def test_survivors_make_a_group_after_rank_0_has_died(rank):
    if rank == 0:
        die()
    with pytest.raises(weft.PeerLostError, match="rank 0 died"):
        dist.barrier()
    assert members(dist.new_group([1, 2], TIMEOUT)) == [1, 2]
    with pytest.raises(weft.PeerLostError, match="^group_create: rank 0 died.* in start-up"):
        dist.new_group(timeout=TIMEOUT)


@pytest.mark.usefixtures("hosts")
def test_options_are_not_inherited_and_groups_end_in_any_order(tmp_path):
    def rank_main(rank):
        store, high = dist.FileStore(str(tmp_path / "store"), -1), weft.torch.Options(True)
        for order in itertools.permutations(range(2)):  # with the same store and group names
            dist.init_process_group("weft", None, TIMEOUT, 2, rank, store, pg_options=high)
            groups = [dist.new_group(timeout=TIMEOUT, pg_options=each) for each in (None, high)]
            streams = [weft_group(group).collective_stream() for group in groups]
            assert [stream.high_priority for stream in streams] == [False, True]
            # PyTorch does not know this subgroup, so it outlives the default group.
            last = weft.Group(
                rank, 2, store=store, job_ranks=[0, 1], job=weft_group(), as_subgroup=True
            )
            for index in order if rank else order[::-1]:
                dist.destroy_process_group(groups[index])
                dist.barrier()
            dist.destroy_process_group()
            with last:
                last.barrier()

    run_ranks(2, rank_main)


def test_options_are_pickled_under_their_public_name():
    saved = pickle.dumps(weft.torch.Options(is_high_priority_stream=True), 0)
    assert saved.startswith(b"cweft.torch\nOptions\n")
    assert pickle.loads(saved).is_high_priority_stream


@pytest.mark.usefixtures("two_hosts")
@pytest.mark.parametrize("backend", ["ucx", "hosts"])
def test_a_subgroups_member_with_a_bad_list_tells_the_others(backend, tmp_path):
    def rank_main(rank):
        del os.environ["WEFT_BACKEND"], os.environ["WEFT_HOST_LABEL"]
        store = dist.FileStore(str(tmp_path / "store"), -1)
        label = str(rank) if backend == "hosts" else None
        with weft.Group(rank, 2, store=store, backend=backend, host_label=label) as job:
            with weft.Group(
                rank, 2, store=store, job_ranks=[0, 1], job=job, as_subgroup=True
            ) as good:
                good.barrier()
                assert good.backend == backend
            with pytest.raises(weft.Error, match="job_ranks lists rank 1 twice"):
                weft.Group(
                    rank, 2, store=store, job_ranks=[rank, 1], job=job, as_subgroup=True, timeout=20
                )

    run_ranks(2, rank_main)


@pytest.mark.usefixtures("two_hosts")
def test_only_as_subgroup_takes_the_jobs_hosts(tmp_path):
    def rank_main(rank):
        del os.environ["WEFT_BACKEND"], os.environ["WEFT_HOST_LABEL"]
        options = {"store": dist.FileStore(str(tmp_path / "store"), -1), "timeout": 20}
        with weft.Group(rank, 2, **options) as job:
            options |= {"job": job, "job_ranks": [0, 1], "host_label": "other" if rank else None}
            with weft.Group(rank, 2, **options) as alone:
                assert (job.backend, alone.backend) == ("shm", "hosts")
            with pytest.raises(weft.Error, match="as_subgroup needs a job, and no backend or host"):
                weft.Group(rank, 2, as_subgroup=True, **options)

    run_ranks(2, rank_main)
