"""examples/train.py, on small models."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
import torch
from models import save_small_models
from ranks import BIN, DEADLINE, ROOT, run_ranks

import weft.torch

SCRIPT = ROOT / "examples/train.py"
_spec = importlib.util.spec_from_file_location("train", SCRIPT)
train = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(train)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    save_small_models(folder)
    return folder


def run_in_forks(size, tmp_path, status, *arguments):
    def rank_main(rank):
        torch.set_num_threads(1)
        store = torch.distributed.FileStore(str(tmp_path / "store"), size)
        init = torch.distributed.init_process_group
        torch.distributed.init_process_group = lambda name: init(
            name, store=store, rank=rank, world_size=size
        )
        os.environ["RANK"] = str(rank)
        sys.argv = ["train.py", "--cpu", *map(str, arguments)]
        assert train.main() == (status if rank == 0 or status == 2 else 0)

    run_ranks(size, rank_main)


def assert_losses_agree_and_fall(output):
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    split, plain = ([float(row[column]) for row in rows] for column in (0, 1))
    assert len(split) == 5 and split == pytest.approx(plain, rel=1e-4) and split[-1] < split[0]
    assert "Check passed" in output


def test_under_weft_run(saved):
    command = [
        BIN / "weft",
        "run",
        "-n",
        "2",
        sys.executable,
        SCRIPT,
        "--model",
        saved / "llama",
        "--length",
        "201",
        "--lr",
        "3e-3",
        "--check",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    assert_losses_agree_and_fall(result.stdout)
    assert re.search(r"5/5 .*loss [\d.]+, \d+ tokens/s, peak memory", result.stderr)


@pytest.mark.parametrize(
    ("size", "kind"), [(3, "llama"), (2, "gpt2"), pytest.param(3, "gpt2", marks=pytest.mark.full)]
)
def test_the_check_passes(size, kind, saved, tmp_path, capfd):
    run_in_forks(
        size,
        tmp_path,
        0,
        "--model",
        saved / kind,
        "--length",
        101,
        "--lr",
        3e-3,
        "--check",
        "--output",
        tmp_path / "out",
    )
    assert_losses_agree_and_fall(capfd.readouterr().out)
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--documents",
        pytest.param("--documents=e --dtype=bfloat16", marks=pytest.mark.full),
        pytest.param("--dtype=float16", marks=pytest.mark.full),
    ],
)
def test_documents_and_types(options, saved, tmp_path, capfd):
    arguments = "--model", saved / "llama", "--length", 120, "--steps", 2, "--check"
    run_in_forks(2, tmp_path, 0, *arguments, *options.split())
    assert "Check passed" in capfd.readouterr().out


def test_a_model_keeps_its_dropout_without_the_check(saved, tmp_path):
    arguments = "--model", saved / "gpt2", "--length", 50, "--steps", 1
    run_in_forks(2, tmp_path, 0, *arguments, "--output", tmp_path / "out")
    assert '"attn_pdrop": 0.1' in (tmp_path / "out/config.json").read_text()


def test_the_check_fails_when_gradients_are_not_summed(saved, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(weft.torch.ContextParallel, "reduce_gradients", lambda *_: None)
    run_in_forks(
        2, tmp_path, 1, "--model", saved / "llama", "--length", 50, "--steps", 1, "--check"
    )
    assert "Check FAILED" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "cannot read .*text: No such file"),
        (b"\xef\xbb\xbf \n", [], "text is empty"),
        (b"a few words", [], "text is too short: it has 11 tokens, and --length is 64"),
        (b"one\ncaf\xe9", [], "text is not UTF-8: line 2 has the byte 0xe9"),
        ("words".encode("utf-16-le"), [], "not UTF-8 text: it has zero bytes"),
        (
            b"x" * 400,
            ["--length", 300],
            "--length is 300, but the model's max_position_embeddings is 256",
        ),
        (b"x" * 400, ["--model", ROOT / "docs"], "cannot load the model"),
    ],
)
def test_bad_input_is_named_once(content, options, message, saved, tmp_path, capfd):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    run_in_forks(
        2,
        tmp_path,
        2,
        "--model",
        saved / "gpt2",
        "--text",
        tmp_path / "text",
        "--length",
        64,
        *options,
    )
    assert len(re.findall(f"train.py: .*{message}", capfd.readouterr().err)) == 1


@pytest.mark.full
def test_a_memory_budget(saved, tmp_path, capfd):
    common = ("--model", saved / "llama", "--length", 256, "--lr", 3e-3)
    run_in_forks(2, tmp_path, 2, *common, "--memory-budget", "1kB")
    least = re.search(r"--memory-budget: .* smallest possible is (\d+)", capfd.readouterr().err)[1]
    (tmp_path / "store").unlink(missing_ok=True)
    run_in_forks(2, tmp_path, 0, *common, "--check", "--memory-budget", int(least) * 21 // 20)
    output = capfd.readouterr().out
    assert re.search(r"^model.layers.* (recompute|keep_)", output, re.MULTILINE)
    assert_losses_agree_and_fall(output)
