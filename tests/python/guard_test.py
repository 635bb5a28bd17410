"""Hand-written code inside `with cp:` gives one process's results, or is refused on every rank."""

import copy
import dataclasses
import random
import types

import pytest
import torch
import torch.nn.functional as F
from ranks import on_torch_ranks
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import weft
from weft.torch import ContextParallel
from weft.torch._attention.guard.records import tensors_in

WIDTH = 16


def attend(x):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    out = F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), is_causal=True)
    return x + out.transpose(1, 2).flatten(2)


class Model(nn.Module):
    """Attention between two layers, either of which may be a function of the model and of x."""

    def __init__(self, first=lambda _, x: x, last=lambda _, x: x, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.table = nn.Embedding(50, WIDTH), nn.Embedding(100, WIDTH)
        self.first, self.last = first, last
        for name, make in parts.items():
            setattr(self, name, make())

    def forward(self, ids, positions=None):
        x = self.embedding(ids)
        x = x if positions is None else x + self.table(positions)
        return self.last(self, attend(self.first(self, x)))


def convolve(model, x):
    return x + model.conv(F.pad(x.mT, (model.conv.kernel_size[0] - 1, 0))).mT


def loop(_, x):
    state, states = 0, []
    for token in x.unbind(1):
        states.append(state := 0.5 * state + token)
    return torch.stack(states, 1)


def zero_convolution():
    conv = nn.Conv1d(WIDTH, WIDTH, 3)
    nn.init.zeros_(conv.weight)
    return conv


MIXERS = {
    "convolution": (convolve, {"conv": lambda: nn.Conv1d(WIDTH, WIDTH, 3)}),
    "untrained convolution": (convolve, {"conv": zero_convolution}),
    "gated off": (
        lambda model, x: x + model.gate.tanh() * x.cumsum(1),
        {"gate": lambda: nn.Parameter(torch.zeros(()))},
    ),
    "scaled down": (
        lambda model, x: x + model.gate * x.cumsum(1),
        {"gate": lambda: nn.Parameter(torch.full((WIDTH,), 1e-6))},
    ),
    "lstm": (lambda m, x: m.rnn(x)[0], {"rnn": lambda: nn.LSTM(WIDTH, WIDTH, batch_first=True)}),
    "loop": (loop, {}),
    "shift": (lambda _, x: x + 0.01 * torch.cat([x[:, :1] * 0, x[:, :-1]], 1), {}),
    "mean": (lambda _, x: x - x.mean(1, keepdim=True), {}),
    "own attention": (lambda _, x: (x @ x.mT / 8).softmax(-1) @ x, {}),
    "batch norm": (
        lambda model, x: model.norm(F.dropout(x, 0.1).mT).mT,
        {"norm": lambda: nn.BatchNorm1d(WIDTH)},
    ),
}


# At 32 tokens a shard has as many as there are features.
@pytest.mark.parametrize(("length", "dtype"), [(32, torch.float32), (61, torch.bfloat16)])
@on_torch_ranks(2)
def test_a_module_that_mixes_tokens_is_refused(_rank, length, dtype):
    cp, ids = ContextParallel(length), torch.randint(50, (2, length))
    for name, (mixer, parts) in MIXERS.items():
        if name == "shift" and dtype == torch.bfloat16:  # too slight to tell from its rounding
            continue
        for place in ("first", "last"):
            model = Model(**{place: mixer}, **parts).to(dtype)
            with pytest.raises(weft.Error, match="Model mixes tokens outside attention"), cp:
                model(cp.shard(ids, 1), cp.positions)
                pytest.fail(f"{name} passed as the {place} layer")


@on_torch_ranks(2, 3)
def test_a_module_must_use_global_positions(_rank):
    ids = torch.randint(50, (2, 41))
    want = Model()(ids, torch.arange(41))
    for layout in ("contiguous", "head_tail"):
        cp = ContextParallel(41, layout=layout)
        own, table = cp.shard(ids, 1), cp.shard(Model().table.weight[:41], 0)
        with cp:
            results = [
                Model()(own, cp.positions),
                Model(lambda model, x, cp=cp: x + model.table(cp.positions))(own),
                Model(lambda _, x, table=table: x + table)(own),
                Model(lambda model, x, cp=cp: x + cp.shard(model.table.weight[:41], 0))(own),
            ]
        assert_close(results, [cp.shard(want, 1)] * 4)
        for place in ("first", "last"):
            local = Model(**{place: lambda model, x: x + model.table.weight[: x.shape[1]]})
            with pytest.raises(weft.Error, match="same positions on every rank"), cp:
                local(own)
        untrained = Model(
            lambda model, x: x + model.rows[: x.shape[1]],
            rows=lambda: nn.Parameter(torch.zeros(41, WIDTH)),
        )
        with pytest.raises(weft.Error, match="same positions on every rank"), cp:
            untrained(own)
        with pytest.raises(weft.Error, match="an embedding got the indices 0 to"), cp:
            Model().forward(own, torch.arange(own.shape[1]))


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: torch.Tensor


@on_torch_ranks(2)
def test_the_probe_sees_into_objects_and_behind_a_loss(_rank):
    class Boxed(Model):
        def forward(self, batch, finish):
            return finish(super().forward(batch.value))

    cp, ids = ContextParallel(30), torch.randint(50, (2, 30))
    own = cp.shard(ids, 1)
    for box in (Record, lambda value: types.SimpleNamespace(value=value)):
        for finish in (box, lambda x: x.square().sum()):
            with cp:
                Boxed()(box(own), finish)
            with pytest.raises(weft.Error, match="Boxed mixes tokens"), cp:
                Boxed(last=loop)(box(own), finish)
    with pytest.raises(weft.Error, match="shift the labels before cp.shard"), cp:
        Boxed()(Record(own), lambda x: (x, F.cross_entropy(x[:, :-1].mT, own[:, 1:] % WIDTH)))


@on_torch_ranks(2)
def test_a_head_must_pool_all_tokens(_rank):
    cp, ids = ContextParallel(30), torch.randint(50, (2, 30))
    own, want = cp.shard(ids, 1), Model()(ids)
    for head in (lambda _, x: x[:, -1], lambda _, x: x.mean(1), lambda _, x: x.amax(1)[:1, :1]):
        with pytest.raises(weft.Error, match="pools this rank's tokens alone"), cp:
            Model(last=head)(own)
    with cp:
        assert_close(cp.sum(Model(last=lambda _, x: x.sum(1))(own)), want.sum(1))
        assert_close(Model(last=lambda _, x: cp.sum(x.sum(1)) / 30)(own), want.mean(1))
        assert_close(Model(last=lambda _, x: cp.unshard(x, 1)[:, -1])(own), want[:, -1])


def route(model, x):
    tokens = x.flatten(0, 1)
    choices, out = model.router(tokens).argmax(-1), torch.zeros_like(tokens)
    for index, expert in enumerate(model.experts):
        out[choices == index] = expert(tokens[choices == index])
    return out.view_as(x)


PER_TOKEN = {
    "pointwise convolution": (convolve, {"conv": lambda: nn.Conv1d(WIDTH, WIDTH, 1)}),
    "scan of the features": (lambda _, x: x.cumsum(-1).roll(1, -1), {}),
    "experts": (
        route,
        {
            "router": lambda: nn.Linear(WIDTH, 3),
            "experts": lambda: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)),
        },
    ),
}


