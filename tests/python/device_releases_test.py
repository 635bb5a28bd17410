"""What PyTorch does only with an accelerator, and differently from one release to the next."""

import pytest
import torch
import torch.distributed as dist
from gpus import IS_NPU, RANKS, TYPE
from ranks import on_torch_ranks, run_ranks, torch_has
from torch.distributed import batch_isend_irecv  # by name, as programs do, before weft loads

import weft
import weft.torch

BACKENDS = ["weft", f"cpu:gloo,{TYPE}:weft"] if torch_has("2.14") else ["weft"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_meshes_and_groups_with_a_device_id(backend, open_gpu, tmp_path):
    """A mesh then splits the default group, and does not call `new_group`."""

    def rank_main(rank):
        gpu, store = open_gpu(rank), f"file://{tmp_path}/store"
        dist.init_process_group(backend, store, rank=rank, world_size=RANKS, device_id=gpu.device)

        def total(group):
            dist.all_reduce(value := gpu(torch.tensor([10**rank])), group=group)
            return value.item()

        if not IS_NPU or torch_has("2.16"):  # older releases may split only on CUDA
            dist.device_mesh.new_group = None
        mesh = dist.init_device_mesh(TYPE, (2, 1), mesh_dim_names=("both", "alone"))
        assert (total(mesh.get_group("both")), total(mesh.get_group("alone"))) == (11, 10**rank)
        second = dist.new_group([1])
        assert rank == 0 or total(second) == 10
        dist.barrier()
        if not IS_NPU:  # PyTorch binds the group to the device, which Gloo must then serve
            assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
        dist.destroy_process_group()

    run_ranks(RANKS, rank_main)


@on_torch_ranks(RANKS)
def test_a_batch_in_which_both_ranks_send_first(rank, open_gpu):
    gpu, other = open_gpu(rank), 1 - rank
    sent, received = gpu(torch.full((200_000,), rank + 1.0)), gpu(torch.zeros(200_000))
    send, receive = dist.P2POp(dist.isend, sent, other), dist.P2POp(dist.irecv, received, other)
    # A batch that fails half-way sends nothing, and does not swallow the next calls.
    with pytest.raises(weft.InvalidArgumentError, match="must not share memory"):
        batch_isend_irecv([send, dist.P2POp(dist.irecv, received[:1].expand(2), other)])
    (work,) = batch_isend_irecv([send, receive])
    work.wait()
    assert received.cpu().unique().tolist() == [other + 1]
