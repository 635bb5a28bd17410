"""The calls of torch.distributed, against Gloo or against what one process computes."""

import gc
import itertools
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import BIN, DEADLINE, needs_torch, on_torch_ranks, torch_has, wait_until
from torch._C._distributed_c10d import AllToAllOptions
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import weft
import weft.torch
from weft.torch._support import check_torch_version


def data_of(rank, *shape, dtype=torch.float32):
    values = torch.randint(1, 5, (2, *shape), generator=torch.Generator().manual_seed(rank))
    return torch.complex(*values.float()) if dtype.is_complex else values[0].to(dtype)


def run_every_call(rank, size, make, **options):
    """Makes each call on tensors from `make(*shape)`, and returns all it could have written."""
    results = []

    def call(function, *arguments, **more):
        work = function(*arguments, **more, **options)
        if work is not None:
            work.wait()
        results.append(arguments[:2])

    def several(*shape):
        return [make(*shape) for _ in range(size)]

    warnings.simplefilter("ignore", FutureWarning)
    call(dist.broadcast, make(3, 2), src=1)
    call(dist.all_reduce, make(3, 2))
    call(dist.all_reduce, make(0, 2))
    call(dist.all_reduce_coalesced, [make(3, 2), make(2, 5)])
    call(dist.all_gather, several(3, 2), make(3, 2))
    call(dist.all_gather_single, make(3 * size, 2), make(3, 2))
    call(
        dist.all_gather_coalesced,
        [[make(3, 2), make(2, 5)] for _ in range(size)],
        [make(3, 2), make(2, 5)],
    )
    call(dist.scatter, make(3, 2), several(3, 2) if rank == 0 else None, src=0)
    call(dist.all_to_all_single, make(2 * size, 2), make(2 * size, 2))
    call(
        dist.all_to_all_single,
        make((rank + 1) * size, 2),
        make(size * (size + 1) // 2, 2),
        [rank + 1] * size,
        list(range(1, size + 1)),
    )
    if not make(1, 1).is_complex():
        for op in (dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
            call(dist.all_reduce, make(3, 2), op=op)
        call(dist.gather, make(3, 2), several(3, 2) if rank == 1 else None, dst=1)
        call(dist.reduce_scatter, make(3, 2), several(3, 2))
        call(dist.reduce_scatter_single, make(3, 2), make(3 * size, 2))
        call(dist.reduce, make(3, 2), dst=0)
        del results[len(results) - (rank != 0) :]  # Gloo leaves partial sums on the other ranks
    return [[each for each in row if each is not None] for row in results]


def maker(rank, dtype, strided=False):
    seeds = iter(range(1000 * rank, 1000 * (rank + 1)))

    def make(*shape):
        tensor = data_of(next(seeds), *shape, dtype=dtype)
        return (
            torch.empty(*shape[::-1], 2, dtype=dtype)[..., 0].T.copy_(tensor) if strided else tensor
        )

    return make


@pytest.mark.parametrize("async_op", [False, True])
@on_torch_ranks(2, 3)
def test_collectives_match_gloo(rank, async_op):
    size, gloo = dist.get_world_size(), dist.new_group(backend="gloo")
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64):
        want = run_every_call(rank, size, maker(rank, dtype), group=gloo)
        # In the last pass one rank takes the fast paths, and the others the back end's path.
        for strided in (False, True, rank > 0):
            assert_close(
                run_every_call(rank, size, maker(rank, dtype, strided), async_op=async_op),
                want,
                rtol=0,
                atol=0,
            )


@on_torch_ranks(2)
def test_what_gloo_lacks(rank):
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.int16, torch.uint32):
        value, both = torch.tensor([1 + rank, 4]).to(dtype), torch.empty(2, 2, dtype=dtype)
        dist.all_gather_single(both, value)
        dist.all_reduce(value)
        assert (both.float().tolist(), value.float().tolist()) == ([[1, 4], [2, 4]], [3, 8])

    parts = [torch.empty(1), torch.empty(2, 2)]
    dist.all_gather(parts, torch.full_like(parts[rank], rank))
    assert_close(parts, [torch.zeros(1), torch.ones(2, 2)])
    dist.reduce_scatter(own := torch.empty_like(parts[rank]), parts)
    assert_close(own, 2 * parts[rank])
    dist.all_to_all(
        got := [torch.empty_like(own), torch.empty_like(own)], [part + rank for part in parts]
    )
    assert_close(got, [parts[rank], parts[rank] + 1])

    matrix = torch.ones(3, 3, requires_grad=True)
    dist.all_reduce(matrix.detach()[:, 1])
    dist.all_reduce(matrix.T)
    assert matrix.tolist() == [[2, 4, 2]] * 3
    dist.broadcast(lazy := torch.zeros(1) if rank else torch.tensor([2j]).conj().imag, 0)
    assert lazy == -2
    dist.all_to_all_single(same := torch.tensor([rank, rank]), same)
    assert same.tolist() == [0, 1]


