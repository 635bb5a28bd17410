"""A recurrence across ranks, on any kernel that takes a first state and gives the last.

A run of tokens turns the state S into M S + U. The kernel gives U from a state of zeros, and M from
the identity and values of zeros. Autograd supplies the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from weft.torch._attention.hybrid.chunked import Inputs
from weft.torch._attention.hybrid.layout import PADDING, Layout, Span, nothing_of


class Kernel(NamedTuple):
    # States are float32 [batch, heads, key size, value size], or None for zeros.
    run: Callable[[Inputs, Tensor | None], tuple[Tensor, Tensor]]
    is_delta_rule: bool


class _Piece:
    """Consecutive tokens of one document, in some rows of the batch."""

    def __init__(self, origins: Tensor, run: Span, tokens: Span, inputs: Inputs) -> None:
        origin = int(origins[tokens.start])
        self.run, self.inputs, self.is_padding = run, inputs, origin == PADDING
        self.takes_state = PADDING < origin < tokens.start
        self.passes_state = not self.is_padding and origin in origins[tokens.end :][:1]
        self.out: Tensor | None = None


def _cut(layout: Layout, row: int, inputs: Inputs) -> list[_Piece]:
    spans = [(run, each) for run in layout.runs[layout.rank] for each in layout.documents(row, run)]
    parts = [each.split([end - start for _, (start, end) in spans], 1) for each in inputs]
    return [
        _Piece(layout.origins[row], run, tokens, Inputs(*tensors))
        for (run, tokens), *tensors in zip(spans, *parts, strict=False)
    ]


def _map_of(kernel: Kernel, piece: _Piece, zeros: Tensor) -> Tensor:
    """U, and beside it M or a column of the scan's factor."""
    if not piece.passes_state:
        return zeros
    inputs = piece.inputs
    out, added = kernel.run(inputs, None)
    if not piece.takes_state:
        piece.out = out
        return torch.cat([added, zeros[..., added.shape[3] :]], 3)
    batch, heads, size, _ = added.shape
    if kernel.is_delta_rule:
        identity = torch.eye(size, dtype=torch.float32, device=added.device)
        no_values = inputs._replace(v=inputs.v.new_zeros((*inputs.v.shape[:3], size)))
        _, carried = kernel.run(no_values, identity.repeat(batch, heads, 1, 1))
    else:
        carried = inputs.log_decay.float().sum(1).exp()[..., None, None].expand(-1, -1, size, 1)
    return torch.cat([added, carried], 3)


def _compose(layout: Layout, kernel: Kernel, maps: Tensor, width: int) -> dict[Span, Tensor]:
    """The state that enters each run, as far as this rank's last."""
    runs = [each for of_rank in layout.runs for each in of_rank]
    last = max(layout.runs[layout.rank], default=Span(0, 0))
    states, state = {}, torch.zeros_like(maps[0, ..., :width])
    for run, of_run in sorted(zip(runs, maps.unbind(0), strict=True), key=lambda each: each[0]):
        states[run] = state
        if run >= last:
            break
        added, carried = of_run.tensor_split([width], 3)
        # An M of zeros would not keep a NaN from the next document.
        is_earlier = (layout.origins[:, run.end - 1] < run.start).to(state.device)
        state = state.where(is_earlier.view(-1, 1, 1, 1), 0)
        with torch.autocast(state.device.type, enabled=False):
            state = added + (carried @ state if kernel.is_delta_rule else carried * state)
    return states


def _entering_states(
    layout: Layout, kernel: Kernel, inputs: Inputs, by_row: list[list[_Piece]]
) -> tuple[dict[Span, Tensor], Tensor]:
    """A collective. Also gives an empty tensor on which the results must depend."""
    nothing = nothing_of(*inputs)
    if sum(map(len, layout.runs)) == 1 == len(layout.runs):
        return {}, nothing
    (batch, _, heads, width), size = inputs.v.shape, inputs.k.shape[3]
    shape = heads, size, width + (size if kernel.is_delta_rule else 1)
    zeros, own = nothing.new_zeros((batch // len(by_row), *shape)), [nothing.view(0, batch, *shape)]
    for run in layout.runs[layout.rank]:
        lasts = [next(each for each in reversed(row) if each.run == run) for row in by_row]
        own.append(torch.cat([_map_of(kernel, each, zeros) for each in lasts])[None])
    maps = layout.all_gather(torch.cat(own), list(map(len, layout.runs)))
    return _compose(layout, kernel, maps, width), nothing_of(maps)


def recur(layout: Layout, kernel: Kernel, inputs: Inputs) -> Tensor:
    """A collective that gives [batch, this rank's tokens, heads, value size]."""
    rows = layout.rows()
    of_rows = zip(*(each.tensor_split(len(rows)) for each in inputs), strict=True)
    by_row = [_cut(layout, row, Inputs(*each)) for row, each in enumerate(of_rows)]
    states, nothing = _entering_states(layout, kernel, inputs, by_row)

    def output(piece: _Piece, row: slice) -> Tensor:
        if piece.is_padding:
            return torch.zeros_like(piece.inputs.v)
        if piece.out is not None:
            return piece.out
        return kernel.run(piece.inputs, states[piece.run][row] if piece.takes_state else None)[0]

    batch, _, heads, width = inputs.v.shape
    empty = nothing.to(inputs.v.dtype).view(batch // len(rows), 0, heads, width)
    return torch.cat(
        [
            torch.cat([empty, *(output(each, row) for each in pieces)], 1)
            for row, pieces in zip(rows, by_row, strict=True)
        ]
    )
