"""Adaptive recompute: the solver's speed, and a real model's memory and time over budgets.

python bench/recompute.py solver
weft run -n 1 python bench/recompute.py memory    # on more ranks, with context parallelism
weft run -n 1 python bench/recompute.py speed --profile profile.json
python bench/recompute.py resident
python bench/recompute.py plot --profile profile.json
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from timing import print_heading, print_row, time_interleaved, time_once
from torch._C._distributed_c10d import HashStore
from torch.utils.checkpoint import checkpoint

import weft.torch
from weft import _core
from weft.torch._recompute import files
from weft.torch._recompute.actions import patches_for
from weft.torch._recompute.budget import statistic
from weft.torch._recompute.patches import attached
from weft.torch._recompute.profile import Plan, Profile, extra_seconds, fastest_plan
from weft.torch._recompute.ranks import Ranks
from weft.torch._recompute.solver import NO_PARENT, Node, solve

MIB = 2**20
# Other ways to run weft's plan, by their environment. All are without its limit on the heap.
RIVALS = {
    "plain": {},
    "mmap": {"MALLOC_MMAP_THRESHOLD_": "65536"},
    "mmap-huge": {"MALLOC_MMAP_THRESHOLD_": "65536", "THP_MEM_ALLOC_ENABLE": "1"},
}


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
    print_heading("Problem", "Budget", "128 layers", "1,280 layers", "Ratio", "Loss, 128", "1,280")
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
            small, large = time_interleaved(runs, repeats=1).values()
            plans = [run() for run in runs.values()]
            losses = [plan.loss_seconds / plan.extra_seconds for plan in plans]
            times = (f"{1e3 * small:.0f} ms", f"{1e3 * large:.0f} ms", f"{large / small:.0f}")
            print_row(title, f"{share:.0%}", *times, *(f"{x:.0e}" if x else 0 for x in losses))


class Training:
    """A model's step, with each sequence split across the ranks if there are several."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=torch.float32, attn_implementation="sdpa"
        ).train()
        self.layers = list(self.model.model.layers)
        for layer in self.layers if arguments.dropout else ():
            # Attention's own dropout cannot be split across ranks.
            layer.mlp.act_fn = torch.nn.Sequential(
                layer.mlp.act_fn, torch.nn.Dropout(arguments.dropout)
            )
        torch.manual_seed(0)
        self.ids = torch.randint(self.model.config.vocab_size, (1, arguments.length))
        self.cp = weft.torch.ContextParallel(arguments.length)
        self.keeps_gradients = arguments.keep_gradients
        for parameter in self.model.parameters() if self.keeps_gradients else ():
            parameter.grad = torch.zeros_like(parameter)

    def step(self) -> None:
        torch.manual_seed(dist.get_rank())
        if dist.get_world_size() == 1:
            self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss.backward()
        else:
            with self.cp:
                self.model(**self.cp.prepare_batch(self.ids)).loss.backward()

    def measure(self) -> tuple[int, bytes]:
        """The highest peak among the ranks, by PyTorch's profiler, and the gradients' digest."""
        digest = hashlib.sha256()
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
            self.step()
            for parameter in self.model.parameters():
                digest.update(parameter.grad.numpy())
            self.model.zero_grad(set_to_none=not self.keeps_gradients)
        results: Any = profiler.kineto_results
        changes = sorted((e.start_ns(), e.nbytes()) for e in results.events() if e.nbytes())
        peak = torch.tensor([size for _, size in changes]).cumsum(0).max()
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        return int(peak), digest.digest()


@contextmanager
def checkpointed(layers: list[Any]) -> Generator[None]:
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    yield
    for layer in layers:
        del layer.forward


