"""Checkpoints of a Trainer under `weft.hf.parallelize`."""

import functools
import pickle
import subprocess
import sys

import pytest
import torch
from ranks import DEADLINE
from trainers import (
    BATCH,
    assert_same_outcome,
    launch,
    lora,
    outcome_of,
    save_outcome_of_one_process,
    trainer_of,
)

import weft.hf

# The fifth of eight steps lies inside the second epoch.
SETTINGS = {"save_strategy": "steps", "save_steps": 5, "num_train_epochs": 2}
SETTINGS |= {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-5}
WITHOUT_WEFT = """
import sys, torch, transformers
sys.modules["weft"] = None
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for name in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"):
    torch.load(f"{sys.argv[1]}/{name}", weights_only=False)
"""


def train(folder, grid, name, resume=None, model=lambda: None, **options):
    trainer = trainer_of(folder / name, BATCH // grid[1], model(), settings=SETTINGS)
    logs, weights = outcome_of(
        weft.hf.parallelize(trainer, grid[0], **options), resume and str(folder / resume)
    )
    want = pickle.loads((folder / "outcome").read_bytes())
    # The last entry is the mean loss of the steps since the resume.
    assert_same_outcome((logs[:-1], weights), (want[0][:-1], want[1]))


def on_grid(folder, grid, *arguments, **options):
    launch(grid[0] * grid[1], folder, functools.partial(train, folder, grid, *arguments, **options))


def test_a_resume_goes_on_like_one_process(tmp_path):
    save_outcome_of_one_process(functools.partial(trainer_of, settings=SETTINGS), tmp_path)
    on_grid(tmp_path, (2, 2), "first")
    on_grid(tmp_path, (2, 2), "same", "first/checkpoint-5")
    on_grid(tmp_path, (2, 1), "fewer", "first/checkpoint-5", memory_budget="1GiB")
    on_grid(tmp_path, (2, 2), "from one", "plain/checkpoint-5")
    command = [sys.executable, "-c", WITHOUT_WEFT, tmp_path / "first/checkpoint-5"]
    subprocess.run(command, check=True, timeout=DEADLINE)

    def resume_with_other_batches():
        trainer = weft.hf.parallelize(trainer_of(tmp_path / "first", 2, settings=SETTINGS))
        with pytest.raises(
            weft.InvalidArgumentError, match="2 data-parallel groups of 2 rows, but .* 1 of 2"
        ):
            trainer.train(resume_from_checkpoint=True)
        (tmp_path / "same/checkpoint-8/weft.json").write_text("[")
        with pytest.raises(weft.InvalidArgumentError, match="weft.json is damaged"):
            trainer.train(str(tmp_path / "same/checkpoint-8"))

    launch(2, tmp_path, resume_with_other_batches)


def test_an_adapter_resumes(tmp_path):
    save_outcome_of_one_process(
        lambda *where: trainer_of(*where, lora(), settings=SETTINGS), tmp_path
    )
    on_grid(tmp_path, (2, 1), "first", model=lora)
    on_grid(tmp_path, (2, 1), "second", "first/checkpoint-5", model=lora)


def test_dropout_draws_the_same_after_a_resume(tmp_path):
    def run(name, resume=None):
        trainer = trainer_of(tmp_path / name, BATCH, lora(lora_dropout=0.3), settings=SETTINGS)
        return outcome_of(weft.hf.parallelize(trainer), resume)[1]

    def compare():
        whole = run("whole")
        torch.distributed.barrier()
        torch.testing.assert_close(
            run("resumed", str(tmp_path / "whole/checkpoint-5")), whole, rtol=0, atol=0
        )

    launch(2, tmp_path, compare)
