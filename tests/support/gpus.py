"""A GPU or an NPU for each rank of a test, as WEFT_TEST_GPUS or WEFT_TEST_NPUS says: `real`, or
`mock` for that of mock_cuda.py or mock_npu.py.

A test in a file named device_*_test.py takes the fixture `open_gpu`, and each rank calls it with
its number. Ranks are forks, so pytest's own process must not start the device.
"""

import contextlib
import os
import sys

import pytest
import torch

IS_NPU = "WEFT_TEST_NPUS" in os.environ
REAL = os.environ.get("WEFT_TEST_NPUS" if IS_NPU else "WEFT_TEST_GPUS") == "real"
RANKS = 2
# As `torch.device` and weft's messages name them, and the script that loads the mock.
TYPE, NAME, LIBRARY = ("npu", "NPU", "HCCL") if IS_NPU else ("cuda", "GPU", "NCCL")
MOCK = f"mock_{TYPE}.py"

# conftest.py deselects these on the other kind of device, so that they count as no skip.
only_cuda, only_npu = pytest.mark.only_on("cuda"), pytest.mark.only_on("npu")


class Gpu:
    """The ranks take the devices in turn. Calling it puts a tensor or a module there."""

    def __init__(self, rank):
        self.module = getattr(torch, TYPE)
        count, size = self.module.device_count(), int(os.environ["WEFT_SIZE"])
        assert count >= size or not IS_NPU, f"HCCL needs {size} NPUs, one for each rank"
        # NCCL refuses two ranks on one GPU of one host, so such ranks pose as hosts of their own.
        if count < size:
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
        os.environ.update(NCCL_SOCKET_IFNAME="lo")
        self.index = rank % count
        self.device = torch.device(TYPE, self.index)
        self.module.set_device(self.device)

    def __call__(self, tensor):
        return tensor.to(self.device)

    def new_stream(self):
        return self.module.Stream()

    def stream_with_id(self, stream_id):
        """From a result of `get_coll_stream_id`."""
        if not IS_NPU:
            return torch.cuda.ExternalStream(stream_id)
        kind = self.module.current_stream().device_type
        return self.module.Stream(stream_id=stream_id, device_index=self.index, device_type=kind)

    def fill_late(self, tensor, value):
        """On the current stream, 50 ms from now. The host does not wait."""
        values = torch.full_like(tensor, value)
        self.module._sleep(100_000_000)
        tensor.copy_(values)

    @contextlib.contextmanager
    def never_waiting(self):
        """In the block, an operator that makes the host wait for the device raises."""
        self.module.set_sync_debug_mode("error")
        try:
            yield
        finally:
            self.module.set_sync_debug_mode("default")


def in_private_format(tensor):
    """A copy of an NPU's tensor in the tiled format NZ."""
    torch.npu.config.allow_internal_format = True
    return sys.modules["torch_npu"].npu_format_cast(tensor, 29)


def data_of(seed, *shape, dtype=torch.float32):
    """Small whole numbers on the CPU, whose sums are exact in any order."""
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
