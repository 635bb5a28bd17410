"""Hybrid models under the Trainer, with and without a budget."""

import pytest
import torch
from peaks import watch_growth
from trainers import (
    assert_trains_like_one_process,
    launch,
    llama,
    outcome_of,
    padding,
    rows_of_tokens,
    trainer_of,
)

import weft.hf

pytestmark = pytest.mark.filterwarnings("ignore:weft cannot split")


def qwen(layers=2, **settings):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
    sizes |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "num_hidden_layers": layers}
    kinds = ["linear_attention"] * (layers - 1) + ["full_attention"]
    return llama(kind="qwen3_5_text", layer_types=kinds, **sizes | settings)


def mamba2():
    return llama(kind="mamba2", num_heads=4, head_dim=16, n_groups=2, state_size=8, chunk_size=16)


def jamba():
    sizes = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
    return llama(kind="jamba", **sizes)


@pytest.mark.parametrize(
    ("make", "side", "budget"),
    [
        (qwen, "left", None),
        (qwen, "right", "8MiB"),
        (mamba2, "right", "8MiB"),
        (jamba, "right", "12MiB"),
    ],
)
def test_it_trains_like_one_process(make, side, budget, tmp_path):
    def trainer(folder, rows):
        return trainer_of(folder, rows, make(), data_collator=padding(side))

    assert_trains_like_one_process(trainer, tmp_path, ((2, 2),), memory_budget=budget)


def test_the_planner_holds_a_budget(tmp_path):
    def train():
        sizes = {"hidden_size": 128, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
        data = {"train_dataset": rows_of_tokens(2, 4000, 4000), "settings": {"eval_strategy": "no"}}
        trainer = trainer_of(tmp_path, 1, qwen(8, **sizes), **data)
        weft.hf.parallelize(trainer, memory_budget=(budget := 130 << 20))
        growth = watch_growth()
        logs, _ = outcome_of(trainer)
        actions = weft.hf.memory_policy(trainer).actions
        assert 0.6 * budget < growth() <= budget + (8 << 20), (growth(), actions)
        assert "recompute" in actions.values() and torch.tensor(logs[1]["loss"]).isfinite()

    launch(2, tmp_path, train)
