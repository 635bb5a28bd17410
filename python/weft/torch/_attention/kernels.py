"""PyTorch's fused attention kernels, and the choice among them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from weft.torch import _device
from weft.torch._attention.base_kernel import Grads, Kernel, Kernels, Saved
from weft.torch._attention.math_kernel import Math
from weft.torch._attention.problems import Band, Problem, pack
from weft.torch._attention.scoring import Scoring
from weft.torch._attention.uploads import Uploader

aten = torch.ops.aten
_Biases: TypeAlias = Sequence[Tensor | None]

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


def _starts(kernel: Kernel, upload: Uploader) -> Sequence[Tensor | None]:
    """Of the sequences' queries and of their keys, if there are several sequences."""
    if not kernel.is_packed:
        return None, None
    lengths = [[0, 0]] + [[len(band.queries), len(band.keys)] for band in kernel.problem.bands]
    return [upload(each) for each in torch.tensor(lengths, device="cpu").cumsum(0).int().T]


def _write_bias(bias: Tensor, hidden: Tensor, scoring: Scoring) -> Tensor | None:
    """A tile's mask and ALiBi. Returns what the kernel's log-sum-exp then lacks, if anything."""
    offset = scoring.alibi.write_bias(bias, hidden) if scoring.alibi else None
    (bias.zero_() if offset is None else bias).masked_fill_(hidden, -torch.inf)
    return offset


def _is_full_or_causal(problem: Problem) -> bool:
    """For kernels that take one sequence, and whose causal mask starts at the top left."""
    is_square = problem.most_queries == problem.most_keys
    is_plain = problem.right is None or (problem.right == 0 and is_square)
    return is_plain and problem.left is None and len(problem.bands) == 1


class Cudnn(Kernel):
    """PyTorch knows which pairs of sizes each cuDNN takes, so `allowed` asks it."""

    @staticmethod
    def takes(problem: Problem) -> bool:
        """A small problem is not worth compiling."""
        return _is_full_or_causal(problem) and min(problem.most_queries, problem.most_keys) >= 64

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        inputs = (each.transpose(1, 2) for each in (q, k, v))
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            *inputs, None, True, 0.0, self.problem.right == 0, scale=scoring.scale
        )
        return out.transpose(1, 2), lse.transpose(1, 2)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        # PyTorch finds a compiled graph by the strides of q, k and v alone, and the graph reads
        # the other tensors by the strides that they had in its first call.
        out, grad = (
            laid_like(q, each) if each.shape == q.shape else each.contiguous() for each in saved[:2]
        )
        tensors = grad, q, k, v, out
        seed = q.new_empty((), dtype=torch.int64)  # dropout's, which is not read
        grads = aten._scaled_dot_product_cudnn_attention_backward.default(
            *(each.transpose(1, 2) for each in tensors),
            _by_head(saved[2])[..., None],
            *(seed, seed, None, None, None, q.shape[1], k.shape[1], 0.0, self.problem.right == 0),
            scale=scoring.scale,
        )
        return [each.transpose(1, 2) for each in grads]


class Flash(Kernel):
    """Its forward operator has ALiBi, but its backward operator has not."""

    def __init__(self, problem: Problem, upload: Uploader) -> None:
        super().__init__(problem, upload)
        # For sequences of one query each, it would put a group's heads in the place of the tokens,
        # and return the log-sum-exp in that order.
        most_queries = max(problem.most_queries, 2) if self.is_packed else problem.most_queries
        lengths = *_starts(self, upload), most_queries, problem.most_keys
        self.arguments = *lengths, 0.0, problem.right == 0
        self.window = {"window_size_left": problem.left, "window_size_right": problem.right}

    @staticmethod
    def takes(problem: Problem) -> bool:
        is_kept = problem.bands[0].is_kept_by(problem.left, problem.right)
        return is_kept and len(problem.bands) <= _MOST_SEQUENCES

    @staticmethod
    def takes_sizes(head_size: int, value_size: int) -> bool:
        return head_size == value_size

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        inputs = (q[0], k[0], v[0]) if self.is_packed else (q, k, v)
        out, lse, *_ = aten._flash_attention_forward.default(
            *inputs, *self.arguments, False, scale=scoring.scale, **self.window
        )
        return (out[None], _by_token(lse[None])) if self.is_packed else (out, _by_token(lse))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        out, grad, lse = saved
        tensors = [grad, q, k, v, out, _by_head(lse)]
        if self.is_packed:
            tensors = [each[0] for each in tensors]
        state = q.new_empty(2, dtype=torch.uint64)  # dropout's, which is not read
        grads: Sequence[Tensor] = aten._flash_attention_backward.default(
            *tensors, *self.arguments, state, state, scale=scoring.scale, **self.window
        )
        return [each[None] for each in grads] if self.is_packed else grads


