"""Decoding, against the memory and transformers:  weft run -n 2 python bench/inference.py

Arguments select the parts.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from models import MODEL, load
from timing import chosen_parts, print_heading, print_row
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import weft.hf
from weft import _core
from weft.hf._decoder import Decoder
from weft.torch._attention.cache import LayerCache
from weft.torch._attention.plan import Shape, scores_for_c
from weft.torch._attention.scores import PLAIN
from weft.torch._tensors import FLOAT_TYPES

KEYS, PROMPT, NEW_TOKENS, ROUNDS = 32768, 4000, 24, 5
GREEDY: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}

default_model = functools.cache(load)


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def prompt_of(length: int) -> Tensor:
    return torch.randint(3, 1000, (1, length), generator=torch.Generator().manual_seed(0))


class Clock:
    """A streamer. It gets the prompt first, and then each token."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def per_later_token(self) -> float:
        return (self._times[-1] - self._times[1]) / (len(self._times) - 2)


# ---- The kernel, on one core, over caches that add up to 1 GiB


def kernel_row(group: weft.Group, shape: tuple[int, int, int], dtype: torch.dtype) -> str:
    heads, kv_heads, size = shape
    keys = torch.randn(1, kv_heads, KEYS, size, dtype=dtype)
    layers = [(keys.clone(), keys.clone()) for _ in range(-(-(1 << 29) // keys.nbytes))]
    ones = torch.ones(2 * len(layers) * keys.nbytes, dtype=torch.uint8)
    q, out = torch.randn(2, 1, heads, 1, size, dtype=dtype)
    positions = torch.arange(KEYS, dtype=torch.int32)
    call = Shape(1, heads, kv_heads, size, size, FLOAT_TYPES[dtype], 0.0, 0, 1, False)
    step = group._handle, call, scores_for_c(PLAIN), KEYS - 1, KEYS, positions.data_ptr(), 0
    dense = [[(each.data_ptr(), 0, 0, 0) for each in (q, k, v, out)] for k, v in layers]

    def decode() -> None:
        for tensors in dense:
            _core.decode(*step, *tensors)

    def read() -> None:
        ctypes.CDLL(None).memchr(ctypes.c_void_p(ones.data_ptr()), 0, ctypes.c_size_t(ones.nbytes))

    rounds = [(seconds_of(read), seconds_of(decode)) for _ in range(3 * ROUNDS)]
    torch.testing.assert_close(
        out, F.scaled_dot_product_attention(q, keys, keys, enable_gqa=True), rtol=0.02, atol=1e-3
    )
    rate = ones.nbytes / median(own for _, own in rounds) / 1e9
    return f"{rate:.0f} GB/s, {median(limit / own for limit, own in rounds):.0%}"


def kernel() -> None:
    types = torch.float32, torch.bfloat16, torch.float16
    print_heading(f"Heads, KV heads and size, at {KEYS:,} keys", *(str(t)[6:] for t in types))
    if dist.get_rank() == 0:
        with weft.torch.weft_group().subset([0]) as alone:
            for shape in (9, 3, 64), (32, 8, 128), (16, 2, 128):
                cells = [kernel_row(alone, shape, dtype) for dtype in types]
                print_row(", ".join(map(str, shape)), *cells)
    dist.barrier()


# ---- Plain transformers runs in a process of its own, which weft has not patched


def begin_plain(cores: set[int]) -> None:
    os.sched_setaffinity(0, cores)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()


@functools.cache
def plain_process() -> ProcessPoolExecutor:
    cores = os.sched_getaffinity(os.getppid())
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), begin_plain, (cores,))


def compare(title: str, plain: Callable[[], float], split: Callable[[], float]) -> None:
    """In turns. The first round warms both up, and includes weft's checks of the model."""
    rounds = []
    for _ in range(1 + ROUNDS):
        theirs = plain_process().submit(plain).result() if dist.get_rank() == 0 else 1.0
        dist.barrier()
        rounds.append((theirs, split()))
    times = (f"{median(each) * 1e3:,.1f}" for each in zip(*rounds[1:], strict=True))
    ratios = [theirs / ours for theirs, ours in rounds]
    print_row(title, *times, f"{median(ratios[1:]):.2f}x", f"{ratios[0]:.2f}x")


def plain_first_token(threads: int) -> float:
    torch.set_num_threads(threads)
    model = default_model()
    return seconds_of(lambda: model.generate(prompt_of(PROMPT), max_new_tokens=1, **GREEDY))


def split_first_token() -> float:
    model = default_model()
    return seconds_of(
        lambda: weft.hf.generate(model, prompt_of(PROMPT), max_new_tokens=1, **GREEDY)
    )


def random_keys(count: int) -> Tensor:
    """A long prompt would take minutes, and the speed of decoding does not depend on the keys."""
    config = default_model().config
    return torch.randn(1, config.num_key_value_heads, count, config.head_dim)


def plain_later_token(length: int) -> float:
    torch.set_num_threads(1)
    model, clock, keys = default_model(), Clock(), random_keys(length - 1)
    cache = transformers.DynamicCache(config=model.config)
    for layer in range(model.config.num_hidden_layers):
        cache.update(keys, keys, layer)
    ids = prompt_of(length)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    arguments = {"attention_mask": torch.ones_like(ids), name: cache}
    model.generate(ids, max_new_tokens=NEW_TOKENS, streamer=clock, **arguments, **GREEDY)
    return clock.per_later_token()


def split_later_token(length: int) -> float:
    model, clock, group = default_model(), Clock(), weft.torch.weft_group()

    def prefill(self: Decoder, _arguments: object) -> Tensor:
        own = torch.arange(group.rank, length, group.size)
        keys, self._starts = random_keys(len(own)), torch.zeros(1, dtype=torch.int32)
        self.cache.layers += (LayerCache(group, keys, keys, own) for _ in model.model.layers)
        self._length = self._prompt_length = length
        return torch.zeros(1, model.config.vocab_size)

    weft.hf.generate(model, prompt_of(2), max_new_tokens=1, **GREEDY)  # which checks the model
    with mock.patch.object(Decoder, "prefill", prefill):
        weft.hf.generate(
            model, prompt_of(length), max_new_tokens=NEW_TOKENS, streamer=clock, **GREEDY
        )
    return clock.per_later_token()


def first() -> None:
    print_heading("The first token", "transformers (ms)", "weft (ms)", "Ratio", "First call")
    threads = dist.get_world_size() * torch.get_num_threads()
    plain = functools.partial(plain_first_token, threads)
    compare(f"After {PROMPT:,} tokens, against {threads} threads", plain, split_first_token)


def later() -> None:
    print_heading("A later token", "transformers (ms)", "weft (ms)", "Ratio", "First call")
    for length in 16, 256, 1024, 4096, KEYS:
        ways = (functools.partial(way, length) for way in (plain_later_token, split_later_token))
        compare(f"At {length:,} keys, against 1 thread", *ways)


# ---- Tensor parallelism. The default model's 3 KV heads do not divide between 2 ranks


def split_by_pytorch() -> Any:
    model, mesh = load(), init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        by_column = {name: ColwiseParallel() for name in ("gate_proj", "up_proj")}
        parallelize_module(layer.mlp, mesh, {**by_column, "down_proj": RowwiseParallel()})
    return model


def split_by_transformers() -> Any:
    """With the same weights, read as fewer and larger heads."""
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 96}
    return transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, distributed_config=DistributedConfig(tp_plan="auto"), **heads
    )


def fused() -> None:
    print_heading("A later token", "Unfused (ms)", "Fused (ms)", "Ratio")
    for title, make in (
        ("`tp_plan`", split_by_transformers),
        ("`RowwiseParallel`", split_by_pytorch),
    ):
        models, rounds = (make(), weft.torch.fuse_row_parallel(make())), []
        for _ in range(2 * ROUNDS):
            clocks = Clock(), Clock()
            tokens = [
                model.generate(prompt_of(16), max_new_tokens=NEW_TOKENS, streamer=clock, **GREEDY)
                for model, clock in zip(models, clocks, strict=True)
            ]
            torch.testing.assert_close(*tokens)
            rounds.append([clock.per_later_token() for clock in clocks])
        times = (f"{median(each) * 1e3:.1f}" for each in zip(*rounds, strict=True))
        print_row(title, *times, f"{median(before / after for before, after in rounds):.2f}x")


PARTS = {part.__name__: part for part in (kernel, first, later, fused)}


def main() -> None:
    names = chosen_parts(PARTS)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    dist.init_process_group("weft")
    for name in names:
        PARTS[name]()
    plain_process().shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
