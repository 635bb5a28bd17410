"""Losses of one's own, micro-batches and data parallelism give one process's gradients."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from ranks import on_torch_ranks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import weft
from weft.torch import ContextParallel

LENGTH, WORDS = 23, 19


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 18)

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


class Model(nn.Module):
    """Only the first token reaches the expert, so only one rank does."""

    def __init__(self, tied=False, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, 6), nn.Linear(6, WORDS)
        self.layer, self.expert = Layer(), nn.Parameter(torch.randn(6))
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.reentrant = reentrant
        if tied:
            self.head.weight = self.embedding.weight

    def hidden(self, ids):
        x = self.embedding(ids)
        if (ids == 0).any():
            x = x + (ids == 0)[..., None] * self.expert
        return checkpoint(self.layer, x, use_reentrant=True) if self.reentrant else self.layer(x)

    def forward(self, ids):
        return self.head(self.hidden(ids))


class OneProcess(contextlib.nullcontext):
    """ContextParallel's calls on a sequence that is not split."""

    shard = unshard = staticmethod(lambda tensor, _dim: tensor)
    sum = staticmethod(lambda tensor: tensor)


def batches(count):
    ids = torch.randint(1, WORDS, (count, 2, LENGTH), generator=torch.Generator().manual_seed(1))
    ids[::2, 0, 0] = 0
    return ids


def scores(logits, ids):
    return logits.log_softmax(-1).gather(2, ids[..., None])[..., 0]


def share(cp, model, ids):
    own = cp.shard(ids, 1)
    return -scores(model(own), own).sum() / ids.numel()


def preference(cp, model, ids):
    own = cp.shard(ids, 1)
    chosen, rejected = cp.sum(scores(model(own), own).sum(1))
    return -F.logsigmoid(0.1 * (chosen - rejected))


def head_after_unshard(cp, model, ids):
    logits = model.head(cp.unshard(model.hidden(cp.shard(ids, 1)), 1))
    return scores(logits / model.temperature, ids).cumsum(1).mean()


def decay(model):
    return 0.01 * sum(each.square().sum() for each in model.parameters())


LOSSES = [
    share,
    preference,
    head_after_unshard,
    lambda cp, model, ids: cp.sum(share(cp, model, ids)).square() * model.temperature,
    lambda cp, model, ids: preference(cp, model, ids) + share(cp, model, ids),
    lambda cp, model, ids: head_after_unshard(cp, model, ids) + share(cp, model, ids),
    lambda cp, model, ids: preference(cp, model, ids) + decay(model),
]


def gradients(model):
    grads = {name.removeprefix("module."): each.grad for name, each in model.named_parameters()}
    return {
        name: each.full_tensor() if isinstance(each, DTensor) else each
        for name, each in grads.items()
        if each is not None and each.any()
    }


def one_process(losses, steps, **options):
    plain = Model(**options)
    for loss, ids in zip(losses, steps, strict=True):
        loss(OneProcess(), plain, ids).backward()
    return gradients(plain)


def backward(cp, model, loss, ids):
    with cp:
        value = loss(cp, model, ids)
    value.backward()


@on_torch_ranks(2, 3)
def test_each_kind_of_loss(_rank):
    cp, (ids,) = ContextParallel(LENGTH), batches(1)
    for loss in LOSSES:
        for tied in (False, True):
            backward(cp, model := Model(tied), loss, ids)
            cp.reduce_gradients(model)
            assert_close(gradients(model), one_process([loss], [ids], tied=tied))


@on_torch_ranks(2)
def test_autocast_shares_the_cast_of_a_weight(_rank):
    cp, (ids,) = ContextParallel(LENGTH), batches(1)
    with torch.autocast("cpu"):
        backward(cp, model := Model(), LOSSES[5], ids)
        want = one_process([LOSSES[5]], [ids])
    cp.reduce_gradients(model)
    for name, got in gradients(model).items():
        assert (got - want[name]).norm() < 0.05 * want[name].norm(), name


@on_torch_ranks(2)
def test_a_head_after_unshard_needs_no_reduction(_rank):
    cp, steps, model = ContextParallel(LENGTH), batches(2), Model()
    for ids in steps:
        backward(cp, model, head_after_unshard, ids)
    assert_close(
        model.head.weight.grad, one_process([head_after_unshard] * 2, steps)["head.weight"]
    )


