"""DistributedDataParallel and FSDP2 over ranks that include those of a context group.

They average over all their ranks, where the context ranks' shares must be summed. So from a forward
pass on a shard until one on a whole sequence, FSDP2 divides by less and DDP gets scaled gradients.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakTensorKeyDictionary

import weft
from weft.torch._attention import scope
from weft.torch._compat import fsdp_parameter_groups
from weft.torch._tensors import all_gather_ints

_job_ranks: WeakKeyDictionary[weft.Group, set[int]] = WeakKeyDictionary()


def _includes(ranks: Iterable[int], group: weft.Group, name: str) -> bool:
    """Whether `ranks` include all of the group's. A collective, the first time."""
    if group not in _job_ranks:
        _job_ranks[group] = set(*all_gather_ints(group, [dist.get_rank()]))
    common = _job_ranks[group].intersection(ranks)
    if 1 < len(common) < group.size:
        group.refuse(
            "context_parallel",
            f"{name} spans {len(common)} of the {group.size} context ranks, "
            "but must span all or one",
        )
    return len(common) > 1


class _Ddp:
    """Scales the gradients of one DistributedDataParallel by `factor`."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.factor = 1
        self.has_scaled = False  # in the last backward pass
        self._ddp = weakref.ref(ddp)
        for parameter in filter(lambda each: each.requires_grad, ddp._module_parameters):
            _scalers[parameter] = self
            parameter.register_hook(unserializable_hook(functools.partial(_Ddp._scale, self)))

    def will_scale(self) -> bool:
        return self.factor > 1 and self._ddp() is not None

    def _scale(self, grad: Tensor) -> Tensor:
        self.has_scaled = self.will_scale()
        return grad * self.factor if self.has_scaled else grad

    def start(self, group: weft.Group, _ddp: nn.Module) -> None:
        self.factor = group.size

    def stop(self) -> None:
        self.factor = 1


class _Fsdp:
    """Sets the divisors of the parameter groups in one tree of FSDP2's."""

    def __init__(self) -> None:
        self._changed: WeakKeyDictionary[Any, tuple[float, bool]] = WeakKeyDictionary()

    def start(self, group: weft.Group, root: nn.Module) -> None:
        self.stop()
        for each in _parameter_groups(root):
            mesh = each.mesh_info.mesh
            # A divisor of the user's is left alone: it already stands for a sum over all ranks.
            if each.gradient_divide_factor is None and _spans(mesh, group):
                divisor = mesh.size() / group.size
                self._changed[each] = divisor, each.force_sum_reduction_for_comms
                # Otherwise FSDP2 would need PREMUL_SUM, which Gloo lacks.
                each.gradient_divide_factor, each.force_sum_reduction_for_comms = divisor, True
            _started_groups.add(each)

    def stop(self) -> None:
        for each, (divisor, forced) in self._changed.items():
            if each.gradient_divide_factor == divisor:
                each.gradient_divide_factor, each.force_sum_reduction_for_comms = None, forced
        self._changed.clear()


_wrappers: WeakKeyDictionary[nn.Module, _Ddp | _Fsdp] = WeakKeyDictionary()
_started: WeakKeyDictionary[_Ddp | _Fsdp, int] = WeakKeyDictionary()  # to the id of the group
_scalers = WeakTensorKeyDictionary()  # from a parameter to its _Ddp
_started_groups: WeakSet[Any] = WeakSet()  # FSDP2's parameter groups, ever


def _spans(mesh: Any, group: weft.Group) -> bool:
    return _includes(mesh.mesh.flatten().tolist(), group, "a parameter's device mesh")


def _fsdp_state(module: nn.Module) -> Any:
    state = _module_state_mapping[module]() if module in _module_state_mapping else None
    return None if fsdp_parameter_groups(state) is None else state


def _parameter_groups(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        yield from fsdp_parameter_groups(_fsdp_state(module)) or ()


def gathering_group(module: nn.Module) -> dist.ProcessGroup | None:
    """The most ranks that FSDP2 gathers a parameter of `module` from."""
    if not _module_state_mapping:
        return None
    groups = (
        getattr(each.mesh_info, "shard_process_group", None) for each in _parameter_groups(module)
    )
    return max(filter(None, groups), key=lambda each: each.size(), default=None)


def _before_forward(module: nn.Module, _args: object) -> None:
    """Until attention says otherwise, a forward pass outside a block is one on whole sequences."""
    if torch.compiler.is_compiling() or torch._C._current_graph_task_id() != -1:
        return
    wrapper = _wrappers.get(module) or _wrappers.get(_running_ddp() or module)
    if wrapper and torch.is_grad_enabled() and scope.entered() is None:
        _started.pop(wrapper, None)
        wrapper.stop()


def _running_ddp() -> DistributedDataParallel | None:
    ddp: DistributedDataParallel | None = DistributedDataParallel._get_active_ddp_module()
    return ddp


def _watch(module: nn.Module) -> None:
    if _before_forward not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_before_forward)


