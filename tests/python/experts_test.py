"""ExpertParallel on CPUs. float64 takes the path of accelerators."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from experts import check_experts
from ranks import BIN, DEADLINE, ROOT, die, on_torch_ranks
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ExpertParallel


def batch(seed, tokens=30, dtype=torch.float32):
    rng = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(tokens, 5, generator=rng, dtype=dtype).topk(3)
    return torch.randn(tokens, 16, generator=rng, dtype=dtype), ids, weights


@on_torch_ranks(1, 2, 4)
def test_values_and_gradients(_rank):
    size = dist.get_world_size()
    for dtype in torch.float32, torch.bfloat16, torch.float16, torch.float64:
        check_experts([17, 30, 1, 8][:size], 8, 2, dtype)
        check_experts([9, 0, 4, 0][:size], 7, 3, dtype)
        check_experts([0, 5, 6, 7][:size], 3, 1, dtype)
        check_experts([6, 5, 6, 7][:size], 9, 4, dtype, used=2)
        check_experts([0] * size, 4, 2, dtype)


@on_torch_ranks(3)
def test_shares(rank):
    assert [list(ExpertParallel(8).experts_of(r)) for r in range(3)] == [
        [0, 1, 2],
        [3, 4, 5],
        [6, 7],
    ]
    assert list(ExpertParallel(2).local_experts) == [[0], [1], []][rank]


@on_torch_ranks(3)
def test_several_in_flight_and_the_bits_repeat(rank):
    ep, batches = ExpertParallel(5), [batch(3 * rank + i, 2000 + i) for i in range(3)]
    routes = [ep.dispatch(x, ids) for x, ids, _ in batches]
    for i in 1, 2, 0:
        (x, ids, weights), (rows, _, route) = batches[i], routes[i]
        out = ep.combine(rows.sin(), route, weights)
        torch.testing.assert_close(out, x.sin() * weights.sum(1, keepdim=True))
        torch.set_num_threads(1 + i)
        rows, _, route = ep.dispatch(x, ids.int())
        assert ep.combine(rows.sin(), route, weights).equal(out)
    torch.testing.assert_close(ep.combine(rows, route), 3 * x)


@on_torch_ranks(2)
def test_any_strides_and_types_move(rank):
    ep, (x, ids, _) = ExpertParallel(5), batch(rank)
    rows = ep.dispatch(x, ids)[0]
    assert ep.dispatch(x.T.contiguous().T, ids.T.contiguous().T)[0].equal(rows)
    for dtype in torch.float8_e4m3fn, torch.int64, torch.complex64:
        got = ep.dispatch(x.to(dtype), ids)[0]
        assert got.view(torch.uint8).equal(rows.to(dtype).view(torch.uint8))


@on_torch_ranks(2)
def test_checkpoints_compilers_and_frozen_inputs(rank):
    ep, (x, ids, weights) = ExpertParallel(5), batch(rank, 30 * rank)

    def layer(x, weights):
        rows, _, route = ep.dispatch(x, ids)
        return ep.combine(rows.tanh() if len(rows) else rows, route, weights)

    def gradients(run, *wanted):
        inputs = [
            each.clone().requires_grad_(on) for each, on in zip((x, weights), wanted, strict=True)
        ]
        run(*inputs).square().sum().backward()
        return [each.grad for each in inputs]

    want = gradients(lambda x, w: x.tanh() * w.sum(1, keepdim=True), True, True)
    for run in (
        lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False),
        lambda *inputs: checkpoint(layer, *inputs, use_reentrant=True),
        torch.compile(layer, backend="aot_eager"),
    ):
        torch.testing.assert_close(gradients(run, True, True), want)
    torch.testing.assert_close(gradients(layer, True, False), [want[0], None])
    torch.testing.assert_close(gradients(layer, False, True), [None, want[1]])
    assert not layer(x, weights).requires_grad


@on_torch_ranks(2)
def test_a_rank_without_rows_passes_any_empty_result(rank):
    ep, (x, ids, weights) = ExpertParallel(2), batch(rank)
    for dtype in torch.bfloat16, torch.float64:
        for empty in lambda rows: rows, lambda _: torch.empty(0):
            rows, _, route = ep.dispatch(own := x.clone().requires_grad_(), ids * 0)
            out = ep.combine(empty(rows) if rank else rows[:, :3].to(dtype), route, weights)
            want = (x[:, :3].to(dtype) * weights.sum(1, keepdim=True)).to(dtype)
            torch.testing.assert_close(out, want, rtol=0.01, atol=0)
            out.sum().backward()
            torch.testing.assert_close(own.grad[:, 0], weights.sum(1), rtol=0.01, atol=0)


@on_torch_ranks(2)
def test_copies_of_a_module_that_holds_one(rank):
    module = torch.nn.Module()
    module.ep = ExpertParallel(5)
    for other in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert other.ep.dispatch(*batch(rank)[:2])[0].equal(module.ep.dispatch(*batch(rank)[:2])[0])


@on_torch_ranks(2)
def test_a_route_is_freed_without_the_collector(rank):
    gc.disable()
    ep, (x, ids, weights) = ExpertParallel(5), batch(rank)
    rows, _, route = ep.dispatch(x.requires_grad_(), ids)
    out, tables = ep.combine(rows, route, weights), weakref.ref(route._passes.tables)
    del rows, route, out
    assert tables() is None


@on_torch_ranks(2)
def test_bad_calls_fail_on_every_rank(rank):
    ep, (x, ids, weights) = ExpertParallel(5), batch(rank)
    (rows, _, route), other = ep.dispatch(x, ids), ep.dispatch(x, ids)[2]
    good = {ep.dispatch: (x, ids), ep.combine: (rows, route, weights)}
    for call, arguments, reason in [
        (ep.dispatch, (x, ids + 1), r"is 5, but must be from 0 to 4"),
        (ep.dispatch, (x, ids - 1), r"is -1, but must be from 0"),
        (ep.dispatch, (x, ids.float()), "must hold integers"),
        (ep.dispatch, (x, ids[1:]), r"must be \[30, choices\]"),
        (ep.dispatch, (x[None], ids), r"must be \[tokens, width\]"),
        (ep.dispatch, (x, ids.tolist()), "must be a tensor"),
        (ep.dispatch, (x, ids[:, :2]), "differ in choices"),
        (ep.dispatch, (x[:, :3], ids), "differ in the width of x"),
        (ep.dispatch, (x.double(), ids), "differ in type: .*float32, .*float64"),
        (ep.combine, (rows[1:], route, weights), "a result for each row"),
        (ep.combine, (rows.long(), route, weights), "must be a float"),
        (ep.combine, (rows, route, weights[:, :2]), r"must be \[30, 3\]"),
        (ep.combine, (rows, None, weights), "must come from a dispatch"),
        (ep.combine, (rows, other, weights), "differ in the route"),
        (ep.combine, (rows, route), "differ in whether there are weights"),
    ]:
        with pytest.raises(weft.Error, match=reason):
            call(*(arguments if rank else good[call]))
    with pytest.raises(weft.MismatchError, match="differ in experts"):
        ExpertParallel(5 + rank).dispatch(x, ids)
    with (
        torch.set_grad_enabled(rank == 0),
        pytest.raises(weft.Error, match="gradients are enabled"),
    ):
        ep.dispatch(x.clone().requires_grad_(), ids)
    torch.testing.assert_close(ep.combine(rows, route), 3 * x)
    if rank:
        die()
    with pytest.raises(weft.PeerLostError, match="rank 1 died"):
        ep.combine(rows, route)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_the_example(size):
    script = ROOT / "examples/expert_parallel.py"
    command = [BIN / "weft", "run", "-n", str(size), sys.executable, script]
    output = subprocess.check_output(command, text=True, timeout=DEADLINE)
    assert output.count("match one process") == size
