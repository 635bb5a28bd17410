"""Decoding, fused layers, joined groups and experts on GPUs or NPUs, against the CPU."""

import copy

import model_types
import torch
import torch.distributed as dist
from experts import check_experts
from gpus import TYPE
from ranks import on_torch_ranks
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import weft.hf
import weft.torch


@on_torch_ranks(2)
def test_generate(rank, open_gpu):
    gpu, mask = open_gpu(rank), (torch.arange(66) >= torch.tensor([[0], [65]])).long()
    ids = torch.randint(3, 100, (2, 66)) * mask
    settings = {"max_new_tokens": 5, "eos_token_id": None, "pad_token_id": 0}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    settings |= {"prefix_allowed_tokens_fn": lambda _row, ids: [len(ids)]}
    with_sinks = {"output_router_logits": False, "experts_implementation": "eager"}
    for kind, more in ("gemma2", {}), ("gpt_oss", with_sinks), ("bloom", {}):
        model = model_types.tiny_model(kind, **more).eval()
        want = torch.cat(model.generate(ids, attention_mask=mask, **settings).logits)
        got = weft.hf.generate(gpu(model), gpu(ids), attention_mask=gpu(mask), **settings)
        assert got[-1].layers[0].keys.device == got.sequences.device == gpu.device
        assert (torch.cat(got.logits).cpu() - want).norm() < 1e-3 * want.norm(), kind


@on_torch_ranks(2)
def test_experts(rank, open_gpu):
    gpu = open_gpu(rank)
    for dtype in torch.float32, torch.bfloat16:
        check_experts([17, 30], 5, 3, dtype, place=gpu)
        check_experts([9, 0], 4, 2, dtype, used=1, place=gpu)


@on_torch_ranks(2)
@torch.no_grad()
def test_fused_layers(rank, open_gpu):
    gpu, x = open_gpu(rank), torch.randn(2, 5, 8)
    whole = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 16))
    plan, mesh = {"0": ColwiseParallel(), "2": RowwiseParallel()}, dist.init_device_mesh(TYPE, (2,))
    model = weft.torch.fuse_row_parallel(parallelize_module(gpu(copy.deepcopy(whole)), mesh, plan))
    torch.testing.assert_close(model(gpu(x)).cpu(), whole(x), rtol=1e-3, atol=1e-3)


@on_torch_ranks(2)
def test_a_joined_group(rank, open_gpu, tmp_path):
    gpu, group = open_gpu(rank), weft.torch.join(tmp_path, 1 - rank, 2, timeout=60)
    dist.broadcast(x := gpu(torch.full((9,), float(rank))), src=0, group=group)
    assert x.cpu().tolist() == [1] * 9
    dist.destroy_process_group(group)
