"""Attention from plain operators, for what no fused kernel can or may do."""

from __future__ import annotations

import torch
from torch import Tensor

from weft.torch._attention.base_kernel import Grads, Kernel, Saved
from weft.torch._attention.problems import Problem
from weft.torch._attention.scoring import Scoring

_LARGEST = torch.finfo(torch.float32).max


def _by_head(tensor: Tensor) -> Tensor:
    """Float32 [batch, head, token, size]."""
    moved = tensor.transpose(1, 2)
    return moved.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _grouped(of_queries: Tensor, kv_heads: int) -> Tensor:
    """A group's heads become more queries of their KV head, so no key is repeated."""
    return of_queries.view(len(of_queries), kv_heads, -1, of_queries.shape[3])


def _product(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    return (_grouped(of_queries, of_keys.shape[1]) @ of_keys).view(*of_queries.shape[:3], -1)


def _summed_over_queries(left: Tensor, right: Tensor, kv_heads: int) -> Tensor:
    return _grouped(left, kv_heads).mT @ _grouped(right, kv_heads)


def _tanh(q: Tensor, k: Tensor, scoring: Scoring) -> Tensor:
    """The capped scores, in multiples of the cap."""
    return _product(q, k.mT).mul_(min(scoring.scale / scoring.softcap, _LARGEST)).tanh_()


class Math(Kernel):
    """It computes in float32, on scores of [batch, head, query, key].

    Keys are not tiled. That would add launches, and 128 queries' scores are no larger than a
    float32 copy of q with heads of 128.
    """

    tile_heights = 128, 512

    @staticmethod
    def takes(problem: Problem) -> bool:
        return False

    def _biased(self, scores: Tensor, scoring: Scoring) -> Tensor:
        """Adds ALiBi and the mask, in place."""
        if alibi := scoring.alibi:
            scores.addcmul_(alibi.slopes[:, None, None], alibi.distances(), value=-1)
        if not self.problem.is_full:
            scores.masked_fill_(self.hidden(scores), -torch.inf)
        return scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            q, k, v = map(_by_head, (q, k, v))
            if scoring.softcap:
                scores = _tanh(q, k, scoring).mul_(scoring.softcap)
            else:
                scores = _product(q * scoring.scale, k.mT)
            largest = self._biased(scores, scoring).amax(3, keepdim=True)
            weights = scores.sub_(largest).exp_()
            sums = weights.sum(3, keepdim=True)
            lse = sums.log().add_(largest)
            if dropout := scoring.dropout:
                weights.masked_fill_(dropout.dropped(), 0)
                sums.div_(dropout.scale)
            return _product(weights, v).div_(sums).transpose(1, 2), lse.transpose(1, 2)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        with torch.autocast(q.device.type, enabled=False):
            q, k, v, out, grad, lse = map(_by_head, (q, k, v, *saved))
            tanh = _tanh(q, k, scoring) if scoring.softcap else None
            scores = _product(q * scoring.scale, k.mT) if tanh is None else tanh * scoring.softcap
            weights = self._biased(scores, scoring).sub_(lse).exp_()
            delta = (out * grad).sum(3, keepdim=True)

            dropout = scoring.dropout
            dropped, grad = (dropout.dropped(), grad * dropout.scale) if dropout else (None, grad)
            of_weights = _product(grad, v.mT)
            if dropped is not None:
                of_weights.masked_fill_(dropped, 0)
            of_scores = of_weights.sub_(delta).mul_(weights)
            if dropped is not None:
                weights.masked_fill_(dropped, 0)
            if tanh is not None:
                of_scores.addcmul_(of_scores, tanh.square_(), value=-1)
            grads = (
                _product(of_scores, k).mul_(scoring.scale),
                _summed_over_queries(of_scores, q * scoring.scale, k.shape[1]),
                _summed_over_queries(weights, grad, k.shape[1]),
            )
            return [each.transpose(1, 2) for each in grads]
