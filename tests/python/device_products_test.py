"""Grouped products on a GPU or an NPU, against float64 on the CPU."""

import itertools
from unittest import mock

import torch
import torch.distributed as dist
from gpus import IS_NPU, TYPE, in_private_format, only_npu
from ranks import on_torch_ranks

from weft.torch import (
    grouped_matmul,
    grouped_matmul_all_reduce,
    grouped_matmul_reduce_scatter,
    pack_weight,
)
from weft.torch._matmul import npu_kernel, portable

ROWS = [3, 0, 41, 1, 14, 0]
# Half a unit in the last place: one rounding, and no more.
RELATIVE = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def assert_rounded_once(got, want):
    assert got.device.type == TYPE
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


def watching_the_grouped_kernel():
    owner, name = (npu_kernel, "_launch") if IS_NPU else (torch, "_grouped_mm")
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def check(gpu, function, names, tensors, exact, want, part=lambda y: y):
    """Values and gradients. Neither may make the host wait for the device."""
    seed = torch.randn(want.shape, generator=torch.Generator().manual_seed(1)).to(tensors[0])
    leaves = [each.requires_grad_() for each in tensors]
    arguments = dict(zip(names, leaves, strict=False))
    with gpu.never_waiting():
        [y] = function(**arguments, group_list=ROWS, split_item=3, group_list_type=1)
        grads = torch.autograd.grad(y, leaves, part(seed))
    wanted = torch.autograd.grad(want, exact, seed.cpu().double(), retain_graph=True)
    for got, right in zip((y, *grads), (part(want), *wanted), strict=True):
        assert_rounded_once(got, right)


@on_torch_ranks(1)
def test_an_expert_layer(rank, open_gpu):
    gpu = open_gpu(rank)
    has_kernel = IS_NPU or torch.cuda.get_device_capability()[0] in (9, 10)

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    def by_columns(tensor):
        return tensor.mT.contiguous().mT

    def tiled(tensor):
        return in_private_format(tensor) if IS_NPU else tensor.clone()

    # The launches are those on a GPU, and on an NPU.
    for dtype, k, n, lay_x, lay_weight, *launches in (
        (torch.bfloat16, 64, 40, torch.clone, torch.clone, 2, 3),
        (torch.bfloat16, 64, 40, torch.clone, by_columns, 2, 3),
        (torch.bfloat16, 64, 40, by_columns, torch.clone, 1, 1),
        (torch.bfloat16, 64, 40, shifted, shifted, 0, 3),
        (torch.bfloat16, 64, 37, torch.clone, by_columns, 0, 3),
        (torch.bfloat16, 0, 40, torch.clone, torch.clone, 0, 0),
        (torch.bfloat16, 1, 1, torch.clone, torch.clone, 0, 0),
        (torch.float16, 64, 40, torch.clone, torch.clone, 0, 3),
        (torch.float16, 64, 40, tiled, tiled, 0, 3),
        (torch.float32, 64, 40, torch.clone, torch.clone, 0, 3),
    ):
        exact = operands(0, dtype, k, n)[:2]
        x, weight = (gpu(each.detach().to(dtype)) for each in exact)
        with watching_the_grouped_kernel() as kernel:
            tensors = lay_x(x), lay_weight(weight)
            check(gpu, grouped_matmul, ("x", "weight"), tensors, exact, product(*exact))
        assert kernel.call_count == launches[IS_NPU] * has_kernel, (dtype, k, n)

        ends = gpu(torch.tensor(ROWS).cumsum(0))
        [y] = grouped_matmul(x, pack_weight(weight), group_list=ends, split_item=3)
        assert_rounded_once(y, product(*exact))


