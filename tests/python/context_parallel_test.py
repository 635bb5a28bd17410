import contextlib
import copy
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from attention import reference, visible
from models import VOCABULARY, assert_same_gradients, small_model
from ranks import needs_torch, on_torch_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "initializer_range",
)


def batch_and_reference(model, length):
    ids = torch.randint(VOCABULARY, (2, length))
    labels = ids.masked_fill(torch.arange(length) == 1, -100)
    plain = copy.deepcopy(model)
    loss = plain(input_ids=ids, labels=labels).loss
    loss.backward()
    return ids, labels, plain, loss.detach()


def assert_same_step(cp, model, loss, plain, want):
    cp.reduce_gradients(model)
    cp.group.all_reduce(loss := loss.detach())
    assert_close(loss, want)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize(("kind", "length"), [("llama", 157), ("gpt2", 100), ("llama", 3)])
@on_torch_ranks(2, 3)
def test_an_unmodified_model_runs_on_wefts_kernel(rank, kind, length, tmp_path):
    model, cp = small_model(kind), ContextParallel(length, method="all_gather")
    ids, labels, plain, want = batch_and_reference(model, length)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, cp:
        loss = model(**cp.prepare_batch(ids, labels)).loss
        loss.backward()
    assert_same_step(cp, model, loss, plain, want)

    # The C library records each block that it computes: one for each layer and rank.
    weft.trace_write(tmp_path)
    (trace,) = tmp_path.glob(f"*-rank{rank}.json")
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert (
        names.count("attention block") == names.count("attention block grads") == 2 * cp.group.size
    )
    assert not [
        event.name
        for event in profile.events()
        if "flash" in event.name or "attention_math" in event.name
    ]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
@on_torch_ranks(2)
def test_checkpointed_layers_use_their_first_plan(_rank, reentrant, backward_inside):
    model, cp = small_model(), ContextParallel(40)
    ids, labels, plain, want = batch_and_reference(model, 40)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with cp:
        loss = model(**cp.prepare_batch(ids, labels)).loss
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    assert_same_step(cp, model, loss, plain, want)


@pytest.mark.parametrize("reentrant", [False, True])
@on_torch_ranks(2)
def test_nested_checkpoints_beside_local_attention(_rank, reentrant):
    def attend(x):
        return scaled_dot_product_attention(x, x, x, is_causal=True).sin()

    def nested(x):
        return checkpoint(
            lambda y: checkpoint(attend, attend(y), use_reentrant=reentrant),
            x,
            use_reentrant=reentrant,
        )

    cp, whole = ContextParallel(10), torch.randn(1, 1, 10, 4, requires_grad=True)
    split, local, twin = (cp.shard(whole, 2).detach().requires_grad_() for _ in range(3))
    before = nested(local)
    with cp:
        inside = nested(split)
    (before + inside + nested(local)).sum().backward()
    (attend(attend(whole)).sum() + 2 * attend(attend(twin)).sum()).backward()
    assert_close((split.grad, local.grad), (cp.shard(whole.grad, 2), twin.grad))

    with ContextParallel(10):
        orphan = checkpoint(attend, split, use_reentrant=True)
    gc.collect()
    with pytest.raises(weft.Error, match="keep the ContextParallel"):
        orphan.sum().backward()


@on_torch_ranks(2)
def test_a_compiled_model_inside_and_outside_the_block(_rank):
    model, cp = small_model(), ContextParallel(40)
    del model.model.layers[1:]  # to compile less
    ids, labels, plain, want = batch_and_reference(model, 40)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    batch = cp.prepare_batch(ids, labels)
    for inside in (False, True, False):
        with cp if inside else contextlib.nullcontext():
            loss = compiled(**batch).loss
        if inside:
            loss.backward()
            assert_same_step(cp, model, loss, plain, want)
        else:
            assert_close(loss, plain(**batch).loss)


