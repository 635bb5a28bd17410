"""The check of PyTorch's release, and the private parts of it that several modules need."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from weft._errors import Error

OLDEST = "2.10"


def torch_is_before(release: str) -> bool:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:2]]

    return numbers(torch.__version__) < numbers(release)


def check_torch_version() -> None:
    if torch_is_before(OLDEST):
        raise Error(
            f"weft.torch needs PyTorch {OLDEST} or later, but this is {torch.__version__}: run "
            "`pip install --upgrade torch`"
        )
    if not torch.distributed.is_available():
        raise Error("weft.torch needs a PyTorch that was built with torch.distributed")


def keep_in_order(operator: Any) -> None:
    """Tells the compiler not to drop or reorder an operator, since other ranks take part in it."""
    from torch._library.effects import EffectType

    operator.register_effect(EffectType.ORDERED)


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def never_compile(*classes: type) -> None:
    """Keeps the compiler out of methods that PyTorch's C++ calls, as DDP does in compiled code.

    Unlike `torch.compiler.disable`, this costs a call nothing.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for cls in classes:
        for method in filter(inspect.isfunction, vars(cls).values()):
            frames.set_code_exec_strategy(method.__code__, skip)


def wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """Makes `function(...)` run `wrapper(original, ...)`.

    The function keeps its identity, since a program may have imported it by name before weft loads.
    """

    def forward(*args: Any, _wrapper: Callable[..., Any], **kwargs: Any) -> Any:
        return _wrapper(*args, **kwargs)

    function = inspect.unwrap(function)  # a decorator's closure would not fit the new code
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    function.__wrapped__ = original  # for its signature and source
    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, original)}
