"""cp.attention on a GPU or an NPU. The mocks' kernels: mock_attention.py, mock_npu_operators.py.

A rank needs seconds to start a real device, so each test loops over many cases.
"""

import contextlib
import itertools
import os
import random
import tracemalloc
import weakref
from functools import partial
from unittest import mock

import mock_attention
import pytest
import torch
import torch.distributed as dist
from attention import (
    OPTIONS,
    dropout_keeps,
    limit,
    limits_of,
    next_seed,
    only,
    results,
    visible,
    with_mask,
    within,
)
from gpus import IS_NPU, REAL, in_private_format, only_cuda, only_npu
from ranks import FULL, on_torch_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel
from weft.torch._attention import any_device, dropout, npu_kernel
from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.reuse import ATTENTION, selective_contexts

METHODS = ("ring", "all_gather", "ulysses")
LAYOUTS = ("contiguous", "head_tail", "balanced")
CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
# The operators of each, forward and backward.
OPERATORS = {
    CUDNN: ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"),
    FLASH: ("_flash_attention_forward", "_flash_attention_backward"),
    EFFICIENT: ("_efficient_attention_forward", "_efficient_attention_backward"),
}
FUSION = "npu_fusion_attention", "npu_fusion_attention_grad"
DISPATCH_KEY = torch._C.DispatchKey.PrivateUse1 if IS_NPU else torch._C.DispatchKey.CUDA
# Of the error's norm against the result's: a few roundings of the type.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Recorder(TorchDispatchMode):
    """Notes what runs on the GPU, also inside weft's operators, and the peak of CPU tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.host_bytes, self.host_peak = [], {}, 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "weft":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(DISPATCH_KEY), *args, **kwargs)
        results = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        if (
            not all(each.is_cpu for each in tensors)
            and not operator.is_view
            and "empty" not in name
        ):
            self.note(operator, args, kwargs, results)
        # The real memory-efficient kernel returns dropout's seeds as single numbers on the CPU.
        for storage in (each.untyped_storage() for each in tensors if each.is_cpu and each.ndim):
            if id(storage) not in self.host_bytes:
                weakref.finalize(storage, self.host_bytes.pop, id(storage))
            self.host_bytes[id(storage)] = storage.nbytes()
            self.host_peak = max(self.host_peak, sum(self.host_bytes.values()))
        return results

    def note(self, operator, args, kwargs, results):
        def as_meta(tensor):
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )

        name = operator.overloadpacket.__name__
        if "attention" not in name:
            self.calls.append((name, None))
            return
        args = tree_map_only(torch.Tensor, as_meta, args)
        self.calls.append((name, args))
        if IS_NPU:
            return
        # PyTorch's shape function vouches for the call, and on the mock for the results too.
        # It gets no scale, since 2.11's for the efficient backward pass has an argument too few.
        options = {key: value for key, value in kwargs.items() if key != "scale"}
        count = 3 if "backward" in name else 2
        for got, want in zip(results[:count], operator(*args, **options)[:count], strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), name

    def names(self):
        return [name for name, _ in self.calls]

    def kernels(self):
        return {kernel for kernel, names in OPERATORS.items() if set(names) & set(self.names())}


def by_token(tensor):
    """As a model's projections lay it out."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


class Problem:
    """`options` are those of `cp.attention`. Its next call must draw dropout's seed."""

    def __init__(self, gpu, shape, kv_heads, dtype, mask, limits=None, value_size=None, **options):
        batch, heads, self.length, size = shape
        self.gpu, self.mask, self.limits = gpu, mask, limits
        shapes = (
            (heads, size),
            (kv_heads, size),
            *((n, value_size or size) for n in (kv_heads, heads)),
        )
        self.tensors = [torch.randn(batch, n, self.length, d).to(dtype) for n, d in shapes]
        self.sees = visible(self.length, **mask) & (True if limits is None else within(limits))
        self.random_state = torch.get_rng_state()
        definition = partial(with_mask, sees=self.sees, seed=next_seed())
        self.want = results(definition, [each.double() for each in self.tensors], options)
        self.options = tree_map_only(torch.Tensor, gpu, options)

    def plan(self, **way):
        cp = ContextParallel(self.length, **self.mask, **way)
        return cp if self.limits is None else limit(cp, self.limits)

    def shards(self, cp, lay_out=by_token):
        """Of q, k, v and the output's gradient."""
        return [lay_out(self.gpu(cp.shard(each, 2))) for each in self.tensors]

    def run(self, attend, shards):
        torch.set_rng_state(self.random_state)
        return results(attend, shards, self.options)

    def compare(self, cp, got, case):
        tolerance, case = TOLERANCES[self.tensors[0].dtype], (self.mask, [*self.options], case)
        for name, own, whole in zip(("out", "q", "k", "v"), got[:4], self.want[:4], strict=True):
            assert own.dtype == self.tensors[0].dtype
            # A gradient may be all zeros, so the bound has a floor.
            error, want = own.cpu() - cp.shard(whole, 2), cp.shard(whole, 2)
            bound = tolerance * max(want.norm(), 0.1 * want.numel() ** 0.5)
            assert error.norm() <= bound, (name, list(whole.shape), own.dtype, case)
        # The sinks' gradient is a sum of rounded terms, which cancel.
        for share, want in zip(got[4:], self.want[4:], strict=True):
            bound = tolerance * max(want.norm(), 0.5 * self.length**0.5)
            assert (cp.sum(share.cpu()) - want).norm() <= bound, ("sinks", case)

    def check(self, lay_out=by_token, **way):
        cp = self.plan(**way)
        self.compare(cp, self.run(cp.attention, self.shards(cp, lay_out)), way)


