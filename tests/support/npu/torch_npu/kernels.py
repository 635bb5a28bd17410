"""How the simulated NPU runs the kernels of mock_kernels.py.

Copies within a device, fills and scalings are all that weft puts around its calls. These wait in
the task queue, and then run late on their stream. Their memory may be reused meanwhile.
"""

import contextlib
import ctypes
import itertools
import os
import traceback

import mock_kernels
import torch

from torch_npu import formats, npu
from torch_npu._C import library

_QUEUED = "copy_", "fill_", "zero_", "mul_", "div_"

_aten = torch.library.Library("aten", "IMPL")
_pending, _tickets = {}, itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_pending(ticket):
    try:
        _pending.pop(ticket)()
    except BaseException:  # no caller is left to raise it to
        traceback.print_exc()
        os._exit(1)


class Npu(mock_kernels.Device):
    type, key, module = "npu", "PrivateUse1", npu
    native = mock_kernels.Device.native - {"_local_scalar_dense", "_efficientzerotensor"}

    def check(self, name, args, tensors):
        if any(each.is_npu and each.dtype == torch.float64 for each in tensors):
            raise RuntimeError(f"{name}: the NPU has no kernel for float64")

    def queue(self, name, device, args, kwargs):
        tensors = [each for each in args if torch.is_tensor(each)]
        kinds = {(each.device, each.shape, formats.tiled_shape(each)) for each in tensors}
        if name not in _QUEUED or kinds != {(device, args[0].shape, None)}:
            return False
        if name in ("mul_", "div_") and not args[0].is_floating_point():  # which may raise
            return False
        target, *others = (mock_kernels.on_host(a) if torch.is_tensor(a) else a for a in args)
        kernel = torch.inference_mode()(getattr(target, name))
        _pending[ticket := next(_tickets)] = lambda: kernel(*others, **kwargs)
        library.npu_launch(device.index, _run_pending, ticket)
        return True

    def finish_current_stream(self, device):
        library.npu_finish_current_stream(device.index)

    def host_address(self, storage):
        return library.mock_host_address(storage.data_ptr(), storage.nbytes())

    @contextlib.contextmanager
    def values(self, tensor, may_change):
        if not formats.tiled_shape(tensor):
            yield mock_kernels.on_host(tensor)
            return
        plain = formats.untile(tensor)
        yield mock_kernels.on_host(tensor, plain)
        if may_change:
            formats.tile(tensor, plain)


def _to_copy(tensor, **options):
    """As in torch_npu, `tensor.double()` gives float32."""
    if options.get("dtype") == torch.float64 and options.get("device") is None:
        options["dtype"] = torch.float32
    common = torch._C.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten._to_copy.default._op_dk(common, tensor, **options)


def install():
    _aten.impl("_to_copy", _to_copy, "PrivateUse1")
    mock_kernels.install(Npu())
