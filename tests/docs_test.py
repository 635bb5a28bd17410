"""Runs the Python in the docs, on two ranks."""

import os
import re

import pytest
from ranks import ROOT, run_ranks

EXAMPLES = {
    f"{page.name}-{index}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    def rank_main(rank):
        import torch.distributed as dist

        store, init = dist.FileStore(os.fspath(tmp_path / "store"), 2), dist.init_process_group
        dist.init_process_group = lambda backend: init(
            backend, store=store, rank=rank, world_size=2
        )
        exec(EXAMPLES[name], {})

    run_ranks(2, rank_main)
