"""Soft caps, sinks, ALiBi, dropout and a value size of its own, in cp.attention."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from attention import (
    OPTIONS,
    dropout_keeps,
    limit,
    limits_of,
    next_seed,
    only,
    reference,
    results,
    visible,
    with_mask,
    within,
)
from ranks import on_torch_ranks, use_bfloat16_kernels
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel
from weft.torch._attention import any_device

METHODS = ("ring", "all_gather", "ulysses", "hybrid")
LAYOUTS = ("contiguous", "head_tail", "balanced")
LENGTH = 67
DTYPES = torch.float32, torch.bfloat16, torch.float16
on_both_kernels = pytest.mark.parametrize("kernels", ["weft", "PyTorch"])


def plan_for(kernels, length=LENGTH, **options):
    cp = ContextParallel(length, **options)
    cp._plan.pytorchs_types = set(DTYPES if kernels == "PyTorch" else ())
    return cp


def ways():
    """An odd number of them, over and over."""
    pairs = list(itertools.product(METHODS, LAYOUTS))[:-1]
    return itertools.cycle([{"method": method, "layout": layout} for method, layout in pairs])


def draw(value_size=16, dtype=torch.float32, length=LENGTH):
    """q, k, v and the output's gradient."""
    shapes = (4, 16), (2, 16), (2, value_size), (4, value_size)
    return [torch.randn(2, heads, length, size).to(dtype) for heads, size in shapes]


def check(cp, tensors, options, definition, attend=None):
    wide = [each.double() for each in tensors]
    want = results(partial(definition, seed=next_seed()), wide, options)
    got = results(attend or cp.attention, [cp.shard(each, 2) for each in tensors], options)
    got = [cp.unshard(each, 2) if each.ndim == 4 else cp.sum(each) for each in got]
    for own, right in zip(got, want, strict=True):
        if tensors[0].dtype == torch.float32:
            assert_close(own.double(), right.double(), atol=1e-5, rtol=1e-5)
        else:
            # The sinks' gradient is a sum of rounded terms, which cancel.
            size = right.norm() if right.ndim == 4 else (2 * cp.length) ** 0.5 / 2
            assert (own - right).norm() <= 2 * torch.finfo(tensors[0].dtype).eps * size


@on_both_kernels
@on_torch_ranks(1, 2, 3, 4)
def test_each_option_matches_float64(_rank, kernels):
    masks = [
        {"causal": False},
        {"causal": True},
        {"window": 9},
        {"causal": False, "documents": [[LENGTH], [7, 31, 29]], "window": 11},
    ]
    cases = [*((only(name), 16) for name in OPTIONS), ({}, 5), (OPTIONS, 24)]
    cases.append((only("sinks", "alibi_slopes"), 24))  # all that a fused kernel can have
    combinations = itertools.product(masks, cases, DTYPES)
    for (mask, (options, value_size), dtype), way in zip(combinations, ways(), strict=False):
        cp = plan_for(kernels, **mask, **way)
        check(cp, draw(value_size, dtype), options, partial(reference, **mask))


@on_both_kernels
@on_torch_ranks(1, 3, 4)
def test_padding_and_any_other_limits(_rank, kernels):
    masks = {"causal": False}, {"causal": True}, {"window": 5}
    cases = itertools.product(limits_of(LENGTH).values(), masks, ({}, OPTIONS))
    for (limits, mask, options), way in zip(cases, ways(), strict=False):
        cp = limit(plan_for(kernels, **mask, **way), limits)
        sees = visible(LENGTH, **mask) & within(limits)
        check(cp, draw(), options, partial(with_mask, sees=sees))


@on_torch_ranks(2)
def test_tiles_of_pytorchs_kernels(_rank):
    """Several to a document, several documents to one, and slopes that outgrow 16 bits."""
    slopes = {"alibi_slopes": torch.tensor([1.0, -1.0, 0.004, -0.05])}
    for mask in ({"causal": False}, {"window": 200, "documents": [3, 20, 1, 560, 9, 7]}):
        cp = plan_for("PyTorch", 600, **mask, method="ring", layout="contiguous")
        for dtype, options in ((torch.float32, OPTIONS), (torch.bfloat16, slopes)):
            check(cp, draw(8, dtype, 600), options, partial(reference, **mask))


@on_torch_ranks(2)
def test_amx_leaves_to_wefts_kernels_what_no_fused_kernel_has(rank):
    use_bfloat16_kernels("pytorch")
    cp, tensors = ContextParallel(LENGTH), draw(24, torch.bfloat16)
    for name in OPTIONS:
        with mock.patch.object(any_device, "backward", wraps=any_device.backward) as backward:
            check(cp, tensors, only(name), reference)
        assert backward.called == (name in ("sinks", "alibi_slopes"))
    for name in ("softcap", "dropout"):
        with pytest.raises(weft.MismatchError, match=f"{name}: rank 0 has 0, rank 1 has"):
            cp.attention(*(cp.shard(each, 2) for each in tensors[:3]), **only(*[name] * rank))
    check(cp, tensors, {}, reference)


def kept_weights(cp, heads=2, dropout=0.3):
    """[batch row, head, query, key]. The weights are equal, and value i is unit vector i."""
    v = cp.shard(torch.eye(cp.length).expand(2, heads, -1, -1), 2)
    return cp.unshard(cp.attention(v * 0, v * 0, v, dropout=dropout), 2) != 0


