"""Grouped products against float64, in C and by the paths that CUDA and AMX take."""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import BIN, DEADLINE, ROOT, on_ranks, on_torch_ranks, use_bfloat16_kernels
from torch.autograd import forward_ad

import weft
import weft.torch
from weft.torch import (
    grouped_matmul,
    grouped_matmul_all_reduce,
    grouped_matmul_reduce_scatter,
    pack_weight,
)
from weft.torch._matmul import operators, portable, shortcut

ROWS = [3, 0, 41, 1, 14]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Half a unit in the last place: one rounding, and no more.
RELATIVE = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}
both_paths = pytest.mark.parametrize("path", ["c", "portable"])


def take(path):
    if path == "portable":
        operators.runs_in_c = lambda _: False
        shortcut.read = lambda *_: None
        portable.CHUNK_FLOATS = 500


def check(found, expected, dtype):
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, dtype) for t in expected]
    for got, want in zip(found, expected, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=RELATIVE[dtype], atol=3e-5)


class Case:
    """Every rank's operands, each with its own k, and this rank's in the form that a mode takes."""

    def __init__(self, rank, size, dtype, mode, variant, make=torch.randn):
        self.rank, self.mode, self.dtype = rank, mode, dtype
        one_weight, transposed, counts = variant % 2, variant // 2 % 2, variant % 3 == 0
        columns = [37 if mode >= 2 or one_weight else 16 + 7 * g for g in range(len(ROWS))]

        def random(*shape, dtype=dtype):
            return make(shape).to(dtype).requires_grad_()

        self.bias = [random(n, dtype=torch.float32 if transposed else dtype) for n in columns]
        self.x = [[random(m, 19 + 5 * r) for m in ROWS] for r in range(size)]
        self.w = [[random(19 + 5 * r, n) for n in columns] for r in range(size)]

        x, w = (
            self.x[rank],
            [each.T.contiguous().T if transposed else each for each in self.w[rank]],
        )
        if one_weight:
            w = [torch.stack([each.T for each in w]).mT] if transposed else torch.stack(w)
        group_list = ROWS if counts else torch.tensor(ROWS).cumsum(0)
        self.arguments = {
            "x": [torch.cat(x)] if mode % 2 else x,
            "weight": w,
            "bias": torch.stack(self.bias) if one_weight else self.bias,
            "group_list": group_list if mode % 2 else None,
            "split_item": mode,
            "group_list_type": int(counts),
        }

    def leaves(self):
        return [*self.x[self.rank], *self.w[self.rank], *self.bias]

    def check(self, function, ranks, part=lambda y: y):
        """The outputs and gradients of `function`, which sums the products of `ranks`."""
        exact = {leaf: leaf.detach().double().requires_grad_() for leaf in self.leaves()}

        def wide(tensor):
            return exact.get(tensor, tensor.detach().double())

        expected = [
            sum(wide(self.x[r][g]) @ wide(self.w[r][g]) for r in ranks) + wide(bias)
            for g, bias in enumerate(self.bias)
        ]
        expected = [torch.cat(expected)] if self.mode >= 2 else expected
        with torch.no_grad():
            check(function(**self.arguments), [part(y) for y in expected], self.dtype)
        found = function(**self.arguments)
        check(found, [part(y) for y in expected], self.dtype)

        seeds = [torch.randn(y.shape).to(self.dtype) for y in expected]
        grads = torch.autograd.grad(found, self.leaves(), [part(s) for s in seeds], True)
        wanted = torch.autograd.grad(expected, list(exact.values()), [s.double() for s in seeds])
        for leaf, grad, want in zip(self.leaves(), grads, wanted, strict=True):
            check([grad], [want], leaf.dtype)
        return found


@both_paths
@on_torch_ranks(1, 2, 3, 4)
def test_every_mode_and_type_matches_float64(rank, path):
    take(path)
    size = dist.get_world_size()
    for variant, (mode, dtype) in enumerate(itertools.product(range(4), DTYPES), size):
        case = Case(rank, size, dtype, mode, variant)
        case.check(grouped_matmul, [rank])
        case.check(grouped_matmul_reduce_scatter, range(size), lambda y: y.tensor_split(size)[rank])
        for y in case.check(grouped_matmul_all_reduce, range(size)):
            first = y.detach().clone()
            dist.broadcast(first, 0)
            assert torch.equal(first, y)


