"""Memory and gradients of a training step, measured without weft."""

import ctypes
import functools
import gc
import re
from contextlib import contextmanager
from pathlib import Path

import torch
from ranks import run_ranks
from torch.utils.checkpoint import checkpoint


def peak_of(step):
    """The most bytes allocated during `step`, above those before it, by PyTorch's profiler."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    events = [each for each in profiler.kineto_results.events() if each.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


@contextmanager
def checkpointed(layers):
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    yield
    for layer in layers:
        del layer.forward


def outcome(model, step):
    """The peak of a seeded step from no gradients, and the bytes of the gradients that it gives."""
    gradients = []

    def run():
        torch.manual_seed(1)
        step()
        for grad in (each.grad for each in model.parameters()):
            local = getattr(grad, "_local_tensor", grad)
            gradients.append(None if grad is None else local.numpy().tobytes())
        model.zero_grad()

    return peak_of(run), gradients


def budgets_between(model, step, layers, shares):
    """From the peak with all `layers` recomputed (share 0) to that with none (share 1)."""
    none, _ = outcome(model, step)
    with checkpointed(layers):
        full, _ = outcome(model, step)
    assert full < 0.9 * none
    return [full + int(share * (none - full)) for share in shares]


def alone(test):
    """In a process of its own, without torch.distributed."""

    @functools.wraps(test)
    def launch(**fixtures):
        def rank_main(_rank):
            torch.set_num_threads(1)
            torch.manual_seed(0)
            test(**fixtures)

        run_ranks(1, rank_main)

    return launch


def resident(name="VmRSS"):
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def watch_growth():
    """Returns a function that gives the most by which resident memory has grown since now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the memory that pytest has freed would hide some
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    return lambda: resident("VmHWM") - before
