"""Autocast, for the commonest of the operators that torch_npu casts."""

import functools

import torch

_LOWERED = (
    *("addmm", "baddbmm", "bmm", "conv1d", "conv2d", "einsum", "linear", "matmul", "mm"),
    "scaled_dot_product_attention",
)
_IN_FLOAT32 = (
    *("cross_entropy_loss", "exp", "layer_norm", "log", "log_softmax.int", "mse_loss"),
    *("nll_loss", "pow.Tensor_Scalar", "rsqrt", "softmax.int"),
)

_KEY = torch._C.DispatchKey.AutocastPrivateUse1
_aten, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def _kernel(name, /, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu") if name in _LOWERED else torch.float32

    def cast(value):
        if isinstance(value, list):
            return [cast(each) for each in value]
        is_eligible = torch.is_tensor(value) and value.is_npu and value.is_floating_point()
        return value.to(dtype) if is_eligible else value

    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        return operator(*map(cast, args), **kwargs)


def install():
    _others.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for name in (*_LOWERED, *_IN_FLOAT32):
        _aten.impl(name, functools.partial(_kernel, name), _KEY.name)
