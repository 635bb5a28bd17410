"""Adaptive recompute: the solver's speed, and a real model's memory and time over budgets.

python bench/recompute.py solver
weft run -n 1 python bench/recompute.py memory    # on more ranks, with context parallelism
weft run -n 1 python bench/recompute.py speed --profile profile.json
python bench/recompute.py plot --profile profile.json
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import os
import random
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from timing import print_heading, print_row, race
from torch.utils.checkpoint import checkpoint

import weft.torch
from weft.torch._recompute import files
from weft.torch._recompute.profile import extra_seconds, fastest_plan
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.solver import NO_PARENT, Node, solve

MIB = 2**20


def random_layers(count: int) -> list[Node]:
    """Each is a different tree of 30 modules, with sizes that share no factor."""
    rng = random.Random(count)
    nodes: list[Node] = []
    for first in range(0, 30 * count, 30):
        parents = [NO_PARENT, *(first + rng.randrange(min(i, 8)) for i in range(1, 30))]
        kept = [rng.randrange(MIB, 64 * MIB) for _ in parents]
        seconds = [rng.uniform(1e-4, 1e-2) for _ in parents]
        for i in range(29, 0, -1):
            kept[parents[i] - first] += kept[i]
            seconds[parents[i] - first] += seconds[i]
        for parent, size, time in zip(parents, kept, seconds, strict=True):
            nodes.append(Node(parent, False, size, rng.randrange(MIB // 4, 8 * MIB), 0, time))
    return nodes


def time_solver() -> None:
    print_heading("Problem", "Budget", "128 layers", "1,280 layers", "Ratio", "Most lost")
    problems = [random_layers(128), random_layers(1280)]
    for title, in_flight, counting in (
        ("Plain", 1, False),
        ("Counting recomputation", 1, True),
        ("The same, 4 in flight", 4, True),
    ):
        for share in (0.2, 0.5, 0.8):
            runs = {}
            for nodes in problems:
                kept = sum(node.kept_bytes for node in nodes if node.parent == NO_PARENT)
                budget = int(share * in_flight * kept)
                runs[str(len(nodes))] = functools.partial(solve, nodes, budget, in_flight, counting)
            small, large = race(runs, repeats=1).values()
            loss = max((found := run()).loss_seconds / found.extra_seconds for run in runs.values())
            times = (f"{1e3 * small:.0f} ms", f"{1e3 * large:.0f} ms", f"{large / small:.0f}")
            print_row(title, f"{share:.0%}", *times, f"{loss:.0e}" if loss else 0)


class Training:
    """A model's step, with each sequence split across the ranks if there are several."""

    def __init__(self, arguments: argparse.Namespace, folder: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=torch.float32, attn_implementation="sdpa"
        ).train()
        self.layers = self.model.model.layers
        for layer in self.layers if arguments.dropout else ():
            # The attention's own dropout cannot be split across ranks.
            layer.mlp.act_fn = torch.nn.Sequential(
                layer.mlp.act_fn, torch.nn.Dropout(arguments.dropout)
            )
        torch.manual_seed(0)
        self.ids = torch.randint(self.model.config.vocab_size, (1, arguments.length))
        self.cp = weft.torch.ContextParallel(arguments.length)
        self.profile = arguments.profile or Path(folder, "profile.json")
        self.digest = b""

    def step(self) -> None:
        torch.manual_seed(dist.get_rank())
        if dist.get_world_size() == 1:
            self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss.backward()
        else:
            with self.cp:
                self.model(**self.cp.prepare_batch(self.ids)).loss.backward()

    def peak(self) -> int:
        """By PyTorch's profiler, on the rank that needs most. Also digests the gradients."""
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
            self.step()
            digest = hashlib.sha256()
            for parameter in self.model.parameters():
                digest.update(parameter.grad.numpy())
            self.digest = digest.digest()
            self.model.zero_grad()
        results: Any = profiler.kineto_results
        changes = sorted((e.start_ns(), e.nbytes()) for e in results.events() if e.nbytes())
        peak = torch.tensor([size for _, size in changes]).cumsum(0).max()
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        return int(peak)

    @contextmanager
    def whole_layers(self, count: int) -> Generator[None]:
        """Checkpoints the first layers, whose activations are held longest."""
        for layer in self.layers[:count]:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        yield
        for layer in self.layers[:count]:
            del layer.forward

    def peak_with_whole_layers(self, count: int) -> int:
        with self.whole_layers(count):
            return self.peak()

    @contextmanager
    def planned(self, budget: int) -> Generator[weft.torch.RecomputePolicy]:
        if not self.profile.exists():
            weft.torch.auto_recompute(self.model, self.step, budget).save(self.profile)
        policy = weft.torch.RecomputePolicy.load(self.profile, self.model, budget)
        yield policy
        policy.remove()

    def timed(self, setting: Callable[[], Any]) -> Callable[[], None]:
        def run() -> None:
            with setting():
                self.step()
            self.model.zero_grad()

        return run

    @functools.cached_property
    def ends(self) -> tuple[int, int]:
        """The peaks with full recompute and with none."""
        return self.peak_with_whole_layers(len(self.layers)), self.peak()

    def budget(self, share: float) -> int:
        full, none = self.ends
        return full + int(share * (none - full))


