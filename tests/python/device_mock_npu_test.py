"""The simulated NPU catches the mistakes that would corrupt results under torch_npu.

Each test makes one, and sees the wrong answer or the error.
"""

import ctypes
import os
import sys

import pytest
import torch
from gpus import REAL, data_of, in_private_format, only_npu
from ranks import on_ranks

import weft
import weft.torch

pytestmark = [
    only_npu,
    pytest.mark.skipif(REAL, reason="only the mock is sure to show these"),
]


def memory_of(tensor):
    """What the device's memory holds now, whatever is queued."""
    return sys.modules["mock_kernels"].on_host(tensor).tolist()


def finish(npu, handle):
    """Waits for all that ACL has been given on that stream."""
    with weft.Stream.wrap_acl(npu.index, handle) as stream:
        stream.wait()


@on_ranks(1)
def test_operators_wait_in_the_queue_until_a_handle_is_read(_group, open_gpu):
    npu, raw = open_gpu(0), sys.modules["torch_npu"]._C
    data, stream = npu(torch.zeros(1)), npu.module.current_stream()
    cached = stream.npu_stream

    def on_another_device():
        with npu.module.device(1):
            return stream.npu_stream

    drains = lambda: stream.npu_stream, lambda: raw._npu_getCurrentRawStream(0)
    for value, drain in enumerate(drains):
        data.fill_(value + 1)
        for handle in (cached, raw._npu_getCurrentRawStreamNoWait(0), on_another_device()):
            finish(npu, handle)
            assert memory_of(data) == [value]
        finish(npu, drain())
        assert memory_of(data) == [value + 1]


@pytest.mark.parametrize(("per_stream", "seen"), [("0", 1), ("1", 0)])
@on_ranks(1)
def test_whose_queue_a_handle_drains(_group, open_gpu, per_stream, seen):
    os.environ["PER_STREAM_QUEUE"] = per_stream
    npu = open_gpu(0)
    data, cached = npu(torch.zeros(1)), npu.module.current_stream().npu_stream
    data.fill_(1)
    assert npu.new_stream().npu_stream != cached
    finish(npu, cached)
    assert memory_of(data) == [seen]


@on_ranks(1)
def test_a_missing_wait_and_a_missing_record_stream_show(_group, open_gpu):
    npu = open_gpu(0)
    side, gate = npu.new_stream(), ctypes.create_string_buffer(64)
    libc = ctypes.CDLL(None)
    libc.sem_init(gate, 0, 0)

    for is_recorded in (False, True):
        source, copy = npu(torch.ones(1)), npu(torch.zeros(1))
        with npu.module.stream(side):
            sys.modules["torch_npu"]._C.library.npu_launch(0, libc.sem_wait, gate)
            copy.copy_(source)
        if is_recorded:
            source.record_stream(side)
        del source
        successor = npu(torch.full((1,), 5.0))
        assert (copy.item(), successor.item()) == (0, 5)
        libc.sem_post(gate)
        npu.module.current_stream().wait_stream(side)
        assert copy.item() == (1 if is_recorded else 5)


@on_ranks(1)
def test_an_id_is_no_handle_and_the_pool_is_shared(_group, open_gpu):
    npu = open_gpu(0)
    streams = [npu.new_stream() for _ in range(33)]
    assert npu.module.current_stream().stream_id == 0
    assert [each.stream_id for each in streams] == [*range(96, 128), 96]
    assert streams[32].npu_stream == streams[0].npu_stream > 160
    with pytest.raises(RuntimeError, match="no stream has the id"):
        npu.stream_with_id(streams[0].npu_stream % 2**29).query()


@on_ranks(1)
def test_an_external_stream_refuses(_group, open_gpu):
    npu = open_gpu(0)
    current = npu.module.current_stream()
    external = npu.module.ExternalStream(npu.new_stream().npu_stream)
    assert external.stream_id >= 2**30
    for use in (
        external.synchronize,
        external.query,
        external.record_event,
        lambda: external.wait_stream(current),
        lambda: current.wait_stream(external),
        lambda: npu(torch.ones(1)).record_stream(external),
    ):
        with pytest.raises(RuntimeError, match="not supported on an external stream"):
            use()


@on_ranks(1)
def test_the_bytes_of_a_private_format_are_out_of_order(_group, open_gpu):
    npu, values = open_gpu(0), data_of(0, 3, 20)
    tiled = in_private_format(npu(values))
    assert tiled.is_contiguous() and torch.equal(tiled.cpu(), values)
    assert memory_of(tiled)[0] == [*values[0, :16].tolist(), *values[1, :4].tolist()]
    assert tiled.untyped_storage().nbytes() == 16 * 32 * 4
    assert sys.modules["torch_npu"].get_npu_format(torch.empty_like(tiled)) == 29


@on_ranks(1)
def test_attention_ignores_a_mode_that_has_no_mask(_group, open_gpu):
    npu, q = open_gpu(0), torch.randn(1, 2, 5, 16)
    attend = sys.modules["torch_npu"].npu_fusion_attention
    mask = npu(torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    for given, is_causal in ((None, False), (mask, True)):
        got = attend(*[npu(q)] * 3, 2, "BNSD", atten_mask=given, sparse_mode=2, scale=0.25)[0]
        want = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=is_causal)
        torch.testing.assert_close(got.cpu(), want)


@on_ranks(1)
def test_there_is_no_float64(_group, open_gpu):
    npu = open_gpu(0)
    assert npu(torch.ones(1)).double().dtype == torch.float32
    with pytest.raises(RuntimeError, match="no kernel for float64"):
        torch.ones(1, dtype=torch.float64, device=npu.device)
