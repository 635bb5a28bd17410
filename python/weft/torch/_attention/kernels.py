"""PyTorch's attention kernels, behind one interface.

Tensors are [batch, token, head, size], and k and v may have fewer heads than q. The log-sum-exp is
float32, with a size of 1. A backward pass takes the `out` and `lse` of all keys, not just its own.
"""

from __future__ import annotations

import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from weft.torch import _device
from weft.torch._attention.problems import Band, Problem, pack
from weft.torch._attention.uploads import Uploader

aten = torch.ops.aten

_ALIGNMENT = 16  # bytes, of every row that a fused kernel loads
# Flash pads each sequence's float32 gradient by 128 tokens.
_MOST_SEQUENCES = 1024


def padded_size(tensor: Tensor) -> int:
    return tensor.shape[-1] + -tensor.shape[-1] % (_ALIGNMENT // tensor.itemsize)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it, and else a copy with its heads padded."""
    *steps, last = tensor.stride()
    size, padded = tensor.shape[-1], padded_size(tensor)
    if (
        last == 1
        and size == padded
        and tensor.data_ptr() % _ALIGNMENT == 0
        and all(step > 0 and step * tensor.itemsize % _ALIGNMENT == 0 for step in steps)
    ):
        return tensor
    copy = (tensor.new_empty if size == padded else tensor.new_zeros)((*tensor.shape[:-1], padded))
    copy[..., :size].copy_(tensor)
    return copy


def laid_like(model: Tensor, tensor: Tensor) -> Tensor:
    """With the strides of `torch.empty_like(model)`. It is a copy only if it has to be."""
    order = sorted(range(model.ndim), key=model.stride, reverse=True)
    if tensor.dtype == model.dtype and tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_like(model).copy_(tensor)


def _by_head(lse: Tensor) -> Tensor:
    """Dense [batch, head, token]. The kernels assume that, and do not check it."""
    moved = lse[..., 0].transpose(1, 2)
    if not moved.is_contiguous() or moved.data_ptr() % _ALIGNMENT:
        moved = moved.clone(memory_format=torch.contiguous_format)
    return moved.view(-1).view(moved.shape)


def _by_token(lse: Tensor) -> Tensor:
    return lse.transpose(1, 2)[..., None]


def _hidden(problem: Problem, like: Tensor) -> Tensor:
    """[query, key], of a single band."""
    queries, keys = problem.most_queries, problem.most_keys
    seen = like.new_ones((queries, keys), dtype=torch.bool)
    if problem.left is not None:
        seen.triu_(keys - queries - problem.left)
    if problem.right is not None:
        seen.tril_(keys - queries + problem.right)
    return seen.logical_not_()


def _starts(problem: Problem, upload: Uploader) -> Sequence[Tensor | None]:
    """Of the sequences' queries and of their keys, if there are several sequences."""
    if len(problem.bands) == 1:
        return None, None
    lengths = [[0, 0]] + [[len(band.queries), len(band.keys)] for band in problem.bands]
    return [upload(each) for each in torch.tensor(lengths, device="cpu").cumsum(0).int().T]


def _is_full_or_causal(problem: Problem) -> bool:
    """For kernels that take one sequence, and whose causal mask starts at the top left."""
    is_square = problem.most_queries == problem.most_keys
    is_plain = problem.right is None or (problem.right == 0 and is_square)
    return is_plain and problem.left is None and len(problem.bands) == 1


class Kernel(ABC):
    """A kernel that is set up for one problem."""

    # A band that it does not take is cut into tiles of so many queries, each with a mask tensor.
    tile_height: ClassVar[int | None] = None
    most_heads: ClassVar[int] = sys.maxsize  # of q, in one call

    def __init__(self, problem: Problem, upload: Uploader) -> None:
        self.problem = problem

    @staticmethod
    @abstractmethod
    def takes(problem: Problem) -> bool:
        """Whether the kernel computes the problem without a mask tensor."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        """The gradients of q, k and v."""


class Cudnn(Kernel):
    @staticmethod
    def takes(problem: Problem) -> bool:
        """A small problem is not worth compiling."""
        return _is_full_or_causal(problem) and min(problem.most_queries, problem.most_keys) >= 64

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        inputs = (each.transpose(1, 2) for each in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *inputs, None, True, 0.0, self.problem.right == 0, scale=scale
        )
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        # PyTorch finds a compiled graph by the strides of q, k and v alone, and the graph reads
        # the other tensors by the strides that they had in its first call.
        tensors = laid_like(q, grad), q, k, v, laid_like(q, out)
        seed = q.new_empty((), dtype=torch.int64)  # dropout's, which is not read
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            *(each.transpose(1, 2) for each in tensors),
            _by_head(lse)[..., None],
            *(seed, seed, None, None, None, q.shape[1], k.shape[1], 0.0, self.problem.right == 0),
            scale=scale,
        )
        return [each.transpose(1, 2) for each in grads]


class Flash(Kernel):
    def __init__(self, problem: Problem, upload: Uploader) -> None:
        super().__init__(problem, upload)
        self.is_packed = len(problem.bands) > 1
        # For sequences of one query each, it would put a group's heads in the place of the tokens,
        # and return the log-sum-exp in that order.
        most_queries = max(problem.most_queries, 2) if self.is_packed else problem.most_queries
        lengths = *_starts(problem, upload), most_queries, problem.most_keys
        self.arguments = *lengths, 0.0, problem.right == 0
        self.window = {"window_size_left": problem.left, "window_size_right": problem.right}

    @staticmethod
    def takes(problem: Problem) -> bool:
        is_kept = problem.bands[0].is_kept_by(problem.left, problem.right)
        return is_kept and len(problem.bands) <= _MOST_SEQUENCES

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        inputs = (q[0], k[0], v[0]) if self.is_packed else (q, k, v)
        out, lse, *_ = aten._flash_attention_forward.default(
            *inputs, *self.arguments, False, scale=scale, **self.window
        )
        return (out[None], _by_token(lse[None])) if self.is_packed else (out, _by_token(lse))

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        tensors = [grad, q, k, v, out, _by_head(lse)]
        if self.is_packed:
            tensors = [each[0] for each in tensors]
        state = q.new_empty(2, dtype=torch.uint64)  # dropout's, which is not read
        grads: Sequence[Tensor] = aten._flash_attention_backward.default(
            *tensors, *self.arguments, state, state, scale=scale, **self.window
        )
        return [each[None] for each in grads] if self.is_packed else grads


class Efficient(Kernel):
    """The only fused kernel for float32. It runs once for each head of a group, on the same keys.

    Its own window is left unused: the backward pass misplaces it if keys outnumber queries.
    """

    tile_height = 512
    _NO_MASK, _TOP_LEFT, _BOTTOM_RIGHT = range(3)
    _LSE_MULTIPLE, _BIAS_MULTIPLE = 32, 16

    def __init__(self, problem: Problem, upload: Uploader) -> None:
        super().__init__(problem, upload)
        self.starts = _starts(problem, upload)
        self.mask = self._NO_MASK
        if self.takes(problem) and problem.right == 0:
            is_square = len(problem.queries) == len(problem.keys)
            self.mask = self._TOP_LEFT if is_square else self._BOTTOM_RIGHT
        # Its log-sum-exp is [sequence, head, lse_width].
        self.lse_width = problem.most_queries + -problem.most_queries % self._LSE_MULTIPLE
        self.lse_indices = None
        if len(problem.bands) > 1:
            starts = itertools.count(0, self.lse_width)
            indices = [
                torch.arange(len(b.queries), device="cpu") + next(starts) for b in problem.bands
            ]
            self.lse_indices = upload(torch.cat(indices))

    @staticmethod
    def takes(problem: Problem) -> bool:
        """It pads every sequence to the longest, so those of one call must be alike."""
        count = len(problem.bands)
        is_alike = count * problem.most_queries <= 4 * len(problem.queries)
        return problem.left is None and not problem.right and is_alike and Flash.takes(problem)

    def _bias(self, q: Tensor, heads: int) -> Tensor | None:
        if self.takes(self.problem):
            return None
        queries, keys = self.problem.most_queries, self.problem.most_keys
        bias = q.new_zeros((queries, keys + -keys % self._BIAS_MULTIPLE))[:, :keys]
        return bias.masked_fill_(_hidden(self.problem, q), -torch.inf).expand(len(q), heads, -1, -1)

    def _unpadded(self, lse: Tensor) -> Tensor:
        if self.lse_indices is None:
            return _by_token(lse[..., : self.problem.most_queries])
        return _by_token(lse.transpose(0, 1).flatten(1).index_select(1, self.lse_indices)[None])

    def _padded(self, lse: Tensor) -> Tensor:
        """With infinity, which gives the queries beyond the last no weight."""
        lse = _by_head(lse)
        if self.lse_indices is None:
            missing = self.lse_width - lse.shape[2]
            return F.pad(lse, (0, missing), value=torch.inf) if missing else lse
        padded = lse.new_full((lse.shape[1], len(self.problem.bands), self.lse_width), torch.inf)
        padded.flatten(1).index_copy_(1, self.lse_indices, lse[0])
        return padded.transpose(0, 1).contiguous()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        group, bias = q.shape[2] // k.shape[2], self._bias(q, k.shape[2])
        lengths = *self.starts, self.problem.most_queries, self.problem.most_keys
        outs, lses = [], []
        for head in range(group):
            out, lse, *_ = aten._efficient_attention_forward.default(
                q[:, :, head::group], k, v, bias, *lengths, 0.0, self.mask, True, scale=scale
            )
            outs.append(out)
            lses.append(self._unpadded(lse))
        return _interleaved(outs), _interleaved(lses)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        group, bias = q.shape[2] // k.shape[2], self._bias(q, k.shape[2])
        lengths = *self.starts, self.problem.most_queries, self.problem.most_keys
        seed = q.new_empty((), dtype=torch.int64)  # dropout's, which is not read
        of_q: list[Tensor] = []
        of_kv: list[Tensor] = []
        for head in range(group):
            at = slice(None), slice(None), slice(head, None, group)
            # It ignores the token stride of `out`.
            tensors = grad[at], q[at], k, v, bias, out[at].contiguous()
            rest = self._padded(lse[at]), 0.0, seed, seed, self.mask, False
            grad_q, *parts, _ = aten._efficient_attention_backward.default(
                *tensors, *lengths, *rest, scale=scale
            )
            of_q.append(grad_q)
            of_kv = (
                [a.float().add_(b) for a, b in zip(of_kv, parts, strict=True)] if head else parts
            )
        return _interleaved(of_q), *of_kv


def _interleaved(parts: list[Tensor]) -> Tensor:
    """Part i has head i of every group."""
    return parts[0] if len(parts) == 1 else torch.stack(parts, 3).flatten(2, 3)


class CpuFlash(Kernel):
    """The kernel of `scaled_dot_product_attention` on the CPU."""

    tile_height = 256

    @staticmethod
    def takes(problem: Problem) -> bool:
        return _is_full_or_causal(problem)

    def _options(self, q: Tensor, scale: float) -> dict[str, object]:
        if self.takes(self.problem):
            return {"dropout_p": 0.0, "is_causal": self.problem.right == 0, "scale": scale}
        hidden = _hidden(self.problem, q)
        bias = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return {"dropout_p": 0.0, "is_causal": False, "attn_mask": bias, "scale": scale}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *(each.transpose(1, 2) for each in (q, k, v)), **self._options(q, scale)
        )
        return out.transpose(1, 2), _by_token(lse)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *(each.transpose(1, 2) for each in (grad, q, k, v, out, lse[..., 0])),
            **self._options(q, scale),
        )
        return [each.transpose(1, 2) for each in grads]


class Math(Kernel):
    """Plain operators in float32, for what no fused kernel can or may do."""

    tile_height = 128

    @staticmethod
    def takes(problem: Problem) -> bool:
        return False

    def _scores(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        """[batch, query, KV head, head of its group, key]."""
        scores = torch.einsum("bqhgd,bkhd->bqhgk", _grouped(q, k), k.float()).mul_(scale)
        return scores.masked_fill_(_hidden(self.problem, q)[:, None, None], -torch.inf)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            scores = self._scores(q, k, scale)
            lse = scores.logsumexp(-1, keepdim=True)
            out = torch.einsum("bqhgk,bkhd->bqhgd", scores.sub_(lse).exp_(), v.float())
        return out.flatten(2, 3), lse.flatten(2, 3)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, scale: float
    ) -> Sequence[Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            weights = self._scores(q, k, scale).sub_(_grouped(lse, k)).exp_()
            q, out, grad = (_grouped(each, k) for each in (q, out, grad))
            of_scores = torch.einsum("bqhgd,bkhd->bqhgk", grad, v.float())
            of_scores.sub_((out * grad).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
            return (
                torch.einsum("bqhgk,bkhd->bqhgd", of_scores, k.float()).flatten(2, 3),
                torch.einsum("bqhgk,bqhgd->bkhd", of_scores, q),
                torch.einsum("bqhgk,bqhgd->bkhd", weights, grad),
            )


def _grouped(tensor: Tensor, k: Tensor) -> Tensor:
    return torch.unflatten(tensor.float(), 2, (k.shape[2], -1))


Kernels: TypeAlias = tuple[type[Kernel], ...]

# This experiment of PyTorch's makes cuDNN read the log-sum-exp in another order.
_CUDNN_IS_RAGGED = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"
_BACKENDS: dict[int, type[Kernel]] = {
    SDPBackend.CUDNN_ATTENTION.value: Cudnn,
    SDPBackend.FLASH_ATTENTION.value: Flash,
    SDPBackend.EFFICIENT_ATTENTION.value: Efficient,
}


def allowed(q: Tensor) -> Kernels:
    """Best first, starting with the one that `scaled_dot_product_attention` would run now.

    PyTorch decides, so the GPU, `sdpa_kernel` and deterministic mode all count. It is asked about
    a tensor with a gradient, since some GPUs have only the forward pass for large heads.
    """
    if q.is_cpu:
        return (CpuFlash,) if q.dtype == torch.bfloat16 else (Math,)
    with torch.enable_grad():
        sample = q.new_empty((1, 1, 64, padded_size(q))).requires_grad_()
        best = _BACKENDS.get(torch._fused_sdp_choice(sample, sample, sample), Math)
        flash, efficient = _device.can_use_fused_attention(sample)
        usable: dict[type[Kernel], bool] = {
            best: best is not Cudnn or not _CUDNN_IS_RAGGED,
            Flash: flash,
            Efficient: efficient,
            Math: True,
        }
    return tuple(kernel for kernel, is_usable in usable.items() if is_usable)


def assign(
    bands: Iterable[Band], kernels: Kernels, upload: Uploader, packs: bool
) -> Iterator[Kernel]:
    """Gives each problem to the first kernel that can run it. `packs`: there is one batch row."""
    packer = next(kernel for kernel in kernels if kernel is not Cudnn)
    for problem in pack(bands, packer.takes) if packs else map(Problem.of, bands):
        kernel = next(each for each in kernels if each.takes(problem) or each.tile_height)
        if kernel.tile_height and not kernel.takes(problem):
            tiles = problem.bands[0].tiles(kernel.tile_height)
            yield from (kernel(Problem.of(tile), upload) for tile in tiles)
        else:
            yield kernel(problem, upload)