def _start(group: weft.Group, module: nn.Module) -> None:
    wrapper = _wrappers.get(module)
    if wrapper and _started.get(wrapper) == id(group):
        return
    watched = [module]
    if isinstance(module, DistributedDataParallel):
        if not _includes(dist.get_process_group_ranks(module.process_group), group, "DDP"):
            return
        watched.append(module.module)  # which a program may also call by itself
        wrapper = wrapper or _Ddp(module)
    else:
        wrapper = wrapper or _Fsdp()
    wrapper.start(group, module)
    _started[wrapper] = id(group)
    for each in watched:
        _wrappers[each] = wrapper
        _watch(each)


def _check_not_fsdp1(group: weft.Group, module: Any) -> None:
    if type(module).__name__ == "FullyShardedDataParallel":
        groups = filter(None, [module.process_group, getattr(module, "_inter_node_pg", None)])
        ranks = [rank for each in groups for rank in dist.get_process_group_ranks(each)]
        if _includes(ranks, group, "FSDP"):
            group.refuse(
                "context_parallel",
                "FullyShardedDataParallel averages over the context ranks: use fully_shard",
            )


def adopt(group: weft.Group, module: nn.Module) -> None:
    """Makes the wrappers in `module`, which is about to run on a shard, sum over `group`."""
    if group.size == 1 or not dist.is_initialized():
        return
    _check_not_fsdp1(group, module)
    if isinstance(module, DistributedDataParallel) or _fsdp_state(module):
        _start(group, module)
    elif hasattr(type(module), "set_requires_gradient_sync"):
        _watch(module)  # `replicate` hides its DDP, which attention will find running
    else:
        for child in module.children():
            adopt(group, child)


def adopt_running(group: weft.Group) -> None:
    """As `adopt`, for the wrappers that are running now. A block may lie inside such a wrapper."""
    if ddp := _running_ddp():
        adopt(group, ddp)
    for module in list(_module_state_mapping):
        state = _fsdp_state(module)
        if state and state._is_root and state._training_state.name == "FORWARD":
            adopt(group, module)


def summed_among(group: weft.Group, reached: set[Tensor]) -> list[tuple[str, nn.Parameter]]:
    """All parameters of the wrappers that sum over `group` and hold one of `reached`."""
    named: dict[nn.Parameter, str] = {}
    for module, wrapper in list(_wrappers.items()):
        if _started.get(wrapper) == id(group) and not reached.isdisjoint(module.parameters()):
            named.update((each, name) for name, each in module.named_parameters())
    return [(name, each) for each, name in named.items() if each.requires_grad]


def will_scale(parameter: Tensor) -> bool:
    return parameter in _scalers and bool(_scalers[parameter].will_scale())


def is_scaled(parameter: Tensor) -> bool:
    """Then the mean over the context ranks is the total, whether DDP has taken it yet or not."""
    return parameter in _scalers and bool(_scalers[parameter].has_scaled)


def sharded_parameters() -> dict[Tensor, Tensor]:
    """From the gathered parameters that FSDP2 puts in a graph to those that keep the gradients."""
    states = filter(None, map(_fsdp_state, list(_module_state_mapping)))
    return {
        each._unsharded_param: each.sharded_param
        for state in states
        for parameters in fsdp_parameter_groups(state) or ()
        for each in parameters.fsdp_params
        if hasattr(each, "_unsharded_param")
    }


def unsummed(group: weft.Group, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The parameters whose gradients FSDP2 has not summed over `group`."""
    summed: set[Tensor] = set()
    for module in model.modules():
        _check_not_fsdp1(group, module)
    for parameters in dict.fromkeys(_parameter_groups(model)):
        parameters.reshard()
        if not _spans(parameters.mesh_info.mesh, group):
            continue
        members = [each.sharded_param for each in parameters.fsdp_params]
        summed.update(members)
        if parameters not in _started_groups and parameters.gradient_divide_factor is None:
            # Its forward pass was in no block and held no attention, so it took the mean.
            for each in members:
                each.grad = None if each.grad is None else each.grad * group.size
            divisor = parameters.mesh_info.mesh.size() / group.size
            parameters.gradient_divide_factor = divisor
            parameters.force_sum_reduction_for_comms = True

    named = [(n, p) for n, p in model.named_parameters() if p.requires_grad and p not in summed]
    for name, parameter in named:
        if isinstance(parameter, DTensor) and _spans(parameter.device_mesh, group):
            group.refuse(
                "reduce_gradients",
                f"{name} is a DTensor over the context ranks, but only fully_shard may span those",
            )
    return named
