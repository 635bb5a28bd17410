"""Adaptive recompute for PyTorch models. The solver and the agreement are the C library's."""

from weft.torch._recompute.auto import auto_recompute
from weft.torch._recompute.policy import RecomputePolicy
from weft.torch._recompute.solver import micro_batches_in_flight

__all__ = ["RecomputePolicy", "auto_recompute", "micro_batches_in_flight"]
