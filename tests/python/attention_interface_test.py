"""Inside `with cp:` weft stands in for whichever attention function a transformers model has."""

import copy
import inspect
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from attention import visible
from model_types import LENGTH, VOCABULARY, difference, outcome, tiny_model, whole_loss
from ranks import on_torch_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama

import weft
from weft.torch import ContextParallel

EAGER = {"attn_implementation": "eager"}
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def random_ids(length=LENGTH):
    return torch.randint(3, VOCABULARY, (2, length))


def assert_same_step(cp, model, wrap=lambda model: model, plain=None):
    """The backward pass runs after the block."""
    ids, plain = random_ids(cp.length), plain or copy.deepcopy(model)
    (want := whole_loss(plain, ids, ids)).backward()
    wrapped = wrap(model)
    with cp:
        loss = wrapped(**cp.prepare_batch(ids)).loss
    loss.backward()
    cp.reduce_gradients(wrapped)
    assert difference(model, plain, cp.sum(loss.detach()), want) is None


def checkpointed(is_reentrant):
    def wrap(model):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return model

    return wrap


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


@on_torch_ranks(2)
def test_caps_sinks_and_chunks_under_wrappers(_rank):
    cp = ContextParallel(LENGTH)
    for kind in ("gemma2", "gpt_oss", "llama4_text"):
        for wrap in (checkpointed(True), checkpointed(False), DistributedDataParallel, sharded):
            model = tiny_model(kind)
            model.config.output_router_logits = False  # a reentrant checkpoint detaches them
            settings = copy.deepcopy(vars(model.config))
            assert_same_step(cp, model, wrap)
            assert vars(model.config) == settings
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    assert_same_step(cp, peft.get_peft_model(tiny_model("gpt_oss"), lora))


@on_torch_ranks(2)
def test_the_tiny_models_depend_on_their_options(_rank):
    """Otherwise the sweep would pass without them."""
    ids = random_ids()
    for kind, settings in (
        ("gemma2", {"attn_logit_softcapping": 1e4}),
        ("vaultgemma", {"attn_logit_softcapping": 1e4}),
        ("gpt_oss", {"sliding_window": LENGTH}),
        ("llama4_text", {"attention_chunk_size": LENGTH}),
        ("llama4_text", {"attn_temperature_tuning": False}),
        ("falcon+alibi", {"alibi": False}),
    ):
        model, other = (tiny_model(kind, **EAGER | each) for each in ({}, settings))
        for each in (model, other):
            whole_loss(each, ids, ids).backward()
        assert "the gradient" in difference(model, other, 1.0, 1.0), settings


