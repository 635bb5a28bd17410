"""auto_recompute on a GPU or an NPU, against the allocator's peak and a step without a policy."""

import copy

import pytest
import torch
import torch.distributed as dist
from budgets import smallest_budget
from gpus import TYPE, only_npu
from peaks import checkpointed
from ranks import on_torch_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import weft
from weft.torch import auto_recompute, linear_cross_entropy
from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.patches import attached
from weft.torch._recompute.swapping import Swapped
from weft.torch._recompute.transfers import Target

DEVICE = getattr(torch, TYPE)


class Block(nn.Module):
    """Its tensors stay below 1 MiB, above which the allocator may hand out a larger block."""

    def __init__(self, *inner):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 256), *inner, nn.GELU(), nn.Linear(256, 32))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def outcome(model, step):
    """A seeded step's peak, and all that it leaves: gradients, buffers and the random state."""
    before = copy.deepcopy(dict(model.named_buffers()))
    torch.manual_seed(1)
    DEVICE.reset_peak_memory_stats()
    start = DEVICE.memory_allocated()
    step()
    peak = DEVICE.max_memory_allocated() - start
    grads = (getattr(each.grad, "_local_tensor", each.grad) for each in model.parameters())
    state = [each.cpu() for each in (*grads, *model.buffers(), DEVICE.get_rng_state())]
    model.zero_grad()
    for name, each in model.named_buffers():
        each.copy_(before[name])
    return peak, state


def peak_of_full_recompute(model, layers, step):
    """Of the second step, since cuBLAS takes a workspace on each thread that calls it."""
    with checkpointed(layers):
        return [outcome(model, step) for _ in range(2)][-1][0]


def check_budgets(model, layers, step, shares):
    for _ in range(3):  # cuBLAS takes its workspaces, and DDP its buckets
        none, want = outcome(model, step)
    full = peak_of_full_recompute(model, layers, step)
    assert full < 0.7 * none
    for share in shares:
        budget = int(full + share * (none - full))
        policy = auto_recompute(model, step, budget)
        peak, got = outcome(model, step)
        assert policy.actions and 0.9 * policy.measured_peak_bytes <= peak <= policy.budget_bytes
        assert policy.budget_bytes <= budget
        assert_close(got, want, rtol=1e-5, atol=1e-7)
        policy.remove()


@on_torch_ranks(1)
def test_budgets_hold_and_nothing_else_changes(rank, open_gpu):
    gpu = open_gpu(rank)
    model = gpu(nn.Sequential(*(Block(nn.BatchNorm1d(256), nn.Dropout(0.3)) for _ in range(6))))
    x = gpu(torch.randn(512, 32))
    for is_mixed in (False, True):

        def step(is_mixed=is_mixed):
            with torch.autocast(TYPE, torch.bfloat16, enabled=is_mixed):
                loss = model(x).square().mean()
            loss.backward()

        check_budgets(model, list(model), step, (0.1, 0.7))


class Drifting(nn.Module):
    """It reads an iterator, which a second run cannot get back."""

    def __init__(self):
        super().__init__()
        self.factors = iter(range(1, 1000))
        self.drifts = False

    def forward(self, x):
        return x * 3.0 ** next(self.factors) if self.drifts else x


@on_torch_ranks(1)
def test_a_second_run_that_differs_is_an_error(rank, open_gpu):
    gpu = open_gpu(rank)
    model, x = gpu(nn.Sequential(*(Block(Drifting()) for _ in range(6)))), gpu(torch.randn(512, 32))

    def step():
        model(x).square().mean().backward()

    auto_recompute(model, step, 1.1 * peak_of_full_recompute(model, model, step))
    for block in model:
        block.mlp[1].drifts = True
    with pytest.raises(weft.InvalidArgumentError, match="other values than the first"):
        step()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 24)

    def forward(self, x):
        return x + nn.functional.scaled_dot_product_attention(*self.inner(x).chunk(3, -1))


