"""A route of the C library, and its passes on CPU tensors. `experts.h` describes both."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

import weft
from weft import _core
from weft.torch._tensors import element_type_of

_ARRAYS = ("tokens", "rows", "weights", "grad_tokens", "grad_rows", "grad_weights")


class Tables:
    """Making one is a collective. `expert_ids` are dense int64s on the CPU."""

    def __init__(self, group: weft.Group, experts: int, expert_ids: Tensor) -> None:
        self.group = group
        self.tokens, self.choices = expert_ids.shape
        self._handle = _core.route_create(
            group._handle, experts, self.tokens, self.choices, expert_ids.data_ptr()
        )
        self.rows = int(self.read("counts").sum())

    def read(self, name: str) -> Tensor:
        table = _core.route_table(self._handle, name, self.group.size, self.tokens, self.choices)
        return torch.from_numpy(np.frombuffer(table, np.int64))

    def _run(self, name: str, like: Tensor, **arrays: Tensor | None) -> None:
        dtype, parts = element_type_of(like.dtype)
        given = {key: each.data_ptr() for key, each in arrays.items() if each is not None}
        flags = "weights" in given, "grad_weights" in given
        sizes = like.shape[1] * parts, dtype, torch.get_num_threads(), *flags
        addresses = tuple(given.get(key, 0) for key in _ARRAYS)
        _core.experts_pass(self.group._handle, self._handle, name, sizes, addresses)

    def dispatch(self, x: Tensor) -> Tensor:
        with self.group._refusing("dispatch"):
            rows = x.new_empty(self.rows, x.shape[1])
        self._run("dispatch", x, tokens=x, rows=rows)
        return rows

    def combine(self, y: Tensor, weights: Tensor | None) -> Tensor:
        with self.group._refusing("combine"):
            out = y.new_empty(self.tokens, y.shape[1])
        self._run("combine", y, tokens=out, rows=y, weights=weights)
        return out

    def combine_backward(
        self, grad: Tensor, y: Tensor | None, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of y and, if `y` is given, of the weights."""
        with self.group._refusing("combine_backward"):
            of_y = grad.new_empty(self.rows, grad.shape[1])
            of_weights = None if y is None or weights is None else torch.empty_like(weights)
        grads = {"grad_tokens": grad, "grad_rows": of_y, "grad_weights": of_weights}
        self._run("combine_backward", grad, rows=y, weights=weights, **grads)
        return of_y, of_weights