@on_both_kernels
@on_torch_ranks(1, 2, 3, 4)
def test_dropout_has_one_mask_whatever_the_split(rank, kernels):
    torch.manual_seed(7)
    want = dropout_keeps(2, 2, LENGTH, 0.3, next_seed())
    for method, layout in itertools.product(METHODS, LAYOUTS):
        cp = plan_for(kernels, causal=False, method=method, layout=layout)
        torch.manual_seed(7 + rank)
        assert kept_weights(cp).equal(want)
    assert not kept_weights(cp).equal(want)


@on_torch_ranks(1)
def test_dropout_keeps_its_share_independently(_rank):
    cp = ContextParallel(512, causal=False)
    for probability in (0.01, 0.1, 0.5, 0.9):
        kept = torch.stack([kept_weights(cp, dropout=probability) for _ in range(2)]).double()
        x = (kept - (1 - probability)) / (probability * (1 - probability)) ** 0.5
        # Each is a mean of terms of variance 1, which are uncorrelated if the draws are.
        products = [x, *(x.narrow(dim, 0, 1) * x.narrow(dim, 1, 1) for dim in range(3))]
        products += [x[..., 1:] * x[..., :-1], x[..., 1:, :] * x[..., :-1, :], (x * x.mT).triu(1)]
        products.append(x[..., 1:, 1:] * x[..., :-1, 1:] * x[..., 1:, :-1] * x[..., :-1, :-1])
        for each in products:
            assert abs(each.mean()) * each.numel() ** 0.5 < 4.5
        # Each query's and each key's share varies as a binomial's, and so do any two's overlaps.
        for y in (x, x.mT):
            assert 0.93 < y.sum(-1).var() / 512 < 1.07
            overlaps = (y @ y.mT)[..., torch.ones(512, 512, dtype=torch.bool).triu(1)]
            assert 0.95 < overlaps.var() / 512 < 1.05


@pytest.mark.parametrize("reentrant", [False, True])
@on_torch_ranks(2)
def test_recomputation_draws_the_same_mask(rank, reentrant):
    cp = ContextParallel(LENGTH)
    x = cp.shard(draw()[0], 2)

    def layers(x):
        x = scaled_dot_product_attention(x, x, x, dropout_p=0.4, is_causal=True)
        return cp.attention(x, x, x, dropout=0.4).square()

    def gradient(run):
        torch.manual_seed(rank)
        with cp:
            out = run(leaf := x.clone().requires_grad_())
        out.sum().backward()
        return leaf.grad

    assert gradient(partial(checkpoint, layers, use_reentrant=reentrant)).equal(gradient(layers))


@on_torch_ranks(2)
def test_options_compile_into_one_graph(_rank):
    cp = ContextParallel(LENGTH)
    compiled = torch.compile(cp.attention, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        check(cp, draw(24), OPTIONS, reference, compiled)


@on_torch_ranks(4)
def test_options_on_dtensors(_rank):
    mesh, tensors = init_device_mesh("cpu", (4,)), draw(24)
    want = reference(*tensors[:3], **OPTIONS, seed=next_seed())
    inputs = [distribute_tensor(each, mesh, [Shard(2)]) for each in tensors[:3]]
    assert_close(ContextParallel(LENGTH).attention(*inputs, **OPTIONS).full_tensor(), want)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "cp"))
    inputs = [distribute_tensor(each, mesh, [Shard(1), Shard(2)]) for each in tensors[:3]]
    for name in ("sinks", "alibi_slopes", "dropout"):
        with pytest.raises(weft.Error, match=name):
            ContextParallel(LENGTH, mesh["cp"]).attention(*inputs, **{name: OPTIONS[name]})


@on_both_kernels
@on_torch_ranks(3)
def test_bad_options_fail_on_every_rank(rank, kernels):
    cp = plan_for(kernels)
    q, k, v, _ = (cp.shard(each, 2) for each in draw())
    slopes = OPTIONS["alibi_slopes"]
    for options, message in (
        ({"softcap": -2}, "softcap is -2, but must be positive"),
        ({"softcap": "50"}, "softcap is '50', but must be a number"),
        ({"softcap": 30}, "softcap: rank 0 has 1.5, rank 1 has 30"),
        ({"dropout": 1}, "dropout is 1, but must be at least 0 and below 1"),
        ({"dropout": None}, "dropout is None, but must be a number"),
        ({"dropout": 0}, "dropout: rank 0 has 0.25, rank 1 has 0"),
        ({"alibi_slopes": [1, 2, 3]}, r"alibi_slopes has shape \[3\].* each of q's 4 heads"),
        ({"alibi_slopes": slopes / 0}, r"alibi_slopes\[0\] is inf"),
        ({"alibi_slopes": slopes.clone().requires_grad_()}, "requires a gradient"),
        ({"alibi_slopes": [1, 1, 1, 1]}, "sum of alibi_slopes: rank 0 has 0.5.*, rank 1 has 4"),
        ({"sinks": [0, torch.nan, 0, 0]}, r"sinks\[1\] is nan, but must be finite, or -inf"),
        ({"sinks": [0, 0, torch.inf, 0]}, r"sinks\[2\] is inf"),
        ({"sinks": 1.0}, "sinks is 1.0, but must be a tensor"),
        ({"sinks": torch.arange(4)}, "sinks has shape .* torch.int64"),
        ({"sinks": None}, "number of sinks: rank 0 has 4, rank 1 has 0"),
        ({"v": v[..., :8]}, "value_size: rank 0 has 16, rank 1 has 8"),
        ({"v": v[..., :0]}, "may differ only in q's heads and v's head size"),
    ):
        with pytest.raises(weft.Error, match=message):
            cp.attention(**{"q": q, "k": k, "v": v} | OPTIONS | (options if rank == 1 else {}))
    torch.manual_seed(0)
    check(cp, draw(), OPTIONS, reference)
