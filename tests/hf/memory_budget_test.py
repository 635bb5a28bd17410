"""A `memory_budget` under the Trainer."""

import pytest
import transformers
from peaks import peak_of, watch_growth
from trainers import (
    assert_trains_like_one_process,
    launch,
    llama,
    lora,
    outcome_of,
    rows_of_tokens,
    trainer_of,
)
from trl_test import dpo, sft

import weft.hf

MIB = 1 << 20


class Counting(transformers.Trainer):
    """Planning's steps must show neither in its attributes nor in its logs."""

    calls = 0

    def compute_loss(self, *args, **kwargs):
        self.calls += 1
        if self.model.training:
            self.log({"calls": self.calls})
        return super().compute_loss(*args, **kwargs)


def growing(folder, rows, model=None):
    data = [row for i in range(3) for row in rows_of_tokens(8, 100 * i + 150, 100 * i + 200, i)]
    settings = {"gradient_accumulation_steps": 2, "train_sampling_strategy": "sequential"}
    settings |= {"gradient_checkpointing": True}
    return trainer_of(folder, rows, model, Counting, settings, train_dataset=data)


@pytest.mark.parametrize(
    ("make", "budget", "swaps"),
    [
        (growing, "9MiB", False),
        (lambda *where: growing(*where, lora()), "8MiB", True),
        (sft, "16MiB", False),
        (dpo, "16MiB", True),
    ],
)
def test_it_trains_like_one_process(make, budget, swaps, tmp_path):
    swap_to = tmp_path if swaps else None
    assert_trains_like_one_process(make, tmp_path, memory_budget=budget, swap_to=swap_to)


@pytest.mark.parametrize(("budget", "swaps"), [(120 * MIB, False), (115 * MIB, True)])
def test_resident_memory_holds_as_the_batches_grow(budget, swaps, tmp_path):
    def train():
        model = llama(hidden_size=128, intermediate_size=512, num_hidden_layers=8)
        rows = [rows_of_tokens(1, n, n)[0] for n in (700, 2000, 1500, 6000, 5000, 6000)]
        settings = {"train_sampling_strategy": "sequential", "eval_strategy": "no"}
        trainer = trainer_of(tmp_path, 1, model, settings=settings, train_dataset=rows)
        weft.hf.parallelize(trainer, memory_budget=budget, swap_to=tmp_path if swaps else None)
        growth = watch_growth()
        outcome_of(trainer)
        policy = weft.hf.memory_policy(trainer)
        # The Trainer's own set-up comes before the budget's start.
        assert 0.7 * budget < growth() <= budget + 8 * MIB, policy
        assert ("swap" in policy.actions.values()) == swaps and policy.actions["lm_head"] == "tile"
        assert not any("forward" in vars(each) for each in model.modules())

    launch(2, tmp_path, train)


@pytest.mark.parametrize("bf16", [False, True])
def test_even_without_a_budget_no_step_holds_the_logits(bf16, tmp_path):
    def train():
        rows = rows_of_tokens(2, 2000, 2000)
        data = {"train_dataset": rows, "eval_dataset": rows}
        trainer = trainer_of(tmp_path, 1, llama(vocab_size=30000), settings={"bf16": bf16}, **data)
        weft.hf.parallelize(trainer)
        shards_logits = 1000 * 30000 * 4
        assert peak_of(lambda: outcome_of(trainer)) < shards_logits / 2

    launch(2, tmp_path, train)
