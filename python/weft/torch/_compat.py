"""All that differs between the releases of PyTorch. The rest of weft is written for the newest.

The largest difference is that before 2.14 Python cannot subclass `Backend`, so PyTorch's C++ cannot
hold weft's. There `Backend` is a plain class, and `ProcessGroup` does in Python what the C++ does
later: it keeps the back end, passes calls on to it, and makes groups out of it.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from weft._errors import InvalidArgumentError
from weft.torch._support import never_compile, torch_is_before, wrap_in_place

_IS_2_10 = torch_is_before("2.11")
_HOLDS_PYTHON_BACKENDS = not torch_is_before("2.14")

# The names that ProcessGroup's methods had before 2.13.
_OLD_NAMES = {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}
# The old names that a subclass must define too, since C++ does not forward them to the new ones.
ALIASES = {
    name: old_name
    for name, old_name in _OLD_NAMES.items()
    if torch_is_before("2.14" if old_name.startswith("_") else "2.13")
}

# Hooks run in the C++ that calls a back end, so they need a back end that C++ can hold.
HOOK_CLASSES = (c10d.NanCheckHook, c10d.FlightRecorderHook) if _HOLDS_PYTHON_BACKENDS else ()
HOOK_TIMES = ("pre", "post") if _HOLDS_PYTHON_BACKENDS else ()


def _needs(release: str, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} needs PyTorch {release} or later, but this is {torch.__version__}"
    )


def factor_of(op: Any) -> Any:
    """The factor of a PREMUL_SUM. Older releases expose it only to pickle."""
    return op.factor if hasattr(op, "factor") else op.__getstate__()[1]


def check_may_mix(backends: dict[str, str]) -> None:
    if not _HOLDS_PYTHON_BACKENDS:
        mix = ",".join(f"{device}:{name}" for device, name in backends.items())
        raise _needs("2.14", f'init_process_group: weft beside another back end, as in "{mix}",')


def check_may_sit_out_split(rank: int, ranks: Sequence[int]) -> None:
    """Before 2.16, PyTorch's own process group crashes when its back end gives no child."""
    if torch_is_before("2.16"):
        raise _needs(
            "2.16", f"split_group: splitting {ranks} off a mixed or shrunk group on rank {rank}"
        )


def wants_reconfigure(given: Any) -> bool:
    """From what PyTorch gives the creator of a back end."""
    return bool(getattr(given, "enable_reconfigure", False))


def fsdp_parameter_groups(state: Any) -> list[Any] | None:
    """None unless `state` is one of FSDP2's. Before 2.12 that has at most one group."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    if hasattr(state, "_fsdp_param_group"):
        return [state._fsdp_param_group] if state._fsdp_param_group else []
    return None


def bound(function: Any, instance: object) -> Callable[..., Any]:
    """Binds `function` to `instance`. Older compilers cannot trace the making of a bound method."""
    if torch.compiler.is_compiling():
        return functools.partial(function, instance)
    method: Callable[..., Any] = function.__get__(instance)
    return method


def traceable(function: Any) -> Any:
    """For a TorchFunctionMode to call. There older compilers cannot trace `Tensor.unflatten`."""
    is_opaque = function is torch.Tensor.unflatten and torch.compiler.is_compiling()
    return torch.unflatten if is_opaque else function


def at_least_zero(size: Any) -> Any:
    """2.10's compiler fails on the maximum of a bare symbol and a number."""
    return torch.sym_max(size + 1, 1) - 1 if _IS_2_10 else torch.sym_max(size, 0)


# ---- Before 2.11: `replicate` does not say that its DDP is running
#
# Context parallelism would then miss that DDP, which would average gradients that must be summed.


def _enter_replicate(original: Callable[..., Any], state: Any, *args: Any) -> Any:
    inputs = original(state, *args)
    DistributedDataParallel._active_ddp_module = state._ddp
    return inputs


def _leave_replicate(original: Callable[..., Any], *args: Any) -> Any:
    DistributedDataParallel._active_ddp_module = None
    return original(*args)


if _IS_2_10:
    from torch.distributed._composable.replicate import _ReplicateState

    wrap_in_place(_ReplicateState.forward_pre_hook, _enter_replicate)
    wrap_in_place(_ReplicateState.forward_post_hook, _leave_replicate)


# ---- From 2.14: PyTorch's classes


class _HeldBackend(c10d.Backend):
    supports_window = False  # in 2.14 the inherited property calls itself without end