def check_memory(training: Training, percents: list[int]) -> bool:
    none, want = training.measure()
    with checkpointed(training.layers):
        full, _ = training.measure()
    print_heading("Budget, MiB", "Predicted", "Tensors", "Gradients")
    print_row("Full recompute", "", f"{full / MIB:.1f}", "")
    policy, well = None, True
    for percent in percents:
        budget = full + (none - full) * percent // 100
        policy = weft.torch.auto_recompute(training.model, training.step, budget, profile=policy)
        peak, digest = training.measure()
        same = torch.tensor(digest == want)
        dist.all_reduce(same, dist.ReduceOp.MIN)
        sizes = (f"{size / MIB:.1f}" for size in (budget, policy.predicted_peak_bytes, peak))
        print_row(*sizes, "same bits" if same else "DIFFERENT")
        well &= peak <= budget and bool(same)
    print_row("No recompute", "", f"{none / MIB:.1f}", "")
    return well


def best_plan(profile: Profile, budget: int) -> Plan:
    return fastest_plan(profile, budget, 1, 0, Ranks("bench", None))


def budget_at(profile: Profile, share: float) -> int:
    """From full recompute's peak, at 0, to that without recompute."""
    least = profile.full_peak_bytes + profile.other_bytes
    most = best_plan(profile, 2**53).predicted_peak_bytes
    return least + int(share * (most - least))


def only_whole_layers(profile: Profile) -> Profile:
    modules = [
        replace(each, costs={} if each.parent else {"recompute": each.costs["recompute"]})
        for each in profile.modules
    ]
    return replace(profile, modules=modules)


def time_middle_budget(training: Training, path: Path, repeats: int) -> None:
    model = training.model
    if not path.exists():
        weft.torch.auto_recompute(model, training.step, 2**53).save(path)
    profile = files.read(path)[1]
    budget = budget_at(profile, 0.5)
    enough = list(map(model.get_submodule, best_plan(only_whole_layers(profile), budget).actions))
    policy = weft.torch.RecomputePolicy.load(path, model, budget)
    policy.remove()
    planned = functools.partial(patches_for, model, policy._plan, profile)
    if dist.get_rank() == 0:
        print(policy)

    def step_under(setting: Callable[[], AbstractContextManager[None]]) -> None:
        with setting():
            training.step()
        model.zero_grad(set_to_none=not training.keeps_gradients)

    settings: dict[str, Callable[[], AbstractContextManager[None]]] = {
        "Full recompute": lambda: checkpointed(training.layers),
        f"{len(enough)} whole layers": lambda: checkpointed(enough),
        "weft": lambda: attached(planned()),
    }
    # Steps are too long for `time_interleaved`, which warms each rival up and reports at the end.
    print_heading("Round", *settings)
    rounds = []
    for index in range(repeats):
        steps = (functools.partial(step_under, setting) for setting in settings.values())
        rounds.append([time_once(step, 1) for step in steps])
        print_row(index + 1, *(f"{seconds:.2f} s" for seconds in rounds[-1]))
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print_row("Median", *(f"{each:.2f} s ({each / medians[0]:.1%})" for each in medians))


def serve_steps(
    arguments: argparse.Namespace, budget: int | None, path: Path, pipe: Connection
) -> None:
    """Plans for `budget`, or takes the plan without its limit. Then runs a step when asked."""
    transformers.logging.disable_progress_bar()
    dist.init_process_group("weft", store=HashStore(), rank=0, world_size=1)
    training, status = Training(arguments), Path("/proc/self/status")
    _core.heap_trim(False)  # or what loading has freed would hide some of the growth
    Path("/proc/self/clear_refs").write_text("5")
    before = statistic(status, "VmRSS")
    if budget is None:
        weft.torch.RecomputePolicy.load(path, training.model)
        _core.heap_limit(None, "")
        training.step()
    else:
        weft.torch.auto_recompute(training.model, training.step, budget).save(path)
    pipe.send(None)
    while pipe.recv():
        training.model.zero_grad(set_to_none=not training.keeps_gradients)
        start, in_kernel = perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_stime
        training.step()
        in_kernel = resource.getrusage(resource.RUSAGE_SELF).ru_stime - in_kernel
        growth = 1024 * (statistic(status, "VmHWM") - before)
        pipe.send((perf_counter() - start, in_kernel, growth))


