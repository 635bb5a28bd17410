"""Heads other than the language model's give one process's results, losses and gradients."""

import copy

import model_types
import peft
import pytest
import sweep
import torch
import torch.nn.functional as F
import transformers
from model_types import VOCABULARY, assert_same_share, difference, tiny_model
from ranks import FULL, on_torch_ranks
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import weft
from weft.torch import ContextParallel

LENGTH = 41
SIZES = (1, 2, 3) if FULL else (2,)
TOKENS = torch.arange(LENGTH)
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
ENCODERS = ("bert", "roberta", "modernbert", "albert")
SEQUENCES, EACH_TOKEN = "SequenceClassification", "TokenClassification"


@pytest.fixture(autouse=True)
def imported():
    model_types.import_types([*ENCODERS, "llama", "gpt2", "mixtral", "bart"])


def context(kind):
    return ContextParallel(LENGTH, causal=kind not in ENCODERS)


def padded():
    mask = torch.stack([TOKENS >= 0, TOKENS >= 9, TOKENS < 30, TOKENS < 3]).long()
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def assert_same_step(cp, model, plain, loss, want):
    loss.backward()
    want.backward()
    cp.reduce_gradients(model)
    assert (problem := difference(model, plain, loss, want)) is None, (type(model), problem)


def check_step(cp, model, batch, whole_logits, **more):
    plain = copy.deepcopy(model)
    want = plain(**batch, **more)
    with cp:
        got = model(**cp.prepare_batch(**batch), **more)
    if whole_logits:
        assert_close(got.logits, want.logits, **CLOSE)
    want.loss.backward()
    assert_same_share(cp, model, plain, got.loss, want.loss)


@on_torch_ranks(*SIZES)
def test_sequence_classification(_rank):
    targets = [torch.randn(4), torch.tensor([0, 2, 1, 1]), torch.rand(4, LENGTH).round()]
    for kind in ("llama", "bert", "gpt2", "roberta", "modernbert", "albert"):
        cp = context(kind)
        for labels, classes in zip(targets, (1, 3, LENGTH), strict=True):
            model = tiny_model(kind, SEQUENCES, num_labels=classes, classifier_pooling="mean")
            check_step(cp, model, padded() | {"labels": labels}, True)
            if kind != "llama":
                break


@on_torch_ranks(2)
def test_a_head_that_reads_padding(_rank):
    cp, batch = context("llama"), padded() | {"labels": torch.randn(4)}
    check_step(cp, tiny_model("llama", SEQUENCES, num_labels=1, pad_token_id=1), batch, True)
    model = tiny_model("llama", SEQUENCES, num_labels=1)
    model.score.register_forward_pre_hook(lambda _, args: args[0] + args[0].mean(1, keepdim=True))
    check_step(cp, model, batch, True)


def pairwise(scores):
    return -F.logsigmoid(scores[:2] - scores[2:]).mean()


class Reward(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, **_):
        return pairwise(self.model(input_ids, attention_mask).logits)


@on_torch_ranks(2)
def test_a_head_that_pools_at_padding_without_keys(_rank):
    """It takes the last token that is not the configuration's pad token."""
    settings = {"attn_implementation": "eager", "sliding_window": 12}
    cp, batch, model = context("gemma2"), padded(), tiny_model("gemma2", SEQUENCES, **settings)
    batch["input_ids"].clamp_(min=1)
    with pytest.warns(UserWarning, match="with the configuration's pad_token_id"), cp:
        model(**cp.prepare_batch(**batch))


