"""Runs the code in the docs, on two ranks."""

import os
import re
import subprocess

import pytest
from ranks import BIN, DEADLINE, ROOT, run_ranks

import weft


def examples(language):
    pages = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
    return {
        f"{page.name}-{index}": code
        for page in pages
        for index, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        )
    }


EXAMPLES, C_EXAMPLES = examples("python"), examples("c")
# What each C snippet takes for granted, and what holds after it. None: it is only compiled.
SURROUNDINGS = {
    "generate.md-0": (
        "static float q[4 * 64], k[2 * 3 * 64], v[2 * 3 * 64] = {3}, out[4 * 64];"
        "const int32_t r = weft_group_rank(group), positions[] = {r, r + 2, r + 4};",
        "status == WEFT_OK && out[0] > 0.999 && out[0] < 1.001",  # two 3s among six equal keys
    ),
    "gpus.md-0": ("int device = 0; void *cuda_stream = 0, *data = 0; size_t count = 0;", None),
    "matmul.md-0": (
        "static uint16_t x0[4 * 32] = {0x3f80}, w0[32 * 64] = {0x3f80}, bias0[64] = {0x3f80};"
        "static uint16_t y0[4 * 64], x1[6 * 32], w1[64 * 32], y1[6 * 64];",
        "status == WEFT_OK && y0[0] == 0x4040",  # 1 * 1 from each rank, and the bias: 3
    ),
    "recompute.md-0": (
        "",
        "!recompute[0] && recompute[1] && plan.peak_bytes == 450 && plan.extra_seconds == 0.004",
    ),
}


def with_a_small_model(code, rank, folder):
    """As under a launcher, with a tiny model in the place of a published one."""
    import torch
    import transformers
    from trainers import llama

    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(OMP_NUM_THREADS="1")
    llama().save_pretrained(f"model-{rank}")
    load = transformers.AutoModelForCausalLM.from_pretrained
    transformers.AutoModelForCausalLM.from_pretrained = lambda _name, **options: load(
        f"model-{rank}", **options
    )
    if "init_process_group" not in code:
        torch.distributed.init_process_group("weft")
    return code.replace("8192", "256")


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    def rank_main(rank):
        import torch.distributed as dist

        store, init = dist.FileStore(os.fspath(tmp_path / "store"), 2), dist.init_process_group
        dist.init_process_group = lambda backend: init(
            backend, store=store, rank=rank, world_size=2
        )
        code = EXAMPLES[name].replace("tcp://127.0.0.1:29600", os.fspath(tmp_path / "address"))
        if "weft.hf" in code or "from_pretrained" in code:
            code = with_a_small_model(code, rank, tmp_path)
        exec(code, {})

    run_ranks(2, rank_main)


@pytest.mark.parametrize("name", C_EXAMPLES)
def test_c_example(name, tmp_path):
    given, outcome = SURROUNDINGS[name]
    code = re.sub(r".*<<<.*", "", C_EXAMPLES[name])  # CUDA's launches are not C
    source, program, prefix = tmp_path / "example.c", tmp_path / "example", weft.__path__[0]
    source.write_text(
        "#include <weft/weft.h>\n#include <stdio.h>\n"
        "int main(void) { weft_group *group; if (weft_group_create(NULL, &group)) return 2;\n"
        f"{given}\n{code}\nreturn !({outcome or 1}); }}"
    )
    library = f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lweft"
    subprocess.check_call(
        ["cc", "-std=c11", "-Werror", f"-I{prefix}/include", source, "-o", program, *library]
    )
    if outcome:
        subprocess.run([BIN / "weft", "run", "-n", "2", program], check=True, timeout=DEADLINE)
