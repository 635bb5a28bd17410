"""Lets negative, conjugate and zero tensors reach the back end as they are.

PyTorch's collective operators do not declare what they write. So the dispatcher's fallbacks hand
the back end a resolved copy of such a tensor, and the result never reaches the caller's. These
kernels take the fallbacks' place in groups on weft, and leave other groups to them.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet

from weft.torch import _device
from weft.torch._c10d.backend import backend_of

_library = torch.library.Library("c10d", "IMPL")


def _pass_through(operator: Any, key: DispatchKey, group_index: int) -> None:
    fallback = torch.library.get_kernel(operator, key)
    below = torch._C._dispatch_keyset_full_after(key)

    def kernel(keys: DispatchKeySet, *args: Any) -> Any:
        accelerator = _device.accelerator()
        device = accelerator.type if keys.has(accelerator.dispatch_key) else "cpu"
        if backend_of(dist.ProcessGroup.unbox(args[group_index]), device):
            return operator.redispatch(keys & below, *args)
        return fallback.call_boxed(keys, *args)

    _library.impl(operator, kernel, key.name, with_keyset=True)


def register_kernels() -> None:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            names = [argument.name for argument in operator._schema.arguments]
            if "process_group" in names:
                for key in (DispatchKey.Negative, DispatchKey.Conjugate, DispatchKey.ZeroTensor):
                    _pass_through(operator, key, names.index("process_group"))
