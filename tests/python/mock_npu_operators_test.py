"""The mock of torch_npu's operators: each rule catches a call that breaks it."""

import itertools

import mock_npu_operators
import pytest
import torch
from attention import reference
from ranks import on_ranks
from torch import bfloat16, float16, float32, zeros
from torch.testing import assert_close

npu = torch.ops.npu
TO_LAYOUT = {
    "BNSD": lambda each: each,
    "BSND": lambda each: each.transpose(1, 2),
    "BSH": lambda each: each.transpose(1, 2).flatten(2),
    "SBH": lambda each: each.permute(2, 0, 1, 3).flatten(2),
}


def triangle(side=2048):
    return torch.ones(side, side, dtype=torch.bool).triu(1)


def check_rules(operator, good, cases):
    """A case is a rule's words, and the arguments that replace good ones."""
    operator(**good)
    for rule, changes in cases:
        with pytest.raises(RuntimeError, match=f"mock NPU operator: .*{rule}"):
            operator(**good | changes)


def qkv(*shape, dtype=float16):
    """Of any shape, since they take no memory."""
    return dict.fromkeys(("query", "key", "value"), zeros((), dtype=dtype).expand(shape))


def kv(*shape):
    return dict.fromkeys(("key", "value"), zeros(shape, dtype=float16))


def sequences(queries, keys=None):
    return {"actual_seq_qlen": queries, "actual_seq_kvlen": keys or queries}


def band(left, right):
    return {"atten_mask": triangle(), "sparse_mode": 4, "pre_tockens": left, "next_tockens": right}


@on_ranks(1)
def test_attention_enforces_its_rules(_group):
    mock_npu_operators.define()
    plain = qkv(2, 6, 4, 8) | {"head_num": 4, "input_layout": "BSND"}
    cases = [
        ("unknown layout", {"input_layout": "NTD"}),
        ("3 dimensions", {"input_layout": "BSH"}),
        ("must be positive", {"head_num": 0}),
        ("must be the query's", {"head_num": 2}),
        ("no kernel takes", qkv(2, 6, 4, 8, dtype=torch.float64)),
        ("types differ", {"key": zeros(2, 6, 4, 8)}),
        ("is empty", kv(2, 0, 4, 8)),
        ("shapes differ", kv(1, 6, 4, 8)),
        ("shapes differ", {"value": zeros(2, 5, 4, 8, dtype=float16)}),
        ("must divide", kv(2, 6, 3, 8)),
        ("256 heads", qkv(2, 6, 257, 8) | {"head_num": 257}),
        ("768 elements", qkv(2, 6, 4, 776)),
        ("in fours", qkv(2, 6, 4, 6, dtype=float32)),
        ("a million tokens", qkv(2, 10**6 + 1, 4, 8)),
        ("two million rows", qkv(2 * 10**6 + 1, 6, 4, 8)),
        ("only for TND", {"softmax_layout": "TND"}),
        ("only TND has", sequences([6])),
        ("lacks that sparse_mode", {"sparse_mode": 5}),
        ("lacks keep_prob", {"keep_prob": 0.9}),
        ("pse must have the query's type", {"pse": zeros(2, 4, 6, 6)}),
        ("pse only as BNSS or 1NSS", {"pse": zeros(2, 1, 6, 6, dtype=float16)}),
        ("only atten_mask may hide", {"pse": zeros(2, 4, 6, 6, dtype=float16) - torch.inf}),
        ("bool or uint8", {"atten_mask": zeros(6, 6)}),
        ("2048 by 2048", {"atten_mask": triangle(6), "sparse_mode": 2}),
        ("2048 by 2048", {"atten_mask": ~triangle(), "sparse_mode": 3}),
        ("band is empty", band(1, -2)),
        ("shape is wrong", {"atten_mask": triangle(), "sparse_mode": 1}),
        ("must agree", {"atten_mask": triangle(6), "pre_tockens": 2}),
        ("needs inner_precise", {"atten_mask": torch.ones(6, 6).triu().bool()}),
    ]
    check_rules(npu.npu_fusion_attention, plain, cases)

    packed = qkv(6, 4, 8) | {"head_num": 4, "input_layout": "TND"} | sequences([2, 6])
    cases = [
        ("needs the ends", sequences(None)),
        ("needs the ends", sequences([2, 6], [6])),
        ("1024 sequences", qkv(1025, 4, 8) | sequences([*range(1, 1026)])),
        ("must rise", sequences([4, 2, 6])),
        ("last end", sequences([2, 4])),  # lengths
        ("no hidden row", sequences([2, 6], [4, 6]) | {"atten_mask": triangle(), "sparse_mode": 3}),
        ("no hidden row", sequences([2, 6], [4, 6]) | band(3, 1)),
    ]
    check_rules(npu.npu_fusion_attention, packed, cases)

    def with_results(call, *statistics):
        results = dict.fromkeys(("softmax_max", "softmax_sum"), torch.ones(statistics))
        return call | results | dict.fromkeys(("dy", "attention_in"), call["query"])

    cases = [
        ("forward pass's results", {"attention_in": None}),
        ("shape of out is wrong", {"dy": zeros(2, 5, 4, 8, dtype=float16)}),
        ("types differ", {"attention_in": zeros(2, 6, 4, 8)}),
        ("must be float32", {"softmax_sum": torch.ones(2, 4, 6, 8, dtype=float16)}),
        ("shape is wrong", {"softmax_max": zeros(2, 6, 4, 8)}),
        ("eight slots", {"softmax_max": torch.arange(8.0).expand(2, 4, 6, 8)}),
    ]
    check_rules(npu.npu_fusion_attention_grad, with_results(plain, 2, 4, 6, 8), cases)
    cases = [
        ("512 elements", with_results(qkv(6, 4, 520), 6, 4, 8)),
        ("wider than one key", band(0, 0)),
    ]
    check_rules(npu.npu_fusion_attention_grad, with_results(packed, 6, 4, 8), cases)


