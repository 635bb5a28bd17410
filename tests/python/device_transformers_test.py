"""A transformers model on GPUs or NPUs under ContextParallel, against one process on the CPU."""

import copy
import os
import subprocess
import sys

import model_types
import pytest
import torch
import torch.distributed as dist
from budgets import smallest_budget
from gpus import IS_NPU, MOCK, REAL, TYPE, in_private_format, only_npu
from models import VOCABULARY, save_small_models, small_model
from ranks import BIN, DEADLINE, ROOT, on_torch_ranks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import weft
from weft.torch import ContextParallel, auto_recompute

LENGTH = 150


def relative_error(model, reference):
    got = (each.grad for each in model.parameters())
    got = [each.full_tensor() if isinstance(each, DTensor) else each for each in got]
    pairs = zip(got, (each.grad for each in reference.parameters()), strict=True)
    return max(float((a.cpu() - b).norm() / b.norm()) for a, b in pairs)


def checkpointed(is_reentrant):
    def wrap(model, _step):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return model

    return wrap


def sharded(model, _step):
    mesh = dist.init_device_mesh(TYPE, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def in_private_formats(model, step):
    """The gradients then have such formats too."""
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = in_private_format(weight.data)
            weight.grad = torch.zeros_like(weight)
    return within_least_budget(model, step)


def within_least_budget(model, step):
    least = smallest_budget(model, step)
    assert auto_recompute(model, step, 1.02 * least).actions
    return model


@on_torch_ranks(2, 3)
def test_a_llama_gets_the_gradients_of_one_process(rank, open_gpu):
    """A checkpoint's second run is on autograd's thread for the device, not the caller's."""
    gpu, untrained = open_gpu(rank), small_model()
    ids, reference = torch.randint(VOCABULARY, (2, LENGTH)), copy.deepcopy(untrained).double()
    (want := reference(input_ids=ids, labels=ids).loss).backward()
    cp = ContextParallel(LENGTH)

    def check(wrap=lambda model, _step: model, dtype=None, tolerance=1e-3):
        def step():
            with cp, torch.autocast(TYPE, dtype, enabled=dtype is not None):
                loss = model(**cp.prepare_batch(gpu(ids))).loss
            loss.backward()
            cp.reduce_gradients(model)
            return cp.sum(loss.detach()).item()

        model = gpu(copy.deepcopy(untrained))
        model = wrap(model, step)
        assert step() == pytest.approx(want.item(), rel=tolerance / 10)
        assert relative_error(model, reference) < tolerance

    check()
    check(dtype=torch.bfloat16, tolerance=0.2)
    check(checkpointed(is_reentrant=False))
    if dist.get_world_size() == 2:
        check(checkpointed(is_reentrant=True))
        check(lambda model, _step: DistributedDataParallel(model))
        check(sharded)
        check(in_private_formats if IS_NPU else within_least_budget)

        mixing = gpu(copy.deepcopy(untrained))
        mixing.model.norm.register_forward_hook(lambda _module, _args, y: y + y.mean(1, True))
        with pytest.raises(weft.Error, match="mixes tokens outside attention"), cp:
            mixing(**cp.prepare_batch(gpu(ids)))


@on_torch_ranks(2)
def test_models_with_a_cap_sinks_or_chunks(rank, open_gpu):
    gpu, cp = open_gpu(rank), ContextParallel(model_types.LENGTH)
    ids = torch.randint(3, model_types.VOCABULARY, (2, model_types.LENGTH))
    for kind, settings in {
        "gemma2": {},
        "granite_swa": {},
        "llama4_text": {"moe_layers": [], "no_rope_layers": [1, 1, 0]},
    }.items():
        reference = model_types.tiny_model(kind, tie_word_embeddings=False, **settings)
        reference.config.output_router_logits = False
        model = gpu(copy.deepcopy(reference))
        reference(input_ids=ids, labels=ids).loss.backward()
        with cp:
            loss = model(**cp.prepare_batch(gpu(ids))).loss
        loss.backward()
        cp.reduce_gradients(model)
        assert relative_error(model, reference) < 1e-3


@only_npu
@on_torch_ranks(2)
def test_transformers_flash_attention_for_npus_is_taken_over(rank, open_gpu):
    """It calls torch_npu's operator directly, and so would see only this rank's keys."""
    gpu, cp = open_gpu(rank), ContextParallel(LENGTH)
    ids, model = gpu(torch.randint(VOCABULARY, (2, LENGTH))), gpu(small_model()).bfloat16()
    model.set_attn_implementation("flash_attention_2")
    want = cp.shard(model(ids).logits, 1)
    with cp:
        got = model(**cp.prepare_batch(ids)).logits
    assert (got - want).norm() < 0.05 * want.norm()


def test_the_example_trains_on_gpus(tmp_path):
    save_small_models(tmp_path)
    python = [sys.executable] if REAL else [sys.executable, ROOT / "tests/support" / MOCK]
    options = "--model", tmp_path / "llama", "--length", "200", "--steps", "2", "--check"
    command = [BIN / "weft", "run", "-n", "2", *python, ROOT / "examples/train.py", *options]
    offline = os.environ | {"USE_HUB_KERNELS": "0"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, env=offline)
    assert "Check passed" in result.stdout and result.returncode == 0, result.stdout + result.stderr
    assert f"Trained on 2 ranks ({TYPE})" in result.stdout