@on_torch_ranks(2)
def test_coalesced_calls_on_several_tensors(rank):
    def parts(peer, scale=1):
        return [
            data_of(peer, 3 * scale, dtype=torch.int8),
            data_of(peer, 0),
            data_of(peer, 2 * scale, 3, dtype=torch.float64),
        ]

    with dist._coalescing_manager():
        for whole, own in zip(wholes := parts(9, 2), parts(rank), strict=True):
            dist.all_gather_single(whole, own)
    assert_close(wholes, [torch.cat(pair) for pair in zip(parts(0), parts(1), strict=True)])

    wholes, blocks = [data_of(rank, 4), data_of(rank, 2, 3)], [torch.empty(2), torch.empty(1, 3)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for block, whole in zip(blocks, wholes, strict=True):
            dist.reduce_scatter_single(block, whole)
    manager.wait()
    assert_close(
        blocks,
        [(data_of(0, *shape) + data_of(1, *shape)).chunk(2)[rank] for shape in ((4,), (2, 3))],
    )


@on_torch_ranks(3)
def test_objects_and_sparse_tensors(rank):
    dist.all_gather_object(everyones := [None] * 3, "é" * rank)
    dist.broadcast_object_list(sent := [{"from": rank}], 2)
    dist.scatter_object_list(mine := [None], ["a", "bb", "ccc"], 1)
    dist.gather_object(rank, at_root := None if rank else [None] * 3, 0)
    assert (everyones, sent, mine) == (["", "é", "éé"], [{"from": 2}], [["a", "bb", "ccc"][rank]])
    assert at_root == (None if rank else [0, 1, 2])

    dense = [data_of(peer, 6, 2) * (data_of(peer, 6, 1) < 1 + 2 * peer) for peer in range(3)]
    sparse = dense[rank].to_sparse(1)
    assert_close(dist.all_reduce(sparse, async_op=True).result()[0].to_dense(), sum(dense))
    assert_close(sparse.to_dense(), sum(dense))
    with pytest.raises(weft.MismatchError, match="sparse dimensions and shape"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())


@on_torch_ranks(3)
def test_sends_and_receives(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    late, early, column = torch.empty(100_000), torch.empty(1), torch.zeros(4, 2)
    sends = [
        dist.isend(data_of(rank, 100_000), after, tag=1),
        dist.isend(torch.tensor([1.0 * rank]), after, tag=2),
    ]
    assert dist.recv(early, tag=2) == before == early
    work = dist.irecv(late, before, tag=1)
    wait_until(work.is_completed)
    assert_close(late, data_of(before, 100_000))

    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, column[:, 1], before),
            dist.P2POp(dist.irecv, early, rank),
            dist.P2POp(dist.isend, data_of(rank, 4, 2)[:, 0], after),
            dist.P2POp(dist.isend, torch.tensor([9.0]), rank),
        ]
    )
    torch.futures.wait_all([work.get_future() for work in works + sends])
    assert_close(column, torch.stack([torch.zeros(4), data_of(before, 4, 2)[:, 0]], 1))
    assert early == 9


