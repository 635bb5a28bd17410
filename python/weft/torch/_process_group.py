"""Registering the back end, and the process group around it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

import weft
from weft.torch._backend import NAME, WeftBackend
from weft.torch._call import made
from weft.torch._shortcuts import SHORTCUTS


@dataclass
class Options:
    """For `pg_options` of `init_process_group` and `new_group`."""

    is_high_priority_stream: bool = False


class WeftProcessGroup(dist.ProcessGroup):
    """Gives callers the back end's own Work. PyTorch's wrapper lacks its result and its sender."""

    def __init__(self, store: Store, backend: WeftBackend, devices: Iterable[str]) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        # Hooks run in the dispatcher, which a shortcut passes by.
        self._has_call_hooks = os.environ.get("TORCH_DIST_NAN_CHECK", "0") != "0"
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in devices:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)

    # Most calls ask for these, and the inherited ones take 2 us each to find no override.
    def rank(self) -> int:
        return self._backend.group.rank

    def size(self) -> int:
        return self._backend.group.size

    def getBackendName(self) -> str:
        return NAME

    def register_pre_hook(self, hook_id: int, hook: Any) -> None:
        self._has_call_hooks = True
        super().register_pre_hook(hook_id, hook)

    def register_post_hook(self, hook_id: int, hook: Any) -> None:
        self._has_call_hooks = True
        super().register_post_hook(hook_id, hook)


def _override(name: str) -> Callable[..., Any]:
    inherited = getattr(dist.ProcessGroup, name)
    shortcut = SHORTCUTS.get(name)
    modes, profiling = torch._C._len_torch_dispatch_stack, torch._C._autograd._profiler_enabled

    def method(self: WeftProcessGroup, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        blocking = given and getattr(given[-1], "asyncOp", True) is False
        unobserved = not (self._has_call_hooks or modes() or profiling())
        if (
            shortcut
            and blocking
            and unobserved
            and kwargs.keys() <= {"opts"}
            and shortcut(self._backend.group, *given)
        ):
            return None
        outer = made.works
        works = made.works = []
        try:
            wrapped = inherited(self, *args, **kwargs)
        finally:
            made.works = outer
        return works[-1] if works else wrapped

    # pybind11 tells a call to the parent from a call to the override by the running code's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


for _name in (
    "_end_coalescing",
    "all_gather_single",
    "all_gather_single_coalesced",
    "all_to_all_single",
    "allgather",
    "allgather_coalesced",
    "allreduce",
    "allreduce_coalesced",
    "alltoall",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "recv_anysource",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "scatter",
    "send",
):
    setattr(WeftProcessGroup, _name, _override(_name))


def join(
    store: Store, rank: int, size: int, timeout: timedelta, high_priority: bool = False
) -> weft.Group:
    """The weft.Group of the ranks that share `store`."""
    return weft.Group(
        rank,
        size,
        store=lambda key, value: store.compare_set(key, "", value).decode(),
        timeout=timeout.total_seconds(),
        high_priority=high_priority,
    )


def _devices_of_new_group() -> tuple[dict[str, str], torch.device | None]:
    """Each device's back end, and `device_id`. PyTorch tells a creator neither."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    known = frame.f_locals if frame else {}
    config = known.get("backend_config")
    return config.get_device_backend_map() if config else {}, known.get("device_id")


# A group that PyTorch wraps holds only the C++ half of its back end. These are the Python halves.
_bare_backends: list[WeftBackend] = []


def _create(given: Any, options: Any) -> dist.ProcessGroup | WeftBackend:
    high_priority = getattr(options, "is_high_priority_stream", False)
    group = join(given.store, given.group_rank, given.group_size, given.timeout, high_priority)
    backend = WeftBackend(group, given.timeout)
    backends, bound = _devices_of_new_group()
    if bound is not None and bound.type == "cuda" and backends.get("cuda") == NAME:
        group.connect_gpu(bound.index)
    if set(backends.values()) == {NAME}:
        process_group = WeftProcessGroup(given.store, backend, backends)
        process_group.bound_device_id = bound
        return process_group
    # A process group would take the place of the one that gets the other devices' back ends.
    _bare_backends[:] = [each for each in _bare_backends if not each.group.closed] + [backend]
    return backend


def register_backend() -> None:
    """Makes `init_process_group("weft")` work. PyTorch calls it by itself, as an entry point."""
    if NAME.upper() not in dist.Backend._plugins:
        # Asking whether there is a GPU would start CUDA, after which a process cannot fork.
        devices = ["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"]
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
