"""A PEFT adapter gives one process's results, or is refused."""

import model_types
import peft
import pytest
import torch
from model_types import VOCABULARY, assert_same_share, tiny_model
from ranks import on_torch_ranks

import weft
from weft.torch import ContextParallel

LENGTH = 41


@pytest.fixture(autouse=True)
def imported():
    model_types.import_types(["llama"])


def tuned(kind, **settings):
    model = peft.get_peft_model(tiny_model("llama"), kind(task_type="CAUSAL_LM", **settings))
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each) * each.requires_grad
    return model


@on_torch_ranks(2)
def test_adapters_that_treat_all_tokens_alike(_rank):
    cp, ids = ContextParallel(LENGTH), torch.randint(3, VOCABULARY, (2, LENGTH))
    for kind, settings in (
        (peft.LoraConfig, {"use_dora": True}),
        (peft.IA3Config, {}),
        (peft.LoKrConfig, {}),
        (peft.VeraConfig, {}),
        (peft.AdaptionPromptConfig, {"adapter_len": 3, "adapter_layers": 1}),
    ):
        model, plain = tuned(kind, **settings), tuned(kind, **settings)
        (want := plain(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        with cp:
            loss = model(**cp.prepare_batch(ids)).loss
        assert_same_share(cp, model, plain, loss, want, kind)


@on_torch_ranks(2)
def test_adapters_that_need_the_whole_row(_rank):
    cp, ids = ContextParallel(LENGTH), torch.randint(3, VOCABULARY, (2, LENGTH))
    activated = {"alora_invocation_tokens": ids[0, 2:4].tolist()}
    second = tuned(peft.LoraConfig)
    second.add_adapter("second", peft.LoraConfig(task_type="CAUSAL_LM", **activated))
    for model, reason in (
        (tuned(peft.PromptTuningConfig, num_virtual_tokens=3), "puts virtual tokens before"),
        (tuned(peft.LoraConfig, **activated), "'default' has alora_invocation_tokens"),
        (second, "'second' has alora_invocation_tokens"),
    ):
        with pytest.raises(weft.Error, match=reason), cp:
            model(**cp.prepare_batch(ids))
