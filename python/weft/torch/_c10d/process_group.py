"""Registering the back end, and the process group around it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

import weft
from weft._streams import HOST
from weft.torch import _compat, _device
from weft.torch._c10d.backend import WeftBackend, backend_of
from weft.torch._c10d.dispatch import Dispatch, current, is_intercepted, why_undispatched
from weft.torch._c10d.fast_path import FAST_PATHS, DirectWork, Result
from weft.torch._c10d.hooks import watch_hooks
from weft.torch._c10d.lazy_views import register_kernels
from weft.torch._c10d.lifecycle import NAME, create_group, keep_alive
from weft.torch._c10d.teardown import watch_teardown
from weft.torch._c10d.work import NO_TIMEOUT, TorchWork
from weft.torch._support import never_compile, wrap_in_place


class WeftProcessGroup(_compat.ProcessGroup):
    """Adds three things to ProcessGroup: fast paths, the back end's own Work, and an error on every
    rank when a call fails in one rank's dispatcher."""

    _backend: WeftBackend

    def __init__(self, store: Store, backend: WeftBackend, devices: Iterable[str]) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        backend.enter_process_group(store)
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in devices:
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, backend)

    # Most calls ask for the rank and size, and the inherited methods take 2 us to find no override.
    def rank(self) -> int:
        return self._backend.rank_and_size[0]

    def size(self) -> int:
        return self._backend.rank_and_size[1]

    getRank, getSize = rank, size  # as C++ asks

    def getBackendName(self) -> str:
        return NAME

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self._backend._add_ephemeral_timeout(timeout)

    # PyTorch's type stub has another name for `ranks` than its binding.
    def split_group(self, ranks: list[int], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        child = super().split_group(ranks, *args, **kwargs)
        # A post-hook has seen that child and may have attached hooks to it, so the child must stay.
        return child if child is None or self._backend.has_post_hook() else _adopted(child)

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> Any:
        return _adopted(super().merge_remote_group(*args, **kwargs))


def _adopted(plain: dist.ProcessGroup) -> WeftProcessGroup:
    """Replaces a process group that PyTorch's C++ has made around a weft back end."""
    if isinstance(plain, WeftProcessGroup):
        return plain
    devices = [device.type for device in plain._device_types]
    backend = backend_of(plain, devices[0])
    assert backend is not None
    group = WeftProcessGroup(plain.get_group_store(), backend, devices)
    group._set_group_name(plain.group_name)
    group._set_group_desc(plain.group_desc)
    return group


# ProcessGroup's methods, and the collectives that they make.
_COLLECTIVES = {
    "all_gather_single": "all_gather",
    "all_gather_single_coalesced": "all_gather",
    "all_to_all_single": "all_to_all",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather",
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce",
    "alltoall": "all_to_all",
    "barrier": "barrier",
    "broadcast": "broadcast",
    "gather": "gather",
    "gather_single": "gather",
    "reduce": "reduce",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter_single_coalesced": "reduce_scatter",
    "scatter": "scatter",
}
_TRANSFERS = "send", "recv", "recv_anysource", "_end_coalescing"


def _fail(backend: WeftBackend, name: str, given: tuple[Any, ...], error: Exception | None) -> None:
    """Raises for a call that did not reach the back end, and tells the other ranks."""
    reason = error if error and backend.hooks else why_undispatched(given, error)
    if name in _COLLECTIVES:
        backend.calls += 1
        with contextlib.suppress(weft.InvalidArgumentError):
            backend.group.refuse(_COLLECTIVES[name], reason)
    raise reason


def _override(name: str) -> Callable[..., Any]:
    inherited = getattr(_compat.ProcessGroup, name)
    fast_path, arity = FAST_PATHS.get(name, (None, 0))
    is_transfer, is_barrier = name in _TRANSFERS, name == "barrier"
    modes, profiler = torch._C._len_torch_dispatch_stack, torch.autograd.profiler
    registers_work = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input

    def method(self: WeftProcessGroup, *args: Any, **kwargs: Any) -> Any:
        backend = self._backend
        given = (*args, *kwargs.values()) if kwargs else args
        if (
            fast_path
            and len(given) == arity
            and (is_transfer or getattr(given[-1], "timeout", None) == NO_TIMEOUT)
            and not (backend.hooks or modes() or profiler._is_profiler_enabled)
            and (not kwargs or (len(kwargs) == 1 and "opts" in kwargs))
            and (not is_barrier or backend.group._gpu.device == HOST)  # or it awaits the GPU
        ):
            result: Result = [] if is_transfer or given[-1].asyncOp else None
            if result is None or (
                backend._batch is None and current.coalesced is None and not registers_work()
            ):
                backend.calls += 1  # first, since a call that fails counts too
                handle = fast_path(backend.group._handle, given, result)
                if handle is None:
                    return None
                if handle is not NotImplemented:
                    return DirectWork(handle, result or [], backend.calls, backend.timeout)
                backend.calls -= 1

        outer = current.dispatch
        dispatch = current.dispatch = Dispatch(backend.group, given)
        try:
            wrapped = inherited(self, *args, **kwargs)
        except Exception as error:
            if not dispatch.reached and not is_intercepted():
                _fail(backend, name, given, error)
            raise
        finally:
            current.dispatch = outer
        if not dispatch.reached and not is_intercepted():
            _fail(backend, name, given, None)
        return dispatch.work or wrapped

    # pybind11 tells a call to the parent from a call to the override by the running code's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


for _name in (*_COLLECTIVES, *_TRANSFERS):
    setattr(WeftProcessGroup, _name, _override(_name))
for _name, _old_name in _compat.ALIASES.items():
    setattr(WeftProcessGroup, _old_name, getattr(WeftProcessGroup, _name))
never_compile(WeftProcessGroup, WeftBackend, TorchWork, DirectWork)


def job_ranks_of(global_ranks: list[int]) -> list[int]:
    """Maps ranks in the default group to the ranks that they had before any shrinking."""
    world = backend_of(dist.group.WORLD) if dist.group.WORLD else None
    return [world.job_ranks[rank] for rank in global_ranks] if world else global_ranks


def job_group() -> weft.Group | None:
    """The default group, if it is weft's. Later groups share its runtime and its secret."""
    world = backend_of(dist.group.WORLD) if dist.group.WORLD else None
    is_whole = world and not world.group.closed and world.group.size == world.size()
    return world.group if world and is_whole else None


def _devices_of_new_group() -> tuple[dict[str, str], torch.device | None]:
    """Each device's back end, and `device_id`. PyTorch passes neither to a back end's creator."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    known = frame.f_locals if frame else {}
    config = known.get("backend_config")
    return config.get_device_backend_map() if config else {}, known.get("device_id")


def _create(given: Any, options: Any) -> dist.ProcessGroup | WeftBackend:
    backends, bound = _devices_of_new_group()
    is_alone = set(backends.values()) == {NAME}
    if not is_alone:
        _compat.check_may_mix(backends)
    rank_and_size = given.group_rank, given.group_size
    job_ranks = job_ranks_of(given.global_ranks_in_group)
    if _compat.wants_reconfigure(given) and is_alone:
        group = create_group(HashStore(), 0, 1, given.timeout)
        group.abort("with enable_reconfigure, it has no members until reconfigure is called")
    else:
        group = create_group(
            given.store, *rank_and_size, given.timeout, options, job_ranks or None, job_group()
        )
        if bound is not None and bound.type in _device.TYPES and backends.get(bound.type) == NAME:
            group.connect_gpu(bound.index)
    backend = WeftBackend(
        group, given.timeout, given.global_ranks_in_group, job_ranks, rank_and_size
    )
    if not is_alone:
        # Returning a process group would replace the one that holds the other devices' back ends.
        return keep_alive(backend)
    process_group = WeftProcessGroup(given.store, backend, backends)
    process_group.bound_device_id = bound
    return process_group


def supported_devices() -> list[str]:
    accelerator = _device.accelerator()
    return ["cpu", accelerator.type] if accelerator.is_built() else ["cpu"]


def _configure(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """torch_npu may have been imported since the back end was registered."""
    dist.Backend.backend_capability[NAME] = supported_devices()
    original(*args, **kwargs)


def register_backend() -> None:
    """Makes `init_process_group("weft")` work. It is also the back end's entry point."""
    if NAME.upper() not in dist.Backend._plugins:
        _compat.register_backend(NAME, _create, supported_devices(), WeftProcessGroup)
        wrap_in_place(dist.BackendConfig.__init__, _configure)
        register_kernels()
        watch_hooks()
        watch_teardown()
