"""Continues a long text, with the prompt and its cache split across the ranks.

weft run -n 2 python examples/generate.py --check
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import weft.hf

MANUAL = Path(__file__).parents[1] / "docs" / "architecture.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=MANUAL, help="a UTF-8 file")
    parser.add_argument("--length", type=int, default=4000, help="the prompt's tokens, at most")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--check", action="store_true", help="compare with plain transformers")
    arguments = parser.parse_args()

    dist.init_process_group("weft")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text("utf-8-sig")
    prompt = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.length)
    settings = {"max_new_tokens": arguments.new_tokens, "do_sample": False}

    start, length = time.perf_counter(), prompt["input_ids"].shape[1]
    output = weft.hf.generate(model, **prompt, **settings, return_dict_in_generate=True)
    seconds, cache = time.perf_counter() - start, output[-1]
    share = f"{len(cache.layers[0].positions)} keys in {cache.nbytes / 2**20:.0f} MiB"
    print(f"rank {dist.get_rank()} holds {share}\n", end="", flush=True)
    if dist.get_rank() == 0:
        new = tokenizer.decode(output.sequences[0, length:])
        print(f"After {length} tokens, in {seconds:.1f} s: {new!r}")
        if arguments.check:
            torch.testing.assert_close(output.sequences, model.generate(**prompt, **settings))
            print("Check passed: plain transformers gives the same tokens")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
