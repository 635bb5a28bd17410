"""Models that write attention out, and ALiBi. The sweep covers their plain training step."""

import copy
from functools import partial

import model_types
import pytest
import torch
import torch.nn.functional as F
from budgets import smallest_budget
from model_types import VOCABULARY, assert_same_share, tiny_model, whole_loss
from ranks import on_torch_ranks
from torch.testing import assert_close

import weft
from weft.torch import ContextParallel
from weft.torch._attention.hf.deferred import DeferringScores

ALIBI = ("bloom", "mpt", "falcon+alibi")
KINDS = (*ALIBI, "gpt_neo", "xglm")


@pytest.fixture(autouse=True)
def imported():
    model_types.import_types([*KINDS, "roformer", "cpmant", "big_bird"])


def check_step(cp, model, ids, labels, want_of=None, checkpoints=False, **batch):
    plain = copy.deepcopy(model)
    (want := want_of(plain) if want_of else whole_loss(plain, ids, labels, **batch)).backward()
    if checkpoints:
        model.gradient_checkpointing_enable()
    with cp:
        loss = model(**cp.prepare_batch(ids, labels, **batch)).loss
    assert_same_share(cp, model, plain, loss, want)


@on_torch_ranks(3)
def test_falcons_bias_is_rounded_as_in_one_process(_rank):
    """With 12 heads and 400 tokens, bfloat16 holds few of the slopes' multiples."""
    ids = torch.randint(3, VOCABULARY, (1, 400))
    sizes = {"hidden_size": 48, "num_attention_heads": 12, "num_hidden_layers": 1}
    for settings in (
        {"multi_query": False, "num_kv_heads": 12},
        {"multi_query": True, "num_kv_heads": 1, "attn_implementation": "eager"},
        {"new_decoder_architecture": True, "num_kv_heads": 2},
    ):
        check_step(ContextParallel(400), tiny_model("falcon+alibi", **sizes, **settings), ids, ids)


@on_torch_ranks(1, 3)
def test_padded_rows_under_checkpoints(_rank):
    tokens = torch.arange(71)
    mask = torch.stack([tokens >= 30, tokens < 12, tokens >= 0]).long()
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    for kind in KINDS:
        model = tiny_model(kind)
        check_step(ContextParallel(71), model, ids, labels, checkpoints=True, attention_mask=mask)


@on_torch_ranks(2)
def test_documents_are_as_if_run_alone(_rank):
    documents, ids = [[9, 1, 30], [25, 15]], torch.randint(3, VOCABULARY, (2, 40))
    apart = [each for row, sizes in zip(ids, documents, strict=True) for each in row.split(sizes)]

    def want_of(model):
        logits = torch.cat([model(input_ids=each[None]).logits[0, :-1] for each in apart])
        return F.cross_entropy(logits, torch.cat([each[1:] for each in apart]))

    cp = ContextParallel(40, documents=documents)
    for kind in KINDS:
        check_step(cp, tiny_model(kind), ids, ids, want_of)
    with pytest.raises(weft.Error, match="RoFormer rotates all rows"), cp:
        tiny_model("roformer")(**cp.prepare_batch(ids))


@on_torch_ranks(2)
def test_a_window_in_a_buffer_applies_at_any_length(_rank):
    ids = torch.randint(3, VOCABULARY, (2, 120))
    for window in (7, 50, 70, 125):  # within the probe's row, a shard and the sequence, and beyond
        check_step(ContextParallel(120), tiny_model("gpt_neo", window_size=window), ids, ids)


@on_torch_ranks(3)
def test_the_layers_dropout_applies_on_any_number_of_ranks(_rank):
    ids, model = torch.randint(3, VOCABULARY, (2, 50)), tiny_model("bloom", attention_dropout=0.5)

    def loss(cp):
        torch.manual_seed(1)
        with cp:
            return cp.sum(model(**cp.prepare_batch(ids)).loss).item()

    with weft.Group(0, 1) as alone:
        split, whole = loss(ContextParallel(50)), loss(ContextParallel(50, alone))
    model.eval()
    assert split == pytest.approx(whole, rel=1e-5)
    assert loss(ContextParallel(50)) == pytest.approx(whole_loss(model, ids, ids).item(), rel=1e-5)
    assert loss(ContextParallel(50)) != pytest.approx(split, rel=1e-3)