class Squares(TorchDispatchMode):
    """Collects the operators that give a tensor of `tokens` by `tokens`."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.found = tokens, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.note(func, result)
        return result

    def note(self, func, result):
        shapes = [each.shape for each in tree_leaves(result) if torch.is_tensor(each)]
        self.found += [func for shape in shapes if shape.count(self.tokens) > 1]


@on_torch_ranks(2)
def test_no_implementation_builds_a_mask(_rank):
    cp = ContextParallel(LENGTH)
    batch = cp.prepare_batch(random_ids())
    for kind, name in (
        ("gpt_oss", "eager"),
        ("gemma2", "flex_attention"),
        ("llama4_text", "sdpa"),
        ("llama4_text", "eager"),
    ):
        model = tiny_model(kind, attn_implementation=name)
        with Squares(len(cp.positions)) as squares, cp:
            model(**batch)
        assert not squares.found
    with Squares(len(cp.positions)) as squares:
        model(**batch)
    assert squares.found


@pytest.mark.parametrize("kind", ["gemma2", pytest.param("gpt_oss", marks=pytest.mark.full)])
@on_torch_ranks(2)
def test_a_compiled_model(_rank, kind):
    cp, model = ContextParallel(LENGTH), tiny_model(kind)
    squares, targets = Squares(len(cp.positions)), []

    def backend(graph, _inputs):
        for node in graph.graph.nodes:
            squares.note(node, node.meta.get("example_value"))
            targets.append(str(node.target))
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=kind == "gemma2")
    assert_same_step(cp, model, lambda _: compiled)
    assert "weft.attention.default" in targets and not squares.found


@pytest.mark.full
@on_torch_ranks(2)
def test_compiled_chunks_checkpoints_and_layers(_rank):
    cp, model = ContextParallel(LENGTH), tiny_model("llama4_text", **EAGER)
    compiled, ids = torch.compile(model, backend="aot_eager"), random_ids()
    assert_same_step(cp, model, lambda _: compiled)
    assert_close(compiled(ids).logits, model(ids).logits, **CLOSE)

    def whole(model):
        return torch.compile(checkpointed(False)(model), backend="aot_eager")

    def by_layer(model):
        for layer in model.model.layers:
            layer.compile(backend="aot_eager")
        return model

    for wrap in (whole, by_layer):
        assert_same_step(cp, tiny_model("gemma2"), wrap)


@on_torch_ranks(2)
def test_flex_attention(_rank):
    model = tiny_model("gemma2", attn_implementation="flex_attention")
    assert_same_step(ContextParallel(LENGTH), model, plain=tiny_model("gemma2", **EAGER))


@on_torch_ranks(1, 3)
def test_chunks_count_from_each_document(_rank):
    ids = random_ids()
    for size, documents in ((7, [[75], [75]]), (7, [[9, 1, 65], [40, 35]]), (50, [[3, 72], [75]])):
        cp = ContextParallel(LENGTH, documents=documents)
        model = tiny_model("llama4_text", attention_chunk_size=size)
        with cp:
            got = model(**cp.prepare_batch(ids)).logits
        for row, sizes in enumerate(documents):
            want = torch.cat([model(each[None]).logits[0] for each in ids[row].split(sizes)])
            assert_close(got[row], cp.shard(want, 0), **CLOSE)


@on_torch_ranks(2)
def test_rotary_embeddings_that_depend_on_the_last_position(_rank):
    """With this layout, only the last rank has a position past the threshold."""
    cp = ContextParallel(LENGTH, layout="contiguous")
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    long = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 50}
    long |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    for kind, settings in (
        ("llama", {"rope_parameters": dynamic, "max_position_embeddings": 50}),
        ("llama", {"rope_parameters": dynamic, "max_position_embeddings": 20}),
        ("phi3", {"rope_parameters": long, "original_max_position_embeddings": 50}),
        ("moshi", {"rope_parameters": long}),  # whose embeddings are inside its layers
    ):
        assert_same_step(cp, tiny_model(kind, **settings), checkpointed(False))

    model = tiny_model("llama", rope_parameters=dynamic, max_position_embeddings=50)
    model.model.rotary_emb.forward = model.model.rotary_emb.forward
    with pytest.raises(weft.Error, match="past 50 tokens, dynamic"), cp:
        model(**cp.prepare_batch(random_ids()))


@on_torch_ranks(3)
def test_attention_dropout_is_that_of_one_rank(rank):
    alone = [dist.new_group([each]) for each in range(3)][rank]
    ids = random_ids()
    for kind, head, settings in (
        ("gpt2", "CausalLM", {"attn_pdrop": 0.1}),
        ("gemma2", "CausalLM", {"attention_dropout": 0.1}),
        ("bert", "MaskedLM", {"attention_probs_dropout_prob": 0.1}),
    ):
        model, results = tiny_model(kind, head, **settings), []
        for group in (alone, None):
            cp = ContextParallel(LENGTH, group, causal=head == "CausalLM")
            torch.manual_seed(1)
            with cp:
                logits = model(cp.shard(ids, 1)).logits
            results.append(cp.unshard(logits.detach(), 1))
        assert_close(*results, **CLOSE)
        assert 0.01 < (results[0] - model.eval()(ids).logits).norm() / results[0].norm() < 0.9


@on_torch_ranks(2)
def test_in_bfloat16(_rank):
    cp, ids = ContextParallel(LENGTH), random_ids()
    for kind in ("gemma2", "granite_swa"):
        model = tiny_model(kind, initializer_range=0.05)
        want = cp.shard(model(ids).logits, 1)
        with cp, torch.autocast("cpu", torch.bfloat16):
            cast = copy.deepcopy(model)(cp.shard(ids, 1)).logits
        with cp:
            stored = model.bfloat16()(cp.shard(ids, 1)).logits
        assert all((got - want).norm() < 0.03 * want.norm() for got in (cast, stored))


@on_torch_ranks(1)
def test_a_layer_that_is_called_without_its_model(_rank):
    cp, model, x = (
        ContextParallel(LENGTH),
        tiny_model("gemma2", **EAGER),
        torch.randn(2, LENGTH, 64),
    )
    layer, rotary = model.model.layers[-1].self_attn, model.model.rotary_emb(x, cp.positions[None])
    mask = torch.where(visible(LENGTH, window=layer.sliding_window), 0.0, -torch.inf)
    with cp:
        got = layer(x, rotary, mask)[0]
    assert_close(got, layer(x, rotary, mask)[0], **CLOSE)
    with pytest.raises(weft.Error, match="ignores that is_causal is True"), cp:
        layer(x, rotary, None)


def changed(**changes):
    """Llama's eager function, given other arguments than the layer's."""
    eager = modeling_llama.eager_attention_forward

    def function(module, query, key, value, attention_mask, **options):
        given = {"query": query, "attention_mask": attention_mask, **options}
        given |= {name: change(module, given[name]) for name, change in changes.items()}
        return eager(module, key=key, value=value, **given)

    return function


@on_torch_ranks(1, 2)
def test_a_function_that_differs_from_its_arguments_is_refused(_rank):
    cp, ids = ContextParallel(LENGTH), random_ids()
    slope = 0.01 * torch.arange(LENGTH)
    for message, kind, function in (
        ("ignores its argument softcap", "gemma2", changed()),
        ("ignores its argument s_aux", "gpt_oss", changed()),
        ("ignores its argument scaling", "gemma3_text", changed(scaling=lambda *_: 0.25)),
        ("ignores its argument dropout", "llama", changed(dropout=lambda *_: 0.0)),
        ("computes more", "llama", changed(query=lambda _, q: q.clamp(-30, 30))),
        ("computes more", "llama", changed(attention_mask=lambda _, m: m + slope[: m.shape[3]])),
        ("uses bias", "llama", changed(attention_mask=lambda layer, m: m + layer.bias)),
    ):
        model = tiny_model(kind, **EAGER, attention_dropout=0.1)
        for layer in model.model.layers:
            layer.self_attn.bias = nn.Parameter(torch.zeros(4, 1, 1))
        with (
            mock.patch.object(inspect.getmodule(model), "eager_attention_forward", function),
            pytest.raises(weft.Error, match=f"the eager attention of .*Attention {message}"),
            cp,
        ):
            model(cp.shard(ids, 1))


@on_torch_ranks(2)
def test_a_registered_function_that_applies_the_window_itself(_rank):
    """As flash attention does, which gets no mask."""

    def windowed(module, query, key, value, _mask, sliding_window, **options):
        ones = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool)
        seen = ones.tril().triu(1 - (sliding_window if honours else len(ones)))
        mask = torch.where(seen, 0.0, -torch.inf)
        return modeling_llama.eager_attention_forward(module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("windowed", windowed)
    honours = True
    assert outcome("mistral", attn_implementation="windowed") == ("right", "")
    honours = False
    assert "window is 60 tokens" in outcome("mistral", attn_implementation="windowed")[1]


@on_torch_ranks(2)
def test_refusals_name_the_cause(_rank):
    cp, model, ids = ContextParallel(LENGTH), tiny_model("gemma2"), random_ids()
    own, t5 = cp.shard(ids, 1), tiny_model("t5", "Seq2SeqLM")
    bert = tiny_model("bert", add_cross_attention=True)
    for message, call in {
        "output_attentions is set": lambda: model(own, output_attentions=True),
        "T5ForConditionalGeneration has cross-attention": lambda: t5(own, labels=own),
        "BertLMHeadModel has cross-attention": lambda: bert(
            own, encoder_hidden_states=torch.ones(2, 5, 64)
        ),
        "T5Attention adds a relative position bias": lambda: t5.encoder(own),
        r"XLNetModel \(transformer\) mixes tokens": lambda: tiny_model("xlnet")(own),
    }.items():
        with pytest.raises(weft.Error, match=message), cp:
            call()
    with pytest.warns(match="weft cannot split LlamaAttention"), cp:
        llama = tiny_model("llama")
        llama.model.layers[0].self_attn.register_forward_pre_hook(
            lambda _layer, args, options: (args, options | {"indices": 1}), with_kwargs=True
        )
        llama(own)
    assert outcome("nemotron_h", layers_block_type=["full_attention", "moe", "mlp"])[0] == "right"
