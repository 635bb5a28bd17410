"""auto_recompute on several ranks: one policy or one failure, with modules that communicate."""

import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import transformers
from models import VOCABULARY, small_model
from peaks import budgets_between, outcome
from ranks import on_torch_ranks, torch_has
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import weft
from weft.torch import ContextParallel, RecomputePolicy, auto_recompute
from weft.torch._recompute.checkpointing import Recomputed
from weft.torch._recompute.checksum import local_values


def llama(layers=4):
    config = small_model().config
    config.num_hidden_layers = layers
    model = transformers.LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.2))
    return model


def plain_step(model, length=128):
    ids = torch.randint(VOCABULARY, (2, length))
    return lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def split_step(model, length=129):
    cp = ContextParallel(length)
    batch = cp.prepare_batch(torch.randint(VOCABULARY, (2, length)))

    def step():
        with cp:
            loss = model(**batch).loss
        loss.backward()
        cp.reduce_gradients(model)

    return step


def gathered(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def check_shared_budgets(model, step, shares):
    """Only the last rank's budget is tight, and it is for the rank that needs most."""
    _, want = outcome(model, step)
    policy = None
    for own in budgets_between(model, step, model.model.layers, shares):
        limit = max(gathered(own))
        is_last = dist.get_rank() == dist.get_world_size() - 1
        policy = auto_recompute(model, step, limit if is_last else "1GiB", profile=policy)
        peak, gradients = outcome(model, step)
        assert peak <= policy.predicted_peak_bytes <= policy.budget_bytes == limit
        assert gradients == want
        assert policy.actions and all(each == str(policy) for each in gathered(str(policy)))


@on_torch_ranks(2)
def test_context_parallelism(_rank):
    model = llama()
    check_shared_budgets(model, split_step(model), (0, 0.25, 0.5, 0.75, 0.9))


@on_torch_ranks(2)
def test_kept_attention_does_not_communicate_again(_rank):
    model = llama(2)
    step = split_step(model)
    group = weft.torch.weft_group()

    def traffic():
        before = group.counters.bytes_sent
        gradients = outcome(model, step)[1]
        return group.counters.bytes_sent - before, gradients

    profiled = auto_recompute(model, step, "1GiB")
    sent, want = traffic()
    for action in ("recompute", "keep_attention"):
        plan = replace(profiled._plan, actions={"model.layers.0": action})
        policy = RecomputePolicy(model, plan, profiled._profile, None)
        sent_now, gradients = traffic()
        assert gradients == want and (sent_now > sent) == (action == "recompute")
        policy.remove()


@on_torch_ranks(2)
def test_waiting_for_a_peer_counts_as_time(rank):
    class Late(torch.nn.SiLU):
        def forward(self, x):
            time.sleep(0.05 * rank)
            dist.barrier()
            return super().forward(x)

    model = llama(2)
    model.model.layers[0].mlp.act_fn[0] = Late()
    modules = auto_recompute(model, plain_step(model), "1GiB")._profile.modules
    mlp = next(each for each in modules if each.name == "model.layers.0.mlp")
    assert all(cost.nanoseconds >= 50e6 for cost in mlp.costs.values()) and mlp.costs


@on_torch_ranks(2)
def test_sharded_modules_inside_a_recomputed_one(_rank):
    model, mesh = llama(2), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        for each in (layer.mlp, layer.self_attn, layer):
            fully_shard(each, mesh=mesh)
    fully_shard(model, mesh=mesh)
    step = plain_step(model, 16)

    def twice():
        ids = torch.randint(VOCABULARY, (2, 1, 16))
        sum(model(input_ids=each, labels=each).loss for each in ids).backward()

    # In 2.10, FSDP2 does not gather again for a checkpoint of the second forward pass.
    steps = (step, twice) if torch_has("2.11") else (step,)
    want = [outcome(model, each)[1] for each in steps]
    for layer, action in zip(model.model.layers, ("recompute", "keep_products"), strict=True):
        Recomputed("layer", layer, action, 7).attach()
    assert [outcome(model, each)[1] for each in steps] == want


@on_torch_ranks(2)
def test_an_input_may_be_a_pending_collective(_rank):
    linear, x = torch.nn.Linear(4, 4), torch.randn(4, 4, requires_grad=True)

    def step():
        linear(funcol.all_reduce(x, "sum", dist.group.WORLD)).square().sum().backward()

    _, want = outcome(linear, step)
    Recomputed("linear", linear, "recompute", 0).attach()
    assert outcome(linear, step)[1] == want


@on_torch_ranks(2)
def test_a_checksum_waits_for_a_conjugate_view(rank):
    own = torch.full((4,), 1 + 2j)
    time.sleep(0.2 * rank)  # so that rank 0's result is still pending
    view = funcol.all_reduce(own, "sum", dist.group.WORLD).conj()
    assert torch.equal(local_values(view), 2 * own.conj())


@pytest.mark.parametrize("kind", ["fsdp", "tp"])
@on_torch_ranks(2)
def test_pytorchs_parallelisms(rank, kind):
    model, mesh = llama(), init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        if kind == "tp":
            styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            parallelize_module(layer.mlp, mesh, {**styles, "down_proj": RowwiseParallel()})
        else:
            fully_shard(layer, mesh=mesh)
    if kind == "fsdp":
        fully_shard(model, mesh=mesh)
    step = plain_step(model, 64 if kind == "tp" else 50 + 14 * rank)
    check_shared_budgets(model, step, [0.4])


@on_torch_ranks(2)
def test_setting_up_is_not_charged(_rank):
    """DistributedDataParallel allocates its buckets anew in its second step."""
    warmed_up, fresh = DistributedDataParallel(llama()), DistributedDataParallel(llama())
    step = plain_step(warmed_up, 64)
    for _ in range(2):
        outcome(warmed_up, step)
    (limit,) = budgets_between(warmed_up, step, warmed_up.module.model.layers, [0.05])
    auto_recompute(fresh, step := plain_step(fresh, 64), limit)
    assert outcome(fresh, step)[0] <= limit


@on_torch_ranks(4)
def test_pipeline_stages_plan_apart(rank):
    mesh = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("pp", "dp", "tp"))
    model = llama(2 + rank // 2)
    step = plain_step(model, 64)
    limit = budgets_between(model, step, model.model.layers, [0.5])[0] if rank == 1 else "1GiB"
    policy = auto_recompute(model, step, limit, mesh["dp", "tp"])
    first, second, third, fourth = gathered(policy.actions)
    assert first == second != {} == third == fourth
    with pytest.raises(weft.MismatchError, match="ranks 0 and 2 differ in their layers"):
        auto_recompute(model, step, limit)


@on_torch_ranks(3)
def test_one_failure_is_everyones(rank, tmp_path):
    model = llama(2)
    step = split_step(model, 30)

    def fails(own_error, message, step=step, budget="1GiB", **options):
        with pytest.raises(own_error if rank == 1 else weft.RefusedError, match=message):
            auto_recompute(model, step, budget, **options)

    fails(weft.InvalidArgumentError, "budget is 'lots'", budget="lots" if rank == 1 else "auto")
    fails(weft.InvalidArgumentError, "cannot read", profile=tmp_path / "no" if rank == 1 else None)
    # Before the others' collectives, between them, and after them.
    fails(ZeroDivisionError, "division by zero", lambda: [1 / (rank - 1), step()])
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: [1 / (rank - 1), None][1])
    fails(ZeroDivisionError, "division by zero")
    hook.remove()
    fails(ZeroDivisionError, "division by zero", lambda: [step(), 1 / (rank - 1)])
    with pytest.raises(weft.InvalidArgumentError, match="is 5 bytes .* smallest possible is"):
        auto_recompute(model, step, 5 if rank == 2 else "auto")
    assert auto_recompute(model, step, "auto").actions == {}


@on_torch_ranks(2, backend="gloo")
def test_one_ranks_file_serves_all(rank, tmp_path):
    model = llama()
    step = plain_step(model, 32 + 96 * rank)
    loose, tight = max(gathered(budgets_between(model, step, model.model.layers, (0.7, 0.3))))
    policy = auto_recompute(model, step, loose)
    if rank == 0:
        policy.save(tmp_path / "0.json")
    dist.barrier()
    policy = RecomputePolicy.load(tmp_path / "0.json", model, tight)
    assert outcome(model, step)[0] <= tight
    if rank == 1:
        policy.save(tmp_path / "1.json")
    with pytest.raises(weft.MismatchError, match="differ in their saved plans"):
        RecomputePolicy.load(tmp_path / f"{rank}.json", model)
