"""cp.attention, on weft's kernels and on PyTorch's."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
from attention import reference, visible
from ranks import on_torch_ranks, use_bfloat16_kernels
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import weft
from weft.torch import ContextParallel
from weft.torch._attention import problems
from weft.torch._attention.kernels import CpuFlash, Math

METHODS = ("ring", "all_gather", "ulysses", "hybrid", "auto")
LAYOUTS = ("contiguous", "head_tail", "balanced")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
on_both_kernels = pytest.mark.parametrize("kernels", ["weft", "PyTorch"])


def plan_for(kernels, length, **options):
    cp = ContextParallel(length, **options)
    cp._plan.pytorchs_types = set(DTYPES if kernels == "PyTorch" else ())
    return cp


def results(attend, inputs, grad):
    """The output and the three gradients."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


class Problem:
    def __init__(self, shape, kv_heads, dtype, mask, scale=None, make=torch.randn, grad=None):
        batch, heads, length, size = shape
        self.inputs = [
            make(batch, each, length, size).to(dtype) for each in (heads, kv_heads, kv_heads)
        ]
        self.grad, self.scale = make(shape).to(dtype) if grad is None else grad, scale
        wide = [each.double() for each in self.inputs]
        self.want = results(partial(reference, **mask, scale=scale), wide, self.grad)
        if dtype != torch.float32:
            attend = partial(
                scaled_dot_product_attention,
                attn_mask=visible(length, **mask),
                scale=scale,
                enable_gqa=True,
            )
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                self.pytorchs = results(attend, self.inputs, self.grad)

    def run(self, cp, **options):
        *inputs, grad = (cp.shard(each, 2) for each in (*self.inputs, self.grad))
        got = results(partial(cp.attention, scale=self.scale, **options), inputs, grad)
        return [cp.unshard(each, 2) for each in got]

    def check(self, cp, atol=5e-6, **options):
        for index, (got, want) in enumerate(zip(self.run(cp, **options), self.want, strict=True)):
            assert got.dtype == self.inputs[0].dtype
            if got.dtype == torch.float32:
                assert_close(got.double(), want, atol=atol, rtol=1e-5)
            else:
                assert (got - want).norm() <= 2 * (self.pytorchs[index] - want).norm()


@on_both_kernels
@on_torch_ranks(1, 2, 3, 4)
def test_every_combination_matches_float64(_rank, kernels):
    masks = [
        {"causal": False},
        {"causal": True},
        {"window": 9},
        {"documents": [20, 1, 40]},
        {"causal": False, "documents": [[61], [7, 30, 24]], "window": 11},
    ]
    for mask, dtype in itertools.product(masks, DTYPES):
        problem = Problem((2, 3, 61, 16), 1, dtype, mask)
        ways = list(itertools.product(METHODS, LAYOUTS))
        # The Python path is slow, so it runs each method only once.
        for method, layout in ways if kernels == "weft" else ways[DTYPES.index(dtype) :: 3]:
            problem.check(plan_for(kernels, 61, **mask, method=method, layout=layout))


@on_torch_ranks(2, pytest.param(4, marks=pytest.mark.full))
def test_upstreams_inputs_and_tolerance(_rank):
    """Uniform inputs, 1,024 tokens a rank and the output's sum as the loss, but one head."""
    length = 1024 * torch.distributed.get_world_size()
    shape = 1, 1, length, 32
    for causal in (False, True):
        problem = Problem(
            shape, 1, torch.float32, {"causal": causal}, make=torch.rand, grad=torch.ones(shape)
        )
        for method in METHODS[:3]:
            problem.check(ContextParallel(length, causal=causal, method=method), atol=2e-6)


@on_both_kernels
@on_torch_ranks(4)
def test_odd_shapes(_rank, kernels):
    for seed in range(30):
        pick = random.Random(seed)
        length, batch = pick.choice([1, 2, 3, 7, 50]), pick.randint(1, 3)
        kv_heads = pick.randint(1, 3)
        shape = batch, kv_heads * pick.randint(1, 3), length, pick.choice([1, 5, 24, 256])
        cuts = [pick.randint(0, length) for _ in range(batch)]
        mask = {
            "causal": pick.random() < 0.7,
            "documents": pick.choice([None, [[cut, length - cut] for cut in cuts]]),
        }
        window = pick.choice([None, pick.randint(1, length)])
        problem = Problem(
            shape, kv_heads, torch.float32, mask | {"window": window}, pick.choice([None, 0, -0.05])
        )
        cp = plan_for(
            kernels,
            length,
            **mask,
            window=3,
            method=pick.choice(METHODS),
            layout=pick.choice(LAYOUTS),
        )
        problem.check(cp, atol=2e-5, window=window)


@on_torch_ranks(2)
def test_pytorchs_kernels_on_long_runs(_rank):
    for mask in ({}, {"window": 300}, {"documents": [700, 30, 1570]}):
        Problem((1, 1, 2300, 8), 1, torch.float32, mask).check(plan_for("PyTorch", 2300, **mask))


