"""Problems for cp.attention on a GPU or an NPU, and a record of the operators that they run.

The mocks' kernels are in mock_attention.py and mock_npu_operators.py.
"""

import itertools
import weakref
from functools import partial

import torch
from attention import (
    limit,
    next_seed,
    results,
    visible,
    with_mask,
    within,
)
from gpus import IS_NPU
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weft.torch import ContextParallel

METHODS = ("ring", "all_gather", "ulysses")
LAYOUTS = ("contiguous", "head_tail", "balanced")
CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
# The operators of each, forward and backward.
OPERATORS = {
    CUDNN: ("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"),
    FLASH: ("_flash_attention_forward", "_flash_attention_backward"),
    EFFICIENT: ("_efficient_attention_forward", "_efficient_attention_backward"),
}
FUSION = "npu_fusion_attention", "npu_fusion_attention_grad"
DISPATCH_KEY = torch._C.DispatchKey.PrivateUse1 if IS_NPU else torch._C.DispatchKey.CUDA
# Of the error's norm against the result's: a few roundings of the type.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Recorder(TorchDispatchMode):
    """Notes what runs on the GPU, also inside weft's operators, and the peak of CPU tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.host_bytes, self.host_peak = [], {}, 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "weft":
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(DISPATCH_KEY), *args, **kwargs)
        results = operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        if (
            not all(each.is_cpu for each in tensors)
            and not operator.is_view
            and "empty" not in name
        ):
            self.note(operator, args, kwargs, results)
        # The real memory-efficient kernel returns dropout's seeds as single numbers on the CPU.
        for storage in (each.untyped_storage() for each in tensors if each.is_cpu and each.ndim):
            if id(storage) not in self.host_bytes:
                weakref.finalize(storage, self.host_bytes.pop, id(storage))
            self.host_bytes[id(storage)] = storage.nbytes()
            self.host_peak = max(self.host_peak, sum(self.host_bytes.values()))
        return results

    def note(self, operator, args, kwargs, results):
        def as_meta(tensor):
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
            )

        name = operator.overloadpacket.__name__
        if "attention" not in name:
            self.calls.append((name, None))
            return
        args = tree_map_only(torch.Tensor, as_meta, args)
        self.calls.append((name, args))
        if IS_NPU:
            return
        # PyTorch's shape function vouches for the call, and on the mock for the results too.
        # It gets no scale, since 2.11's for the efficient backward pass has an argument too few.
        options = {key: value for key, value in kwargs.items() if key != "scale"}
        count = 3 if "backward" in name else 2
        for got, want in zip(results[:count], operator(*args, **options)[:count], strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype), name

    def names(self):
        return [name for name, _ in self.calls]

    def kernels(self):
        return {kernel for kernel, names in OPERATORS.items() if set(names) & set(self.names())}


def by_token(tensor):
    """As a model's projections lay it out."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


class Problem:
    """`options` are those of `cp.attention`. Its next call must draw dropout's seed."""

    def __init__(self, gpu, shape, kv_heads, dtype, mask, limits=None, value_size=None, **options):
        batch, heads, self.length, size = shape
        self.gpu, self.mask, self.limits = gpu, mask, limits
        shapes = (
            (heads, size),
            (kv_heads, size),
            *((n, value_size or size) for n in (kv_heads, heads)),
        )
        self.tensors = [torch.randn(batch, n, self.length, d).to(dtype) for n, d in shapes]
        self.sees = visible(self.length, **mask) & (True if limits is None else within(limits))
        self.random_state = torch.get_rng_state()
        definition = partial(with_mask, sees=self.sees, seed=next_seed())
        self.want = results(definition, [each.double() for each in self.tensors], options)
        self.options = tree_map_only(torch.Tensor, gpu, options)

    def plan(self, **way):
        cp = ContextParallel(self.length, **self.mask, **way)
        return cp if self.limits is None else limit(cp, self.limits)

    def shards(self, cp, lay_out=by_token):
        """Of q, k, v and the output's gradient."""
        return [lay_out(self.gpu(cp.shard(each, 2))) for each in self.tensors]

    def run(self, attend, shards):
        torch.set_rng_state(self.random_state)
        return results(attend, shards, self.options)

    def compare(self, cp, got, case):
        tolerance, case = TOLERANCES[self.tensors[0].dtype], (self.mask, [*self.options], case)
        for name, own, whole in zip(("out", "q", "k", "v"), got[:4], self.want[:4], strict=True):
            assert own.dtype == self.tensors[0].dtype
            # A gradient may be all zeros, so the bound has a floor.
            error, want = own.cpu() - cp.shard(whole, 2), cp.shard(whole, 2)
            bound = tolerance * max(want.norm(), 0.1 * want.numel() ** 0.5)
            assert error.norm() <= bound, (name, list(whole.shape), own.dtype, case)
        # The sinks' gradient is a sum of rounded terms, which cancel.
        for share, want in zip(got[4:], self.want[4:], strict=True):
            bound = tolerance * max(want.norm(), 0.5 * self.length**0.5)
            assert (cp.sum(share.cpu()) - want).norm() <= bound, ("sinks", case)

    def check(self, lay_out=by_token, **way):
        cp = self.plan(**way)
        self.compare(cp, self.run(cp.attention, self.shards(cp, lay_out)), way)


def masks_of(length):
    third = length // 3
    documents = [third, 1, 2, 9, length - third - 12]
    return [
        {"causal": False},
        {"causal": True},
        {"window": 70},
        {"causal": False, "window": 45},
        {"documents": documents},
        {"causal": False, "documents": [documents, documents[::-1]]},
        {"documents": [documents[::-1], [length]], "window": 20},
    ]


def ways_of(size):
    ways = [{"method": m, "layout": layout} for m, layout in itertools.product(METHODS, LAYOUTS)]
    if size == 4:
        return [{"method": "hybrid", "team_size": 2, "layout": layout} for layout in LAYOUTS]
    return [{}] if size == 1 else ways


def recorded(problem, lay_out=by_token):
    """The second call of a plan, which has nothing left to prepare."""
    cp = problem.plan()
    shards = problem.shards(cp, lay_out)
    cp.attention(*shards[:3], **problem.options)
    with Recorder() as recorder, problem.gpu.never_waiting():
        got = problem.run(cp.attention, shards)
    problem.compare(cp, got, recorder.names())
    assert recorder.host_peak <= 256 * len(problem.options)  # a few numbers for each head
    return recorder