class Names(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.note(operator.overloadpacket.__name__.removesuffix("_v3"))
        return operator(*args, **(kwargs or {}))


@only_npu
@on_torch_ranks(1)
def test_a_second_run_keeps_an_npus_attention_and_precision(rank, open_gpu):
    gpu = open_gpu(rank)
    layer, x = gpu(Attending()), gpu(torch.randn(2, 4, 16, 8))
    seen = []
    want = torch.autograd.grad(layer(x).sum(), layer.inner.weight)
    for action, repeats in (("recompute", True), ("keep_attention", False)):
        (patch := Recomputed("layer", layer, action, products=0)).attach()
        with Names(lambda name: seen.append((name, DEVICE.matmul.allow_hf32))):
            loss = layer(x).sum()
            seen.clear()
            DEVICE.matmul.allow_hf32 = True
            got = torch.autograd.grad(loss, layer.inner.weight)
        assert DEVICE.matmul.allow_hf32
        DEVICE.matmul.allow_hf32 = False
        assert ("addmm", False) in seen and (("npu_fusion_attention", False) in seen) == repeats
        assert_close(got, want, rtol=1e-2, atol=1e-2)
        patch.detach()


@on_torch_ranks(2)
def test_ranks_plan_together(rank, open_gpu):
    gpu = open_gpu(rank)
    x = gpu(torch.randn(2, 512, 32)[rank])
    mesh = dist.init_device_mesh(TYPE, (2,))
    for is_sharded in (False, True):
        model = gpu(nn.Sequential(*(layers := [Block(nn.Dropout(0.3)) for _ in range(6)])))
        for module in (*layers, model) if is_sharded else ():
            fully_shard(module, mesh=mesh)
        model = model if is_sharded else DistributedDataParallel(model)

        def step(model=model):
            model(x).square().mean().backward()

        check_budgets(model, layers, step, (0.3,))

    sharers = 2 if DEVICE.device_count() == 1 else 1
    budget = auto_recompute(model, step, "auto").budget_bytes
    assert budget == pytest.approx(0.9 * DEVICE.mem_get_info()[0] / sharers, rel=0.1)


class LateBlock(Block):
    """Its saved tensors are written long after the host has asked for their copies."""

    def forward(self, x):
        DEVICE._sleep(20_000_000)
        return super().forward(x)


@pytest.mark.parametrize("place", ["host", "files"])
@on_torch_ranks(1)
def test_swapping_holds_a_budget_that_recomputing_cannot(rank, place, open_gpu, tmp_path):
    gpu = open_gpu(rank)
    model = gpu(nn.Sequential(*(LateBlock(nn.Dropout(0.3)) for _ in range(12))))
    x = gpu(torch.randn(4, 512, 32))

    def step():
        model(x).square().mean().backward()

    for _ in range(2):
        _, want = outcome(model, step)
    budget = smallest_budget(model, step) * 9 // 10
    policy = auto_recompute(model, step, budget, swap_to="host" if place == "host" else tmp_path)
    assert set(policy.actions.values()) >= {"swap"} and outcome(model, step)[0] <= budget
    policy.remove()
    target = Target("host" if place == "host" else tmp_path, gpu.device)
    with attached(Swapped(name, layer, target) for name, layer in model.named_children()):
        peak, got = outcome(model, step)
    assert peak < outcome(model, step)[0] / 3
    assert_close(got, want, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_torch_ranks(1)
def test_linear_cross_entropy(rank, dtype, open_gpu):
    gpu, labels = open_gpu(rank), torch.randint(900, (2, 700)).index_fill(1, torch.arange(9), -100)
    inputs = [each.to(dtype) for each in (torch.randn(2, 700, 16), torch.randn(900, 16))]
    own, exact = ([f(each).requires_grad_() for each in inputs] for f in (gpu, torch.Tensor.double))
    got = linear_cross_entropy(*own, gpu(labels), softcap=5)
    want = nn.functional.cross_entropy(5 * (exact[0] @ exact[1].T / 5).tanh().mT, labels)
    for loss in (got, want):
        loss.backward()
    for a, b in zip((got, *(x.grad for x in own)), (want, *(x.grad for x in exact)), strict=True):
        assert (a.cpu() - b).norm() <= (1e-3 if dtype == torch.float32 else 2e-2) * b.norm()
