"""Copies from the host to a device, for which the host does not wait."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from weft.torch import _device


def upload(values: Tensor, device: torch.device) -> Tensor:
    """For use on the current stream. A tensor that is on `device` stays as it is."""
    if values.device == device:
        return values
    # A graph would read the pinned copy after it is freed, so let the capture refuse the copy.
    if _device.is_capturing():
        return values.to(device)
    return values.contiguous().pin_memory().to(device, non_blocking=True)


class Uploader:
    """Uploads what a schedule keeps, which later passes may read on other streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._has_copied = False
        self._copied: Any = None  # an event

    def __call__(self, values: Tensor) -> Tensor:
        self._has_copied |= values.device != self.device
        return upload(values, self.device)

    def order(self) -> None:
        """Makes the current stream follow the uploads. The first call must be on their stream."""
        if not self._has_copied or _device.is_capturing():
            return
        stream = _device.module().current_stream(self.device)
        if self._copied is None:
            self._copied = stream.record_event()
        else:
            stream.wait_event(self._copied)
