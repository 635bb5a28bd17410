"""`cp.run_whole`."""

import copy
import pickle
import types

import pytest
import torch
from hybrid import assert_near, origins
from ranks import on_torch_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import weft.torch
from weft.torch import ContextParallel


class Recurrent(nn.Module):
    """Looks both ways, attends, and has a second input, a constant one and a last state."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 3, batch_first=True, bidirectional=True)

    def forward(self, x, gate, *, shift):
        out, last = self.gru(x * gate[..., None] + shift)
        heads = out[:, None]
        return {"out": nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0]}, last


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mixer, self.last = nn.Linear(6, 6), Recurrent(), nn.Linear(6, 2)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.mixer(x, x[..., 0].sigmoid(), shift=self.first.bias * 2)[0]["out"])


def by_document(model, x, starts):
    """The mixer's output at padding is zeros."""
    rows = []
    for row, of_row in zip(x, starts, strict=True):
        keys, counts = torch.tensor([-1 if s is None else s for s in of_row]).unique_consecutive(
            return_counts=True
        )
        parts = zip(keys, row.split(counts.tolist()), strict=True)
        outs = [model(each[None])[0] if k >= 0 else model.last(each * 0) for k, each in parts]
        rows.append(torch.cat(outs))
    return torch.stack(rows)


def check(length, is_real=None, wrap=lambda model, x: model(x), dim=None, **plan):
    torch.manual_seed(0)
    model, x = Model(), torch.randn(2, length, 6, requires_grad=True)
    want = by_document(
        plain := copy.deepcopy(model), x, origins(plan.get("documents"), is_real, 2, length)
    )
    wanted = torch.autograd.grad(want.square().sum(), [x, *plain.parameters()])

    cp = ContextParallel(length, **plan)
    assert cp.run_whole(model.mixer, dim) is model.mixer
    own = cp.shard(x.detach(), 1).requires_grad_()
    with (block := cp if is_real is None else cp.masked(is_real)):
        out = wrap(model, own)
    out.square().sum().backward()
    block.reduce_gradients(model)
    assert_near(cp.unshard(out.detach(), 1), want.detach(), 1e-5, plan)
    grads = [cp.unshard(own.grad, 1), *(each.grad for each in model.parameters())]
    for got, right in zip(grads, wanted, strict=True):
        assert_near(got, right, 1e-4, plan)


@on_torch_ranks(1, 2, 3, 4)
def test_a_module_sees_whole_documents(rank):
    is_real = torch.arange(50) >= torch.tensor([[0], [4]])
    for layout in "contiguous", "head_tail":
        check(50, layout=layout, causal=layout == "head_tail")
        check(50, layout=layout, documents=[1, 2, 30, 17])
        check(50, is_real, layout=layout, documents=[[50], [20, 30]])
        check(3, layout=layout)
    check(12, dim=1)  # as many tokens on a rank as features


@on_torch_ranks(2)
def test_under_a_checkpoint_or_the_compiler(rank):
    check(50, wrap=lambda model, x: checkpoint(model, x, use_reentrant=False), documents=[9, 41])
    check(50, wrap=lambda model, x: checkpoint(model, x, use_reentrant=True))
    check(50, wrap=lambda model, x: torch.compile(model, backend="aot_eager")(x))


@on_torch_ranks(2)
def test_only_the_shard_is_kept_and_side_effects_happen_once(rank):
    cp, x, saved = ContextParallel(400), torch.randn(2, 8, 400), []
    plain = nn.Sequential(nn.Conv1d(8, 64, 5, padding=2), nn.BatchNorm1d(64), nn.Conv1d(64, 8, 1))
    module = cp.run_whole(cp.run_whole(copy.deepcopy(plain)))
    own = cp.shard(x, 2).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = module(own)
    assert sum(each.nbytes for each in saved) == own.nbytes
    out.square().sum().backward()
    plain(x).square().sum().backward()
    cp.reduce_gradients(module)
    assert_near(module[0].weight.grad, plain[0].weight.grad, 1e-3, "the gradient")
    torch.testing.assert_close(module.state_dict(), plain.state_dict())

    nn.init.zeros_((twin := copy.deepcopy(module))[2].weight)
    assert twin(own).equal(twin[2].bias[:, None].expand_as(own))


