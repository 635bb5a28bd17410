"""Functions of PyTorch's that mix tokens, for code that no probe covers.

Only a module can be run again for a probe. Elsewhere in a block, a dimension counts as the tokens
if it has their number.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from weft.torch._attention.plan import Plan
from weft.torch._support import keep_in_order

# Takes the shard's length and the call's arguments, and says whether the call mixes tokens.
Test = Callable[..., bool]


class _Coverage(threading.local):
    def __init__(self) -> None:
        self.is_probed = False  # this thread is inside a module that a probe covers


coverage = _Coverage()


def _along(tokens: int, x: Tensor, dim: Any) -> bool:
    dims = dim if isinstance(dim, list | tuple) else [dim]
    return x.ndim > 1 and any(isinstance(each, int) and x.size(each) == tokens for each in dims)


def _scan(tokens: int, input: Tensor, dim: Any = None, *_: Any, **__: Any) -> bool:
    return _along(tokens, input, dim)


def _flip(tokens: int, input: Tensor, dims: Any = (), *_: Any, **__: Any) -> bool:
    # A reversal of features is common, so a second dimension of that size excuses it.
    return _along(tokens, input, dims) and list(input.shape).count(tokens) == 1


def _roll(tokens: int, input: Tensor, shifts: Any, dims: Any = (), **_: Any) -> bool:
    return _along(tokens, input, dims)


def _transform(
    tokens: int, input: Tensor, n: Any = None, dim: int = -1, *_: Any, **__: Any
) -> bool:
    return _along(tokens, input, dim)


def _sliding(tokens: int, input: Tensor, kernel_size: Any, *_: Any, **__: Any) -> bool:
    """The caller may have padded the tokens by up to the kernel's width on each side."""
    width = kernel_size[0] if isinstance(kernel_size, list | tuple) else kernel_size
    return bool(width > 1 and tokens <= input.size(-1) <= tokens + 2 * (width - 1))