def check_memory(training: Training) -> bool:
    print_heading("Budget, MiB", "Predicted", "Measured", "Gradients")
    budgets = [training.budget(share) for share in (0.1, 0.3, 0.5, 0.7, 0.9)]
    want, policy, well = training.digest, None, True
    for budget in budgets:
        policy = weft.torch.auto_recompute(training.model, training.step, budget, profile=policy)
        peak = training.peak()
        sizes = (f"{size / MIB:.1f}" for size in (budget, policy.predicted_peak, peak))
        print_row(*sizes, "same bits" if training.digest == want else "DIFFERENT")
        well &= peak <= budget and training.digest == want
    return well


def time_middle_budget(training: Training, repeats: int) -> None:
    budget, layers = training.budget(0.5), len(training.layers)
    enough = layers // 2 - 1
    while training.peak_with_whole_layers(enough) > budget:
        enough += 1
    with training.planned(budget) as policy:
        if dist.get_rank() == 0:
            print(policy)
    settings: dict[str, Callable[[], Any]] = {
        "Full recompute": lambda: training.whole_layers(layers),
        f"{enough} whole layers": lambda: training.whole_layers(enough),
        "weft": lambda: training.planned(budget),
        "No recompute": lambda: training.whole_layers(0),
    }
    times = race({name: training.timed(each) for name, each in settings.items()}, repeats)
    print_heading("Plan", "Step", "Of full recompute's")
    for name, seconds in times.items():
        print_row(name, f"{seconds:.2f} s", f"{seconds / times['Full recompute']:.1%}")


def plot(path: Path, output: Path) -> None:
    """What a saved profile predicts, for weft's plans and for the best choice of whole layers."""
    from matplotlib import pyplot

    profile, alone = files.read(path)[1], Ranks("plot", None)
    whole_layers = replace(
        profile,
        modules=[
            replace(each, costs={} if each.parent else {"recompute": each.costs["recompute"]})
            for each in profile.modules
        ],
    )
    least = profile.full_peak_bytes
    most = fastest_plan(profile, 2**53, 1, 0, alone).predicted_peak_bytes
    budgets = [least + (most - least) * i // 200 for i in range(201)]
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for label, choices, color in (("Whole layers", whole_layers, "gray"), ("weft", profile, "C0")):
        plans = (fastest_plan(choices, budget, 1, 0, alone) for budget in budgets)
        seconds = [extra_seconds(plan, choices) for plan in plans]
        axes.plot([budget / MIB for budget in budgets], seconds, label=label, color=color)
    axes.set(xlabel="Budget, MiB", ylabel="Predicted extra time a step, s", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "weft"}):
        figure.savefig(output, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=("solver", "memory", "speed", "plot"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--length", type=int, default=1024, help="tokens of the sequence")
    parser.add_argument("--dropout", type=float, default=0, help="to add to each layer's MLP")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", type=Path, help="a file to keep the profile in between runs")
    arguments = parser.parse_args()
    if arguments.part == "solver":
        time_solver()
        return 0
    if arguments.part == "plot":
        if not arguments.profile:
            parser.error("plot needs the --profile that speed wrote")
        plot(arguments.profile, Path(__file__).parents[1] / "docs/recompute.svg")
        return 0

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    transformers.logging.disable_progress_bar()
    dist.init_process_group("weft")
    with tempfile.TemporaryDirectory() as folder:
        training = Training(arguments, folder)
        if arguments.part == "memory":
            return 0 if check_memory(training) else 1
        time_middle_budget(training, arguments.repeats)
    return 0


if __name__ == "__main__":
    sys.exit(main())
