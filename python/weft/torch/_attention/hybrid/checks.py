"""The checks that the recurrence and the convolution share."""

from __future__ import annotations

from torch import Tensor

from weft.torch._attention.checks import check_finds_mask
from weft.torch._attention.plan import Plan
from weft.torch._tensors import check_no_tangent, values_of


def check_causal(plan: Plan) -> None:
    if not plan.causal:
        raise ValueError("the ContextParallel has causal=False, but must be causal")


def check_shards(plan: Plan, given: dict[str, Tensor], dims: dict[str, str]) -> list[Tensor]:
    """`dims` names the dimensions of each tensor, of which "batch" and "tokens" are checked."""
    check_finds_mask(plan)
    tensors = [values_of(each, name) for name, each in given.items()]
    check_no_tangent(*tensors)
    known = {"tokens": plan.own_tokens} | ({"batch": plan.mask_rows} if plan.mask_rows > 1 else {})
    for name, tensor in zip(given, tensors, strict=True):
        if tensor.device != tensors[0].device:
            raise ValueError(
                f"{name} is on {tensor.device}, but must be on {tensors[0].device} as "
                f"{next(iter(given))} is"
            )
        if not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype}, but must have a floating-point type")
        wanted = [known.get(each, each) for each in dims[name].split(", ")]
        sizes = zip(wanted, tensor.shape, strict=False)
        if tensor.ndim != len(wanted) or any(a != b for a, b in sizes if isinstance(a, int)):
            shard = f": this rank holds {plan.own_tokens} of the {plan.length} tokens"
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but must be "
                f"[{', '.join(map(str, wanted))}]{shard if 'tokens' in dims[name] else ''}"
            )
    return tensors
