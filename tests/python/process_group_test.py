"""What Gloo and NCCL offer beyond plain calls: options, hooks, and groups out of groups."""

import copy
import json
import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import die, needs_torch, on_torch_ranks, run_ranks, torch_has, wait_until
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import AllgatherOptions, ErrorType, WorkResult
from torch.distributed.distributed_c10d import SHRINK_ABORT
from torch.testing import assert_close
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import weft
import weft.torch

CPU = torch.device("cpu")


def options(kind, **fields):
    result = kind()
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def total(group=None):
    """Each member adds 10 to the power of the rank that it started with."""
    value = torch.tensor([10 ** int(os.environ["WEFT_RANK"])])
    dist.all_reduce(value, group=group)
    return value.item()


def blocking_calls():
    """Each blocking call that has a fast path."""
    rank, one = dist.get_rank(), torch.ones(2)
    pair = [torch.ones(2), torch.ones(2)]
    return [
        dist.barrier,
        lambda: dist.broadcast(one, 0),
        lambda: dist.all_reduce(one),
        lambda: dist.reduce(one, 0),
        lambda: dist.all_gather_single(torch.ones(4), one),
        lambda: dist.reduce_scatter_single(one, torch.ones(4)),
        lambda: dist.all_gather(pair, one),
        lambda: dist.gather(one, None if rank else pair, 0),
        lambda: dist.scatter(one, None if rank else pair, 0),
        lambda: dist.reduce_scatter(one, pair),
        lambda: dist.all_to_all_single(one, pair[0]),
    ]


@on_torch_ranks(2)
def test_premul_sum(rank):
    world, factors = dist.group.WORLD, (3, -2)
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int32):
        data = [torch.tensor([1, 2, 3, 4 + peer], dtype=dtype) for peer in (0, 1)]
        want = factors[0] * data[0] + factors[1] * data[1]
        for factor in (float(factors[rank]), torch.tensor([factors[rank]], dtype=dtype)):
            op, own = dist._make_nccl_premul_sum(factor), data[rank].clone()
            dist.all_reduce(summed := own.clone(), op)
            dist.reduce(rooted := own.clone(), 1, op, async_op=True).wait()
            dist.reduce_scatter_single(block := torch.empty_like(own[:2]), own, op)
            dist.reduce_scatter(part := torch.empty_like(block), list(own.chunk(2)), op)
            dist.all_reduce(sparse := own.to_sparse(), op)
            opts = options(dist.AllreduceCoalescedOptions, reduceOp=op)
            world.allreduce_coalesced(both := [own.clone(), own.clone()], opts).wait()
            assert_close([summed, sparse.to_dense(), *both], [want] * 4)
            assert_close([block, part], [want.chunk(2)[rank]] * 2)
            assert_close([rooted, own], [want if rank else data[0], data[rank]])

    # Each scaled input overflows float16, and their sum does not.
    value = torch.tensor([-300.0 if rank else 301.0], dtype=torch.float16)
    dist.all_reduce(value, dist._make_nccl_premul_sum(1000.0))
    assert value == 1000
    with pytest.raises(weft.Error, match=r"the factor is 0.5 and the type torch.int64"):
        dist.all_reduce(value := torch.tensor([4]), dist._make_nccl_premul_sum(1 / (1 + rank)))
    assert value == 4


@on_torch_ranks(2)
def test_several_tensors_a_rank(rank):
    def run(group):
        def own(dtype=torch.float32):
            return [torch.tensor([3 * rank + i + 1, 7 - i], dtype=dtype) for i in range(3)]

        results = []
        for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
            opts = options(dist.AllreduceOptions, reduceOp=getattr(dist.ReduceOp, op))
            results.append(group.allreduce(own(torch.int32), opts).get_future().wait())
        opts = options(dist.BroadcastOptions, rootRank=1, rootTensor=2)
        group.broadcast(tensors := own(), opts).wait()
        lists = [[torch.zeros(2) for _ in range(6)] for _ in range(3)]
        results += [tensors, lists, group.allgather(lists, own()).get_future().wait()]
        group.allreduce(tensors := [each.to_sparse() for each in own()]).wait()
        blocks = [torch.zeros(1), torch.zeros(1, dtype=torch.int64), torch.zeros(1)]
        wholes = [whole.to(block.dtype) for whole, block in zip(own(), blocks, strict=True)]
        group.reduce_scatter_tensor_coalesced(blocks, wholes).wait()
        return [*results, [each.to_dense() for each in tensors], blocks]

    world = dist.group.WORLD
    assert_close(run(world), run(dist.new_group(backend="gloo")))
    tensors = [torch.tensor([2.0 * rank]), torch.tensor([2.0 * rank + 1])]
    world.allreduce(tensors, dist.ReduceOp.AVG).wait()
    assert tensors == [1.5, 1.5]

    one, blocking = torch.ones(1), options(dist.BroadcastOptions, rootTensor=rank, asyncOp=False)
    gather = options(dist.GatherOptions, asyncOp=False)
    for message, call in {
        "the list of tensors is empty": lambda: world.allreduce([one][rank:]).wait(),
        "must be alike": lambda: world.allreduce([one, torch.ones(1 + rank)]).wait(),
        "rootTensor is 1, but 1 tensors": lambda: world.broadcast([one], blocking),
        "2 tensors were given, but a rank passes one": lambda: world.reduce(
            [one] * (1 + rank)
        ).wait(),
        "only the root, rank 0": lambda: world.gather([[one + 1, one + 2]], [one], gather),
    }.items():
        with pytest.raises(weft.Error, match=message):
            call()
    assert (one, total()) == (1, 11)


