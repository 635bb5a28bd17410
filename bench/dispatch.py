"""Dispatch and combine against the usual PyTorch code:  weft run -n 2 python bench/dispatch.py"""

from __future__ import annotations

import functools
from statistics import median

import torch
import torch.distributed as dist
from timing import median_ratio, print_heading, print_row, rounds_of, start_with_gloo
from torch import Tensor

import weft.torch

TOKENS, WIDTH, EXPERTS, CHOICES, ROUNDS = 4096, 2048, 8, 2, 11


def usual(group: dist.ProcessGroup, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sorts by expert, exchanges the counts and the rows, sorts again, and undoes all of that."""
    order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=EXPERTS)
    dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
    sent, received = (each.view(group.size(), -1).sum(1).tolist() for each in (counts, arriving))
    arrived = x.new_empty(sum(received), WIDTH)
    dist.all_to_all_single(arrived, x[order // CHOICES], received, sent, group=group)
    experts = (torch.arange(EXPERTS) % (EXPERTS // group.size())).repeat_interleave(arriving)
    by_expert = experts.argsort(stable=True)
    rows = arrived[by_expert]

    returned = x.new_empty(sum(sent), WIDTH)
    dist.all_to_all_single(returned, rows[by_expert.argsort()], sent, received, group=group)
    returned *= weights.flatten()[order, None]
    return torch.zeros_like(x).index_add_(0, order // CHOICES, returned)


def with_weft(ep: weft.torch.ExpertParallel, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    rows, _, route = ep.dispatch(x, ids)
    return ep.combine(rows, route, weights)


def main() -> None:
    groups = start_with_gloo()
    ep = weft.torch.ExpertParallel(EXPERTS, groups["weft"])
    torch.manual_seed(dist.get_rank())
    print_heading("Type", "Tokens a rank", "weft (ms)", "The usual code on weft", "On Gloo")
    for dtype, tokens in (torch.float32, TOKENS), (torch.bfloat16, TOKENS), (torch.float32, 16):
        weights, ids = torch.randn(tokens, EXPERTS).softmax(1).topk(CHOICES)
        inputs = torch.randn(tokens, WIDTH, dtype=dtype), ids, weights.to(dtype)
        rivals = {name: functools.partial(usual, group, *inputs) for name, group in groups.items()}
        rivals["own"] = functools.partial(with_weft, ep, *inputs)
        for rival in rivals.values():
            torch.testing.assert_close(rival(), rivals["own"](), rtol=0.02, atol=0.01)
        rounds = rounds_of(rivals, ROUNDS)
        ratios = (f"{median_ratio(rounds, name, 'own'):.1f}x" for name in groups)
        milliseconds = median(each["own"] for each in rounds) * 1e3
        print_row(str(dtype)[6:], f"{tokens:,}", f"{milliseconds:.3g}", *ratios)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