@pytest.mark.parametrize("length", [32, 4, 45])
@on_torch_ranks(2)
def test_what_treats_each_token_alone_is_accepted(_rank, length):
    cp, ids = ContextParallel(length), torch.randint(50, (2, length))
    for layer, parts in PER_TOKEN.values():
        model = Model(layer, layer, **parts)
        with cp:
            got = model(cp.shard(ids, 1), cp.positions)
            with torch.autocast("cpu"):
                copy.deepcopy(model).bfloat16()(cp.shard(ids, 1), cp.positions)
        assert_close(got, cp.shard(model(ids, torch.arange(length)), 1), atol=1e-4, rtol=1e-4)


@on_torch_ranks(2)
def test_the_probe_leaves_no_trace(_rank):
    def stateful(model, x):
        model.calls += 1
        model.seen += len(x)
        return (
            F.dropout(x, 0.5)
            + torch.randn_like(x)
            + random.random()
            + F.rrelu(x, training=model.training)
        )

    def run(in_block):
        model, outputs = (
            Model(stateful, calls=lambda: 0, seen=lambda: nn.Buffer(torch.zeros(()))),
            [],
        )
        model.embedding.register_forward_hook(lambda *_: outputs.append(None))
        random.seed(1)
        if in_block:
            with cp:
                model(own).sum().backward()
        else:
            model(own).sum().backward()
        return model.calls, model.seen, len(outputs), model.training, torch.rand(2), random.random()

    cp = ContextParallel(24)
    own = cp.shard(torch.randint(50, (2, 24)), 1)
    assert_close(run(in_block=True), run(in_block=False))


