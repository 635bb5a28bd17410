"""Maps PyTorch's reductions to weft's, and does their local steps: scaling and combining."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import ReduceOp

from weft.torch._compat import factor_of
from weft.torch._tensors import values_of

_NAMES = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "product",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "bit_and",
    ReduceOp.BOR: "bit_or",
    ReduceOp.BXOR: "bit_xor",
}

# Keyed by a ReduceOp's hash, which equals its kind and is quicker to read. PREMUL_SUM is not here.
OPS = {hash(ReduceOp(kind)): name for kind, name in _NAMES.items()}

_OF_TWO: dict[str, Any] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
}


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class Reduction(NamedTuple):
    op: str = "sum"
    factor: float | Tensor | None = None  # of PREMUL_SUM, which multiplies this rank's inputs

    @classmethod
    def of(cls, opts: Any) -> Reduction:
        if opts is None:
            return cls()
        given = opts.reduceOp
        op = OPS.get(hash(given))
        return cls(op) if op else cls("sum", factor_of(given))

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which the inputs are sent.

        C cannot add float8. 16-bit inputs with a factor are widened too, so that they neither
        overflow nor round before the sum.
        """
        narrow = 1 if self.factor is None else 2
        return torch.float32 if dtype.is_floating_point and dtype.itemsize <= narrow else dtype

    def check_factor(self, dtype: torch.dtype) -> None:
        factor = self.factor
        if isinstance(factor, Tensor):
            factor = values_of(factor, "the factor").detach().reshape(())
        if factor is None or _is_inexact(dtype):
            return
        if dtype == torch.bool or not float(factor).is_integer():
            raise ValueError(
                f"the factor is {float(factor)} and the type {dtype}, but PREMUL_SUM needs "
                "floats, or integers and a whole factor"
            )

    def scale(self, inputs: Tensor) -> Tensor:
        """Multiplies by the factor, in place."""
        self.check_factor(inputs.dtype)
        factor = self.factor
        if isinstance(factor, Tensor):
            factor = values_of(factor, "the factor").detach().reshape(())
        if factor is None:
            return inputs
        return inputs.mul_(factor if _is_inexact(inputs.dtype) else int(factor))

    def combine(self, inputs: Sequence[Tensor]) -> Tensor:
        """Reduces two or more of this rank's tensors into a new tensor."""
        dtype = inputs[0].dtype
        if self.op == "avg" and not _is_inexact(dtype):
            raise ValueError(f"the type is {dtype}, but the mean of several tensors needs floats")
        wide = torch.promote_types(dtype, torch.float32) if _is_inexact(dtype) else dtype
        total: Tensor = functools.reduce(_OF_TWO[self.op], (t.detach().to(wide) for t in inputs))
        return (total / len(inputs) if self.op == "avg" else total).to(dtype)
