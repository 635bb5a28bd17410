"""What `weft.hf.parallelize` refuses, on every rank and before the first step."""

import os

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler
from trainers import launch, llama, trainer_of

import weft.hf


class ScalesByAllRanks(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss * dist.get_world_size()


class NeverCallsTheModel(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model.lm_head.weight.sum()


class UsesAHook(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        seen = []
        with model.model.layers[0].register_forward_hook(lambda *call: seen.append(call[2])):
            return model(**inputs).loss + seen[-1].square().mean()


class RunsItsOwnBackward(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := model(**inputs).loss).backward()
        return loss.detach()


class ShardsItsLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, sampler=DistributedSampler(self.train_dataset))


class LeavesItsLoaderUnprepared(transformers.Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset)


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(llama(), config)


def refusals():
    """The trainer's parts, the options of `parallelize`, and the message."""
    yield {}, {"context_ranks": 3}, "context_ranks is 3, but must divide the job's 2 ranks"
    for each in (0, True, "2", 2.0):
        yield {}, {"context_ranks": each}, f"context_ranks is {each!r}"
    yield {}, {"memory_budget": "lots"}, "budget is 'lots'"
    yield {}, {"swap_to": "."}, "swapping needs a memory_budget"
    yield {}, {"memory_budget": "1GB", "swap_to": "host"}, "the model is on the CPU"
    yield (
        {},
        {"memory_budget": "1GB", "swap_to": "/no/such"},
        "'/no/such', but must be 'host', a folder",
    )
    for name, value in {
        "auto_find_batch_size": True,
        "train_sampling_strategy": "batch_rebalance",
        "average_tokens_across_devices": False,
        "optim": "galore_adamw_layerwise",
    }.items():
        yield {"settings": {name: value}}, {"context_ranks": 1}, f"{name} is"
    yield {"model": torch.nn.Linear(2, 2)}, {}, "Linear holds no transformers model"
    yield (
        {"model": llama("Seq2SeqLM", "t5", d_ff=8, d_kv=8, num_decoder_layers=1)},
        {},
        "an encoder and a decoder",
    )
    yield {"model": prompt_tuned()}, {}, "PromptTuningConfig puts virtual tokens"
    yield {"kind": ScalesByAllRanks}, {}, "use self.accelerator.num_processes"


def with_a_hook_that_mixes():
    model = llama()
    model.model.norm.register_forward_hook(lambda _norm, _args, states: states.cumsum(1))
    return model


def refusals_in_training():
    yield {}, {"memory_budget": "1kB"}, "parallelize: the budget is 1000 bytes .* smallest possible"
    yield {"model": with_a_hook_that_mixes()}, {}, "mixes tokens outside attention"
    yield {"kind": NeverCallsTheModel}, {}, "training_step did not call the model"
    yield {"kind": UsesAHook}, {}, "the loss uses activations from inside the model"
    yield {"kind": RunsItsOwnBackward}, {}, "must call self.accelerator.backward"
    yield {"kind": ShardsItsLoader}, {}, "DistributedSampler gives each rank other rows"
    yield {"kind": LeavesItsLoaderUnprepared}, {"context_ranks": 1}, "accelerator.prepare"


def test_settings_that_cannot_work(tmp_path):
    def check():
        for parts, options, message in refusals():
            with pytest.raises(weft.InvalidArgumentError, match=f"^parallelize: .*{message}"):
                weft.hf.parallelize(trainer_of(tmp_path, 2, **parts), **options)
        for parts, options, message in refusals_in_training():
            trainer = weft.hf.parallelize(trainer_of(tmp_path, 2, **parts), **options)
            with pytest.raises(weft.Error, match=message):
                trainer.train()
            assert trainer.state.global_step == 0
        with pytest.raises(weft.InvalidArgumentError, match="already been called"):
            weft.hf.parallelize(trainer)
        with pytest.raises(weft.InvalidArgumentError, match="trainer is a LlamaForCausalLM"):
            weft.hf.parallelize(llama())
        trainer = weft.hf.parallelize(trainer_of(tmp_path, 2))
        trainer.args.torch_compile = True
        with pytest.raises(weft.InvalidArgumentError, match="torch_compile is set"):
            trainer.train()

    launch(2, tmp_path, check)


def test_ranks_that_disagree(tmp_path):
    def check():
        rank = dist.get_rank()
        with pytest.raises(weft.MismatchError, match="differ in context_ranks"):
            weft.hf.parallelize(trainer_of(tmp_path, 2), 1 + rank)
        with pytest.raises(weft.Error, match="swap_to is .*missing"):
            weft.hf.parallelize(trainer_of(tmp_path, 2), 2, "1GB", tmp_path / ("missing" * rank))
        trainer = weft.hf.parallelize(trainer_of(tmp_path, 2, settings={"data_seed": rank}))
        with pytest.raises(weft.MismatchError):
            trainer.train()

    launch(2, tmp_path, check)


def test_ranks_that_each_believe_they_are_alone(tmp_path):
    def check():
        os.environ.update(CUDA_VISIBLE_DEVICES="")
        with pytest.raises(weft.InvalidArgumentError, match="has 2 ranks, .* use_cpu=True"):
            weft.hf.parallelize(trainer_of(tmp_path, 2, settings={"use_cpu": False}))

    launch(2, tmp_path, check)