def small_integers(shape):
    """Their products are exact in bfloat16, however often they are rounded."""
    return torch.randint(-1, 2, shape)


@on_torch_ranks(1, 2, 3)
def test_pytorchs_bfloat16_kernels_match_float64(rank):
    use_bfloat16_kernels("pytorch")
    size = dist.get_world_size()
    for mode, variant in itertools.product(range(4), range(4)):
        case = Case(rank, size, torch.bfloat16, mode, variant, small_integers)
        case.check(grouped_matmul, [rank])
        case.check(grouped_matmul_all_reduce, range(size))
        case.check(grouped_matmul_reduce_scatter, range(size), lambda y: y.tensor_split(size)[rank])
    # A local product with a bfloat16 bias still rounds once.
    Case(rank, size, torch.bfloat16, 3, 1).check(grouped_matmul, [rank])


@pytest.mark.parametrize("choices", [("pytorch", "pytorch"), ("pytorch", "weft"), ("", "")])
@on_torch_ranks(2)
def test_the_rule_for_amx(rank, choices):
    use_bfloat16_kernels(choices[rank])
    has_amx = "amx_bf16" in Path("/proc/cpuinfo").read_text()
    prefers = [each == "pytorch" if each else has_amx for each in choices]
    counts = [3, 4, 0, 48, 49]
    options = {"group_list": counts, "split_item": 3, "group_list_type": 1}

    def rows_in_pytorch(function, dtype=torch.bfloat16, prepare=lambda w: w):
        x, w = small_integers((sum(counts), 30)), small_integers((len(counts), 30, 21))
        want = torch.cat([a @ b for a, b in zip(x.split(counts), w, strict=True)])
        with mock.patch.object(torch, "mm", wraps=torch.mm) as mm:
            [y] = function(x.to(dtype), prepare(w.to(dtype)), **options)
        assert torch.equal(y.long(), want if function is grouped_matmul else 2 * want)
        return [len(call.args[0]) for call in mm.call_args_list]

    assert rows_in_pytorch(grouped_matmul) == [4, 48, 49] * prefers[rank]
    assert rows_in_pytorch(grouped_matmul, prepare=pack_weight) == [49] * prefers[rank]
    assert rows_in_pytorch(grouped_matmul_all_reduce) == [4, 48, 49] * all(prefers)
    assert rows_in_pytorch(grouped_matmul_all_reduce, torch.float16) == []


@on_torch_ranks(2)
def test_errors_reach_every_rank_with_pytorchs_kernels(rank):
    good = {**GOOD, "x": X.bfloat16(), "weight": W.bfloat16(), "group_list": [1, 1, 6]}
    os.environ["WEFT_BFLOAT16_KERNELS"] = "amx" if rank else "pytorch"
    with pytest.raises(weft.Error, match='KERNELS is "amx", but must be weft or pytorch'):
        weft.Group()
    use_bfloat16_kernels("pytorch")
    for function in (grouped_matmul_all_reduce, grouped_matmul_reduce_scatter):
        for changes, message in (
            BAD[1],
            ({"group_list": [1, 2, 6]}, "the rows of group 1: rank 0 has 0, rank 1 has 1"),
            ({"x": X, "weight": W}, "the ranks differ.*bfloat16 with AMX"),
        ):
            with pytest.raises(weft.Error, match=message):
                function(**{**good, **changes} if rank == 1 else good)
        assert (function(**good)[0] == 8).all()


@on_torch_ranks(1, 2, 3, 4)
def test_fused_matches_the_unfused_pair(rank):
    """The float16 shapes and tolerance are those of torch_npu's test, which has two ranks."""
    torch.manual_seed(rank)
    for dtype, tolerance in ((torch.float32, 0), (torch.float16, 0.005)):
        x = [torch.rand(32, 256).to(dtype) - 0.5, torch.rand(64, 128).to(dtype) - 0.5]
        weight = [torch.rand(256, 32).to(dtype) - 0.5, torch.rand(128, 64).to(dtype) - 0.5]
        unfused = grouped_matmul(x, weight)
        for y in unfused:
            dist.all_reduce(y)
        fused = grouped_matmul_all_reduce(x, weight)
        torch.testing.assert_close(fused, unfused, atol=tolerance, rtol=tolerance)


