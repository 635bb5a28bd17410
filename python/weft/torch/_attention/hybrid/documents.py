"""A module's call on whole arguments, one document at a time, of which a rank keeps its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import weft
from weft.torch._attention import scope
from weft.torch._attention.guard.probe import Mixer, Unsplittable, result_dim, token_dim
from weft.torch._attention.hybrid.layout import PADDING, Layout, Span

OPERATION = "run_whole"

# What a module's unambiguous calls have shown: the token dimension for an argument's path and
# number of dimensions, or None for its path and shape.
_known_dims: WeakKeyDictionary[nn.Module, dict[object, int | None]] = WeakKeyDictionary()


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
        if not name.startswith("_") and hasattr(Tensor, name):
            self._fail()
        raise AttributeError(name)

    __getitem__ = __bool__ = __neg__ = _fail
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _fail


class _Kept(NamedTuple):
    """This rank's rows of one document's result. Without a `dim` there are none."""

    tensor: Tensor
    dim: int | None

    def form(self) -> tuple[int | None, ...]:
        return self.dim, *(size for dim, size in enumerate(self.tensor.shape) if dim != self.dim)


def _keep(result: Tensor, dim: int | None, own: Tensor, is_padding: Tensor) -> _Kept:
    if dim is None:
        return _Kept(result.new_empty(0), None)
    rows = result.index_select(dim, own.to(result.device))
    return _Kept(rows.masked_fill(is_padding.to(rows.device), 0) if is_padding else rows, dim)


def _batch_dim(dim_of_tokens: int | None) -> int:
    return int(dim_of_tokens == 0)


class Call:
    """Its arguments are flat, and `dims` has the token dimension of some, by their index."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, dim: int | None = None) -> None:
        self.name, self._dim = type(module).__name__, dim
        self.module, self._known = module, dict(_known_dims.get(module, {}))
        flat, self._structure = pytree.tree_flatten_with_path((args, kwargs))
        self.paths = [f"argument {pytree.keystr(path[1:])}" for path, _ in flat]
        self.leaves = [leaf for _, leaf in flat]
        self.dims: dict[int, int] = {}

    def tensors(self) -> dict[str, Tensor]:
        """Those that may have tokens, by their paths."""
        return {
            path: each
            for path, each in zip(self.paths, self.leaves, strict=True)
            if isinstance(each, Tensor) and not isinstance(each, nn.Parameter)
        }

    def _choose_dim(self, path: str, tensor: Tensor, dims: list[int]) -> int | None:
        if self._dim is not None:
            return token_dim(dims, tensor, self._dim)
        if not dims or (path, tensor.shape) in self._known:
            return self._known.setdefault((path, tensor.shape), None)
        if len(dims) == 1:
            self._known[path, tensor.ndim] = dims[0]
        if (dim := self._known.get((path, tensor.ndim))) not in dims:
            dim = token_dim(dims, tensor)
        if dim is None:
            raise ValueError(
                f"{path} of {self.name} has shape {list(tensor.shape)}, but must have the shard's "
                f"{tensor.shape[dims[0]]} tokens in one dimension, or in that of `dim`"
            )
        return dim

    def find_tokens(self, tokens: Sequence[int], shapes: Sequence[Any] | None = None) -> None:
        """Takes each rank's number of tokens, and with several ranks their tensors' shapes."""
        own = [list(each.shape) for each in self.tensors().values()]
        for (path, tensor), *by_rank in zip(self.tensors().items(), *shapes or [own], strict=True):
            sizes = list(zip(*by_rank, strict=False))
            dims = [dim for dim, each in enumerate(sizes) if list(each) == list(tokens)]
            dim = self._choose_dim(path, tensor, dims)
            differ = [each for each, of_ranks in enumerate(sizes) if len(set(of_ranks)) > 1]
            if differ not in ([], [dim]) or len(set(map(len, by_rank))) > 1:
                raise ValueError(
                    f"{path} of {self.name} has the shapes {by_rank} on the ranks, but they may "
                    f"differ only in their numbers of tokens, {list(tokens)}"
                )
            self.dims |= {} if dim is None else {self.paths.index(path): dim}
        if not self.dims:
            raise ValueError(
                f"{self.name} got tensors of the shapes {(shapes or [own])[0]}, but needs one with "
                f"the shard's {tokens[0]} tokens, as cp.shard gives them"
            )
        _known_dims[self.module] = self._known

    def settle(self, _forward: Callable[..., Any]) -> None:
        """Runs once the tokens have been found, and before the call itself."""

    def settings(self) -> dict[str, object]:
        """What the ranks must have in common."""
        types = [f"{path}: {each.dtype}" for path, each in self.tensors().items()]
        return {"the module": self.name, "its tensors": types}

    def as_mixer(self, forward: Callable[..., Any], run_as_given: Callable[[], Any]) -> Mixer:
        def run_on_whole(wholes: dict[str, Tensor], origins: Tensor, own: Tensor) -> Any:
            leaves = [wholes.get(*each) for each in zip(self.paths, self.leaves, strict=True)]
            return self.run_by_document(forward, leaves, origins, own)

        shards = {self.paths[index]: (self.leaves[index], dim) for index, dim in self.dims.items()}
        return Mixer(self.name, shards, run_as_given, run_on_whole)

    def run_by_document(
        self, forward: Callable[..., Any], leaves: list[Any], origins: Tensor, own: Tensor
    ) -> Any:
        """Takes whole arguments, and gives the results at the positions `own`."""
        layout = Layout(None, [own], origins)
        by_row = [self._run_row(forward, leaves, layout, rows) for rows in layout.rows()]
        first, structure = by_row[0][0]
        results = [
            self._join([[kept[index] for kept, _ in row] for row in by_row], index)
            for index in range(len(first))
        ]
        if not any(isinstance(each, Tensor) for each in results):
            raise Unsplittable(f"{self.name} must return a tensor with a row for each token")
        return pytree.tree_unflatten(results, structure)

    def _cut(
        self, index: int, leaf: Any, batch: int, rows: slice, documents: list[Span]
    ) -> Callable[[int], Any]:
        """Gives an argument for each of the rows' documents, by its number."""
        dim = self.dims.get(index)
        if isinstance(leaf, ByDocument):
            return lambda number: leaf.make(rows, documents[number])
        at = _batch_dim(dim)
        is_batch = type(leaf) is Tensor and leaf.ndim > at and leaf.shape[at] == batch
        if is_batch and rows.start is not None:
            leaf = leaf.narrow(at, rows.start, 1)
        if dim is None or len(documents) == 1:
            return lambda _: leaf
        parts = leaf.split([end - start for start, end in documents], dim)
        return lambda number: parts[number].clone()  # which the module may change in place

    def _run_row(
        self, forward: Callable[..., Any], leaves: list[Any], layout: Layout, rows: slice
    ) -> list[tuple[list[Any], pytree.TreeSpec]]:
        """Documents without a token of this rank's are left out, unless all would be."""
        origins, documents = layout.origins[rows][0], layout.documents(rows.start or 0)
        arguments = [
            self._cut(index, leaf, len(layout.origins), rows, documents)
            for index, leaf in enumerate(leaves)
        ]
        bounds = layout.own.new_tensor([start for start, _ in documents[1:]])
        owns = layout.own.tensor_split(torch.searchsorted(layout.own, bounds))
        results = []
        for number in [each for each, own in enumerate(owns) if len(own)] or [0]:
            given = self.arguments([each(number) for each in arguments])
            flat, structure = pytree.tree_flatten(self.run(forward, *given))
            start, end = documents[number]
            for index, result in enumerate(flat):
                if isinstance(result, Tensor):
                    dim = self.dim_of_result(index, result, end - start)
                    flat[index] = _keep(
                        result, dim, owns[number] - start, origins[start] == PADDING
                    )
            results.append((flat, structure))
        return results

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with scope.outside():
            return forward(*args, **kwargs)

    def arguments(self, leaves: list[Any]) -> Any:
        return pytree.tree_unflatten(leaves, self._structure)

    def dim_of_result(self, _index: int, result: Tensor, tokens: int) -> int | None:
        return result_dim(result, tokens, next(iter(self.dims.values())))

    def _join(self, by_row: list[list[Any]], index: int) -> Any:
        if not isinstance(first := by_row[0][0], _Kept):
            return first
        if first.dim is None or any(each.form() != first.form() for row in by_row for each in row):
            return Dropped(f"result {index} of {self.name}")
        rows = [torch.cat([each.tensor for each in row], first.dim) for row in by_row]
        return rows[0] if len(rows) == 1 else torch.cat(rows, _batch_dim(first.dim))
