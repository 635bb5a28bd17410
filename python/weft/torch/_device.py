"""PyTorch's accelerator. No other module names `torch.cuda`, so another vendor plugs in here."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor

import weft

TYPE = "cuda"  # as in `torch.device`
DISPATCH_KEY = torch._C.DispatchKey.CUDA


def is_built() -> bool:
    """Whether PyTorch supports the accelerator. This does not start it, so forks still work."""
    return bool(torch.backends.cuda.is_built())


def is_initialized() -> bool:
    return bool(torch.cuda.is_initialized())


def holds(tensor: object) -> bool:
    """Whether `tensor` is a tensor on the accelerator."""
    return getattr(tensor, "is_cuda", False)


def current_index() -> int:
    return torch.cuda.current_device()


def architecture(device: torch.device) -> int:
    """The major number of the compute capability."""
    return torch.cuda.get_device_capability(device)[0]


def current_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(index)


def current_raw_stream(index: int) -> int:
    """The vendor's handle of the current stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def as_torch_stream(stream: weft.Stream) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(stream.id, stream.device)


def use_stream(stream: torch.cuda.Stream) -> AbstractContextManager[object]:
    """Makes `stream` the current stream for a block."""
    return torch.cuda.stream(stream)


def is_capturing() -> bool:
    """Whether the current stream is being captured into a graph."""
    return torch.cuda.is_current_stream_capturing()


def can_use_fused_attention(sample: Tensor) -> tuple[bool, bool]:
    """Whether the flash and the memory-efficient kernel accept `sample` as q, k and v."""
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False)
    return cuda.can_use_flash_attention(call), cuda.can_use_efficient_attention(call)