@both_paths
@on_torch_ranks(2)
def test_unusual_tensors(rank, path):
    take(path)
    x, w = torch.randn(5, 3, 2, 8, requires_grad=True), torch.randn(8, 20, requires_grad=True)
    whole = 2 * x.double() @ w.double()
    check(grouped_matmul_all_reduce(x, w), [whole], torch.float32)
    check(grouped_matmul_reduce_scatter(x, w), [whole.tensor_split(2)[rank]], torch.float32)

    # The gradient of a sum has strides of 0.
    [y] = grouped_matmul_all_reduce(x, w)
    found, expected = (torch.autograd.grad(t.sum(), (x, w)) for t in (y, x @ w))
    torch.testing.assert_close(found, expected)

    odd = torch.randn(7, 8, dtype=torch.cfloat).conj().imag, torch.tensor(3.0).expand(8, 5)
    bias = torch.randn(10)[::2]
    check(grouped_matmul(*odd, bias), [odd[0].double() @ odd[1].double() + bias], torch.float32)

    # Rank 1 has no k at all, and then nobody has rows.
    x, w = torch.ones(4, 3 - 3 * rank), torch.ones(3 - 3 * rank, 6)
    assert torch.equal(grouped_matmul_all_reduce(x, w)[0], torch.full((4, 6), 3.0))
    assert grouped_matmul_all_reduce(x[:0], w[None], group_list=[0], split_item=3)[0].shape == (
        0,
        6,
    )

    many = torch.randn(1500, 2, 4), torch.randn(1500, 4, 3)
    [y] = grouped_matmul_all_reduce(many[0].flatten(0, 1), many[1], None, None, [2] * 1500, 3, 1)
    check([y], [2 * torch.bmm(*many).flatten(0, 1).double()], torch.float32)


@both_paths
@on_torch_ranks(2)
def test_packed_weights(rank, path):
    take(path)
    for dtype in DTYPES:
        x = torch.randn(sum(ROWS), 33).to(dtype).requires_grad_()
        weight = torch.randn(len(ROWS), 33, 50).to(dtype)
        exact = x.detach().double().requires_grad_()
        whole = torch.cat([a @ w.double() for a, w in zip(exact.split(ROWS), weight, strict=True)])
        [expected_grad] = torch.autograd.grad(whole.sum(), exact)
        for packed in (pack_weight(weight), [pack_weight(w) for w in weight]):
            found = grouped_matmul_all_reduce(x, packed, None, None, ROWS, 3, 1)
            check(found, [2 * whole], dtype)
            check(torch.autograd.grad(found[0].sum(), x), [expected_grad], dtype)


X, W = torch.ones(6, 4), torch.ones(3, 4, 5)
GOOD = {"x": [X], "weight": W, "group_list": [1, 3, 6], "split_item": 3}
BAD = [
    ({"group_list": [3, 1, 6]}, r"group 1: group_list\[1\] is 1, but must be at least 3"),
    ({"group_list": [1, 3, 5]}, "group 2: group_list ends at row 5, but x has 6 rows"),
    ({"group_list": [7, -1, 0], "group_list_type": 1}, r"\[1\] is -1, but must be at least 0"),
    ({"group_list": torch.tensor([1.5, 3, 6])}, r"group_list\[0\] is 1.5, but must be an integer"),
    ({"group_list": 6}, "group_list is 6, but must be a list"),
    ({"group_list": [3, 6]}, "group_list has 2 groups, but there are 3 weights"),
    ({"group_list": None}, "split_item is 3, so group_list is required"),
    ({"split_item": 2}, "split_item is 2, so group_list must be empty"),
    ({"split_item": 4}, "split_item is 4, but must be 0, 1, 2 or 3"),
    ({"group_list_type": 2}, "group_list_type is 2"),
    ({"x": []}, "x is empty"),
    ({"x": [X, X]}, r"with a group_list it must be one \[rows, k\] tensor"),
    ({"x": [X.numpy()]}, r"x\[0\] is a ndarray, but must be a Tensor"),
    ({"x": [X.double()]}, "is torch.float64, but must be float32, bfloat16 or float16"),
    ({"x": [X.to("meta")]}, "meta"),
    ({"weight": W.half()}, r"weight\[0\] is torch.float16, but must be torch.float32"),
    ({"weight": [W[0], W[0, 1:], W[0]]}, r"group 1: x has 4 columns, .* but is \[3, 5\]"),
    ({"weight": [W[0], W[0], W[0, :, 1:]]}, "group 2 has 4 columns and group 0 has 5"),
    ({"weight": [pack_weight(W[0]), W[0], W[0]]}, r"weight\[1\] is a Tensor"),
    ({"weight": weft.torch.PackedWeight(pack_weight(W).panels, 17)}, "the packed weight must be"),
    ({"bias": [torch.ones(5)]}, "3 groups, but there are 1 biases"),
    ({"bias": torch.ones(3, 4)}, r"group 0: the bias is \[4\], but must be \[5\]"),
    ({"bias": torch.ones(3, 5).half()}, r"bias\[0\] is torch.float16"),
]
DIFFERENT = [
    ({"group_list": [1, 4, 6]}, "the rows of group 1: rank 0 has 2, rank 1 has 3"),
    ({"weight": W[..., :4]}, "the columns of group 0: rank 0 has 5, rank 1 has 4"),
    ({"bias": torch.ones(3, 5)}, "biases of group 0: rank 0 has 0, rank 1 has 1"),
    ({"weight": W[:2], "group_list": [1, 6]}, "rank 0 has 3 groups, rank 1 has 2"),
    ({"x": X.half(), "weight": W.half()}, "rank 0 has float32, rank 1 has float16"),
]


