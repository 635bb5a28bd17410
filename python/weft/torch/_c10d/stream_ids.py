"""The ids of a group's streams."""

from __future__ import annotations

from typing import TypeAlias

import torch

import weft
from weft._streams import HOST
from weft.torch import _device

Device: TypeAlias = torch.device | str


def _number_of(device: Device) -> int:
    accelerator = _device.accelerator()
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return HOST
    if kind != accelerator.type or not (index == "" or index.isdecimal()):
        raise weft.InvalidArgumentError(
            f"the device is {device}, but weft has streams only for the CPU and "
            f'{accelerator.type.upper()}, named as in "{accelerator.type}:0"'
        )
    return int(index or accelerator.module.current_device())


def collective_stream_id(group: weft.Group, device: Device) -> int:
    return _id_of(group.collective_stream(_number_of(device)))


def p2p_stream_id(group: weft.Group, device: Device, peer: int) -> int:
    group._checked_rank(peer, "peer")
    return _id_of(group.p2p_stream(_number_of(device)))


def _id_of(stream: weft.Stream) -> int:
    return stream.id if stream.device == HOST else _device.accelerator().stream_id(stream)
