"""Undoing what trial steps do to a model and to the random state."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, NamedTuple

import torch
from torch import Tensor, nn

from weft.torch._module_state import RandomState, Walk, holds_values
from weft.torch._recompute.memory import plain_tensors
from weft.torch._recompute.tensors import CHANGING

_CHUNK_BYTES = 1 << 20


class _Gradient(NamedTuple):
    """Held weakly, so that a step which begins with zero_grad() frees it as usual."""

    tensor: weakref.ref[Tensor]
    dtype: torch.dtype
    start: int


class Snapshot:
    """The values wait in a file, since a copy in memory might not fit beside a step."""

    def __init__(self, model: nn.Module, device: torch.device, file: IO[bytes]) -> None:
        self._file = file
        self._staging = bytearray(_CHUNK_BYTES)
        self._parameters: list[Tensor] = list(model.parameters())
        self._walk = Walk(model)
        self._buffers = [(name, each, dict(each._buffers)) for name, each in model.named_modules()]
        self.replaced_buffers: set[str] = set()
        """The names of those that a step has made anew, and that a later one may write to."""

        if any(map(nn.parameter.is_lazy, self._parameters)):
            raise ValueError("the model has lazy parameters: run it once first")
        others = (each for each in self._walk.tensors if holds_values(each))
        tensors = {id(each): each for each in (*self._parameters, *model.buffers(), *others)}
        self._values = [(each, each.shape, self._write(each)) for each in tensors.values()]
        self._leaves = [each for each in tensors.values() if each.is_leaf and each._base is None]
        self._gradients: dict[Tensor, _Gradient] = {}
        self._sparse_gradients: dict[Tensor, Tensor] = {}
        for parameter in self._parameters:
            if (grad := parameter.grad) is not None and grad.is_sparse:
                self._sparse_gradients[parameter] = grad.clone()
            elif grad is not None:
                self._gradients[parameter] = _Gradient(
                    weakref.ref(grad), grad.dtype, self._write(grad)
                )

        self._random = RandomState([device], self._walk.generators)

    def _chunks(self, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor, memoryview]]:
        """The tensor's chunks, each with a staging buffer of its size as a tensor and as bytes."""
        staging = torch.frombuffer(self._staging, dtype=torch.uint8)
        for plain in plain_tensors(tensor):
            for chunk in _split(plain.data) if plain.numel() else ():
                room = staging[: chunk.nbytes].view(chunk.dtype).view(chunk.shape)
                yield chunk, room, memoryview(self._staging)[: chunk.nbytes]

    def _write(self, tensor: Tensor) -> int:
        start = self._file.tell()
        try:
            for chunk, room, data in self._chunks(tensor):
                room.copy_(chunk)
                self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot set the model's state aside in {tempfile.gettempdir()}: "
                f"{error.strerror}; set TMPDIR to a folder with room for it"
            ) from None
        return start

    def _read(self, tensor: Tensor, start: int) -> bool:
        """Returns whether the tensor had changed. One that has not is not written."""
        changed = False
        self._file.seek(start)
        for chunk, room, data in self._chunks(tensor):
            saved = self._file.read(len(data))
            room.copy_(chunk)
            if not self._staging.startswith(saved):
                data[:] = saved
                chunk.copy_(room)
                changed = True
        return changed

    def drop_new_gradients(self) -> None:
        for parameter in self._parameters:
            saved = self._gradients.get(parameter)
            parameter.grad = saved.tensor() if saved else None

    def _restore_values(self) -> None:
        for tensor, shape, start in self._values:
            if was_resized := tensor.shape != shape:
                tensor.data = tensor.new_empty(shape)
            has_changed = self._read(tensor, start) or was_resized
            # A weight that only an optimizer changes needs no copy.
            if has_changed and not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
                CHANGING[tensor] = True
        for tensor in self._leaves:
            if not tensor.is_leaf:  # an activation was added to it in place
                tensor.detach_()

    def restore(self) -> None:
        for prefix, module, before in self._buffers:
            names = (name for name, each in module._buffers.items() if each is not before.get(name))
            self.replaced_buffers.update(f"{prefix}.{name}".lstrip(".") for name in names)
        self._walk.undo()
        self.drop_new_gradients()
        self._restore_values()
        for parameter, saved in self._gradients.items():
            if (grad := parameter.grad) is None:
                parameter.grad = grad = torch.empty_like(parameter, dtype=saved.dtype)
                self._gradients[parameter] = saved._replace(tensor=weakref.ref(grad))
            self._read(grad, saved.start)
        for parameter, grad in self._sparse_gradients.items():
            parameter.grad = grad.clone()
        self._random.restore()


def _split(tensor: Tensor) -> Iterator[Tensor]:
    """Views of at most a chunk each, whatever the strides. An expanded element appears once."""
    for dim, stride in enumerate(tensor.stride()):
        tensor = tensor.narrow(dim, 0, min(1, tensor.shape[dim])) if stride == 0 else tensor
    if tensor.nbytes <= _CHUNK_BYTES:
        yield tensor
        return
    rows = _CHUNK_BYTES // (tensor.nbytes // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from _split(part)
