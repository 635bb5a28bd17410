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
from attention import limit, limits_of, visible, with_mask, within
from gpus import IS_NPU, REAL, in_private_format, only_cuda, only_npu
from ranks import FULL, on_torch_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import weft
from weft.torch import ContextParallel
from weft.torch._attention import npu_kernel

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


def results(attend, inputs, grad):
    """The output and the three gradients."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def by_token(tensor):
    """As a model's projections lay it out."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


class Problem:
    def __init__(self, gpu, shape, kv_heads, dtype, mask, scale=None, limits=None):
        batch, heads, self.length, size = shape
        self.gpu, self.mask, self.scale, self.limits = gpu, mask, scale, limits
        counts = heads, kv_heads, kv_heads, heads
        self.tensors = [torch.randn(batch, each, self.length, size).to(dtype) for each in counts]
        *wide, grad = (each.double() for each in self.tensors)
        self.sees = visible(self.length, **mask) & (True if limits is None else within(limits))
        self.want = results(partial(with_mask, sees=self.sees, scale=scale), wide, grad)

    def plan(self, **way):
        cp = ContextParallel(self.length, **self.mask, **way)
        return cp if self.limits is None else limit(cp, self.limits)

    def shards(self, cp, lay_out=by_token):
        *inputs, grad = (lay_out(self.gpu(cp.shard(each, 2))) for each in self.tensors)
        return inputs, grad

    def compare(self, cp, got, case):
        for name, own, whole in zip(("out", "q", "k", "v"), got, self.want, strict=True):
            assert own.dtype == self.tensors[0].dtype
            # A gradient may be all zeros, so the bound has a floor.
            error, want = own.cpu() - cp.shard(whole, 2), cp.shard(whole, 2)
            bound = TOLERANCES[own.dtype] * max(want.norm(), 0.1 * want.numel() ** 0.5)
            assert error.norm() <= bound, (name, list(whole.shape), own.dtype, self.mask, case)

    def check(self, lay_out=by_token, **options):
        cp = self.plan(**options)
        got = results(partial(cp.attention, scale=self.scale), *self.shards(cp, lay_out))
        self.compare(cp, got, options)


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
                got = results(cp.attention, *shards)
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
        Problem(gpu, shape, kv_heads, dtype, mask, scale).check(pick.choice(strides), **way)


def check_the_ring(gpu, size):
    """It sends batches, of the KV heads alone and ahead of the kernels, from any stream."""
    problem = Problem(gpu, (1, 8, 64 * size, 32), 2, torch.float16, {"causal": False})
    cp = ContextParallel(64 * size, causal=False, method="ring")
    inputs, grad = problem.shards(cp)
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
                got = results(cp.attention, late, grad)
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
    cp.attention(*shards[0])
    with Recorder() as recorder, problem.gpu.never_waiting():
        got = results(cp.attention, *shards)
    problem.compare(cp, got, recorder.names())
    assert recorder.host_peak == 0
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
    inputs, grad = problem.shards(cp)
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
        problem.compare(cp, results(cp.attention, inputs, grad.contiguous()), "other strides")

    torch.use_deterministic_algorithms(True)
    with Recorder() as recorder:
        problem.compare(cp, results(cp.attention, inputs, grad), "deterministic")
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


@only_npu
@on_torch_ranks(2)
def test_torch_npus_attention_is_refused_in_a_block_and_unchanged_outside(rank, open_gpu):
    gpu, cp = open_gpu(rank), ContextParallel(22)
    problem = Problem(gpu, (2, 4, 22, 8), 4, torch.float32, {})
    attend = partial(scaled_dot_product_attention, is_causal=True)
    with cp:
        problem.compare(cp, results(attend, *problem.shards(cp)), "in a block")

    *inputs, grad = map(gpu, problem.tensors)
    with Recorder() as recorder:
        got = results(attend, inputs, grad)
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
            behind_wefts_back(attend(*problem.shards(cp)[0]))
    with cp:
        whole = cp.unshard(attend(*problem.shards(cp)[0]), 2)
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
        got = results(compiled, *problem.shards(cp))
    problem.compare(cp, got, "compiled")


def check_declared_strides(gpu):
    """Compiled code takes the strides of the results from the operators' shape functions."""
    cp = ContextParallel(40, documents=[15, 25])
    for dtype, lay_out in itertools.product(
        (torch.float16, torch.float32), (by_token, torch.Tensor.contiguous)
    ):
        inputs, grad = Problem(gpu, (2, 4, 40, 12), 2, dtype, {}).shards(cp, lay_out)
        rest = cp._plan.number, 0.0, 0
        forward = torch.ops.weft.attention.default, (*inputs, None, *rest, False)
        out, lse = forward[0](*forward[1])
        backward = torch.ops.weft.attention_backward.default, (*inputs, out, lse, grad, *rest)
        for operator, arguments in (forward, backward):
            with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
                fakes = operator(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
            real = operator(*arguments)
            assert [each.stride() for each in real] == [each.stride() for each in fakes]


def peaks_of(gpu, length, dtype, mask, way, attend=None):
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
        *inputs, grad = (torch.zeros(each, dtype=dtype, device=gpu.device) for each in shapes)
        with cp:
            results(attend or cp.attention, inputs, grad)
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
