"""Groups of processes that were started apart."""

import contextlib
import multiprocessing
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import BIN, DEADLINE, ROOT, on_torch_ranks, run_ranks, wait_until

import weft
from weft.torch import all_to_all, join


def free_address():
    """Below the ports that Linux hands out, so that no connection takes it between two joins."""
    while True:
        port = 10000 + secrets.randbelow(10000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"tcp://127.0.0.1:{port}"


def check_calls(group, rank):
    assert (dist.get_rank(group), dist.get_world_size(group)) == (rank, 2)
    assert dist.get_backend(group) == "weft" and isinstance(group, dist.ProcessGroup)
    dist.broadcast(x := torch.tensor([5.0 + rank]), src=1, group=group)
    dist.all_reduce(x, group=group)
    dist.broadcast_object_list(names := [f"of {rank}"], src=0, group=group)
    dist.all_gather_object(ranks := [None, None], rank, group=group)
    assert (x.item(), names, ranks) == (12, ["of 0"], [0, 1])
    if rank:
        dist.send(torch.tensor([3.0]), dst=0, group=group)
    else:
        assert dist.recv(x, src=1, group=group) == 1 and x.item() == 3
    assert all_to_all(torch.tensor([rank, rank]), group=group).tolist() == [0, 1]
    dist.barrier(group)


@pytest.mark.parametrize("kind", ["tcp", "folder", "store"])
def test_without_a_default_group(kind, tmp_path):
    address = free_address()

    def rank_main(rank):
        place = {"tcp": address, "folder": tmp_path / "new"}.get(kind)
        place = place or dist.FileStore(str(tmp_path / "store"), 2)
        for timeout in None, 60, timedelta(seconds=60):
            group = join(place, rank, 2, timeout)
            check_calls(group, rank)
            dist.destroy_process_group(group)
        assert not dist.is_initialized() and not dist.distributed_c10d._world.pg_map

    run_ranks(2, rank_main)


@pytest.mark.parametrize("backend", ["weft", "gloo"])
def test_the_default_group_is_left_alone(backend, tmp_path):
    @on_torch_ranks(3, backend=backend)
    def run(rank):
        group = join(tmp_path, 2 - rank, 2) if rank else None
        if group:
            check_calls(group, 2 - rank)
        assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank, 3, backend)
        for later in (
            None,
            dist.new_group(),
            dist.new_group([0, 1, 2], use_local_synchronization=True),
        ):
            dist.all_reduce(x := torch.ones(1), group=later)
            assert x.item() == 3
        dist.destroy_process_group()
        if group:
            check_calls(group, 2 - rank)

    run(3)


def test_bad_arguments_absent_ranks_and_other_secrets(tmp_path):
    address = free_address()

    def rank_main(rank):
        for bad in "node0:29500", "env://", "file:///shared", "", " tcp://a:1", 7, None:
            with pytest.raises(weft.InvalidArgumentError, match="a folder or a Store"):
                join(bad, 0, 2)
        with pytest.raises(weft.InvalidArgumentError, match="rank is 2, but must be from 0 to 1"):
            join(tmp_path, 2, 2)
        with pytest.raises(weft.InvalidArgumentError, match="address"):
            join("tcp://127.0.0.1", 0, 2)
        with pytest.raises(weft.TimedOutError, match="never arrived"):
            join(tmp_path / str(rank), rank, 2, timeout=0.2)
        with pytest.raises(weft.MismatchError):
            join(tmp_path / "sizes", rank, 2 + rank, timeout=60)
        os.environ["WEFT_KEY"] = secrets.token_hex(32)
        if rank == 0:
            threading.Thread(target=join, args=(address, 0, 2), daemon=True).start()
            wait_until((tmp_path / "done").exists)
        else:
            with pytest.raises(weft.RefusedError, match="turned away"):
                join(address, 1, 2, timeout=60)
            (tmp_path / "done").touch()

    run_ranks(2, rank_main)


def test_a_rank_that_is_back_at_once_is_no_second_claim(tmp_path):
    def arrive(rank):
        (tmp_path / "new").write_text(str(os.getpid()))
        (tmp_path / "new").rename(tmp_path / str(rank))
        join(tmp_path / "address", rank, 3, timeout=60)

    def await_arrival(rank):
        wait_until((tmp_path / str(rank)).exists)
        process = Path("/proc", (tmp_path / str(rank)).read_text())
        wait_until(lambda: "memfd:weft" in (process / "maps").read_text())
        time.sleep(0.2)

    def rank_main(rank):
        if rank == 0:
            with pytest.raises(weft.PeerLostError, match="rank 1 died"):
                arrive(0)
            return
        await_arrival(0)
        victim = multiprocessing.get_context("fork").Process(target=arrive, args=(1,))
        victim.start()
        await_arrival(1)
        victim.kill()
        victim.join()
        with pytest.raises((weft.PeerLostError, weft.TimedOutError)):
            join(tmp_path / "address", 1, 3, timeout=1)

    run_ranks(2, rank_main)


def environment(home):
    """Without a key, and with every launcher's sign that its job has 2 ranks and its own store."""
    variables = {key: value for key, value in os.environ.items() if key != "WEFT_KEY"}
    variables |= {"HOME": str(home), "TORCHELASTIC_USE_AGENT_STORE": "True", "OMP_NUM_THREADS": "1"}
    variables |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": secrets.token_hex(2)}
    return variables | {"WEFT_INTERFACE": "lo"}


def test_ranks_of_two_launches(tmp_path):
    code = """if 1:
        import os, sys, weft
        if os.environ["WEFT_RANK"] == "0":
            for address in sys.argv[2:]:
                options = {"directory": address, "timeout": 60, "started_apart": True}
                weft.Group(int(sys.argv[1]), 2, **options).barrier()
    """
    command, addresses = (
        [BIN / "weft", "run", "-n", "2", sys.executable, "-c", code],
        [free_address(), tmp_path / "folder"],
    )
    jobs = [
        subprocess.Popen([*command, rank, *addresses], env=environment(tmp_path)) for rank in "01"
    ]
    assert [job.wait(DEADLINE) for job in jobs] == [0, 0]


@pytest.mark.parametrize("kind", ["tcp", pytest.param("folder", marks=pytest.mark.full)])
def test_each_side_is_killed_in_turn_and_the_weights_arrive_again(kind, tmp_path):
    address, sides = free_address() if kind == "tcp" else tmp_path / "folder", {}

    def start(role):
        command = [sys.executable, ROOT / "examples/send_weights.py", role, "--address", address]
        with open(tmp_path / role, "a") as log:
            sides[role] = subprocess.Popen(command, stdout=log, env=environment(tmp_path))

    def lines(role, pattern):
        assert all(each.poll() is None for each in sides.values())
        return re.findall(pattern, (tmp_path / role).read_text())

    def await_new_weights():
        before = len(lines("server", "got (.*)\n"))
        wait_until(lambda: len(lines("server", "got (.*)\n")) >= before + 3)
        assert lines("server", "got (.*)\n")[before + 1] in lines("trainer", "sent (.*)\n")

    try:
        start("server")
        start("trainer")
        await_new_weights()
        for victim, survivor, rank in ("server", "trainer", 1), ("trainer", "server", 0):
            sides[victim].send_signal(signal.SIGKILL)
            sides[victim].wait()
            start(victim)
            await_new_weights()
            assert lines(survivor, f"joining again.*rank {rank} died")
    finally:
        for each in sides.values():
            each.kill()
            each.wait()
