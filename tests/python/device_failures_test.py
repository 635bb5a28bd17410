"""A failure on a device does not go unseen: not in the tensors, and not when the program ends."""

import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpus import LIBRARY, MOCK, RANKS, REAL, only_cuda
from ranks import BIN, DEADLINE, ROOT, die, on_ranks, on_torch_ranks, wait_until

import weft
import weft.torch

MISMATCH = "differ in reduction: rank 0 has sum, rank 1 has max"


def disagree(group, gpu):
    """Rank 0's call returns, and then fails. Rank 1 is told. Gives rank 0's tensor and work."""
    data, signal = gpu(torch.ones(4)), np.zeros(1)
    group.all_reduce(data)
    group.synchronize()
    if group.rank == 1:
        group.recv(signal, 0)
        with pytest.raises(weft.MismatchError, match=MISMATCH):
            group.all_reduce(data, op="max", async_op=True).synchronize()
        return None, None
    work = group.all_reduce(data, async_op=True)
    work.wait()
    group.send(signal, 1)
    return data, work


@on_ranks(RANKS)
def test_a_failure_is_raised_once_whoever_asks(world, open_gpu):
    gpu = open_gpu(world.rank)
    questions = {
        "the work": lambda _group, _data, work: work.synchronize(),
        "the next call": lambda group, data, _work: group.all_reduce(data),
        "a call on the host": lambda group, _data, _work: group.barrier(),
        "synchronize": lambda group, _data, _work: group.synchronize(),
        "all groups": lambda _group, _data, _work: weft.synchronize(),
        "close": lambda group, _data, _work: group.close(),
    }
    for ask in questions.values():
        group = world.subset(range(RANKS))
        data, work = disagree(group, gpu)
        if world.rank == 0:
            assert data.cpu().isnan().all()
            with pytest.raises(weft.MismatchError, match=MISMATCH):
                ask(group, data, work)
        group.close()
        world.barrier()
        weft.synchronize()


@on_torch_ranks(3)
def test_a_checkpoint_after_a_killed_rank_holds_nan(rank, open_gpu):
    gpu, group, signal = open_gpu(rank), weft.torch.weft_group(), np.zeros(1)
    gradient, steps = gpu(torch.ones(1000)), gpu(torch.tensor([5]))
    weights = gpu(torch.ones(3, 2, dtype=torch.bfloat16))
    dist.all_reduce(gradient)  # the library connects each algorithm at its first use
    dist.all_gather_single(weights, weights[rank : rank + 1])
    dist.barrier()
    if rank == 2:
        group.recv(signal, 0)
        group.recv(signal, 1)
        die()

    work = dist.all_reduce(gradient, async_op=True)
    work.wait()
    dist.all_gather_single(weights, weights[rank : rank + 1])
    dist.all_reduce(steps)
    group.send(signal, 2)

    assert gradient.cpu().isnan().all() and steps.item() < -(2**62)
    assert weights.cpu().isnan().all(1).tolist() == [each != rank for each in range(3)]
    assert weights.cpu()[rank].eq(1).all()  # the only copy of this rank's shard
    wait_until(work.is_completed)  # neither this nor a future tells the program anything
    work.get_future()
    work.get_future_result()
    with pytest.raises(weft.PeerLostError, match="rank 2 died"):
        dist.destroy_process_group()
    assert not dist.is_initialized()


@only_cuda
@on_torch_ranks(RANKS)
def test_a_replay_ends_when_a_peer_dies(rank, open_gpu):
    gpu = open_gpu(rank)
    data, graph = gpu(torch.ones(8)), torch.cuda.CUDAGraph()
    dist.all_reduce(data)
    dist.barrier()
    with torch.cuda.graph(graph):
        dist.all_reduce(data)
    graph.replay()
    assert data.cpu().eq(4).all()
    dist.barrier()
    if rank == 1:
        die()

    graph.replay()
    assert data.cpu().isnan().all()
    graph.reset()
    with pytest.raises(weft.PeerLostError, match="rank 0 needed its GPU in a replay of all_reduce"):
        dist.destroy_process_group()


@on_torch_ranks(RANKS)
def test_an_average_of_integers_is_refused_and_an_abort_is_no_surprise(rank, open_gpu):
    gpu = open_gpu(rank)
    data = gpu(torch.full((2,), 100, dtype=torch.int8))
    with pytest.raises(weft.InvalidArgumentError, match=f"avg for int8 .* {LIBRARY} .*average"):
        dist.all_reduce(data, dist.ReduceOp.AVG)
    dist.all_reduce(data, dist.ReduceOp.MAX, async_op=True).wait(timedelta(seconds=DEADLINE))
    assert data.cpu().tolist() == [100, 100]
    dist.barrier()

    group = weft.torch.weft_group()
    if rank == 0:
        dist.all_reduce(data, async_op=True)
        group.abort("enough")
    else:
        wait_until(lambda: group.is_gone(0))


def end_a_program(ending, gpu, group):
    """Rank 0 neither makes another call nor closes the group, but for `ending`."""
    data, _ = disagree(group, gpu)
    if group.rank == 0 and ending == "told":
        with pytest.raises(weft.MismatchError):
            group.synchronize()
    if group.rank == 0 and ending == "closed while handling another error":
        data.cpu()
        with pytest.raises(KeyError), group:
            raise KeyError


@pytest.mark.parametrize(
    ("ending", "status"),
    [("untold", 1), ("told", 0), ("dropped", 1), ("closed while handling another error", 1)],
)
def test_the_status_of_a_worker(ending, status, open_gpu, tmp_path, capfd):
    kept = []

    def work(rank):
        os.environ.update(WEFT_SIZE=str(RANKS))
        kept.append(weft.Group(rank, RANKS, directory=tmp_path))
        end_a_program(ending, open_gpu(rank), kept[0])
        if ending == "dropped":
            kept.clear()
            gc.collect()

    workers = [multiprocessing.get_context("fork").Process(target=work, args=(r,)) for r in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(DEADLINE)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [status, 0]
    assert ("nothing raised it: all_reduce #2: the ranks" in capfd.readouterr().err) == bool(status)


@pytest.mark.parametrize(
    ("ending", "status"), [("untold", 1), pytest.param("told", 0, marks=pytest.mark.full)]
)
def test_the_status_of_a_program(ending, status, tmp_path):
    program = f"""
        import atexit, weft, weft.torch
        from device_failures_test import end_a_program
        from gpus import Gpu

        atexit.register(print, "its exit handlers ran")
        group = weft.Group()
        end_a_program({ending!r}, Gpu(group.rank), group)
    """
    (script := tmp_path / "program.py").write_text(textwrap.dedent(program))
    python = [sys.executable, *([] if REAL else [ROOT / "tests/support" / MOCK])]
    paths = os.pathsep.join(str(ROOT / "tests" / each) for each in ("python", "support"))
    result = subprocess.run(
        [BIN / "weft", "run", "-n", str(RANKS), "--keep-going", *python, script],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert result.returncode == status, result.stderr
    assert result.stdout.count("its exit handlers ran") == RANKS
    assert ("nothing raised it" in result.stderr and MISMATCH in result.stderr) == bool(status)
    assert "unfinished work" not in result.stderr
