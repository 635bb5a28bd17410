"""Calls of transformers' models inside `with cp:` give one process's results, or are refused."""

import copy
import inspect
from unittest import mock

import model_types
import pytest
import torch
import torch.nn.functional as F
import transformers
from attention import visible
from model_types import LENGTH, VOCABULARY, assert_same_share, outcome, tiny_model
from ranks import on_torch_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel


def backbone(kind, head, **settings):
    config = tiny_model(kind, **settings).config
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def random_ids(length=LENGTH):
    return torch.randint(3, VOCABULARY, (2, length))


@on_torch_ranks(1, 2)
def test_packed_and_padded_rows_keep_a_models_own_numbering(_rank):
    documents, ids = [[9, 1, 30], [25, 15]], random_ids(40)
    ids[:, [4, 30]] = 0  # padding, which RoBERTa does not count
    apart = [
        each[None] for row, sizes in zip(ids, documents, strict=True) for each in row.split(sizes)
    ]
    cp = ContextParallel(40, documents=documents)
    for kind, settings in {"bart": {}, "roberta": {}, "llama4_text": {"floor_scale": 4}}.items():
        model = tiny_model(kind, **settings)
        plain = copy.deepcopy(model)
        logits = torch.cat([plain(input_ids=each).logits[0, :-1] for each in apart])
        want = F.cross_entropy(logits, torch.cat([each[0, 1:] for each in apart]))
        want.backward()
        model.gradient_checkpointing_enable()
        with cp:
            loss = model(**cp.prepare_batch(ids), return_dict=False)[0]
        assert_same_share(cp, model, plain, loss, want)


@on_torch_ranks(2)
def test_a_rank_without_labels(_rank):
    cp, ids = ContextParallel(LENGTH, layout="contiguous"), random_ids()
    labels = ids.masked_fill(torch.arange(LENGTH) < 50, -100)
    for kind in ("whisper", "qwen2_moe"):
        model = tiny_model(kind)
        plain = copy.deepcopy(model)
        (want := model_types.whole_loss(plain, ids, labels)).backward()
        with cp:
            output = model(**cp.prepare_batch(ids, labels))
        assert_same_share(cp, model, plain, output.loss, want)
    assert_close(cp.sum(output.aux_loss), plain(ids).aux_loss)


@on_torch_ranks(2)
def test_positions_are_supplied_or_checked(_rank):
    ids, close = random_ids(), {"atol": 1e-3, "rtol": 1e-3}
    for kind, causal in (("llama", True), ("gpt2", True), ("bert", False), ("roberta", False)):
        cp = ContextParallel(LENGTH, causal=causal)
        model = backbone(kind, "", **({} if causal else {"is_decoder": False}))
        own, embeds = cp.shard(ids, 1), model.get_input_embeddings()(ids)
        gaps = torch.arange(LENGTH)[None] * 3 // 2 + 5
        for whole, arguments in [
            ({"input_ids": ids}, {"input_ids": own}),
            ({"input_ids": ids}, {"input_ids": own, "position_ids": cp.positions[None]}),
            ({"inputs_embeds": embeds}, {"inputs_embeds": cp.shard(embeds, 1)}),
            (
                {"input_ids": ids, "position_ids": gaps, "attention_mask": torch.ones_like(ids)},
                {"input_ids": own, "position_ids": cp.shard(gaps, 1), "attention_mask": own >= 0},
            ),
        ]:
            with cp:
                output = model(**arguments)
            assert_close(output[0], cp.shard(model(**whole)[0], 1), **close)
            assert "pooler_output" not in output
        with pytest.raises(weft.Error, match="position_ids do not rise at token"), cp:
            model(own, position_ids=torch.arange(own.shape[1])[None])


@on_torch_ranks(2)
def test_heads_and_arguments_that_see_only_the_shard(rank):
    cp, ids, model = ContextParallel(LENGTH), random_ids(), tiny_model("llama")
    batch, own = cp.prepare_batch(ids), cp.shard(ids, 1)
    tagger = backbone("llama", "ForTokenClassification")
    for message, call in {
        "would shift and average the labels": lambda: model(own, labels=own),
        "was given cu_seq_lens_q": lambda: model(own, cu_seq_lens_q=torch.tensor([0, LENGTH])),
        "attention_mask has shape": lambda: model(own, torch.ones_like(ids)),
        "not its forward method": lambda: model.forward(**batch),
        "differ in the batch": lambda: model(cp.shard(ids + rank, 1)),
        "a checkpoint holds all of": lambda: checkpoint(model, own, use_reentrant=False),
    }.items():
        with pytest.raises(weft.Error, match=message), cp:
            call()
    with cp:
        logits = tagger(own).logits
    assert_close(logits, cp.shard(tagger(ids).logits, 1), atol=1e-4, rtol=1e-4)


