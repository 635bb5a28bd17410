"""A budget of "auto" leaves room for the optimizer. What real steps take is the reference."""

import functools
from functools import partial

import pytest
import torch
from peaks import alone, peak_of, watch_growth
from ranks import on_torch_ranks
from resident_test import MIB, Training, load_libraries
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import weft
from weft.torch import RecomputePolicy, auto_recompute
from weft.torch._recompute import agreed_budget

KINDS = [
    optim.AdamW,
    functools.partial(optim.AdamW, fused=True),
    functools.partial(optim.AdamW, foreach=True),
    functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    optim.SGD,
    functools.partial(optim.SGD, momentum=0.9),
    functools.partial(optim.RMSprop, momentum=0.9, centered=True),
    optim.Adagrad,
    optim.Adamax,
]


def pretend_free(size):
    agreed_budget.free_bytes = lambda *_: size


def small_training():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(4)))
    return model, lambda: model(torch.ones(128)).sum().backward()


def room_left(model, step):
    pretend_free(100 * MIB)
    return 90 * MIB - auto_recompute(model, step, "auto").budget_bytes


def state_bytes(optimizer):
    tensors = [each for state in optimizer.state.values() for each in state.values()]
    return sum(getattr(each, "_local_tensor", each).nbytes for each in tensors if each.ndim)


@alone
def test_room_is_left_until_the_first_step():
    for kind in KINDS:
        model, step = small_training()
        model[0].requires_grad_(False)
        optimizer = kind(model.parameters())
        room, before = room_left(model, step), state_bytes(optimizer)
        step()
        optimizer.step()
        assert room == state_bytes(optimizer) - before, kind
        assert room_left(model, step) == 0


@alone
def test_an_optimizer_that_comes_later_is_taken_for_adamw(tmp_path):
    model, step = small_training()
    _unrelated = optim.SGD(small_training()[0].parameters())
    room = room_left(model, step)
    auto_recompute(model, step, "1GiB").save(path := tmp_path / "policy.json")
    assert RecomputePolicy.load(path, model, "auto").budget_bytes == 90 * MIB - room

    pretend_free(room)  # which plain SGD would do with
    for plan in partial(auto_recompute, model, step), partial(RecomputePolicy.load, path, model):
        with pytest.warns(RuntimeWarning, match="but AdamW would need"):
            policy = plan("auto")
        assert policy.predicted_peak_bytes == policy.budget_bytes < room

    optimizer = optim.AdamW(model.parameters())
    step()
    optimizer.step()
    assert room == state_bytes(optimizer)


@alone
def test_an_optimizer_step_that_cannot_fit_is_refused():
    for kind in KINDS[0], KINDS[2], KINDS[3]:
        needed = peak_of(lambda kind=kind: first_steps(kind))
        model, step = small_training()
        needed -= sum(each.nbytes for each in model.parameters())
        _optimizer = kind(model.parameters())
        pretend_free(int(0.95 * needed))
        with pytest.raises(weft.InvalidArgumentError, match="gradients and the optimizer need"):
            auto_recompute(model, step, "auto")
        pretend_free(int(1.2 * needed))
        auto_recompute(model, step, "auto")


@alone
def test_sparse_gradients_need_no_room():
    layers, _ = small_training()
    table = nn.Embedding(8192, 128, sparse=True)
    model = nn.Sequential(table, layers)
    _optimizer = optim.SGD(model.parameters())
    pretend_free(table.weight.nbytes // 2)
    auto_recompute(model, lambda: model(torch.arange(4)).sum().backward(), "auto")


def first_steps(kind):
    model, step = small_training()
    optimizer = kind(model.parameters())
    step()
    optimizer.step()


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("zero", marks=pytest.mark.full)])
@on_torch_ranks(2)
def test_only_a_ranks_share_counts(_rank, kind):
    model, step = small_training()
    if kind == "fsdp":
        for each in (*model, model):
            fully_shard(each, mesh=init_device_mesh("cpu", (2,)))
        optimizer = inner = optim.AdamW(model.parameters())
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW)
        inner = optimizer.optim
    room = room_left(model, step)
    step()
    optimizer.step()
    assert room == state_bytes(inner)
    assert room_left(model, step) == 0


@pytest.mark.parametrize("is_early", [True, pytest.param(False, marks=pytest.mark.full)])
@alone
def test_training_stays_within_what_was_free(is_early):
    training = Training()
    tables = nn.ParameterList(torch.randn(MIB // 4) for _ in range(24))
    model = nn.ModuleList([training.model, tables])
    optimizer = optim.AdamW(model.parameters()) if is_early else None

    def step():
        training.step()
        sum(map(torch.sum, tables)).backward()

    load_libraries()
    pretend_free(150 * MIB)
    growth = watch_growth()
    auto_recompute(model, step, "auto", layers=training.model)
    optimizer = optimizer or optim.AdamW(model.parameters())
    for _ in range(2):
        step()
        optimizer.step()
        optimizer.zero_grad()
    assert 100 * MIB < growth() <= 150 * MIB
