"""The C++ half, in csrc/."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import torch

library = ctypes.CDLL(f"{os.environ['WEFT_TEST_MOCK_NPU']}/libtorch_npu.so")

for name, result, arguments in (
    ("npu_handle", c_void_p, (c_int, c_int64, c_bool)),
    ("npu_add_external", c_int64, (c_int, c_void_p)),
    ("npu_launch", None, (c_int, c_void_p, c_void_p)),
    ("npu_chip", c_char_p, (c_int,)),
    ("mock_host_address", c_void_p, (c_void_p, c_size_t)),
):
    getattr(library, name).restype, getattr(library, name).argtypes = result, arguments


def _npu_getCurrentRawStream(index):
    return library.npu_handle(index, torch.accelerator.current_stream(index).stream_id, True)


def _npu_getCurrentRawStreamNoWait(index):
    return library.npu_handle(index, torch.accelerator.current_stream(index).stream_id, False)
