"""Tensor memory as PyTorch's profiler reports it, which shares no code with weft's meter."""

import torch


def peak_of(step):
    """The most bytes allocated during `step`, above those before it."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    events = [each for each in profiler.kineto_results.events() if each.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak
