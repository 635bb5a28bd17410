"""torch_npu's fused attention, behind the interface of base_kernel.py."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from weft.torch import _device
from weft.torch._attention.base_kernel import Grads, Kernel, Kernels, Saved
from weft.torch._attention.math_kernel import Math
from weft.torch._attention.problems import Problem
from weft.torch._attention.scoring import Scoring
from weft.torch._attention.uploads import Uploader

_MOST_TOKENS = 10**6
_MOST_SEQUENCES = 1024
_ANY_MASK, _BOTTOM_RIGHT_CAUSAL, _BAND = 1, 3, 4  # values of `sparse_mode`
_MASK_SIDE = 2048
# The softmax's maximum and sum each have so many copies, and the gradient reads all of them.
_SLOTS = 8


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """Both modes take this mask, whatever the lengths and the band. True hides a key."""
    return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool, device="cpu").triu_(1).to(device)


def _mask_options(problem: Problem, device: torch.device) -> dict[str, Any]:
    """Without a mask the operators ignore the mode, and hide nothing."""
    left, right = problem.left, problem.right
    if left is None and right is None:
        return {}
    if left is None and right == 0:
        return {"atten_mask": _causal_mask(device), "sparse_mode": _BOTTOM_RIGHT_CAUSAL}
    return {
        "atten_mask": _causal_mask(device),
        "sparse_mode": _BAND,
        "pre_tockens": problem.most_keys if left is None else left,
        "next_tockens": problem.most_queries if right is None else right,
    }


class Fusion(Kernel):
    """Every query of a band sees a key, so no call needs the slow mode for hidden rows."""

    most_heads = 256

    def __init__(self, problem: Problem, upload: Uploader) -> None:
        super().__init__(problem, upload)
        self.layout = "TND" if self.is_packed else "BSND"
        self.options = {} if self.is_tile else _mask_options(problem, upload.device)
        if self.is_packed:
            self.options |= {
                "actual_seq_qlen": [*itertools.accumulate(len(b.queries) for b in problem.bands)],
                "actual_seq_kvlen": [*itertools.accumulate(len(b.keys) for b in problem.bands)],
                # By default the maximum and the sum are in another order than their shape says.
                "softmax_layout": "TND",
            }

    @staticmethod
    def takes(problem: Problem) -> bool:
        return (
            problem.bands[0].is_kept_by(problem.left, problem.right)
            and len(problem.bands) <= _MOST_SEQUENCES
            and max(len(problem.queries), len(problem.keys)) <= _MOST_TOKENS
        )

    @staticmethod
    def takes_sizes(head_size: int, value_size: int) -> bool:
        return value_size <= head_size

    def _options(self, q: Tensor, scoring: Scoring) -> tuple[dict[str, Any], Tensor | None]:
        """With what the log-sum-exp then lacks."""
        return self.options, None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        options, offset = self._options(q, scoring)
        inputs = (q[0], k[0], v[0]) if self.is_packed else (q, k, v)
        out, maxima, sums, *_ = torch.ops.npu.npu_fusion_attention(
            *inputs, q.shape[2], self.layout, scale=scoring.scale, **options
        )
        lse = sums[..., :1].log().add_(maxima[..., :1])
        out, lse = (out[None], lse[None]) if self.is_packed else (out, lse.transpose(1, 2))
        return out, lse if offset is None else lse + offset

    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        (out, grad, lse), (options, offset) = saved, self._options(q, scoring)
        lse = lse if offset is None else lse - offset
        *inputs, out = (each[0] if self.is_packed else each for each in (q, k, v, grad, out))
        lse = lse[0] if self.is_packed else lse.transpose(1, 2)
        # The operator's weights are exp(score - maximum) / sum, so (lse, 1) gives the same ones.
        maxima = lse.expand(*lse.shape[:-1], _SLOTS).contiguous()
        grads: Sequence[Tensor] = torch.ops.npu.npu_fusion_attention_grad(
            *inputs,
            q.shape[2],
            self.layout,
            softmax_max=maxima,
            softmax_sum=torch.ones_like(maxima),
            attention_in=out,
            scale_value=scoring.scale,
            **options,
        )[:3]
        return [each[None] for each in grads] if self.is_packed else grads


class UnpackedFusion(Fusion):
    """One call for each sequence, with one size: older documents allow no other."""

    @staticmethod
    def takes(problem: Problem) -> bool:
        return len(problem.bands) == 1 and Fusion.takes(problem)

    @staticmethod
    def takes_sizes(head_size: int, value_size: int) -> bool:
        return head_size == value_size


class BiasedFusion(UnpackedFusion):
    """For ALiBi, as the operators' `pse`. Their compact form of it needs square blocks."""

    tile_heights = 256, 512
    most_tile_keys = _MOST_TOKENS

    @staticmethod
    def takes(problem: Problem) -> bool:
        return False

    def _options(self, q: Tensor, scoring: Scoring) -> tuple[dict[str, Any], Tensor | None]:
        assert scoring.alibi
        hidden = self.hidden(q)
        bias = q.new_empty((1, q.shape[2], *hidden.shape), dtype=torch.float32)
        # The operators scale the sum of the product and the bias.
        offset = scoring.alibi.write_bias(bias, hidden, scoring.scale)
        return {"pse": bias.to(q.dtype), "atten_mask": hidden, "sparse_mode": _ANY_MASK}, offset


@cache
def _fusion() -> type[Fusion]:
    """Packing needs `softmax_layout`. An old CANN lacks it, and on a 950 torch_npu drops it."""
    npu = _device.module()
    has_layout = npu.utils._is_gte_cann_version("8.3.RC1")
    return Fusion if has_layout and "Ascend950" not in npu.get_device_name() else UnpackedFusion


def allowed(q: Tensor, has_alibi: bool) -> Kernels:
    """`sdpa_kernel(SDPBackend.MATH)` turns the fused operator off."""
    wants_math = torch._C._get_math_sdp_enabled() and not torch._C._get_flash_sdp_enabled()
    # The bias could overflow float16, and the documents allow no infinite one.
    if wants_math or (has_alibi and q.dtype == torch.float16):
        return (Math,)
    return BiasedFusion if has_alibi else _fusion(), Math
