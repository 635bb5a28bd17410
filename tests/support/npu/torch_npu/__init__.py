"""A simulation of torch_npu, which mock_npu.py makes importable.

Its tensors are ordinary ones of PyTorch's device type PrivateUse1, in the memory of the mock of
ACL. So streams, events, futures, autograd's device threads and DDP's reducer work as on an NPU.
"""

import atexit

import mock_npu_operators
import torch

torch.utils.rename_privateuse1_backend("npu")

import torch_npu
from torch_npu import _C, autocast, distributed, formats, kernels, npu
from torch_npu.formats import get_npu_format, npu_format_cast

__all__ = ["distributed", "get_npu_format", "npu", "npu_format_cast"]


def _shut_down():
    """Closes PyTorch's process groups, and then ACL, which no thread may call afterwards."""
    if npu.is_initialized():
        npu.synchronize()
    for group in list(torch.distributed.distributed_c10d._world.pg_names):
        group.shutdown()
    _C.library.npu_finalize()


torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
for _part in (kernels, formats, autocast, distributed):
    _part.install()
mock_npu_operators.install(torch_npu)
atexit.register(_shut_down)
