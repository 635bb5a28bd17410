"""The memory planner's smallest budget, as its error states it."""

import re

import pytest

import weft.torch


def smallest_budget(model, step):
    with pytest.raises(weft.InvalidArgumentError, match="smallest possible") as caught:
        weft.torch.auto_recompute(model, step, 1)
    return int(re.search(r"smallest possible is (\d+)", str(caught.value))[1])