@on_torch_ranks(2)
def test_losses_that_cannot_be_right_are_refused(rank):
    def weighted_share(join):
        def loss(cp, model, ids):
            own = scores(model(cp.shard(ids, 1)), cp.shard(ids, 1))
            return (own * join(own).mean().exp()).sum()

        return loss

    def in_checkpoint(part):
        def loss(cp, model, ids):
            hidden = model.hidden(cp.shard(ids, 1))
            if part == "sum":
                return checkpoint(cp.sum, hidden.sum(), use_reentrant=True)
            return checkpoint(model.head, cp.unshard(hidden, 1), use_reentrant=True).sum()

        return loss

    def on_both_sides(cp, model, ids):
        scale = model.temperature.exp()
        return (cp.unshard(model(cp.shard(ids, 1)) * scale, 1) * scale).square().mean()

    def weight_on_both_sides(cp, model, ids):
        norm = model.head.weight.norm()
        return cp.sum(share(cp, model, ids) / norm) + norm

    cp, (ids,) = ContextParallel(LENGTH), batches(1)
    for message, loss in {
        "ExpBackward0 is used both": on_both_sides,
        "NormBackward0 is used both": weight_on_both_sides,
        "differ in the gradient of cp.unshard": weighted_share(lambda own: cp.unshard(own, 1)),
        "differ in the gradient of cp.sum": weighted_share(lambda own: cp.sum(own.sum(1)) / 50),
        "differ in the gradient of cp.sum's": lambda *args: preference(*args) * (1 + rank),
        "meets both": lambda cp, model, ids: LOSSES[4](cp, model, ids) * model.temperature,
        "ran inside a reentrant checkpoint": in_checkpoint("sum"),
        "a reentrant checkpoint follows": in_checkpoint("head"),
    }.items():
        with pytest.raises(weft.Error, match=message):
            backward(cp, Model(), loss, ids)


@on_torch_ranks(2)
def test_a_head_on_a_result_without_gradient(_rank):
    def probing(join):
        def loss(cp, model, ids):
            hidden = model.hidden(cp.shard(ids, 1))
            return share(cp, model, ids) + model.head(join(cp, hidden)).square().mean()

        return loss

    cp, (ids,) = ContextParallel(LENGTH), batches(1)
    frozen = Model().requires_grad_(False)
    frozen.head.requires_grad_()
    for model, loss in [
        (frozen, head_after_unshard),
        (Model(), probing(lambda cp, hidden: cp.unshard(hidden, 1).detach())),
        (Model(), probing(lambda cp, hidden: cp.unshard(hidden, 1).detach().requires_grad_())),
        (Model(), probing(lambda cp, hidden: cp.sum(hidden.detach().sum(1)))),
    ]:
        backward(cp, model, loss, ids)
        with pytest.raises(weft.Error, match="same gradient of head.weight.*cp.unshard"):
            cp.reduce_gradients(model)

    calibrated = Model().requires_grad_(False)
    calibrated.temperature.requires_grad_()
    backward(cp, calibrated, head_after_unshard, ids)
    with pytest.raises(weft.Error, match="same gradient of temperature"):
        cp.reduce_gradients(calibrated)

    advised = probing(lambda cp, hidden: cp.unshard(hidden.detach().requires_grad_(), 1))
    backward(cp, model := Model(), advised, ids)
    cp.reduce_gradients(model)
    assert_close(gradients(model), one_process([advised], [ids]))

    frozen.zero_grad()  # a share has a constant input too
    cp.unshard(torch.ones(len(cp.positions)), 0)
    backward(cp, frozen, share, ids)
    cp.reduce_gradients(frozen)
    assert_close(frozen.head.weight.grad, one_process([share], [ids])["head.weight"])

    class Pooling(Model):
        def forward(self, ids):
            return self.head(cp.unshard(self.hidden(ids), 1))

    model = Pooling().requires_grad_(False)
    model.head.requires_grad_()
    model = DistributedDataParallel(model)
    with pytest.raises(weft.Error, match="backward: every rank has the same gradient of head"):
        backward(cp, model, lambda cp, model, ids: model(cp.shard(ids, 1)).square().sum(), ids)


@on_torch_ranks(2)
def test_gradients_that_a_program_assigns(_rank):
    cp, steps, model = ContextParallel(LENGTH), batches(2), Model()
    with cp:
        loss = head_after_unshard(cp, model, steps[0])
    parameters = list(model.parameters())
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    cp.reduce_gradients(model)
    assert_close(gradients(model), one_process([head_after_unshard], steps[:1]))

    for parameter in parameters:
        parameter.grad = parameter.grad * 0.5
    backward(cp, model, share, steps[1])
    cp.reduce_gradients(model)
    losses = lambda *args: 0.5 * head_after_unshard(*args), share
    assert_close(gradients(model), one_process(losses, steps))


@on_torch_ranks(2)
def test_ranks_must_have_the_same_weights(rank):
    cp, (ids,), model = ContextParallel(LENGTH), batches(1), Model()
    nn.init.constant_(model.head.bias, rank)
    backward(cp, model, share, ids)
    with pytest.raises(weft.MismatchError, match="differ in head.bias, but must all have the same"):
        cp.reduce_gradients(model)


@pytest.mark.parametrize("reentrant", [False, True])
@on_torch_ranks(3)
def test_micro_batches_count_once(_rank, reentrant):
    steps, losses = batches(4), [share, head_after_unshard, share, preference]
    want = one_process(losses, steps)
    for reduces_after in ({3}, {0, 1, 2, 3}, {1, 3}):
        model = Model(reentrant=reentrant)
        for _ in range(2):
            model.zero_grad(set_to_none=False)
            for index, (loss, ids) in enumerate(zip(losses, steps, strict=True)):
                backward(cp := ContextParallel(LENGTH), model, loss, ids)
                if index in reduces_after:
                    cp.reduce_gradients(model)
            cp.reduce_gradients(model)
            assert_close(gradients(model), want)


