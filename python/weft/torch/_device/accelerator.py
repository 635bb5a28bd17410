"""What the back end needs of an accelerator, and how it orders its own kernels around a call."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

import weft
from weft._device import Framework, GpuWork


class Accelerator(Framework):
    type: ClassVar[str]  # as in `torch.device`
    dispatch_key: ClassVar[torch._C.DispatchKey]
    module: Any  # `torch.cuda`, or its like

    @abstractmethod
    def is_built(self) -> bool:
        """Whether PyTorch supports the accelerator. This does not start it, so forks still work."""

    @abstractmethod
    def torch_stream(self, stream: weft.Stream) -> Any:
        """PyTorch's object for one of a group's streams."""

    @abstractmethod
    def stream_id(self, stream: weft.Stream) -> int:
        """The number by which the vendor's own back end would name one of a group's streams."""

    def using(self, stream: weft.Stream) -> AbstractContextManager[object]:
        """Makes one of a group's streams the current stream for a block."""
        block: AbstractContextManager[object] = self.module.stream(self.torch_stream(stream))
        return block

    def run_before(
        self,
        stream: weft.Stream,
        function: Callable[[], object],
        tensors: Iterable[Tensor],
        blocking: bool,
    ) -> None:
        """Queues the kernels of `function` after both a group's stream and the current one.

        For a `blocking` call they go on the current stream, which will wait for that call anyway.
        """
        current, own = self.module.current_stream(stream.device), self.torch_stream(stream)
        own.wait_stream(current)
        if blocking:
            current.wait_stream(own)
            function()
        else:
            self._run_on(own, function, tensors)

    def run_after(
        self, work: GpuWork, function: Callable[[], object], tensors: Iterable[Tensor]
    ) -> GpuWork:
        """Queues kernels on the work's stream, so they run once, however many streams wait."""
        self._run_on(self.torch_stream(work.stream), function, tensors)
        return work.extended()

    def _run_on(self, own: Any, function: Callable[[], object], tensors: Iterable[Tensor]) -> None:
        with self.module.stream(own):
            function()
        for tensor in tensors:
            if not tensor.is_cpu:
                tensor.record_stream(own)