@on_torch_ranks(2)
def test_a_compiled_function_follows_the_block_it_is_in(_rank):
    def attend(x):
        return scaled_dot_product_attention(x, x, x, is_causal=True)

    compiled, x = (
        torch.compile(attend, backend="aot_eager", fullgraph=True),
        torch.randn(1, 2, 12, 8),
    )
    for window in (None, 3, 5):
        cp = ContextParallel(12, window=window)
        with cp:
            assert_close(compiled(cp.shard(x, 2)), cp.shard(reference(x, x, x, window=window), 2))
        assert_close(compiled(cp.shard(x, 2)), attend(cp.shard(x, 2)))


@needs_torch("2.15", "recomputing an ordered operator in compiled code")
@on_torch_ranks(2)
def test_a_compiled_checkpoint(_rank):
    def attend(x):
        return scaled_dot_product_attention(x, x, x, is_causal=True).sin()

    cp, whole = ContextParallel(12), torch.randn(1, 2, 12, 8, requires_grad=True)
    part = cp.shard(whole, 2).detach().requires_grad_()
    compiled = torch.compile(
        lambda x: checkpoint(attend, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    with cp:
        out = compiled(part)
    (out.sum() + attend(whole).sum()).backward()
    assert_close(part.grad, cp.shard(whole.grad, 2))


@on_torch_ranks(2)
def test_a_block_and_a_graph_break_inside_compiled_code(_rank):
    @torch.compiler.disable
    def uncompiled(x):
        return scaled_dot_product_attention(x, x, x, is_causal=True)

    @torch.compile(backend="eager")
    def twice(x):
        with cp:
            return Attention()(uncompiled(x.sin()))

    cp, x = ContextParallel(12), torch.randn(1, 2, 12, 8)
    assert_close(twice(cp.shard(x, 2)), cp.shard(Attention()(uncompiled(x.sin())), 2))


@pytest.mark.parametrize("window", [5, 25])
@on_torch_ranks(2)
def test_layers_keep_their_own_windows(_rank, window):
    """On shards of about 20 tokens the model makes a mask for the short window only."""
    config = transformers.Qwen2Config(
        **{name: getattr(small_model().config, name) for name in SIZES},
        use_sliding_window=True,
        sliding_window=window,
        layer_types=["sliding_attention", "full_attention"],
    )
    model, cp = transformers.Qwen2ForCausalLM(config), ContextParallel(41)
    ids, labels, plain, want = batch_and_reference(model, 41)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with cp:
        loss = model(**cp.prepare_batch(ids, labels)).loss
    loss.backward()
    assert_same_step(cp, model, loss, plain, want)
    with (
        pytest.raises(weft.Error, match=f"the layer has a window of {window}"),
        ContextParallel(41, window=7) as other,
    ):
        model(**other.prepare_batch(ids))


@on_torch_ranks(2)
def test_what_a_model_says_only_in_its_configuration(_rank):
    sizes = {name: getattr(small_model().config, name) for name in SIZES}
    config = transformers.PhimoeConfig(
        **sizes, num_local_experts=2, sliding_window=25, router_jitter_noise=0.0
    )
    model, cp = transformers.PhimoeForCausalLM(config).eval(), ContextParallel(40)
    ids = torch.randint(VOCABULARY, (1, 40))
    with cp:
        logits = model(**cp.prepare_batch(ids)).logits
    assert_close(logits, cp.shard(model(ids).logits, 1), atol=1e-4, rtol=1e-4)

    for message, settings in {
        "linear_attention layers": {"layer_types": ["full_attention", "linear_attention"]},
        "chunk is 30 tokens": {
            "layer_types": ["chunked_attention"] * 2,
            "attention_chunk_size": 30,
        },
    }.items():
        model = small_model()
        model.config.update(settings)
        with pytest.raises(weft.Error, match=message), cp:
            model(**cp.prepare_batch(ids))


@on_torch_ranks(2)
def test_one_thread_replays_local_attention_and_then_a_block(_rank):
    """As a GPU's backward thread does."""
    cp, whole = ContextParallel(10), torch.randn(1, 1, 10, 4, requires_grad=True)
    split, local = (cp.shard(whole, 2).detach().requires_grad_() for _ in range(2))
    outside = checkpoint(Attention(), local, use_reentrant=True)
    with cp:
        inside = checkpoint(Attention(), split, use_reentrant=True)
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(torch.Tensor.backward, [outside.sum(), inside.sum()]))
    Attention()(whole).sum().backward()
    assert_close(split.grad, cp.shard(whole.grad, 2))


@on_torch_ranks(3)
def test_packed_documents_train_as_if_apart(_rank):
    documents = [[7, 1, 22], [18, 12]]
    model, cp = small_model("gpt2"), ContextParallel(30, documents=documents)
    ids, plain = torch.randint(VOCABULARY, (2, 30)), copy.deepcopy(model)
    apart = [
        each[None] for row, sizes in zip(ids, documents, strict=True) for each in row.split(sizes)
    ]
    want = sum(plain(each, labels=each, num_items_in_batch=60 - len(apart)).loss for each in apart)
    want.backward()
    with cp:
        loss = model(**cp.prepare_batch(ids)).loss
    loss.backward()
    assert_same_step(cp, model, loss, plain, want.detach())


class Attention(torch.nn.Module):
    def forward(self, x, mask=None):
        return scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None)


