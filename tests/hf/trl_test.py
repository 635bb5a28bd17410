"""`weft.hf.parallelize` under TRL's trainers, against one process without weft."""

import functools

import datasets
import peft
import pytest
import trl
from models import byte_tokenizer
from trainers import (
    arguments,
    assert_same_outcome,
    assert_trains_like_one_process,
    experts,
    launch,
    llama,
    rows_of_tokens,
)
from trl import DPOTrainer, RewardTrainer, SFTTrainer  # before the ranks fork

import weft.hf


def texts(count, seed):
    return [
        "".join(chr(97 + i % 26) for i in row["input_ids"])
        for row in rows_of_tokens(count, 15, 60, seed)
    ]


def data(*columns):
    def rows(count, seed):
        values = {name: texts(count, seed + i) for i, name in enumerate(columns)}
        return datasets.Dataset.from_dict(values)

    return {"train_dataset": rows(13, 0), "eval_dataset": rows(7, 10)}


def adapter():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")


def sft(folder, rows, model=llama, columns=("text",), peft_config=lambda: None, **settings):
    args = arguments(folder, rows, trl.SFTConfig, **settings)
    parts = {"processing_class": byte_tokenizer(), "peft_config": peft_config(), **data(*columns)}
    return SFTTrainer(model(), args, **parts)


def dpo(folder, rows, model=llama, peft_config=None, **settings):
    args = arguments(folder, rows, trl.DPOConfig, **settings)
    parts = {"processing_class": byte_tokenizer(), **data("prompt", "chosen", "rejected")}
    if peft_config:
        return DPOTrainer(model(), args=args, peft_config=peft_config(), **parts)
    return DPOTrainer(model(), model(), args=args, **parts)


def reward(folder, rows):
    model = llama("SequenceClassification", num_labels=1)
    args = arguments(folder, rows, trl.RewardConfig)
    return RewardTrainer(
        model, args, processing_class=byte_tokenizer(), **data("chosen", "rejected")
    )


CASES = {
    "SFT": functools.partial(sft, gradient_accumulation_steps=2),
    "SFT, packed": functools.partial(sft, packing=True, max_length=100),
    "SFT, wrapped": functools.partial(sft, packing=True, packing_strategy="wrapped", max_length=50),
    "SFT, completions, LoRA": functools.partial(
        sft, columns=("prompt", "completion"), peft_config=adapter
    ),
    "SFT, dft": functools.partial(sft, loss_type="dft", learning_rate=10),
    "SFT, experts": functools.partial(sft, model=experts, gradient_accumulation_steps=2),
    "DPO": functools.partial(dpo, gradient_accumulation_steps=2),
    "DPO, LoRA": functools.partial(dpo, peft_config=adapter),
    "DPO, experts": functools.partial(dpo, model=experts),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_like_one_process(case, tmp_path):
    assert_trains_like_one_process(CASES[case], tmp_path)


def test_a_loss_of_the_whole_batch_needs_one_group(tmp_path):
    make = functools.partial(dpo, loss_type=["sigmoid", "sft"])
    assert_trains_like_one_process(make, tmp_path, [(2, 1)])

    def refuse():
        with pytest.raises(weft.InvalidArgumentError, match="loss_type has 'sft'"):
            weft.hf.parallelize(make(tmp_path, 2), 1)

    launch(2, tmp_path, refuse)


def test_a_reward_model(tmp_path):
    """With several groups its other metrics are means of means, as under DDP."""
    compare = functools.partial(assert_same_outcome, only=("loss", "eval_loss", "grad_norm"))
    assert_trains_like_one_process(reward, tmp_path, compare=compare)


@pytest.mark.parametrize("make", [sft, dpo])
def test_bfloat16(make, tmp_path):
    compare = functools.partial(assert_same_outcome, tolerance=2e-2, only=("loss", "eval_loss"))
    assert_trains_like_one_process(functools.partial(make, bf16=True), tmp_path, compare=compare)
