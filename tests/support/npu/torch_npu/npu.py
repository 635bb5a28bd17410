"""`torch.npu`."""

import contextlib
import ctypes
import os
from types import SimpleNamespace

import torch
from torch import accelerator
from torch.accelerator import (  # noqa: F401
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)

from torch_npu._C import library

matmul, conv = SimpleNamespace(allow_hf32=False), SimpleNamespace(allow_hf32=True)
config = SimpleNamespace(allow_internal_format=False)
_state = SimpleNamespace(started_in=None, sync_debug_mode="default", is_compatible=False)
_initialized = False  # without it, a checkpoint does not restore the NPU's generator
mem_get_info = accelerator.get_memory_info


def _is_gte_cann_version(version):
    """These versions compare rightly as text."""
    return os.environ.get("WEFT_TEST_CANN", "9.0.0") >= version


utils = SimpleNamespace(_is_gte_cann_version=_is_gte_cann_version)

# ---- Devices


def _lazy_init():
    global _initialized
    assert not _is_in_bad_fork(), "the NPU cannot start again in a forked process"
    _state.started_in, _initialized = os.getpid(), True


def _is_in_bad_fork():
    return _state.started_in not in (None, os.getpid())


def is_initialized():
    return _state.started_in == os.getpid()


def is_available():
    return True


def device_count():
    return 8


def current_device():
    _lazy_init()
    return accelerator.current_device_index()


def _index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None or index < 0 else index


def set_device(device):
    _lazy_init()
    accelerator.set_device_index(_index_of(device))


def device(device):
    return accelerator.device_index(_index_of(device))


def get_device_name(device=None):
    return library.npu_chip(_index_of(device)).decode()


def get_device_properties(device=None):
    """An old CANN gives every device the same UUID."""
    total, uuid = mem_get_info(device)[1], "00000000-0000-0000-0000-000000000000"
    return SimpleNamespace(name=get_device_name(device), total_memory=total, uuid=uuid)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported():
    return True


def use_compatible_impl(is_enabled):
    _state.is_compatible = is_enabled


def are_compatible_impl_enabled():
    return _state.is_compatible


# ---- Streams and events


def set_sync_debug_mode(mode):
    _state.sync_debug_mode = mode


def _check_may_wait():
    if _state.sync_debug_mode == "error":
        raise RuntimeError("called a synchronizing NPU operation")


def synchronize(device=None):
    _check_may_wait()
    accelerator.synchronize(_index_of(device))


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **ids):
        if ids:
            return super().__new__(cls, **ids)
        return super().__new__(cls, torch.device("npu", _index_of(device)), priority=priority)

    @property
    def npu_stream(self):
        return library.npu_handle(self.device_index, self.stream_id, True)

    def synchronize(self):
        _check_may_wait()
        super().synchronize()


def _as_stream(cls, index, stream_id):
    kind = int(torch._C._autograd.DeviceType.PrivateUse1)
    return Stream.__new__(cls, stream_id=stream_id, device_index=index, device_type=kind)


class ExternalStream(Stream):
    def __new__(cls, stream_ptr, device=None):
        index = _index_of(device)
        return _as_stream(cls, index, library.npu_add_external(index, stream_ptr))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "npu", enable_timing=enable_timing)


def current_stream(device=None):
    index = _index_of(device)
    return _as_stream(Stream, index, accelerator.current_stream(index).stream_id)


def default_stream(device=None):
    return _as_stream(Stream, _index_of(device), 0)


set_stream = accelerator.set_stream


@contextlib.contextmanager
def stream(chosen):
    with contextlib.ExitStack() as undo:
        if chosen is not None:
            undo.enter_context(device(chosen.device_index))
            undo.callback(set_stream, current_stream())
            set_stream(chosen)
        yield


def is_current_stream_capturing():
    return False


def _sleep(cycles):
    """At a clock of 2 GHz."""
    library.npu_launch(current_device(), ctypes.CDLL(None).usleep, cycles // 2000)


# ---- Random numbers

default_generators = tuple(torch.Generator(f"npu:{index}") for index in range(device_count()))


def get_rng_state(device="npu"):
    return default_generators[_index_of(device)].get_state()


def set_rng_state(state, device="npu"):
    default_generators[_index_of(device)].set_state(state)


def manual_seed(seed):
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def _get_rng_state_all():
    return [each.get_state() for each in default_generators]


def _set_rng_state_all(states):
    for generator, state in zip(default_generators, states, strict=True):
        generator.set_state(state)


random = SimpleNamespace(
    get_rng_state=get_rng_state,
    set_rng_state=set_rng_state,
    get_rng_state_all=_get_rng_state_all,
    set_rng_state_all=_set_rng_state_all,
)
