"""Attention on one GPU: weft beside PyTorch, kernel beside kernel, and the score options.

python bench/attention_gpu.py [--tiny]
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from attention import eager_attention
from timing import print_heading, print_row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import weft
from weft.torch import ContextParallel

TARGET = 1.05
ROUNDS, ROUND_SECONDS = 7, 0.02

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Case(NamedTuple):
    batch: int
    tokens: int
    causal: bool = True
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    dtype: torch.dtype = torch.bfloat16
    value_size: int | None = None

    def __str__(self) -> str:
        return (
            f"{self.batch} x {self.tokens}, {self.heads}/{self.kv_heads} heads of {self.size}, "
            f"{str(self.dtype).removeprefix('torch.')}, {'causal' if self.causal else 'full'}"
        )

    def tensors(self) -> list[Tensor]:
        """q, k, v and the output's gradient, laid out as in a model."""
        sizes = self.size, self.size, *[self.value_size or self.size] * 2
        counts = self.heads, self.kv_heads, self.kv_heads, self.heads
        return [
            torch.randn(self.batch, self.tokens, heads, size, dtype=self.dtype, device="cuda")
            .transpose(1, 2)
            .requires_grad_()
            for heads, size in zip(counts, sizes, strict=True)
        ]


CASES = (
    Case(4, 2048),
    Case(1, 8192),
    Case(1, 8192, causal=False),
    Case(1, 32768),
    Case(4, 4096, causal=False, heads=16, kv_heads=16, size=64, dtype=torch.float16),
    Case(2, 4096, heads=16, kv_heads=16, size=64, dtype=torch.float32),
)


class Time(NamedTuple):
    """Seconds a call, when calls follow each other without a wait."""

    total: float
    host: float  # to queue it


def time_calls(run: Callable[[], object], calls: int) -> Time:
    """One call goes ahead, as a model's earlier layers would, so the GPU does not start idle."""
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    run()
    first.record()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    host = time.perf_counter() - start
    last.record()
    last.synchronize()
    return Time(first.elapsed_time(last) / 1e3 / calls, host / calls)


def time_interleaved(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Time]:
    """Medians. The rivals are interleaved, in both orders, since a GPU slows down as it warms."""
    slowest = max(time_calls(run, 1).total for run in rivals.values())
    calls = min(100, max(1, round(ROUND_SECONDS / slowest)))
    times: dict[str, list[Time]] = {name: [] for name in rivals}
    for index in range(rounds):
        for name in list(rivals)[:: 1 if index % 2 else -1]:
            times[name].append(time_calls(rivals[name], calls))
    return {name: Time(*map(median, zip(*each, strict=True))) for name, each in times.items()}


