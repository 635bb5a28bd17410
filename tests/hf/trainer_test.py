"""`weft.hf.parallelize` under transformers' Trainer, against one process without weft."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from models import byte_tokenizer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from trainers import (
    assert_same_outcome,
    assert_trains_like_one_process,
    experts,
    launch,
    llama,
    lora,
    outcome_of,
    padding,
    rows_of_tokens,
    trainer_of,
)

import weft.hf


def encoder(head):
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return llama(head, "bert", num_labels=3, **dropouts)


def labelled(label_of, count=13, seed=0):
    return [
        row | {"labels": label_of(row["input_ids"])} for row in rows_of_tokens(count, seed=seed)
    ]


def classified(model, label_of, collator):
    data = {"train_dataset": labelled(label_of), "eval_dataset": labelled(label_of, 7, 1)}
    return {"model": model, "data_collator": collator(byte_tokenizer()), **data}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows_of_tokens())


class OwnHead(nn.Module):
    """A trained head on the whole results of a backbone."""

    def __init__(self, is_frozen=False):
        super().__init__()
        self.backbone = llama().model.requires_grad_(not is_frozen)
        self.head = nn.Conv1d(32, 256, 3, padding=2)

    def forward(self, input_ids, attention_mask, labels):
        states = self.backbone(input_ids, attention_mask).last_hidden_state
        logits = self.head(states.mT)[..., : input_ids.shape[1] - 1]
        losses = F.cross_entropy(logits, labels[:, 1:], reduction="none")
        return {"loss": (losses.sum(1) / attention_mask.sum(1)).mean()}


def token_losses(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")


def accuracy(prediction):
    right = prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]
    return {"rows": len(right), "sum": int(prediction.predictions[prediction.label_ids > 0].sum())}


class ForOneProcess(transformers.Trainer):
    """As the Trainer's documentation has it."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = token_losses(outputs.get("logits"), labels).sum() / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


class ForManyProcesses(ForOneProcess):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss * self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss


class WithoutTheCount(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        assert num_items_in_batch.item() > 0
        return (outputs.loss, outputs) if return_outputs else outputs[0]


class ReadsOutputs(transformers.Trainer):
    """The model's loss, a mean over rows from its logits and states, and a term of its weights."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        with torch.no_grad():
            assert type(outputs.logits) is torch.Tensor
        by_row = outputs["logits"][:, 20].logsumexp(1) + outputs.hidden_states[1][
            :, 9
        ].square().mean(1)
        loss = outputs.loss + by_row.mean() + model.model.norm.weight.square().sum() / 50
        return (loss, outputs) if return_outputs else loss


class CallsTheBackbone(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        states = model.model(inputs["input_ids"], inputs["attention_mask"])[0]
        loss = token_losses(model.lm_head(states), inputs["labels"]).sum()
        loss /= num_items_in_batch.to(loss.device).clamp(min=1)
        return (loss, {}) if return_outputs else loss


class MixesTerms(transformers.Trainer):
    """The Trainer's loss, a sum over tokens, and a mean over all positions of fixed-length rows."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = (
            loss
            + token_losses(outputs.logits / 2, inputs["labels"]).sum() / num_items_in_batch.item()
        )
        loss = loss + outputs.logits[:, :30].square().mean() + model.model.norm.weight.sum() / 9
        return (loss, outputs) if return_outputs else loss


