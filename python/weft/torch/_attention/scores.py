"""The options of an attention call that change its scores and weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from weft.torch._tensors import values_of


class Scores(NamedTuple):
    """As `cp.attention` describes them, in the order of the operators' arguments."""

    softcap: float = 0.0
    dropout: float = 0.0
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    seed: Tensor | None = None  # dropout's: one int64 on the CPU

    def seeded(self) -> Scores:
        """With a seed from the CPU's generator, whose state a checkpoint restores."""
        if self.dropout == 0:
            return self
        seed = torch.randint(2**63 - 1, (), device="cpu")
        return Scores(self.softcap, self.dropout, self.sinks, self.alibi_slopes, seed)

    def checked(self, q: Tensor) -> Scores:
        """With dense float32 tensors. C checks the values."""
        return self._replace(
            sinks=_by_head(self.sinks, "sinks", q),
            alibi_slopes=_by_head(self.alibi_slopes, "alibi_slopes", q),
        )


PLAIN = Scores()


def _by_head(tensor: Tensor | None, name: str, q: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    tensor = values_of(tensor, name)
    if tensor.shape != q.shape[1:2] or not tensor.is_floating_point():
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} and type {tensor.dtype}, but must hold one "
            f"float for each of q's {q.shape[1]} heads"
        )
    if not tensor.is_cpu and tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or with q")
    return tensor.float().contiguous()


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def read_scores(
    softcap: float | None,
    sinks: Tensor | Sequence[float] | None,
    alibi_slopes: Tensor | Sequence[float] | None,
    dropout: float,
) -> Scores | str:
    """A user's options, or what is wrong with their types."""
    for name, number in (("softcap", 0 if softcap is None else softcap), ("dropout", dropout)):
        if not _is_number(number):
            return f"{name} is {number!r}, but must be a number"
    tensors: list[Tensor | None] = []
    for name, values in (("sinks", sinks), ("alibi_slopes", alibi_slopes)):
        if isinstance(values, list | tuple) and all(_is_number(each) for each in values):
            tensors.append(torch.tensor(values, dtype=torch.float32, device="cpu"))
        elif values is None or isinstance(values, Tensor):
            tensors.append(values)
        else:
            return f"{name} is {values!r}, but must be a tensor or a list of numbers"
    if tensors[1] is not None and tensors[1].requires_grad and torch.is_grad_enabled():
        return "alibi_slopes requires a gradient, but attention gives it none: detach it"
    return Scores(float(softcap or 0), float(dropout), *tensors)
