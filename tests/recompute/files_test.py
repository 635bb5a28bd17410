"""Saved policies: they apply without a step, old ones open, and wrong ones are refused."""

import json
from pathlib import Path

import pytest
import torch
from peaks import alone, budgets_between, outcome
from torch import nn

import weft
from weft.torch import RecomputePolicy, auto_recompute

# Written by the first release. Never change it: add a file for each new version.
VERSION_1 = Path(__file__).with_name("policy-v1.json")
TABLE = """\
Module              Action         Saves  Extra time
layers.0.self_attn  recompute  255.1 KiB      4.6 ms
layers.{1-2}        recompute  1.139 MiB     21.0 ms
all others          keep
Budget 1.609 MiB, predicted peak 1.418 MiB, extra time 25.6 ms a step"""


def training():
    """The sample's model."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4), torch.randn(2, 256, 32)
    return model, lambda: model(x).square().mean().backward()


@alone
def test_a_later_run_needs_no_profiling(tmp_path):
    model, step = training()
    first, second = budgets_between(model, step, model.layers, (0.2, 0.8))
    policy = auto_recompute(model, step, first)
    policy.save(path := tmp_path / 'a "policy".json')
    assert list(tmp_path.iterdir()) == [path]

    model, step = training()
    _, want = outcome(model, step)
    loaded = RecomputePolicy.load(path, model)
    assert (loaded.actions, loaded.predicted_peak_bytes) == (
        policy.actions,
        policy.predicted_peak_bytes,
    )
    assert outcome(model, step) == (policy.measured_peak_bytes, want)
    RecomputePolicy.load(str(path), model, second)
    assert first < outcome(model, step)[0] <= second

    steps = []
    auto_recompute(model, lambda: steps.append(step()), second, profile=path)
    assert len(steps) == 1
    with pytest.raises(weft.InvalidArgumentError, match="smallest possible"):
        RecomputePolicy.load(path, model, "1 kB")
    with pytest.raises(FileNotFoundError, match="no/policy.json"):
        policy.save(tmp_path / "no/policy.json")


@alone
def test_version_1_opens_however_it_was_passed_on(tmp_path):
    model, step = training()
    none, want = outcome(model, step)
    text = VERSION_1.read_text()
    rewritten = json.dumps(json.loads(text, parse_int=float) | {"note": "é"}, sort_keys=True)
    for data in (
        text.encode(),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        rewritten.encode(),
    ):
        (tmp_path / "policy.json").write_bytes(data)
        assert str(RecomputePolicy.load(tmp_path / "policy.json", model)) == TABLE
    peak, gradients = outcome(model, step)
    assert peak < 0.9 * none and gradients == want


def edited(path, value, checksum=False):
    """The sample with `value` at `path`, or without that field for `...`."""
    document = place = json.loads(VERSION_1.read_text())
    if not checksum:
        del document["checksum"]
    *outer, last = path
    for key in outer:
        place = place[key]
    place[last] = value
    if value is ...:
        del place[last]
    return json.dumps(document)


@alone
def test_damaged_files_are_refused(tmp_path):
    model, _ = training()
    second = ("profile", "modules", 1)
    for text, message in [
        ("", "is damaged, or not JSON"),
        (VERSION_1.read_text()[:900], "is damaged, or not JSON: .* line"),
        ("[" * 100_000, "is damaged, or not JSON"),
        ("[1]", "is no recompute policy"),
        (edited(["version"], 3), "has version 3, but .* reads up to 2"),
        (edited(["version"], ...), "has version null"),
        (edited([*second, "kept_bytes"], 300_000, checksum=True), "the checksum does not match"),
        (edited(["profile"], ...), "profile is missing"),
        (edited(["plan"], []), r"plan is \[\], but must be an object"),
        (edited([*second, "costs"], ...), r"profile.modules\[1\].costs is missing"),
        (edited([*second, "kept_bytes"], -1), "kept_bytes is -1, but must be a whole number"),
        (edited([*second, "kept_bytes"], "12"), 'kept_bytes is "12"'),
        (edited([*second, "kept_bytes"], 1.5), "kept_bytes is 1.5"),
        (edited([*second, "kept_bytes"], 10**9), "layers.0 keeps less than its children"),
        (edited([*second, "parent"], "layers.0.self_attn"), "once, after its parent"),
        (edited(["plan", "in_flight"], float("nan")), "in_flight is NaN"),
        (edited(["plan", "in_flight"], 0), "in_flight is 0, but must be at least 1"),
        (edited(["plan", "actions"], {"layers.0": "swap"}), "has swap for layers.0"),
        (edited(["plan", "actions", "layers.0"], "recompute"), "layers.0 around it"),
    ]:
        (tmp_path / "bad.json").write_text(text)
        with pytest.raises(weft.InvalidArgumentError, match=f"bad.json .*{message}"):
            RecomputePolicy.load(tmp_path / "bad.json", model)
    assert not any("forward" in vars(module) for module in model.modules())

    (tmp_path / "own.json").write_text(edited(["plan", "actions"], {"layers.0": "recompute"}))
    assert RecomputePolicy.load(tmp_path / "own.json", model).actions == {"layers.0": "recompute"}


@alone
def test_a_file_for_another_model_is_refused():
    shorter, other_norm = training()[0], training()[0]
    del shorter.layers[3]
    other_norm.layers[1].norm1 = nn.GroupNorm(1, 32)
    for model, message in [
        (
            nn.Linear(2, 2),
            r"layers.0.self_attn.in_proj_weight is float32\[96, 32\] there, but miss",
        ),
        (training()[0].bfloat16(), r".* but bfloat16\[96, 32\] here"),
        (shorter, "layers.3.self_attn.in_proj_weight .* but missing here"),
        (other_norm, "layers.1.norm1 is LayerNorm there, but GroupNorm here"),
    ]:
        with pytest.raises(weft.InvalidArgumentError, match=f"is for another model: {message}"):
            RecomputePolicy.load(VERSION_1, model)
        with pytest.raises(weft.InvalidArgumentError, match="is for another model"):
            auto_recompute(model, print, "1GiB", profile=VERSION_1)
