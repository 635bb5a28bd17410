"""Moving the tensors that a layer saves off the device, and fetching them back ahead of their use.

A layer's tensors leave while the next swapped layer runs, and return while that layer's backward
pass runs. So beside those of the running layer, the tensors of one layer are in memory.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from weft.torch import _device
from weft.torch._module_state import holds_values
from weft.torch._recompute.environment import Unobserved
from weft.torch._recompute.memory import bytes_of
from weft.torch._recompute.patches import PolicyPatch
from weft.torch._recompute.transfers import Target, Wait

SWAP = "swap"

_LEAST_BYTES = 4096


class _Block:
    """A storage that saved tensors are views of."""

    def __init__(self, index: int, storage: torch.UntypedStorage) -> None:
        self.index, self.size = index, storage.nbytes()
        self.storage: torch.UntypedStorage | None = storage
        self.original = weakref.ref(storage)  # which something else may keep, as all layers' masks
        self.views = self.unpacked = 0


class _Saving:
    def __init__(self, tensor: Tensor, block: _Block | None) -> None:
        self.block, self.version = block, tensor._version
        self.alias = tensor.detach()
        if block:
            self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            block.views += 1
            self.alias.data = tensor.new_empty(0)  # it still counts the changes in place


class _Call:
    """The saved tensors of one call of a layer."""

    def __init__(self, name: str, target: Target) -> None:
        self._name, self._target, self._copies = name, target, target.new_copies()
        self._blocks: dict[int, _Block] = {}
        self._storing: Wait | None = None
        self._loading: Wait | None = None
        self._is_fetched = True
        self.previous: weakref.ref[_Call] | None = None

    def _is_movable(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or not holds_values(tensor):
            return False
        return (
            tensor.device == self._target.device
            and not isinstance(tensor._base, nn.Parameter)
            and not (tensor.is_conj() or tensor.is_neg() or _device.has_private_format(tensor))
            and tensor.untyped_storage().nbytes() >= _LEAST_BYTES
        )

    def pack(self, tensor: Tensor) -> _Saving:
        with Unobserved():
            if not self._is_movable(tensor):
                return _Saving(tensor, None)
            storage = tensor.untyped_storage()
            block = self._blocks.setdefault(storage._cdata, _Block(len(self._blocks), storage))
            return _Saving(tensor, block)

    def store(self) -> None:
        """Only after the layer's last operator, since a kernel may fill what it has saved."""
        if blocks := [bytes_of(each.storage) for each in self._blocks.values() if each.storage]:
            self._storing, self._is_fetched = self._copies.store(blocks), False

    def _finish_storing(self) -> None:
        wait, self._storing = self._storing, None
        try:
            if wait:
                wait()
        except BaseException:
            self._is_fetched = True  # so the tensors stay, and a later step can go on
            raise

    def release(self) -> None:
        self._finish_storing()
        for block in () if self._is_fetched else self._blocks.values():
            block.storage = None

    def _fetch(self, blocks: list[_Block]) -> None:
        self._finish_storing()
        missing = {}
        for block in blocks:
            block.storage = block.original()
            if block.storage is None or block.storage.nbytes() != block.size:
                room = torch.empty(block.size, dtype=torch.uint8, device=self._target.device)
                block.storage, missing[block.index] = room.untyped_storage(), room
        self._loading = self._copies.load(missing) if missing else None

    def prefetch(self) -> None:
        if not self._is_fetched:
            self._is_fetched = True
            self._fetch(list(self._blocks.values()))

    def _finish_loading(self) -> None:
        if self._loading:
            self._loading()
            self._loading = None

    def _take(self, block: _Block) -> torch.UntypedStorage:
        self.prefetch()
        self._finish_loading()
        if block.storage is None:  # in a further backward pass
            self._fetch([block])
            self._finish_loading()
        if previous := self.previous and self.previous():
            previous.prefetch()
        storage, block.unpacked = block.storage, block.unpacked + 1
        assert storage is not None
        if block.unpacked % block.views == 0:
            block.storage = None
        return storage

    def unpack(self, saving: _Saving) -> Tensor:
        with Unobserved():
            if saving.alias._version != saving.version:
                raise RuntimeError(
                    f"swap: a tensor that {self._name} saved for its gradients has been modified "
                    "by an inplace operation"
                )
            if saving.block is None:
                return saving.alias
            return saving.alias.new_empty(0).set_(self._take(saving.block), *saving.layout)


# The last call that has stored its tensors, for each target.
_latest: weakref.WeakKeyDictionary[Target, weakref.ref[_Call]] = weakref.WeakKeyDictionary()


class Swapped(PolicyPatch):
    """Without `overlaps` each transfer is waited for at once, and needs no memory."""

    marker = "_weft_swapped"

    def __init__(self, name: str, module: nn.Module, target: Target, overlaps: bool = True) -> None:
        super().__init__(name, module)
        self.target, self.overlaps = target, overlaps

    def _after(self, call: _Call) -> None:
        call.previous = _latest.get(self.target) if self.overlaps else None
        if previous := call.previous and call.previous():
            previous.release()
        call.store()
        if self.overlaps:
            _latest[self.target] = weakref.ref(call)
        else:
            call.release()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, forward: Any, args: Any, kwargs: Any) -> Any:
        # Other hooks, such as a checkpoint's, have already decided where the tensors go.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            return forward(*args, **kwargs)
        call = _Call(self.name, self.target)
        with torch.autograd.graph.saved_tensors_hooks(call.pack, call.unpack):
            result = forward(*args, **kwargs)
        with Unobserved():
            self._after(call)
        return result
