"""One attention layer's cached keys and values on this rank, and a new token's attention to all."""

from __future__ import annotations

import torch
from torch import Tensor

import weft
from weft import _core
from weft.torch._attention.operators import readable
from weft.torch._attention.plan import Shape, scores_for_c, tensor_for_c
from weft.torch._attention.scores import Scores
from weft.torch._tensors import FLOAT_TYPES, all_gather_rows, values_of

# A full cache is copied into one with room for so many more keys, or for a 32nd more.
_LEAST_ROOM = 32


class LayerCache:
    """Tensors are [batch, heads, tokens, size]. `positions` are ascending indices into the rows."""

    def __init__(self, group: weft.Group, k: Tensor, v: Tensor, positions: Tensor) -> None:
        self._group = group
        self._store(k, v, positions)

    def _store(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        count = len(positions)
        capacity = count + max(_LEAST_ROOM, count // 32)
        stored = [each.new_empty(*each.shape[:2], capacity, each.shape[3]) for each in (k, v)]
        self._k, self._v, self._count = *stored, count
        self._positions = torch.empty(capacity, dtype=torch.int32, device=k.device)
        self.keys.copy_(k)
        self.values.copy_(v)
        self.positions.copy_(positions)

    @property
    def keys(self) -> Tensor:
        return self._k[:, :, : self._count]

    @property
    def values(self) -> Tensor:
        return self._v[:, :, : self._count]

    @property
    def positions(self) -> Tensor:
        return self._positions[: self._count]

    @property
    def nbytes(self) -> int:
        return self._k.nbytes + self._v.nbytes

    def _append(
        self, k: Tensor, v: Tensor, position: int, oldest: int, first_positions: Tensor
    ) -> None:
        if self._count == len(self._positions):
            oldest_seen = max(oldest, int(first_positions.min()))
            first = int(torch.searchsorted(self._positions, oldest_seen))
            self._store(self._k[:, :, first:], self._v[:, :, first:], self._positions[first:])
        self._k.narrow(2, self._count, 1).copy_(k)
        self._v.narrow(2, self._count, 1).copy_(v)
        self._positions[self._count] = position
        self._count += 1

    def attend(
        self,
        new: tuple[Tensor, Tensor, Tensor],
        position: int,
        first_positions: Tensor,
        window: int,
        scale: float,
        scores: Scores,
    ) -> Tensor:
        """A collective on one token's q, k and v, which are the same on all ranks.

        The ranks keep new keys in turn. A row sees none before its entry of `first_positions`,
        which are int32s on the device and never fall. `window` is 0 for none.
        """
        q, k, v = new
        group, (batch, kv_heads, _, head_size) = self._group, self._k.shape
        if (q.shape[2], k.shape, k.dtype) != (1, (batch, kv_heads, 1, head_size), self._k.dtype):
            group.refuse(
                "attention_decode",
                f"the new keys are {list(k.shape)} of {k.dtype}, but must be one token like the "
                f"cached {list(self.keys.shape)} of {self._k.dtype}",
            )
        oldest = position + 1 - window if window else 0
        if position % group.size == group.rank:
            self._append(k, v, position, oldest, first_positions)
        scores = scores if scores.sinks is None else scores.checked(q)
        if not q.is_cpu:
            return self._attend_by_pytorch(q * scale, first_positions.clamp(min=oldest), scores)

        q, value_size = readable(values_of(q, "q")), self._v.shape[3]
        out = q.new_empty(batch, 1, q.shape[1], value_size).transpose(1, 2)
        sizes = batch, q.shape[1], kv_heads, head_size, value_size
        _core.decode(
            group._handle,
            Shape(*sizes, FLOAT_TYPES[q.dtype], scale, window, torch.get_num_threads(), False),
            scores_for_c(scores),
            position,
            self._count,
            self._positions.data_ptr(),
            first_positions.data_ptr(),
            *map(tensor_for_c, (q, self._k, self._v, out)),
        )
        return out

    def _attend_by_pytorch(self, q: Tensor, first_positions: Tensor, options: Scores) -> Tensor:
        """The heads that share keys are the rows of one product, so each key is read once."""
        batch, heads, _, size = q.shape
        with torch.autocast(q.device.type, enabled=False):
            scores = (q.reshape(batch, self._k.shape[1], -1, size) @ self.keys.mT).float()
            if options.softcap:
                scores = torch.tanh(scores / options.softcap) * options.softcap
            is_hidden = self.positions < first_positions[:, None, None, None]
            scores = scores.masked_fill(is_hidden, -torch.inf)
            # A finite one keeps NaN from the rows for which this rank has no key.
            lse = scores.logsumexp(3, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
            out = (scores - lse).exp().to(q.dtype) @ self.values
        own = torch.cat([out.float(), lse], 3).view(1, batch, heads, 1, -1)
        of_ranks = own.new_empty(self._group.size, *own.shape[1:])
        self._group.all_gather(own, of_ranks)
        outs, lses = of_ranks[..., :-1], of_ranks[..., -1:]
        total = lses.logsumexp(0)
        if options.sinks is not None:
            total = total.logaddexp(options.sinks.to(q.device)[:, None, None])
        return ((lses - total).exp() * outs).sum(0).to(q.dtype)


def deal_out(group: weft.Group, shard: Tensor, positions: list[Tensor]) -> Tensor:
    """A collective. Rank r has the tokens at `positions[r]`, and then those that are r modulo the
    ranks."""
    whole = all_gather_rows(group, shard.movedim(2, 0), [len(each) for each in positions])
    ascending, order = torch.cat(positions).sort()
    return whole[order[ascending % group.size == group.rank].to(shard.device)].movedim(0, 2)