@on_torch_ranks(3)
def test_a_call_in_flight_keeps_its_tensors(rank):
    size = dist.get_world_size()
    inputs = [torch.full((rank + 2 * peer,), 10.0 * rank + peer) for peer in range(size)]
    outputs = [torch.empty(peer + 2 * rank) for peer in range(size)]
    results, alive = list(outputs), [StorageWeakRef(each.untyped_storage()) for each in inputs]
    go = dist.new_group()
    if rank > 0:
        dist.barrier(go)
    work = dist.group.WORLD.alltoall(outputs, inputs, AllToAllOptions())
    inputs.clear()
    outputs.clear()
    if rank == 0:
        assert not any(each.expired() for each in alive) and not work.is_completed()
        dist.barrier(go)
    work.wait()
    assert all(each.expired() for each in alive)
    assert [each.tolist() for each in results] == [
        [10.0 * peer + rank] * (peer + 2 * rank) for peer in range(size)
    ]
    assert list(map(id, work.result())) == list(map(id, results))


@on_torch_ranks(2)
def test_a_tensor_may_be_rebound_during_a_call(rank):
    go = dist.new_group()
    # float8 does not take the fast path.
    for dtype, sends in itertools.product((torch.float32, torch.float8_e5m2), (False, True)):
        data = torch.full((200_000,), 1.0 + rank).to(dtype)
        memory = StorageWeakRef(data.untyped_storage())
        if rank == 1:
            dist.barrier(go)
        if sends:
            work = dist.irecv(data, 0) if rank == 1 else dist.isend(data, 1)
        else:
            work = dist.broadcast(data, 0, async_op=True)
        if rank == 0:
            data.data = torch.empty(0, dtype=dtype)
            assert not memory.expired()
            dist.barrier(go)
        work.wait()
        assert rank == 0 or data.float().unique().tolist() == [1.0]


@on_torch_ranks(2)
def test_work_and_futures(rank):
    def reduce_again(future):  # as communication hooks do
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    data = torch.ones(3)
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(data, async_op=True)
    future = work.get_future().then(reduce_again)
    alive = weakref.ref(data)
    if rank == 0:
        assert not work.is_completed()
        del data
        gc.collect()
        assert alive() is not None
        dist.send(torch.ones(1), 1)
    assert future.wait().tolist() == [4] * 3
    assert work.is_completed() and work.is_success() and work.result()[0] is alive()
    data = work = future = None
    wait_until(lambda: alive() is None)

    failed = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="differ in count"):
        failed.get_future().wait()
    assert not failed.is_success() and isinstance(failed.exception(), weft.MismatchError)


@on_torch_ranks(2)
def test_abort_destroy_and_init_again(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 2)
    dist.barrier()
    if rank == 0:
        dist.group.WORLD.abort()
    with pytest.raises(weft.AbortedError, match="rank 0 aborted"):
        dist.barrier()
    for _ in range(3):
        dist.destroy_process_group()
        dist.init_process_group("weft", store=store, rank=rank, world_size=2)
        dist.all_reduce(value := torch.ones(1))
        assert (value, dist.get_backend(), dist.group.WORLD.name()) == (2, "weft", "weft")


@needs_torch("2.14", "a Python back end beside another")
@on_torch_ranks(2, backend="cpu:weft,cuda:gloo")
def test_beside_another_devices_back_end(_rank):
    gc.collect()
    assert {device.type for device in dist.group.WORLD._device_types} == {"cpu", "cuda"}
    dist.all_reduce(value := torch.ones(1))
    weft.torch.weft_group().all_reduce(value)
    assert value == 4