@on_torch_ranks(2)
def test_a_calls_own_timeout(rank):
    one, two, pair = torch.ones(2), torch.ones(4), [torch.ones(2), torch.ones(2)]
    calls = [
        ("barrier", dist.BarrierOptions),
        ("broadcast", [one], dist.BroadcastOptions),
        ("allreduce", [one], dist.AllreduceOptions),
        ("allreduce", [one.to_sparse()], dist.AllreduceOptions),
        ("allreduce_coalesced", pair, dist.AllreduceCoalescedOptions),
        ("reduce", [one], dist.ReduceOptions),
        ("allgather", [pair], [one], AllgatherOptions),
        ("allgather_coalesced", [pair[:1], pair[1:]], [one], AllgatherOptions),
        ("all_gather_single", two, one, AllgatherOptions),
        ("all_gather_single_coalesced", [two], [one], AllgatherOptions),
        ("gather", [pair], [one], dist.GatherOptions),
        ("gather_single", two, one, dist.GatherOptions),
        ("scatter", [one], [pair], dist.ScatterOptions),
        ("reduce_scatter", [one], [pair], dist.ReduceScatterOptions),
        ("reduce_scatter_single", one, two, dist.ReduceScatterOptions),
        ("reduce_scatter_single_coalesced", [one], [two], dist.ReduceScatterOptions),
        ("alltoall", pair, pair, dist.AllToAllOptions),
        ("all_to_all_single", one, pair[0], [], [], dist.AllToAllOptions),
    ]
    for name, *arguments, kind in calls:
        for asynchronous in (False, True):
            group = dist.new_group()
            dist.barrier()  # so that no rank is still joining it
            if rank == 0:
                opts = options(kind, timeout=timedelta(milliseconds=2), asyncOp=asynchronous)
                with pytest.raises(weft.TimedOutError, match=r"its timeout is 0.002 s"):
                    getattr(group, name)(*arguments, opts).wait()
                assert group._get_backend(CPU).get_error() == ErrorType.TIMEOUT
            dist.barrier()
            dist.destroy_process_group(group)

    # A longer one holds too, for that call alone. So does an ephemeral one.
    group = dist.new_group()
    group.set_timeout(timedelta(milliseconds=3))
    group.allreduce([one], options(dist.AllreduceOptions, timeout=timedelta(seconds=60))).wait()
    group._add_ephemeral_timeout(timedelta(seconds=60))
    if rank == 1:
        threading.Event().wait(0.05)
    assert total(group) == 11
    assert group._get_backend(CPU).get_error() == ErrorType.SUCCESS
    dist.barrier()
    if rank == 0:
        with pytest.raises(weft.TimedOutError, match=r"its timeout is 0.003 s"):
            total(group)
    dist.barrier()


def run_and_count(calls):
    for call in calls:
        before = dist.group.WORLD._get_sequence_number_for_group()
        call()
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 1


@needs_torch("2.14", "hooks")
@on_torch_ranks(2)
def test_hooks_see_every_call(rank):
    world, calls = dist.group.WORLD, blocking_calls()
    backend = world._get_backend(CPU)
    for when in ("pre", "post"):
        seen = []
        getattr(dist.ProcessGroup, f"register_{when}_hook")(world, 7, seen.append)
        run_and_count(calls)
        getattr(world, f"unregister_{when}_hook")(7)
        run_and_count(calls)
        assert len(seen) == len(calls) and not backend.hooks

    check = c10d.NanCheckHook.attach(world)
    with pytest.raises(RuntimeError, match="NaN" if rank else "rank 1 refused all_reduce: .*NaN"):
        dist.all_reduce(torch.tensor([torch.nan if rank else 1.0]))
    check.remove()
    assert not backend.hooks and total() == 11


