import copy
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from models import VOCABULARY, assert_same_gradients, small_model
from ranks import on_torch_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel


def reference(q, k, v, causal, scale=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & causal
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


@on_torch_ranks(1, 2, 3, 4)
def test_attention_matches_float64(_rank):
    for length, causal, layout, scale in [
        (1, True, "auto", None),
        (3, False, "head_tail", 0),
        (203, True, "auto", None),
        (130, False, "auto", 0.2),
        (70, True, "contiguous", None),
    ]:
        cp = ContextParallel(length, causal=causal, layout=layout)
        whole = [
            torch.randn(2, heads, length, 24, dtype=torch.float64, requires_grad=True)
            for heads in (6, 2, 2)
        ]
        # q's last dimension is not dense, and k is transposed as in a model.
        q, k, v = local = [cp.shard(each, 2).detach().float().requires_grad_() for each in whole]
        out = cp.attention(
            q.mT.contiguous().mT, k.transpose(1, 2).contiguous().transpose(1, 2), v, scale
        )
        want, grad = reference(*whole, causal, scale), torch.randn_like(whole[0])
        out.backward(cp.shard(grad, 2).float())
        want.backward(grad)
        for got, expected in zip(
            [out, *(each.grad for each in local)],
            [want, *(each.grad for each in whole)],
            strict=True,
        ):
            assert_close(got.double(), cp.shard(expected, 2), atol=1e-5, rtol=1e-5)


@on_torch_ranks(3)
def test_shard_and_unshard_with_gradients(rank):
    cp = ContextParallel(12)
    assert cp.positions.tolist() == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]][rank]
    cp = ContextParallel(7)
    whole, weight = torch.randn(2, 7, 3), torch.randn(2, 7, 3)
    part = cp.shard(whole, -2).requires_grad_()
    again = cp.unshard(part, -2)
    (again * weight).sum().backward()
    assert_close((again, part.grad), (whole, weight[:, cp.positions]))
    assert cp.unshard(cp.positions, 0).tolist() == list(range(7))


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
    model, cp = small_model(kind), ContextParallel(length)
    ids, labels, plain, want = batch_and_reference(model, length)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, cp:
        loss = model(**cp.prepare_batch(ids, labels)).loss
        loss.backward()
    assert_same_step(cp, model, loss, plain, want)

    # The C library records each block that it computes: one for each layer and rank.
    weft.write_trace(tmp_path)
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
    assert_close(out, cp.shard(reference(*[q.bfloat16().double()] * 3, True), 2).bfloat16())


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
        "passed a mask": {"attn_mask": torch.ones(4, 4, dtype=torch.bool), "is_causal": False},
        "dropout is 0.1": {"dropout_p": 0.1},
        "is_causal is False": {"is_causal": False},
        "this rank holds 4 of the 8 tokens": {"query": q[:, :, :3]},
        "q is torch.float64": {"query": q.double()},
        "may differ only in q's heads": {"value": q[..., :4]},
        "differ in scale": {"scale": 0.5},
        "differ in kv_heads: rank 0 has 2, rank 1 has 1": {"key": q[:, :1], "value": q[:, :1]},
    }
    for message, change in cases.items():
        with pytest.raises(weft.Error, match=message), cp:
            scaled_dot_product_attention(**(good | change if rank else good))
    for message, options in {
        "differ in causal": {"causal": False},
        "window must be None": {"window": 3},
        "layout is 'zigzag'": {"layout": "zigzag"},
    }.items():
        with pytest.raises(weft.Error, match=message):
            ContextParallel(8, **(options if rank else {}))

    model = small_model()
    model.set_attn_implementation("eager")
    with pytest.raises(weft.Error, match="saw no call"), cp:
        model(**cp.prepare_batch(torch.zeros(1, 8, dtype=torch.long)))
    with pytest.raises(RuntimeError, match="call cp.attention in it"), cp:
        torch.compile(lambda: scaled_dot_product_attention(**good), backend="aot_eager")()
    assert_close(scaled_dot_product_attention(**good), reference(q, q, q, True))
    dist.barrier()