@pytest.mark.parametrize("how", ["plain", "frozen", "lora", "module", "ddp", "fsdp", "checkpoint"])
@on_torch_ranks(2)
def test_a_reward_model(_rank, how):
    cp, batch, model = context("llama"), padded(), tiny_model("llama", SEQUENCES, num_labels=1)
    if how == "frozen":
        model.model.requires_grad_(False)
    elif how == "lora":
        config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    plain, called, labels = copy.deepcopy(model), model, torch.randn(4)
    if how == "ddp":
        called = nn.parallel.DistributedDataParallel(model)
    elif how == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module)
    elif how == "checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": True})

    with cp:
        if how == "module":
            loss = Reward(model)(**cp.prepare_batch(**batch))
        else:
            loss = pairwise(called(**cp.prepare_batch(**batch)).logits)
    assert_same_step(cp, model, plain, loss, pairwise(plain(**batch).logits))

    # The share is one like any other: it may be completed, and added to a whole loss.
    with cp:
        output = called(**cp.prepare_batch(**batch, labels=labels))
    want = plain(**batch, labels=labels)
    loss = cp.sum(output.loss) + pairwise(output.logits)
    assert_same_step(cp, model, plain, loss, want.loss + pairwise(want.logits))


@on_torch_ranks(2)
def test_a_heads_dropout_is_the_first_ranks(rank):
    cp, batch = context("bert"), padded() | {"labels": torch.tensor([0, 1, 1, 0])}
    model = tiny_model("bert", SEQUENCES, classifier_dropout=0.5)
    plain = copy.deepcopy(model)
    torch.manual_seed(0)
    want, after_head = plain(**batch).loss, torch.get_rng_state()
    untouched = torch.manual_seed(rank).get_state()
    with cp:
        loss = model(**cp.prepare_batch(**batch)).loss
    assert torch.equal(torch.get_rng_state(), untouched if rank else after_head)
    assert_same_step(cp, model, plain, cp.sum(loss), want)


@pytest.mark.full
@on_torch_ranks(2)
def test_a_compiled_reward_model(_rank):
    cp, model = context("llama"), tiny_model("llama", SEQUENCES, num_labels=1, num_hidden_layers=1)
    plain, counter, counts = copy.deepcopy(model), CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(model, backend=counter)
    for _ in range(3):
        batch = padded()
        with cp:
            loss = pairwise(compiled(**cp.prepare_batch(**batch)).logits)
        assert_same_step(cp, model, plain, loss, pairwise(plain(**batch).logits))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1] > 0


@on_torch_ranks(*SIZES)
def test_a_label_for_each_token(_rank):
    batch = padded()
    for kind, head in (("llama", EACH_TOKEN), ("bert", EACH_TOKEN), ("roberta", "MaskedLM")):
        cp, model = context(kind), tiny_model(kind, head, classifier_dropout=0.0)
        # The first token has a label, and so has some padding.
        labels = torch.randint(2, (4, LENGTH)).masked_fill(TOKENS > 33, -100)
        check_step(cp, copy.deepcopy(model), batch | {"labels": labels}, False)
        own = {key: cp.shard(each, 1) for key, each in (batch | {"labels": labels}).items()}
        with cp:
            loss = model(**own).loss
            assert model(**cp.prepare_batch(**batch)).loss is None
        assert_close(cp.sum(loss), model(**batch, labels=labels).loss)


@on_torch_ranks(*SIZES)
def test_question_answering(_rank):
    starts, ends = torch.tensor([0, 20, 99, 1]), torch.tensor([[40], [22], [99], [2]])
    for kind in ("llama", "bert"):
        model = tiny_model(kind, "QuestionAnswering")
        check_step(
            context(kind), model, padded(), False, start_positions=starts, end_positions=ends
        )


@on_torch_ranks(*SIZES)
def test_logits_to_keep(_rank):
    cp, batch, model = context("llama"), padded(), tiny_model("llama")
    rows, chosen = torch.arange(4)[:, None], torch.randint(LENGTH, (4, 3))
    some, is_kept = torch.tensor([40, 2, -5, 2]), torch.rand(4, LENGTH) < 0.1
    plain = copy.deepcopy(model)
    for keep, index in (
        (1, (slice(None), slice(-1, None))),
        (99, ...),
        (some, (slice(None), some)),
        (chosen, (rows, chosen)),
        (is_kept, is_kept),
    ):
        want = plain(**batch).logits[index]
        with cp:
            output = model(**cp.prepare_batch(**batch), logits_to_keep=keep)
        assert_close(output.logits, want, **CLOSE)
        assert (output.loss is not None) == (index is ...)
        losses = (each.logsumexp(-1).square().mean() for each in (output.logits, want))
        assert_same_step(cp, model, plain, *losses)

    labels = batch["input_ids"].masked_fill(TOKENS < 36, -100)
    for kind in ("mixtral", "bart"):
        model = tiny_model(kind)
        plain = copy.deepcopy(model)
        with cp:
            loss = model(**cp.prepare_batch(batch["input_ids"], labels), logits_to_keep=6).loss
        want = model_types.whole_loss(plain, batch["input_ids"], labels)
        assert_same_step(cp, model, plain, cp.sum(loss), want)