def check_lists(gpu, dtype, shapes, bias_type=None, lay_out=lambda _index, weight: weight):
    """A separate x and weight for each (m, k, n). Returns the forward pass's launches."""
    xs = [torch.randn(m, k).to(dtype) for m, k, _ in shapes]
    weights = [lay_out(i, torch.randn(k, n).to(dtype)) for i, (_, k, n) in enumerate(shapes)]
    biases = [torch.randn(n).to(bias_type) for *_, n in shapes if bias_type]
    leaves = [[gpu(each).requires_grad_() for each in kind] for kind in (xs, weights, biases)]
    exact = [[each.double().requires_grad_() for each in kind] for kind in (xs, weights, biases)]
    with watching_the_grouped_kernel() as kernel:
        got = grouped_matmul(*leaves[:2], bias=leaves[2] or None)
    want = [x @ w + b for x, w, b in itertools.zip_longest(*exact, fillvalue=0)]
    seeds = [torch.randn(each.shape).to(dtype) for each in want]
    grads = torch.autograd.grad(got, [*itertools.chain(*leaves)], [*map(gpu, seeds)])
    wanted = torch.autograd.grad(want, [*itertools.chain(*exact)], [s.double() for s in seeds])
    for own, right in zip((*got, *grads), (*want, *wanted), strict=True):
        assert_rounded_once(own, right)
    return kernel.call_count


@only_npu
@on_torch_ranks(1)
def test_an_npu_gets_calls_within_its_limits(rank, open_gpu):
    gpu, few = open_gpu(rank), [(3, 8, 5), (0, 8, 5), (1, 4, 9), (2, 0, 3), (1, 1, 1), (7, 6, 2)]
    half, bfloat, single = torch.float16, torch.bfloat16, torch.float32
    for dtype, bias_type, launches in (
        (half, half, 1),
        (half, single, 0),  # which the operator would have to round
        (bfloat, bfloat, 1),
        (bfloat, single, 1),
        (single, single, 0),
    ):
        assert check_lists(gpu, dtype, few, bias_type) == launches
    assert check_lists(gpu, half, few, None, lambda i, w: w.T.contiguous().T if i % 2 else w) == 2
    assert check_lists(gpu, bfloat, [(2, 3, 4)] * 129) == 2
    assert check_lists(gpu, half, [(2, 2, 2**16 - 1)]) == 1
    assert check_lists(gpu, half, [(2, 2, 2**16)]) == 0

    # One weight holds up to 1,024 groups. More go in lists of 128.
    for groups, launches in ((1024, 1), (1025, 9)):
        x, weight = torch.randn(groups, 1, 4).half(), torch.randn(groups, 4, 3).half()
        ends = [*range(1, groups + 1)]
        with watching_the_grouped_kernel() as kernel:
            [y] = grouped_matmul(gpu(x.view(-1, 4)), gpu(weight), group_list=ends, split_item=3)
        assert kernel.call_count == launches
        assert_rounded_once(y, (x.double() @ weight.double())[:, 0])


@on_torch_ranks(2, 3)
def test_products_with_their_sum(rank, open_gpu):
    gpu, size = open_gpu(rank), dist.get_world_size()
    portable.CHUNK_FLOATS = 1000
    parts = {
        grouped_matmul_all_reduce: lambda y: y,
        grouped_matmul_reduce_scatter: lambda y: y.tensor_split(size)[rank],
    }
    # An NPU widens rank 0's weight for one launch, and rank 1's a group at a time.
    npu_kernel._MOST_WIDENED = len(ROWS) * 19 * 37
    for dtype, (function, part), count in itertools.product(RELATIVE, parts.items(), (2, 3)):
        everyones = [operands(each, dtype, (19, 32, 0)[each], 37)[:count] for each in range(size)]
        exact = everyones[rank]
        want = product(*exact) + sum(product(*e[:2]) for e in everyones if e is not exact)
        tensors = [gpu(each.detach().to(dtype)) for each in exact]
        check(gpu, function, ("x", "weight", "bias"), tensors, exact, want, part)
        with watching_the_grouped_kernel() as kernel:
            function(*tensors[:2], group_list=ROWS, split_item=3, group_list_type=1)
        is_widened = rank == 0 or (rank == 1 and dtype == torch.float32)
        assert kernel.call_count == (IS_NPU and is_widened)