def masks_of(length):
    third = length // 3
    documents = [third, 1, 2, 9, length - third - 12]
    return [
        {"causal": False},
        {"causal": True},
        {"window": 70},
        {"causal": False, "window": 45},
        {"documents": documents},
        {"causal": False, "documents": [documents, documents[::-1]]},
        {"documents": [documents[::-1], [length]], "window": 20},
    ]


def ways_of(size):
    ways = [{"method": m, "layout": layout} for m, layout in itertools.product(METHODS, LAYOUTS)]
    if size == 4:
        return [{"method": "hybrid", "team_size": 2, "layout": layout} for layout in LAYOUTS]
    return [{}] if size == 1 else ways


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


@on_torch_ranks(1)
def test_each_option_takes_the_best_kernel_that_has_it(rank, open_gpu):
    gpu = open_gpu(rank)

    def calls(mask, size=64, tokens=128, **options):
        problem = Problem(gpu, (1, 4, tokens, size), 4, torch.bfloat16, mask, **options)
        return [call for call in recorded(problem).calls if "attention" in call[0]]

    def names(*arguments, **options):
        return tuple(name for name, _ in calls(*arguments, **options))

    assert names({}, **only("sinks")) == names({})
    assert names({}, **only("alibi_slopes")) == (FUSION if IS_NPU else OPERATORS[EFFICIENT])
    assert names({}, **only("softcap")) == names({}, **only("dropout")) == ()

    # DeepSeek-V3's sizes. Flash gets padded values, and any other kernel the values as they are.
    for mask, kernel in itertools.product(({}, {"window": 9}), (None, FLASH, EFFICIENT)):
        if not IS_NPU or kernel is None:
            with sdpa_kernel(kernel) if kernel else contextlib.nullcontext():
                [(name, args), _] = calls(mask, 192, value_size=128)
            assert args[2].shape[3] == (192 if name in OPERATORS[FLASH] else 128)
            assert (name in OPERATORS[EFFICIENT]) == (kernel == EFFICIENT)

    # Short documents share two tiles. Each takes two products, and five backward.
    problem = Problem(gpu, (1, 4, 200, 8), 2, torch.float32, {"documents": [2] * 100}, **OPTIONS)
    assert sum(name in ("matmul", "bmm") for name in recorded(problem).names()) == 2 * (2 + 5)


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


@only_cuda
@on_torch_ranks(1)
def test_one_rank_calls_the_kernels_that_pytorch_would(rank, open_gpu):
    gpu = open_gpu(rank)
    check_one_call(gpu)
    check_packed_calls(gpu)
    check_the_choice(gpu)


def recorded(problem, lay_out=by_token):
    """The second call of a plan, which has nothing left to prepare."""
    cp = problem.plan()
    shards = problem.shards(cp, lay_out)
    cp.attention(*shards[:3], **problem.options)
    with Recorder() as recorder, problem.gpu.never_waiting():
        got = problem.run(cp.attention, shards)
    problem.compare(cp, got, recorder.names())
    assert recorder.host_peak <= 256 * len(problem.options)  # a few numbers for each head
    return recorder


def check_one_call(gpu):
    """A plain mask takes PyTorch's own choice of kernel, and nothing else."""
    for causal, (dtype, kv_heads, lay_out) in itertools.product(
        (False, True),
        [
            (torch.bfloat16, 2, by_token),
            (torch.bfloat16, 4, torch.Tensor.contiguous),
            (torch.float32, 4, by_token),
        ],
    ):
        problem = Problem(gpu, (2, 4, 128, 64), kv_heads, dtype, {"causal": causal})
        inputs = [gpu(each).requires_grad_() for each in problem.tensors[:3]]
        choice = torch._fused_sdp_choice(*inputs, is_causal=causal, enable_gqa=kv_heads < 4)
        assert recorded(problem, lay_out).names() == list(OPERATORS[SDPBackend(choice)])