@both_paths
@on_torch_ranks(2)
def test_errors_reach_every_rank(rank, path):
    take(path)
    for function in (grouped_matmul_all_reduce, grouped_matmul_reduce_scatter):
        for training in (False, True):
            good = {**GOOD, "x": [X.clone().requires_grad_(training)]}
            for changes, message in BAD + DIFFERENT:
                with pytest.raises(weft.Error, match=message):
                    function(**{**good, **changes} if rank == 1 else good)
            assert (function(**good)[0] == 8).all()
    with pytest.raises(weft.Error, match="the ranks differ"):
        (grouped_matmul_all_reduce, grouped_matmul_reduce_scatter)[rank](X, W[0])
    with forward_ad.dual_level(), pytest.raises(weft.Error, match="has a tangent"):
        grouped_matmul_all_reduce(forward_ad.make_dual(X, X) if rank else X, W[0])
    for changes, message in BAD:
        # The local product takes more forms, and words one error differently.
        if not message.startswith(("split_item is 3", "split_item is 2", "meta", "x is empty")):
            with pytest.raises(weft.InvalidArgumentError, match=f"grouped_matmul: .*{message}"):
                grouped_matmul(**{**GOOD, **changes})
    with pytest.raises(weft.InvalidArgumentError, match=r"pack_weight: the weight is \[4\]"):
        pack_weight(X[0])


@on_torch_ranks(2)
def test_a_product_that_fails_halfway_breaks_the_group(rank):
    take("portable")
    if rank == 1:
        portable._multiply = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError if rank == 1 else weft.Error, match="division by zero"):
        grouped_matmul_all_reduce(**GOOD)


@pytest.mark.parametrize("kernels", ["weft", "pytorch"])
@on_torch_ranks(1)
def test_the_shortcut_takes_only_plain_calls(_rank, kernels):
    os.environ["WEFT_BFLOAT16_KERNELS"] = kernels
    x, w = small_integers((6, 4)).bfloat16(), small_integers((3, 4, 5)).bfloat16()
    one = x.double() @ w[0].double()
    each = torch.cat([one[:1], x[1:].double() @ w[2].double()])
    for arguments, expected, is_plain in (
        ((x, w[0]), [one], True),
        (([x], [w[0].T.contiguous().T]), [one], True),
        ((x, w, None, [1, 0, 5], 3, 1), [each], True),
        ((x, w.mT.contiguous().mT, None, torch.tensor([1, 1, 6]), 3), [each], True),
        ((x, w, None, [1, 1, 6], 1), each.split([1, 0, 5]), False),
        ((x, w[:1]), [one], False),
        ((x[None], w[0]), [one[None]], False),
        ((x, torch._neg_view(w[0])), [-one], False),
        ((x, w[0].clone().requires_grad_()), [one], False),
    ):
        with mock.patch.object(operators, "multiply", wraps=operators.multiply) as general:
            check(grouped_matmul(*arguments), expected, torch.bfloat16)
        assert general.called != is_plain
    with torch.autocast("cpu"):
        check(grouped_matmul(x.float(), w[0].float()), [one], torch.bfloat16)
    with forward_ad.dual_level(), pytest.raises(weft.Error, match="has a tangent"):
        grouped_matmul(forward_ad.make_dual(x, x), w[0])
    with pytest.raises(weft.InvalidArgumentError, match="x has 3 columns"):
        grouped_matmul(x[:, 1:].contiguous(), w[0])