class _HoldingGroup(dist.ProcessGroup):
    _backend: Any

    if torch_is_before("2.16"):

        def gather_single(self, *args: Any, **kwargs: Any) -> Any:
            """PyTorch keeps this call from a Python back end."""
            return self._backend.gather_single(*args, **kwargs)

        def split_group(self, ranks: list[int], *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            return super().split_group(ranks, *args, **kwargs) if self.rank() in ranks else None


# ---- Before 2.14: replacements for those classes


class _PlainBackend:
    """What `torch.distributed` asks of every back end, and C++ would answer."""

    Options = c10d.Backend.Options
    supports_time_estimate = False

    def __init__(self, _rank: int, _size: int) -> None:
        pass

    def name(self) -> str:
        return str(self.getBackendName())  # type: ignore[attr-defined]

    def eager_connect_single_device(self, _device: torch.device) -> None:
        """weft has connected as it made the group."""

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero."""

    def _set_group_uid(self, _name: str) -> None:
        pass


class _PlainGroup(dist.ProcessGroup):
    """A subclass sets `_backend`, and is made from a store, a back end and types of devices."""

    _backend: Any

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)  # the constructor that takes a store refuses a subclass
        self._store, self._name, self._description = store, "", ""

    def get_group_store(self) -> Any:
        return self._store

    def _register_backend(self, device: torch.device, kind: Any, _backend: Any = None) -> None:
        super()._register_backend(device, kind, None)
        _route_inductors_all_gather()

    def _get_backend(self, device: torch.device) -> Any:
        if all(device.type != own.type for own in self._device_types):
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self._backend

    # C++ would keep these two in its back ends.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._backend._set_group_uid(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self._backend.shutdown()

    def abort(self) -> None:
        self._backend.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._backend.set_timeout(timeout)

    def _has_hooks(self) -> bool:
        return False

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def _get_sequence_number_for_group(self) -> int:
        return int(self._backend._get_sequence_number_for_group())

    def _start_coalescing(self, _device: torch.device) -> None:
        self._backend.start_coalescing()

    def _end_coalescing(self, _device: torch.device) -> Any:
        return self._backend.end_coalescing()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        opts = c10d.BarrierOptions()
        if timeout is not None:
            opts.timeout = timeout
        self._backend.monitored_barrier(opts, wait_all_ranks)

    def gather_single(self, *args: Any, **kwargs: Any) -> Any:
        return self._backend.gather_single(*args, **kwargs)

    def _child(
        self, backend: Any, store: Any, name: str, description: str, only: Any = None
    ) -> _PlainGroup:
        devices = [device.type for device in only or self._device_types]
        child = type(self)(c10d.PrefixStore(f"{name}/", store), backend, devices)  # type: ignore[arg-type]
        child.setGroupName(name)
        child.setGroupDesc(description)
        return child

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> _PlainGroup | None:
        if self.rank() not in ranks:
            return None
        settings = SimpleNamespace(
            _timeout=self._backend.timeout if timeout is None else timeout,
            is_high_priority_stream=getattr(opts, "is_high_priority_stream", False),
        )
        ranks, store = sorted(ranks), self.get_group_store().clone()
        backend = self._backend.split(store, ranks, settings)
        name = group_name or f"{self._name}:split:{ranks}"
        description = group_desc or f"{self._description}:split"
        return self._child(backend, store, name, description, device_types)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> _PlainGroup:
        rank = store.add("mergeRemoteGroup/rank", 1) - 1
        backend = self._backend.merge(store, SimpleNamespace(_timeout=timeout), rank, size)
        name = group_name or f"{self._name}:merge"
        return self._child(backend, store, name, group_desc or f"{self._description}:merge")


# ---- Before 2.14: from a call to the back end

# The back end's methods, and the operators that PyTorch's C++ makes of them.
_OPERATORS = {
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "all_to_all_single": "alltoall_base_",
    "allgather": "allgather_",
    "allgather_coalesced": "allgather_coalesced_",
    "allreduce": "allreduce_",
    "allreduce_coalesced": "allreduce_coalesced_",
    "alltoall": "alltoall_",
    "barrier": "barrier",
    "broadcast": "broadcast_",
    "gather": "gather_",
    "recv": "recv_",
    "recv_anysource": "recv_any_source_",
    "reduce": "reduce_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "scatter": "scatter_",
    "send": "send",
}
_TRANSFERS = "send", "recv", "recv_anysource"  # which take no options
_PLAIN = {torch.Tensor, torch.nn.Parameter, int}
_BELOW_ROUTING = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)


class _Dispatching(threading.local):
    op: Any = None  # the caller's ReduceOp, since an operator's does not show its factor


_dispatching = _Dispatching()


def _are_plain(arguments: Sequence[Any]) -> bool:
    for each in arguments:
        if not (type(each) in _PLAIN or (type(each) is list and _are_plain(each))):
            return False
    return True


def _is_watched() -> bool:
    """Whether anything in the dispatcher would act on a call with plain tensors."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.autograd.profiler._is_profiler_enabled
        or torch._C._are_functorch_transforms_active()
        or c10d._allow_inflight_collective_as_graph_input()
    )