@pytest.mark.parametrize("choices", [("pytorch", "pytorch"), ("pytorch", "weft")])
@on_torch_ranks(2)
def test_the_rule_for_amx(rank, choices):
    use_bfloat16_kernels(choices[rank])
    for shape, dtype, mask, options in (
        ((1, 2, 1300, 8), torch.bfloat16, {}, {"layout": "contiguous"}),
        ((1, 2, 1300, 8), torch.bfloat16, {"window": 600}, {"method": "all_gather"}),
        ((2, 4, 90, 5), torch.bfloat16, {"documents": [50, 1, 39]}, {"method": "ulysses"}),
        ((1, 2, 90, 8), torch.float16, {}, {}),
    ):
        problem = Problem(shape, shape[1] // 2, dtype, mask)
        spy = mock.patch.object(CpuFlash, "backward", autospec=True, side_effect=CpuFlash.backward)
        with spy as backward:
            problem.check(ContextParallel(shape[2], **mask, **options))
        assert backward.called == (dtype == torch.bfloat16 and "weft" not in choices)


@on_torch_ranks(1)
def test_problems_cover_any_intervals_exactly(_rank):
    for seed in range(300):
        pick = random.Random(seed)
        steps = []
        for _ in range(pick.randint(1, 6)):
            steps += [(pick.choice([0, 1, 5, -1]), pick.choice([0, 1, 1, 5, -1]))] * pick.choice(
                [1, 2, 6]
            )
        intervals = torch.tensor(steps).cumsum(0).T.contiguous().abs()
        intervals[0] = intervals.amin(0)
        intervals[:, pick.randrange(len(steps)) :][:, : pick.choice([0, 0, 1, 3])] = 0
        want = [range(*each) for each in intervals.T.tolist()]
        got = [range(0)] * len(want)
        for problem in problems.pack(problems.cut(intervals), lambda _: True):
            for band in problem.bands:
                assert band.is_kept_by(problem.left, problem.right)
                as_packed = band._replace(left=problem.left, right=problem.right)
                for tile in as_packed.tiles(4):
                    for query in tile.queries:
                        assert not got[query]
                        got[query] = tile.seen_by(query)
                        assert got[query]
        assert got == want


@on_torch_ranks(2)
def test_a_kernel_that_fails_on_one_rank_fails_all(rank):
    def fail(*_):
        raise MemoryError("no room")

    Math.backward = fail if rank == 1 else Math.backward
    with pytest.raises(MemoryError if rank == 1 else weft.AbortedError, match="no room"):
        Problem((1, 1, 8, 8), 1, torch.float32, {}).run(plan_for("PyTorch", 8, method="ring"))


@on_torch_ranks(2)
def test_any_strides(_rank):
    cp, x = ContextParallel(10), torch.randn(2, 4, 10, 6)
    own = cp.shard(x, 2)
    # q's last dimension is not dense, k is transposed as in a model, and v repeats one head.
    q, k = own.mT.contiguous().mT, own.transpose(1, 2).contiguous().transpose(1, 2)
    out = cp.attention(q, k, own[:, :1].expand_as(own))
    assert_close(out, cp.shard(reference(x, x, x[:, :1].expand_as(x)), 2))


@on_torch_ranks(4)
def test_the_counters_show_what_travels(_rank):
    def traffic(**options):
        cp, x = ContextParallel(256, method="ring", **options), torch.randn(1, 1, 64, 8)
        before = cp.group.counters
        cp.attention(x, x, x)
        after = cp.group.counters
        total = torch.tensor(after.bytes_sent - before.bytes_sent)
        cp.group.all_reduce(total)
        return after.exchanges - before.exchanges, int(total)

    assert traffic() == (3, 18 * 32 * 64)
    assert traffic(window=3)[1] == 3 * 2 * 64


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


@pytest.mark.parametrize("length", [5, 30])
@on_torch_ranks(4)
def test_dtensors_sharded_along_the_sequence(_rank, length):
    line, square = (
        init_device_mesh("cpu", (4,)),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "cp")),
    )
    problem = Problem((2, 4, length, 8), 2, torch.float32, {})
    for mesh, group, placements in [
        (line, line, [Shard(2)]),
        (square, square["cp"], [Shard(1), Shard(2)]),
        (square, square["cp"], [Replicate(), Shard(2)]),
    ]:
        cp = ContextParallel(length, group)
        *inputs, grad = (
            distribute_tensor(each, mesh, placements) for each in (*problem.inputs, problem.grad)
        )
        for attend in (
            cp.attention,
            partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        ):
            with cp:
                got = results(attend, inputs, grad)
            assert got[0].placements == tuple(placements)
            assert_close(
                [each.full_tensor().double() for each in got], problem.want, atol=5e-6, rtol=1e-5
            )

    whole = distribute_tensor(problem.inputs[0], square, [Replicate(), Replicate()])
    with pytest.raises(weft.Error, match="must be one Shard"):
        cp.attention(whole, whole, whole)
