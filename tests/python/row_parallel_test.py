"""fuse_row_parallel, on models that transformers or PyTorch has split."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from models import small_model
from ranks import on_torch_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import weft
from weft import _core
from weft.torch import fuse_row_parallel

IDS = torch.arange(3, 123).view(2, 60)


def fused_calls(run):
    """The result, and for each fused product whether its weight was packed."""
    calls, original = [], _core.matmul

    def matmul(group, name, *rest):
        calls.extend(each[7] for each in rest[-1] if name == "all_reduce")
        return original(group, name, *rest)

    _core.matmul = matmul
    try:
        return run(), calls
    finally:
        _core.matmul = original


def split_by_transformers(folder):
    size = str(dist.get_world_size())
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    config = transformers.distributed.DistributedConfig(tp_plan="auto")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


@on_torch_ranks(2)
def test_a_model_of_transformers(rank, tmp_path):
    config = small_model().config
    config.update({"attention_bias": True, "mlp_bias": True})
    whole = transformers.LlamaForCausalLM(config).eval()
    for each in (each for each in whole.parameters() if not each.any()):
        nn.init.normal_(each, std=0.2)
    whole.save_pretrained(tmp_path / "whole")
    dist.barrier()
    model = split_by_transformers(tmp_path / "whole")
    assert fuse_row_parallel(model) is model

    settings = {"max_new_tokens": 12, "eos_token_id": None, "pad_token_id": 0}
    tokens, calls = fused_calls(lambda: model.generate(IDS, **settings))
    assert tokens.equal(whole.generate(IDS, **settings)) and calls == [True] * (12 * 2 * 2)

    model.save_pretrained(tmp_path / "fused")
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=0)

    loss, calls = fused_calls(lambda: model(IDS, labels=IDS).loss)
    (loss + whole(IDS, labels=IDS).loss).backward()
    got, want = (each.model.layers[0].mlp.down_proj.weight.grad for each in (model, whole))
    torch.testing.assert_close(got.full_tensor(), want)
    assert not calls


def split_by_pytorch(whole, mesh=None, **options):
    mesh = mesh or dist.init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel(**options)}
    return fuse_row_parallel(parallelize_module(copy.deepcopy(whole), mesh, plan))


def mlp():
    return nn.Sequential(nn.Linear(8, 50), nn.Tanh(), nn.Linear(50, 21))


@on_torch_ranks(2, 3)
@torch.no_grad()
def test_the_styles_of_pytorch(rank):
    whole, x = mlp(), torch.randn(6, 20, 8)
    model = split_by_pytorch(whole)
    for rows in x, x[0], x[0, :0], x.transpose(0, 1):
        y, calls = fused_calls(lambda rows=rows: model(rows))
        torch.testing.assert_close(y, whole(rows))
        assert len(calls) == 1
    y = split_by_pytorch(whole, output_layouts=Shard(0))(x)
    torch.testing.assert_close(y, whole(x).chunk(dist.get_world_size())[rank])
    y = split_by_pytorch(whole, output_layouts=Partial(), use_local_output=False)(x)
    torch.testing.assert_close(y.full_tensor(), whole(x))
    other = copy.deepcopy(model)
    other[2].weight.zero_()
    y, calls = fused_calls(lambda: other(x))
    assert y.equal(whole[2].bias.expand_as(y)) and calls == [False]
    y = split_by_pytorch(whole, use_local_output=False)(x)
    assert isinstance(y, DTensor) and y.placements == (Replicate(),)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), whole(x), rtol=0.02, atol=0.02)
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), whole(x))
    y = split_by_pytorch(whole).bfloat16()(x.bfloat16())
    torch.testing.assert_close(y.float(), whole(x), rtol=0.02, atol=0.02)


@on_torch_ranks(2)
@torch.no_grad()
def test_a_changed_weight_is_never_stale(rank):
    x = torch.randn(3, 8)
    for write in (
        lambda model: model[2].weight.mul_(2),
        lambda model: model[2].weight.data.mul_(2),
        lambda model: model[2].weight.to_local().data[3, 4].add_(rank),
        lambda model: model[2].weight.to_local().detach().numpy().fill(0.5),
        lambda model: dist.all_reduce(model[2].weight.to_local().data),
        lambda model: dist.broadcast(model[2].weight.to_local(), 0, async_op=True).wait(),
        lambda model: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}),
        lambda model: setattr(model[2], "weight", nn.Parameter(model[2].weight * 3)),
    ):
        whole = mlp()
        model = split_by_pytorch(whole)
        before, calls = fused_calls(lambda model=model: model(x))
        assert calls == [True]
        write(model)
        got = model(x)
        whole.load_state_dict({k: v.full_tensor() for k, v in model.state_dict().items()})
        torch.testing.assert_close(got, whole(x))
        assert not got.allclose(before)
        got, calls = fused_calls(lambda model=model: fuse_row_parallel(model)(x))
        torch.testing.assert_close(got, whole(x))
        assert calls == [True]


@on_torch_ranks(2)
def test_a_model_that_is_not_split_is_refused(_rank):
    with pytest.raises(
        weft.InvalidArgumentError, match=r"Sequential has no nn\.Linear whose weight"
    ):
        fuse_row_parallel(mlp())
