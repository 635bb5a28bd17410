"""Runs a test on real ranks, under a deadline.

The ranks are forks of pytest's process, which saves each of them importing PyTorch. So that process
must start no threads: tests compute only inside their ranks.
"""

import collections
import ctypes
import faulthandler
import functools
import gc
import importlib.metadata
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

# Seconds, for whatever a test waits for. Only a hang may reach it.
DEADLINE = int(os.environ.get("WEFT_TEST_DEADLINE", "600"))
FULL = "WEFT_TEST_FULL" in os.environ
ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
_fork = multiprocessing.get_context("fork")
_may_die = ctypes.c_bool()  # in a rank, its flag in shared memory


def _stall_at_random(longest):
    """As test_stall in harness.h, before the lines of a test."""
    rng, visits = random.Random(), collections.Counter()

    def on_line(frame, _event, _argument):
        visits[frame.f_lineno] += 1
        if rng.randrange(4 * visits[frame.f_lineno]) == 0:
            time.sleep(rng.uniform(0, longest))
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_name.startswith("test_") else None)


def _rank_main(function, rank, size, key, may_die):
    global _may_die
    _may_die = may_die
    gc.freeze()  # or each full collection would visit, and so copy, all of pytest's objects
    faulthandler.dump_traceback_later(DEADLINE - 5, file=sys.__stderr__)
    os.environ.update(WEFT_KEY=key, WEFT_TIMEOUT_MS="60000", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WEFT_RANK=str(rank), WEFT_SIZE=str(size), WEFT_INTERFACE="lo")
    os.environ.setdefault("WEFT_BFLOAT16_KERNELS", "weft")  # on a CPU with AMX too
    hosts = os.environ.get("WEFT_TEST_HOSTS")  # as in hosts.h
    if hosts == "ucx":
        os.environ.update(WEFT_BACKEND="ucx")
    elif hosts:
        os.environ.update(WEFT_BACKEND="hosts", WEFT_HOST_LABEL=hosts[rank % len(hosts)])
    if stall_ms := int(os.environ.get("WEFT_TEST_STALL_MS", "0")):
        _stall_at_random(stall_ms / 1000)
    function(rank)


def run_ranks(size, function):
    """Calls `function(rank)` in `size` processes. Only `die` may end one early."""
    key = secrets.token_hex(32)
    may_die = [_fork.RawValue(ctypes.c_bool) for _ in range(size)]
    ranks = [
        _fork.Process(target=_rank_main, args=(function, rank, size, key, may_die[rank]))
        for rank in range(size)
    ]

    def has_failed(rank):
        code = ranks[rank].exitcode
        return code not in (None, 0) and not (code == -signal.SIGKILL and may_die[rank].value)

    for process in ranks:
        process.start()
    deadline = time.monotonic() + DEADLINE
    while None in (codes := [process.exitcode for process in ranks]):
        if any(map(has_failed, range(size))) or time.monotonic() > deadline:
            break
        time.sleep(0.01)
    for process in ranks:
        process.join(1)
        process.kill()
    is_ok = None not in codes and 0 in codes and not any(map(has_failed, range(size)))
    assert is_ok, f"the ranks ended with {codes}"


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


def use_bfloat16_kernels(choice):
    """Makes the default group again, since ranks compare this setting when they join."""
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("again", dist.group.WORLD.get_group_store())
    dist.destroy_process_group()
    os.environ["WEFT_BFLOAT16_KERNELS"] = choice
    dist.init_process_group("weft", None, timedelta(seconds=60), size, rank, store)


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


def torch_has(release):
    """Whether PyTorch is that release or a later one. Asking does not import it."""
    installed = importlib.metadata.version("torch")
    return [*map(int, installed.split(".")[:2])] >= [*map(int, release.split("."))]


def needs_torch(release, feature):
    """Skips a test of what an older PyTorch lacks."""
    return pytest.mark.skipif(not torch_has(release), reason=f"{feature}: from PyTorch {release}")


def die():
    _may_die.value = True
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
