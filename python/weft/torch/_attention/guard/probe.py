"""Extra forward passes that show whether a model treats each token alone outside attention.

A probe runs a model on several arrangements of the same tokens, with a per-token function in place
of attention. Each token must then get the same q, k, v and outputs in every pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from weft.torch import _device
from weft.torch._module_state import preserved

Result = TypeVar("Result")

OTHER_MIXING = "as a convolution, a recurrence, pooling or attention of its own does"


class Unsplittable(Exception):
    """Why a model cannot run on a shard. The guard raises it on every rank."""

    def __init__(self, reason: str, layer: nn.Module | None = None) -> None:
        super().__init__(reason)
        self.layer = layer
        """The one at fault, if running it whole may help."""


class Sample(NamedTuple):
    name: str
    values: Tensor  # [token, feature]


def by_token(tensor: Tensor, dim: int) -> Tensor:
    """A copy as [token, feature]."""
    moved = tensor.movedim(dim, 0)
    return moved.reshape(len(moved), -1).clone()


def token_dim(dims: list[int], tensor: Tensor, wanted: int | None = None) -> int | None:
    """Which of the `dims` that have the tokens' number holds them, if that can be told."""
    if wanted is not None:
        wanted += tensor.ndim if wanted < 0 else 0
        return wanted if wanted in dims else None
    if 1 in dims:
        return 1
    return dims[-1] if len(dims) == 1 or (dims and not tensor.is_floating_point()) else None


def result_dim(result: Tensor, tokens: int, of_input: int) -> int | None:
    dims = [dim for dim, size in enumerate(result.shape) if size == tokens]
    return of_input if of_input in dims else token_dim(dims, result)


Shards = dict[str, tuple[Tensor, int]]  # by name: a tensor, and the dimension of its tokens


class Mixer(NamedTuple):
    """A call that mixes tokens across ranks, other than attention."""

    name: str
    shards: Shards
    run_as_given: Callable[[], Any]
    # As weft runs it. Takes whole tensors, a Layout's origins, and the positions to keep.
    run_on_whole: Callable[[dict[str, Tensor], Tensor, Tensor], Any]


class Pass:
    """One forward pass. It samples q, k and v at the indices `watched`, or at all."""

    def __init__(self, watched: Tensor | None = None) -> None:
        self.watched = watched
        self.samples: list[Sample] = []
        self.attention_calls = 0
        self.mixers: list[str] = []
        self.is_in_mixer = False

    def tokens_of(self, own_tokens: int) -> int:
        """How many the model gets in this pass."""
        return own_tokens

    def sample(self, name: str, tensor: Tensor, dim: int) -> Sample:
        if self.watched is not None:
            tensor = tensor.index_select(dim, self.watched.to(tensor.device))
        return Sample(name, by_token(tensor, dim))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int) -> Tensor:
        """Replaces attention during the probe."""
        self.attention_calls += 1
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            where = f"{name} of attention call {self.attention_calls}"
            self.samples.append(self.sample(where, tensor, 2))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    def note_mixer(self, name: str, shards: Shards) -> None:
        self.mixers.append(name)
        for key, (tensor, dim) in shards.items():
            tensor = tensor if tensor.is_floating_point() else tensor.float()
            self.samples.append(self.sample(f"{key} of {name}", tensor, dim))

    def within_mixer(self, run: Callable[..., Result], *args: Any) -> Result:
        self.is_in_mixer = True
        try:
            return run(*args)
        finally:
            self.is_in_mixer = False

    def mix(self, mixer: Mixer) -> Any:
        """Replaces the mixer's results by each token's own first input."""
        self.note_mixer(mixer.name, mixer.shards)
        first, dim = next(iter(mixer.shards.values()))
        rows = by_token(first, dim)

        def replace(result: Tensor) -> Tensor:
            if (at := result_dim(result, len(rows), dim)) is None:
                return result
            if not result.is_floating_point():
                return torch.zeros_like(result)
            moved = result.movedim(at, 0)
            features = torch.arange(moved[0].numel(), device=rows.device) % rows.shape[1]
            return rows[:, features].to(result).view(moved.shape).movedim(0, at).contiguous()

        return tree_map_only(Tensor, replace, self.within_mixer(mixer.run_as_given))

    def shard(self, shard: Tensor, dim: int) -> Tensor:
        """Gets the result of `cp.shard`."""
        return shard

    def observe(self, func: Any, args: Any, result: Any) -> None:
        """Gets each of the model's calls of PyTorch."""

    def unshard(self, shard: Tensor, dim: int, length: int) -> Tensor:
        """Replaces `cp.unshard`, after which a model may mix tokens as it likes."""
        if shard.is_floating_point():
            self.samples.append(self.sample("the input of cp.unshard", shard, dim))
        shape = list(shard.shape)
        shape[dim] = length
        return shard.new_ones(shape)


class _Running(threading.local):
    current: Pass | None = None