@on_torch_ranks(2)
def test_stream_ids(rank):
    first = weft.torch.get_coll_stream_id(torch.device("cpu"))
    data = torch.zeros(1)
    weft.Stream.from_id(first).run(lambda: data.add_(1))
    dist.all_reduce(data)
    assert data == 2
    assert (
        weft.torch.get_coll_stream_id("cpu")
        == first
        != weft.torch.get_p2p_stream_id("cpu", 1 - rank)
    )

    urgent = dist.new_group(pg_options=weft.torch.Options(is_high_priority_stream=True))
    assert weft.Stream.from_id(weft.torch.get_coll_stream_id("cpu", urgent)).high_priority
    assert not weft.Stream.from_id(first).high_priority
    with pytest.raises(weft.InvalidArgumentError, match="the device is meta"):
        weft.torch.get_coll_stream_id("meta")
    with pytest.raises(weft.InvalidArgumentError, match="peer is 2"):
        weft.torch.get_p2p_stream_id("cpu", 2)


@on_torch_ranks(2, 4)
def test_upstreams_count_matrices(rank):
    size = dist.get_world_size()
    matrix = (
        [[1, 3], [2, 1]] if size == 2 else [[1, 2, 0, 3], [2, 1, 4, 0], [0, 3, 1, 2], [4, 0, 2, 1]]
    )
    sent = [10 * rank + j for j in range(size) for _ in range(matrix[rank][j])]
    want = [10 * i + rank for i in range(size) for _ in range(matrix[i][rank])]
    for dtype in (torch.float32, torch.int32, torch.float16):
        for async_op in (False, True):
            output = weft.torch.alloc(len(want) + 1, dtype).fill_(-1)
            work = weft.torch.all_to_all_vc(
                output,
                torch.tensor(sent, dtype=dtype),
                torch.tensor(matrix) if async_op else matrix,
                async_op=async_op,
            )
            assert work.wait() if async_op else work is None
            assert output.tolist() == [*want, -1]


def test_an_old_pytorch_gets_a_clear_message(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(weft.Error, match=r"needs PyTorch 2\.10 or later, but this is 2\.9\.1"):
        check_torch_version()


LAUNCHED = """
import os, sys, torch, torch.distributed as dist

def main(rank=None):
    assert "weft" not in sys.modules
    place = {} if rank is None else dict(init_method=sys.argv[1], rank=rank, world_size=2)
    dist.init_process_group("weft", **place)
    dist.all_reduce(value := torch.ones(1))
    os.write(1, f"{dist.get_backend()} {value.item()}\\n".encode())

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2) if sys.argv[1:] else main()
"""


@pytest.mark.parametrize(
    "launcher",
    ["torchrun", *(pytest.param(each, marks=pytest.mark.full) for each in ("weft run", "spawn"))],
)
def test_launchers_need_no_import(launcher, tmp_path):
    """Except before PyTorch 2.14, which has no entry points for back ends."""
    imported = LAUNCHED.replace('assert "weft" not in sys.modules', "import weft.torch")
    (script := tmp_path / "script.py").write_text(LAUNCHED if torch_has("2.14") else imported)
    command = {
        "weft run": [BIN / "weft", "run", "-n", "2", sys.executable, script],
        "torchrun": [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            script,
        ],
        "spawn": [sys.executable, script, f"file://{tmp_path}/store"],
    }[launcher]
    assert subprocess.check_output(command, text=True, timeout=DEADLINE) == "weft 2.0\n" * 2


@on_torch_ranks(2)
def test_shared_tensors_of_any_type_and_shape(_rank):
    for dtype in (torch.bool, torch.float8_e5m2, torch.bfloat16, torch.complex64, torch.complex128):
        for shape in ((), (0,), (3, 0), (2, 3)):
            tensor = weft.torch.alloc(shape, dtype)
            assert (tensor.shape, tensor.dtype) == (shape, dtype)
            assert tensor.tolist() == torch.zeros(shape).tolist()
