"""Grouped products of CUDA tensors, against float64 on the CPU."""

import itertools
from unittest import mock

import torch
import torch.distributed as dist
from ranks import on_torch_ranks

from weft.torch import (
    grouped_matmul,
    grouped_matmul_all_reduce,
    grouped_matmul_reduce_scatter,
    pack_weight,
)
from weft.torch._matmul import portable

ROWS = [3, 0, 41, 1, 14, 0]
# Half a unit in the last place: one rounding, and no more.
RELATIVE = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def assert_rounded_once(got, want):
    assert got.is_cuda
    torch.testing.assert_close(got.cpu().double(), want, rtol=RELATIVE[got.dtype], atol=1e-4)


def operands(seed, dtype, k, n):
    """x, the weight and the bias, in float64 but with the values of `dtype`."""
    rng = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(shape, generator=rng) for shape in ((sum(ROWS), k), (len(ROWS), k, n))]
    tensors.append(torch.randn(len(ROWS), n, generator=rng.manual_seed(0)))
    return [each.to(dtype).double().requires_grad_() for each in tensors]


def product(x, weight, bias=None):
    y = torch.cat([rows @ w for rows, w in zip(x.split(ROWS), weight, strict=True)])
    return y if bias is None else y + bias.repeat_interleave(torch.tensor(ROWS), 0)


def check(function, names, tensors, exact, want, part=lambda y: y):
    """Values and gradients. Neither may make the host wait for the device."""
    seed = torch.randn(want.shape, generator=torch.Generator().manual_seed(1)).to(tensors[0])
    leaves = [each.requires_grad_() for each in tensors]
    torch.cuda.set_sync_debug_mode("error")
    arguments = dict(zip(names, leaves, strict=False))
    [y] = function(**arguments, group_list=ROWS, split_item=3, group_list_type=1)
    grads = torch.autograd.grad(y, leaves, part(seed))
    torch.cuda.set_sync_debug_mode("default")
    wanted = torch.autograd.grad(want, exact, seed.cpu().double(), retain_graph=True)
    for got, right in zip((y, *grads), (part(want), *wanted), strict=True):
        assert_rounded_once(got, right)


@on_torch_ranks(1)
def test_an_expert_layer(rank, open_gpu):
    gpu = open_gpu(rank)
    has_kernel = torch.cuda.get_device_capability()[0] in (9, 10)

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def by_columns(tensor):
        return tensor.mT.contiguous().mT

    for dtype, k, n, lay_x, lay_weight, launches in (
        (torch.bfloat16, 64, 40, torch.clone, torch.clone, 2),
        (torch.bfloat16, 64, 40, torch.clone, by_columns, 2),
        (torch.bfloat16, 64, 40, by_columns, torch.clone, 1),
        (torch.bfloat16, 64, 40, shifted, shifted, 0),
        (torch.bfloat16, 64, 37, torch.clone, by_columns, 0),
        (torch.bfloat16, 0, 40, torch.clone, torch.clone, 0),
        (torch.float16, 64, 40, torch.clone, torch.clone, 0),
        (torch.float32, 64, 40, torch.clone, torch.clone, 0),
    ):
        exact = operands(0, dtype, k, n)[:2]
        x, weight = (gpu(each.detach().to(dtype)) for each in exact)
        with mock.patch("torch._grouped_mm", wraps=torch._grouped_mm) as kernel:
            tensors = lay_x(x), lay_weight(weight)
            check(grouped_matmul, ("x", "weight"), tensors, exact, product(*exact))
        assert kernel.call_count == launches * has_kernel

        ends = gpu(torch.tensor(ROWS).cumsum(0))
        [y] = grouped_matmul(x, pack_weight(weight), group_list=ends, split_item=3)
        assert_rounded_once(y, product(*exact))


@on_torch_ranks(2, 3)
def test_products_with_their_sum(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    portable.CHUNK_FLOATS = 1000
    parts = {
        grouped_matmul_all_reduce: lambda y: y,
        grouped_matmul_reduce_scatter: lambda y: y.tensor_split(size)[rank],
    }
    for dtype, (function, part) in itertools.product(RELATIVE, parts.items()):
        everyones = [operands(each, dtype, (19, 32, 0)[each], 37) for each in range(size)]
        exact = everyones[rank]
        want = product(*exact) + sum(product(*e[:2]) for e in everyones if e is not exact)
        tensors = [gpu(each.detach().to(dtype)) for each in exact]
        check(function, ("x", "weight", "bias"), tensors, exact, want, part)