@on_torch_ranks(2)
def test_a_module_is_probed_again_when_it_changes(_rank):
    cp, model = ContextParallel(20), nn.Sequential(Model())
    own = cp.shard(torch.randint(50, (1, 20)), 1)
    with cp:
        model(own)
    model.append(nn.GRU(WIDTH, WIDTH, batch_first=True))
    with pytest.raises(weft.Error, match="Sequential mixes tokens"), cp:
        model(own)
    with pytest.raises(weft.Error, match="Model mixes tokens"):
        cp.wrap(Model(loop))(own)


@on_torch_ranks(2)
def test_functions_that_mix_tokens_are_refused_outside_modules(_rank):
    cp, x = ContextParallel(21), torch.randn(2, 21, WIDTH)
    conv, gru = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.GRU(WIDTH, WIDTH)
    for word, function in {
        "convolution": lambda x: conv(x.mT),
        "gru .a recurrence": lambda x: gru(x.transpose(0, 1)),
        "end of a recurrence": lambda x: loop(None, x),
        "cumsum": lambda x: x.cumsum(dim=1),
        "roll": lambda x: torch.roll(x, 1, 1),
        "rfft": lambda x: torch.fft.rfft(x, dim=1),
        "shift by slicing": lambda x: x[..., :-1, :],
        "pad": lambda x: F.pad(x, (0, 0, 1, -1)),
        "softmax": lambda x: (x @ x.mT)[:, None].softmax(-1),
        "flex_attention": lambda x: flex_attention(*[x[:, None]] * 3),
    }.items():
        with pytest.raises(weft.Error, match=word), cp:
            function(attend(cp.shard(x, 1)))
        if word != "flex_attention":  # which takes long to compile
            with cp:
                got = function(cp.unshard(attend(cp.shard(x, 1)), 1))
            assert_close(got, function(attend(x)), atol=1e-4, rtol=1e-4)


@on_torch_ranks(2)
def test_compiled_code_is_guarded(_rank):
    cp = ContextParallel(20)
    ids, x = torch.randint(50, (1, 20)), torch.randn(1, 10, WIDTH)
    wrong, right = Model(lambda _, x: x.cumsum(1)), Model()
    for message, run in {
        "Model mixes": lambda: torch.compile(wrong, backend="eager")(cp.shard(ids, 1)),
        "Model mixes tokens": torch.compile(lambda: wrong(cp.shard(ids, 1)), backend="eager"),
        "cumsum": torch.compile(lambda: attend(x).cumsum(1), backend="aot_eager", fullgraph=True),
    }.items():
        with pytest.raises(weft.Error, match=message), cp:
            run()
    with cp:
        got = torch.compile(right, backend="eager", fullgraph=True)(cp.shard(ids, 1))
    assert_close(got, cp.shard(right(ids), 1))


@on_torch_ranks(3)
def test_the_ranks_must_shard_the_same_batch(rank):
    cp, ids = ContextParallel(30), torch.randint(50, (2, 30))
    swapped = ids.flip(0) if rank == 2 else ids
    with pytest.raises(weft.MismatchError, match="differ in the batch: rank 0 and rank 2"), cp:
        Model()(cp.shard(swapped, 1))
    for name, arguments in {
        "input_ids": (swapped,),
        "labels": (ids, ids.masked_fill(torch.arange(30) == rank // 2, -100)),
    }.items():
        with pytest.raises(weft.MismatchError, match=f"rank 0 and rank 2 have other {name}"):
            cp.prepare_batch(*arguments)
    with pytest.raises(weft.Error, match="must both be .batch, 30"):
        cp.prepare_batch(ids[:, rank // 2 :])
    assert torch.equal(cp.prepare_batch(ids)["input_ids"], cp.shard(ids, 1))


def test_tensors_are_found_in_a_container_without_keys():
    class Pair(tuple):
        pass

    torch.utils._pytree.register_pytree_node(Pair, lambda x: ([*x], None), lambda x, _: Pair(x))
    first, second = torch.empty(1), torch.empty(2)
    assert [len(each) for _, each in tensors_in({"a": Pair([first, second])})] == [1, 2]
