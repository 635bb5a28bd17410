"""NVIDIA's GPUs, through `torch.cuda`."""

from __future__ import annotations

import torch
from torch import Tensor

import weft
from weft.torch._device.accelerator import Accelerator


class Cuda(Accelerator):
    type = "cuda"
    dispatch_key = torch._C.DispatchKey.CUDA
    module = torch.cuda

    def is_built(self) -> bool:
        return bool(torch.backends.cuda.is_built())

    def current_handle(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device)

    def wrap(self, device: int, handle: int) -> weft.Stream:
        return weft.Stream.wrap_cuda(device, handle)

    def torch_stream(self, stream: weft.Stream) -> torch.cuda.Stream:
        return torch.cuda.ExternalStream(stream.id, stream.device)

    def stream_id(self, stream: weft.Stream) -> int:
        return stream.id


def architecture(device: torch.device) -> int:
    """The major number of the compute capability."""
    return torch.cuda.get_device_capability(device)[0]


def can_use_fused_attention(sample: Tensor) -> tuple[bool, bool]:
    """Whether the flash and the memory-efficient kernel accept `sample` as q, k and v."""
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    return cuda.can_use_flash_attention(call), cuda.can_use_efficient_attention(call)


def can_use_cudnn_attention(keys: Tensor, values: Tensor) -> bool:
    """With queries that are like the keys."""
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(
        cuda.SDPAParams(keys, keys, values, None, 0.0, False, False)
    )