@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled"])
@on_torch_ranks(2)
def test_a_wrapped_module_beside_local_attention(_rank, how):
    cp, whole = ContextParallel(14, window=2), torch.randn(1, 2, 14, 4, requires_grad=True)
    wrapped, local = cp.wrap(Attention(), window=6), Attention()

    def layer(x):
        return local(x).square().sum() + wrapped(x).square().sum()

    run = {
        "plain": layer,
        "checkpointed": partial(checkpoint, layer, use_reentrant=False),
        "reentrant": partial(checkpoint, layer, use_reentrant=True),
        "compiled": torch.compile(layer, backend="aot_eager"),
    }[how]
    part = cp.shard(whole, 2).detach().requires_grad_()
    run(part).backward()
    (
        local(cp.shard(whole, 2)).square().sum()
        + reference(whole, whole, whole, window=6).square().sum()
    ).backward()
    assert_close(part.grad, cp.shard(whole.grad, 2))


@on_torch_ranks(2)
def test_a_mask_may_repeat_the_plan(_rank):
    cp, x = (
        ContextParallel(16, documents=[3, 13], window=4, layout="head_tail"),
        torch.randn(1, 1, 16, 4),
    )
    mask = cp.shard(cp.shard(visible(16, True, [3, 13], 4), 2), 3)
    for given in (mask, torch.where(mask, 0, -torch.inf), visible(8, True, None, 4)):
        with cp:
            out = Attention()(cp.shard(x, 2), given)
        assert_close(out, cp.shard(reference(x, x, x, True, [3, 13], 4), 2))


@on_torch_ranks(2)
def test_multihead_attention(_rank):
    cp, module = (
        ContextParallel(9, causal=False),
        torch.nn.MultiheadAttention(8, 2, batch_first=True).eval(),
    )
    x = torch.randn(2, 9, 8)
    with torch.no_grad(), cp:
        out = module(*[cp.shard(x, 1)] * 3, need_weights=False)[0]
    assert_close(out, cp.shard(module(x, x, x)[0], 1))


@on_torch_ranks(2)
def test_another_threads_attention_stays_local(_rank):
    def gradient(run):
        x = torch.linspace(0, 3, 20).view(1, 1, 5, 4).requires_grad_()
        run(
            lambda y: scaled_dot_product_attention(y, y, y, is_causal=True), x
        ).square().sum().backward()
        return x.grad

    def in_new_thread(function):  # whose nodes are numbered from 0
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    def across_ranks():
        with cp:
            return gradient(lambda function, x: function(x))

    cp = ContextParallel(10)
    in_new_thread(across_ranks)
    assert_close(
        in_new_thread(lambda: gradient(partial(checkpoint, use_reentrant=True))),
        gradient(lambda function, x: function(x)),
    )