def check_packed_calls(gpu):
    """Documents and windows take one call too, without a bias and with the KV heads as they are."""
    for mask in masks_of(200)[2:]:
        recorder = recorded(Problem(gpu, (2, 8, 200, 32), 2, torch.bfloat16, mask))
        calls = [call for call in recorder.calls if call[0] != "clone"]  # of the log-sum-exp
        assert [name for name, _ in calls] == list(OPERATORS[FLASH]), mask
        assert calls[0][1][1].shape[-2:] == (2, 32)
    recorder = recorded(Problem(gpu, (2, 2, 200, 32), 2, torch.float32, {"documents": [20] * 10}))
    calls = [args for name, args in recorder.calls if name == OPERATORS[EFFICIENT][0]]
    assert [args[3] for args in calls] == [None]

    # Float32's kernel takes no groups, so each head of a group gets the same two KV heads.
    recorder = recorded(Problem(gpu, (2, 8, 128, 32), 2, torch.float32, {}))
    assert recorder.names()[:4] == [OPERATORS[EFFICIENT][0]] * 4
    assert all(args[1].shape == (2, 128, 2, 32) for _, args in recorder.calls[:4])


def check_the_choice(gpu):
    problem = Problem(gpu, (2, 4, 128, 64), 2, torch.bfloat16, {"causal": True})
    cp = ContextParallel(128)
    *inputs, grad = problem.shards(cp)
    for kernel in (CUDNN, FLASH, EFFICIENT, MATH):
        leaves = [each.detach().requires_grad_() for each in inputs]
        with Recorder() as recorder:
            with sdpa_kernel(kernel):
                out = cp.attention(*leaves)
            grads = torch.autograd.grad(out, leaves, grad)
        assert recorder.kernels() == {kernel} - {MATH}
        problem.compare(cp, [out.detach(), *grads], kernel)

    # cuDNN keeps the strides of its first gradient.
    with sdpa_kernel(CUDNN):
        problem.compare(
            cp, problem.run(cp.attention, [*inputs, grad.contiguous()]), "other strides"
        )

    torch.use_deterministic_algorithms(True)
    with Recorder() as recorder:
        problem.compare(cp, problem.run(cp.attention, [*inputs, grad]), "deterministic")
    choice = torch._fused_sdp_choice(*inputs, is_causal=True, enable_gqa=True)
    torch.use_deterministic_algorithms(False)
    assert recorder.kernels() == {SDPBackend(choice)}

    with (
        sdpa_kernel(FLASH),
        pytest.warns(UserWarning),
        pytest.raises(weft.InvalidArgumentError, match="No available kernel"),
    ):
        cp.attention(*(each.float() for each in inputs))


def fused_calls(problem):
    """The arguments of the forward operator's calls. Each has its call of the gradient."""
    recorder = recorded(problem)
    assert recorder.names().count(FUSION[0]) == recorder.names().count(FUSION[1])
    return [args for name, args in recorder.calls if name == FUSION[0]]


@only_npu
@on_torch_ranks(1)
def test_an_npu_takes_any_mask_in_one_call_with_the_kv_heads_as_they_are(rank, open_gpu):
    gpu = open_gpu(rank)
    for mask, dtype in zip(masks_of(200), itertools.cycle(TOLERANCES)):
        [args] = fused_calls(Problem(gpu, (2, 8, 200, 32), 2, dtype, mask))
        assert args[1].shape[-2:] == (2, 32)
    with sdpa_kernel(MATH):
        assert fused_calls(Problem(gpu, (2, 8, 200, 32), 2, torch.float16, {})) == []