@on_torch_ranks(2)
def test_sequence_numbers_count_every_call(rank):
    world = dist.group.WORLD
    run_and_count(blocking_calls())
    before = world._get_sequence_number_for_group()
    dist.all_reduce(torch.ones(2).to_sparse())
    dist.recv(torch.ones(1), 0) if rank else dist.send(torch.ones(1), 1)
    assert world._get_sequence_number_for_group() == before + 2

    works = [dist.all_reduce(torch.ones(1 + rank * n), async_op=True) for n in (0, 1)]
    assert [work._get_sequence_number() - before for work in works] == [3, 4]
    assert works[0].timeout == timedelta(seconds=60)
    results = [WorkResult(work.get_future_result().wait()) for work in works]
    assert results == [WorkResult.SUCCESS, WorkResult.COMM_ERROR]


@needs_torch("2.16", "a flight recorder for each back end")
@on_torch_ranks(2)
def test_the_flight_recorder(rank):
    def recorded():
        return json.loads(c10d._dump_fr_trace_json(backend="weft")).get("entries", [])

    calls = blocking_calls()
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    assert recorded() == []  # rather than some calls
    hook = c10d.FlightRecorderHook.attach(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    assert recorded()[-1]["profiling_name"] == "weft:all_reduce"
    hook.remove()

    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    dist.distributed_c10d._update_default_pg(dist.new_group())
    before = len(recorded())
    for call in calls:
        call()
    assert [entry["state"] for entry in recorded()[before:]] == ["completed"] * len(calls)

    if rank == 1:
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 0:
        assert not recorded()[-1]["retired"]
        dist.send(torch.ones(1), 1)
    work.wait()
    wait_until(lambda: all(entry["retired"] for entry in recorded()[before:]))


MIXED = [
    pytest.param(each, marks=needs_torch("2.14", "a Python back end beside another"))
    for each in ("cpu:weft,cuda:fake", "cuda:fake,cpu:weft")
]


@pytest.mark.parametrize("backend", ["weft", *MIXED])
def test_debug_level_detail(backend, tmp_path):
    def rank_main(rank):
        torch.set_num_threads(1)
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.full((2,), 2.0 * rank)).backward()
        assert model.module.weight.grad.tolist() == [[1, 1]]
        for call in blocking_calls():
            call()
        group = weft.torch.weft_group()
        before = group.counters.collectives
        assert (total(), group.counters.collectives) == (11, before + 1)
        assert total(dist.group.WORLD.split_group([rank])) == 10**rank
        with pytest.raises(RuntimeError, match="differ in count|mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank))
        dist.barrier()

    run_ranks(2, rank_main)


@on_torch_ranks(4)
def test_split_group(rank):
    world = dist.group.WORLD
    three = world.split_group([0, 1, 3], timedelta(seconds=50), group_name="three")
    assert world._get_backend(CPU).options._timeout == timedelta(seconds=60)
    if rank == 2:
        assert three is None
    else:
        settings = three._get_backend(CPU).options
        assert (settings._timeout.seconds, settings.global_ranks_in_group) == (50, [0, 1, 3])
        assert (three.group_name, three.name(), total(three)) == ("three", "weft", 1011)
        urgent = copy.deepcopy(weft.torch.Options(is_high_priority_stream=True))
        two = three.split_group([1, 2], opts=urgent)
        if rank != 0:
            assert total(two) == 1010
            is_passed_on = torch_has("2.16") or not torch_has("2.14")
            assert weft.torch.weft_group(two).collective_stream().high_priority == is_passed_on
    dist.barrier()
    if rank == 1:
        with pytest.raises(weft.TimedOutError, match=r"rank 1 \(rank 3 of the job"):
            two.barrier(timedelta(milliseconds=2)).wait()
    dist.barrier()

    if torch_has("2.15"):  # before, dist.split_group needs a GPU
        for _ in range(2):
            half = dist.split_group(split_ranks=[[2, 0], [1, 3]])
            assert (half.rank(), total(half)) == ([1, 0, 0, 1][rank], [101, 1010][rank % 2])
        mesh = dist.device_mesh.DeviceMesh.from_group(half, "cpu")
        assert weft.torch.weft_group(mesh).size == 2
        inner = dist.split_group(half, [[1]])
        assert (inner is dist.GroupMember.NON_GROUP_MEMBER) == (rank in (1, 2))

    half = world.split_group([rank % 2, rank % 2 + 2])
    store = dist.PrefixStore("merged", world.get_group_store())
    assert total(half.merge_remote_group(store, 4)) == 1111


@needs_torch("2.15", "the CPU as a bound device")
def test_groups_and_meshes_of_a_default_group_with_a_bound_device(tmp_path):
    def rank_main(rank):
        torch.accelerator.is_available = lambda: True  # only then does a mesh split
        torch.accelerator.current_accelerator = lambda: CPU
        store, bound = f"file://{tmp_path}/store", torch.device("cpu", 0)
        dist.init_process_group("weft", store, rank=rank, world_size=4, device_id=bound)
        pair = dist.new_group([1, 3])
        assert rank in (0, 2) or total(pair) == 1010
        dist.device_mesh.new_group = None
        mesh = dist.init_device_mesh("cpu", (2, 2))
        assert total(mesh.get_group(0)) == [101, 1010][rank % 2]
        assert total(mesh.get_group(1)) == [11, 1100][rank // 2]
        dist.barrier()

    run_ranks(4, rank_main)


@pytest.mark.parametrize("excluded", ["dead", "stuck"])
@on_torch_ranks(4)
def test_shrink_group(rank, excluded, tmp_path):
    store, sub = dist.FileStore(str(tmp_path / "store"), -1), dist.new_group()
    dist.barrier()
    if rank == 1:
        die() if excluded == "dead" else store.wait(["done"])
        return
    flags = SHRINK_ABORT if excluded == "stuck" else 0
    if excluded == "dead" or rank == 0:  # the others' shrinking ends this wait
        with pytest.raises(weft.Error, match="rank 1 died|it shrinks, without the ranks .1."):
            total(sub)
    smaller = dist.shrink_group([1], sub, flags)
    assert (smaller.rank(), smaller.size(), total(smaller)) == (max(rank - 1, 0), 3, 1101)
    smaller.barrier().wait()
    dist.destroy_process_group(smaller)

    assert dist.shrink_group([1], shrink_flags=flags) is dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size(), total()) == (max(rank - 1, 0), 3, 1101)
    pair = dist.new_group([0, 2])
    dist.barrier()
    if rank == 0:
        with pytest.raises(weft.TimedOutError, match=r"rank 1 \(rank 3 of the job"):
            pair.barrier(timedelta(milliseconds=2)).wait()
    dist.barrier()
    store.set("done", "")


@needs_torch("2.14", "reconfigure")
@pytest.mark.parametrize("store", ["shared", "own"])
def test_reconfigure(store, tmp_path):
    def rank_main(rank):
        files = dist.FileStore(str(tmp_path / "store"), -1)
        own = files if store == "shared" else dist.TCPStore("127.0.0.1", 0, 1, True)
        dist.init_process_group("weft", store=own, rank=rank, world_size=3, enable_reconfigure=True)
        with pytest.raises(weft.Error, match="until reconfigure is called"):
            dist.barrier()
        files.set(f"handle {rank}", dist.group.WORLD.get_reconfigure_handle())
        handles = [files.get(f"handle {peer}").decode() for peer in range(3)]
        reconfigure = dist.distributed_c10d._reconfigure
        if rank != 1:
            reconfigure(1, [handles[2], handles[0]]).wait()
            assert (dist.get_rank(), dist.get_world_size(), total()) == (1 - rank // 2, 2, 101)
        reconfigure(2, set(handles)).wait()
        assert total() == 111
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([3.0 * rank])).backward()
        assert_close(model.module.weight.grad, torch.tensor([[3.0]]))
        with pytest.raises(weft.InvalidArgumentError, match="uuid 2 has been used"):
            reconfigure(2, handles)
        dist.barrier()

    run_ranks(3, rank_main)


@pytest.mark.parametrize("backend", ["weft", "gloo"])
@on_torch_ranks(3)
def test_errors_in_a_new_group_give_ranks_of_the_job(rank, backend):
    group = dist.new_group([1, 2], backend=backend)
    if rank != 0:
        ranks = weft.torch.weft_group(group)
    dist.barrier()
    if rank == 1:
        with pytest.raises(weft.TimedOutError, match=r"for rank 1 \(rank 2 of the job"):
            ranks.barrier(timeout=0.002)
    dist.barrier()
