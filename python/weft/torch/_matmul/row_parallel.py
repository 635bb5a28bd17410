"""Making a tensor-parallel model's row-parallel layers use the fused product."""

from __future__ import annotations

import functools
import inspect
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import weft
from weft.torch._groups import weft_group
from weft.torch._matmul import amx, shortcut
from weft.torch._matmul.functions import grouped_matmul_all_reduce, pack_weight
from weft.torch._matmul.problems import Problem, describe
from weft.torch._tensors import FLOAT_TYPES

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def _summed_dim(module: nn.Module) -> int | None:
    """The dimension of its mesh along which a plain linear layer's input features are split."""
    weight = module._parameters.get("weight")
    if type(module).forward is not nn.Linear.forward or not isinstance(weight, DTensor):
        return None
    split = [dim for dim, each in enumerate(weight.placements) if not each.is_replicate()]
    is_by_input = len(split) == 1 and weight.placements[split[0]] in (Shard(1), Shard(-1))
    bias = module._parameters.get("bias")
    has_whole_bias = all(each.is_replicate() for each in getattr(bias, "placements", ()))
    return split[0] if is_by_input and has_whole_bias and weight.dtype in FLOAT_TYPES else None


def _transformers_style(forward: Any) -> Any:
    """transformers replaces a layer's `forward` by a closure over its row-parallel style."""
    is_closure = inspect.isfunction(forward) and forward.__module__.startswith("transformers.")
    style = inspect.getclosurevars(forward).nonlocals.get("self") if is_closure else None
    is_known = type(style).__name__ in ("RowwiseParallel", "UnitRowwiseParallel")
    return style if is_known else None


def _gives_whole_output(layer: nn.Module) -> bool:
    """PyTorch's style has a hook that closes over a function with the output's placements."""
    hooks = filter(inspect.isfunction, layer._forward_hooks.values())
    functions = (inspect.getclosurevars(each).nonlocals.get("output_fn") for each in hooks)
    layouts = (each.args[0] for each in functions if isinstance(each, functools.partial))
    return all(each == (Replicate(),) for each in layouts)


class _Packed:
    """A packed copy of a weight, for as long as nothing may have written to the weight.

    A tensor's version misses writes through `.data` and by collectives. But a storage that is
    marked copy-on-write loses the mark whenever anything takes a writable pointer to it. With no
    other owner, that copies nothing.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._panels = weight, None
        if weight.is_cpu and not amx.applies_to(weight):
            panels = pack_weight(weight.T).panels
            try:
                torch._lazy_clone(weight)
            except RuntimeError:  # its memory is shared, or a file's
                return
            self._panels = panels

    def panels(self, weight: Tensor) -> Tensor | None:
        if weight is not self._weight or not torch._C._is_cow_tensor(weight):
            self._weight, self._panels = weight, None
        return self._panels


class _FusedForward:
    """Stands for a layer's `forward`, and leaves training and unusual calls to that."""

    def __init__(self, layer: Any, unfused: Any, dim: int) -> None:
        self.unfused, self._layer, self._dim = unfused, layer, dim
        self._mesh, self._placements = layer.weight.device_mesh, layer.weight.placements
        self._packed: _Packed | None = _Packed(layer.weight._local_tensor)
        style = _transformers_style(unfused)
        self._takes_slices = (
            style is not None and style.use_local_output and style.output_layouts == Replicate()
        ) and style.input_layouts == Shard(-1)
        # The hooks of PyTorch's style give and take DTensors.
        self._takes_dtensors = style is None

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds its group again, and reads its own weight."""
        state = vars(self) | {"_packed": None}
        state.pop("_group", None)
        return state

    @functools.cached_property
    def _group(self) -> weft.Group:
        return weft_group(self._mesh.get_group(self._dim))

    def _multiply(self, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        bias = bias._local_tensor if isinstance(bias, DTensor) else bias
        rows, panels = x.flatten(0, -2), self._packed.panels(weight) if self._packed else None
        if panels is not None and shortcut.can_read(rows, panels, bias):
            y = rows.new_empty(len(rows), len(weight))
            describe([Problem(rows, panels, y, bias)]).run(self._group, "all_reduce")
        else:
            [y] = grouped_matmul_all_reduce(rows, weight.T, self._group, bias)
        return y.view(*x.shape[:-1], len(weight))

    def _is_slice(self, x: Tensor) -> bool:
        if not isinstance(x, DTensor):
            return self._takes_slices
        wanted = [
            Shard(x.ndim - 1) if dim == self._dim else Replicate() for dim in range(self._mesh.ndim)
        ]
        return self._takes_dtensors and (x.device_mesh, [*x.placements]) == (self._mesh, wanted)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        weight, bias = self._layer._parameters["weight"], self._layer._parameters["bias"]
        is_usual = (
            not (torch.is_grad_enabled() or torch.compiler.is_compiling() or kwargs)
            and len(args) == 1
            and args[0].ndim > 1
            and getattr(weight, "placements", None) == self._placements
            and weight.dtype in FLOAT_TYPES
            and self._is_slice(args[0])
        )
        if not is_usual:
            return self.unfused(*args, **kwargs)
        if not isinstance(x := args[0], DTensor):
            return self._multiply(x, weight._local_tensor, bias)
        y = self._multiply(x.to_local(), weight._local_tensor, bias)
        return DTensor.from_local(y, self._mesh, [Replicate()] * self._mesh.ndim, run_check=False)


def fuse_row_parallel(model: AnyModule) -> AnyModule:
    """Fuses each row-parallel layer's product with its all-reduce, in place.

    The model has been split by transformers' `tp_plan` or by `parallelize_module`. The layers are
    fused whenever gradients are off. Parameters, hooks and checkpoints stay as they are. On the CPU
    a layer also keeps a packed copy of its weight, until the weight may have changed: another call
    packs it again.
    """
    if not isinstance(model, nn.Module):
        raise weft.InvalidArgumentError(
            f"fuse_row_parallel: model is a {type(model).__name__}, but must be a Module"
        )
    dims = {each: dim for each in model.modules() if (dim := _summed_dim(each)) is not None}
    for layer, dim in dims.items():
        unfused = getattr(layer.forward, "unfused", layer.forward)
        is_known = _transformers_style(unfused) or (
            getattr(unfused, "__func__", None) is nn.Linear.forward
        )
        if is_known and _gives_whole_output(layer):
            layer.forward = _FusedForward(layer, unfused, dim)
    if not dims and dist.is_initialized() and dist.get_world_size() > 1:
        raise weft.InvalidArgumentError(
            f"fuse_row_parallel: {type(model).__name__} has no nn.Linear whose weight is a DTensor "
            'that is split by its input features: load the model with tp_plan="auto" and '
            "transformers 5.17 or later, or split it with RowwiseParallel"
        )
    return model
