"""Sends, receives and batches of tensors on a GPU or an NPU."""

import pytest
import torch
import torch.distributed as dist
from gpus import LIBRARY, RANKS, TYPE, data_of
from ranks import on_torch_ranks
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.testing import assert_close

import weft
import weft.torch


@on_torch_ranks(RANKS)
def test_sends_and_receives(rank, open_gpu):
    gpu, other = open_gpu(rank), 1 - rank
    # Unless these are one batch, each rank's receive holds up its send.
    large, column = gpu(torch.zeros(200_000)), gpu(torch.zeros(4, 2))
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, large, other),
            dist.P2POp(dist.irecv, column[:, 1], other),
            dist.P2POp(dist.isend, gpu(data_of(rank, 200_000)), other),
            dist.P2POp(dist.isend, gpu(data_of(rank, 4, 2))[:, 0], other),
        ]
    )
    for work in works:
        work.wait()
    assert_close(large.cpu(), data_of(other, 200_000))
    assert_close(column.cpu()[:, 1], data_of(other, 4, 2)[:, 0])

    value = gpu(torch.tensor([rank + 7]))
    dist.send(value, 1) if rank == 0 else dist.recv(value, 0)
    assert value.cpu() == 7
    with pytest.raises(weft.InvalidArgumentError, match=f"{LIBRARY} cannot receive from any rank"):
        dist.recv(value)

    with dist._coalescing_manager(device=value.device, async_ops=True) as manager:
        dist.all_reduce(value)
    manager.wait()
    assert value.cpu() == 14
    assert weft.torch.get_p2p_stream_id(TYPE, other) != weft.torch.get_coll_stream_id(TYPE)


@on_torch_ranks(3)
def test_a_lone_send_and_then_a_ring(rank, open_gpu):
    gpu, after, before = open_gpu(rank), (rank + 1) % 3, (rank - 1) % 3
    value = gpu(torch.tensor([rank + 7]))
    if rank < 2:  # the group's first call on a GPU, of which rank 2 knows nothing
        dist.send(value, 1) if rank == 0 else dist.recv(value, 0)
    dist.barrier()
    assert value.item() == (7, 7, 9)[rank]

    # All send first, and more than NCCL buffers.
    sent, received = gpu(data_of(rank, 2_000_000)), gpu(torch.zeros(2_000_000))
    for step in (1, 2):
        ops = [dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, received, before)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert torch.equal(received.cpu(), data_of((rank - step) % 3, 2_000_000))
        sent, received = received, sent


@on_torch_ranks(3)
def test_a_pipeline_with_a_middle_stage(rank, open_gpu):
    gpu, loss = open_gpu(rank), torch.nn.functional.mse_loss
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    data, target = torch.randn(2, 6, 4)
    loss(model(data), target).backward()
    want, layer = model[rank].weight.grad, model[rank]
    layer.zero_grad()

    device = gpu(data).device
    schedule = ScheduleGPipe(PipelineStage(layer.to(device), rank, 3, device), 3, loss)
    schedule.step(*[gpu(data)] * (rank == 0), target=gpu(target) if rank == 2 else None)
    assert_close(layer.weight.grad.cpu(), want)

    # As some releases do to connect the stages.
    value, others = gpu(torch.zeros(1)), [each for each in range(3) if each != rank]
    ops = [dist.P2POp(dist.irecv, value, peer) for peer in others]
    ops += [dist.P2POp(dist.isend, gpu(torch.tensor([rank + 1.0])), peer) for peer in others]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert value.item() == others[-1] + 1
