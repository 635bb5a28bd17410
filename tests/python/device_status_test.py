"""`weft status` on a job whose calls run on devices, while its main threads wait for them."""

import json
import os
import subprocess

import torch
import torch.distributed as dist
from gpus import RANKS, only_cuda
from ranks import BIN, on_ranks, on_torch_ranks, wait_until

import weft.torch  # noqa: F401


def calls_now():
    answer = subprocess.check_output([BIN / "weft", "status", "--json", str(os.getpid())])
    (group,) = json.loads(answer)["groups"]
    fields = "operation", "on_device", "waiting", "waiting_for"
    return [tuple(call[field] for field in fields) for call in group["calls"]]


@on_ranks(RANKS)
def test_a_rank_that_has_not_launched_is_named(group, open_gpu):
    data = open_gpu(group.rank)(torch.ones(4))
    group.all_reduce(data)
    group.synchronize()
    if group.rank == 1:
        wait_until(lambda: calls_now() == [("all_reduce", False, [0], [1])], 50)
    group.all_reduce(data)
    assert data.cpu().tolist() == [4] * 4


@on_ranks(RANKS)
def test_a_device_that_has_not_reached_a_launched_call_is_named(group, open_gpu):
    gpu = open_gpu(group.rank)
    data = gpu(torch.ones(4))
    group.all_reduce(data)
    group.synchronize()
    # Rank 1's stream is busy, for ever longer, until rank 0 has been seen to wait for it.
    for doublings in range(8):
        for _ in range(5 * 2**doublings if group.rank == 1 else 0):
            gpu.module._sleep(100_000_000)
        work, seen = group.all_reduce(data, async_op=True), torch.zeros(1)
        while group.rank == 0 and not seen and not work.done():
            seen += calls_now() == [("all_reduce", True, [0], [1])]
        work.synchronize()
        group.all_reduce(seen)
        if seen:
            break
    assert seen
    wait_until(lambda: not any(on_device for _, on_device, *_ in calls_now()), 50)
    group.barrier()


@only_cuda
@on_torch_ranks(RANKS)
def test_a_replay_shows_while_it_lasts(rank, open_gpu):
    data, graph = open_gpu(rank)(torch.ones(8)), torch.cuda.CUDAGraph()
    dist.all_reduce(data)
    dist.barrier()
    with torch.cuda.graph(graph):
        dist.all_reduce(data)
    if rank == 1:
        wait_until(lambda: calls_now() == [("all_reduce", True, [0], [])], 50)
    graph.replay()
    assert data.cpu().eq(4).all()
    wait_until(lambda: not any(on_device for _, on_device, *_ in calls_now()), 50)
    dist.barrier()
    graph.reset()
