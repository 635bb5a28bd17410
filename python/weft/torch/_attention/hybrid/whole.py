"""Running a module on all tokens, of which each rank keeps its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils import _pytree as pytree

import weft
from weft.torch._attention import scope
from weft.torch._attention.checks import check_finds_mask
from weft.torch._attention.guard import probe
from weft.torch._attention.guard.probe import token_dim
from weft.torch._attention.hybrid.layout import PADDING, Layout, Span, layout_of
from weft.torch._attention.operators import note_use
from weft.torch._attention.plan import Plan
from weft.torch._recompute.checkpointing import run_checkpointed
from weft.torch._recompute.state import Invocation
from weft.torch._tensors import values_of

OPERATION = "run_whole"


@dataclass(frozen=True)
class ByDocument:
    """An argument that is made anew for the rows and tokens of each document, such as a mask."""

    make: Callable[[slice, Span], Any]


class Dropped:
    """In the place of a result without tokens, such as a last state. Any use of it fails."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _fail(self, *_: object) -> NoReturn:
        raise weft.InvalidArgumentError(
            f"{OPERATION}: {self._what} is used, but only results with a row a token are kept"
        )

    @classmethod
    def __torch_function__(cls, _func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, cls))._fail()

    def __getattr__(self, name: str) -> Any:
        return (
            self._fail()
            if name[0] != "_" and hasattr(Tensor, name)
            else super().__getattribute__(name)
        )

    __getitem__ = __bool__ = __neg__ = _fail
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _fail


