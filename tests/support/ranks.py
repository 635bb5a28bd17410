"""Runs a test on real ranks, under a deadline.

The ranks are forks of pytest's process, which saves each of them importing PyTorch. So that process
must start no threads: tests compute only inside their ranks.
"""

import collections
import faulthandler
import functools
import inspect
import multiprocessing
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest

import weft

DEADLINE = 240
ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
_fork = multiprocessing.get_context("fork")


def _stall_at_random(longest):
    """As test_stall in harness.h, before the lines of a test."""
    dice, visits = random.Random(), collections.Counter()

    def on_line(frame, _event, _argument):
        visits[frame.f_lineno] += 1
        if dice.randrange(4 * visits[frame.f_lineno]) == 0:
            time.sleep(dice.uniform(0, longest))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_name.startswith("test_") else None)


def _rank_main(function, rank, size, key):
    faulthandler.dump_traceback_later(DEADLINE - 5, file=sys.__stderr__)
    os.environ.update(WEFT_KEY=key, WEFT_TIMEOUT_MS="60000", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WEFT_RANK=str(rank), WEFT_SIZE=str(size), WEFT_INTERFACE="lo")
    hosts = os.environ.get("WEFT_TEST_HOSTS")  # as in hosts.h
    if hosts == "ucx":
        os.environ.update(WEFT_BACKEND="ucx")
    elif hosts:
        os.environ.update(WEFT_BACKEND="hosts", WEFT_HOST_LABEL=hosts[rank % len(hosts)])
    if stall_ms := int(os.environ.get("WEFT_TEST_STALL_MS", "0")):
        _stall_at_random(stall_ms / 1000)
    function(rank)


def run_ranks(size, function):
    """Calls `function(rank)` in `size` processes. Only a SIGKILL may end one early."""
    key = secrets.token_hex(32)
    ranks = [
        _fork.Process(target=_rank_main, args=(function, rank, size, key)) for rank in range(size)
    ]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + DEADLINE
    while None in (codes := [process.exitcode for process in ranks]):
        if set(codes) - {None, 0, -signal.SIGKILL} or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    for process in ranks:
        process.join(1)
        process.kill()
    assert 0 in codes and set(codes) <= {0, -signal.SIGKILL}, f"the ranks ended with {codes}"


def _on(sizes, run):
    """Decorates a test whose first argument `run` supplies."""

    def decorate(test):
        @functools.wraps(test)
        def launch(size, **fixtures):
            with tempfile.TemporaryDirectory() as folder:
                run_ranks(
                    size, lambda rank: run(functools.partial(test, **fixtures), rank, size, folder)
                )

        _, *rest = inspect.signature(test).parameters.values()
        size = inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        launch.__signature__ = inspect.Signature([size, *rest])
        return pytest.mark.parametrize("size", sizes)(launch)

    return decorate


def on_ranks(*sizes):
    """The test gets its weft.Group."""

    def run(test, _rank, _size, _folder):
        with weft.Group() as group:
            test(group)

    return _on(sizes, run)


def on_torch_ranks(*sizes, backend="weft"):
    """The test gets its rank in PyTorch's default group."""

    def run(test, rank, size, folder):
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        torch.manual_seed(0)
        dist.init_process_group(
            backend, f"file://{folder}/store", timedelta(seconds=60), size, rank
        )
        test(rank)
        if dist.is_initialized():
            dist.destroy_process_group()

    return _on(sizes, run)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
