"""Small training runs under transformers' and TRL's trainers: in one process without weft, and on
ranks with it."""

import functools
import os
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from models import byte_tokenizer
from ranks import run_ranks
from torch.distributed.tensor import DTensor

import weft.hf

# Enough classes that a shard's head is tiled, and rows that leave the last batch short.
VOCABULARY, ROWS, BATCH = 4096, 13, 4
# Operations and TRL's tokens count the padding, of which a group's batch has less.
INCOMPARABLE = ("runtime", "per_second", "preparation_time", "flos", "num_tokens")


def llama(head="CausalLM", kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 96}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"pad_token_id": 0, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def lora(**settings):
    import peft  # which a machine for the tests of devices need not have

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **settings
    )
    return peft.get_peft_model(llama(), config)


def experts():
    return llama(kind="mixtral", output_router_logits=True, router_aux_loss_coef=0.5)


def rows_of_tokens(count=ROWS, shortest=30, longest=120, seed=0):
    rng = torch.Generator().manual_seed(seed)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=rng).tolist()
    return [{"input_ids": torch.randint(3, 256, (n,), generator=rng).tolist()} for n in lengths]


def padding(side="right"):
    """A row's first token is predicted only from padding before it, so then all rows get some."""
    tokenizer = byte_tokenizer()
    tokenizer.padding_side = side
    return transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm=False, pad_to_multiple_of=128 if side == "left" else None
    )


def arguments(folder, rows, config=transformers.TrainingArguments, **settings):
    """Plain SGD, so that a weight is as far off as its gradients are."""
    defaults = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return config(output_dir=str(folder), **defaults | settings)


def trainer_of(folder, rows, model=None, kind=transformers.Trainer, settings=(), **parts):
    defaults = {"train_dataset": rows_of_tokens(), "eval_dataset": rows_of_tokens(7, seed=1)}
    defaults |= {"data_collator": padding()}
    model = None if "model_init" in parts else model or llama()
    return kind(model, arguments(folder, rows, **dict(settings)), **defaults | parts)


def launch(size, folder, function, backend="weft"):
    """Calls `function()` as a launcher's ranks would. One process has no launcher."""

    def rank_main(rank):
        torch.set_num_threads(1)
        transformers.logging.set_verbosity_error()
        warnings.simplefilter("ignore", FutureWarning)
        os.environ.update(OMP_NUM_THREADS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        if size > 1:
            os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
            os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
            dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
        function()
        if size > 1:
            dist.barrier()
            dist.destroy_process_group()

    store = folder / f"store{len(list(folder.glob('*')))}-{os.urandom(4).hex()}"
    run_ranks(size, rank_main)


def outcome_of(trainer, resume=None):
    """The logs and the final weights."""
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    logs = [
        {key: value for key, value in entry.items() if not key.endswith(INCOMPARABLE)}
        for entry in trainer.state.log_history
    ]
    weights = {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().cpu().float()
        for name, each in trainer.model.named_parameters()
    }
    return logs, weights


def assert_same_outcome(got, want, tolerance=1e-4, only=None):
    assert len(got[0]) == len(want[0]) > 1
    for own, wanted in zip(got[0], want[0], strict=True):
        own, wanted = (
            {k: v for k, v in each.items() if not only or k in only} for each in (own, wanted)
        )
        assert own == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10), (own, wanted)
    if not only:
        torch.testing.assert_close(got[1], want[1], rtol=tolerance, atol=tolerance / 10)


def save_outcome_of_one_process(make, folder):
    def train():
        (folder / "outcome").write_bytes(pickle.dumps(outcome_of(make(folder / "plain", BATCH))))

    launch(1, folder, train)


def assert_trains_like_one_process(
    make, folder, grids=((2, 1), (2, 2)), compare=assert_same_outcome, backend="weft", **options
):
    """`make(folder, rows)` gives a trainer. A grid is the context ranks and the groups."""

    def train(context_ranks, groups):
        trainer = make(folder / f"{context_ranks}x{groups}", BATCH // groups)
        weft.hf.parallelize(trainer, context_ranks, **options)
        compare(outcome_of(trainer), pickle.loads((folder / "outcome").read_bytes()))

    save_outcome_of_one_process(make, folder)
    for grid in grids:
        launch(grid[0] * grid[1], folder, functools.partial(train, *grid), backend)
