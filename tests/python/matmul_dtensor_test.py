"""Grouped products under autocast and of DTensors, against the product of the whole tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import on_torch_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import weft
from weft.torch import (
    grouped_matmul,
    grouped_matmul_all_reduce,
    grouped_matmul_reduce_scatter,
    pack_weight,
)

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def spread(whole, mesh, placements):
    """A leaf with those values."""
    if placements == [P]:
        tensor = DTensor.from_local(whole.detach() / mesh.size(), mesh, placements)
    else:
        tensor = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return tensor.requires_grad_()


def whole_operands(*shapes):
    torch.manual_seed(1)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def check(y, given, wholes):
    """The values and the gradients of a product of DTensors."""
    x, weight, *bias = wholes
    want = x @ weight + sum(bias)
    assert_close(y.full_tensor(), want)
    grads = torch.autograd.grad(y.full_tensor().sin().sum(), given)
    wanted = torch.autograd.grad(want.sin().sum(), wholes)
    assert_close([grad.full_tensor() for grad in grads], list(wanted))


@on_torch_ranks(2)
def test_every_placement_is_right_or_refused(_rank):
    mesh, wholes = init_device_mesh("cpu", (2,)), whole_operands((6, 5), (5, 3), (3,))
    fused = {(S1, S0), (S1, S0, R)}
    local = {(R, R), (R, R, R), (R, S1), (R, S1, S0), (S0, R), (S0, R, R), (S1, S0)}
    any_of = [R, P, S0, S1]
    choices = [*itertools.product(any_of, any_of), *itertools.product(any_of, any_of, any_of[:3])]
    for placements in choices:
        given = [spread(t, mesh, [each]) for t, each in zip(wholes, placements, strict=False)]
        x, weight, *bias = given
        for function, works in (
            (grouped_matmul, local),
            (grouped_matmul_all_reduce, fused),
            (grouped_matmul_reduce_scatter, fused),
        ):
            if placements in works:
                check(*function(x, weight, bias=bias or None), given, wholes[: len(given)])
            else:
                with pytest.raises(weft.InvalidArgumentError, match="along dimension 0 of the"):
                    function(x, weight, bias=bias or None)

    x, weight = spread(wholes[0], mesh, [S1]), spread(wholes[1], mesh, [S0])
    alone, _ = dist.new_subgroups(1)
    for message, call in {
        "must be one dimension of the DTensors' mesh": lambda: grouped_matmul_all_reduce(
            x, weight, alone
        ),
        "5 rows, but as a DTensor": lambda: grouped_matmul_reduce_scatter(x[:5], weight),
        "the weight must be a DTensor too": lambda: grouped_matmul(x, weight.to_local()),
        "holds DTensors and others": lambda: grouped_matmul([x, x], [weight, weight.to_local()]),
        "pass its to_local": lambda: pack_weight(weight),
    }.items():
        with pytest.raises(weft.InvalidArgumentError, match=message):
            call()


@on_torch_ranks(4)
def test_a_mesh_of_two_dimensions(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "tp"))
    wholes = whole_operands((2, 5, 7), (7, 3), (3,))
    for outer in ((S1, R, R), (R, S1, S0)):
        pairs = zip(wholes, outer, (Shard(2), S0, R), strict=True)
        given = [spread(whole, mesh, placements) for whole, *placements in pairs]
        check(*grouped_matmul_all_reduce(*given[:2], mesh["tp"], given[2]), given, wholes)

    # Experts along the outer dimension, each with three rows.
    x, experts = whole_operands((4, 3, 6), (4, 6, 5))
    weight = spread(experts, mesh, [S0, S1])
    own = x.detach().chunk(2)[rank // 2].flatten(0, 1).chunk(2, -1)[rank % 2]
    [y] = grouped_matmul_reduce_scatter(own, weight, mesh["tp"], None, [3, 6], 3)
    assert_close(y, (x @ experts)[rank])
    y.sin().sum().backward()
    assert_close(
        weight.grad.full_tensor(), *torch.autograd.grad((x @ experts).sin().sum(), experts)
    )


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.full)])
@on_torch_ranks(2)
def test_a_parallel_mlp(_rank, compiles):
    def build():
        torch.manual_seed(3)
        return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 4))

    mesh, whole = init_device_mesh("cpu", (2,)), build()
    split = parallelize_module(build(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def forward(x):
        [hidden] = grouped_matmul(x, split[0].weight.T, split[0].bias)
        [y] = grouped_matmul_all_reduce(hidden.tanh(), split[2].weight.T, mesh, split[2].bias)
        return y

    def with_dtensors(x):
        return forward(DTensor.from_local(x, mesh, [R])).to_local()

    def outcome(run, model, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            y = run(x)
        grads = torch.autograd.grad(y.float().sin().sum(), [x, *model.parameters()])
        return y, [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]

    runs = [forward, with_dtensors]
    if compiles:
        runs = [torch.compile(run, fullgraph=True, backend="aot_eager") for run in runs]
    x = torch.randn(6, 5, requires_grad=True)
    for autocast in (False, True):
        want, tolerance = outcome(whole, whole, autocast), 0.03 if autocast else 1e-5
        for run in runs:
            assert_close(outcome(run, split, autocast), want, atol=tolerance, rtol=tolerance)


@on_torch_ranks(2)
def test_autocast_casts_the_operands(_rank):
    x, weight, bias = operands = whole_operands((6, 5), (2, 5, 3), (2, 3))
    rows = {"group_list": [2, 6], "split_item": 3}
    for function, dtype in itertools.product(
        (grouped_matmul, grouped_matmul_all_reduce, grouped_matmul_reduce_scatter),
        (torch.bfloat16, torch.float16),
    ):
        [want] = function(x.to(dtype), weight.to(dtype), bias=bias.to(dtype), **rows)
        with torch.autocast("cpu", dtype):
            [y] = function(x.to(dtype), weight, bias=bias, **rows)
            grads = torch.autograd.grad(y.sum(), operands)
            with torch.no_grad():
                [packed] = function(x, pack_weight(weight), bias=bias, **rows)
            with pytest.raises(weft.InvalidArgumentError, match="torch.float64"):
                function(x.double(), weight, **rows)
        assert_close((y, grads), (want, torch.autograd.grad(want.sum(), operands)), rtol=0, atol=0)
        assert_close(packed, want.detach())