class Efficient(Kernel):
    """The only fused kernel for float32. It runs once for each head of a group, on the same keys.

    Its own window is left unused: the backward pass misplaces it if keys outnumber queries.
    """

    tile_heights = 512, 512
    _NO_MASK, _TOP_LEFT, _BOTTOM_RIGHT = range(3)
    _LSE_MULTIPLE, _BIAS_MULTIPLE = 32, 16

    def __init__(self, problem: Problem, upload: Uploader) -> None:
        super().__init__(problem, upload)
        most = problem.most_queries, problem.most_keys
        if not self.is_packed:
            most = len(problem.queries), len(problem.keys)
        self.lengths = *_starts(self, upload), *most
        self.mask = self._NO_MASK
        if not self.is_tile and problem.right == 0:
            is_square = len(problem.queries) == len(problem.keys)
            self.mask = self._TOP_LEFT if is_square else self._BOTTOM_RIGHT
        # Its log-sum-exp is [sequence, head, lse_width].
        self.lse_width = most[0] + -most[0] % self._LSE_MULTIPLE
        self.lse_indices = None
        if self.is_packed:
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

    def _biases(self, q: Tensor, k: Tensor, scoring: Scoring) -> tuple[_Biases, Tensor | None]:
        """One for each head of a group, and what the log-sum-exp then lacks."""
        batch, queries, heads, _ = q.shape
        keys, group = k.shape[1], heads // k.shape[2]
        if not self.is_tile:
            return [None] * group, None
        shape = 1, heads if scoring.alibi else 1, queries, keys + -keys % self._BIAS_MULTIPLE
        bias = q.new_empty(shape)[..., :keys]
        offset = _write_bias(bias, self.hidden(q), scoring)
        return [bias.expand(batch, heads, -1, -1)[:, head::group] for head in range(group)], offset

    def _unpadded(self, lse: Tensor) -> Tensor:
        if self.lse_indices is None:
            return _by_token(lse[..., : len(self.problem.queries)])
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

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        group, (biases, offset) = q.shape[2] // k.shape[2], self._biases(q, k, scoring)
        options = *self.lengths, 0.0, self.mask, True
        outs, lses = [], []
        for head, bias in enumerate(biases):
            out, lse, *_ = aten._efficient_attention_forward.default(
                q[:, :, head::group], k, v, bias, *options, scale=scoring.scale
            )
            outs.append(out)
            lses.append(self._unpadded(lse))
        lse = _interleaved(lses)
        return _interleaved(outs), lse if offset is None else lse + offset

    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        out, grad, lse = saved
        group, (biases, offset) = q.shape[2] // k.shape[2], self._biases(q, k, scoring)
        lse = lse if offset is None else lse - offset
        seed = q.new_empty((), dtype=torch.int64)  # dropout's, which is not read
        of_q: list[Tensor] = []
        of_kv: list[Tensor] = []
        for head, bias in enumerate(biases):
            at = slice(None), slice(None), slice(head, None, group)
            # It ignores the token stride of `out`.
            tensors = grad[at], q[at], k, v, bias, out[at].contiguous()
            rest = self._padded(lse[at]), 0.0, seed, seed, self.mask, False
            grad_q, *parts, _ = aten._efficient_attention_backward.default(
                *tensors, *self.lengths, *rest, scale=scoring.scale
            )
            of_q.append(grad_q)
            of_kv = (
                [a.float().add_(b) for a, b in zip(of_kv, parts, strict=True)] if head else parts
            )
        return _interleaved(of_q), *of_kv


class BiasedEfficient(Efficient):
    """For ALiBi, which only a bias can carry."""

    tile_heights = 256, 512

    @staticmethod
    def takes(problem: Problem) -> bool:
        return False


def _interleaved(parts: list[Tensor]) -> Tensor:
    """Part i has head i of every group."""
    return parts[0] if len(parts) == 1 else torch.stack(parts, 3).flatten(2, 3)