@on_torch_ranks(2)
def test_bfloat16_is_no_worse_than_one_process(_rank):
    cp, ids = ContextParallel(120), torch.randint(3, VOCABULARY, (2, 120))
    for kind in ALIBI:
        model = tiny_model(kind)
        want = model(ids).logits
        with torch.autocast("cpu"):
            plain = model(ids).logits
            with cp:
                got = cp.unshard(model(cp.shard(ids, 1)).logits, 1)
        assert (got - want).norm() <= 1.2 * (plain - want).norm()


@on_torch_ranks(2)
def test_under_the_memory_planner(_rank):
    """It looks at the input of each module, which for the weights' dropout has no values."""
    cp, ids = ContextParallel(60), torch.randint(3, VOCABULARY, (128, 60))
    batch = cp.prepare_batch(ids)

    def step(model):
        with cp:
            model(**batch).loss.backward()

    for kind in KINDS:
        # With fewer layers Bloom saves so little that its smallest budget may fit the plain step.
        model = tiny_model(kind, **{"n_layer": 5} if kind == "bloom" else {})
        plain = copy.deepcopy(model)
        least = smallest_budget(model, partial(step, model))
        assert weft.torch.auto_recompute(model, partial(step, model), least).actions
        with cp:
            loss = model(**batch).loss
        (want := whole_loss(plain, ids, ids)).backward()
        assert_same_share(cp, model, plain, loss, want, kind)


@on_torch_ranks(2)
def test_a_compiled_model(_rank):
    cp, ids = ContextParallel(30), torch.randint(3, VOCABULARY, (2, 30))
    model = tiny_model("bloom", n_layer=1)
    want = whole_loss(model, ids, ids)
    with cp:
        loss = torch.compile(model, backend="eager")(**cp.prepare_batch(ids)).loss
    assert_close(cp.sum(loss), want)


@on_torch_ranks(2)
def test_other_attention_is_refused_by_its_cause(_rank):
    cp, ids = ContextParallel(30), torch.randint(3, VOCABULARY, (2, 30))
    for kind, message in {
        "cpmant": "CpmAntAttention adds a bias to its attention scores that depends on the query",
        "big_bird": 'load the model with attention_type="original_full"',
    }.items():
        with pytest.raises(weft.Error, match=message), cp:
            tiny_model(kind)(cp.shard(ids, 1))


@on_torch_ranks(1)
def test_only_the_steps_of_attention_are_deferred(_rank):
    def refuse(reason):
        raise ValueError(reason)

    x, causal = torch.randn(2, 3, 5, 4), torch.ones(5, 5).tril()
    softmax = partial(F.softmax, dim=-1)

    def hides_in_a_view(scores):
        scores.view(6, 5, 5).masked_fill_(causal == 0, -torch.inf)
        return softmax(scores)

    for steps, message in (
        (lambda scores: softmax(scores.tanh()), "applies tanh to its attention scores"),
        (lambda scores: softmax(1 / scores), "applies (rdiv|reciprocal)"),
        (lambda scores: scores.softmax(2), "applies softmax"),
        (lambda scores: scores, "applies matmul to its attention scores"),
        (lambda scores: softmax(scores) * causal, "applies mul to its attention weights"),
        (lambda scores: softmax(scores * causal), "applies softmax"),
        (lambda scores: softmax(scores.mT), "applies mT"),
        (lambda scores: softmax(scores.view(3, 2, 5, 5)), "applies view"),
        (lambda scores: softmax(scores.masked_fill(causal == 0, -5)), "applies masked_fill"),
        (lambda scores: softmax(scores + causal), "adds a bias"),
        (lambda scores: softmax(scores + scores), "applies add"),
        (lambda scores: softmax((scores + x[..., :1].mT) * 2), "applies mul"),
        (hides_in_a_view, "uses its attention scores twice"),
    ):
        with pytest.raises(ValueError, match=message), DeferringScores(2, 5, None, refuse):
            steps(x @ x.mT) @ x