class ReadsPadding(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.logits[:, -1].square().mean()
        return (loss, outputs) if return_outputs else loss


class CountsForItself(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        count = self.accelerator.gather((labels[:, 1:] != -100).sum()).sum()
        loss = token_losses(outputs.logits, labels).sum() / count * self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss


class Adversarial(transformers.Trainer):
    """It reads and changes the gradients between two backward passes."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss, weight = (
            super().training_step(model, inputs, num_items_in_batch),
            model.lm_head.weight,
        )
        self.accelerator.clip_grad_norm_(model.parameters(), 0.5)
        weight.data += (shift := weight.grad / weight.grad.norm())
        super().training_step(model, inputs, num_items_in_batch)
        weight.data -= shift
        return loss


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        rows = self.args.per_device_train_batch_size
        loader = DataLoader(self.train_dataset, rows, shuffle=True, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


SUBCLASSES = (
    ForOneProcess,
    ForManyProcesses,
    WithoutTheCount,
    ReadsOutputs,
    CallsTheBackbone,
    MixesTerms,
    CountsForItself,
    OwnLoader,
)
CASES = {
    "padding": lambda: {"settings": {"include_num_input_tokens_seen": "non_padding"}},
    "left padding": lambda: {"data_collator": padding("left")},
    "accumulation": lambda: {"settings": {"gradient_accumulation_steps": 3, "num_train_epochs": 2}},
    "no clipping": lambda: {"settings": {"max_grad_norm": 0, "learning_rate": 0.01}},
    "packing": lambda: {
        "data_collator": transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=True, return_seq_idx=True
        )
    },
    "LoRA": lambda: {"model": lora(), "settings": {"gradient_checkpointing": True}},
    "checkpointing": lambda: {"settings": {"gradient_checkpointing": True}},
    "reentrant checkpointing": lambda: {
        "settings": {
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": True},
        }
    },
    "experts": lambda: {"model": experts(), "settings": {"gradient_accumulation_steps": 2}},
    "soft cap, tied": lambda: {
        "model": llama(kind="gemma2", head_dim=8, final_logit_softcapping=2.0)
    },
    "label smoothing": lambda: {"settings": {"label_smoothing_factor": 0.1}},
    "loss function": lambda: {
        "compute_loss_func": lambda outputs, labels, num_items_in_batch: (
            token_losses(outputs.logits, labels).square().sum() / num_items_in_batch
        )
    },
    "metrics": lambda: {
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
    },
    "stream": lambda: {"train_dataset": Stream(), "settings": {"max_steps": 4}},
    "stream to evaluate on": lambda: {"eval_dataset": Stream()},
    "reads padding": lambda: {
        "kind": ReadsPadding,
        "data_collator": transformers.DataCollatorForLanguageModeling(
            byte_tokenizer(), False, pad_to_multiple_of=128
        ),
    },
    "adversarial": lambda: {"kind": Adversarial, "settings": {"gradient_accumulation_steps": 2}},
    "by length": lambda: {"settings": {"train_sampling_strategy": "group_by_length"}},
    "workers": lambda: {"settings": {"dataloader_num_workers": 1, "dataloader_drop_last": True}},
    "rows shorter than the ranks are many": lambda: {
        "model": llama("SequenceClassification", num_labels=3),
        "data_collator": transformers.DataCollatorWithPadding(byte_tokenizer()),
        "train_dataset": [{"input_ids": [5 + i], "labels": i % 3} for i in range(7)],
        "eval_dataset": [{"input_ids": [9 + i], "labels": i % 3} for i in range(5)],
    },
    "tables of positions": lambda: {
        "model": llama(kind="gpt2", attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    },
    **{each.__name__: functools.partial(dict, kind=each) for each in SUBCLASSES},
    "model_init": lambda: {"model_init": lambda: llama()},
    "sequence labels": lambda: classified(
        llama("SequenceClassification", num_labels=3),
        lambda ids: ids[0] % 3,
        transformers.DataCollatorWithPadding,
    ),
    "token labels": lambda: classified(
        encoder("TokenClassification"),
        lambda ids: [each % 3 for each in ids],
        transformers.DataCollatorForTokenClassification,
    ),
    "own head": lambda: {"model": OwnHead()},
    "own head, frozen backbone": lambda: {"model": OwnHead(is_frozen=True)},
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_like_one_process(case, tmp_path):
    assert_trains_like_one_process(
        lambda folder, rows: trainer_of(folder, rows, **CASES[case]()), tmp_path
    )


def test_other_grids_and_a_default_group_of_gloo(tmp_path):
    grids = (1, 1), (3, 1), (1, 2), (1, 4)
    assert_trains_like_one_process(trainer_of, tmp_path, grids, backend="gloo")


def test_bfloat16(tmp_path):
    assert_trains_like_one_process(
        functools.partial(trainer_of, settings={"bf16": True}),
        tmp_path,
        compare=functools.partial(assert_same_outcome, tolerance=2e-3, only=("loss", "eval_loss")),
    )


def test_a_random_collator_stays_in_step_under_dropout(tmp_path):
    """Shards of unequal length would advance the ranks' generators by different amounts."""

    def train():
        tokenizer, masks = byte_tokenizer(), []
        tokenizer.mask_token = "#"
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
        model = llama("MaskedLM", "bert", hidden_dropout_prob=0.5)
        model.bert.embeddings.register_forward_hook(lambda *call: masks.append(call[2][0, :9] == 0))
        settings = {"num_train_epochs": 2, "eval_strategy": "no"}
        outcome_of(
            weft.hf.parallelize(
                trainer_of(tmp_path, 2, model, settings=settings, data_collator=collator)
            )
        )
        dist.all_gather(of_ranks := [masks[-1].clone() for _ in range(2)], masks[-1])
        assert not torch.equal(*of_ranks) and not torch.equal(masks[-1], masks[-2])

    launch(2, tmp_path, train)


def test_neftune_has_the_noise_of_whole_rows(tmp_path):
    def train():
        model, greatest = llama(), []
        nn.init.zeros_(model.model.embed_tokens.weight)
        model.model.layers[0].register_forward_pre_hook(
            lambda _, x: greatest.append(x[0].detach().max())
        )
        settings = {"neftune_noise_alpha": 8, "max_steps": 1, "eval_strategy": "no"}
        rows = rows_of_tokens(4, 128, 128)
        outcome_of(
            weft.hf.parallelize(
                trainer_of(tmp_path, 4, model, settings=settings, train_dataset=rows)
            )
        )
        assert greatest[-1] == pytest.approx(8 / (128 * 32) ** 0.5, rel=0.01)

    launch(2, tmp_path, train)


def test_predictions_and_a_plain_model_afterwards(tmp_path):
    def predict():
        model, rows = llama(), rows_of_tokens(5, 40, 40)
        trainer = weft.hf.parallelize(trainer_of(tmp_path, 2, model), 2)
        got = trainer.predict(rows).predictions
        trainer.train()
        assert not any({"forward", "_weft"} & vars(each).keys() for each in model.modules())
        if dist.get_rank() == 0:  # alone, so nothing may communicate
            model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2)
            want = llama()(torch.tensor([row["input_ids"] for row in rows])).logits
            torch.testing.assert_close(torch.from_numpy(got), want, rtol=1e-4, atol=1e-4)

    launch(4, tmp_path, predict)


def test_all_ranks_start_from_the_first_ones_weights(tmp_path):
    def make(folder, rows):
        model = llama()
        if dist.is_initialized() and dist.get_rank():
            nn.init.normal_(model.lm_head.weight)
        return trainer_of(folder, rows, model)

    assert_trains_like_one_process(make, tmp_path, [(2, 2)])


def test_generating_over_a_split_cache_during_training(tmp_path):
    def generate(model):
        run = (
            functools.partial(weft.hf.generate, model) if dist.is_initialized() else model.generate
        )
        return run(torch.arange(5, 90)[None], max_new_tokens=3, do_sample=False)[0, -3:].tolist()

    class Generating(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            self.log({"in the step": sum(generate(self.model))})
            return super().compute_loss(model, *args, **kwargs)

        def evaluate(self, *args, **kwargs):
            self.log({"between steps": sum(generate(self.model))})
            return super().evaluate(*args, **kwargs)

    def make(folder, rows):
        return trainer_of(folder, rows, kind=Generating)

    assert_trains_like_one_process(make, tmp_path, [(2, 1)])
