"""Fine-tunes a language model under Trainer, with each sequence split across the ranks.

weft run -n 2 python examples/train.py

It trains on the machine's GPUs or NPUs if there are any, and else on the CPU.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import weft.hf

DOCS = Path(__file__).resolve().parent.parent / "docs"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, help="a UTF-8 file (weft's manual)")
    add("--length", type=positive, default=1024, help="tokens a sequence (1024)")
    add("--steps", type=positive, default=10, help="of one sequence each (10)")
    add("--documents", nargs="?", const="\n\n", metavar="SEPARATOR", help="keep paragraphs apart")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--memory-budget", metavar="SIZE", help="for a rank's step, such as 1GiB or auto")
    add("--swap-to", metavar="PLACE", help="'host' or a folder, to save more memory")
    add("--cpu", action="store_true", help="train on the CPU, even beside a device")
    add("--lr", type=float, default=5e-5, help="AdamW's first learning rate (5e-5)")
    add("--output", type=Path, help="a folder to save the trained model in")
    add("--check", action="store_true", help="also train in plain PyTorch, and compare")
    return parser.parse_args()


def load_rows(tokenizer: Any, options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """The sequences to train on, and the end of the text, which is held out."""
    paths = [options.text] if options.text else sorted(DOCS.glob("*.md"))
    text = "".join(path.read_text(encoding="utf-8-sig") for path in paths)
    separator = options.documents
    texts = [text] if separator is None else [each + separator for each in text.split(separator)]
    documents = tokenizer(texts, verbose=False)["input_ids"]
    tokens = [(token, position) for each in documents for position, token in enumerate(each)]
    if len(tokens) < max(options.length, 4):
        raise ValueError(
            f"the text has {len(tokens)} tokens, too few for --length {options.length}"
        )

    def row(part: list[tuple[int, int]]) -> dict[str, torch.Tensor]:
        ids, positions = torch.tensor(part).T
        positions = positions.minimum(torch.arange(len(ids)))  # a document starts where they are 0
        labels = ids.masked_fill(positions == 0, -100)
        return {"input_ids": ids, "position_ids": positions, "labels": labels}

    end = len(tokens) - max(2, min(options.length, len(tokens) // 10))
    starts = range(0, max(1, end - options.length + 1), options.length)
    return [row(tokens[at:end][: options.length]) for at in starts], [row(tokens[end:])]


def fine_tune(options: argparse.Namespace, folder: str) -> bool:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    most = getattr(model.config, "max_position_embeddings", None) or options.length
    if not 2 <= options.length <= most:
        raise ValueError(f"--length is {options.length}, but this model takes 2 to {most} tokens")
    rows, held_out = load_rows(tokenizer, options)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=options.steps,
        learning_rate=options.lr,
        bf16=options.dtype == "bfloat16",
        fp16=options.dtype == "float16",
        use_cpu=options.cpu or not torch.accelerator.is_available(),
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=held_out)
    weft.hf.parallelize(trainer, memory_budget=options.memory_budget, swap_to=options.swap_to)
    if options.check:
        import train_check

        trainer.add_callback(check := train_check.Check(trainer, options.dtype))

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]

    if not trainer.is_world_process_zero():
        return True
    if options.memory_budget:
        print(weft.hf.memory_policy(trainer))
    print(f"Trained on {arguments.world_size} ranks ({arguments.device.type}).")
    print(f"Held-out loss: {before:.4f} before, {after:.4f} after")
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
    return not options.check or check.agrees_with_plain_pytorch()


def main() -> int:
    options = parse_options()
    if 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        # NCCL refuses two ranks on one GPU, unless they pose as hosts of their own.
        os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_NET="Socket")
    if "RANK" in os.environ:
        dist.init_process_group("weft")  # optional: the Trainer would take Gloo or NCCL
    try:
        with tempfile.TemporaryDirectory() as folder:
            return 0 if fine_tune(options, folder) else 1
    except (OSError, ValueError) as error:
        print(f"train.py: {error}", file=sys.stderr)
        return 2
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
