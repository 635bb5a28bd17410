"""transformers' hybrid models inside `with cp:`."""

import copy
import sys

import model_types
import pytest
import torch
import torch.distributed as dist
import transformers
from model_types import LENGTH, assert_same_share, next_token, outcome, tiny_model
from ranks import on_torch_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard

import weft.torch
from weft.torch import ContextParallel
from weft.torch._attention.hf import whole_layers

RULE = "causal_conv1d_fn torch_chunk_gated_delta_rule"
SCAN = "causal_conv1d_fn mamba2_chunk_scan"
WAYS = {
    "qwen3_5": RULE,
    "qwen3_next": RULE,
    "nemotron_h": SCAN,
    "mamba2": SCAN,
    "falcon_h1": SCAN,
    "lfm2+conv": "causal_conv1d_fn",
    "jamba": "whole:JambaMambaMixer",
    "mamba": "whole:MambaMixer",
    "kimi_linear": "whole:KimiLinearDeltaAttention",
    "deepseek_v32": "whole:DeepseekV32Attention",
    "deepseek_v4": "whole:DeepseekV4Attention",
    "inkling_text": "causal_conv1d_fn whole:InklingAttention",
}
model_types.import_types(WAYS)
pytestmark = pytest.mark.filterwarnings("ignore:weft cannot split")


@on_torch_ranks(2)
@pytest.mark.parametrize("task", [next_token, model_types.padded, model_types.packed_apart])
def test_each_family_is_right_in_its_way(rank, task):
    for kind, way in WAYS.items():
        assert outcome(kind, task=task) == ("right", way), kind


@on_torch_ranks(1, 3)
def test_on_other_numbers_of_ranks(rank):
    for kind in "qwen3_5_text", "mamba2", "jamba":
        for task in next_token, model_types.padded:
            assert outcome(kind, task=task)[0] == "right", kind


def check_step(model, run, plain=None, task=next_token):
    plain = plain or copy.deepcopy(model)
    (want := task(plain)).backward()
    with (cp := ContextParallel(LENGTH)):
        share = run(model, cp)
    assert_same_share(cp, model, plain, share, want.item())


def every_label_counts(model, cp=None):
    """Also those of padding, and those that padding predicts."""
    ids, tokens = (
        torch.randint(3, 99, (2, LENGTH), generator=torch.manual_seed(1)),
        torch.arange(LENGTH),
    )
    mask = torch.stack([tokens >= 11, tokens < 64]).long()
    return model_types._next_token(model, cp, ids, ids, attention_mask=mask)


@on_torch_ranks(2)
def test_the_results_at_padding_are_the_models_own(rank):
    for kind in "qwen3_5_text", "mamba2", "mamba":
        check_step(tiny_model(kind), every_label_counts, task=every_label_counts)


@on_torch_ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointed_layers(rank, reentrant):
    for kind in "qwen3_5_text", "mamba", "deepseek_v32":
        plain = copy.deepcopy(model := tiny_model(kind))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if not (reentrant and getattr(model.config, "output_router_logits", False)):
            check_step(model, model_types.padded, plain, model_types.padded)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, **batch):
        return self.model(**batch)


@on_torch_ranks(2)
@pytest.mark.parametrize("how", ["module", "fsdp2", "compile"])
def test_wrapped(rank, how):
    for kind in "qwen3_5_text", "mamba":
        plain = copy.deepcopy(model := tiny_model(kind))
        if how == "fsdp2":
            for each in (*model.base_model.layers, model):
                fully_shard(each, mesh=dist.init_device_mesh("cpu", (2,)))
        elif how == "compile":
            model.base_model.layers[0].compile(backend="aot_eager")
        check_step(Wrapper(model) if how == "module" else model, next_token, plain)


@on_torch_ranks(2)
def test_a_mixer_is_found_even_if_rounding_hides_it(rank):
    model, cp = tiny_model("mamba", initializer_range=0.02).bfloat16(), ContextParallel(LENGTH)
    for layer in model.backbone.layers:
        nn.init.constant_(layer.mixer.dt_proj.bias, -12)
    with pytest.warns(match="weft cannot split MambaMixer, so each rank runs it on all"), cp:
        next_token(model, cp)
    assert whole_layers.names(model) == ["MambaMixer"]


@on_torch_ranks(2)
def test_16_bits(rank):
    for kind in "qwen3_5_text", "mamba2":
        model, cp = tiny_model(kind, initializer_range=0.05).bfloat16(), ContextParallel(LENGTH)
        want = next_token(model)
        with cp:
            share = next_token(model, cp)
        share.backward()
        assert abs(cp.sum(share) - want) < 0.01 * want
        assert not whole_layers.names(model)


@on_torch_ranks(2)
def test_a_function_that_computes_something_else_is_refused(rank):
    model = tiny_model("qwen3_5_text")
    source = sys.modules[type(model).__module__]
    usual = source.torch_chunk_gated_delta_rule
    source.torch_chunk_gated_delta_rule = lambda *args, beta, **more: usual(
        *args, beta=beta / 2, **more
    )
    with pytest.raises(weft.Error, match="gives other results on a shard"):
        check_step(model, next_token)


@on_torch_ranks(2)
def test_a_cache_is_left_out_and_one_of_the_callers_is_refused(rank):
    model, cp = tiny_model("qwen3_5_text").eval(), ContextParallel(20)
    ids = torch.randint(3, 99, (1, 20))
    want = model(ids).logits
    with cp:
        output = model(cp.shard(ids, 1))
    torch.testing.assert_close(output.logits, cp.shard(want, 1), rtol=1e-3, atol=1e-3)
    assert not [each for each in output.values() if isinstance(each, transformers.Cache)]
    with pytest.raises(weft.Error, match="take no past_key_values across ranks"), cp:
        model(cp.shard(ids, 1), past_key_values=transformers.DynamicCache(config=model.config))
    with pytest.raises(weft.Error, match="causal=False"), ContextParallel(20, causal=False):
        model(ids[:, :10])


@on_torch_ranks(2)
def test_what_a_layer_cannot_follow_is_refused(rank):
    check_step(model := tiny_model("mamba2"), next_token)
    with pytest.raises(weft.Error, match=r"must be \[batch, channels, 5\]"), ContextParallel(10):
        sys.modules[type(model).__module__].causal_conv1d_fn(torch.ones(1, 3, 10), torch.ones(3, 2))
    cp = ContextParallel(LENGTH, window=9)
    with pytest.raises(weft.Error, match="window is 9, but DeepseekV32Attention runs whole"), cp:
        next_token(tiny_model("deepseek_v32"), cp)


@on_torch_ranks(2)
def test_keys_that_whole_layers_share_are_refused_with_documents(rank):
    assert outcome("kolibri1_1")[0] == "right"
    assert "depends on another document" in outcome("kolibri1_1", task=model_types.packed_apart)[1]
    cp = ContextParallel(LENGTH, documents=[30, 45])
    with pytest.raises(weft.Error, match="depends on another document"), cp:
        next_token(tiny_model("kolibri1_1"), cp)


class Smoothing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + x.roll(1, 1) - x.mean(1, keepdim=True))


@on_torch_ranks(2)
def test_a_mixer_that_no_list_knows_runs_whole(rank):
    model = tiny_model("mixtral")
    model.model.norm = Smoothing(model.model.norm)
    check_step(model, next_token)
    assert whole_layers.names(model) == ["Smoothing"]
