"""Ascend's NPUs, through torch_npu.

torch_npu puts operators and events in a task queue on the host, from which a thread passes them to
ACL. weft calls ACL directly, and would overtake them. So it first drains the queue, by reading a
stream's handle. That drains the current device's queue or, with PER_STREAM_QUEUE=1, the stream's.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import weft
from weft._groups import close_borrowing_groups
from weft.torch._device.accelerator import Accelerator

_POOL_SIZE = 32
_ND = 2
# NCHW, NHWC, ND and NCDHW: the formats whose memory is laid out as the tensor's strides say.
_PLAIN_FORMATS = 0, 1, _ND, 30


def torch_npu() -> Any:
    """The module, which a process with an NPU tensor has imported."""
    return sys.modules["torch_npu"]


def is_npu(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == Npu.type


def has_private_format(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds padded tiles, whatever its strides say."""
    return is_npu(tensor) and torch_npu().get_npu_format(tensor) not in _PLAIN_FORMATS


def in_plain_format(tensor: Tensor) -> Tensor:
    """The tensor or, if it has a private format, a copy that has none."""
    return torch_npu().npu_format_cast(tensor, _ND) if has_private_format(tensor) else tensor


class Npu(Accelerator):
    type = "npu"
    dispatch_key = torch._C.DispatchKey.PrivateUse1

    def __init__(self) -> None:
        self.module = torch_npu().npu
        # Exit handlers run in reverse, so this precedes torch_npu's, which resets the devices.
        atexit.register(close_borrowing_groups)

    def is_built(self) -> bool:
        return True

    def current_handle(self, device: int) -> int:
        with self.module.device(device):
            return int(torch_npu()._C._npu_getCurrentRawStream(device))

    def wrap(self, device: int, handle: int) -> weft.Stream:
        return weft.Stream.wrap_acl(device, handle)

    lends_streams = True  # since torch_npu's ExternalStream cannot record or wait for events

    def lend_stream(self, device: int, high_priority: bool, taken: Sequence[Any]) -> Any:
        """The two pools are round-robin. Either will do, since ACL ignores priorities."""
        if not 0 <= device < (count := self.module.device_count()):
            raise weft.InvalidArgumentError(f"the device is {device}, but there are {count} NPUs")
        priorities = (-1, 0) if high_priority else (0, -1)
        for priority in priorities:
            for _ in range(_POOL_SIZE):
                if (stream := self.module.Stream(device, priority=priority)) not in taken:
                    return stream
        return self.module.Stream(device, priority=priorities[0])

    def drain(self, device: int, streams: Sequence[Any]) -> list[int]:
        with self.module.device(device):
            return [stream.npu_stream for stream in streams]

    def torch_stream(self, stream: weft.Stream) -> Any:
        return stream._lent

    def stream_id(self, stream: weft.Stream) -> int:
        return int(stream._lent.stream_id)
