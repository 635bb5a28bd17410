"""Collectives on tensors on a GPU or an NPU."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from gpus import LIBRARY, RANKS, TYPE, data_of, only_cuda
from ranks import on_torch_ranks, run_ranks, torch_has
from torch.testing import assert_close

import weft
import weft.torch


def exercise(put, rank, size, async_op):
    """Every collective, on plain and on strided tensors. Returns what they wrote."""
    results, ranks = [], range(size)
    uneven = [1 + 2 * each for each in ranks]

    def run(call, outputs, *arguments, **options):
        work = call(outputs, *arguments, async_op=async_op, **options)
        if async_op:
            work.wait()
        results.append([each.cpu() for each in (outputs if type(outputs) is list else [outputs])])

    for view in (lambda tensor: tensor, lambda tensor: tensor.t()):

        def new(rows, dtype=torch.float32, view=view):
            shape = view(torch.empty(rows, 3)).shape
            return view(put(data_of(rank + len(results), *shape, dtype=dtype)))

        for dtype in (torch.bfloat16, torch.float16, torch.int64, torch.complex64, torch.bool):
            run(dist.all_reduce, new(2, dtype))
        run(dist.all_reduce, new(2), dist.ReduceOp.AVG)
        run(dist.all_reduce, new(2), dist._make_nccl_premul_sum(0.5))
        run(dist.broadcast, new(2, torch.int16), 1)
        run(dist.reduce, new(2), 0, dist.ReduceOp.MAX)
        run(dist.all_gather_single, new(2 * size), new(2))
        run(dist.all_gather, [new(rows) for rows in uneven], new(uneven[rank]))
        run(dist.reduce_scatter_single, new(2), new(2 * size))
        run(dist.reduce_scatter, new(uneven[rank]), [new(rows) for rows in uneven])
        run(dist.scatter, new(2), [new(2) for _ in ranks] if rank == 1 else None, 1)
        run(dist.all_to_all_single, new(2 * size), new(2 * size))
        received = [uneven[rank]] * size
        run(dist.all_to_all_single, new(sum(received)), new(sum(uneven)), received, uneven)
        run(dist.all_to_all, [new(rows) for rows in uneven], [new(rows) for rows in received])
        parts = [new(2) for _ in ranks] if rank == 0 else []
        run(lambda parts, own, **rest: dist.gather(own, parts or None, 0, **rest), parts, new(2))
    counts = [[(sender + 2 * receiver) % 4 for receiver in ranks] for sender in ranks]
    run(weft.torch.all_to_all_vc, put(torch.zeros(9)), put(data_of(rank, 9)), counts)
    return results


@on_torch_ranks(2, 3)
def test_collectives_give_what_they_give_on_the_cpu(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    for async_op in (False, True):
        on_cpu = exercise(torch.clone, rank, size, async_op)
        assert_close(exercise(gpu, rank, size, async_op), on_cpu, rtol=1e-6, atol=0)

    # NCCL chooses its protocol by the size.
    for count in (1, 4097, 70_001, 1_000_003):
        inputs = torch.stack([data_of(each, count) for each in range(size)])
        dist.all_reduce(total := gpu(inputs[rank]))
        assert torch.equal(total.cpu(), inputs.sum(0))
        assert torch.equal(
            funcol.all_gather_single(total[None], 0, dist.group.WORLD).cpu()[-1], inputs.sum(0)
        )


@on_torch_ranks(RANKS)
def test_functional_collectives_gradients_and_lazy_signs(rank, open_gpu):
    gpu, world = open_gpu(rank), dist.group.WORLD
    own = gpu(torch.tensor([2.0, 4.0]) * (rank + 1))
    assert funcol.all_reduce(own, "avg", world).tolist() == [3, 6]
    assert funcol.reduce_scatter_single(own, "avg", 0, world).tolist() == [3 * (rank + 1)]
    # A group waits for a pending result.
    weft.torch.weft_group().all_reduce(pending := funcol.all_reduce(own, "sum", world), op="avg")
    assert pending.tolist() == [6, 12]

    exchanged = weft.torch.all_to_all(own.requires_grad_())
    (exchanged * (rank + 1)).sum().backward()
    assert exchanged.tolist() == [2 * (rank + 1), 4 * (rank + 1)] and own.grad.tolist() == [1, 2]

    dist.all_reduce(torch._neg_view(own.detach()), dist.ReduceOp.MAX)
    assert own.tolist() == [2, 4]


def test_groups_that_are_bound_to_a_device(open_gpu, tmp_path):
    def rank_main(rank):
        gpu, store = open_gpu(rank), f"file://{tmp_path}/store"
        dist.init_process_group("weft", store, timedelta(seconds=60), 3, rank, device_id=gpu.device)
        mesh = dist.init_device_mesh(TYPE, (1, 3), mesh_dim_names=("alone", "all"))
        ends = dist.new_group([0, 2])
        for group, want in ((mesh.get_group("alone"), 1 << rank), (mesh.get_group("all"), 7)):
            dist.all_reduce(bits := gpu(torch.tensor([1 << rank])), group=group)
            assert bits.item() == want
        if rank != 1:
            dist.all_reduce(bits := gpu(torch.tensor([1 << rank])), group=ends)
            assert bits.item() == 5
        dist.all_gather_object(ranks := [None] * 3, rank)
        assert ranks == [0, 1, 2]
        dist.barrier()
        dist.destroy_process_group()

    run_ranks(3, rank_main)


@on_torch_ranks(RANKS)
def test_what_all_ranks_refuse_leaves_the_group_working(rank, open_gpu):
    gpu, group = open_gpu(rank), weft.torch.weft_group()
    data = gpu(torch.ones(2, dtype=torch.int32))
    with pytest.raises(weft.InvalidArgumentError, match=f"{LIBRARY}.* has no bitwise reductions"):
        dist.all_reduce(data, dist.ReduceOp.BXOR)
    with pytest.raises(weft.InvalidArgumentError, match=f"on the host and on device {gpu.index}"):
        group.all_reduce(torch.ones(2, dtype=torch.int32), data)
    with weft.Stream() as stream, pytest.raises(weft.InvalidArgumentError, match="is on the host"):
        group.all_reduce(data, stream=stream)

    assert data.cpu().tolist() == [1, 1]
    with weft.Stream(high_priority=True, device=gpu.index) as stream:
        assert (stream.device, stream.high_priority) == (gpu.index, True)
        group.all_reduce(data, stream=stream)
        stream.wait()
    assert data.cpu().tolist() == [2, 2]


@on_torch_ranks(RANKS, backend="gloo")
def test_beside_gloo(rank, open_gpu):
    """In one group where PyTorch allows that, and otherwise in one of its own."""
    ranks = dist.new_group(backend=f"cpu:gloo,{TYPE}:weft" if torch_has("2.14") else f"{TYPE}:weft")
    gpu, group = open_gpu(rank), weft.torch.weft_group(ranks)
    assert group is ranks._get_backend(torch.device(TYPE)).group
    group.connect_gpu(gpu.index)
    group.all_reduce(data := gpu(torch.ones(1)))
    assert data.cpu() == 2


@only_cuda
@pytest.mark.skipif(not torch.cuda.nccl.is_available([]), reason="this PyTorch has no NCCL")
def test_weft_uses_the_nccl_that_pytorch_loaded(open_gpu):
    code = """if True:
        import torch, weft
        assert weft.nccl_version() == torch.cuda.nccl.version()
        with open("/proc/self/maps") as maps:
            assert len({line.split()[-1] for line in maps if "/libnccl.so" in line}) == 1
    """
    settings = {name: value for name, value in os.environ.items() if name != "WEFT_NCCL_LIBRARY"}
    subprocess.run([sys.executable, "-c", code], check=True, env=settings)