def _convolution(tokens: int, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> bool:
    return _sliding(tokens, input, weight.size(-1))


def _image_convolution(tokens: int, input: Tensor, weight: Tensor, *_: Any, **__: Any) -> bool:
    return any(input.size(dim) == tokens and weight.size(dim) > 1 for dim in (-2, -1))


def _recurrence(tokens: int, input: Tensor, *more: Any) -> bool:
    batch_first = more[-1] is True and input.ndim == 3
    return input.size(1 if batch_first else 0) == tokens


def _stack(tokens: int, tensors: Any, *_: Any, **__: Any) -> bool:
    """Matches the stack that ends a loop over the tokens."""
    return len(tensors) == tokens > 4 and tensors[0].ndim > 1


def _pad(tokens: int, input: Tensor, pad: Any, *_: Any, **__: Any) -> bool:
    """Matches the padding that begins a shift by one token, or a causal convolution."""
    return any(pad[i] > 0 and _along(tokens, input, -1 - i // 2) for i in range(0, len(pad), 2))


def shifts(tokens: int, input: Tensor, index: Any) -> bool:
    """Matches x[:, 1:] and x[:, :-1], which pair each token with the next."""
    parts = index if isinstance(index, tuple) else ()
    dim = 0
    for position, part in enumerate(parts):
        if part is Ellipsis:
            dim = input.ndim - sum(each is not None for each in parts[position + 1 :])
        elif _drops_one(part) and input.size(dim) == tokens:
            return True
        dim += part is not None and part is not Ellipsis
    return False


def _drops_one(part: Any) -> bool:
    if not isinstance(part, slice) or part.step is not None:
        return False
    start, stop = (each if isinstance(each, int) else None for each in (part.start, part.stop))
    return (start == 1 and part.stop is None) or stop == -1


def _softmax(tokens: int, input: Tensor, *_: Any, **__: Any) -> bool:
    """Matches a softmax of [batch, heads, tokens, tokens]."""
    return input.ndim == 4 and input.size(2) == input.size(3) == tokens


def _fused(tokens: int, *args: Any, **kwargs: Any) -> bool:
    """Matches a first operand in any layout. A packed one has the batch's rows end to end."""
    shape = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)).shape
    return tokens in shape[1:-1] or (len(shape) < 4 and shape[0] % tokens == 0)


def _table(*entries: tuple[Any, str, Test]) -> dict[Any, tuple[str, Test]]:
    return {
        getattr(owner, name): (name, test)
        for owners, names, test in entries
        for owner in owners
        for name in names.split()
    }


_MIXERS = _table(
    ([torch, Tensor], "cumsum cumprod cummax cummin logcumsumexp", _scan),
    ([torch, Tensor], "flip", _flip),
    ([torch, Tensor], "roll", _roll),
    ([torch, Tensor, F], "softmax", _softmax),
    ([torch.fft], "fft rfft", _transform),
    ([torch], "conv1d conv_transpose1d", _convolution),
    ([torch], "conv2d", _image_convolution),
    ([torch], "lstm gru rnn_tanh rnn_relu", _recurrence),
    ([torch], "stack", _stack),
    ([F], "avg_pool1d max_pool1d", _sliding),
    ([F], "pad", _pad),
    ([Tensor], "__getitem__", shifts),
)
_KINDS = {
    _convolution: "a convolution",
    _image_convolution: "a convolution",
    _recurrence: "a recurrence",
    _stack: "the end of a recurrence",
    _pad: "a shift, or the start of a convolution",
    shifts: "a shift by slicing",
    _softmax: "attention of the model's own",
}
_NPU_MIXERS = re.compile(
    "npu_.*(?:(?:fusion|flash|floyd|sparse|multi_head|compress|select)_attention|attention_score"
    "|masked_softmax|causal_conv1d|delta_rule|lstm$|gru$)"
)


@cache
def add_npu_operators() -> None:
    """torch_npu's fused attention, convolutions and recurrences, which grow with each release."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = qualified.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace == "npu" and _NPU_MIXERS.match(name):
            packet = getattr(torch.ops.npu, name)
            _MIXERS[packet] = _MIXERS[getattr(packet, overload or "default")] = name, _fused


@torch.library.custom_op("weft::refuse_mixing", mutates_args=())
def _refuse(number: int, what: str) -> None:
    """An operator, so that compiled code raises when it runs, and not while it is traced."""
    plan = Plan.numbered(number)
    plan.group.refuse(
        "context_parallel",
        f"{what} mixes tokens, but would see only this rank's {plan.own_tokens} of "
        f"{plan.length}: inside `with cp:` only scaled_dot_product_attention and cp's calls may. "
        "Put it in a module, and give that to cp.run_whole",
    )


keep_in_order(_refuse)
_refuse.register_fake(lambda number, what: None)


def _looks_up_indices(plan: Plan, indices: Tensor) -> bool:
    """Whether an embedding gets 0, 1, 2 and so on in the place of the tokens' positions."""
    if torch.compiler.is_compiling() or indices.shape[-1:] != (plan.own_tokens,):
        return False
    counted = torch.arange(plan.own_tokens, device=indices.device)
    is_right = (plan.own_positions.to(indices.device) == counted).all()
    return bool((indices == counted).all() & ~is_right)


def check(plan: Plan, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuses a call inside `with cp:` that mixes the shard's tokens."""
    if func is torch.ops.higher_order.flex_attention:
        if plan.own_tokens != plan.length and args[0].size(2) == plan.own_tokens:
            _refuse(plan.number, "flex_attention")
    elif coverage.is_probed or not 1 < plan.own_tokens < plan.length:
        return
    elif func is F.embedding and plan.own_tokens > 4 and _looks_up_indices(plan, args[0]):
        plan.group.refuse(
            "context_parallel",
            f"an embedding got the indices 0 to {plan.own_tokens - 1}, but a token's position must "
            "be that in the whole sequence: take it from cp.positions",
        )
    elif func in _MIXERS:
        name, test = _MIXERS[func]
        if test(plan.own_tokens, *args, **kwargs):
            _refuse(plan.number, f"{name} ({_KINDS[test]})" if test in _KINDS else name)