def _forwarder(name: str) -> Callable[..., Any]:
    """A method that calls the back end: directly, or through the dispatcher if that is needed."""
    own_name = name if hasattr(dist.ProcessGroup, name) else _OLD_NAMES[name]
    inherited, has_options = getattr(dist.ProcessGroup, own_name), name not in _TRANSFERS

    def method(self: _PlainGroup, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        if has_options:
            is_plain = given and hasattr(given[-1], "asyncOp") and _are_plain(given[:-1])
        else:
            is_plain = _are_plain(given)
        if is_plain and kwargs.keys() <= {"opts"} and not _is_watched():
            return getattr(self._backend, name)(*given)

        _route_operators()
        ops = (getattr(each, "reduceOp", each) for each in given)
        outer = _dispatching.op
        _dispatching.op = next((op for op in ops if type(op) is dist.ReduceOp), None)
        try:
            return inherited(self, *args, **kwargs)
        finally:
            _dispatching.op = outer

    # pybind11 tells a call to the parent from a call to the override by the running code's name.
    method.__code__ = method.__code__.replace(co_name=own_name)
    return method


class _WorkHolder(dist.ProcessGroup):
    """Gets C++ to hold a Work's Python half, which it does only with what an override returns."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__(0, 1)
        self.work = work

    def barrier(self, _opts: Any) -> dist.Work:  # type: ignore[override]
        return self.work

    def boxed_work(self) -> Any:
        return dist.ProcessGroup.barrier(self, c10d.BarrierOptions()).boxed()


def _options_of(arguments: dict[str, Any]) -> SimpleNamespace:
    opts = SimpleNamespace(
        asyncOp=arguments.get("async_op", True),
        rootRank=arguments.get("root_rank", 0),
        rootTensor=arguments.get("root_tensor", 0),
        timeout=timedelta(milliseconds=arguments.get("timeout", -1)),
    )
    if "reduce_op" in arguments:
        kind = dist.ReduceOp.RedOpType(arguments["reduce_op"].op())
        if kind != dist.ReduceOp.PREMUL_SUM:
            opts.reduceOp = dist.ReduceOp(kind)
        elif _dispatching.op is not None:
            opts.reduceOp = _dispatching.op
        else:
            raise _needs("2.14", "PREMUL_SUM in a direct call of a c10d operator")
    return opts


def _kernel(name: str, operator: Any) -> Callable[..., Any]:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    group_index = list(defaults).index("process_group")
    returns_outputs = len(operator._schema.returns) == 2

    def kernel(keys: DispatchKeySet, *args: Any) -> Any:
        group = dist.ProcessGroup.unbox(args[group_index])
        if not isinstance(group, _PlainGroup) or keys.has(DispatchKey.Meta):
            return operator.redispatch(keys & _BELOW_ROUTING, *args)
        given = [] if name == "barrier" else [*args[:group_index]]
        if name in _TRANSFERS:
            given += args[group_index + 1 :]
        else:
            arguments = defaults | dict(zip(defaults, args, strict=False))
            given += [value for key, value in arguments.items() if key.endswith("split_sizes")]
            given.append(_options_of(arguments))
        # A transfer in a batch has no Work of its own.
        work = getattr(group._backend, name)(*given) or c10d.FakeWork()
        boxed = _WorkHolder(work).boxed_work()
        return (args[0], boxed) if returns_outputs else boxed

    return kernel


@functools.cache
def _route_operators() -> torch.library.Library:
    """Routes c10d's operators to weft's back end, just before PyTorch's kernels look for one.

    Other back ends' calls then pass through Python too, so this waits until a call needs it.
    """
    library = torch.library.Library("c10d", "IMPL")
    for name, operator_name in _OPERATORS.items():
        operator = getattr(torch.ops.c10d, operator_name).default
        library.impl(operator, _kernel(name, operator), "BackendSelect", with_keyset=True)
    return library


@functools.cache
def _route_inductors_all_gather() -> torch.library.Library:
    """Inductor's all-gather calls the only ProcessGroup method that Python cannot override."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        _route_operators()
        return operator.redispatch(keys & _BELOW_ROUTING, *args, **kwargs)

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library


# ---- The functions of `torch.distributed` that take a back end for one of PyTorch's own


def _batch_isend_irecv(original: Callable[..., Any], p2p_op_list: list[dist.P2POp]) -> Any:
    """PyTorch makes no batch for a subclass. On a GPU, two ranks that send first would hang."""
    distributed_c10d._check_p2p_op_list(p2p_op_list)
    group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
    if not isinstance(group, _PlainGroup) or not group._get_backend(device).supports_coalescing:
        return original(p2p_op_list)
    group._start_coalescing(device)
    try:
        original(p2p_op_list)
    except BaseException:
        group._backend.drop_batch()
        raise
    return [group._end_coalescing(device)]


def _monitored_barrier(
    original: Callable[..., Any],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> None:
    """PyTorch allows it only on Gloo."""
    if isinstance(own := group or dist.group.WORLD, _PlainGroup):
        own.monitored_barrier(timeout, wait_all_ranks)
    else:
        original(group, timeout, wait_all_ranks)


def _set_pg_timeout(original: Callable[..., Any], timeout: timedelta, group: Any = None) -> None:
    """PyTorch would only warn, and keep the old one."""
    if isinstance(own := group or dist.group.WORLD, _PlainGroup):
        own.set_timeout(timeout)
    else:
        original(timeout, group)


def _refuse_symmetric_memory(name: str) -> None:
    """Its C++ would crash on the store of a `_PlainGroup`, which only Python has."""
    original = getattr(c10d._SymmetricMemory, name)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        texts = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
        for group, group_name in distributed_c10d._world.pg_names.items():
            if isinstance(group, _PlainGroup) and group_name in texts:
                raise _needs("2.14", "PyTorch's symmetric memory in a group on weft")
        return original(*args, **kwargs)

    setattr(c10d._SymmetricMemory, name, staticmethod(guarded))


def _create_shrunk_process_group(
    group_class: Any, original: Callable[..., Any], backend: Any, ranks: list[int], *args: Any
) -> Any:
    if not isinstance(backend, _PlainBackend):
        return original(backend, ranks, *args)
    # PyTorch names the group and finds its store. It only cannot put the back end into it.
    stub = c10d.FakeProcessGroup._create_internal(backend.rank(), backend.size())  # type: ignore[attr-defined]
    plain = original(stub, ranks, *args)
    config = distributed_c10d._world.pg_backend_config.pop(plain)
    devices = distributed_c10d.BackendConfig(config).get_device_backend_map()
    group = group_class(plain.get_group_store(), backend, devices)
    group._set_group_name(plain.group_name)
    group._set_group_desc(plain.group_desc)
    group.bound_device_id = plain.bound_device_id
    return group


def _get_split_source(original: Callable[..., Any], group: dist.ProcessGroup) -> Any:
    """`new_group(backend="nccl")` would take weft's back end for a communicator to split."""
    source = original(group)
    return None if isinstance(source, Backend) else source


def register_backend(
    name: str, create: Callable[..., Any], devices: list[str], group_class: type
) -> None:
    if torch_is_before("2.15"):
        wrap_in_place(distributed_c10d._get_split_source, _get_split_source)
    if _HOLDS_PYTHON_BACKENDS:
        # A mixed group keeps one back end of each type, and every other plug-in is CUSTOM.
        own_type = dist.ProcessGroup.BackendType.UNDEFINED
        dist.Backend.register_backend(name, create, True, devices, _backend_type=own_type)
        return
    dist.Backend.register_backend(name, create, True, devices)
    if dist.batch_isend_irecv.__module__ == distributed_c10d.__name__:  # torch_npu's makes a batch
        wrap_in_place(dist.batch_isend_irecv, _batch_isend_irecv)
    wrap_in_place(dist.monitored_barrier, _monitored_barrier)
    wrap_in_place(distributed_c10d._set_pg_timeout, _set_pg_timeout)
    _refuse_symmetric_memory("rendezvous")
    _refuse_symmetric_memory("empty_strided_p2p")
    shrunk = functools.partial(_create_shrunk_process_group, group_class)
    wrap_in_place(distributed_c10d._create_shrunk_process_group, shrunk)


if TYPE_CHECKING or _HOLDS_PYTHON_BACKENDS:
    Backend = _HeldBackend
    ProcessGroup = _HoldingGroup
else:
    Backend = _PlainBackend
    ProcessGroup = _PlainGroup
    for _name in _OPERATORS:
        setattr(ProcessGroup, _name, _forwarder(_name))
never_compile(ProcessGroup, _WorkHolder)
