"""`weft.hf.parallelize` on the ranks' devices, against one process on the CPU."""

import functools
import pickle

import pytest
import torch.distributed as dist
from gpus import TYPE
from trainers import (
    BATCH,
    assert_same_outcome,
    launch,
    llama,
    outcome_of,
    rows_of_tokens,
    save_outcome_of_one_process,
    trainer_of,
)

import weft.hf

SETTINGS = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
SETTINGS |= {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4}
FSDP2 = {"fsdp": True, "fsdp_config": {"version": 2}}


def make(folder, rows, is_tied=False, **settings):
    model = llama(tie_word_embeddings=is_tied, vocab_size=2048)
    # Some batches have no padding, so that the ranks' probes differ.
    lengths = rows_of_tokens(7, 80, 80) + rows_of_tokens(4, 70, 90)
    data = {"train_dataset": lengths, "eval_dataset": rows_of_tokens(3)}
    return trainer_of(folder, rows, model, settings=SETTINGS | settings, **data)


@pytest.mark.parametrize(
    ("context_ranks", "is_tied", "settings", "options"),
    [
        (2, False, {}, {}),
        (1, False, {"gradient_checkpointing": True}, {}),
        (2, False, FSDP2, {}),
        (1, False, FSDP2, {}),
        (2, True, FSDP2, {"memory_budget": "64MiB", "swap_to": "host"}),
    ],
)
def test_it_trains_and_resumes_like_one_process(
    context_ranks, is_tied, settings, options, open_gpu, tmp_path
):
    def train(name, resume=None):
        gpu = open_gpu(dist.get_rank())
        rows = BATCH * context_ranks // 2
        trainer = make(tmp_path / name, rows, is_tied, use_cpu=False, **settings)
        gpu(trainer.model).tie_weights()  # as FSDP2 would, in a way that the mock NPU lacks
        assert trainer.args.device.type == TYPE and trainer.is_fsdp_enabled == ("fsdp" in settings)
        logs, weights = outcome_of(weft.hf.parallelize(trainer, context_ranks, **options), resume)
        want = pickle.loads((tmp_path / "outcome").read_bytes())
        assert_same_outcome((logs[:-1], weights), (want[0][:-1], want[1]), 1e-3)

    save_outcome_of_one_process(functools.partial(make, is_tied=is_tied), tmp_path)
    launch(2, tmp_path, functools.partial(train, "first"))
    launch(2, tmp_path, functools.partial(train, "second", str(tmp_path / "first/checkpoint-1")))