@on_torch_ranks(4)
def test_with_data_parallelism_on_a_mesh(_rank):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp")), small_model()
    ids, labels, plain, _ = batch_and_reference(model, 30)
    cp, row = ContextParallel(30, mesh["cp"]), mesh["dp"].get_local_rank()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=mesh["dp"].get_group())
    with cp:
        wrapped(**cp.prepare_batch(ids[row, None], labels[row, None])).loss.backward()
    cp.reduce_gradients(model)
    assert_same_gradients(model, plain)


@on_torch_ranks(2, backend="gloo")
def test_autocast_on_a_gloo_group(_rank):
    cp, q = ContextParallel(20), torch.randn(1, 2, 20, 8)
    with cp, torch.autocast("cpu"):
        out = scaled_dot_product_attention(*[cp.shard(q, 2)] * 3, is_causal=True)
    assert_close(
        out, cp.shard(reference(*[q.bfloat16().double()] * 3), 2).bfloat16(), atol=1e-2, rtol=1e-2
    )
    with torch.autocast("cpu"):
        assert torch.equal(cp.attention(*[cp.shard(q, 2)] * 3), out)


@on_torch_ranks(2)
def test_a_parameter_that_one_rank_misses(rank):
    model = torch.nn.ParameterList([torch.ones(2), torch.ones(2)])
    if rank == 0:
        model[0].sum().backward()
    ContextParallel(4).reduce_gradients(model)
    assert model[0].grad.tolist() == [1, 1] and model[1].grad is None


@on_torch_ranks(2)
def test_what_cannot_be_honoured_fails_on_every_rank(rank):
    cp, q = ContextParallel(8), torch.randn(1, 2, 4, 8)
    good = {"query": q, "key": q, "value": q, "is_causal": True}
    cases = {
        "passed a bias": {"attn_mask": torch.rand(4, 4), "is_causal": False},
        "a mask that says something else": {
            "attn_mask": torch.ones(4, 4, dtype=torch.bool),
            "is_causal": False,
        },
        "dropout is 1.1": {"dropout_p": 1.1},
        "is_causal is False": {"is_causal": False},
        "this rank holds 4 of the 8 tokens": {"query": q[:, :, :3]},
        "q is torch.float64": {"query": q.double()},
        "may differ only in q's heads": {"value": q[:, :1]},
        "differ in scale": {"scale": 0.5},
        "differ in kv_heads: rank 0 has 2, rank 1 has 1": {"key": q[:, :1], "value": q[:, :1]},
    }
    for message, change in cases.items():
        with pytest.raises(weft.Error, match=message), cp:
            scaled_dot_product_attention(**(good | change if rank else good))
    for message, options in {
        "differ in causal": {"causal": False},
        "differ in the plan's window": {"window": 3},
        "window is 0, but must be at least 1": {"window": 0},
        "differ in documents": {"documents": [3, 5]},
        "documents of row 1 add up to 9": {"documents": [[8], [4, 5]]},
        "documents.0. is -1": {"documents": [-1, 9]},
        "a document's length is 4.0": {"documents": [4.0, 4]},
        "must list lengths": {"documents": 8},
        "team_size is 3, but must divide": {"method": "hybrid", "team_size": 3},
        "layout is 'zigzag'": {"layout": "zigzag"},
    }.items():
        with pytest.raises(weft.Error, match=message):
            ContextParallel(8, **(options if rank else {}))
    with pytest.raises(weft.InvalidArgumentError, match="window is 0"):
        cp.wrap(Attention(), window=0)

    with pytest.raises(weft.Error, match="saw no call"), cp:
        q.sin()
    compiled = torch.compile(
        lambda x: scaled_dot_product_attention(x, x, x, is_causal=True), backend="aot_eager"
    )
    for reentrant in (False, True):
        with pytest.raises(weft.Error, match="compile the checkpoint with it"), cp:
            checkpoint(compiled, q.clone().requires_grad_(), use_reentrant=reentrant)
    assert_close(scaled_dot_product_attention(**good), reference(q, q, q))
    dist.barrier()