class Mixing(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_torch_ranks(2)
def test_the_probe_finds_what_no_list_knows(_rank, dtype):
    cp = ContextParallel(LENGTH)
    batch = cp.prepare_batch(random_ids())
    for function in (
        lambda x: x * x.shape[1] / 20,
        lambda x: x * torch.arange(x.shape[1])[:, None].cos().to(x),
    ):
        model = tiny_model("mixtral").to(dtype)
        with cp:
            model(**batch)
        model.model.norm = Mixing(model.model.norm, function)
        with pytest.raises(weft.Error, match="other results .* first in its logits"), cp:
            model(**batch)

    for function in lambda x: x + x.roll(1, 1), lambda x: x - x.mean(1, keepdim=True):
        model = tiny_model("mixtral").to(dtype)  # a hook is no part of what could run whole
        model.model.norm.register_forward_hook(lambda _m, _x, y, f=function: f(y))
        with pytest.raises(weft.Error, match=r"RMSNorm \(model.norm\) mixes tokens"), cp:
            model(**batch)

    model = tiny_model("llama").to(dtype)
    model.model.norm = Mixing(norm := model.model.norm, lambda x: x * (1 // 0))
    with pytest.raises(ZeroDivisionError), cp:
        model(**batch)
    model.model.norm = Mixing(norm, lambda x: x.view(2, len(cp.positions), -1))
    with pytest.raises(weft.Error, match="failed on a trial sequence"), cp:
        model(**batch)

    model = tiny_model("llama").to(dtype)
    model.loss_function = lambda logits, **_: logits.float().logsumexp(1).mean()
    with pytest.raises(weft.Error, match="loss of LlamaForCausalLM is not a sum"), cp:
        model(**batch)


def masks_given(model):
    """For each layer, whether its last call had a mask."""
    given = {}
    for index, layer in enumerate(model.base_model.layers):
        layer.register_forward_pre_hook(
            lambda _layer, _args, options, index=index: given.update(
                {index: options["attention_mask"] is not None}
            ),
            with_kwargs=True,
        )
    return given


@on_torch_ranks(1, 2)
def test_a_sliding_window_builds_no_mask(_rank):
    """Windows within the probe's length and beyond it, in every layer or in every other."""
    cp, ids = ContextParallel(150), random_ids(150)
    for kind, window, is_reentrant in (
        ("mistral", 9, None),
        ("mistral", 60, False),
        ("gemma3_text", 9, True),
        ("gemma3_text", 60, None),
    ):
        model = tiny_model(kind, sliding_window=window, max_position_embeddings=150)
        plain, given = copy.deepcopy(model), masks_given(model)
        (want := model_types.whole_loss(plain, ids, ids)).backward()
        if is_reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        with cp:
            loss = model(**cp.prepare_batch(ids)).loss
        assert_same_share(cp, model, plain, loss, want)
        assert list(given.values()) == [False] * model_types.LAYERS
        assert_close(model(ids).logits, plain(ids).logits)
        assert any(given.values())

    cp = ContextParallel(150, causal=False)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": model_types.LAYERS}
    config = transformers.ModernBertConfig(**sizes, local_attention=100, initializer_range=0.2)
    encoder = transformers.ModernBertModel(config).eval()
    want, given = encoder(ids)[0], masks_given(encoder)
    with cp:
        got = encoder(cp.shard(ids, 1), position_ids=cp.positions[None])[0]
    assert_close(got, cp.shard(want, 1), atol=1e-4, rtol=1e-4)
    assert list(given.values()) == [False] * model_types.LAYERS


@on_torch_ranks(1, 2)
def test_a_mask_that_says_more_than_its_window_is_refused(_rank):
    cp, ids = ContextParallel(150), random_ids(150)
    batch = cp.prepare_batch(ids)
    for window, message in ((None, "window is unlimited"), (70, "window is 70 tokens")):
        model = tiny_model("qwen2", sliding_window=60, layer_types=["sliding_attention"] * 3)
        model.model.layers[-1].self_attn.sliding_window = window
        with pytest.raises(weft.Error, match=f"{message}, but that of its mask"), cp:
            model(**batch)

    # A layer that takes its window from a mask of its own making, and names none.
    model = tiny_model("qwen2", sliding_window=9, layer_types=["sliding_attention"] * 3)
    (layer := model.model.layers[-1].self_attn).sliding_window = None
    layer.register_forward_pre_hook(
        lambda _layer, args, options: (
            args,
            options | {"attention_mask": copy.copy(options["attention_mask"])},
        ),
        with_kwargs=True,
    )
    with pytest.raises(weft.Error, match="is not the causal one with its window"), cp:
        model(**batch)

    # Chunks under the name of a window, which look alike within the probe's length.
    model = tiny_model("mistral", sliding_window=60, attention_chunk_size=60)
    source, chunks = inspect.getmodule(model), transformers.masking_utils.create_chunked_causal_mask
    with (
        mock.patch.object(source, "create_sliding_window_causal_mask", chunks),
        pytest.raises(weft.Error, match="its mask has a chunk of 60 tokens"),
        cp,
    ):
        model(**batch)


@on_torch_ranks(2)
def test_rules_of_lengths_that_the_probe_does_not_reach(_rank):
    cp, model, ids = ContextParallel(LENGTH, window=9), tiny_model("llama"), random_ids()
    with cp:  # a window of the user's, which the model does not have
        logits = model(cp.shard(ids, 1)).logits
    want = model(ids, attention_mask=visible(LENGTH, window=9)).logits
    assert_close(logits, cp.shard(want, 1), atol=1e-4, rtol=1e-4)
    assert outcome("moshi")[0] == "right"  # whose mask ignores its window
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "long_mscale": 1.2}
    rope |= {"short_mscale": 1.0, "original_max_position_embeddings": 64}
    assert outcome("phimoe", rope_parameters=rope)[0] == "right"


class Scorer(nn.Module):
    def __init__(self, kind, pool):
        super().__init__()
        self.model, self.pool = tiny_model(kind), pool

    def forward(self, input_ids, **arguments):
        return self.pool(self.model(input_ids, **arguments).logits)


@on_torch_ranks(2)
def test_a_module_around_a_model(_rank):
    cp, ids = ContextParallel(LENGTH), random_ids()
    for kind in ("llama", "bart"):
        model = Scorer(kind, torch.tanh)
        with cp:
            results = [model(cp.shard(ids, 1)), model(**cp.prepare_batch(ids))]
        assert_close(results, [cp.shard(model(ids), 1)] * 2, atol=1e-4, rtol=1e-4)
    with pytest.raises(weft.Error, match="Scorer pools"), cp:
        Scorer("llama", lambda logits: logits[:, -1])(**cp.prepare_batch(ids))


@on_torch_ranks(2)
def test_the_probe_leaves_dropout_as_it_would_be(_rank):
    cp, model = ContextParallel(LENGTH), tiny_model("gpt2", resid_pdrop=0.3)
    batch, losses = cp.prepare_batch(random_ids()), []
    for _ in ("with the probe", "without"):
        torch.manual_seed(5)
        with cp:
            losses.append(model(**batch).loss)
    assert losses[0] == losses[1] and model.training


@on_torch_ranks(2)
def test_the_probe_leaves_autocast_as_it_would_be(_rank):
    cp, model = ContextParallel(LENGTH), tiny_model("llama")
    batch, grads = cp.prepare_batch(random_ids()), []
    for _ in ("with the probe", "without"):
        with cp, torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*grads, atol=0, rtol=0)


@on_torch_ranks(2)
def test_mistakes_around_a_prepared_batch(_rank):
    cp, model = ContextParallel(LENGTH), tiny_model("llama")
    model(**cp.prepare_batch(random_ids())).loss.backward()
    with pytest.raises(weft.Error, match="call the model inside `with cp:`"):
        cp.reduce_gradients(model)

    for edit in (torch.Tensor.masked_fill, torch.Tensor.masked_fill_):
        batch = cp.prepare_batch(random_ids())
        batch["labels"] = edit(batch["labels"], batch["labels"] < 50, -100)
        with pytest.raises(weft.Error, match="have changed since cp.prepare_batch"), cp:
            model(**batch)

    batch = cp.prepare_batch(random_ids())
    with cp:
        rows = [
            model(
                **{
                    k: v[row, None] if torch.is_tensor(v) and v.ndim else v
                    for k, v in batch.items()
                }
            )
            for row in range(2)
        ]
        assert_close(rows[0].loss + rows[1].loss, model(**batch).loss)
    with pytest.raises(weft.Error, match="position_ids have a gap"), cp:
        model(batch["input_ids"], position_ids=2 * batch["position_ids"])


@on_torch_ranks(2)
def test_what_rotary_positions_and_random_tokens_would_hide(_rank):
    class Numbering(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.table = backbone("llama", ""), nn.Embedding(LENGTH, 64)

        def forward(self, x):
            return self.model(inputs_embeds=x + self.table.weight[: x.shape[1]])[0]

    cp = ContextParallel(LENGTH)
    with pytest.raises(weft.Error, match="same positions on every rank, as v"), cp:
        Numbering()(cp.shard(torch.randn(2, LENGTH, 64), 1))

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    tokens = {"vocab_size": 5000, "mask_token_id": 7, "pad_token_id": 0}
    config = transformers.EsmConfig(**sizes, **tokens, intermediate_size=16, token_dropout=True)
    cp = ContextParallel(LENGTH, causal=False)
    with pytest.raises(weft.Error, match="EsmModel gives other results on a shard"), cp:
        transformers.EsmModel(config).eval()(cp.shard(random_ids(), 1))
