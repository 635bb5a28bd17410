"""An attention plan of the C library."""

from __future__ import annotations

import copy
import itertools
import threading
from array import array
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt

import weft
from weft import _core
from weft._arguments import integer
from weft.torch._amx import all_prefer_pytorch
from weft.torch._attention.base_kernel import Kernels
from weft.torch._attention.scores import Scores
from weft.torch._tensors import all_gather_rows

LAYOUTS = ("auto", "contiguous", "head_tail", "balanced")
METHODS = ("auto", "ring", "all_gather", "ulysses", "hybrid")
PLANS_WINDOW, NO_WINDOW = 0, -1

# Operators take no objects, so they get a plan's number.
_plans: WeakValueDictionary[int, Plan] = WeakValueDictionary()
_numbers = itertools.count(2)  # the compiler takes 0 and 1 for constants


class Shape(NamedTuple):
    """A call, as C takes it."""

    batch: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: int
    scale: float  # 0: the default
    window: int
    threads: int
    on_gpu: bool


def window_code(window: object) -> int:
    if window is None:
        return NO_WINDOW
    if (keys := integer(window, "window", 64)) < 1:
        raise weft.InvalidArgumentError(f"window is {window}, but must be at least 1, or None")
    return keys


def _code(value: object, name: str, names: tuple[str, ...]) -> int:
    if value not in names:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(names)}")
    return names.index(value)


def _document_rows(documents: Any, length: int) -> list[list[int]]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    items = plain(documents)
    items = [plain(each) for each in items] if isinstance(items, list | tuple) else []
    if not items:
        raise ValueError(f"documents is {documents!r}, but must list lengths, or one list a row")
    nested = all(isinstance(each, list | tuple) for each in items)
    rows = [
        [integer(each, "a document's length", 64) for each in row]
        for row in (items if nested else [items])
    ]
    for index, row in enumerate(rows):
        if sum(row) != length:
            raise ValueError(
                f"the documents{f' of row {index}' if nested else ''} add up to {sum(row)}, but "
                f"must add up to the length, {length}"
            )
    return rows


def tensor_for_c(tensor: Tensor) -> tuple[int, ...]:
    return tensor.data_ptr(), *tensor.stride()[:3]


def scores_for_c(
    scores: Scores, grad_sinks: Tensor | None = None
) -> tuple[float, float, int, int, int, int]:
    """The tensors must be on the CPU."""
    sinks, slopes, grads = (
        0 if each is None else each.data_ptr()
        for each in (scores.sinks, scores.alibi_slopes, grad_sinks)
    )
    seed = 0 if scores.seed is None else int(scores.seed)
    return scores.softcap, scores.dropout, seed, sinks, slopes, grads