@on_torch_ranks(2)
def test_other_changes_to_a_reduced_gradient(rank):
    cp, (ids,), model = ContextParallel(LENGTH), batches(1), Model()
    backward(cp, model, share, ids)
    cp.reduce_gradients(model)
    decay(model).backward()  # the same on every rank, and so not reduced
    losses = share, lambda _cp, model, _ids: decay(model)
    assert_close(gradients(model), one_process(losses, [ids] * 2))

    weights = nn.ParameterList([torch.ones(2)])
    for want in (3, 6):  # shares that no attention shows to be such
        (weights[0] * (rank + 1)).sum().backward()
        cp.reduce_gradients(weights)
        assert weights[0].grad.tolist() == [want] * 2
    weights[0].grad.fill_(rank + 4)
    cp.reduce_gradients(weights)
    assert weights[0].grad.tolist() == [9, 9]
    weights[0].sum().backward()
    weights[0].grad.mul_(2)
    with pytest.raises(weft.Error, match="reduce it before changing it"):
        cp.reduce_gradients(weights)


def wrap(kind, mesh):
    model = Model()
    if kind != "fsdp":
        group = mesh._flatten().get_group() if mesh.ndim > 1 else mesh.get_group()
        wrapper = DistributedDataParallel if kind == "ddp" else replicate
        return wrapper(model, process_group=group, find_unused_parameters=True)
    del model.temperature, model.expert  # FSDP2 takes no scalar, and all ranks must reach the rest
    fully_shard(model.layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("kind", ["ddp", "replicate", "fsdp"])
@on_torch_ranks(4)
def test_with_data_parallelism(_rank, kind):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    cp, row = ContextParallel(LENGTH, mesh["cp"]), mesh["dp"].get_local_rank()
    steps, losses = batches(4).clamp(min=kind == "fsdp"), [share, share, preference, preference]
    mean = {name: each / 2 for name, each in one_process(losses, steps).items()}
    for over, reduces_after in [
        (mesh, ()),
        (mesh, (0, 1)),
        (mesh["dp"], (1,)),
        (mesh["dp"], (0, 1)),
    ]:
        model = wrap(kind, over)
        for index in range(2):
            backward(cp, model, losses[2 * index], steps[2 * index + row])
            if index in reduces_after:
                cp.reduce_gradients(model)
        assert_close(gradients(model), mean)

        model.zero_grad()  # and then on whole sequences, as ever
        share(OneProcess(), model, steps[1]).backward()
        assert_close(gradients(model), one_process([share], steps[1:2]))


@on_torch_ranks(4)
def test_gradients_that_are_views_of_ddps_buckets(_rank):
    """DDP replaces them after its first pass, and brings the same ones back after `zero_grad`."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    cp, steps = ContextParallel(LENGTH, mesh["cp"]), batches(2).clamp(min=1)
    for reduces_after in ({1}, {0, 1}):
        model = Model()
        del model.temperature, model.expert
        model = DistributedDataParallel(
            model, process_group=mesh["dp"].get_group(), gradient_as_bucket_view=True
        )
        for _ in range(3):
            model.zero_grad()
            for index, ids in enumerate(steps):
                backward(cp, model, share, ids)
                if index in reduces_after:
                    cp.reduce_gradients(model)
            assert_close(gradients(model), one_process([share] * 2, steps))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@on_torch_ranks(2, backend="gloo")
def test_a_block_inside_a_data_parallel_module(_rank, kind):
    cp, ids = ContextParallel(LENGTH), batches(2)[1]
    model = wrap(kind, init_device_mesh("cpu", (2,)))
    cp.wrap(getattr(model, "module", model).layer)
    share(cp, model, ids).backward()
    assert_close(gradients(model), want := one_process([share], [ids]))
    cp.reduce_gradients(model)
    assert_close(gradients(model), want)


@on_torch_ranks(2)
def test_fsdp_without_attention(_rank):
    cp, x = ContextParallel(LENGTH), torch.randn(LENGTH, 4)
    plain = nn.Linear(4, 2)
    layer = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)))
    for _ in range(2):
        plain(x).square().sum().backward()
        layer(cp.shard(x, 0)).square().sum().backward()
        cp.reduce_gradients(layer)
        assert_close(gradients(layer), gradients(plain))


@on_torch_ranks(2)
def test_sum_takes_a_tensors_values(rank):
    cp = ContextParallel(4)
    assert cp.sum(torch.tensor([[1, 2], [3, 4]]).T * (rank + 1)).tolist() == [[3, 9], [6, 12]]
    assert cp.sum(torch.tensor(1 + 2j).conj()) == 2 - 4j
    assert cp.unshard(torch.ones(2)._neg_view(), 0).tolist() == [-1] * 4
    with pytest.raises(weft.Error, match="is a float, but must be a tensor"):
        cp.sum(1.0 if rank else torch.ones(()))
