"""A causal model's passes over a split cache: one for the prompt, and one for each new token.

The model gets no cache. The probe has shown that it gives any shard the results of the whole
sequence, and a new token is a shard that every rank runs. Only weft's attention has the keys.
"""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

import weft
from weft.hf import _batch
from weft.hf._linears import Linears
from weft.torch import ContextParallel
from weft.torch._attention import scope
from weft.torch._attention.cache import LayerCache, deal_out
from weft.torch._attention.hf.positions import Positions
from weft.torch._attention.plan import Plan
from weft.torch._attention.scores import PLAIN, Scores
from weft.torch._patching import replacing
from weft.torch._tensors import autocast

_thread = threading.local()
_alone: WeakKeyDictionary[weft.Group, weft.Group] = WeakKeyDictionary()


def is_generating() -> bool:
    return hasattr(_thread, "is_generating")


@contextmanager
def generating(model: Any) -> Generator[None]:
    """Without dropout, which would give the ranks different queries, and without compiled code."""
    training = [each for each in model.modules() if each.training]
    with replacing(_thread, "is_generating", True), torch.compiler.set_stance("force_eager"):
        try:
            for each in training:
                each.training = False
            yield
        finally:
            for each in training:
                each.training = True


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(type(model).forward).parameters


class SplitCache:
    """This rank's part of a generation's keys and values, with a layer for each attention call."""

    def __init__(self) -> None:
        self.layers: list[LayerCache] = []

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.layers)


class _Token(Plan):
    """The plan of a step, in which every rank has the last of `length` tokens. C needs none."""

    def __init__(self, group: weft.Group, length: int, prompt_length: int, starts: Tensor) -> None:
        self.group, self.length, self.longest_document = group, length, length
        self.causal, self.own_tokens, self.documents, self.keep = True, 1, None, None
        self.chunked, self._prompt_length = {}, prompt_length
        self.first_positions = starts

    @property
    def prompt_length(self) -> int:
        return self._prompt_length

    def positions(self, rank: int) -> Tensor:
        return torch.tensor([self.length - 1], device="cpu")

    @functools.cached_property
    def own_positions(self) -> Tensor:
        return self.positions(0)[None]

    @functools.cached_property
    def is_real(self) -> Tensor:  # type: ignore[override]
        return torch.arange(self.length, device="cpu") >= self.first_positions.cpu()[:, None]

    @functools.cached_property
    def key_limits(self) -> Tensor:  # type: ignore[override]
        first = self.first_positions.cpu().long()[:, None]
        return torch.stack([first, torch.full_like(first, self.length)])

    def masked(self, documents: list[list[int]] | None, key_limits: Tensor | None) -> Plan:
        assert key_limits is not None
        other = copy.copy(self)
        other.first_positions = key_limits[0, :, -1].to(self.first_positions).contiguous()
        return other


class Decoder:
    """Every method is a collective, and gives the next token's logits. Use it in `generating`."""

    def __init__(self, model: Any, group: weft.Group, max_length: int) -> None:
        self._model, self._group, self._max_length = model, group, max_length
        self._positions, self._calls = Positions(model), 0
        self._linears, self.cache = Linears(model, group), SplitCache()
        self.windows: set[int] = set()
        """Those with which new tokens have attended so far."""

    def _keep(self, plan: Plan, k: Tensor, v: Tensor, window: int) -> None:
        """A window's keys all lie in the prompt's tail, so they are dealt out to the ranks."""
        group, oldest = self._group, plan.length - window if window > 0 else 0
        own = plan.positions(plan.group.rank)
        if plan.group is not group:
            k, v = (each[:, :, group.rank :: group.size] for each in (k, v))
            own = own[group.rank :: group.size]
        elif oldest > 0:
            kept = [each[each >= oldest] for each in map(plan.positions, range(group.size))]
            first = len(own) - len(kept[group.rank])
            k, v = (deal_out(group, each[:, :, first:], kept) for each in (k, v))
            own = torch.arange(oldest, plan.length, device="cpu")
            own = own[own % group.size == group.rank]
        self.cache.layers.append(LayerCache(group, k, v, own))

    def _ranks_for(self, length: int) -> weft.Group:
        """A model needs a token on each rank, so all ranks run a shorter prompt whole."""
        group = self._group
        if length < group.size and group not in _alone:
            _alone[group] = group.subset([group.rank])
        return _alone[group] if length < group.size else group

    def prefill(self, arguments: dict[str, Any]) -> Tensor:
        """`arguments` are whole, and have an `attention_mask`."""
        tokens, mask = _batch.tokens_of(arguments), arguments["attention_mask"]
        self._length = self._prompt_length = tokens.shape[1]
        self._starts = (mask == 0).sum(1).to(self._model.device, torch.int32)
        self.cache.layers.clear()
        cp = ContextParallel(self._length, self._ranks_for(self._length))
        keep = functools.partial(self._keep, copy.copy(cp._plan))  # the plan itself: a cycle
        cp._plan.precede(max(self._max_length - self._length, 0), keep)
        batch = _batch.prepare(cp, arguments) | {"return_dict": True}
        keeps_logits = takes(self._model, "logits_to_keep")
        with cp:
            logits = self._model(**batch | ({"logits_to_keep": 1} if keeps_logits else {})).logits
        last: Tensor = logits[:, -1]
        if keeps_logits:
            return last
        return cp.sum(last if cp.positions[-1] == self._length - 1 else torch.zeros_like(last))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        layers_window: int | None = None,
        scores: Scores = PLAIN,
        chunked: Any = None,
    ) -> Tensor:
        """As a scope's. A mask of one token says nothing."""
        if self._calls == len(self.cache.layers):
            self._refuse_calls("more")
        layer, self._calls = self.cache.layers[self._calls], self._calls + 1
        new = query, key, value
        if torch._C._is_any_autocast_enabled():
            new = autocast(query), autocast(key), autocast(value)
        if scale == 0:  # which C takes for the default
            new = new[0] * 0, new[1], new[2]
        first_positions = self._starts if chunked is None else chunked.first_positions
        scale, window = scale or query.shape[3] ** -0.5, layers_window or 0
        self.windows.add(window)
        return layer.attend(new, self._length - 1, first_positions, window, scale, scores)

    def _refuse_calls(self, how: str) -> None:
        self._group.refuse(
            "generate",
            f"{type(self._model).__name__} calls attention {len(self.cache.layers)} times for the "
            f"prompt, but {how} often for a new token",
        )

    def step(self, arguments: dict[str, Any]) -> Tensor:
        """`arguments` are those of one token of each row, without a mask."""
        self._length, self._calls = self._length + 1, 0
        plan = _Token(self._group, self._length, self._prompt_length, self._starts)
        ids = arguments["input_ids"]
        others = {"attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
        if "position_ids" not in arguments:
            others["position_ids"] = torch.full_like(ids, self._length - 1)
        with scope.decoding(scope.Scope(plan, self._attend, None)), ExitStack() as undo:  # type: ignore[arg-type]
            undo.enter_context(self._linears)
            if self._positions.needs_hooks:
                self._positions.hook(plan.own_positions, undo)
            logits: Tensor = self._model(**arguments | others).logits
        if self._calls < len(self.cache.layers):
            self._refuse_calls("less")
        return logits[:, -1]
