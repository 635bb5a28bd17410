"""What a forward pass reads from PyTorch itself: modes, global hooks and the choice of kernels.

Autocast is not here, since torch.utils.checkpoint restores it.
"""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import overrides
from torch.nn.modules import module as nn_module
from torch.nn.utils import parametrize
from torch.utils import _python_dispatch as dispatch

from weft.torch import _device
from weft.torch._state_kinds import package_of
from weft.torch._state_variables import Variable
from weft.torch._support import set_function_modes

_C: Any = torch._C
# Tables of hooks by their handles' ids, and tables of those hooks' options.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_GLOBAL_HOOKS = [Variable(vars(nn_module), f"_global{name}") for name in _HOOKS]
_GLOBAL_OPTIONS = [
    Variable(vars(nn_module), f"_global_forward_hooks_{name}")
    for name in ("with_kwargs", "always_called")
]
_PARAMETRIZE = [Variable(vars(parametrize), name) for name in ("_cache", "_cache_enabled")]


def _unless_mixed(read: Callable[[], Any]) -> Any:
    """The older settings of precision cannot be read once the newer ones contradict them."""
    try:
        return read()
    except RuntimeError:
        return None


def _npu_precision(kind: str, name: str) -> Any:
    """None without torch_npu. HF32 is an NPU's twin of TF32."""
    return getattr(vars(_device.module()).get(kind), name, None)


def _set_npu_precision(kind: str, name: str, value: object) -> None:
    setattr(getattr(_device.module(), kind), name, value)


def _settings() -> Iterator[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """A getter and a setter of each. One that changes others comes before those."""
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_num_threads, torch.set_num_threads
    yield (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda pair: _C._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    )
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        yield getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")
    for name in (
        *("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction"),
        *("mkldnn_enabled", "mkldnn_deterministic", "cublas_allow_fp16_accumulation"),
        *("cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark"),
    ):
        yield getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")
    for name in ("float32_matmul_precision", "cudnn_allow_tf32"):
        read = getattr(_C, f"_get_{name}")
        yield functools.partial(_unless_mixed, read), getattr(_C, f"_set_{name}")
    kinds = ("all", "matmul", "conv", "rnn")
    for key in [("generic", "all"), *((each, op) for each in ("cuda", "mkldnn") for op in kinds)]:
        yield (
            functools.partial(_C._get_fp32_precision_getter, *key),
            functools.partial(_C._set_fp32_precision_setter, *key),
        )
    for key in (("matmul", "allow_hf32"), ("matmul", "cube_math_type"), ("conv", "allow_hf32")):
        yield functools.partial(_npu_precision, *key), functools.partial(_set_npu_precision, *key)


_SETTINGS = list(_settings())


def _read_settings() -> list[Any]:
    return [read() for read, _ in _SETTINGS]


def _write_settings(values: list[Any]) -> None:
    for (read, write), value in zip(_SETTINGS, values, strict=True):
        if value is not None and read() != value:
            write(value)


def _set_dispatch_modes(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_dispatch_stack()):
        dispatch._pop_mode()
    for mode in modes:
        dispatch._push_mode(mode)


class Unobserved:
    """A block for recomputation's own operators, which no mode may count or change."""

    def __enter__(self) -> None:
        self._modes = [dispatch._pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
        self._guards = _C.DisableTorchFunction(), _C._DisableAutocast()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in self._guards:
            guard.__exit__(*error)
        for mode in reversed(self._modes):
            dispatch._push_mode(mode)


def _is_wefts(value: object) -> bool:
    """weft's own modes and hooks find out by themselves what a second run belongs to."""
    return package_of(value) == "weft"


def _is_tool(value: object) -> bool:
    """PyTorch's dispatch modes and global hooks trace or count the work as it is done."""
    return package_of(value) in ("weft", "torch")


def _merged(
    first: Mapping[int, Any], present: Mapping[int, Any], stays: Callable[[object], bool]
) -> OrderedDict[int, Any]:
    """The hooks of the first run, except that those which `stays` selects are the present ones."""
    hooks = [each for each in first.items() if each[0] in present or not stays(each[1])]
    hooks += [each for each in present.items() if each[0] not in first and stays(each[1])]
    return OrderedDict(hooks)


def keep_wefts_hooks(first: dict[str, Any], present: dict[str, Any]) -> None:
    """Takes two versions of a module's attributes, and changes the first."""
    for name in _HOOKS:
        if first[name].keys() != present[name].keys():
            first[name] = _merged(first[name], present[name], _is_wefts)
            first[f"{name}_with_kwargs"].update(present[f"{name}_with_kwargs"])


class Environment:
    """The present environment. The caller records its objects, `parts`, since they have state."""

    def __init__(self) -> None:
        self._settings = _read_settings()
        modes = dispatch._get_current_dispatch_mode_stack()
        self._dispatch_modes = [weakref.ref(each) for each in modes if not _is_tool(each)]

    def parts(self) -> list[Any]:
        modes = overrides._get_current_function_mode_stack()
        return [
            [each for each in modes if not _is_wefts(each)],
            [each() for each in self._dispatch_modes],
            *(each.get() for each in (*_GLOBAL_HOOKS, *_GLOBAL_OPTIONS, *_PARAMETRIZE)),
        ]

    def enter(self, parts: list[Any], undo: ExitStack) -> None:
        """Restores the environment, from a copy of its parts, until `undo` is closed."""
        function_modes, dispatch_modes, *values = parts
        if (settings := _read_settings()) != self._settings:
            undo.callback(_write_settings, settings)
            _write_settings(self._settings)

        variables = (*_GLOBAL_HOOKS, *_GLOBAL_OPTIONS, *_PARAMETRIZE)
        for variable, value in zip(variables, values, strict=True):
            undo.callback(variable.set, present := variable.get())
            if variable in _GLOBAL_HOOKS:
                value = _merged(value, present, _is_tool)
            variable.set(present | value if variable in _GLOBAL_OPTIONS else value)

        undo.callback(set_function_modes, modes := overrides._get_current_function_mode_stack())
        set_function_modes([*function_modes, *filter(_is_wefts, modes)])

        # A dispatch mode that watches the backward pass sees all its work, and so is not copied.
        undo.callback(_set_dispatch_modes, modes := dispatch._get_current_dispatch_mode_stack())
        pairs = zip(self._dispatch_modes, dispatch_modes, strict=True)
        own = [mode() if mode() in modes else copy for mode, copy in pairs]
        _set_dispatch_modes([*own, *filter(_is_tool, modes)])
