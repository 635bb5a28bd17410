"""What PyTorch builds on a back end, each against one process."""

import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from ranks import needs_torch, on_ranks, on_torch_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import weft.torch


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return [
        each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()
    ]


def assert_trains_like_one_process(wrap, part=slice(None), **tolerance):
    plain, batches = mlp(), torch.randn(3, 12, 8)
    model = wrap(copy.deepcopy(plain))
    train(plain, batches)
    train(model, batches[:, part])
    assert_close(weights(model), weights(plain), **tolerance)


def share_of(rank):
    return slice(rank, None, dist.get_world_size())


@pytest.mark.parametrize(
    "hook", [None, default_hooks.allreduce_hook, default_hooks.fp16_compress_hook]
)
@on_torch_ranks(2, 3)
def test_data_parallel(rank, hook):
    def wrap(model):
        model[0].bias.data += rank  # until rank 0's is broadcast
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        if hook:
            model.register_comm_hook(None, hook)
        return model

    tolerance = {"atol": 1e-3, "rtol": 0} if hook is default_hooks.fp16_compress_hook else {}
    assert_trains_like_one_process(wrap, share_of(rank), **tolerance)


def is_in_shared_memory(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = line.split()[:2]
        start, end = (int(each, 16) for each in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return permissions.endswith("s")
    return False


@needs_torch("2.14", "DDP's buckets from a Python back end")
@pytest.mark.parametrize("shares", [False, True])
@on_torch_ranks(2)
def test_data_parallel_takes_shared_buckets_on_request(rank, shares):
    os.environ["DDP_DISABLE_COMM_MEM"] = "0" if shares else "1"
    plain, batches = nn.Linear(64, 64), torch.randn(3, 6, 64)  # large enough to be read directly
    model = DistributedDataParallel(copy.deepcopy(plain), gradient_as_bucket_view=True)
    train(plain, batches)
    train(model, batches[:, 3 * rank : 3 * rank + 3])
    assert_close(weights(model), weights(plain))
    model(batches[0]).sum().backward()
    assert is_in_shared_memory(model.module.weight.grad) == shares


@on_torch_ranks(2)
def test_a_hook_that_waits_in_its_callbacks_matches_gloo(rank):
    start, batches, results = mlp(), torch.randn(4, 12, 8), []
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        model = DistributedDataParallel(copy.deepcopy(start), process_group=group)
        model.register_comm_hook(
            powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
        )
        train(model, batches[:, share_of(rank)])
        results.append(weights(model))
    assert_close(*results)


@on_torch_ranks(2)
def test_gradients_travel_while_the_backward_pass_runs(_rank):
    model, futures = DistributedDataParallel(mlp(), bucket_cap_mb=1e-4), []

    def hook(state, bucket):
        futures.append(default_hooks.allreduce_hook(state, bucket))
        return futures[-1]

    model.register_comm_hook(None, hook)
    train(model, torch.randn(2, 4, 8))  # until the buckets are in their final order
    futures.clear()
    batch, arrived = torch.randn(4, 8), []
    model.module[0].weight.register_hook(lambda _: arrived.append(futures[0].wait()))
    model(batch).sum().backward()
    assert len(futures) > 1 and len(arrived) == 1


@on_torch_ranks(2)
def test_data_parallel_with_sparse_gradients(rank):
    plain, batches = nn.Embedding(9, 4, sparse=True), torch.randint(9, (3, 6))
    model = DistributedDataParallel(copy.deepcopy(plain))
    train(plain, batches)
    train(model, batches[:, share_of(rank)])
    assert_close(weights(model), weights(plain))


@on_torch_ranks(3, 4)
def test_fully_sharded(rank):
    size = dist.get_world_size()
    mesh = (
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        if size == 4
        else init_device_mesh("cpu", (size,))
    )

    def wrap(model):
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_trains_like_one_process(wrap, share_of(rank))


@on_torch_ranks(4)
def test_tensor_parallel_on_a_mesh(_rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def wrap(model):
        return fully_shard(
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}),
            mesh=mesh["dp"],
        )

    assert_trains_like_one_process(wrap, slice(mesh["dp"].get_local_rank(), None, 2))
    whole = torch.randn(5, 7)
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert_close(spread.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    assert_close((spread @ spread.T).full_tensor(), whole @ whole.T)


@on_torch_ranks(2)
def test_pipeline(rank):
    plain, batch, target = nn.Sequential(mlp(), mlp()), torch.randn(8, 8), torch.randn(8, 8)
    stage = copy.deepcopy(plain[rank])
    nn.functional.mse_loss(plain(batch), target).backward()
    schedule = Schedule1F1B(
        PipelineStage(stage, rank, 2, torch.device("cpu")), 4, nn.functional.mse_loss
    )
    schedule.step(target=target) if rank else schedule.step(batch)
    assert_close(
        [each.grad for each in stage.parameters()], [each.grad for each in plain[rank].parameters()]
    )


@pytest.mark.parametrize("asynchronous", [False, True])
@on_torch_ranks(2)
def test_checkpoints(_rank, asynchronous, tmp_path):
    mesh, whole = init_device_mesh("cpu", (2,)), torch.randn(5, 6)
    state = {"weight": distribute_tensor(whole, mesh, [Shard(0)])}
    if asynchronous:
        dcp.async_save(state, checkpoint_id=tmp_path).result()
    else:
        dcp.save(state, checkpoint_id=tmp_path)
    loaded = {"weight": distribute_tensor(torch.zeros(5, 6), mesh, [Shard(1)])}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_close(loaded["weight"].full_tensor(), whole)


@on_torch_ranks(2)
def test_compiled_ddp_broadcasts_its_buffers(rank):
    norm = torch.nn.BatchNorm1d(2)
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(norm), backend="eager")
    norm.running_mean.fill_(rank + 1)
    model(torch.zeros(4, 2)).mul(rank + 1).sum().backward()
    assert_close(
        (norm.running_mean, norm.bias.grad), (torch.full((2,), 0.9), torch.full((2,), 6.0))
    )


@pytest.mark.parametrize("compiled", [False, True])
@on_torch_ranks(2)
def test_functional_collectives(rank, compiled):
    both, group = torch.randn(2, 4, 3), dist.group.WORLD

    def everything(x):
        return [
            each * 1
            for each in (
                funcol.all_reduce(x, "avg", group),
                funcol.all_gather_single(x, 0, group),
                funcol.reduce_scatter_single(x, "sum", 0, group),
                funcol.all_to_all_single(x, None, None, group),
                *funcol.all_reduce_coalesced([x, 2 * x], "max", group),
            )
        ]

    run = torch.compile(everything, backend="aot_eager", fullgraph=True) if compiled else everything
    mine = slice(2 * rank, 2 * rank + 2)
    assert_close(
        run(both[rank]),
        [
            both.mean(0),
            both.flatten(0, 1),
            both.sum(0)[mine],
            both[:, mine].flatten(0, 1),
            both.amax(0),
            2 * both.amax(0),
        ],
    )


@on_torch_ranks(2)
def test_debugging_tools_see_the_calls(_rank):
    data = torch.ones(2)
    with CommDebugMode() as mode:
        dist.all_reduce(data)
        dist.all_reduce(data, async_op=True).wait()
        dist.broadcast(data, 0)
    assert dict(mode.get_comm_counts()) == {
        torch.ops.c10d.allreduce_: 2,
        torch.ops.c10d.broadcast_: 1,
    }
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(data)
        weft.torch.all_to_all_vc(torch.empty(2), data, [[1, 1], [1, 1]])
    assert {"weft:all_reduce", "weft:all_to_all_vc"} <= {event.name for event in profile.events()}
    assert data.tolist() == [8, 8]


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
@on_torch_ranks(2)
def test_wefts_operators_have_gradients_and_compile(rank, backend):
    matrix, cp = [[1, 3], [2, 1]], weft.torch.ContextParallel(6)
    inputs, weight = torch.randn(2, 4, requires_grad=True), torch.randn(2, 5)
    q = torch.randn(1, 2, 6, 4, requires_grad=True)

    def loss(x, q):
        by_matrix = x.new_ones(5) * x[0]
        weft.torch.all_to_all_vc(by_matrix, x, matrix)
        by_splits = weft.torch.all_to_all(
            x[: 4 - rank], [row[rank] for row in matrix], matrix[rank]
        )
        return (
            (by_matrix * weight[rank]).sum()
            + by_splits.square().sum()
            + cp.attention(q, q, q).square().sum()
        )

    own, own_q = inputs[rank].detach().requires_grad_(), cp.shard(q, 2).detach().requires_grad_()
    total = (torch.compile(loss, backend=backend, fullgraph=True) if backend else loss)(own, own_q)
    total.backward()
    dist.all_reduce(total := total.detach())

    received = [
        torch.cat([inputs[0, :1], inputs[1, :2]]),
        torch.cat([inputs[0, 1:], inputs[1, 2:3]]),
    ]
    want = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).square().sum()
    for peer, got in enumerate(received):
        want = (
            want
            + (torch.cat([got, inputs[peer, 0].expand(5 - len(got))]) * weight[peer]).sum()
            + got.square().sum()
        )
    want.backward()
    assert_close(
        (total, own.grad, own_q.grad), (want.detach(), inputs.grad[rank], cp.shard(q.grad, 2))
    )


@on_ranks(2)
def test_all_to_all_has_gradients_on_a_plain_group(group):
    torch.set_num_threads(1)
    x = (torch.arange(2.0) + 10 * group.rank).requires_grad_()
    by_splits = weft.torch.all_to_all(x, group=group)
    weft.torch.all_to_all_vc(by_matrix := torch.zeros(2), x, [[1, 1], [1, 1]], group)
    assert by_splits.tolist() == by_matrix.tolist() == [group.rank, 10 + group.rank]
    ((by_splits + by_matrix).sum() * (1 + group.rank)).backward()
    assert x.grad.tolist() == [2, 4]