class Plan:
    """A layout, a mask and a workspace. Making one is a collective."""

    def __init__(
        self,
        group: weft.Group,
        length: int,
        causal: bool,
        documents: Any,
        window: int | None,
        method: str,
        layout: str,
        team_size: int | None,
    ) -> None:
        self.group = group
        self.sum_over_batch: Callable[[Tensor], object] = group.all_reduce
        """In place, over all ranks whose tokens count as one batch, as for the routers' loads."""
        self.reads_padding = False
        """A model's padding attends, whether or not its head reads the results there."""
        self.keep: Callable[[Tensor, Tensor, int], None] | None = None
        """For a prompt: gets the keys, the values and the window of each call."""
        self.new_tokens = 0
        """That may follow a prompt, each as a shard of its own."""
        with group._refusing("attention_plan_create"):
            self.length = integer(length, "length")
            self.causal = bool(causal)
            self.documents = None if documents is None else _document_rows(documents, self.length)
            self.window = window_code(window)
            layout_code = _code(layout, "layout", LAYOUTS)
            self._method = _code(method, "method", METHODS)
            self._team_size = 0 if team_size is None else integer(team_size, "team_size")
        self.key_limits: Tensor | None = None
        """The intervals that `masked` was given."""
        self.is_real: Tensor | None = None
        """Which tokens of the whole rows are not padding, if any are."""
        self.origins: tuple[int, ...] = ()
        """The numbers of the plans that `masked` made this one from."""
        self._open(layout_code)
        self.tokens = [_core.plan_tokens(self._handle, rank) for rank in range(group.size)]
        self.own_tokens = self.tokens[group.rank]
        # The types that PyTorch's kernels compute on the CPU too.
        self.pytorchs_types = {torch.bfloat16} if all_prefer_pytorch(group) else set()
        # By kind of call. A backward pass may come after the end of `with sdpa_kernel(...)`.
        self.forward_kernels: dict[object, Kernels] = {}

    def _open(self, layout: int, *more: Any) -> None:
        """Makes the C plan. `more` are the last arguments of `plan_create`."""
        lengths = array("q", itertools.chain(*self.documents)).tobytes() if self.documents else None
        mask = self.length, self.causal, lengths, self.window
        self._handle = _core.plan_create(
            self.group._handle, *mask, layout, self._method, self._team_size, *more
        )
        limit_rows = 1 if self.key_limits is None else self.key_limits.shape[1]
        self.mask_rows = max(len(self.documents or ()), limit_rows)
        self.longest_document = max(map(max, self.documents or [[self.length]])) + self.new_tokens
        self.chunked: dict[int, Plan] = {}
        """This mask within chunks, by their size."""
        self._without_padding: Plan | None = None
        self._workspace_in_use = threading.Lock()
        self.has_variants = False
        """`masked` has made other plans from this one."""
        self.has_masked_batches = False
        """A prepared batch was padded or packed, so attention by this plan may lack its mask."""
        self.number: int = DynamicInt(next(_numbers))  # compiled code then serves every plan
        _plans[self.number] = self

    def masked(self, documents: list[list[int]] | None, key_limits: Tensor | None) -> Plan:
        """A collective that gives a plan with this one's layout, and with other documents.

        A query also sees only the keys within its `key_limits`, which are [first key or end key,
        1 or batch rows, token of the whole sequence].
        """
        plan = copy.copy(self)
        for cached in ("document_positions", "own_positions"):
            vars(plan).pop(cached, None)
        plan.documents, plan.key_limits = documents, None
        plan.origins, self.has_variants = (*self.origins, int(self.number)), True
        limits = 0, 0, 0
        if key_limits is not None:
            first, end = plan.key_limits = key_limits.to("cpu", torch.int32, copy=True).contiguous()
            limits = first.data_ptr(), end.data_ptr(), len(first)
        plan._open(LAYOUTS.index("auto"), self._handle, *limits)
        return plan

    def without_padding(self) -> Plan:
        """At first a collective."""
        if self.is_real is None:
            return self
        if self._without_padding is None:
            self._without_padding = self.masked(self.documents, None)
            self._without_padding.is_real = None
        return self._without_padding

    def precede(self, new_tokens: int, keep: Callable[[Tensor, Tensor, int], None]) -> None:
        """Makes this the plan of a prompt, so that a model is checked for the whole generation."""
        self.keep, self.new_tokens = keep, new_tokens
        self.longest_document += new_tokens

    @property
    def prompt_length(self) -> int:
        return self.length

    @property
    def has_shards(self) -> bool:
        """Whether a call of the model gets only some of the tokens."""
        return self.group.size > 1 or self.keep is not None

    @staticmethod
    def numbered(number: int) -> Plan:
        if number not in _plans:
            raise weft.InvalidArgumentError(
                "attention: keep the ContextParallel until the backward pass has run"
            )
        return _plans[number]

    @property
    def is_split(self) -> bool:
        """Whether any token must be kept from a layer that would mix it with the others."""
        return self.has_shards or self.has_documents

    @property
    def has_documents(self) -> bool:
        return self.longest_document < self.length

    def uses_pytorchs_kernels(self, q: Tensor) -> bool:
        return not q.is_cpu or q.dtype in self.pytorchs_types

    def positions(self, rank: int) -> Tensor:
        positions = torch.empty(self.tokens[rank], dtype=torch.int64, device="cpu")
        _core.plan_positions(self._handle, rank, positions.data_ptr())
        return positions

    @cached_property
    def document_positions(self) -> Tensor:
        """Each token's position in its document, as [mask row, token of the whole sequence]."""
        rows = []
        for row in self.documents or [[self.length]]:
            lengths = torch.tensor(row, device="cpu")
            starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
            rows.append(torch.arange(self.length, device="cpu") - starts)
        return torch.stack(rows)

    @cached_property
    def own_positions(self) -> Tensor:
        """This rank's part of `document_positions`."""
        return self.document_positions[:, self.positions(self.group.rank)]

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """A collective that joins the ranks' shards, in the order of the sequence."""
        by_rank = all_gather_rows(self.group, shard.movedim(dim, 0), self.tokens).movedim(0, dim)
        positions = torch.cat([self.positions(rank) for rank in range(self.group.size)])
        return by_rank.index_select(dim, positions.argsort().to(shard.device))

    def intervals(self, rank: int, window: int) -> Tensor:
        """[first key or end key, mask row, token]."""
        shape = 2, self.mask_rows, self.tokens[rank]
        first, end = both = torch.empty(shape, dtype=torch.int32, device="cpu")
        _core.plan_intervals(self._handle, rank, window, first.data_ptr(), end.data_ptr())
        return both

    def choose(self, shape: Shape, scores: Scores) -> tuple[str, int]:
        """A collective that checks the call, and gives its method and team size."""
        method, team_size = _core.attention_choose(
            self.group._handle, self._handle, shape, scores_for_c(scores)
        )
        return METHODS[method], team_size

    def attend(
        self,
        shape: Shape,
        scores: Scores,
        lse: Tensor,
        *tensors: Tensor,
        grad_sinks: Tensor | None = None,
    ) -> None:
        """Takes q, k, v and out; for the backward pass also the gradients of out, q, k and v."""
        arguments = shape, scores_for_c(scores, grad_sinks), lse.data_ptr()
        with self._workspace_in_use:
            _core.attend(self.group._handle, self._handle, *arguments, *map(tensor_for_c, tensors))

    def recur(self, shape: Any, states: int, *tensors: int | tuple[int, ...]) -> None:
        """A pass of a recurrence. `shape` lacks only the threads."""
        shape = *shape, torch.get_num_threads()
        with self._workspace_in_use:
            _core.recurrence(self.group._handle, self._handle, shape, states, *tensors)
