"""The ranks that plan together, so that they succeed or fail together."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import struct
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import weft
from weft.torch._groups import AnyGroup, weft_group
from weft.torch._tensors import all_gather_json

# Whether and why a rank failed. No collective of a model's has this odd size.
_REPORT = struct.Struct("B508s")
_OK, _FAILED_IN_WEFT, _FAILED = range(3)
_MOST_STRAY_CALLS = 10_000


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


class Ranks:
    """Without a group or torch.distributed, this process is alone."""

    def __init__(self, operation: str, group: AnyGroup) -> None:
        self.operation = operation
        if isinstance(group, DeviceMesh) and group.ndim > 1:
            group = group._flatten()
        self.group = None if group is None and not dist.is_initialized() else weft_group(group)
        self.threads = max(self.gather(torch.get_num_threads()))
        """The most that a rank computes on."""

    @property
    def size(self) -> int:
        return self.group.size if self.group else 1

    def alone(self) -> Ranks:
        """For what each rank works out by itself, from the same figures."""
        ranks = copy.copy(self)
        ranks.group = None
        return ranks

    def error(self, reason: object) -> weft.InvalidArgumentError:
        return weft.InvalidArgumentError(f"{self.operation}: {reason}")

    def gather(self, value: int) -> list[int]:
        values = np.full(self.size, value, np.int64)
        if self.group:
            self.group.all_gather(np.array([value], np.int64), values)
        return [int(each) for each in values]

    def gather_json(self, value: object) -> list[Any]:
        return all_gather_json(self.group, value) if self.group else [json.loads(json.dumps(value))]

    def check_same(self, what: str, value: object) -> None:
        digests = self.gather(_digest(repr(value)))
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise weft.MismatchError(
                    f"{self.operation}: ranks 0 and {rank} differ in {what}; "
                    "pipeline stages must pass a group each"
                )

    def count_sharing(self, device: torch.device) -> int:
        """The ranks that use this device's memory. Those of other groups are known only on the
        CPU, and only if the launcher counts them."""
        if device.type != "cpu":
            properties = torch.get_device_module(device).get_device_properties(device)
            uuid = str(properties.uuid)
            sharers = self.gather(_digest(uuid)).count(_digest(uuid))
            # Under an old CANN every NPU's is zero. HCCL needs an NPU for each rank anyway.
            return sharers if uuid.strip("0-") else 1
        host = _digest(Path("/proc/sys/kernel/random/boot_id").read_text())
        launched = os.environ.get("LOCAL_WORLD_SIZE", "")
        return max(self.gather(host).count(host), int(launched) if launched.isdecimal() else 1)

    @contextmanager
    def together(self) -> Generator[None]:
        """A collective: if the block raises on one rank, it does on all."""
        try:
            yield
        except Exception as error:
            self._report(error)
            raise
        self._report(None)

    @contextmanager
    def checking(self) -> Generator[None]:
        """Likewise, for a block whose errors are the caller's mistakes."""
        with self.together():
            try:
                yield
            except (ValueError, TypeError, OverflowError, OSError) as error:
                raise self.error(error) from None

    def _report(self, error: Exception | None) -> None:
        """Raises if another rank's failure explains more than `error` does."""
        if not self.group:
            return
        own = (
            _FAILED_IN_WEFT
            if isinstance(error, weft.RefusedError | weft.MismatchError)
            else _FAILED
        )
        own = _OK if error is None else own
        text = str(error) if isinstance(error, weft.Error) else f"{type(error).__name__}: {error}"
        text = text.removeprefix(f"{self.operation}: ")
        report = np.frombuffer(_REPORT.pack(own, text.encode(errors="replace")), np.uint8)
        reports = np.empty((self.group.size, _REPORT.size), np.uint8)

        # Ranks that are still in the step may be waiting in one of its collectives. This all-gather
        # mismatches with that collective and fails it, which brings those ranks here.
        for attempt in range(1, _MOST_STRAY_CALLS + 1):
            try:
                self.group.all_gather(report, reports)
                break
            except (weft.MismatchError, weft.RefusedError):
                if attempt == _MOST_STRAY_CALLS:
                    raise
        rank = int(reports[:, 0].argmax())
        state, reason = _REPORT.unpack(reports[rank].tobytes())
        if state > own:
            text = reason.rstrip(b"\0").decode(errors="replace")
            raise weft.RefusedError(f"{self.operation}: rank {rank} failed: {text}") from error