@on_ranks(1)
def test_a_packed_weight_can_be_saved(_group, tmp_path):
    torch.set_num_threads(1)
    torch.save(pack_weight(W[0]), path := tmp_path / "weight.pt")
    assert b"_matmul" not in path.read_bytes()
    assert torch.equal(grouped_matmul(X, torch.load(path))[0], X @ W[0])


@on_ranks(2)
def test_on_a_plain_group(group):
    torch.set_num_threads(1)
    x = X.clone().requires_grad_()
    [y] = grouped_matmul_reduce_scatter(x, W[0], group)
    y.sum().backward()
    assert torch.equal(y, torch.full((3, 5), 8.0)) and torch.equal(x.grad, 5 * X)


@on_torch_ranks(3, backend="gloo")
def test_on_a_subgroup_of_another_back_end(rank):
    pair = dist.new_group([0, 2])
    if rank != 1:
        assert (grouped_matmul_all_reduce(X * rank, W[0], pair)[0] == 8).all()


@on_torch_ranks(2)
def test_compiles_whole(rank):
    def layer(x, up, down, bias, ends):
        hidden = grouped_matmul(x, up, group_list=ends, split_item=1)
        [y] = grouped_matmul_all_reduce([h.tanh() for h in hidden], down, bias=bias, split_item=2)
        [z] = grouped_matmul_reduce_scatter(y, up, group_list=ends, split_item=3)
        return z.sin()

    torch.manual_seed(rank)
    shapes = (9, 8), (3, 8, 6), (3, 6, 8), (3, 8)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for ends in ([2, 2, 9], torch.tensor([2, 2, 9]), torch.tensor([0, 5, 9])):
        results = [run(*inputs, ends) for run in (compiled, layer)]
        grads = [torch.autograd.grad(z.sum(), inputs) for z in results]
        torch.testing.assert_close((results[0], grads[0]), (results[1], grads[1]))

    fused = torch.compile(grouped_matmul_all_reduce, fullgraph=True, backend="aot_eager")
    with pytest.raises(weft.Error, match="group_list ends at row 5"):
        fused(**{**GOOD, "group_list": [1, 3, 6 - rank]})
    assert (fused(**{**GOOD, "weight": pack_weight(W)})[0] == 8).all()


@pytest.mark.full
def test_the_example():
    command = [BIN / "weft", "run", "-n", "2", sys.executable, ROOT / "examples/experts.py"]
    output = subprocess.check_output(command, text=True, timeout=DEADLINE)
    assert output.count("match one process") == 2


@on_torch_ranks(2)
def test_an_expert_layer_with_any_strides(_rank):
    """Without a bias or gradients, its groups' addresses are calculated without views."""
    counts, generator = [3, 0, 14, 1], torch.Generator().manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        # Small integers, so that every sum is exact.
        x = torch.randint(-2, 3, (36, 20), generator=generator).to(dtype)[::2, 1:10]
        dense = torch.randint(-2, 3, (4, 9, 21), generator=generator).to(dtype)
        for weight in (
            dense,
            dense.mT.contiguous().mT,
            dense[:1].expand(4, -1, -1),
            dense[:, :1, :1].expand(-1, 9, 21),
        ):
            want = torch.cat(
                [a.double() @ b.double() for a, b in zip(x.split(counts), weight, strict=True)]
            )
            options = {"group_list": counts, "split_item": 3, "group_list_type": 1}
            for given in (weight, pack_weight(weight)):
                (alone,) = grouped_matmul(x, given, **options)
                (summed,) = grouped_matmul_all_reduce(x, given, **options)
                assert torch.equal(alone.double(), want)
                assert torch.equal(summed.double(), 2 * want)
