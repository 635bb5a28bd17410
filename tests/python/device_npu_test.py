"""What is particular to NPUs: the reductions that HCCL lacks, and torch_npu's task queue, private
formats, streams, functions and exit."""

import itertools
import os
import subprocess
import sys
import textwrap
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from gpus import RANKS, REAL, data_of, in_private_format, only_npu
from ranks import DEADLINE, ROOT, die, on_ranks, on_torch_ranks, torch_has
from torch.nn.parallel import DistributedDataParallel
from training import assert_trains_like_one_process

import weft
import weft.torch

pytestmark = only_npu

REFERENCES = {"sum": np.sum, "product": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


# ---- Reductions


@on_ranks(3)
def test_the_reductions_that_hccl_lacks(group, open_gpu):
    npu, rank = open_gpu(group.rank), group.rank
    # Means of these are exact. The larger ones do not fit a signed type, nor their sum float16.
    small = np.array([[3, 6, 0, 9], [6, 3, 3, 0], [3, 3, 6, 3]])
    cases = [
        (torch.float32, "avg", small),
        (torch.bfloat16, "avg", small),
        (torch.float16, "avg", small * 6144),
        (torch.complex64, "avg", small + 1j * small[::-1, ::-1]),
        (torch.bfloat16, "product", small),
        (torch.int16, "product", -small),
        (torch.uint8, "product", small),
        (torch.uint8, "sum", small * 20),
        (torch.uint8, "max", small * 28),
        (torch.uint16, "min", small * 7000),
        (torch.uint32, "max", small << 28),
        (torch.uint32, "sum", small << 28),
    ]
    for (dtype, op, inputs), async_op in itertools.product(cases, (False, True)):
        want, own = REFERENCES[op](inputs, 0).tolist(), torch.tensor(inputs[rank]).to(dtype)
        src, everywhere, at_root = npu(own), npu(own), npu(own)
        part = npu(torch.zeros((1, 0, 3)[rank]).to(dtype))
        for work in (
            group.all_reduce(everywhere, op=op, async_op=async_op),
            group.reduce(at_root, op=op, root=1, async_op=async_op),
            group.reduce_scatter(src, part, op, [1, 0, 3], async_op=async_op),
        ):
            assert (work is not None) == async_op
            if async_op:
                work.wait()
        assert everywhere.cpu().tolist() == want, (dtype, op)
        assert at_root.cpu().tolist() == (want if rank == 1 else own.tolist())
        assert part.cpu().tolist() == (want[:1], [], want[1:])[rank]
        assert src.cpu().tolist() == own.tolist()


@on_torch_ranks(RANKS)
def test_averages_of_parameters_lists_and_inference_tensors(rank, open_gpu):
    npu, average = open_gpu(rank), dist.ReduceOp.AVG
    parameter = torch.nn.Parameter(npu(torch.full((2,), 2.0 * rank)))
    with torch.inference_mode():
        inferred = npu(torch.full((2,), 2.0 * rank, dtype=torch.float16))
    listed = [npu(torch.full((count,), 2.0 * rank)) for count in (1, 3)]
    dist.all_reduce(parameter, average)
    dist.all_reduce(inferred, average, async_op=True).get_future().wait()
    with dist._coalescing_manager(device=npu.device, async_ops=True) as manager:
        for each in listed:
            dist.all_reduce(each, average)
    manager.wait()
    assert all(each.cpu().eq(1).all() for each in (parameter, inferred, *listed))


@on_ranks(RANKS)
def test_ranks_that_differ_only_before_composition_are_caught(world, open_gpu):
    npu = open_gpu(world.rank)
    for calls, message in (
        (((torch.float32, "avg"), (torch.float32, "sum")), "float32 for an average.* float32$"),
        (((torch.float16, "avg"), (torch.float32, "avg")), "float16 for an .* float32 for an "),
        (((torch.uint8, "max"), (torch.int32, "max")), "uint8 for a wider reduction.* int32$"),
    ):
        dtype, op = calls[world.rank]
        group = world.subset(range(RANKS))
        with pytest.raises(weft.MismatchError, match=f"rank 0 has {message}"):
            group.all_reduce(npu(torch.ones(4, dtype=dtype)), op=op, async_op=True).synchronize()
        group.close()


@on_ranks(RANKS)
def test_what_cannot_be_composed_is_refused(group, open_gpu):
    npu = open_gpu(group.rank)
    data = npu(torch.full((2,), 6, dtype=torch.uint8))
    for op, lack in (("avg", "no average"), ("bit_or", "no bitwise reductions")):
        with pytest.raises(weft.InvalidArgumentError, match=f"{op} for uint8 on an NPU.*{lack}"):
            group.all_reduce(data, op=op)
    with pytest.raises(weft.InvalidArgumentError, match="elements"):
        group.all_reduce(floats := npu(torch.ones(2)), floats[:1], op="avg", async_op=True)

    # torch_npu cannot launch the division on a stream that it has not made.
    stream = npu.new_stream()
    with weft.Stream.wrap_acl(npu.index, stream.npu_stream) as wrapper:
        with pytest.raises(weft.InvalidArgumentError, match="HCCL on Ascend.* has no average"):
            group.all_reduce(floats, op="avg", stream=wrapper)
        group.all_reduce(floats, stream=wrapper)
        wrapper.wait()
    assert (data.tolist(), floats.tolist()) == ([6, 6], [2, 2])
    assert weft.hccl_version() > 0


@on_torch_ranks(3)
def test_an_average_after_a_killed_rank_holds_nan(rank, open_gpu):
    npu, group, signal = open_gpu(rank), weft.torch.weft_group(), np.zeros(1)
    gradients = [npu(torch.ones(100, dtype=dtype)) for dtype in (torch.float32, torch.float16)]
    dist.all_reduce(gradients[0], dist.ReduceOp.AVG)
    dist.barrier()
    if rank == 2:
        group.recv(signal, 0)
        group.recv(signal, 1)
        die()

    works = [dist.all_reduce(each, dist.ReduceOp.AVG, async_op=True) for each in gradients]
    for work in works:
        work.wait()
    group.send(signal, 2)
    assert all(each.cpu().isnan().all() for each in gradients)
    for work in works:
        with pytest.raises(weft.PeerLostError, match="rank 2 died"):
            work.wait(timedelta(seconds=DEADLINE))
    group.abort()


# ---- The task queue


@pytest.mark.parametrize("per_stream", "01")
@on_torch_ranks(RANKS)
def test_calls_do_not_overtake_the_task_queue(rank, open_gpu, per_stream):
    """Each fill is still queued when the call is made, and so are the call's own kernels."""
    os.environ["PER_STREAM_QUEUE"] = per_stream
    npu, group = open_gpu(rank), weft.torch.weft_group()
    data, other = npu(torch.zeros(2, 2)), npu.new_stream()
    own = npu.stream_with_id(weft.torch.get_coll_stream_id("npu"))
    calls = (
        (data, dist.ReduceOp.SUM, 2),
        (data.T, dist.ReduceOp.SUM, 2),
        (data, dist.ReduceOp.AVG, 1),
        (data.to(torch.uint8), dist.ReduceOp.SUM, 2),
    )
    cases = itertools.product(calls, (False, True), (npu.module.current_stream(), own))
    for value, ((tensor, op, factor), async_op, filler) in enumerate(cases, 1):
        npu.module.synchronize()
        with npu.module.stream(filler):
            tensor.fill_(value)
        work = dist.all_reduce(tensor, op, async_op=async_op)
        with npu.module.stream(other if async_op else None):
            if async_op:
                work.wait()
            assert tensor.cpu().eq(factor * value).all(), (op, async_op)

    # Reading a stream's handle drains the queue of the current device, which here is another.
    data.fill_(rank)
    with npu.module.device(1 - rank):
        group.send(data, 0) if rank else group.recv(data, 1)
    assert data.cpu().eq(1).all()


@on_ranks(RANKS)
def test_a_dropped_output_is_not_reused_before_it_is_written(group, open_gpu):
    npu, signal = open_gpu(group.rank), np.zeros(1)
    group.all_reduce(npu(torch.ones(4, dtype=torch.uint8)))
    group.synchronize()
    if group.rank == 1:
        group.recv(signal, 0)  # until then rank 0's call cannot end
    group.all_reduce(npu(torch.ones(4, dtype=torch.uint8)), async_op=True)
    successors = [npu(torch.zeros(4, dtype=torch.uint8)) for _ in range(4)]
    if group.rank == 0:
        group.send(signal, 1)
    group.synchronize()
    assert not torch.stack(successors).any()


# ---- Private formats


@on_torch_ranks(RANKS)
def test_private_formats_are_staged_or_refused(rank, open_gpu):
    """Only rank 0's tensors have one, so that tiles cannot meet tiles."""
    npu, group = open_gpu(rank), weft.torch.weft_group()
    first, second = values = [data_of(each, 6, 20) for each in range(RANKS)]
    format_of = sys.modules["torch_npu"].get_npu_format

    def new(tensor=values[rank]):
        return in_private_format(npu(tensor)) if rank == 0 else npu(tensor)

    for async_op in (False, True):
        total, mean, copy, whole = new(), new(), new(), new(torch.zeros(12, 20))
        parts, mixed = [new(), new()], new()
        for work in (
            dist.all_reduce(total, async_op=async_op),
            dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=async_op),
            dist.broadcast(copy, 0, async_op=async_op),
            dist.all_gather_single(whole, total, async_op=async_op),
            dist.all_gather(parts, new(), async_op=async_op),
            weft.torch.all_to_all_vc(mixed, new(), [[60, 60]] * 2, async_op=async_op),
        ):
            if async_op:
                work.wait()
        got = [each.cpu() for each in (total, mean, copy, whole, *parts, mixed)]
        both, halves = first + second, [each.chunk(2)[rank] for each in values]
        want = [both, both / 2, first, both.repeat(2, 1), *values, torch.cat(halves)]
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        assert rank == 1 or format_of(total) == format_of(whole) == 29

    received = new()
    ops = [dist.P2POp(dist.isend, new(), 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert torch.equal(received.cpu(), values[1 - rank])

    with pytest.raises(weft.Error, match="src has the private format .*, but must have a plain"):
        group.all_gather(new(), npu(torch.zeros(12, 20)), async_op=True).synchronize()


@on_torch_ranks(RANKS)
def test_ddp_with_weights_in_a_private_format(rank, open_gpu):
    def wrap(model):
        for layer in model[::2]:
            layer.weight.data = in_private_format(layer.weight.data + rank)  # rank 0's must win
        return DistributedDataParallel(model)

    assert_trains_like_one_process(open_gpu(rank), wrap)


# ---- torch_npu's interface


@on_torch_ranks(RANKS)
def test_stream_ids_are_those_of_torch_npu(rank, open_gpu):
    npu = open_gpu(rank)
    urgent = dist.new_group(pg_options=weft.torch.Options(is_high_priority_stream=True))
    for group, pool in ((dist.group.WORLD, range(96, 128)), (urgent, range(128, 160))):
        backend = group._get_backend(npu.device)
        collectives = backend.get_coll_stream_id(npu.device)
        transfers = backend.get_p2p_stream_id(npu.device, 1 - rank, 1)
        assert collectives in pool and transfers in pool and collectives != transfers
        dist.all_reduce(npu(torch.ones(1)), group=group)
        assert weft.torch.get_coll_stream_id("npu", group) == collectives
        assert weft.torch.get_p2p_stream_id("npu", 1 - rank, group) == transfers

    with pytest.raises(weft.InvalidArgumentError, match="the device is 99, but there are .* NPUs"):
        weft.torch.get_coll_stream_id("npu:99")
    with pytest.raises(weft.InvalidArgumentError, match="only for the CPU and NPU"):
        weft.torch.get_coll_stream_id("cuda")
    with pytest.raises(weft.InvalidArgumentError, match='new_group.backend="hccl".'):
        backend.get_hccl_comm_name(rank)
    assert backend.get_hccl_comm_name(rank, init_comm=False) == ""


@on_torch_ranks(1)
def test_open_groups_share_no_stream_while_the_pools_last(rank, open_gpu):
    npu, ids = open_gpu(rank), {}

    def open_group():
        group = dist.new_group()
        ids[group] = {
            weft.torch.get_coll_stream_id("npu", group),
            weft.torch.get_p2p_stream_id("npu", 0, group),
        }
        for _ in range(29):  # as the callbacks of futures do
            npu.new_stream()
        return group

    groups = [open_group() for _ in range(32)]
    assert len(set().union(*ids.values())) == 64
    dist.destroy_process_group(groups[3])
    assert ids[open_group()] == ids[groups[3]]
    dist.all_reduce(total := npu(torch.ones(1)), group=open_group())
    assert total.item() == 1


@on_torch_ranks(1)
def test_the_options_of_hccl_are_not_dropped_in_silence(rank, open_gpu):
    options = weft.torch.Options()
    options.hccl_config = {"hccl_buffer_size": 20}
    with pytest.warns(UserWarning, match="ignores hccl_config.*hccl_buffer_size.*HCCL_BUFFSIZE"):
        dist.new_group(pg_options=options)


@pytest.mark.parametrize("chip", ["Ascend910_9382", "Ascend950PR_9599"][REAL:])
@on_torch_ranks(3, backend="npu:weft")
def test_the_functions_of_torch_npu(rank, open_gpu, chip):
    """On a 950 it makes a batch through a method of its own, and not by coalescing."""
    os.environ["WEFT_TEST_CHIP"] = chip
    npu, functions = open_gpu(rank), sys.modules["torch_npu"].distributed
    after, before, own = (rank + 1) % 3, (rank - 1) % 3, npu(torch.full((2,), rank + 1.0))

    column = npu(torch.zeros(2, 2))[:, 0]
    ops = [dist.P2POp(dist.isend, own, after), dist.P2POp(dist.irecv, column, before)]
    (work,) = dist.batch_isend_irecv(ops)
    work.wait()
    assert column.tolist() == [before + 1] * 2
    with pytest.raises(weft.InvalidArgumentError, match="each must be isend or irecv"):
        dist.group.WORLD._get_backend(npu.device).batch_isend_irecv(["send"], [own], [after])

    for is_compatible in (False, True):
        npu.module.use_compatible_impl(is_compatible)
        parts = list(npu(torch.zeros(3, 2))) if rank == 1 else None
        dist.gather(own, parts, 1)
        assert rank != 1 or torch.stack(parts).tolist() == [[1, 1], [2, 2], [3, 3]]
    dist.gather_object(f"rank {rank}", names := [None] * 3 if rank == 0 else None, 0)
    assert rank != 0 or names == ["rank 0", "rank 1", "rank 2"]

    matrix = [[1, 2, 0], [2, 1, 4], [0, 3, 1]]
    sent = [10 * rank + peer for peer in range(3) for _ in range(matrix[rank][peer])]
    want = [10 * peer + rank for peer in range(3) for _ in range(matrix[peer][rank])]
    received = npu(torch.zeros(len(want), dtype=torch.int64))
    functions.all_to_all_vc(received, npu(torch.tensor(sent)), matrix)
    assert received.tolist() == want

    rows, whole = [1, 3, 2], npu(torch.zeros(6, 2))
    part = npu(torch.full((rows[rank], 2), rank + 1.0))
    functions.all_gather_into_tensor_uneven(whole, part, rows, async_op=True).wait()
    assert whole[:, 1].tolist() == [1, 2, 2, 2, 3, 3]
    functions.reduce_scatter_tensor_uneven(part, whole * (rank + 1), rows, dist.ReduceOp.AVG)
    assert part.cpu().eq(2 * (rank + 1)).all()


@pytest.mark.parametrize(
    "imports",
    [
        "import weft.torch, torch_npu",
        # From 2.14 the entry point loads weft.torch.
        "import weft, torch_npu" + ("" if torch_has("2.14") else ", weft.torch"),
    ],
)
def test_any_order_of_imports_and_an_exit_with_open_groups(imports, tmp_path):
    """The mock fails a process that still has a communicator when torch_npu finalizes ACL."""
    program = f"""
        {"" if REAL else "import mock_npu; mock_npu.prepare()"}
        {imports}
        import torch, torch.distributed as dist

        dist.init_process_group("weft", "file://{tmp_path}/store", rank=0, world_size=1)
        import weft.torch

        data, unknown_to_torch = torch.ones(2).npu(), weft.torch.weft_group().subset([0])
        dist.all_reduce(data, dist.ReduceOp.AVG)
        unknown_to_torch.all_reduce(data, async_op=True)
        print(data.tolist())
    """
    settings = {"PYTHONPATH": str(ROOT / "tests/support"), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert (result.returncode, result.stdout) == (0, "[1.0, 1.0]\n"), result.stderr
    assert "Traceback" not in result.stderr
