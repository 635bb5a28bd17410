"""Comparing a model's attention function with the formula that weft computes in its place.

The function may do more than its arguments say, or ignore one. So it runs on a few tokens whose
scores range from far below a soft cap to far above it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from weft.torch._attention import scope
from weft.torch._attention.checks import band
from weft.torch._attention.guard.probe import Unsplittable
from weft.torch._module_state import RandomState

_TOKENS, _WINDOW, _DROPOUT = 24, 5, 0.5
# Flash attention finds packed documents by these, and weft by the plan.
_OF_PACKING = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")


class Function(NamedTuple):
    """An entry of transformers' attention interface."""

    name: str
    call: Callable[..., Any]


class Formula(NamedTuple):
    """What weft takes a call to ask for, by the names of transformers' arguments."""

    is_causal: bool
    scaling: float | None
    softcap: float | None
    s_aux: Tensor | None
    dropout: float
    sliding_window: int | None

    def compute(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Without dropout, as [batch, token, head, feature]."""
        q, k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (q, k, v))
        scores = q @ k.mT * (q.shape[3] ** -0.5 if self.scaling is None else self.scaling)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        scores = scores.masked_fill(~self.seen(), -math.inf)
        total = scores.logsumexp(3, keepdim=True)
        if self.s_aux is not None:
            total = total.logaddexp(self.s_aux.cpu().to(q).reshape(-1, 1, 1))
        return ((scores - total).exp() @ v).transpose(1, 2)

    def seen(self) -> Tensor:
        return band(_TOKENS, self.is_causal, self.sliding_window or _TOKENS, torch.device("cpu"))


class _Unread(TorchFunctionMode):
    """Refuses a use of `tensors`, whose effect may be nil today and grow with training."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in tensors.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") != "__get__":  # as of a weight's type
            for each in tree_leaves((args, kwargs)):
                if id(each) in self._names:
                    raise Unsplittable(f"uses {self._names[id(each)]}")
        return func(*args, **(kwargs or {}))


@contextmanager
def _unnoticed(device: torch.device) -> Generator[None]:
    """Neither the block, nor a checkpoint, nor the random state sees what runs inside."""
    random_state = RandomState([device], ())
    with scope.suspended(), _disable_current_modes(), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        try:
            yield
        finally:
            random_state.restore()


class _Trial:
    def __init__(
        self, function: Function, layer: Any, like: tuple[Tensor, ...], options: dict[str, Any]
    ) -> None:
        self._function, self._layer = function, layer
        self._is_flash = "flash" in function.name
        self._device = like[0].device
        self._dtype = like[0].dtype if self._is_flash else torch.float32
        self._options = {
            name: value
            for name, value in options.items()
            if not (self._is_flash and name in _OF_PACKING)
        }
        sinks = self._options.get("s_aux")
        weights = layer.named_parameters() if isinstance(layer, nn.Module) else ()
        self._unread = {
            name: tensor
            for name, tensor in (*weights, *self._options.items())
            if isinstance(tensor, Tensor) and not _is_same(tensor, sinks)
        }

        rng = torch.Generator().manual_seed(0)
        q, k, v = (
            torch.randn(1, heads, _TOKENS, size, generator=rng, dtype=torch.float32, device="cpu")
            for _, heads, _, size in (each.shape for each in like)
        )
        unit = abs(options.get("scaling") or q.shape[3] ** -0.5) * q.shape[3] ** 0.5
        largest = max(64.0, 2 * (options.get("softcap") or 0))
        sizes = torch.tensor([largest, 0.25, 2.0, 8.0], device="cpu").repeat(_TOKENS // 4)
        # Every type holds these values exactly.
        self._inputs = [each.bfloat16().double() for each in (q * sizes[:, None] / unit, k, v)]

    def run(self, mask: Tensor | None, **changes: Any) -> Tensor:
        inputs = [each.to(self._dtype).to(self._device) for each in self._inputs]
        mask = None if mask is None else mask.to(self._device)
        options = self._options | changes
        autocasts = self._is_flash and torch.is_autocast_enabled(self._device.type)
        with torch.autocast(self._device.type, enabled=autocasts), _Unread(self._unread):
            out: Tensor = self._function.call(self._layer, *inputs, mask, **options)[0]
        return out.cpu().double()

    def matches(self, out: Tensor, formula: Formula) -> bool:
        wanted = formula.compute(*self._inputs)
        bound = 1e-4 if self._device.type == "cpu" and not self._is_flash else 0.02
        return out.shape == wanted.shape and bool((out - wanted).norm() <= bound * wanted.norm())


def _is_same(tensor: Tensor, sinks: Tensor | None) -> bool:
    """An eager function takes its layer's sinks, and not the argument."""
    if sinks is None or (tensor.numel(), tensor.device) != (sinks.numel(), sinks.device):
        return False
    return tensor.flatten().to(sinks.dtype).equal(sinks.flatten())


def _compare(trial: _Trial, formula: Formula, given_mask: Tensor | None) -> bool:
    formula, dropout = formula._replace(dropout=0.0), formula.dropout
    mask, window = None, {}
    if formula.sliding_window is not None:
        formula, window = formula._replace(sliding_window=_WINDOW), {"sliding_window": _WINDOW}
    if given_mask is not None:
        mask = formula.seen()[None, None]
        if given_mask.is_floating_point():
            lowest = torch.finfo(torch.float32).min
            mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, lowest)

    out = trial.run(mask, dropout=0.0, **window)
    applies_window = mask is None and bool(window) and trial.matches(out, formula)
    if mask is None and not applies_window:  # the model may give it a mask for more tokens
        formula = formula._replace(sliding_window=None)
    if not trial.matches(out, formula):
        for name in ("softcap", "s_aux", "scaling"):
            without: dict[str, Any] = {name: None}
            if trial.matches(out, formula._replace(**without)):
                raise Unsplittable(f"ignores its argument {name}")
        if trial.matches(out, formula._replace(is_causal=not formula.is_causal)):
            raise Unsplittable(f"ignores that is_causal is {formula.is_causal}")
        raise Unsplittable("computes more than its arguments say, such as a cap or a bias")
    if dropout and trial.matches(trial.run(mask, dropout=_DROPOUT, **window), formula):
        raise Unsplittable("ignores its argument dropout")
    return applies_window


def check_function(
    function: Function,
    layer: Any,
    like: tuple[Tensor, ...],
    mask: Tensor | None,
    options: dict[str, Any],
    formula: Formula,
) -> bool:
    """Raises Unsplittable unless a call on tensors `like` these q, k and v computes `formula`.

    Returns whether the function applies the window without a mask, as flash attention does.
    """
    subject = f"the {function.name} attention of {type(layer).__name__}"
    with _unnoticed(like[0].device):
        try:
            return _compare(_Trial(function, layer, like, options), formula, mask)
        except Unsplittable as error:
            raise Unsplittable(f"{subject} {error}, so weft's would give other results") from None
        except Exception as error:
            raise Unsplittable(
                f"{subject} failed on a trial sequence: {type(error).__name__}: {error}"
            ) from error