@only_npu
@on_torch_ranks(1, 2)
def test_an_npu_gets_calls_within_its_limits(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    # More than 256 heads: in many groups, in one, and only once Ulysses has joined the rows.
    for batch, heads, kv_heads in ((1, 600, 100), (1, 600, 1), (3, 1040, 2), (70, 8, 2)):
        problem = Problem(gpu, (batch, heads, 6, 8), kv_heads, torch.float32, {})
        for method in METHODS[:: 2 if size > 1 else 3]:
            problem.check(method=method)

    # Formats that the strides do not describe.
    problem = Problem(gpu, (2, 4, 40, 32), 2, torch.float16, {"documents": [15, 25]})
    problem.check(in_private_format)

    if size == 1:
        documents = {"documents": [2] * 1025}
        assert len(fused_calls(Problem(gpu, (1, 1, 2050, 8), 1, torch.float16, documents))) == 2
        # Only the longest document goes to plain operators.
        with mock.patch.object(npu_kernel, "_MOST_TOKENS", 100):
            documents = {"documents": [60, 40, 1, 199]}
            assert len(fused_calls(Problem(gpu, (1, 2, 300, 8), 1, torch.float16, documents))) == 2
        with mock.patch.object(npu_kernel.BiasedFusion, "most_tile_keys", 100):
            slopes = only("alibi_slopes")
            problem = Problem(gpu, (1, 4, 300, 8), 2, torch.bfloat16, documents, **slopes)
            assert [args[1].shape[1] for args in fused_calls(problem)] == [100, 1]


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


def peaks_of(gpu, length, dtype, mask, way, attend=None, **options):
    """Bytes on the GPU, of CPU tensors and of Python's objects, from planning to the gradients."""
    gpu.module.synchronize()
    gpu.module.reset_peak_memory_stats()
    before = gpu.module.memory_stats()["requested_bytes.all.current"]
    tracemalloc.clear_traces()
    # Autograd's thread would free these gradients during the next measurement.
    with Recorder() as recorder, torch.autograd.set_multithreading_enabled(False):
        recorder.note = lambda *_: None
        cp = ContextParallel(length, **mask, **way)
        shapes = [(1, heads, len(cp.positions), 8) for heads in (4, 2, 2, 4)]
        tensors = [torch.zeros(each, dtype=dtype, device=gpu.device) for each in shapes]
        with cp:
            results(attend or cp.attention, tensors, options)
    objects = tracemalloc.get_traced_memory()[1]
    on_gpu = gpu.module.memory_stats()["requested_bytes.all.peak"] - before
    return on_gpu, recorder.host_peak, objects


def growing_masks(length):
    return {
        "full": {"causal": False},
        "causal": {},
        "short window": {"window": 100},
        "long window": {"causal": False, "window": length // 3},
        "short documents": {"documents": [32] * (length // 32)},
        "long and short documents": {"documents": [length // 2] + [16] * (length // 32)},
        "documents in a window": {
            "documents": [length // 4, 3 * length // 4],
            "window": length // 8,
        },
    }


@on_torch_ranks(1, 2)
def test_memory_grows_with_the_length_and_not_its_square(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    mock_attention.computes = False
    tracemalloc.start()  # for good: stopping it can crash a thread that is entering Python
    short, long, ways = 2048 * size, 8192 * size, ways_of(size)
    cases = itertools.product(growing_masks(short), (torch.float16, torch.float32))
    # Flash spreads a small problem over more multiprocessors, with bounded partial results.
    spares = 2**24 if REAL else 0, 0, 0
    # cuDNN would compile for every length. check_one_call shows that it gets no other tensor.
    with sdpa_kernel([FLASH, EFFICIENT]):
        for index, (name, dtype) in enumerate(cases):
            for way in ways if FULL else [ways[index * 4 % len(ways)]]:
                few, many = (
                    peaks_of(gpu, n, dtype, growing_masks(n)[name], way) for n in (short, long)
                )
                # Four times the tokens. A square would be 16 times, and a byte for each pair more.
                print(f"{name}, {dtype}, {way}: from {few} to {many} bytes")
                for before, after, spare in zip(few, many, spares, strict=True):
                    assert after <= 5.5 * before + spare, (name, way, few, many)
                assert sum(many) < (long // size) ** 2, (name, way, many)

        # A mask of the caller's, which takes no memory itself, is compared with the plan.
        ones = torch.ones((), dtype=torch.bool, device=gpu.device).expand(1, 1, 1, long // size)
        attend = partial(scaled_dot_product_attention, attn_mask=ones, enable_gqa=True)
        peaks = peaks_of(gpu, long, torch.float16, {"causal": False}, {}, attend)
        assert sum(peaks) < (long // size) ** 2


@on_torch_ranks(1, pytest.param(2, marks=pytest.mark.full))
def test_memory_grows_with_the_length_under_every_option(rank, open_gpu):
    """It starts at only four tiles a rank, since the mock must compute the plain operators."""
    gpu, size = open_gpu(rank), dist.get_world_size()
    mock_attention.computes = False
    tracemalloc.start()
    ways, cases = (
        itertools.cycle(ways_of(size)),
        ((OPTIONS, 512), (only("sinks", "alibi_slopes"), 1024)),
    )
    names = growing_masks(512) if FULL or REAL else ("causal", "short documents")
    for name, (options, tokens) in itertools.product(names, cases):
        way = next(ways)
        few, many = (
            peaks_of(gpu, n, torch.bfloat16, growing_masks(n)[name], way, **options)[0]
            for n in (tokens * size, 4 * tokens * size)
        )
        print(f"{name}, {[*options]}, {way}: from {few} to {many} bytes")
        assert many <= 5.5 * few, (name, way, few, many)
