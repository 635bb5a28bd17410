"""Errors name the rank that began the trouble through PyTorch's groups, and through meshes."""

import os
import signal
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import die, on_ranks, on_torch_ranks, wait_until
from torch.distributed.device_mesh import init_device_mesh

import weft
import weft.torch

# A chain needs time to reach its first rank, and a loaded machine may take any. So there are tries.
TIMEOUTS = [0.5 * 2**doublings for doublings in range(7)]


def timeout_message(call):
    with pytest.raises(weft.TimedOutError) as raised:
        call()
    return str(raised.value)


def all_reduce(group, timeout):
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=timeout)
    group.allreduce([torch.ones(1)], options).wait()


def is_satisfied(message, expected, timeout):
    """Broadcasts rank 0's message, which must be the expected one in the last try."""
    dist.broadcast_object_list(shared := [message])
    assert expected in shared[0] or timeout < TIMEOUTS[-1], shared[0]
    return expected in shared[0]


@on_torch_ranks(4)
def test_a_timeout_follows_a_device_mesh_to_a_stopped_rank(rank):
    dist.all_gather_object(pids := [None] * 4, os.getpid())
    world = weft.torch.weft_group()
    end = "is stopped" if world.host(1) == world.host(3) else "does not answer"
    expected = f"rank 1 waits in all_reduce #1 for rank 3, which {end}"
    for timeout in TIMEOUTS:
        mesh, message = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), None
        dist.barrier()
        if rank == 3:
            os.kill(pids[3], signal.SIGSTOP)
        if rank == 0:
            wait_until(lambda: ") T " in Path(f"/proc/{pids[3]}/stat").read_text())
            message = timeout_message(lambda: all_reduce(mesh.get_group("tp"), timeout))  # noqa: B023
            os.kill(pids[3], signal.SIGCONT)
        if rank % 2:
            dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))
        if is_satisfied(message, expected, timeout):
            break


@pytest.mark.parametrize("backend", ["weft", "gloo"])
def test_a_deadlock_between_new_groups(backend):
    """Under a default group on Gloo, no group of weft's holds the whole job."""

    @on_torch_ranks(3, backend=backend)
    def check(rank):
        expected = (
            "rank 1 waits in a receive with tag 0 for rank 2, which waits in a receive with tag 0 "
            "for rank 0, which closes a cycle of waits (a deadlock)"
        )
        for timeout in TIMEOUTS:
            pairs = [dist.new_group(pair, backend="weft") for pair in ([0, 1], [1, 2], [0, 2])]
            message = None
            if rank == 0:
                message = timeout_message(lambda: all_reduce(pairs[0], timeout))  # noqa: B023
                dist.send(torch.ones(1), 2, group=pairs[2])
            else:
                dist.recv(torch.ones(1), (rank + 1) % 3, group=pairs[rank])
            if rank == 2:
                dist.send(torch.ones(1), 1, group=pairs[1])
            if is_satisfied(message, expected, timeout):
                break

    check(3)


@on_ranks(4)
def test_a_rank_that_leaves_with_an_error_passes_on_its_cause(world):
    mesh = weft.Mesh(world, dp=2, tp=2)
    row, column = mesh.group("tp"), mesh.group("dp")
    if world.rank == 3:
        die()
    if world.rank == 1:
        with pytest.raises(weft.PeerLostError), row:
            column.barrier()
    if world.rank == 0:
        first = r"Earlier, in another group: rank 1 \(rank 3 of the job\) died"
        with pytest.raises(weft.PeerLostError, match=f"rank 1 destroyed its group.*{first}"):
            row.barrier()
