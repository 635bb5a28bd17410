"""Closing a group and exiting, from Python. tests/group/destroy_test.c has the rest."""

import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import BIN, DEADLINE, on_ranks, on_torch_ranks, run_ranks, wait_until

import weft
import weft.torch

LARGE = 1 << 20


@on_torch_ranks(2)
def test_destroying_a_group_finishes_its_collectives_and_sends(rank):
    group = dist.new_group()
    time.sleep(0.2 * rank)
    dist.all_reduce(total := torch.full((2, 3), rank + 1.0).T, group=group, async_op=True)
    message = torch.full((LARGE,), rank + 1.0)
    if rank == 0:
        dist.isend(message, 1, group)
        dist.irecv(torch.zeros(1), 1, group)
    else:
        time.sleep(0.2)
        dist.recv(message, 0, group)
    dist.destroy_process_group(group)
    assert total.unique().tolist() == [3] and message.unique().tolist() == [1]


@on_torch_ranks(2)
def test_a_posted_receive_does_not_time_out(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.1 if rank == 0 else 60))
    command = torch.full((2, 2), float(rank)).T
    work = dist.irecv(command, 1, group) if rank == 0 else None
    time.sleep(0.4)
    dist.barrier()
    if rank == 1:
        dist.send(command, 0, group)
    wait_until(lambda: rank == 1 or work.is_completed())
    assert command.unique().tolist() == [1]


@on_ranks(2)
def test_closing_raises_if_time_runs_out(group):
    if group.rank == 1:
        wait_until(lambda: group.is_gone(0))
        return
    group.send(np.ones(LARGE), 1, async_op=True, timeout=0.2)
    with pytest.raises(weft.TimedOutError, match="rank 0 timed out in a send"):
        group.close()
    assert group.closed


@on_ranks(2)
def test_closing_during_another_threads_receive_loses_nothing(group):
    data = np.full(1, group.rank)
    if group.rank == 1:
        wait_until(lambda: group.is_gone(0))
        group.recv(data, 0)
        assert data[0] == 0
        return

    def send_and_close():
        wait_until(lambda: group.counters.exchanges == 1)
        group.send(data, 1)
        group.close()

    threading.Thread(target=send_and_close).start()
    with pytest.raises(weft.AbortedError, match="destroyed"):
        group.recv(np.zeros(1), 1)


@on_torch_ranks(2)
def test_an_exception_does_not_wait_for_pending_work(rank):
    """Rank 1 needs rank 0 in another group before it would receive."""
    group = dist.new_group(timeout=timedelta(seconds=2 * DEADLINE))
    dist.barrier()
    if rank == 1:
        with pytest.raises(weft.PeerLostError, match="rank 0 destroyed its group"):
            dist.barrier()
        return
    with pytest.raises(KeyError), pytest.warns(RuntimeWarning, match="unfinished work"):
        try:
            dist.isend(torch.ones(LARGE), 1, group)
            raise KeyError
        finally:
            dist.destroy_process_group()


def test_closing_a_generator_is_no_failure():
    def sender():
        with weft.Group() as group:
            yield group.send(np.ones(LARGE), 1, async_op=True)

    def rank_main(rank):
        if rank == 0:
            next(sender()).wait()
            return
        with weft.Group() as group:
            time.sleep(0.8)
            group.recv(data := np.zeros(LARGE), 0)
            assert data.all()

    run_ranks(2, rank_main)


kept_open = []


def test_a_forked_worker_delivers_when_it_returns(capfd):
    def rank_main(rank):
        warnings.simplefilter("error")
        with weft.Group() as closed:
            kept_open.append(closed)
        kept_open.append(group := weft.Group())
        data = np.full(LARGE, rank)
        time.sleep(0.3 * rank)
        group.recv(data, 0) if rank else group.send(data, 1, async_op=True)
        assert not data.any()

    run_ranks(2, rank_main)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("ending", ["", "raise KeyError", "sys.exit(1)"])
def test_only_a_normal_exit_waits(ending):
    script = f"""
import numpy, sys, time, weft
group, stream, data = weft.Group(), weft.Stream(), numpy.zeros({LARGE})
if group.rank == 0:
    stream.run(lambda: (time.sleep(0.1), data.fill(7)))
    group.send(data, 1, stream=stream, async_op=True)
    {ending}
elif {bool(ending)}:
    while not group.is_gone(0):
        time.sleep(0.01)
else:
    time.sleep(0.4)
    group.recv(data, 0)
    print(data.min())
"""
    command = [BIN / "weft", "run", "-n", "2", sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE / 2)
    assert (result.returncode, result.stdout) == ((1, "") if ending else (0, "7.0\n"))
