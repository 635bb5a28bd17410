"""Trains a mixture of experts whose experts are spread over the ranks, beside one process's copy.

weft run -n 4 python examples/expert_parallel.py
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import gelu, mse_loss

import weft.torch

EXPERTS, CHOICES, WIDTH, HIDDEN, TOKENS, STEPS = 6, 2, 32, 64, 250, 30


class Mixture(nn.Module):
    """As one process runs it: every expert on every token, of which the router's choices count."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / HIDDEN**0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        weights, ids = self.router(x).softmax(-1).topk(CHOICES)
        return self.mix(x, ids, weights)

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        results = gelu(x @ self.up) @ self.down
        return (results[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


class ParallelMixture(Mixture):
    """Each rank holds some experts, and has tokens of its own."""

    def __init__(self, whole: Mixture) -> None:
        super().__init__()
        self.load_state_dict(whole.state_dict())
        self.ep = weft.torch.ExpertParallel(EXPERTS)
        self.up = nn.Parameter(whole.up[self.ep.local_experts])
        self.down = nn.Parameter(whole.down[self.ep.local_experts])

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows, counts, route = self.ep.dispatch(x, ids)
        if len(counts) > 0:  # there may be more ranks than experts
            ends = counts.cumsum(0)
            [hidden] = weft.torch.grouped_matmul(rows, self.up, group_list=ends, split_item=3)
            [rows] = weft.torch.grouped_matmul(
                gelu(hidden), self.down, group_list=ends, split_item=3
            )
        return self.ep.combine(rows, route, weights)

    def reduce_gradients(self) -> None:
        """An expert's gradient already comes from all ranks' tokens."""
        for parameter in (*self.embed.parameters(), *self.router.parameters()):
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad)


def main() -> None:
    dist.init_process_group("weft")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    whole, teacher = Mixture(), torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    split = ParallelMixture(whole)
    optimizer = torch.optim.SGD([*whole.parameters(), *split.parameters()], lr=0.1)

    for step in range(1, STEPS + 1):
        tokens = torch.randn(TOKENS, WIDTH)
        own = tokens.tensor_split(size)[rank]
        expected = mse_loss(whole(tokens), (tokens @ teacher).tanh(), reduction="sum") / TOKENS
        share = mse_loss(split(own), (own @ teacher).tanh(), reduction="sum") / TOKENS
        optimizer.zero_grad()
        (expected + share).backward()
        split.reduce_gradients()
        optimizer.step()
        dist.all_reduce(loss := share.detach())
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=0)
        if rank == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: the loss is {loss:.4f}, and in one process {expected:.4f}")

    experts = split.ep.local_experts
    wanted = whole.state_dict() | {"up": whole.up[experts], "down": whole.down[experts]}
    torch.testing.assert_close(split.state_dict(), wanted, rtol=1e-4, atol=1e-5)
    print(f"rank {rank}, with the experts {list(experts)}: the weights match one process\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
