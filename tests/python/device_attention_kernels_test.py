"""Which kernels cp.attention calls on a GPU or an NPU, and how often."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from attention import (
    OPTIONS,
    only,
)
from gpu_attention import (
    CUDNN,
    EFFICIENT,
    FLASH,
    FUSION,
    MATH,
    METHODS,
    OPERATORS,
    TOLERANCES,
    Problem,
    Recorder,
    by_token,
    masks_of,
    recorded,
)
from gpus import IS_NPU, in_private_format, only_cuda, only_npu
from ranks import on_torch_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel

import weft
from weft.torch import ContextParallel
from weft.torch._attention import npu_kernel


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


@only_cuda
@on_torch_ranks(1)
def test_one_rank_calls_the_kernels_that_pytorch_would(rank, open_gpu):
    gpu = open_gpu(rank)
    check_one_call(gpu)
    check_packed_calls(gpu)
    check_the_choice(gpu)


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
