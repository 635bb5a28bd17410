"""Padding, packing and heads on GPUs or NPUs, against one process on the CPU."""

import copy

import torch
from budgets import smallest_budget
from model_types import VOCABULARY, difference, tiny_model
from ranks import FULL, on_torch_ranks

from weft.torch import ContextParallel, auto_recompute

LENGTH = 70


def recompute_all(model, step):
    least = smallest_budget(model, step)
    assert auto_recompute(model, step, 1.02 * least).actions


def checkpoint_layers(model, _step):
    model.gradient_checkpointing_enable({"use_reentrant": True})


@on_torch_ranks(2)
def test_batches_and_heads(rank, open_gpu):
    gpu, cp, tokens = open_gpu(rank), ContextParallel(LENGTH), torch.arange(LENGTH)
    mask = torch.stack([tokens >= 20, tokens < 45]).long()
    ids = torch.randint(3, VOCABULARY, mask.shape)
    padded = {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
    packed = {"input_ids": ids, "position_ids": tokens[None] % 30, "labels": ids}

    def check(head, batch, prepare=None, **more):
        plain = tiny_model("llama", head, num_hidden_layers=2).eval()
        model = gpu(copy.deepcopy(plain)).train(head != "TokenClassification")
        (want := plain(**batch, use_cache=False).loss).backward()

        def step():
            with cp:
                prepared = cp.prepare_batch(**{key: gpu(each) for key, each in batch.items()})
                loss = model(**prepared, **more).loss
            loss.backward()
            cp.reduce_gradients(model)
            return cp.sum(loss.detach()).item()

        if prepare:
            prepare(model, step)
        loss = step()
        assert difference(model.cpu(), plain, loss, want) is None

    check("CausalLM", padded, recompute_all if FULL else None)
    check("CausalLM", packed, checkpoint_layers)
    check("CausalLM", padded | {"labels": ids.where(tokens > 65, -100)}, logits_to_keep=5)
    check("SequenceClassification", padded | {"labels": torch.tensor([0, 1])})
    check("TokenClassification", padded | {"labels": ids % 2})
