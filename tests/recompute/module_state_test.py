"""preserved: passes inside it leave nothing behind."""

import collections
import copy
import dataclasses
import random
import types

import numpy as np
import pytest
import torch
from peaks import alone
from ranks import on_torch_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from weft.torch._module_state import preserved

LOG = []


@dataclasses.dataclass(slots=True)
class Totals:
    rows: int = 0


class Busy(nn.Module):
    all_calls = 0

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.calls, self.totals, self.space = 0, Totals(), types.SimpleNamespace()
        self.recent, self.sizes = collections.deque(maxlen=2), collections.defaultdict(list)
        self.load, self.counts, self.grown = torch.zeros(4), np.zeros(2), torch.ones(1)
        self.generators = torch.Generator(), random.Random(0), np.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        Busy.all_calls += 1
        LOG.append(len(x))
        self.totals.rows += len(x)
        setattr(self.space, f"call{self.calls}", True)
        self.recent.append(self.calls)
        self.sizes[len(x)].append(self.calls)
        self.counts += 1
        self.grown.resize_(self.calls + 1).fill_(self.calls)
        self.register_buffer(f"late{self.calls}", torch.ones(()))
        own, python, numpy = self.generators
        noise = torch.rand(4, generator=own) + python.random() + numpy.random()
        x = self.norm(self.linear(x)) * (noise + random.random() + np.random.rand() + torch.rand(4))
        self.load += x.detach().sum(0)
        return x


def after_two_steps(disturb):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    LOG.clear()
    Busy.all_calls, seen = 0, []
    model = Busy()
    model.linear.register_forward_hook(lambda *_: seen.append(1))
    model(torch.randn(8, 4)).square().sum().backward()
    disturb(model)
    model(torch.randn(8, 4)).square().sum().backward()
    tensors = [*model.state_dict().values(), model.load, model.grown]
    tensors += [each.grad for each in model.parameters()]
    plain = model.calls, model.totals, model.space, model.recent, model.sizes, list(model.counts)
    return [each.tolist() for each in tensors], plain, list(LOG), Busy.all_calls, seen


@alone
def test_passes_leave_nothing_behind():
    def probe(model):
        with pytest.raises(ZeroDivisionError), preserved(model):
            model(torch.randn(3, 4)).square().sum().backward()
            model.eval()
            model.linear.register_forward_hook(lambda _module, _args, out: 2 * out)
            raise ZeroDivisionError

    assert after_two_steps(probe) == after_two_steps(lambda _: None)


@alone
def test_an_earlier_graph_stays_valid_and_weights_are_not_copied():
    model = nn.Sequential(nn.Linear(4, 8192), nn.BatchNorm1d(8192))
    loss = model(torch.randn(8, 4)).square().sum()
    with torch.profiler.profile(profile_memory=True) as profiler, preserved(model):
        pass
    assert max(each.cpu_memory_usage for each in profiler.events()) < model[0].weight.nbytes
    loss.backward()


@on_torch_ranks(2)
def test_sharded_and_replicated_models_go_on(rank):
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    sharded, mesh = copy.deepcopy(plain), init_device_mesh("cpu", (2,))
    for each in (*sharded, sharded):
        fully_shard(each, mesh=mesh)
    replicated, x = DistributedDataParallel(copy.deepcopy(plain)), torch.randn(8, 4)
    for model in (plain, sharded, replicated) * 3:
        with preserved(model):
            model(2 * x).sum().backward()
        model(x).square().sum().backward()
    torch.testing.assert_close(sharded[0].weight.grad.full_tensor(), plain[0].weight.grad)
    torch.testing.assert_close(replicated.module[0].weight.grad, plain[0].weight.grad)
