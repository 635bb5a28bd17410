"""Hybrid layers on GPUs or NPUs, against the CPU."""

import copy

import model_types
import pytest
import torch
from gpus import only_cuda
from hybrid import LENGTH, MASKS, assert_near, check, convolution_inputs, rule_inputs
from ranks import on_torch_ranks

import weft.torch
from weft.torch._attention.hf import recurrent

pytestmark = pytest.mark.filterwarnings("ignore:weft cannot split")


@on_torch_ranks(2)
def test_the_rule_and_the_convolution(rank, open_gpu):
    gpu = open_gpu(rank)
    torch.backends.cudnn.allow_tf32 = False
    for dtype, mask in (torch.float32, MASKS[0]), (torch.bfloat16, MASKS[2]):
        check("gated_delta_rule", rule_inputs(LENGTH, 0.02, dtype), gpu, **mask)
        check("causal_conv1d", convolution_inputs(LENGTH, 4, dtype), gpu, **mask)

    cp = weft.torch.ContextParallel(8, layout="contiguous")
    q, k, v, log_decay, beta = (gpu(cp.shard(each, 2)) for each in rule_inputs(8))
    with pytest.raises(weft.Error, match="log_decay is 1 at token 4 of head 0 in row 0"):
        cp.gated_delta_rule(q, k, v, torch.full_like(log_decay, rank), beta)
    with pytest.raises(weft.MismatchError, match=r"the shape of v.* rank 1 has \[2, 4, 39\]"):
        cp.gated_delta_rule(q, k, v[..., rank:], log_decay, beta)


def check_model(kind, gpu):
    model = model_types.tiny_model(kind, initializer_range=0.05, tie_word_embeddings=False)
    plain = copy.deepcopy(model)
    ids, cp = torch.randint(3, 99, (2, 40)), weft.torch.ContextParallel(40)
    (want := plain(ids, labels=ids, use_cache=False).loss).backward()
    with cp:
        share = gpu(model)(**cp.prepare_batch(gpu(ids))).loss
    share.backward()
    cp.reduce_gradients(model)
    assert_near(cp.sum(share.detach()), want.detach(), 1e-3, kind)
    got, wanted = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, plain))
    assert_near(got, wanted, 1e-2, kind)


@on_torch_ranks(2)
def test_models(rank, open_gpu):
    gpu = open_gpu(rank)
    for kind in "qwen3_5_text", "mamba2", "mamba":
        check_model(kind, gpu)


@only_cuda
@on_torch_ranks(2)
def test_the_models_own_kernels_get_the_states(rank, open_gpu):
    """Without the packages, transformers' own functions take the same arguments."""
    gpu, recurrent._is_installed = open_gpu(rank), lambda _package: True
    recurrent.plain_kernel = lambda rule, _scale: recurrent.any_device.Kernel(None, rule)
    for kind in "qwen3_5_text", "mamba2":
        check_model(kind, gpu)
