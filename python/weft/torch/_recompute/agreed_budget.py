"""The budget that all ranks plan for, which for "auto" is what their optimizers leave free."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch
from torch import nn

from weft.torch._recompute.budget import AUTO_SHARE, format_bytes, free_bytes
from weft.torch._recompute.optimizers import needs_of
from weft.torch._recompute.ranks import Ranks


class Budget(NamedTuple):
    wanted: int
    most: int  # if nothing fits `wanted`: a guess at an optimizer is no reason to refuse

    def for_peak(self, peak: int) -> int:
        """The budget of a plan with that peak, which is at most `most`."""
        if peak > self.wanted:
            warnings.warn(
                f"budget is 'auto', and the smallest plan leaves {format_bytes(self.most - peak)} "
                f"for an optimizer, but AdamW would need {format_bytes(self.most - self.wanted)} "
                "or more; make the optimizer first to have it checked",
                RuntimeWarning,
                stacklevel=2,
            )
        return max(self.wanted, peak)


def _automatic(model: nn.Module, device: torch.device, sharers: int) -> Budget:
    """An optimizer's temporaries come when the activations have gone, so they share the budget."""
    needs = needs_of(model, device)
    free = free_bytes(device, sharers)
    if (least := needs.state_bytes + needs.stepping_bytes) > free:
        raise ValueError(
            f"budget is 'auto' and {format_bytes(free)} are free, but the gradients and the "
            f"optimizer need {format_bytes(least)}, whatever is recomputed"
        )
    most = max(0, int(AUTO_SHARE * free) - needs.state_bytes)
    return Budget(max(0, most - needs.guessed_bytes), most)


def agree_on_budget(
    own: int | None, model: nn.Module, device: torch.device, ranks: Ranks
) -> Budget:
    """A collective that gives the smallest. None stands for "auto"."""
    sharers = ranks.count_sharing(device)
    with ranks.checking():
        budget = _automatic(model, device, sharers) if own is None else Budget(own, own)
    return Budget(*(min(ranks.gather(each)) for each in budget))