class Bench:
    def __init__(self, group: weft.Group, tiny: bool) -> None:
        self.group, self.tiny = group, tiny

    def scaled(self, case: Case) -> Case:
        if not self.tiny:
            return case
        tokens, heads, kv_heads = max(64, case.tokens // 128), case.heads // 8, case.kv_heads // 8
        return case._replace(tokens=tokens, heads=heads, kv_heads=kv_heads, size=16)

    def weft(self, tokens: int, **mask: Any) -> Attend:
        return ContextParallel(tokens, self.group, **mask).attention

    def passes(
        self, rivals: Mapping[str, Attend], case: Case, agree: bool = True
    ) -> dict[str, dict[str, Time]]:
        """`agree`: the rivals' results must be the same."""
        *inputs, grad = case.tensors()
        forward = {name: partial(attend, *inputs) for name, attend in rivals.items()}
        outputs = {name: run() for name, run in forward.items()}
        backward = {
            name: partial(torch.autograd.grad, out, inputs, grad, retain_graph=True)
            for name, out in outputs.items()
        }
        first, *others = ((outputs[name].detach(), *backward[name]()) for name in rivals)
        for name, other in zip(list(rivals)[1:], others, strict=True):
            for got, want in zip(other, first, strict=True):
                if agree and not (got.float() - want.float()).norm() <= 0.02 * want.float().norm():
                    sys.exit(f"{name} and {next(iter(rivals))} differ on {case}")
        rounds = 1 if self.tiny else ROUNDS
        return {
            "forward": time_interleaved(forward, rounds),
            "backward": time_interleaved(backward, rounds),
        }

    def against_pytorch(self) -> list[float]:
        print("\n### weft on one rank, beside scaled_dot_product_attention\n")
        print_heading(
            "Case", "Pass", "weft, ms", "PyTorch, ms", "Ratio", "weft's host, µs", "PyTorch's, µs"
        )
        ratios = []
        for case in map(self.scaled, CASES):
            options: dict[str, Any] = {
                "is_causal": case.causal,
                "enable_gqa": case.heads != case.kv_heads,
            }
            rivals: dict[str, Attend] = {
                "weft": self.weft(case.tokens, causal=case.causal),
                "PyTorch": partial(scaled_dot_product_attention, **options),
            }
            for name, times in self.passes(rivals, case).items():
                ratios.append(times["weft"].total / times["PyTorch"].total)
                hosts = (f"{each.host * 1e6:.0f}" for each in times.values())
                print_row(case, name, *milliseconds(times), f"{ratios[-1]:.3f}", *hosts)
        return ratios

    def kernels(self) -> None:
        """The same work for each: varlen takes the batch rows as documents."""
        print("\n### weft on each of PyTorch's kernels, in ms\n")
        print_heading("Case", "Pass", "cuDNN", "Flash", "Flash, varlen")
        for case in map(self.scaled, (Case(2, 8192), Case(2, 8192, causal=False))):
            # A plan each, since a backward pass takes the kernel of its plan's last forward pass.
            cudnn, flash = (self.weft(case.tokens, causal=case.causal) for _ in range(2))
            documents = [case.tokens] * case.batch
            packed = self.weft(sum(documents), causal=case.causal, documents=documents)
            rivals: dict[str, Attend] = {
                "cuDNN": partial(on_kernel, SDPBackend.CUDNN_ATTENTION, cudnn),
                "flash": partial(on_kernel, SDPBackend.FLASH_ATTENTION, flash),
                "varlen": partial(end_to_end, packed),
            }
            for name, times in self.passes(rivals, case).items():
                print_row(case, name, *milliseconds(times))

    def masks(self) -> None:
        case = self.scaled(Case(1, 8192))
        print(f"\n### Masks, which PyTorch takes as a dense tensor: {case}, in ms\n")
        print_heading("Mask", "Pass", "weft", "PyTorch")
        window, document = case.tokens // 8, case.tokens // 16
        keys = torch.arange(case.tokens, device="cuda")
        queries = keys[:, None]
        masks: dict[str, tuple[dict[str, Any], Tensor]] = {
            f"A window of {window}": ({"window": window}, queries - keys < window),
            "16 documents": (
                {"documents": [document] * 16},
                queries // document == keys // document,
            ),
        }
        for title, (mask, seen) in masks.items():
            dense = seen & (keys <= queries)
            rivals: dict[str, Attend] = {
                "weft": self.weft(case.tokens, **mask),
                "PyTorch": partial(scaled_dot_product_attention, attn_mask=dense, enable_gqa=True),
            }
            for name, times in self.passes(rivals, case).items():
                print_row(title, name, *milliseconds(times))

    def options(self) -> None:
        case = self.scaled(Case(1, 4096))
        print(f"\n### Score options, beside eager attention with the same option: {case}\n")
        print_heading("Option", "Pass", "weft, ms", "Eager, ms", "Of plain attention's speed")
        attend = self.weft(case.tokens)
        plain = self.passes({"weft": attend}, case)
        heads = torch.arange(1, case.heads + 1, device="cuda") / case.heads
        options: dict[str, tuple[Case, dict[str, Any]]] = {
            "Soft cap": (case, {"softcap": 50.0}),
            "Sinks": (case, {"sinks": heads}),
            "ALiBi": (case, {"alibi_slopes": 2 ** (-8 * heads)}),
            "Dropout": (case, {"dropout": 0.1}),
            "Values of half the size": (case._replace(value_size=case.size // 2), {}),
        }
        for title, (own_case, option) in options.items():
            rivals: dict[str, Attend] = {
                "weft": partial(attend, **option),
                "eager": eager(case, option),
            }
            for name, times in self.passes(rivals, own_case, agree="dropout" not in option).items():
                speed = plain[name]["weft"].total / times["weft"].total
                print_row(title, name, *milliseconds(times), f"{speed:.2f}")


def eager(case: Case, option: Mapping[str, Any]) -> Attend:
    """Causal. As in a model, the bias is built once for all layers."""
    keys = torch.arange(case.tokens, device="cuda")
    distances = keys[:, None] - keys
    slopes = option.get("alibi_slopes", torch.zeros(1, device="cuda"))
    bias = (-slopes[:, None, None] * distances).masked_fill(distances < 0, -torch.inf)
    bias, group = bias.to(case.dtype), case.heads // case.kv_heads

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (each.repeat_interleave(group, 1) for each in (k, v))
        return eager_attention(bias, q, k, v, **option)

    return attend


def milliseconds(times: Mapping[str, Time]) -> list[str]:
    return [f"{each.total * 1e3:.3f}" for each in times.values()]


def on_kernel(kernel: SDPBackend, attend: Attend, *inputs: Tensor) -> Tensor:
    with sdpa_kernel(kernel):
        return attend(*inputs)


def end_to_end(attend: Attend, *inputs: Tensor) -> Tensor:
    """Joins the batch rows into one, without a copy."""
    out = attend(*(each.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for each in inputs))
    return out.transpose(1, 2).reshape(inputs[0].transpose(1, 2).shape).transpose(1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try it on the mock")
    tiny = parser.parse_args().tiny
    if not torch.cuda.is_available():
        sys.exit("no GPU was found")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with weft.Group() as group:
        bench = Bench(group, tiny)
        ratios = bench.against_pytorch()
        met = sum(ratio <= TARGET for ratio in ratios)
        outcome = "not judged at this size" if tiny else "met" if met == len(ratios) else "missed"
        print(
            f"\nThe target, within 5% of PyTorch, is {outcome}: {met} of {len(ratios)} rows are "
            f"within it, and the worst ratio is {max(ratios):.3f}."
        )
        bench.kernels()
        bench.masks()
        bench.options()


if __name__ == "__main__":
    main()
