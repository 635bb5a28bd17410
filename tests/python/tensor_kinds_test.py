"""Tensors whose memory is not their values, at every entry point."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks, on_torch_ranks, torch_has
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import weft
import weft.torch
from weft.torch._tensors import values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SHAPE = (4, 2)


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Hands operators the tensor that it holds."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    def operand(self):
        return self.inner

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, cls.operand, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Halved(Wrapper):
    """Hands operators a temporary, so what they write is lost."""

    def operand(self):
        return self.inner * 2


def negative(values):
    return (-values)._neg_view()


def pending(values):
    """Its memory holds other numbers until it has been waited for."""
    late = torch.zeros_like(values)

    class Work(dist.Work):
        def wait(self, _timeout=None):
            late.copy_(values)
            return True

    torch._C._distributed_c10d._register_work(late, Work())
    return functional.AsyncCollectiveTensor(late)


def freed(values):
    view = torch.cat([values, values])[len(values) :]
    view.untyped_storage().resize_(0)
    return view


def entry_points(rank):
    """For each, a function that takes what makes its inputs and its outputs, and gives those."""
    group, matrix, other = weft.torch.weft_group(), [[4, 4], [4, 4]], 1 - rank

    def in_place(call):
        return lambda _new, out: (call(tensor := out()), tensor)[1]

    def into(call, blocks_in=1, blocks_out=1):
        return lambda new, out: (call(tensor := out(blocks_out), new(blocks_in)), tensor)[1]

    def into_list(call):
        return lambda new, out: (call(tensors := [out(), out()], new), tensors)[1]

    def exchange(output, input):
        works = dist.isend(input, other), dist.irecv(output, other)
        return [work.wait() for work in works]

    calls = {
        "all_reduce": in_place(dist.all_reduce),
        "async": in_place(lambda t: dist.all_reduce(t, async_op=True).wait()),
        "coalesced": in_place(lambda t: dist.all_reduce_coalesced([torch.ones(1), t])),
        "broadcast": in_place(lambda t: dist.broadcast(t, 0)),
        "reduce": in_place(lambda t: dist.reduce(t, 1)),
        "all_gather_single": into(dist.all_gather_single, 1, 2),
        "reduce_scatter_single": into(dist.reduce_scatter_single, 2, 1),
        "all_to_all_single": into(dist.all_to_all_single),
        "scatter": into(lambda out, t: dist.scatter(out, [t, t] if rank else None, 1)),
        "reduce_scatter": into(lambda out, t: dist.reduce_scatter(out, [t, t])),
        "all_gather": into_list(lambda outs, new: dist.all_gather(outs, new())),
        "all_to_all": into_list(lambda outs, new: dist.all_to_all(outs, [new(), new()])),
        "send": into(exchange),
        "Group": into(lambda out, t: group.all_reduce(t, out)),
        "vc": into(lambda out, t: weft.torch.all_to_all_vc(out, t, matrix)),
        "weft.all_to_all": lambda new, _out: weft.torch.all_to_all(new()),
        "product": lambda new, _out: weft.torch.grouped_matmul_all_reduce(new(), torch.eye(2)),
        "weight": lambda new, _out: weft.torch.grouped_matmul_reduce_scatter(torch.eye(4), new()),
    }
    if hasattr(dist, "gather_single"):
        calls["gather_single"] = into(lambda out, t: dist.gather_single(t, out, 1), 1, 2)
    return calls


def maker(rank, kind):
    seeds = iter(range(100 * rank, 100 * rank + 100))

    def make(blocks=1):
        generator = torch.Generator().manual_seed(next(seeds))
        return kind(torch.randint(1, 9, (blocks * SHAPE[0], SHAPE[1]), generator=generator).float())

    return make


def plain(results):
    return tree_map_only(torch.Tensor, lambda tensor: torch.zeros(tensor.shape) + tensor, results)


def same(values):
    return values


def assert_in_step():
    dist.all_reduce(value := torch.ones(1))
    numbers = [None, None]
    dist.all_gather_object(numbers, dist.group.WORLD._get_sequence_number_for_group())
    assert (value, numbers[0]) == (2, numbers[1])


@on_torch_ranks(2)
def test_values_are_read_and_written(rank):
    kinds = [negative, pending, lambda values: values.as_subclass(Subclass), Wrapper]
    refused = [(negative, "Group"), (Wrapper, "Group"), (Wrapper, "vc")]
    refused += [(Wrapper, "gather_single")] if not torch_has("2.16") else []
    for name, call in entry_points(rank).items():
        want = call(maker(rank, same), maker(rank + 2, same))
        for kind in kinds:
            if (kind, name) in refused:
                continue
            got = plain(call(maker(rank, kind), maker(rank + 2, kind)))
            assert_close(got, want, check_stride=False, msg=f"{name} of {kind}: {got}, not {want}")

    def zero(values):
        return torch._efficientzerotensor(values.shape)

    for name in ("all_gather_single", "reduce_scatter", "send", "vc", "weft.all_to_all", "product"):
        call = entry_points(rank)[name]
        want = call(maker(rank, torch.zeros_like), maker(rank, same))
        assert_close(call(maker(rank, zero), maker(rank, same)), want)

    number = torch.tensor([1 + 2j * rank])
    dist.reduce(view := number.clone().conj(), 0)
    dist.group.WORLD.allreduce([both := number.clone().conj()._neg_view()]).wait()
    assert (view.item(), both.item()) == ([2 - 2j, 1 - 2j][rank], -2 + 2j)

    weight = torch.randn(3, 5)
    for kind in kinds[:3]:
        assert_close(weft.torch.pack_weight(kind(weight)).panels[0, :, :5], weight)
        assert_close(weft.torch.grouped_matmul(torch.eye(3), kind(weight)), [weight])


@on_torch_ranks(2)
def test_what_has_no_values_is_refused_on_every_rank(rank):
    mesh = init_device_mesh("cpu", (2,))
    unreadable = {
        "on meta|the meta device": lambda values: values.to("meta"),
        "FakeTensor": FakeTensorMode().from_tensor,
        "DTensor|Replicate": lambda values: DTensor.from_local(values, mesh, [Replicate()]),
        "MaskedTensor": lambda values: torch.masked.masked_tensor(values, values > 4),
        "storage of 0 bytes": freed,
        "sparse_csr": torch.Tensor.to_sparse_csr,
    }
    unwritable = {
        "must not share memory": lambda values: values[:1].expand(values.shape),
        "strides .1, 1., but its elements": lambda values: values.as_strided(values.shape, (1, 1)),
        "a zero tensor": lambda values: torch._efficientzerotensor(values.shape),
        "Halved": lambda values: Halved(values / 2),
    }
    for name, call in entry_points(rank).items():
        reads_only = name in ("weft.all_to_all", "product", "weight")
        for message, kind in (unreadable if reads_only else unreadable | unwritable).items():
            if name == "send":  # fails on its own rank and starts nothing
                with pytest.raises(weft.InvalidArgumentError, match=message):
                    dist.irecv(maker(rank, kind)(), 1 - rank)
                continue
            odd = maker(rank, kind if rank == 1 else same)
            with pytest.raises(weft.Error, match=message):
                call(odd if message in unreadable else maker(rank, same), odd)
        assert_in_step()

    values, group = torch.ones(SHAPE), weft.torch.weft_group()
    others = {
        "quantized": torch.quantize_per_tensor(values, 1.0, 0, torch.qint8),
        "nested": torch.nested.nested_tensor(list(values)),
        "NestedTensor": torch.nested.nested_tensor(list(values), layout=torch.jagged),
    }
    for call in (dist.all_reduce, group.all_reduce, weft.torch.all_to_all):
        for message, tensor in others.items():
            with pytest.raises(weft.Error, match=message):
                call(tensor if rank else values)
    for call in (dist.all_reduce, group.all_reduce):
        with pytest.raises(weft.Error, match="wrapped by a transform of torch.func"):
            torch.vmap(call)(values[None]) if rank else call(values)
    for message, tensor in (
        ("lazy sign", negative(values)),
        ("UninitializedParameter", torch.nn.UninitializedParameter()),
    ):
        with pytest.raises(weft.Error, match=message):
            group.all_reduce(tensor if rank else values)
    with forward_ad.dual_level(), pytest.raises(weft.Error, match="has a tangent"):
        weft.torch.all_to_all(forward_ad.make_dual(values, values) if rank else values)
    with pytest.raises(weft.InvalidArgumentError, match="grouped_matmul: x has a storage of 0"):
        weft.torch.grouped_matmul(freed(values), torch.eye(2))
    assert values.eq(1).all()

    cp, q = weft.torch.ContextParallel(4), torch.ones(1, 1, 2, 2)
    assert_close(cp.attention(q, pending(q), negative(3 * q)), 3 * q)
    for message, kind in unreadable.items():
        with pytest.raises(weft.Error, match=message):
            cp.attention(q, q, kind(q) if rank else q)

    if rank == 0:  # tracing makes no collective
        with FakeTensorMode():
            dist.all_reduce(torch.ones(2))
            assert weft.torch.all_to_all(torch.ones(2)).shape == (2,)
    assert_in_step()


@on_torch_ranks(2, backend="cpu:weft,cuda:gloo" if torch_has("2.14") else "weft")
def test_lazy_views_in_groups_that_pytorch_makes(rank):
    dist.all_reduce(view := negative(torch.ones(2)))
    assert view.tolist() == [2, 2]
    # Another back end still gets its inputs resolved.
    both, gloo = torch.zeros(2), dist.new_group(backend="gloo")
    dist.all_gather_single(both, negative(torch.tensor([rank + 1.0])), gloo)
    assert both.tolist() == [1, 2]


@on_torch_ranks(1)
def test_values_keep_gradients_and_outputs_may_interleave(_rank):
    leaf = torch.ones(3, requires_grad=True)
    if torch_has("2.11"):
        result = functional.all_reduce(leaf * 2, "sum", dist.group.WORLD)
    else:  # where all_reduce has no gradient
        result = functional.all_to_all_single_autograd(leaf * 2, None, None, dist.group.WORLD)
    for tensor in (result[1:], negative(leaf * 2)[1:], (leaf * 2).as_subclass(Subclass)[1:]):
        values = values_of(tensor, "it")
        assert type(values) is torch.Tensor and not values.is_neg()
        assert torch.autograd.grad(values.sum(), leaf)[0].tolist() == [0, 2, 2]

    memory = torch.zeros(8)
    dist.all_gather_single(memory.as_strided((3, 2), (2, 3)), torch.arange(1.0, 7))
    assert memory.tolist() == [1, 0, 3, 2, 5, 4, 0, 6]
    with pytest.raises(weft.InvalidArgumentError, match="must not share memory"):
        dist.all_reduce(torch.zeros(99).as_strided((3, 2), (20, 40)))


@on_ranks(2)
def test_numpy_arrays_whose_memory_is_not_their_values(group):
    values = np.array([1.0, 2.0])
    swapped, read_only = values.astype(values.dtype.newbyteorder()), values.copy()
    read_only.flags.writeable = False
    for message, array in {
        "has masked elements": np.ma.array(values, mask=[True, False]),
        "can be moved but not reduced": swapped,
        "read-only": read_only,
        "must be contiguous": np.broadcast_to(values[:1], 2),
    }.items():
        with pytest.raises(weft.Error, match=message):
            group.all_reduce(array if group.rank else values)
    with pytest.raises(weft.MismatchError, match="the ranks differ"):
        group.broadcast(swapped if group.rank else values)
    group.broadcast(moved := np.zeros_like(swapped) if group.rank else swapped)
    group.all_reduce(np.ma.array(read_only), total := np.ma.zeros(2))
    assert (values.tolist(), moved.tolist(), total.tolist()) == ([1, 2], [1, 2], [2, 4])


@on_torch_ranks(2)
def test_a_lazy_view_of_a_pending_result(rank):
    """PyTorch's own wait gives a temporary copy of such a view."""
    group, values = weft.torch.weft_group(), torch.tensor([1 + 2j, 3 - 4j])
    for view in (torch.conj, torch._neg_view):

        def make(view=view):
            return view(functional.all_reduce(values, "sum", dist.group.WORLD))

        with pytest.raises(weft.Error, match="a lazy sign"):
            group.all_gather(make(), values.repeat(2))
        with pytest.raises(weft.Error, match="a lazy sign"):
            group.recv(make(), 1 - rank)
        weft.torch.all_to_all_vc(output := make(), make(), [[2, 0], [0, 2]])
        assert_close(output.wait(), view(2 * values))
        weft.torch.all_to_all_vc(output := make(), values, [[2, 0], [0, 2]])
        assert_close(output.wait(), values)
