"""Fine-tunes an unmodified Hugging Face language model, with each sequence split across the ranks.

weft run -n 2 python examples/train.py --check

It trains on the machine's GPUs or NPUs if there are any, and else on the CPU.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from tqdm import tqdm

import weft.torch

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
PROJECT = Path(__file__).resolve().parent.parent
PROJECT_TEXTS = ("README.md", "docs/*.md", "include/weft/*.h", "src/**/*.[ch]")
# Relative, of the losses and of the gradients.
TOLERANCES = {"float32": (1e-4, 1e-3), "bfloat16": (2e-2, 2e-1), "float16": (2e-3, 2e-2)}


class UsageError(Exception):
    """Something that the user can mend, told without a traceback."""


class Batch(NamedTuple):
    ids: Tensor
    documents: list[int] | None  # their lengths


class Run(NamedTuple):
    losses: list[float]
    first_gradients: dict[str, Tensor]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", help=f"a name on the Hugging Face hub, or a folder ({DEFAULT_MODELS[0]})"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file (this project's docs and sources)")
    parser.add_argument("--length", type=positive, default=1024, help="tokens a sequence (1024)")
    parser.add_argument("--steps", type=positive, default=5, help="of one sequence each (5)")
    parser.add_argument(
        "--documents",
        nargs="?",
        const="\n\n",
        metavar="SEPARATOR",
        help="cut the text into documents that do not see each other (at blank lines)",
    )
    parser.add_argument(
        "--dtype",
        choices=TOLERANCES,
        default="float32",
        help="to compute in, by autocast (float32)",
    )
    parser.add_argument(
        "--memory-budget",
        metavar="SIZE",
        help="recompute activations to keep a rank's step within SIZE, such as 1.5GiB or auto",
    )
    parser.add_argument("--cpu", action="store_true", help="train on the CPU, even beside a device")
    parser.add_argument("--lr", type=float, default=5e-5, help="AdamW's learning rate (5e-5)")
    parser.add_argument("--output", type=Path, help="a folder to save the trained model in")
    parser.add_argument(
        "--check", action="store_true", help="also train in plain one-process PyTorch, and compare"
    )
    return parser.parse_args()


def choose_device(on_cpu: bool) -> torch.device:
    """A host's ranks take its GPUs or NPUs round-robin."""
    kind = "npu" if hasattr(torch, "npu") else "cuda"  # torch_npu adds itself as PyTorch loads
    module = torch.get_device_module(kind)
    if on_cpu or not module.is_available():
        return torch.device("cpu")
    rank, count = int(os.environ.get("LOCAL_RANK", "0")), module.device_count()
    if kind == "npu" and rank >= count:
        sys.exit(f"train.py: each rank needs an NPU of its own, but this host has {count}")
    module.set_device(device := torch.device(kind, rank % count))
    if kind == "cuda":
        allow_shared_gpus(device)
    return device


def allow_shared_gpus(device: torch.device) -> None:
    """NCCL refuses two ranks on one GPU of one host, so such ranks pose as hosts of their own."""
    identities: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(identities, str(torch.cuda.get_device_properties(device).uuid))
    if len(set(identities)) < len(identities):
        os.environ["NCCL_HOSTID"] = f"rank-{dist.get_rank()}"
        os.environ.setdefault("NCCL_NET", "Socket")
        if os.environ.get("LOCAL_WORLD_SIZE") == str(len(identities)):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if dist.get_rank() == 0:
            print("train.py: ranks share a GPU, which is slower than one rank", file=sys.stderr)


def peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return int(torch.get_device_module(device).max_memory_allocated(device))
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(
            read_text(file) for pattern in PROJECT_TEXTS for file in sorted(PROJECT.glob(pattern))
        )
    try:
        data = path.read_bytes()
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path} is not UTF-8: line {line} has the byte {error.object[error.start]:#04x}; "
            "convert it with iconv"
        ) from None
    if "\0" in text:
        raise UsageError(
            f"{path} is not UTF-8 text: it has zero bytes, as UTF-16 and binary files do"
        )
    if not text.strip():
        raise UsageError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def load_model(name: str, has_dropout: bool) -> tuple[Any, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        for key, value in config.to_dict().items():
            if not has_dropout and key.endswith(("dropout", "pdrop")) and isinstance(value, float):
                setattr(config, key, 0.0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32
        )
        return model.train(), transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from None


def load_on_every_rank(names: tuple[str, ...], has_dropout: bool) -> tuple[Any, Any]:
    """Rank 0 goes first, so that the model is downloaded once and all ranks get the same one."""
    loaded, outcome = None, [""]
    failures = []
    for name in names if dist.get_rank() == 0 else ():
        try:
            loaded, outcome = load_model(name, has_dropout), [name]
            break
        except UsageError as error:
            failures.append(str(error))
    dist.broadcast_object_list(outcome)
    if not outcome[0]:
        raise UsageError("; ".join(failures))
    for failure in failures:
        print(f"{failure}; using {outcome[0]} instead", file=sys.stderr)
    return loaded or load_model(outcome[0], has_dropout)


def make_batches(tokenizer: Any, text: str, arguments: argparse.Namespace) -> list[Batch]:
    """A sequence for each step. A short text is gone through again."""
    length, separator = arguments.length, arguments.documents
    if separator == "":
        raise UsageError("--documents has an empty separator")
    texts = (
        [each + separator for each in text.split(separator) if each.strip()]
        if separator
        else [text]
    )
    documents = tokenizer(texts or [""], verbose=False)["input_ids"]
    tokens = torch.tensor([token for document in documents for token in document])
    numbers = torch.tensor([number for number, each in enumerate(documents) for _ in each])
    if len(tokens) < length:
        raise UsageError(
            f"{arguments.text or 'the text'} is too short: it has {len(tokens)} tokens, and "
            f"--length is {length}"
        )
    batches = []
    for step in range(arguments.steps):
        start = step % (len(tokens) // length) * length
        lengths = numbers[start : start + length].unique_consecutive(return_counts=True)[1].tolist()
        ids = tokens[None, start : start + length].to(arguments.device)
        batches.append(Batch(ids, lengths if separator else None))
    return batches


def check_length(config: Any, length: int) -> None:
    if length < (least := max(2, dist.get_world_size())):
        raise UsageError(f"--length is {length}, but must be at least {least}")
    if length > (most := getattr(config, "max_position_embeddings", None) or length):
        raise UsageError(f"--length is {length}, but the model's max_position_embeddings is {most}")


def train(
    model: Any,
    batches: list[Batch],
    arguments: argparse.Namespace,
    title: str,
    backward: Callable[[Batch, torch.GradScaler], float],
) -> Run:
    """`backward` leaves the batch's scaled gradients in the model, and returns its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, fused=True)
    # Small gradients would be lost in float16.
    scaler = torch.GradScaler(arguments.device.type, 1024, enabled=arguments.dtype == "float16")
    run = Run([], {})
    with tqdm(batches, desc=title, unit="step", disable=dist.get_rank() != 0) as progress:
        for batch in progress:
            start = time.perf_counter()
            run.losses.append(backward(batch, scaler))
            if arguments.check and dist.get_rank() == 0 and not run.first_gradients:
                run.first_gradients.update(
                    (name, each.grad.clone())
                    for name, each in model.named_parameters()
                    if each.grad is not None
                )
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            speed = batch.ids.numel() / (time.perf_counter() - start)
            peak = peak_bytes(arguments.device) / 2**30
            progress.set_postfix_str(
                f"loss {run.losses[-1]:.4f}, {speed:.0f} tokens/s, peak memory {peak:.1f} GiB",
                refresh=False,
            )
    return run


def autocast(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[Any]:
    if arguments.dtype == "float32":
        return contextlib.nullcontext()
    return torch.autocast(arguments.device.type, getattr(torch, arguments.dtype))


def fit_budget(model: Any, step: Callable[[], object], budget: str) -> None:
    try:
        policy = weft.torch.auto_recompute(model, step, budget)
    except weft.InvalidArgumentError as error:
        raise UsageError(f"--memory-budget: {error}") from None
    if dist.get_rank() == 0:
        print(policy, flush=True)


def train_across_ranks(model: Any, batches: list[Batch], arguments: argparse.Namespace) -> Run:
    def backward(batch: Batch, scaler: torch.GradScaler) -> float:
        cp = weft.torch.ContextParallel(arguments.length, documents=batch.documents)
        with cp, autocast(arguments):
            loss = model(**cp.prepare_batch(batch.ids)).loss
        scaler.scale(loss).backward()
        cp.reduce_gradients(model)
        return float(cp.sum(loss.detach()))

    if arguments.memory_budget is not None:
        unscaled = torch.GradScaler("cpu", enabled=False)
        fit_budget(model, lambda: backward(batches[0], unscaled), arguments.memory_budget)
    title = f"weft on {dist.get_world_size()} ranks ({arguments.device.type})"
    return train(model, batches, arguments, title, backward)


def train_alone(model: Any, batches: list[Batch], arguments: argparse.Namespace) -> Run:
    def backward(batch: Batch, scaler: torch.GradScaler) -> float:
        documents = batch.ids.split(batch.documents or arguments.length, 1)
        count = arguments.length - len(documents)
        with autocast(arguments):
            losses = [
                model(input_ids=ids, labels=ids, num_items_in_batch=count, use_cache=False).loss
                for ids in documents
            ]
        loss = torch.stack(losses).sum()
        scaler.scale(loss).backward()
        return float(loss.detach())

    return train(model, batches, arguments, "plain PyTorch", backward)


def compare(split: Run, plain: Run, loss_tolerance: float, gradient_tolerance: float) -> bool:
    print(f"{'step':>4} {'weft':>10} {'PyTorch':>10} {'difference':>11}")
    agree = split.first_gradients.keys() == plain.first_gradients.keys()
    for step, (got, want) in enumerate(zip(split.losses, plain.losses, strict=True), 1):
        print(f"{step:4} {got:10.6f} {want:10.6f} {abs(got - want) / want:11.1e}")
        agree &= abs(got - want) <= loss_tolerance * want

    # A gradient that is zero but for rounding, as a key bias's is, is measured against the largest.
    floor = 1e-4 * max(float(want.norm()) for want in plain.first_gradients.values())
    errors = {
        name: float(
            (got - plain.first_gradients[name]).norm()
            / plain.first_gradients[name].norm().clamp(min=floor)
        )
        for name, got in split.first_gradients.items()
        if name in plain.first_gradients
    }
    worst = max(errors, key=errors.__getitem__)
    print(f"The first step's gradients differ by at most {errors[worst]:.1e}, in {worst}.")
    agree &= all(error <= gradient_tolerance for error in errors.values())
    print(
        f"Check {'passed' if agree else 'FAILED'}: losses may differ by {loss_tolerance:.0e} and "
        f"gradients by {gradient_tolerance:.0e}, relative."
    )
    return agree


def use_all_cores() -> None:
    """Takes over the cores of the ranks that have finished."""
    cores = os.sched_getaffinity(os.getppid())
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
    # The threads that `weft run` gave the ranks are within any CPU quota, which the cores are not.
    allowed = torch.get_num_threads() * dist.get_world_size()
    torch.set_num_threads(min(len(cores), allowed) if "WEFT_RUN_ID" in os.environ else len(cores))


def fine_tune(arguments: argparse.Namespace) -> bool:
    arguments.device = choose_device(arguments.cpu)
    text = read_text(arguments.text)
    names = (arguments.model,) if arguments.model else DEFAULT_MODELS
    # One process would draw other dropout masks than the ranks, so a check runs without dropout.
    model, tokenizer = load_on_every_rank(names, has_dropout=not arguments.check)
    check_length(model.config, arguments.length)
    batches = make_batches(tokenizer, text, arguments)
    untrained = copy.deepcopy(model) if arguments.check and dist.get_rank() == 0 else None

    run = train_across_ranks(model.to(arguments.device), batches, arguments)
    if arguments.output and dist.get_rank() == 0:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
    if untrained is None:
        return True
    del model
    use_all_cores()
    plain = train_alone(untrained.to(arguments.device), batches, arguments)
    return compare(run, plain, *TOLERANCES[arguments.dtype])


def main() -> int:
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)  # for weights that a checkpoint lacks, which all ranks must share
    if "RANK" in os.environ:
        dist.init_process_group("weft")
    else:
        dist.init_process_group("weft", store=HashStore(), rank=0, world_size=1)
    try:
        return 0 if fine_tune(arguments) else 1
    except UsageError as error:
        if dist.get_rank() == 0:
            print(f"train.py: {error}", file=sys.stderr)
        # Ranks that left first would have rank 0 stopped before it has said why.
        with contextlib.suppress(weft.Error):
            dist.barrier()
        return 2
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