@on_torch_ranks(2)
def test_what_a_head_cannot_do_is_refused(rank):
    cp, ids = context("llama"), torch.randint(3, VOCABULARY, (2, LENGTH))
    own, model = cp.shard(ids, 1), tiny_model("llama")
    scorer, tagger, smoothing, stacking = (
        tiny_model("llama", head) for head in (SEQUENCES, EACH_TOKEN, EACH_TOKEN, SEQUENCES)
    )
    smoothing.loss_function = lambda logits, labels, _: F.cross_entropy(
        logits.mT, labels, label_smoothing=0.3
    )
    stacking.model.norm.register_forward_hook(lambda *call: vars(stacking).update(seen=call[2]))
    stacking.score.register_forward_hook(lambda *call: call[2] + stacking.seen.mean())
    classes, edited = torch.tensor([0, 1]), cp.prepare_batch(ids, ids % 2)
    for message, call in {
        "have other logits_to_keep": lambda: model(own, logits_to_keep=3 * rank),
        "choose among all 41 tokens": lambda: model(own, logits_to_keep=torch.tensor([41])),
        "have other labels": lambda: scorer(own, labels=classes * rank),
        "was given num_items_in_batch": lambda: scorer(own, labels=classes, num_items_in_batch=4),
        "must be a class for each of this rank's": lambda: tagger(own, labels=ids % 2),
        "have changed since": lambda: tagger(**edited | {"labels": own % 2}),
        "is not the mean cross-entropy": lambda: smoothing(own, labels=own % 2),
        "pools more than its backbone's last states": lambda: stacking(own),
    }.items():
        with pytest.raises(weft.Error, match=message), cp:
            call()
    with pytest.raises(weft.Error, match="have other labels"):
        cp.prepare_batch(ids, torch.full((2,), 0.25 * rank))


def by_token(ids):
    return (ids % 2).masked_fill(ids == 0, -100)


# The arguments for `prepare_batch`, and those for the model.
LABELS = {
    SEQUENCES: lambda ids: ({"labels": ids[:, 0] % 2}, {}),
    EACH_TOKEN: lambda ids: ({"labels": by_token(ids)}, {}),
    "MaskedLM": lambda ids: ({"labels": by_token(ids)}, {}),
    "QuestionAnswering": lambda ids: (
        {},
        {"start_positions": ids[:, 0] % 40, "end_positions": ids[:, 1] % 40},
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("head", LABELS)
def test_no_type_with_such_a_head_is_silently_wrong(head):
    def task(model, cp=None):
        rng, tokens = torch.Generator().manual_seed(0), torch.arange(model_types.LENGTH)
        mask = torch.stack([tokens >= 0, tokens < 50]).long()
        ids = torch.randint(3, VOCABULARY, mask.shape, generator=rng) * mask
        labels, more = LABELS[head](ids)
        batch = {"input_ids": ids, "attention_mask": mask} | labels
        return model.eval()(**(cp.prepare_batch(**batch) if cp else batch), **more).loss

    configs = getattr(transformers, f"AutoModelFor{head}")._model_mapping._model_mapping
    results = sweep.run({head: sorted(configs)}, task=task)
    for each in results:
        print(*each[1:4])
    assert not [each for each in results if each.outcome in ("wrong", "failed")]
    assert [each.outcome for each in results].count("right") > len(results) / 3