class CpuFlash(Kernel):
    """The kernel of `scaled_dot_product_attention` on the CPU."""

    tile_heights = 256, 256

    @staticmethod
    def takes(problem: Problem) -> bool:
        return _is_full_or_causal(problem)

    @staticmethod
    def takes_sizes(head_size: int, value_size: int) -> bool:
        return head_size == value_size

    def _options(self, q: Tensor, scoring: Scoring) -> tuple[dict[str, Any], Tensor | None]:
        """With what the log-sum-exp then lacks."""
        options = {"dropout_p": 0.0, "scale": scoring.scale}
        if not self.is_tile:
            return options | {"is_causal": self.problem.right == 0}, None
        hidden = self.hidden(q)
        bias = q.new_empty((1, q.shape[2] if scoring.alibi else 1, *hidden.shape))
        return options | {"is_causal": False, "attn_mask": bias}, _write_bias(bias, hidden, scoring)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        options, offset = self._options(q, scoring)
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *(each.transpose(1, 2) for each in (q, k, v)), **options
        )
        return out.transpose(1, 2), _by_token(lse) if offset is None else _by_token(lse) + offset

    def backward(self, q: Tensor, k: Tensor, v: Tensor, saved: Saved, scoring: Scoring) -> Grads:
        (out, grad, lse), (options, offset) = saved, self._options(q, scoring)
        lse = lse if offset is None else lse - offset
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *(each.transpose(1, 2) for each in (grad, q, k, v, out, lse[..., 0])), **options
        )
        return [each.transpose(1, 2) for each in grads]


class BiasedCpuFlash(CpuFlash):
    """For ALiBi, which only a bias can carry."""

    @staticmethod
    def takes(problem: Problem) -> bool:
        return False


# This experiment of PyTorch's makes cuDNN read the log-sum-exp in another order.
_CUDNN_IS_RAGGED = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"
_BACKENDS: dict[int, type[Kernel]] = {
    SDPBackend.CUDNN_ATTENTION.value: Cudnn,
    SDPBackend.FLASH_ATTENTION.value: Flash,
    SDPBackend.EFFICIENT_ATTENTION.value: Efficient,
}


def allowed(q: Tensor, v: Tensor, has_alibi: bool) -> Kernels:
    """Best first, starting with the one that `scaled_dot_product_attention` would run now.

    PyTorch decides, so the GPU, `sdpa_kernel` and deterministic mode all count. It is asked about
    a tensor with a gradient, since some GPUs have only the forward pass for large heads.
    """
    if q.is_cpu:
        fused = BiasedCpuFlash if has_alibi else CpuFlash
        return (fused,) if q.dtype == torch.bfloat16 else (Math,)
    with torch.enable_grad():
        keys = values = widest = q.new_empty((1, 1, 64, padded_size(q))).requires_grad_()
        if padded_size(v) != padded_size(q):
            values = q.new_empty((1, 1, 64, padded_size(v))).requires_grad_()
            widest = max(keys, values, key=Tensor.numel)
        flash, efficient = _device.can_use_fused_attention(widest)
        if has_alibi:
            return (BiasedEfficient, Math) if efficient else (Math,)
        # PyTorch never pads for flash, which would still beat any choice but cuDNN.
        pads = flash and values is not keys
        best: type[Kernel] = Flash
        if not pads or _device.can_use_cudnn_attention(keys, values):
            best = _BACKENDS.get(torch._fused_sdp_choice(keys, keys, values), Math)
            best = Flash if pads and best is not Cudnn else best
        usable: dict[type[Kernel], bool] = {
            best: best is not Cudnn or not _CUDNN_IS_RAGGED,
            Flash: flash,
            Efficient: efficient,
            Math: True,
        }
    return tuple(kernel for kernel, is_usable in usable.items() if is_usable)


def _tiles(bands: Iterable[Band], kernel: type[Kernel], tokens: int, packs: bool) -> list[Problem]:
    """As tall as the kernel's bound on their area allows, since each costs several launches."""
    assert kernel.tile_heights
    lowest, tallest = kernel.tile_heights
    area = lowest * tokens
    tiles = (tile for band in bands for tile in band.tiles(min(tallest, band.height_for(area))))

    def fits(tile: Problem) -> bool:
        queries, keys = len(tile.queries), len(tile.keys)
        return queries <= tallest and keys <= min(area // queries, kernel.most_tile_keys)

    return pack(tiles, fits) if packs else [Problem.of(tile) for tile in tiles]


def assign(bands: list[Band], kernels: Kernels, upload: Uploader, packs: bool) -> Iterator[Kernel]:
    """Gives each problem to the first kernel that can run it. `packs`: there is one batch row."""

    def choose(problem: Problem) -> tuple[type[Kernel], bool]:
        """The kernel, and whether it takes the problem whole."""
        return next(
            (kernel, is_whole)
            for kernel in kernels
            if (is_whole := kernel.takes(problem))
            or (kernel.tile_heights and problem.most_keys <= kernel.most_tile_keys)
        )

    packer = next(kernel for kernel in kernels if kernel is not Cudnn)
    problems = pack(bands, packer.takes) if packs else [Problem.of(band) for band in bands]
    tokens = max((max(band.queries.stop, band.keys.stop) for band in bands), default=0)
    for (kernel, is_whole), run in itertools.groupby(problems, choose):
        parts = list(run)
        if not is_whole:
            parts = _tiles([each.bands[0] for each in parts], kernel, tokens, packs)
        yield from (kernel(part, upload) for part in parts)
