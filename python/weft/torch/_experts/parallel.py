"""`ExpertParallel`: its checks and its gradients.

A backward pass is a collective, so every rank records one if any rank needs it. A rank without
tokens or rows would otherwise often have nothing that requires a gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.function import once_differentiable

import weft
from weft import _core
from weft._arguments import integer
from weft.torch._experts.indexing import Indexing, sum_type
from weft.torch._experts.tables import Tables
from weft.torch._groups import AnyGroup, weft_group
from weft.torch._tensors import FLOAT_TYPES, all_gather_ints, check_no_tangent, values_of

_SUMMED = (*FLOAT_TYPES, torch.float64)
_TYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
_INDICES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

_dispatches: WeakKeyDictionary[weft.Group, int] = WeakKeyDictionary()


class _Passes:
    """A route without its tensors, which the nodes of the graph can hold without a cycle."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.number = _dispatches[tables.group] = _dispatches.get(tables.group, 0) + 1
        self._indexing = functools.cache(functools.partial(Indexing, tables))

    def on(self, tensor: Tensor) -> Tables | Indexing:
        is_for_c = tensor.is_cpu and tensor.dtype != torch.float64
        return self.tables if is_for_c else self._indexing(tensor.device)


@dataclass(frozen=True, eq=False)
class Route:
    """Where the tokens of one `dispatch` went. `combine` takes it."""

    _passes: _Passes = field(repr=False)
    _dispatched: Tensor | None = field(repr=False)  # empty, and an output of the dispatch's node


def _dense(tensor: Tensor, name: str) -> Tensor:
    return values_of(tensor, name).contiguous()


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, passes: _Passes, _leaf: Tensor) -> tuple[Tensor, Tensor]:
        ctx.passes = passes
        return passes.on(x).dispatch(x), x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.passes.on(grad).combine(_dense(grad, "a gradient"), None), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, passes: _Passes, keeps_y: bool, *_: Any
    ) -> Tensor:
        ctx.passes, ctx.keeps_y = passes, keeps_y
        # With a saved tensor in every case, a checkpoint runs again at one point on all ranks.
        ctx.save_for_backward(y if keeps_y else y.new_empty(0), weights)
        return passes.on(y).combine(y, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, weights = (None if t is None else _dense(t, "a saved tensor") for t in ctx.saved_tensors)
        grad, y = _dense(grad, "a gradient"), y if ctx.keeps_y else None
        return *ctx.passes.on(grad).combine_backward(grad, y, weights), None, None, None, None


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _leaf(device: torch.device) -> Tensor:
    return torch.empty(0, device=device, requires_grad=True)


def _check_matrix(tensor: Tensor, name: str, rows: int, columns: int | str, rule: str) -> None:
    if (
        tensor.ndim != 2
        or len(tensor) != rows
        or not (isinstance(columns, str) or tensor.shape[1] == columns)
    ):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must be [{rows}, {columns}]: {rule}"
        )


def _common(operation: str, name: str, of_ranks: list[int]) -> int | None:
    given = [(rank, value) for rank, value in enumerate(of_ranks) if value >= 0]
    if other := next((each for each in given if each[1] != given[0][1]), None):
        has = (f"rank {r} has {_TYPES[v] if name == 'type' else v}" for r, v in (given[0], other))
        raise weft.MismatchError(f"{operation}: the ranks differ in {name}: {', '.join(has)}")
    return given[0][1] if given else None


