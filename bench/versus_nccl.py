"""weft beside PyTorch's NCCL back end, in the same processes.

weft run -n GPUS python bench/versus_nccl.py [host] [bandwidth]

With fewer GPUs than ranks the ranks share them, and only the host's times mean anything.
"""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from timing import chosen_parts, print_heading, print_row
from torch import Tensor

import weft.torch

MOST_EXTRA_SECONDS = 15e-6  # on the host, for a small collective
MOST_RATIO = 1.05  # from 1 MiB up
IS_MOCK = "WEFT_TEST_MOCK" in os.environ

Groups = Mapping[str, Any]


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"\n{text}\n", flush=True)


def gpus_are_shared() -> bool:
    return torch.cuda.device_count() < dist.get_world_size()


def start() -> Groups:
    dist.init_process_group("weft")
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # NCCL refuses two ranks on one GPU of one host, so such ranks pose as hosts of their own.
    if gpus_are_shared():
        os.environ.update(NCCL_HOSTID=f"rank-{dist.get_rank()}", NCCL_NET="Socket")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    if IS_MOCK:  # which lets one thread at a time use a communicator, and so no watchdog
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    return {"NCCL": dist.new_group(backend="nccl"), "weft": dist.group.WORLD}


def time_burst(run: Callable[[], object], calls: int) -> Tensor:
    """Seconds a call on the slowest rank: until the host has made them, and until they end."""
    group = weft.torch.weft_group()
    group.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        run()
    made = time.perf_counter()
    torch.cuda.synchronize()
    group.all_reduce(seconds := torch.tensor([made - began, time.perf_counter() - began]), op="max")
    return seconds / calls


def time_interleaved(
    call: Callable[..., object], groups: Groups, calls: int, seconds: float
) -> tuple[list[float], list[float]]:
    """The groups' median times on the host, and in all. They alternate for about `seconds`."""
    rivals = [functools.partial(call, group=group) for group in groups.values()]
    calls, seconds = (2, 0.0) if IS_MOCK else (calls, seconds)
    for run in rivals:  # NCCL connects on first use
        time_burst(run, 2)
    rounds: list[Tensor] = []
    while len(rounds) < 3 or (seconds > 0 and len(rounds) < 101):
        rounds.append(torch.stack([time_burst(run, calls) for run in rivals]))
        seconds -= calls * float(rounds[-1][:, 1].sum())
    on_host, in_all = torch.stack(rounds).median(0).values.T.tolist()
    return on_host, in_all


def report_target(figure: str, is_met: bool, target: str) -> None:
    outcome = f"{figure}, which {'meets' if is_met else 'misses'} the target of {target}."
    say(f"Verdict: {'the mock measured nothing.' if IS_MOCK else outcome}")


def host(groups: Groups) -> None:
    """A burst is short, so that no queue fills and the host never waits for the GPU."""
    data = torch.zeros(256, device="cuda")

    def then_wait(group: Any) -> None:
        work = dist.all_reduce(data, group=group, async_op=True)
        assert work is not None
        work.wait()

    blocking = os.environ.get("NCCL_COMM_BLOCKING", "unset")
    say(f"The host's time for an all-reduce of 1 KiB, with NCCL_COMM_BLOCKING {blocking}")
    print_heading("Call", *(f"{name}, µs" for name in groups), "Extra, µs")
    extras = []
    for name, call in (("blocking", functools.partial(dist.all_reduce, data)), ("wait", then_wait)):
        (nccl, ours), _ = time_interleaved(call, groups, 16, 3)
        extras.append(ours - nccl)
        print_row(name, *(f"{1e6 * each:.1f}" for each in (nccl, ours, ours - nccl)))
    report_target(
        f"with NCCL_COMM_BLOCKING {blocking}, the host takes {1e6 * max(extras):.1f} µs more",
        max(extras) <= MOST_EXTRA_SECONDS,
        f"{1e6 * MOST_EXTRA_SECONDS:.0f} µs",
    )


def collectives_of(mebibytes: int) -> dict[str, Callable[..., object]]:
    count = (mebibytes << 18) // dist.get_world_size()
    block = torch.zeros(count, device="cuda")
    whole, other = torch.zeros(2, count * dist.get_world_size(), device="cuda")
    return {
        "all_reduce": functools.partial(dist.all_reduce, whole),
        "all_gather": functools.partial(dist.all_gather_into_tensor, whole, block),
        "reduce_scatter": functools.partial(dist.reduce_scatter_tensor, block, whole),
        "all_to_all": functools.partial(dist.all_to_all_single, other, whole),
    }


def bandwidth(groups: Groups) -> None:
    is_shared = gpus_are_shared()
    say("Collectives of float32, from the first call to the end of the last")
    print_heading("Call", "MiB", *(f"{name}, µs" for name in groups), "Ratio")
    ratios = []
    for mebibytes in (1,) if IS_MOCK else (1, 8) if is_shared else (1, 4, 16, 64, 256):
        for name, call in collectives_of(mebibytes).items():
            _, (nccl, ours) = time_interleaved(call, groups, 2 if is_shared else 50, 0.5)
            ratios.append(ours / nccl)
            print_row(
                name, mebibytes, f"{1e6 * nccl:.0f}", f"{1e6 * ours:.0f}", f"{ours / nccl:.2f}"
            )
    if is_shared and not IS_MOCK:
        say("Verdict: bandwidth means nothing here, since the ranks take turns on one GPU.")
    else:
        figure = f"the worst ratio is {max(ratios):.3f} (median {statistics.median(ratios):.3f})"
        report_target(figure, max(ratios) <= MOST_RATIO, f"{MOST_RATIO}")


def main() -> None:
    parts = {"host": host, "bandwidth": bandwidth}
    chosen, groups = chosen_parts(parts), start()
    version = ".".join(map(str, weft.nccl_version()))
    say(
        f"{dist.get_world_size()} ranks on {min(torch.cuda.device_count(), dist.get_world_size())} "
        f"of {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL {version}"
    )
    for name in chosen:
        parts[name](groups)
    dist.barrier()  # NCCL's back end would miss rank 0's store
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