_running = _Running()


def current() -> Pass | None:
    """The pass that this thread is in. A probe never runs compiled code."""
    return None if torch.compiler.is_compiling() else _running.current


class _Exposing(TorchFunctionMode):
    """Removes what would hide a dependence: noise, and weights that training has yet to move."""

    _DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
    _RANDOM = ("rand", "rand_like", "randn", "randn_like", "normal_", "uniform_", "bernoulli_")
    _PRODUCTS = ("linear", "conv1d", "conv2d", "matmul", "einsum", "mul")
    _WEIGHTED = (*_PRODUCTS, "add", "tanh", "embedding", "__getitem__", "expand", "unsqueeze")

    def __init__(self, forward_pass: Pass) -> None:
        super().__init__()
        self._pass = forward_pass

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in self._DROPOUTS:
            return args[0]
        name = getattr(func, "__name__", "")
        # In a mixer, weft and the model take a weight to different functions.
        if name in self._WEIGHTED and not self._pass.is_in_mixer:
            args = [_nonzero(each) for each in args]
        result = func(*args, **(kwargs or {}))
        if self._pass is _running.current:  # and not a probe around that one
            self._pass.observe(func, (*args, *(kwargs or {}).values()), result)
        return result.fill_(0.5) if name in self._RANDOM else result


def _nonzero(value: Any) -> Any:
    """Training soon moves a weight that starts at 0, or at 1e-6 as a LayerScale does."""
    if type(value) is not nn.Parameter or not value.requires_grad or not value.numel():
        return value
    # One row nearly always decides, and reading all weights would take most of the probe.
    parts = (value[-1], value) if value.ndim > 1 else (value,)
    if any(torch.linalg.vector_norm(each, torch.inf) >= 1e-3 for each in parts):
        return value
    return noise(value.shape).to(value) / value[:1].numel() ** 0.5 if value.ndim else value + 1


def noise(shape: Sequence[int]) -> Tensor:
    """The same on every rank and in every call."""
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(1), device="cpu")


class Probe:
    """Runs passes of `model` that leave no trace in it, in `arguments` or in the random state."""

    def __init__(self, model: nn.Module, arguments: object) -> None:
        self._state = nn.ModuleList([model])
        vars(self._state)["arguments"] = arguments
        self._is_isolated = self._evaluates = False

    @contextmanager
    def _isolated(self) -> Generator[None]:
        with ExitStack() as stack:
            if not self._is_isolated:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(preserved(self._state))
                stack.callback(setattr, self, "_is_isolated", False)
                self._is_isolated = True
                for module in self._state.modules() if self._evaluates else ():
                    module.training = False
            yield

    def run(self, forward_pass: Pass, forward: Callable[[], Result]) -> Result:
        with self._isolated(), _Exposing(forward_pass):
            outer, _running.current = _running.current, forward_pass
            try:
                return forward()
            finally:
                _running.current = outer

    def conclude(self, examine: Callable[[], Result], sample: Callable[[], list[Sample]]) -> Result:
        """Calls `examine`. A model that is random in training gets a second try in eval mode."""
        try:
            return examine()
        except Unsplittable:
            with self._isolated():
                is_random = first_difference(sample(), sample()) is not None
            if not is_random:
                raise
        self._evaluates = True
        return examine()


def tolerance(samples: Sequence[Sample]) -> float:
    """The relative error that rounding explains."""
    devices = {each.values.device.type for each in samples}
    types = {torch.float32, *(each.values.dtype for each in samples)}
    types |= {torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)}
    if devices.intersection(_device.TYPES):  # TF32 and HF32 have float16's precision
        types.add(torch.float16)
    return max(1e-4, 4 * max(torch.finfo(each).eps for each in types))


def first_difference(wanted: Sequence[Sample], got: Sequence[Sample]) -> str | None:
    """The name of the first sample in which the tokens differ by more than rounding.

    Rounding errors grow from layer to layer, so an error counts only if it is far above the token's
    earlier ones. Rounding can also send a token to another expert, so a few tokens may differ.
    """
    if [each.values.shape for each in wanted] != [each.values.shape for each in got]:
        return "the shapes of its results"
    bound, earlier = tolerance(wanted), torch.zeros((), device="cpu")
    for (name, right), (_, values) in zip(wanted, got, strict=True):
        right, values = (each.float().nan_to_num(0, 0, 0) for each in (right, values))
        norms = right.norm(dim=1)
        errors = ((values - right).norm(dim=1) / norms.clamp(min=norms.median() + 1e-30)).cpu()
        if earlier.shape != errors.shape:  # the model has pooled its tokens
            earlier = earlier.max()
        outliers = len(errors) // 3 if bound > 1e-3 else len(errors) >= 8
        if (errors > bound + 4 * earlier).sum() > outliers:
            return name
        earlier = torch.maximum(earlier, errors)
    return None
