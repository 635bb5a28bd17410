"""The action `tile`, against steps without a policy and memory as PyTorch's profiler counts it."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from budgets import smallest_budget
from peaks import alone, checkpointed, peak_of
from ranks import on_torch_ranks
from torch import nn

import weft
from weft.torch import ContextParallel, RecomputePolicy, auto_recompute

# Written when version 2 was new. Never change it.
VERSION_2 = Path(__file__).with_name("policy-v2.json")


def language_model(tokens=1024, kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "hidden_size": 32, "intermediate_size": 512}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    ids = torch.randint(config.vocab_size, (1, tokens))
    return model, lambda: model(input_ids=ids, labels=ids, use_cache=False).loss.backward()


def outcome(model, step):
    peak = peak_of(step)
    gradients = [each.grad for each in model.parameters()]
    model.zero_grad()
    return peak, gradients


def assert_same(got, want, tolerance=1e-5):
    for own, wanted in zip(got, want, strict=True):
        assert (own - wanted).norm() <= tolerance * wanted.norm() + 1e-8


@alone
def test_a_twelfth_of_the_memory_of_checkpointing():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
    model, step = language_model(4096, vocab_size=49152, num_attention_heads=4, **sizes)
    with checkpointed(model.model.layers):
        plain, want = outcome(model, step)
    policy = auto_recompute(model, step, plain // 12)
    peak, got = outcome(model, step)
    assert peak <= policy.measured_peak_bytes <= plain // 12
    assert_same(got, want)


@pytest.mark.parametrize("kind", ["llama", "granite", "gpt2"])
@alone
def test_it_tiles_no_more_than_the_budget_needs(kind):
    settings = {"granite": {"logits_scaling": 4.0}, "gpt2": {"n_inner": 512, "resid_pdrop": 0}}
    model, step = language_model(
        2048, kind, vocab_size=4096, max_position_embeddings=2048, **settings.get(kind, {})
    )
    model.eval()
    none, want = outcome(model, step)
    least, found = smallest_budget(model, step), []
    for budget in (2 * none, none // 2, least):
        policy = auto_recompute(model, step, budget)
        peak, got = outcome(model, step)
        assert peak <= budget
        assert_same(got, want)
        tiled = [name for name, action in policy.actions.items() if action == "tile"]
        found.append({name.rpartition(".")[2] for name in tiled})
    assert found == [set(), {"lm_head"}, {"lm_head", "mlp"}]
    policy.remove()
    assert not any("forward" in vars(each) for each in model.modules())


@alone
def test_planning_stays_within_a_budget_that_needs_tiles():
    model, step = language_model()
    budget = smallest_budget(model, step)
    assert peak_of(lambda: auto_recompute(model, step, budget)) <= 1.05 * budget


@alone
def test_a_budget_that_fits_without_tiles_keeps_the_bits():
    model, step = language_model()
    _, want = outcome(model, step)
    with checkpointed(model.model.layers):
        full, _ = outcome(model, step)
    policy = auto_recompute(model, step, full + (8 << 20))
    assert "tile" not in policy.actions.values()
    assert_same(outcome(model, step)[1], want, 0)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return x + self.mlp(x.cumsum(1) / 100)


class Mlp(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(16, 256), nn.Linear(256, 16), inner

    def forward(self, x):
        return self.down(self.inner(self, self.up(x).tanh()))


def keeps(module, h):
    module.last = h
    return h


@pytest.mark.parametrize(
    ("inner", "is_tiled"),
    [
        (lambda _, h: h * h.mean(-1, keepdim=True), True),
        (lambda _, h: h - h.mean(1, keepdim=True), False),
        (lambda _, h: h / h.shape[1], False),
        (lambda _, h: h * (torch.arange(h.shape[1]) < 300)[:, None], False),
        (lambda _, h: h * 2 if h.shape[-2] > 350 else h, False),
        (keeps, False),
    ],
)
@alone
def test_only_a_module_that_treats_each_token_alone_is_tiled(inner, is_tiled):
    model, x = nn.Sequential(*(Block(Mlp(inner)) for _ in range(3))), torch.randn(3, 401, 16)

    def step():
        model(x).square().mean().backward()

    _, want = outcome(model, step)
    policy = auto_recompute(model, step, smallest_budget(model, step))
    assert ("tile" in policy.actions.values()) == is_tiled
    assert_same(outcome(model, step)[1], want)
    seen = []
    model[0].mlp.up.register_forward_hook(lambda *call: seen.append(call[2].shape))
    step()
    assert set(seen) == {(3, 401, 256)}


@alone
def test_a_tile_draws_the_same_dropout_in_its_backward_pass():
    """The gradient of a model that is linear in its input tells which masks it had."""
    mlps = [
        nn.Sequential(nn.Linear(8, 256, False), nn.Dropout(), nn.Linear(256, 8, False))
        for _ in range(2)
    ]
    model, x = nn.Sequential(*map(Block, mlps)), torch.randn(1, 1024, 8, requires_grad=True)

    def step():
        model(x).sum().backward()

    assert "tile" in auto_recompute(model, step, smallest_budget(model, step)).actions.values()
    y = model(x).sum()
    for _ in range(2):
        (grad,) = torch.autograd.grad(y, x, retain_graph=True)
        torch.testing.assert_close((grad * x).sum(), y, rtol=1e-4, atol=1e-2)


@on_torch_ranks(2)
def test_tiles_under_context_parallelism_and_autocast(_rank):
    model, _ = language_model()
    ids, cp = torch.randint(2048, (1, 1031)), ContextParallel(1031)

    def step():
        with cp, torch.autocast("cpu"):
            loss = model(**cp.prepare_batch(ids)).loss
        loss.backward()

    _, want = outcome(model, step)
    policy = auto_recompute(model, step, smallest_budget(model, step))
    assert policy.actions["lm_head"] == policy.actions["model.layers.0.mlp"] == "tile"
    assert_same(outcome(model, step)[1], want, 3e-2)


@alone
def test_a_policy_is_version_2_only_if_it_tiles_or_swaps(tmp_path):
    model, step = language_model()
    path, least = tmp_path / "policy.json", smallest_budget(model, step)
    for budget, version in (("1GiB", 1), (least, 2)):
        (policy := auto_recompute(model, step, budget)).save(path)
        assert json.loads(path.read_text())["version"] == version
        assert ("tiled" in path.read_text()) == (version == 2)
    want, other = outcome(model, step), copy.deepcopy(model)
    assert RecomputePolicy.load(path, model).actions == policy.actions
    assert outcome(model, step)[0] == want[0]
    assert not auto_recompute(model, step, "1GiB", profile=path).actions
    assert other.model.layers[0].mlp.forward.module is other.model.layers[0].mlp


@alone
def test_version_2_opens(tmp_path):
    model, step = language_model(4096, intermediate_size=128, num_hidden_layers=3)
    none, want = outcome(model, step)
    with pytest.raises(
        weft.InvalidArgumentError, match="'/no/such/folder', but must be 'host', a folder"
    ):
        RecomputePolicy.load(VERSION_2, model)
    policy = RecomputePolicy.load(VERSION_2, model, swap_to=tmp_path)
    assert set(policy.actions.values()) >= {"tile", "swap"}
    peak, got = outcome(model, step)
    assert peak < none / 4
    assert_same(got, want)


@on_torch_ranks(1, 2)
def test_a_larger_batch_gets_a_scaled_plan(_rank):
    sizes = {"vocab_size": 64, "num_hidden_layers": 8, "intermediate_size": 128}
    model, _ = language_model(**sizes)
    reference = copy.deepcopy(model)

    def step_of(model, tokens):
        ids = torch.randint(64, (1, tokens), generator=torch.Generator().manual_seed(0))
        cp = ContextParallel(tokens)

        def step():
            with cp:
                loss = model(**cp.prepare_batch(ids)).loss
            loss.backward()

        return step

    outcome(model, step_of(model, 400))  # with the probe
    budget = outcome(model, step_of(model, 400))[0] * 11 // 10
    assert not auto_recompute(model, step_of(model, 400), budget).actions
    for tokens in (901, 300, 500, 1199):
        none, want = outcome(reference, step_of(reference, tokens))
        peak, got = outcome(model, step_of(model, tokens))
        assert min(none, 0.6 * budget) <= peak <= budget
        assert_same(got, want, 0)


@alone
def test_a_batch_too_large_for_any_scaled_plan_is_tiled():
    model, step = language_model(256)
    budget = outcome(model, step)[0] + 100_000
    auto_recompute(model, step, budget)
    ids = torch.randint(2048, (1, 1024))
    with pytest.warns(RuntimeWarning, match="up to 4.00 times as large"):
        assert peak_of(lambda: model(input_ids=ids, labels=ids).loss.backward()) <= budget
