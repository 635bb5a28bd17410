"""The order of calls on a device's streams, and how long their tensors live."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpus import RANKS, TYPE
from ranks import on_torch_ranks, wait_until

import weft
import weft.torch


@on_torch_ranks(RANKS)
def test_calls_follow_the_current_stream(rank, open_gpu):
    gpu = open_gpu(rank)
    data, first, second = gpu(torch.zeros(5)), gpu.new_stream(), gpu.new_stream()
    dist.all_reduce(data)
    assert data.cpu().tolist() == [0] * 5

    with gpu.module.stream(first):
        gpu.fill_late(data, 1)
        dist.all_reduce(data)
        assert data.cpu().tolist() == [2] * 5
        gpu.fill_late(data, 2)
        work = dist.all_reduce(data, async_op=True)
    with gpu.module.stream(second):
        work.wait()
        assert data.cpu().tolist() == [4] * 5

    gpu.fill_late(data, 3)
    (result,) = dist.all_reduce(data, async_op=True).get_future().wait()
    assert result.cpu().tolist() == [6] * 5

    gpu.fill_late(data, 4)
    dist.all_reduce(data, async_op=True)
    with gpu.module.stream(gpu.stream_with_id(weft.torch.get_coll_stream_id(TYPE))):
        assert data.cpu().tolist() == [8] * 5


@on_torch_ranks(RANKS)
def test_tensors_live_until_their_stream_has_waited(rank, open_gpu):
    gpu, group = open_gpu(rank), weft.torch.weft_group()
    whole, elsewhere, signal = gpu(torch.zeros(2)), gpu.new_stream(), np.zeros(1)
    group.all_gather(gpu(torch.ones(1)), whole)
    group.synchronize()
    inputs = [gpu(torch.full((1,), value)) for value in (2.0, 3.0)]
    alive = [weakref.ref(each) for each in inputs]
    if rank == 1:
        group.recv(signal, 0)  # until then rank 0's calls cannot end

    waited = group.all_gather(inputs.pop(0), whole, async_op=True)
    group.all_gather(inputs.pop(0), whole, async_op=True)
    if rank == 0:
        with gpu.module.stream(elsewhere):
            waited.wait()
        gc.collect()
        assert alive[0]() is not None and alive[1]() is not None
        waited.wait()
        assert alive[0]() is None and alive[1]() is not None and not waited.done()
        with pytest.raises(weft.TimedOutError):
            waited.wait(0.01)
        group.send(signal, 1)
    wait_until(lambda: alive[1]() is None)
    assert whole.cpu().tolist() == [3, 3]


@on_torch_ranks(RANKS)
def test_copied_inputs_follow_the_earlier_calls(rank, open_gpu):
    """Lists and strided tensors are copied, which must wait for a call that is writing them."""
    gpu = open_gpu(rank)
    other = gpu.new_stream()
    data, out, whole = (gpu(torch.zeros(shape)) for shape in ((2, 2), 2, 4))
    calls = (
        (lambda **how: dist.reduce_scatter(out, list(data), **how), out, 4),
        (lambda **how: dist.all_gather_single(whole, data[:, 0], **how), whole, 2),
        (lambda **how: dist.all_reduce(data[:, 1], **how), data[:, 1], 4),
    )
    for value, async_op in enumerate((True, False, True), 1):
        for call, result, factor in calls:
            gpu.module.synchronize()
            with gpu.module.stream(other):
                gpu.fill_late(data, value)
                dist.all_reduce(data, async_op=True)
            if work := call(async_op=async_op):
                work.wait()
            assert result.tolist() == [factor * value] * len(result)


@on_torch_ranks(RANKS)
def test_no_call_waits_for_the_device(rank, open_gpu):
    gpu = open_gpu(rank)
    data, parts = gpu(torch.ones(2, 2)), list(gpu(torch.zeros(2, 2)))
    with gpu.never_waiting():
        dist.all_reduce(data)
        dist.all_reduce(data, dist.ReduceOp.AVG)
        dist.all_reduce(data.T, dist._make_nccl_premul_sum(0.25), async_op=True).wait()
        dist.all_gather(parts, data[:, 0], async_op=True).get_future().wait()
        with pytest.raises(RuntimeError, match="synchronizing"):
            data.cpu()
    assert torch.stack(parts).tolist() == [[1, 1], [1, 1]]