@on_torch_ranks(2)
def test_the_tokens_may_come_first_and_the_plan_is_the_blocks(rank):
    gru, x = nn.GRU(5, 5), torch.randn(4, 2, 5)
    want, cp = gru(x)[0], ContextParallel(4)
    ContextParallel(99).run_whole(gru, dim=0)
    with cp:
        out, last = gru(cp.shard(x, 0))
    torch.testing.assert_close(out, cp.shard(want, 0))
    for use in (lambda: last.sum(), lambda: out + last, lambda: last[0], lambda: 2 * last):
        with pytest.raises(weft.Error, match="result 1 of GRU is used, but only results with"):
            use()


class Running(nn.Module):
    def forward(self, x, bias):
        return x.cumsum_(2) + bias[:, None]


@on_torch_ranks(2)
def test_an_earlier_call_tells_the_tokens_from_features_of_their_number(rank):
    module, bias = ContextParallel(1).run_whole(Running()), torch.randn(4)
    for length in 20, 8:
        cp, x = ContextParallel(length), torch.randn(2, 4, length)
        with cp:
            out = module(cp.shard(x, 2).requires_grad_(), bias)
        torch.testing.assert_close(out, cp.shard(x.cumsum(2) + bias[:, None], 2))


class Turning(nn.Module):
    def forward(self, x):
        return x.cumsum(1).mT, x.mean(1)


@on_torch_ranks(2)
def test_results_with_as_many_features_as_there_are_tokens(rank):
    for documents in [8], [8, 3, 8]:
        cp, x = (
            ContextParallel(sum(documents), documents=documents),
            torch.randn(2, sum(documents), 8),
        )
        out, mean = cp.run_whole(Turning())(cp.shard(x, 1))
        want = torch.cat([each.cumsum(1) for each in x.split(documents, 1)], 1).mT
        torch.testing.assert_close(out, cp.shard(want, 2))
        assert not isinstance(mean, torch.Tensor)


class Collecting(nn.Module):
    def forward(self, x, into, factor=1):
        (into.append if isinstance(into, list) else vars(into).setdefault)(x.sum())
        return x * factor


@on_torch_ranks(2)
def test_writes_to_arguments_and_arguments_that_differ_are_refused(rank):
    module, x = ContextParallel(8).run_whole(Collecting()), torch.zeros(1, 4)
    for into in [], types.SimpleNamespace():
        with pytest.raises(weft.Error, match="Collecting writes to a list, a dictionary or an obj"):
            module(x, into)
    with pytest.raises(weft.MismatchError, match="its arguments"):
        module(x, [], factor=rank)
    with pytest.raises(weft.MismatchError, match="training"):
        module.train(rank == 0)(x, [])


@on_torch_ranks(2)
def test_pickling_and_undoing(rank):
    cp, x = ContextParallel(8), torch.randn(1, 8, 3)
    want = (gru := nn.GRU(3, 2, batch_first=True))(x)[0]
    loaded = pickle.loads(pickle.dumps(cp.run_whole(gru)))
    with pytest.raises(weft.Error, match="loaded from a pickle"):
        loaded(x)
    with cp:
        torch.testing.assert_close(loaded(cp.shard(x, 1))[0], cp.shard(want, 1))
    del gru.forward
    assert gru(x)[0].equal(want)


@on_torch_ranks(2)
def test_bad_calls_fail_on_every_rank(rank):
    cp = ContextParallel(8)
    module = cp.run_whole(nn.Identity())
    for x, pattern in [
        (torch.zeros(2, 8, 3), r"shapes \[\[2, 8, 3\]\], but needs one with the shard's 4 tokens"),
        (torch.zeros(2, 4, 3 + rank), r"\[\[2, 4, 3\], \[2, 4, 4\]\] on the ranks"),
        (torch.zeros(2, 3, 4, 4), "must have the shard's 4 tokens in one dimension"),
        (torch.zeros(2, 4, dtype=[torch.half, torch.float][rank]), "float16.*float32"),
    ]:
        with pytest.raises(weft.Error, match=f"run_whole.*{pattern}"):
            module(x)
    with pytest.raises(weft.Error, match="must return a tensor with a row for each token"):
        cp.run_whole(nn.AdaptiveAvgPool1d(1))(torch.zeros(2, 3, 4))
    with pytest.raises(weft.Error, match="module is a function, but must be a module"):
        cp.run_whole(check)
    assert module(torch.ones(2, 4)).equal(torch.ones(2, 4))
