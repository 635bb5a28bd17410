"""Maps PyTorch's groups to weft.Groups, and exposes what those offer beyond `torch.distributed`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh

import weft
from weft.torch._c10d.backend import backend_of
from weft.torch._c10d.lifecycle import create_group
from weft.torch._c10d.process_group import job_group, job_ranks_of
from weft.torch._c10d.stream_ids import Device, collective_stream_id, p2p_stream_id
from weft.torch._tensors import shared_zeros

AnyGroup: TypeAlias = dist.ProcessGroup | DeviceMesh | weft.Group | None

_for_other_backends: WeakKeyDictionary[dist.ProcessGroup, weft.Group] = WeakKeyDictionary()
_unknown_to_torch: WeakValueDictionary[str, weft.Group] = WeakValueDictionary()


def _as_process_group(group: AnyGroup) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise weft.InvalidArgumentError(
                f"the mesh has {group.ndim} dimensions: pass one, as in mesh['cp']"
            )
        return group.get_group()
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise weft.InvalidArgumentError(
                'there is no default group: call init_process_group("weft") first'
            )
    if not isinstance(group, dist.ProcessGroup):
        raise weft.InvalidArgumentError(
            f"group is {group!r}, but must be a process group that this rank is in, or a mesh"
        )
    return group


def weft_group(group: AnyGroup = None) -> weft.Group:
    """The weft.Group of a process group or 1-D mesh. Its methods take tensors.

    For a group on another back end, the first call is a collective that creates the weft.Group.
    """
    if isinstance(group, weft.Group):
        return group
    group = _as_process_group(group)
    if backend := backend_of(group):
        return backend.group
    if group not in _for_other_backends:
        members = list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))
        job_ranks = job_ranks_of(members) if len(members) == group.size() else None
        store = group.get_group_store()
        job = job_group() if job_ranks else None
        _for_other_backends[group] = create_group(
            store, group.rank(), group.size(), default_pg_timeout, job_ranks=job_ranks, job=job
        )
    return _for_other_backends[group]


def rank_and_size_in(group: AnyGroup) -> tuple[int, int]:
    """The rank and the size. Unlike `weft_group`, this is never a collective."""
    if isinstance(group, weft.Group):
        return group.rank, group.size
    ranks = _as_process_group(group)
    return ranks.rank(), ranks.size()


def name_of(group: AnyGroup) -> str:
    """Operators take no objects, so they get this name and look it up with `named`."""
    if not isinstance(group, weft.Group):
        return _as_process_group(group).group_name
    name = f"weft.Group {id(group)}"
    _unknown_to_torch[name] = group
    return name


def named(name: Any) -> AnyGroup:
    return _unknown_to_torch.get(name) or _resolve_process_group(name)


def get_coll_stream_id(device: Device, group: AnyGroup = None) -> int:
    """The id of the stream that runs the group's collectives, for `weft.Stream.from_id`.

    On a GPU it is the cudaStream_t, so `torch.cuda.ExternalStream` takes it too. On an NPU it is
    the `stream_id` of a `torch.npu.Stream` instead, as on torch_npu's own back end.
    """
    return collective_stream_id(weft_group(group), device)


def get_p2p_stream_id(device: Device, peer: int, group: AnyGroup = None) -> int:
    """The id of the stream that starts sends and receives. One serves all peers."""
    return p2p_stream_id(weft_group(group), device, peer)


def alloc(
    shape: int | Sequence[int], dtype: torch.dtype = torch.float32, group: AnyGroup = None
) -> torch.Tensor:
    """A collective: zeros that peers read directly, when every rank's source lies in its own."""
    return shared_zeros(weft_group(group), shape, dtype)
