"""Hybrid layers against transformers' own:  weft run -n 2 python bench/hybrid.py [PART]"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from timing import chosen_parts, median_ratio, print_heading, print_row, resident, rounds_of
from torch import Tensor
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import weft.torch
from weft import _core

HEADS, SIZE, ROUNDS = 16, 128, 7
Rule = Callable[..., Tensor]

# Each gives log decays from normal noise. A state that lasts makes a run's map cost more.
DECAYS: dict[str, Callable[[Tensor], Tensor]] = {
    "A new Qwen3.5's": lambda x: -torch.linspace(0.01, 16, HEADS)[:, None] * F.softplus(x + 1),
    "0.95 a token": lambda x: -0.1 * x.sigmoid(),
    "0.99 a token": lambda x: -0.02 * x.sigmoid(),
    "None": torch.zeros_like,
}


def inputs(tokens: int, decays: str, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """As a model lays them out, with a token's heads side by side."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, HEADS, SIZE).transpose(2, 3)
    rows = [each.to(dtype) for each in (F.normalize(q, dim=3), F.normalize(k, dim=3), v)]
    log_decay, beta = torch.randn(2, 1, HEADS, tokens)
    return [each.requires_grad_() for each in (*rows, DECAYS[decays](log_decay), beta.sigmoid())]


def transformers_rule(*tensors: Tensor) -> Tensor:
    out: Tensor = torch_chunk_gated_delta_rule(*(each.transpose(1, 2) for each in tensors))[0]
    return out.transpose(1, 2)


def run(rule: Rule, tensors: list[Tensor], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        out = rule(*tensors)
    if backward:
        torch.autograd.grad(out, tensors, tensors[2].detach())


def on_first_rank(function: Callable[..., object], *args: object) -> Callable[[], object]:
    """The others wait meanwhile."""
    return functools.partial(function, *args) if dist.get_rank() == 0 else lambda: None


def unsplit_rule(tokens: int) -> Rule:
    return weft.torch.ContextParallel(tokens, dist.new_subgroups(1)[0]).gated_delta_rule


def milliseconds(rounds: list[dict[str, float]], name: str) -> str:
    return f"{median(each[name] for each in rounds) * 1e3:,.0f}"


def core() -> None:
    transformers.logging.set_verbosity_error()
    rules = {"weft": unsplit_rule(4096), "own": transformers_rule}
    print_heading("Type", "Passes", "weft (ms)", "transformers (ms)", "Ratio")
    for dtype in torch.float32, torch.bfloat16:
        tensors = inputs(4096, "0.95 a token", dtype)
        with torch.no_grad():
            got, want = (rule(*tensors) for rule in rules.values())
        torch.testing.assert_close(got, want, rtol=0.02, atol=1e-4)
        for backward in False, True:
            rivals = {k: on_first_rank(run, v, tensors, backward) for k, v in rules.items()}
            rounds = rounds_of(rivals, ROUNDS)
            times = (milliseconds(rounds, name) for name in rules)
            ratio = f"{median_ratio(rounds, 'own', 'weft'):.1f}x"
            print_row(str(dtype)[6:], "Both" if backward else "Forward", *times, ratio)


def length() -> None:
    """The best round, since a virtual machine's first touch of a page can be very slow."""
    print_heading("Tokens", "Both passes (µs a token)", "Peak memory (KiB a token)")
    for tokens in 4096, 16384, 40960:
        step = on_first_rank(run, unsplit_rule(tokens), inputs(tokens, "0.95 a token"), True)
        _core.heap_trim(True)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        step()
        kibibytes = (resident("VmHWM") - before) / 1024 / tokens
        best = min(each["step"] for each in rounds_of({"step": step}, ROUNDS))
        print_row(f"{tokens:,}", f"{best * 1e6 / tokens:.0f}", f"{kibibytes:.0f}")


def ranks() -> None:
    split, whole = weft.torch.ContextParallel(tokens := 16384), unsplit_rule(tokens)
    print_heading("Decay", "Forward", "Both passes")
    for decays in DECAYS:
        tensors, cells = inputs(tokens, decays), []
        shards = [split.shard(each.detach().transpose(1, 2), 1) for each in tensors]
        shards = [each.transpose(1, 2).requires_grad_() for each in shards]
        for backward in False, True:
            rivals: dict[str, Callable[[], object]] = {
                "one": on_first_rank(run, whole, tensors, backward),
                "all": functools.partial(run, split.gated_delta_rule, shards, backward),
            }
            cells.append(f"{median_ratio(rounds_of(rivals, ROUNDS), 'one', 'all'):.2f}x")
        print_row(decays, *cells)


def layers() -> None:
    """Four layers of Qwen3.5-0.8B's sizes, of which the last has attention."""
    transformers.logging.set_verbosity_error()
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "linear_num_value_heads": 16}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1024}
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(num_hidden_layers=4, **sizes)
    model, ids = transformers.Qwen3_5ForCausalLM(config), torch.randint(1024, (1, 4096))
    cp = weft.torch.ContextParallel(ids.shape[1])

    def plain() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    def split() -> None:
        with cp:
            loss = model(**cp.prepare_batch(ids)).loss
        loss.backward()
        cp.reduce_gradients(model)
        model.zero_grad()

    split()
    rounds = rounds_of({"plain": on_first_rank(plain), "split": split}, 3)
    print_heading("Ranks", "A step (ms)", "Plain, on one core (ms)", "Ratio")
    times = milliseconds(rounds, "split"), milliseconds(rounds, "plain")
    print_row(dist.get_world_size(), *times, f"{median_ratio(rounds, 'plain', 'split'):.1f}x")


def main() -> None:
    parts = {"core": core, "length": length, "ranks": ranks, "layers": layers}
    chosen = chosen_parts(parts)
    torch.set_num_threads(1)
    dist.init_process_group("weft")
    for name in chosen:
        parts[name]()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
