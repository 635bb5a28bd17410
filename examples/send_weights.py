"""A trainer sends its weights to a server that was started apart. Either may be restarted.

python examples/send_weights.py server &
python examples/send_weights.py trainer
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

import weft.torch

RANKS = {"trainer": 0, "server": 1}


def send(model: nn.Module, group: dist.ProcessGroup, steps: Iterator[int]) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(16, 64)).square().mean().backward()
        optimizer.step()
        dist.broadcast(torch.tensor(step), src=0, group=group)
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, src=0, group=group)
        report("sent", step, model)
        time.sleep(0.2)


def receive(model: nn.Module, group: dist.ProcessGroup) -> None:
    """Into spare tensors, so that a trainer that dies halfway leaves the model whole."""
    step, arriving = (
        torch.tensor(0),
        {k: torch.empty_like(v) for k, v in model.state_dict().items()},
    )
    while True:
        for tensor in (step, *arriving.values()):
            dist.broadcast(tensor, src=0, group=group)
        model.load_state_dict(arriving)
        report("got", int(step), model)


def report(verb: str, step: int, model: nn.Module) -> None:
    total = sum(float(each.double().sum()) for each in model.state_dict().values())
    print(f"{verb} step {step}, whose weights add up to {total:.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=RANKS)
    parser.add_argument("--address", default="tcp://127.0.0.1:29600", help="or a folder")
    arguments = parser.parse_args()
    model, steps = nn.Linear(64, 64), itertools.count()
    while True:
        try:
            group = weft.torch.join(arguments.address, RANKS[arguments.role], len(RANKS))
            try:
                if arguments.role == "trainer":
                    send(model, group, steps)
                else:
                    receive(model, group)
            finally:
                dist.destroy_process_group(group)
        except weft.PeerLostError as error:
            print(f"joining again, after: {error}", flush=True)


if __name__ == "__main__":
    main()
