"""Keeping the ranks' weights equal.

weft does this in the place of DistributedDataParallel, whose buckets are a second copy of the
gradients, and which would use the default group's back end.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import weft
from weft.hf._ranks import Grid
from weft.torch import _device
from weft.torch._attention.gradients import reduction


def broadcast_weights(world: weft.Group, model: nn.Module) -> None:
    """A collective. A head or an adapter may have been initialised before any seed was set."""
    for each in itertools.chain(model.parameters(), model.buffers()) if world.size > 1 else ():
        if type(data := each.data) is Tensor and not data.is_meta:
            world.broadcast(dense := _device.in_plain_format(data).contiguous())
            if dense is not data:
                data.copy_(dense)


def reduce_gradients(grid: Grid, model: nn.Module) -> None:
    """A collective: the sum over a group's ranks, and the mean over the groups."""
    reduction.reduce_gradients(grid.context, model)
    own = [p for p in model.parameters() if p.requires_grad and not isinstance(p, DTensor)]
    if grid.data.size > 1 and own:
        # One group's tokens may miss a parameter, such as an expert, that another's reach.
        reached = torch.tensor([each.grad is not None for each in own], device="cpu")
        grid.data.all_reduce(reached, op="max")
        for parameter in itertools.compress(own, reached.tolist()):
            reduction.reduce_gradient(grid.data, parameter, "avg")
