"""A mixture-of-experts layer with each expert split across the ranks, checked against one process.

weft run -n 2 python examples/experts.py
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import gelu

import weft.torch

EXPERTS, CHOICES, WIDTH, HIDDEN, TOKENS = 8, 2, 64, 250, 100


class Experts(nn.Module):
    """The layer as one process runs it."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5)
        self.bias = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        shares, experts = self.router(tokens).softmax(-1).topk(CHOICES)
        order = experts.flatten().argsort(stable=True)
        counts = experts.flatten().bincount(minlength=EXPERTS)
        results = self.run_experts(tokens[order // CHOICES], counts)
        weighted = results * shares.flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, order // CHOICES, weighted)

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        each = zip(rows.split(counts.tolist()), self.up, self.down, self.bias, strict=True)
        return torch.cat([gelu(x @ up) @ down + bias for x, up, down, bias in each])


def own_part(tensor: Tensor, dim: int) -> Tensor:
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]


def sum_over_ranks(grad: Tensor) -> Tensor:
    total = grad.clone()
    dist.all_reduce(total)
    return total


class ParallelExperts(Experts):
    """Each rank holds some of every expert's hidden units."""

    def __init__(self, whole: Experts) -> None:
        super().__init__()
        self.load_state_dict(whole.state_dict())
        self.up = nn.Parameter(own_part(whole.up, 2).clone())
        self.down = nn.Parameter(own_part(whole.down, 1).clone())

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        # Each rank finds only its own units' part of the rows' gradient.
        if rows.requires_grad:
            rows.register_hook(sum_over_ranks)
        ends = counts.cumsum(0)
        [hidden] = weft.torch.grouped_matmul(rows, self.up, group_list=ends, split_item=3)
        [results] = weft.torch.grouped_matmul_all_reduce(
            gelu(hidden), self.down, bias=self.bias, group_list=ends, split_item=3
        )
        return results


def step(layer: Experts, tokens: Tensor) -> dict[str, Tensor]:
    """The output and all gradients."""
    inputs = {"tokens": tokens.clone().requires_grad_(), **dict(layer.named_parameters())}
    output = layer(inputs["tokens"])
    grads = torch.autograd.grad(output.square().sum() / TOKENS, list(inputs.values()))
    return {"output": output.detach(), **dict(zip(inputs, grads, strict=True))}


def main() -> None:
    dist.init_process_group("weft")
    torch.manual_seed(0)
    whole, tokens = Experts(), torch.randn(TOKENS, WIDTH)

    expected = step(whole, tokens)
    expected.update(up=own_part(expected["up"], 2), down=own_part(expected["down"], 1))
    found = step(ParallelExperts(whole), tokens)
    torch.testing.assert_close(found, expected)
    error = max(float((found[name] - expected[name]).abs().max()) for name in found)
    print(f"rank {dist.get_rank()}: output and gradients match one process, within {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
