"""program.c in PyTorch."""

import os
import socket
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import weft.torch


def step(group):
    values = torch.full([1 << 18], (rank + 1) * int(os.environ["SLURM_JOB_ID"]))
    values[0] = os.path.exists("hold")
    dist.all_reduce(values, group=group)
    return values


def report(event, values):
    place = f"node {socket.gethostname()}, host {weft.torch.weft_group().host(rank)}"
    os.write(1, f"{event}: rank {rank} of {size}, {place}, sum {values[-1]}\n".encode())


dist.init_process_group("weft")
rank, size = dist.get_rank(), dist.get_world_size()
# A short timeout would not do for start-up, since ranks take different times to import PyTorch.
group = dist.new_group(timeout=timedelta(milliseconds=int(os.environ["WEFT_TIMEOUT_MS"])))
try:
    report("started", values := step(group))
    while values[0]:
        for _ in range(50 if rank == 0 else 0):
            time.sleep(0.01)
        values = step(group)
except weft.Error as error:
    os.write(2, f"failed: {error}\n".encode())
    sys.exit(1)
report("finished", values)
dist.destroy_process_group()
