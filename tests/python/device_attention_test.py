"""The results of cp.attention on a GPU or an NPU.

A rank needs seconds to start a real device, so each test loops over many cases.
"""

import contextlib
import itertools
import os
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from attention import (
    OPTIONS,
    dropout_keeps,
    limits_of,
    next_seed,
    only,
    results,
    visible,
)
from gpu_attention import (
    CUDNN,
    EFFICIENT,
    FLASH,
    FUSION,
    MATH,
    OPERATORS,
    TOLERANCES,
    Problem,
    Recorder,
    by_token,
    masks_of,
    recorded,
    ways_of,
)
from gpus import IS_NPU, REAL, only_npu
from ranks import FULL, on_torch_ranks
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel
from weft.torch._attention import any_device, dropout
from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.reuse import ATTENTION, selective_contexts


# On real GPUs four ranks would not share one.
@on_torch_ranks(1, 2, 3, *([] if REAL else [pytest.param(4, marks=pytest.mark.full)]))
def test_every_kernel_mask_layout_and_method_matches_float64(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    length, ways = 128 * size + 13, ways_of(size)
    choices = [(None, torch.bfloat16), (FLASH, torch.float16), (None, torch.float32)]
    if size == 1:
        choices += [] if IS_NPU else [(CUDNN, torch.bfloat16), (EFFICIENT, torch.bfloat16)]
        choices += [(MATH, torch.float32)]
    for (row, mask), (column, (kernel, dtype)) in itertools.product(
        enumerate(masks_of(length)), enumerate(choices)
    ):
        problem = Problem(gpu, (2, 4, length, 32), 2, dtype, mask)
        # The ways alternate, since cuDNN compiles for the shapes of each.
        for way in ways if FULL else [ways[(row + 4 * column + 5 * (size - 2)) % len(ways)]]:
            with sdpa_kernel(kernel) if kernel else contextlib.nullcontext():
                problem.check(**way)
    check_odd_cases(gpu, size, count=60 if FULL else 12)
    if size > 1:
        check_the_ring(gpu, size)
    if size == 3:
        check_the_method(gpu, rank)


@on_torch_ranks(1, 2, 3, *([] if REAL else [pytest.param(4, marks=pytest.mark.full)]))
def test_every_option_matches_float64(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    length, ways = 64 * size + 13, itertools.cycle(ways_of(size)[::-1])
    masks = [{"mask": each} for each in masks_of(length)]
    masks.append({"mask": {}, "limits": limits_of(length)["between documents"]})
    cases = [
        *map(only, OPTIONS),
        {"value_size": 12},
        {"value_size": 40, **only("sinks", "alibi_slopes")},
        {"value_size": 8, **OPTIONS},
    ]
    for (row, mask), (column, case), (depth, dtype) in itertools.product(
        *map(enumerate, (masks, cases, TOLERANCES))
    ):
        if FULL or (row + column + 3 * depth + size) % (3 if size == 1 else 8) == 0:
            Problem(gpu, (2, 4, length, 32), 2, dtype, **mask, **case).check(**next(ways))
    for head_size, value_size in ((512, 512), (320, 64), (5, 512)):
        problem = Problem(gpu, (1, 2, 30, head_size), 1, torch.float16, {}, None, value_size)
        problem.check(**next(ways))
    if size > 1:
        check_what_ranks_compare(gpu, rank)
        check_dropout(gpu, rank)


def check_what_ranks_compare(gpu, rank):
    problem = Problem(gpu, (1, 4, 30, 8), 2, torch.float32, {}, **OPTIONS)
    cp = problem.plan()
    *inputs, _ = shards = problem.shards(cp)
    for options, message in (
        ({"softcap": 1 + rank}, "softcap: rank 0 has 1, rank 1 has 2"),
        ({"dropout": int(rank == 1)}, "dropout is 1, but must be"),
        ({"dropout": rank / 4}, "dropout: rank 0 has 0, rank 1 has 0.25"),
        ({"alibi_slopes": [rank] * 4}, "sum of alibi_slopes: rank 0 has 0, rank 1 has 4"),
        ({"sinks": gpu(torch.ones(4)) if rank else None}, "number of sinks: rank 0 has 0"),
        ({"sinks": gpu(torch.ones(4 - bool(rank)))}, r"sinks has shape \[3\]"),
    ):
        with pytest.raises(weft.Error, match=message):
            cp.attention(*inputs, **options)

    # Options on the host are uploaded in each call, without a wait.
    problem.options = OPTIONS
    problem.compare(cp, problem.run(cp.attention, shards), "on the host")
    with gpu.never_waiting():
        results(partial(cp.attention, **OPTIONS), shards, {})


def check_dropout(gpu, rank):
    """The weights are equal, and value i is unit vector i, so the output shows the mask."""
    values = torch.eye(40).expand(2, 3, -1, -1)
    for way, documents in itertools.product(ways_of(dist.get_world_size())[::2], (None, [9, 31])):
        cp = ContextParallel(40, causal=False, documents=documents, **way)
        torch.manual_seed(3)
        want = dropout_keeps(2, 3, 40, 0.3, next_seed()) & visible(40, False, documents)
        torch.manual_seed(3 + rank)
        v = gpu(cp.shard(values, 2))
        assert (cp.attention(v * 0, v * 0, v, dropout=0.3) != 0).cpu().equal(cp.shard(want, 2))

    def saturating(numbers, factors):
        return (numbers.long() * factors).clamp(-(2**31), 2**31 - 1).int()

    def multiply(numbers, factors):
        return numbers * factors if numbers.is_cpu else saturating(numbers, factors)

    dropout._draws_as_the_host.cache_clear()
    for fault, message in (
        (mock.patch.object(torch.Tensor, "mul_", multiply), "int32 arithmetic that wraps"),
        (mock.patch("weft.torch._device.is_capturing", lambda: True), "cannot be captured"),
    ):
        with (
            fault if rank == 1 else contextlib.nullcontext(),
            pytest.raises(weft.Error, match=message),
        ):
            cp.attention(v, v, v, dropout=0.3)


@on_torch_ranks(1, 3)
def test_padding_is_never_read_and_a_new_batch_makes_no_host_wait(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    Problem(gpu, (1, 1, 9, 8), 1, torch.float16, {}).check()  # connects, and uploads an NPU's mask
    ways, masks = ways_of(size), ({}, {"causal": False}, {"window": 5})
    for index, (name, limits) in enumerate(limits_of(50).items()):
        for turn, dtype in enumerate((torch.bfloat16, torch.float32), 2 * index):
            problem = Problem(gpu, (2, 4, 50, 16), 2, dtype, masks[turn % 3], limits=limits)
            is_query, is_key = problem.sees.any(3), problem.sees.any(2)
            used = is_query, is_key, is_key, is_query
            for tensor, is_used in zip(problem.tensors, used, strict=True):
                tensor.masked_fill_(~is_used[..., None], torch.nan)
            cp = problem.plan(**ways[turn * 4 % len(ways)])
            shards = problem.shards(cp)
            with gpu.never_waiting():
                got = problem.run(cp.attention, shards)
            problem.compare(cp, got, name)
            for result, is_used in zip(got, (is_query, *used[:3]), strict=True):
                assert not (result.cpu() * ~cp.shard(is_used, 2)[..., None]).any()
    if size == 1:
        # The documents of all rows take one call, on their tokens alone.
        limits = limits_of(50)["between documents"]
        calls = recorded(Problem(gpu, (2, 4, 50, 16), 2, torch.float16, {}, limits=limits)).calls
        shapes = [args[1].shape for name, args in calls if "attention" in name]
        assert [each[0] for each in shapes] == [60, 60]


@only_npu
@pytest.mark.skipif(REAL, reason="only the mock can pose as another chip or CANN")
@pytest.mark.parametrize(
    "setting", [{"WEFT_TEST_CHIP": "Ascend950PR_9599"}, {"WEFT_TEST_CANN": "8.1.RC1"}], ids=str
)
@on_torch_ranks(2)
def test_documents_where_packed_statistics_have_no_known_order(rank, open_gpu, setting):
    os.environ.update(setting)
    problem = Problem(open_gpu(rank), (1, 4, 60, 8), 2, torch.float32, {"documents": [9, 40, 11]})
    problem.check(method="ring")


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def check_odd_cases(gpu, size, count):
    """Ranks without tokens or heads, groups of heads that are split, and any strides."""
    strides = by_token, torch.Tensor.contiguous, misaligned, lambda each: each.mT.contiguous().mT
    for seed in range(count):
        pick = random.Random(100 * size + seed)
        length, batch = pick.choice([1, 2, 7, 50, 50]), pick.randint(1, 3)
        kv_heads = pick.randint(1, 3)
        shape = batch, kv_heads * pick.randint(1, 3), length, pick.choice([1, 5, 24, 256])
        cuts = [pick.randint(0, length) for _ in range(batch)]
        mask = {
            "causal": pick.random() < 0.6,
            "documents": pick.choice([None, [1] * length, [[cut, length - cut] for cut in cuts]]),
            "window": pick.choice([None, pick.randint(1, length)]),
        }
        dtype, scale = pick.choice([torch.float32, torch.float16]), pick.choice([None, -0.05])
        way = pick.choice(ways_of(size))
        Problem(gpu, shape, kv_heads, dtype, mask, scale=scale).check(pick.choice(strides), **way)


def check_the_ring(gpu, size):
    """It sends batches, of the KV heads alone and ahead of the kernels, from any stream."""
    problem = Problem(gpu, (1, 8, 64 * size, 32), 2, torch.float16, {"causal": False})
    cp = ContextParallel(64 * size, causal=False, method="ring")
    *inputs, grad = problem.shards(cp)
    send = cp.group.batch_send_recv

    def noting(transfers, **options):
        peers = {(type(each), (each.peer - cp.group.rank) % size) for each in transfers}
        recorder.calls.append(("batch", peers))
        return send(transfers, **options)

    with sdpa_kernel(FLASH):
        cp.attention(*inputs)
        before, cp.group.batch_send_recv = cp.group.counters, noting
        with Recorder() as recorder, gpu.never_waiting():
            cp.attention(*inputs)
        del cp.group.batch_send_recv
        kernel, _ = FUSION if IS_NPU else OPERATORS[FLASH]
        steps = [call for call in recorder.calls if call[0] in ("batch", kernel)]
        assert [name == "batch" for name, _ in steps] == [True, False] * (size - 1) + [False]
        for distance, (_, peers) in enumerate(steps[:-1:2], 1):
            assert peers == {(weft.Send, distance), (weft.Recv, size - distance)}
        assert all(args[1].shape == (1, 64, 2, 32) for name, args in steps if name != "batch")
        after = cp.group.counters
        assert after.collectives - before.collectives == 1  # the hosts compare their shapes
        assert after.bytes_sent - before.bytes_sent == (size - 1) * 2 * inputs[1].nbytes

        # The inputs arrive late, and whatever is freed is overwritten at once.
        gpu.module.synchronize()
        with gpu.module.stream(gpu.new_stream()):
            late = [torch.full_like(each, torch.nan) for each in inputs]
            gpu.module._sleep(100_000_000)
            for each, values in zip(late, inputs, strict=True):
                each.copy_(values)
            with gpu.never_waiting():
                got = problem.run(cp.attention, [*late, grad])
            del late, each
            _litter = [torch.full_like(inputs[1], torch.nan) for _ in range(20)]
            problem.compare(cp, got, "another stream")


def check_the_method(gpu, rank):
    """A CPU hides this ring's exchanges behind its kernels. A GPU would only wait for them."""
    cp = ContextParallel(384, causal=False)
    # So that the CPU's batches pass through Python too.
    cp._plan.pytorchs_types = {torch.float16}
    inputs = [torch.zeros(1, heads, 128, 64, dtype=torch.float16) for heads in (8, 2, 2)]
    for place, exchanges in ((torch.Tensor.cpu, 2), (gpu, 1)):
        with mock.patch.object(cp.group, "batch_send_recv", wraps=cp.group.batch_send_recv) as send:
            cp.attention(*map(place, inputs))
        assert send.call_count == exchanges
    with pytest.raises(weft.MismatchError):
        ContextParallel(384, causal=False).attention(*(map(gpu, inputs) if rank else inputs))


@only_npu
@on_torch_ranks(2)
def test_torch_npus_attention_is_refused_in_a_block_and_unchanged_outside(rank, open_gpu):
    gpu, cp = open_gpu(rank), ContextParallel(22)
    problem = Problem(gpu, (2, 4, 22, 8), 4, torch.float32, {})
    attend = partial(scaled_dot_product_attention, is_causal=True)
    with cp:
        problem.compare(cp, problem.run(attend, problem.shards(cp)), "in a block")

    *inputs, grad = map(gpu, problem.tensors)
    with Recorder() as recorder:
        got = problem.run(attend, [*inputs, grad])
    with Recorder() as inferred, torch.inference_mode():
        got.append(attend(*inputs))
    assert any(name.startswith(FUSION[0]) for name in recorder.names())
    assert not {"_safe_softmax", "_softmax"} & {*recorder.names(), *inferred.names()}
    for own, want in zip(got, (*problem.want, problem.want[0]), strict=True):
        torch.testing.assert_close(own.cpu().double(), want, rtol=1e-4, atol=1e-4)

    fusion = torch.ops.npu.npu_fusion_attention
    ends = {"actual_seq_qlen": [11, 22], "actual_seq_kvlen": [11, 22]}
    for behind_wefts_back in (
        lambda x: fusion(x, x, x, 4, "BNSD"),
        lambda x: fusion.default(query=x, key=x, value=x, head_num=4, input_layout="BNSD"),
        lambda x: fusion(*[x.transpose(1, 2).flatten(0, 1)] * 3, 4, "TND", **ends),
    ):
        with pytest.raises(weft.Error, match="npu_fusion_attention mixes tokens"), cp:
            behind_wefts_back(attend(*problem.shards(cp)[:3]))
    with cp:
        whole = cp.unshard(attend(*problem.shards(cp)[:3]), 2)
        fusion(whole, whole, whole, 4, "BNSD")


@on_torch_ranks(2)
def test_compiled_attention(rank, open_gpu):
    gpu = open_gpu(rank)
    check_declared_strides(gpu)
    problem = Problem(gpu, (2, 4, 40, 16), 2, torch.bfloat16, {"documents": [15, 25]})
    cp = ContextParallel(40, **problem.mask)
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    compiled = torch.compile(lambda *inputs: attend(*inputs), backend="aot_eager", fullgraph=True)
    with cp:
        got = problem.run(compiled, problem.shards(cp))
    problem.compare(cp, got, "compiled")

    problem = Problem(gpu, (2, 4, 40, 16), 2, torch.bfloat16, problem.mask, None, 8, **OPTIONS)
    compiled = torch.compile(cp.attention, backend="aot_eager", fullgraph=True)
    problem.compare(cp, problem.run(compiled, problem.shards(cp)), "compiled")


def check_declared_strides(gpu):
    """Compiled code takes the strides of the results from the operators' shape functions."""
    cp = ContextParallel(40, documents=[15, 25])
    for dtype, lay_out, (value_size, sinks) in itertools.product(
        (torch.float16, torch.float32),
        (by_token, torch.Tensor.contiguous),
        ((12, None), (8, None), (24, gpu(OPTIONS["sinks"]))),
    ):
        problem = Problem(gpu, (2, 4, 40, 12), 2, dtype, {}, value_size=value_size)
        *inputs, grad = problem.shards(cp, lay_out)
        rest, scores = (cp._plan.number, 0.0, 0), (0.0, 0.0, sinks)
        forward = torch.ops.weft.attention.default, (*inputs, None, *rest, False, *scores)
        saved = *forward[0](*forward[1]), grad
        backward = torch.ops.weft.attention_backward.default, (*inputs, *saved, *rest, *scores)
        for operator, arguments in (forward, backward):
            with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
                fakes = operator(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
            real = operator(*arguments)
            for got, declared in zip(real, fakes, strict=True):
                assert (got.shape, got.stride()) == (declared.shape, declared.stride())
        assert len(real[3]) == (0 if sinks is None else 4)


class Layer(torch.nn.Module):
    def __init__(self, cp):
        super().__init__()
        self.cp, self.sinks = cp, torch.nn.Parameter(torch.randn(4))

    def forward(self, x):
        x = self.cp.attention(x.sin(), x, x, sinks=self.sinks, dropout=0.4)
        return (x * torch.rand_like(x) * torch.rand(())).square()


@on_torch_ranks(2)
def test_a_second_run_has_the_dropout_of_the_first(rank, open_gpu):
    gpu, cp = open_gpu(rank), ContextParallel(21)
    layer, x = gpu(Layer(cp)), gpu(cp.shard(torch.randn(1, 4, 21, 8), 2)).requires_grad_()

    def gradients(run, second_runs):
        torch.manual_seed(rank)
        loss = run(x).sum()
        torch.manual_seed(9)
        with mock.patch.object(any_device, "forward", wraps=any_device.forward) as forward:
            grads = torch.autograd.grad(loss, (x, layer.sinks))
        assert forward.call_count == second_runs
        return grads

    want = gradients(layer, 0)
    keeping = partial(selective_contexts, (ATTENTION,), 0)
    for options, second_runs in (({}, 1), ({"context_fn": keeping}, 0)):
        run = partial(checkpoint, layer, use_reentrant=False, **options)
        torch.testing.assert_close(gradients(run, second_runs), want)
    for action, second_runs in (("recompute", 1), ("keep_attention", 0)):
        (patch := Recomputed("layer", layer, action, products=0)).attach()
        torch.testing.assert_close(gradients(layer, second_runs), want)
        patch.detach()