class Call:
    """A module's call. Its arguments are flat, and `dims` has the token dimension of some."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, dim: int | None = None) -> None:
        self.name, self.dim = type(module).__name__, dim
        flat, self._structure = pytree.tree_flatten_with_path((args, kwargs))
        self.paths = [f"argument {pytree.keystr(path[1:])}" for path, _ in flat]
        self.leaves = [leaf for _, leaf in flat]
        self.dims: dict[int, int] = {}

    def shapes(self) -> dict[str, list[int]]:
        return {
            path: list(each.shape)
            for path, each in zip(self.paths, self.leaves, strict=True)
            if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)
        }

    def find_tokens(self, shapes: Sequence[dict[str, list[int]]], tokens: Sequence[int]) -> None:
        """Takes each rank's `shapes` and its number of tokens."""
        for path in shapes[0]:
            index, by_rank = self.paths.index(path), [each[path] for each in shapes]
            sizes = list(zip(*by_rank, strict=False))
            dims = [dim for dim, each in enumerate(sizes) if list(each) == list(tokens)]
            dim = token_dim(dims, self.leaves[index], self.dim)
            if dim is None and dims and self.dim is None:
                raise ValueError(
                    f"{path} of {self.name} has shape {by_rank[0]}, but must have the shard's "
                    f"{tokens[0]} tokens in one dimension, or in that of `dim`"
                )
            differ = [each for each, of_ranks in enumerate(sizes) if len(set(of_ranks)) > 1]
            if differ not in ([], [dim]) or len(set(map(len, by_rank))) > 1:
                raise ValueError(
                    f"{path} of {self.name} has the shapes {by_rank} on the ranks, but they may "
                    f"differ only in their numbers of tokens, {list(tokens)}"
                )
            self.dims |= {} if dim is None else {index: dim}
        if not self.dims:
            raise ValueError(
                f"{self.name} got tensors of the shapes {list(shapes[0].values())}, but needs one "
                f"with the shard's {tokens[0]} tokens, as cp.shard gives them"
            )

    def shards(self) -> dict[str, tuple[Tensor, int]]:
        return {self.paths[index]: (self.leaves[index], dim) for index, dim in self.dims.items()}

    @property
    def first_dim(self) -> int:
        return next(iter(self.dims.values()))

    def run(self, forward: Callable[..., Any], leaves: list[Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        with scope.outside():
            return forward(*args, **kwargs)

    def run_by_document(
        self, forward: Callable[..., Any], leaves: list[Any], origins: Tensor, own: Tensor
    ) -> Any:
        """Takes whole arguments, and gives the results at the positions `own`."""
        layout = Layout(None, [own], origins)
        by_row = [self._run_row(forward, leaves, layout, rows) for rows in layout.rows()]
        results = [each for row in by_row for each in row]
        kept = [
            self._join([[each.leaves[index] for each in row] for row in by_row], index)
            for index in range(len(results[0].leaves))
        ]
        if not any(isinstance(each, Tensor) for each in kept):
            raise weft.InvalidArgumentError(
                f"{OPERATION}: {self.name} must return a tensor with a row for each token"
            )
        return pytree.tree_unflatten(kept, results[0].structure)

    def _run_row(
        self, forward: Callable[..., Any], leaves: list[Any], layout: Layout, rows: slice
    ) -> list[_Results]:
        """Documents without a token of this rank's are left out, unless all would be."""
        row, batch = rows.start or 0, len(layout.origins)
        documents = layout.documents(row)
        lengths = [end - start for start, end in documents]
        parts = []
        for index, leaf in enumerate(leaves):
            batch_dim = int(self.dims.get(index) == 0)
            if type(leaf) is Tensor and leaf.shape[batch_dim:][:1] == (batch,) and batch > 1:
                leaf = leaf.narrow(batch_dim, row, 1)
            parts.append(leaf.split(lengths, self.dims[index]) if index in self.dims else leaf)

        bounds = layout.own.new_tensor([start for start, _ in documents[1:]])
        owns = layout.own.tensor_split(torch.searchsorted(layout.own, bounds))
        results = []
        for number in [each for each, own in enumerate(owns) if len(own)] or [0]:
            span, given = documents[number], []
            for index, part in enumerate(parts):
                if index in self.dims:
                    part = part[number] if len(documents) == 1 else part[number].clone()
                given.append(part.make(rows, span) if isinstance(part, ByDocument) else part)
            is_padding = int(layout.origins[row, span.start]) == PADDING
            kept = owns[number] - span.start, lengths[number], is_padding
            results.append(_Results(self.run(forward, given), self.first_dim, *kept))
        return results

    def _join(self, by_row: list[list[Any]], index: int) -> Any:
        first = by_row[0][0]
        if not isinstance(first, _Rows):
            return first
        forms = {each.form for row in by_row for each in row}
        if len(forms) > 1 or first.dim is None:
            return Dropped(f"result {index} of {self.name}")
        rows = [torch.cat([each.tensor for each in row], first.dim) for row in by_row]
        return rows[0] if len(rows) == 1 else torch.cat(rows, int(first.dim == 0))


class _Rows:
    """This rank's rows of a result of one document."""

    def __init__(self, tensor: Tensor, dim: int | None, own: Tensor, is_padding: bool) -> None:
        self.dim, self.form = dim, (dim, *(n for i, n in enumerate(tensor.shape) if i != dim))
        if dim is not None:
            rows = tensor.index_select(dim, own.to(tensor.device))
            self.tensor = (
                rows.masked_fill(rows.new_ones((), dtype=torch.bool), 0) if is_padding else rows
            )


class _Results:
    def __init__(self, result: Any, dim: int, own: Tensor, length: int, is_padding: bool) -> None:
        leaves, self.structure = pytree.tree_flatten(result)
        self.leaves = [
            _Rows(each, probe.result_dim(each, length, dim), own, is_padding)
            if isinstance(each, Tensor)
            else each
            for each in leaves
        ]


def _gather_and_run(layout: Layout, call: Call, forward: Callable[..., Any], *shards: Any) -> Any:
    leaves, counts = list(shards), list(map(len, layout.positions))
    order = torch.cat(layout.positions).argsort()
    for index, dim in call.dims.items():
        by_rank = layout.all_gather(leaves[index].movedim(dim, 0), counts)
        leaves[index] = by_rank.movedim(0, dim).index_select(dim, order.to(by_rank.device))
    return call.run_by_document(forward, leaves, layout.origins, layout.own)


def run_across_ranks(plan: Plan, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
    """A collective. Only the shards are kept for the backward pass, which gathers them again."""
    layout, group, shapes = layout_of(plan), plan.group, call.shapes()
    with group._refusing(OPERATION):
        leaves = [
            values_of(each, path) if path in shapes else each
            for path, each in zip(call.paths, call.leaves, strict=True)
        ]
    types = [
        (path, str(each.dtype))
        for path, each in zip(call.paths, leaves, strict=True)
        if path in shapes
    ]
    of_ranks = layout.compare(OPERATION, {"the module": call.name, "its tensors": types}, shapes)
    with group._refusing(OPERATION):
        call.find_tokens(of_ranks, plan.tokens)
    call.leaves = []
    note_use(plan)
    invocation = Invocation(_gather_and_run, (layout, call, forward, *leaves), {})
    if group.size == 1 or not torch.is_grad_enabled():
        return invocation.run()
    return run_checkpointed("a module that runs whole", module, invocation)


def as_mixer(
    call: Call, forward: Callable[..., Any], run_as_given: Callable[[], Any]
) -> probe.Mixer:
    def run_on_whole(wholes: dict[str, Tensor], origins: Tensor, own: Tensor) -> Any:
        leaves = [wholes.get(*each) for each in zip(call.paths, call.leaves, strict=True)]
        return call.run_by_document(forward, leaves, origins, own)

    return probe.Mixer(call.name, call.shards(), run_as_given, run_on_whole)


def _run_repeated(plan: Plan, forward: Callable[..., Any], call: Call, tokens: int) -> Any:
    """For a probe. The module may need the whole length, so it gets the shard over and over."""
    length, leaves = plan.length if tokens == plan.own_tokens else tokens, list(call.leaves)
    repeated = torch.arange(length, device="cpu") % tokens
    for index, dim in call.dims.items():
        leaves[index] = leaves[index].index_select(dim, repeated.to(leaves[index].device))
    origins = layout_of(plan).origins if length == plan.length else repeated[None] * 0
    return call.run_by_document(forward, leaves, origins, repeated[:tokens])


@_disable_dynamo
def _forward(
    find_plan: Callable[[], Plan],
    dim: int | None,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if scope.is_outside():  # in another module that runs whole
        return forward(*args, **kwargs)
    plan, call = find_plan(), Call(module, args, kwargs, dim)
    if forward_pass := probe.current():
        call.find_tokens([call.shapes()], [tokens := forward_pass.tokens_of(plan.own_tokens)])
        run = functools.partial(_run_repeated, plan, forward, call, tokens)
        return forward_pass.mix(as_mixer(call, forward, run))
    with plan.group._refusing(OPERATION):
        check_finds_mask(plan)
    return run_across_ranks(plan, module, forward, call)


def run_whole(plan: Plan, module: nn.Module, dim: int | None) -> None:
    """A partial holds the module, so that a deep copy of the module runs its own weights."""
    if not isinstance(module, nn.Module):
        raise weft.InvalidArgumentError(
            f"{OPERATION}: module is a {type(module).__name__}, but must be a module"
        )
    if not isinstance(dim, int | None):
        raise weft.InvalidArgumentError(f"{OPERATION}: dim is {dim!r}, but must be an int or None")

    def find_plan() -> Plan:
        return plan if (active := scope.current()) is None else active.plan

    forward = module.forward
    if isinstance(forward, functools.partial) and forward.func is _forward:
        forward = forward.args[-1]
    module.forward = functools.partial(_forward, find_plan, dim, module, forward)