@on_ranks(1)
def test_attention_computes_what_its_page_says(_group):
    mock_npu_operators.define()
    torch.set_num_threads(1)
    *inputs, grad = (torch.randn(2, heads, 9, 8) for heads in (4, 2, 2, 4))
    inputs = [each.requires_grad_() for each in inputs]
    cases = [
        ({}, {"causal": False}),
        ({"sparse_mode": 3}, {"causal": False}),  # a mode without a mask is ignored
        ({"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, {"causal": False}),
        ({"atten_mask": triangle(9).byte(), "next_tockens": 0}, {}),
        ({"atten_mask": triangle(9)[None, None], "sparse_mode": 1, "pre_tockens": 0}, {}),
        ({"atten_mask": triangle(), "sparse_mode": 2, "pre_tockens": 0}, {}),
        ({"atten_mask": triangle(), "sparse_mode": 3, "scale": 0.3}, {"scale": 0.3}),
        (band(2, 0), {"window": 3}),
        (band(2, 2), {"causal": False, "window": 3}),
    ]
    for (options, mask), (layout, lay_out) in itertools.product(cases, TO_LAYOUT.items()):
        got = npu.npu_fusion_attention(*map(lay_out, inputs), 4, layout, **options)[0]
        want = lay_out(reference(*inputs, **{"scale": 1} | mask))
        assert_close(got, want)
        grads = [torch.autograd.grad(each, inputs, lay_out(grad)) for each in (got, want)]
        assert_close(*grads, rtol=1e-4, atol=1e-4)

    # With fewer queries than keys, mode 2 starts at the top left, and 3 and 4 at the bottom right.
    q, k, v = (each.detach() for each in inputs)
    for at, options in (
        (slice(4), {"sparse_mode": 2}),
        (slice(5, 9), {"sparse_mode": 3}),
        (slice(5, 9), {}),
    ):
        got = npu.npu_fusion_attention(q[:, :, at], k, v, 4, "BNSD", **band(9, 0) | options)[0]
        assert_close(got, reference(q, k, v, scale=1)[:, :, at])

    # Two rows as two packed sequences. Only softmax_layout gives their statistics by token.
    scores = q @ k.repeat_interleave(2, 1).mT
    want = [scores.amax(-1), (scores - scores.amax(-1, keepdim=True)).exp().sum(-1)]
    want = [each[..., None].expand(2, 4, 9, 8) for each in want]
    assert_close(npu.npu_fusion_attention(q, k, v, 4, "BNSD")[1:3], want)
    packed = [each.transpose(1, 2).flatten(0, 1) for each in (q, k, v)]
    for layout, lay_out in (("", TO_LAYOUT["BNSD"]), ("TND", TO_LAYOUT["BSND"])):
        options = sequences([9, 18]) | {"softmax_layout": layout}
        got = npu.npu_fusion_attention(*packed, 4, "TND", **options)[1:3]
        assert_close(got, [lay_out(each).reshape(18, 4, 8) for each in want])


def halves(*shape, count=1, dtype=float16):
    return [torch.ones(shape, dtype=dtype)] * count


@on_ranks(1)
def test_the_grouped_product_enforces_its_rules(_group):
    mock_npu_operators.define()
    separate = {"x": halves(5, 4, count=2), "weight": halves(4, 3, count=2), "group_type": -1}

    def typed(dtype):
        return {name: [each.to(dtype) for each in separate[name]] for name in ("x", "weight")}

    cases = [
        ("list is empty", {"weight": []}),
        ("lacks quantization", {"scale": halves(3, count=2)}),
        ("group_type must be given", {"group_type": None}),
        ("128 tensors", {"x": halves(5, 4, count=129), "weight": halves(4, 3, count=129)}),
        ("no kernel takes", typed(torch.float64)),
        ("types differ", {"weight": halves(4, 3, count=2, dtype=bfloat16)}),
        ("float32 needs single", typed(float32)),
        ("must be torch.float32", typed(bfloat16) | {"bias": halves(3, count=2, dtype=bfloat16)}),
        ("must be torch.float16", {"bias": halves(3, count=2, dtype=float32)}),
        ("needs a bias", {"bias": halves(3)}),
        (r"must be \[n\]", {"bias": halves(1, 3, count=2)}),
        ("too long", {"weight": halves(4, 2**16, count=2)}),
        ("transposed only", {"x": [each.T for each in halves(4, 5, count=2)]}),
        ("transposed, or none", {"weight": [*halves(4, 3), halves(3, 4)[0].T]}),
        ("split_item", {"split_item": 3}),
        ("no group_list", {"group_list": torch.tensor([5, 10])}),
        ("needs a weight", {"weight": halves(4, 3)}),
        ("shapes differ", {"weight": halves(6, 3, count=2)}),
    ]
    check_rules(npu.npu_grouped_matmul, separate, cases)

    by_rows = {"x": halves(5, 4), "weight": halves(3, 4, 2), "group_type": 0, "split_item": 3}
    by_rows["group_list"] = torch.tensor([2, 2, 5])
    cases = [
        ("needs a group_list", {"group_list": None}),
        ("must be int64", {"group_list": by_rows["group_list"].int()}),
        ("takes pairs", {"group_list_type": 2}),
        ("1024 groups", {"weight": halves(1025, 4, 2), "group_list": torch.full((1025,), 5)}),
        ("too few", {"group_list": torch.tensor([5]), "group_list_type": 1}),
        ("must cover x", {"group_list": torch.tensor([2, 0, 3])}),  # counts
        ("must cover x", {"group_list": torch.tensor([2, 2, 4])}),
        ("takes matrices", {"x": halves(1, 5, 4)}),
        ("equal n", {"weight": [*halves(4, 2, count=2), *halves(4, 3)]}),
    ]
    check_rules(npu.npu_grouped_matmul, by_rows, cases)

    by_depth = by_rows | {"x": [halves(5, 4)[0].T], "weight": halves(5, 2), "group_type": 2}
    cases = [
        ("transposed only", {"x": halves(4, 5)}),
        ("takes single tensors", {"weight": halves(5, 2, count=2)}),
        ("no transposed weight", {"weight": [halves(2, 5)[0].T]}),
    ]
    check_rules(npu.npu_grouped_matmul, by_depth, cases)
    # An empty group's result stays unwritten.
    want = torch.tensor([2, torch.nan, 3], dtype=float16)[:, None, None].expand(3, 4, 2)
    assert_close(npu.npu_grouped_matmul(**by_depth), [want], equal_nan=True)