def compare_resident(arguments: argparse.Namespace, budget: int, path: Path) -> bool:
    """Each way has a process, since it shapes the heap. They alternate, in changing order."""
    spawn, pipes = multiprocessing.get_context("spawn"), {}
    for name in ("weft", "plain", *arguments.rivals):
        pipes[name], other_end = spawn.Pipe()
        task = (arguments, budget if name == "weft" else None, path, other_end)
        with mock.patch.dict(os.environ, RIVALS.get(name, {})), other_end:
            spawn.Process(target=serve_steps, args=task, daemon=True).start()
        pipes[name].recv()
    rounds: dict[str, list[tuple[float, float, int]]] = {name: [] for name in pipes}
    for index in range(arguments.repeats):
        for name in reversed(pipes) if index % 2 else pipes:
            pipes[name].send(True)
            rounds[name].append(pipes[name].recv())
    for name, pipe in pipes.items():
        pipe.send(False)
        seconds, in_kernel, growths = zip(*rounds[name], strict=True)
        ratios = [own / plain[0] for own, plain in zip(seconds, rounds["plain"], strict=True)]
        print_row(
            budget // MIB,
            name,
            f"{growths[-1] / MIB:.0f} ({growths[-1] / budget:.1%})",
            f"{statistics.median(seconds):.2f} s",
            f"{statistics.median(in_kernel):.2f} s",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        )
    return rounds["weft"][-1][2] <= 1.1 * budget


def check_resident(arguments: argparse.Namespace) -> bool:
    print_heading("Budget, MiB", "Heap", "Growth, MiB", "Step", "In the kernel", "Step / plain")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.json")
        held = [compare_resident(arguments, size * MIB, path) for size in arguments.mib]
    return all(held)


def plot(path: Path, output: Path) -> None:
    """What a saved profile predicts, for weft's plans and for the best choice of whole layers."""
    from matplotlib import pyplot

    profile = files.read(path)[1]
    budgets = [budget_at(profile, i / 200) for i in range(201)]
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for label, choices, color in (
        ("Whole layers", only_whole_layers(profile), "gray"),
        ("weft", profile, "C0"),
    ):
        seconds = [extra_seconds(best_plan(choices, budget), choices) for budget in budgets]
        axes.plot([budget / MIB for budget in budgets], seconds, label=label, color=color)
    axes.set(xlabel="Budget, MiB", ylabel="Predicted extra time a step, s", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "weft"}):
        figure.savefig(output, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=("solver", "memory", "speed", "resident", "plot"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama")
    parser.add_argument("--length", type=int, default=1024, help="tokens of the sequence")
    parser.add_argument("--dropout", type=float, default=0, help="to add to each layer's MLP")
    parser.add_argument(
        "--budgets",
        type=int,
        nargs="+",
        default=[30, 50, 70, 90],
        help="for memory: in percent of the way from full recompute's peak to that without",
    )
    parser.add_argument(
        "--keep-gradients",
        action="store_true",
        help="allocate them before the step; otherwise they set the peak of a short sequence",
    )
    parser.add_argument(
        "--mib", type=int, nargs="+", default=[900, 1300, 1700], help="for resident: the budgets"
    )
    parser.add_argument(
        "--rivals", nargs="+", choices=[*RIVALS][1:], default=[], help="for resident: more ways"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", type=Path, help="a file that speed writes if it is missing")
    arguments = parser.parse_args()
    if arguments.part in ("speed", "plot") and not arguments.profile:
        parser.error(f"{arguments.part} needs --profile")

    if arguments.part == "solver":
        time_solver()
    elif arguments.part == "resident":
        return 0 if check_resident(arguments) else 1
    elif arguments.part == "plot":
        plot(arguments.profile, Path(__file__).parents[1] / "docs/recompute.svg")
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        transformers.logging.disable_progress_bar()
        dist.init_process_group("weft")
        if arguments.part == "memory":
            return 0 if check_memory(Training(arguments), arguments.budgets) else 1
        time_middle_budget(Training(arguments), arguments.profile, arguments.repeats)
    return 0


if __name__ == "__main__":
    sys.exit(main())
