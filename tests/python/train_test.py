"""examples/train.py, on small models."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
from models import byte_tokenizer, save_small_models
from ranks import BIN, DEADLINE, ROOT, run_ranks

from weft.hf import _gradients

SCRIPT = ROOT / "examples/train.py"
sys.path.append(str(SCRIPT.parent))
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
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        sys.argv = ["train.py", "--cpu", *map(str, arguments)]
        assert train.main() == (status if rank == 0 or status == 2 else 0)

    run_ranks(size, rank_main)


def assert_losses_agree_and_fall(output):
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    split, plain = ([float(row[column]) for row in rows] for column in (0, 1))
    assert len(split) == 10 and split == pytest.approx(plain, rel=1e-4)
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before) and "Check passed" in output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


LAUNCHERS = {
    "weft run": lambda: [BIN / "weft", "run", "-n", "2", sys.executable],
    "torchrun": lambda: [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
    ],
    # On CPUs it starts ranks only through MPI, but its launcher for GPUs needs none.
    "accelerate": lambda: [
        *(sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
        *("--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"),
    ],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_under_each_launcher(launcher, saved):
    options = "--cpu", "--model", saved / "llama", "--length", "201", "--lr", "3e-3", "--check"
    command = [*LAUNCHERS[launcher](), SCRIPT, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert "Trained on 2 ranks (cpu)" in result.stdout, result.stderr
    assert_losses_agree_and_fall(result.stdout)


@pytest.mark.parametrize(
    ("size", "kind"), [(3, "llama"), (2, "gpt2"), pytest.param(3, "gpt2", marks=pytest.mark.full)]
)
def test_the_check_passes(size, kind, saved, tmp_path, capfd):
    options = "--model", saved / kind, "--length", 101, "--lr", 3e-3, "--check"
    run_in_forks(size, tmp_path, 0, *options, "--output", tmp_path / "out")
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
    arguments = "--model", saved / "llama", "--length", 250, "--steps", 2, "--check"
    run_in_forks(2, tmp_path, 0, *arguments, *options.split())
    assert "Check passed" in capfd.readouterr().out


def test_a_model_keeps_its_dropout(saved, tmp_path):
    arguments = "--model", saved / "gpt2", "--length", 50, "--steps", 1
    run_in_forks(2, tmp_path, 0, *arguments, "--output", tmp_path / "out")
    assert '"attn_pdrop": 0.1' in (tmp_path / "out/config.json").read_text()


def test_the_check_fails_when_gradients_are_not_summed(saved, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(_gradients, "reduce_gradients", lambda *_: None)
    run_in_forks(
        2, tmp_path, 1, "--model", saved / "llama", "--length", 50, "--steps", 1, "--check"
    )
    assert "Check FAILED" in capfd.readouterr().out


def test_a_text_as_windows_saves_it_gives_the_same_rows(tmp_path):
    def check(_rank):
        found, text = [], "One line.\n\nAnother, and a café.\n" * 9
        for data in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
            (tmp_path / "text").write_bytes(data)
            options = Namespace(text=tmp_path / "text", documents="\n\n", length=64)
            found.append(train.load_rows(byte_tokenizer(), options))
        torch.testing.assert_close(*found)

    run_ranks(1, check)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file .*text"),
        (b"a few words", [], "the text has 11 tokens, too few for --length 64"),
        (b"one\ncaf\xe9", [], "'utf-8' codec can't decode byte 0xe9"),
        (b"x" * 400, ["--length", 300], "--length is 300, but this model takes 2 to 256"),
        (b"x" * 400, ["--model", ROOT / "docs"], ""),
        (b"x" * 400, ["--memory-budget", "1kB"], "smallest possible is"),
    ],
)
def test_bad_input_is_named_without_a_traceback(content, options, message, saved, tmp_path, capfd):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    arguments = "--model", saved / "gpt2", "--text", tmp_path / "text", "--length", 64
    run_in_forks(2, tmp_path, 2, *arguments, *options)
    error = capfd.readouterr().err
    assert re.search(f"train.py: .*{message}", error) and "Traceback" not in error


def test_a_memory_budget(saved, tmp_path, capfd):
    options = "--model", saved / "llama", "--length", 256, "--lr", 3e-3, "--check"
    run_in_forks(2, tmp_path, 0, *options, "--memory-budget", "1.2MiB", "--swap-to", tmp_path)
    output = capfd.readouterr().out
    assert re.search(r"^model.layers.* (recompute|keep_|swap)", output, re.MULTILINE)
    assert_losses_agree_and_fall(output)
