"""How the mock GPU runs the kernels of mock_kernels.py. It queues a plain copy within a device."""

import ctypes

import mock_kernels
import torch

_cuda = None
_library = torch.library.Library("aten", "IMPL")


def _call(name, *arguments):
    assert getattr(_cuda, name)(*map(ctypes.c_void_p, arguments)) == 0, f"{name} failed"


def _stream(device):
    return torch._C._cuda_getCurrentRawStream(device.index)


def _is_plain_copy(to, source, *_):
    kinds = {(t.device, t.dtype, t.shape, t.is_conj(), t.is_neg()) for t in (to, source)}
    return len(kinds) == 1 and to.is_contiguous() and source.is_contiguous()


class Cuda(mock_kernels.Device):
    type, key, module = "cuda", "CUDA", torch.cuda
    mirrors = "CUDA"

    def check(self, name, args, tensors):
        if name == "_grouped_mm":
            _check_grouped(*args)

    def queue(self, name, device, args, kwargs):
        if name != "copy_" or not _is_plain_copy(*args):
            return False
        to, source = args[:2]
        _call("cudaMemcpyAsync", to.data_ptr(), source.data_ptr(), to.nbytes, 0, _stream(device))
        return True

    def finish_current_stream(self, device):
        _call("cudaStreamSynchronize", _stream(device))

    def host_address(self, storage):
        return _cuda.mock_host_address(ctypes.c_void_p(storage.data_ptr()), storage.device.index)


def _multiply_into(a, b, out_dtype, *, out):
    assert a.dtype == b.dtype and out.dtype == out_dtype and out_dtype in (a.dtype, torch.float32)
    assert out.shape == (len(a), b.shape[1]), "CUDA's kernel does not resize its output"
    return out.copy_(a.float() @ b.float())


def _check_grouped(a, b, *_):
    """What the CUDA kernel asks beyond the CPU's. Its other forms are not mocked."""
    assert a.dtype == torch.bfloat16 and (a.ndim, b.ndim) == (2, 3) and a.stride(1) == 1
    assert a.data_ptr() % 16 == b.data_ptr() % 16 == b.stride(0) % 8 == 0 and len(b) < 1024


def _sleep(cycles):
    """At a clock of 2 GHz."""
    usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
    _call("cudaLaunchHostFunc", torch.cuda.current_stream().cuda_stream, usleep, cycles // 2000)


def install(library):
    global _cuda
    _cuda = library
    _cuda.mock_host_address.restype = ctypes.c_void_p
    torch._C._cuda_sleep = _sleep
    _library.impl("mm.dtype_out", _multiply_into, "CPU")
    mock_kernels.install(Cuda())
