"""FSDP2 on GPUs and NPUs, where it gathers and reduces on streams of its own."""

import functools

import torch
import torch.distributed as dist
from gpus import TYPE
from ranks import on_torch_ranks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from training import assert_trains_like_one_process

import weft.torch  # noqa: F401


def sharded(model, mesh, divisor=None, **options):
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh, **options)
    for module in model[::2] if divisor else ():
        module.set_gradient_divide_factor(divisor)
    return model


@on_torch_ranks(2, 3)
def test_fsdp2_trains_like_one_process(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    mesh = dist.init_device_mesh(TYPE, (size,))
    replicas = dist.init_device_mesh(TYPE, (size, 1), mesh_dim_names=("replicate", "shard"))

    def check(mesh=mesh, tolerance=1e-5, gradient_factor=1, **options):
        wrap = functools.partial(sharded, mesh=mesh, **options)
        assert_trains_like_one_process(gpu, wrap, tolerance, gradient_factor)

    check()
    check(reshard_after_forward=False)
    check(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), tolerance=1e-2)
    check(divisor=2.0 * size, gradient_factor=0.5)  # which takes PREMUL_SUM
    check(replicas)