class ExpertParallel:
    """A mixture of `experts` experts, of which each rank of `group` holds a contiguous share."""

    def __init__(self, experts: int, group: AnyGroup = None) -> None:
        self.group, self.experts = weft_group(group), integer(experts, "experts")
        if self.experts < 1:
            raise weft.InvalidArgumentError(f"experts is {experts}, but must be at least 1")
        self._given_group = group
        self.local_experts = self.experts_of(self.group.rank)
        """The ids of this rank's experts."""

    def experts_of(self, rank: int) -> range:
        """The shares differ by at most one expert, and the lower ranks have the larger ones."""
        if not 0 <= (rank := integer(rank, "rank")) < self.group.size:
            raise weft.InvalidArgumentError(
                f"rank is {rank}, but must be from 0 to {self.group.size - 1}"
            )
        first, end = (_core.first_expert(self.experts, rank + i, self.group.size) for i in (0, 1))
        return range(first, end)

    def __deepcopy__(self, _memo: object) -> ExpertParallel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.experts, self._given_group)

    def _agree(
        self, operation: str, same: Mapping[str, int | None], needs: list[bool]
    ) -> tuple[list[int | None], list[bool]]:
        """A collective that compares `same`, of which a rank may leave a value open with None.

        It returns the common values, and which gradients any rank needs.
        """
        own = [-1 if each is None else each for each in same.values()]
        *values, modes = all_gather_ints(self.group, [*needs, *own, torch.is_grad_enabled()])
        wanted = [any(each) for each in values[: len(needs)]]
        named = dict(zip(same, values[len(needs) :], strict=True))
        common = [_common(operation, name, of_ranks) for name, of_ranks in named.items()]
        if any(wanted):
            _common(operation, "whether gradients are enabled", modes)
        return common, wanted

    @_disable_dynamo
    def dispatch(self, x: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor, Route]:
        """A collective that sends each of the tokens `x` [T, H] to its `expert_ids` [T, k].

        It returns this rank's rows, the int64 count of rows for each of its experts, and the route.
        The rows are sorted by expert, and then by their tokens' ranks and order.
        """
        with self.group._refusing("dispatch"):
            x, ids = _dense(x, "x"), values_of(expert_ids, "expert_ids")
            check_no_tangent(x)
            if x.ndim != 2:
                raise ValueError(f"x has shape {list(x.shape)}, but must be [tokens, width]")
            if _needs_grad(x) and x.dtype not in _SUMMED:
                raise ValueError(f"x is {x.dtype}, but only a float of 16 to 64 bits has gradients")
            _check_matrix(ids, "expert_ids", len(x), "choices", "a row for each token")
            if ids.dtype not in _INDICES:
                raise ValueError(f"expert_ids is {ids.dtype}, but must hold integers")
            ids = ids.to("cpu", torch.int64).contiguous()
        tables = Tables(self.group, self.experts, ids)
        same = {"the width of x": x.shape[1], "type": _TYPES.index(x.dtype)}
        _, [has_grad] = self._agree("dispatch", same, [_needs_grad(x)])
        passes = _Passes(tables)
        rows, dispatched = (
            _Dispatch.apply(x, passes, _leaf(x.device))
            if has_grad
            else (passes.on(x).dispatch(x.detach()), None)
        )
        return rows, tables.read("counts").to(x.device), Route(passes, dispatched)

    def _check_results(self, y: Tensor, route: Route, weights: Tensor | None) -> None:
        if not isinstance(route, Route) or route._passes.tables.group is not self.group:
            raise ValueError(f"route is {route!r}, but must come from a dispatch of this group")
        tables = route._passes.tables
        if tables.rows > 0 or y.numel() > 0:
            _check_matrix(y, "y", tables.rows, "width", "a result for each row of the dispatch")
        for name, each in {"y": y, "weights": y if weights is None else weights}.items():
            check_no_tangent(each)
            if each.dtype not in _SUMMED:
                raise ValueError(f"{name} is {each.dtype}, but must be a float of 16 to 64 bits")
            if each.device != y.device:
                raise ValueError(f"{name} is on {each.device}, but y is on {y.device}")
        if weights is not None:
            _check_matrix(weights, "weights", tables.tokens, tables.choices, "that of expert_ids")

    @_disable_dynamo
    def combine(self, y: Tensor, route: Route, weights: Tensor | None = None) -> Tensor:
        """A collective that gives each token the sum of its rows of `y` times its `weights` [T, k].

        `y` has the order of the route's rows, and any width. Without `weights` they are ones.
        """
        with self.group._refusing("combine"):
            y, weights = _dense(y, "y"), None if weights is None else _dense(weights, "weights")
            self._check_results(y, route, weights)
        passes, has_rows = route._passes, route._passes.tables.rows > 0
        same = {
            "the route (the number of its dispatch)": passes.number,
            "whether there are weights": weights is not None,
            "the width of y": y.shape[1] if has_rows else None,
            "type": _TYPES.index(y.dtype) if has_rows else None,
        }
        needs = [_needs_grad(y), _needs_grad(weights)]
        (*_, width, dtype), (of_y, of_weights) = self._agree("combine", same, needs)
        # Code for no rows often skips the experts. Then its `y` lacks their width and type, and the
        # dispatch would be missing from its graph.
        if not has_rows:
            y = y.reshape(0, y.shape[-1] if width is None else width)
            y = y if dtype is None else y.to(_TYPES[dtype])
        dispatched = None if has_rows else route._dispatched
        weights = None if weights is None else weights.to(sum_type(y.dtype))
        if not (of_y or of_weights):
            return passes.on(y).combine(y.detach(), None if weights is None else weights.detach())
        out: Tensor = _Combine.apply(y, weights, passes, of_weights, _leaf(y.device), dispatched)
        return out
