"""Collectives from the callbacks of work handles and of futures, and waits for futures."""

import functools
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, on_torch_ranks, wait_until
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import weft
import weft.torch


def check_sum(value, _future=None, group=None):
    """All of these have one size, so only the result tells a wrong partner."""
    data = torch.full((4,), float(value))
    dist.all_reduce(data, group=group)
    assert data.tolist() == [value * dist.get_world_size()] * 4


def started(group=None):
    return dist.all_reduce(torch.ones(4), group=group, async_op=True).get_future()


def through_collect_all(future, callback):
    return torch.futures.collect_all([future]).then(callback)


def through_a_done_callback(future, callback):
    result = torch.futures.Future()
    future.add_done_callback(lambda done: result.set_result(callback(done)))
    return result


def through_an_own_future(future, callback):
    own = torch.futures.Future()
    future.then(lambda _: own.set_result(None))
    return own.then(callback)


def through_a_nested_callback(future, callback):
    return future.then(lambda _: started().then(callback).wait())


def then(future, callback):
    return future.then(callback)


def chained(future, callback):
    return future.then(lambda _: check_sum(7)).then(callback)


@on_torch_ranks(2, 3)
def test_callbacks_pair_up_whichever_thread_runs_them(rank):
    """Rank 1 runs each callback where it is attached. The others' main threads get ahead of it."""
    other = dist.new_group()
    ways = [then, chained, through_collect_all, through_a_done_callback]
    for attach in [*ways, through_an_own_future, through_a_nested_callback]:
        for group in (None, other):
            if rank == 1:
                for peer in {0, 2} & set(range(dist.get_world_size())):
                    dist.recv(torch.ones(1), peer)
            futures = [started(group), started(group)]
            if rank == 1:
                wait_until(futures[-1].done)
            results = [
                attach(future, functools.partial(check_sum, value))
                for future, value in zip(futures, (10, 100), strict=True)
            ]
            later = torch.full((4,), 1000.0)
            work = dist.all_reduce(later, async_op=True)
            if rank != 1:
                dist.send(torch.ones(1), 1)
            torch.futures.wait_all(results)
            work.wait()
            assert later.tolist() == [1000 * dist.get_world_size()] * 4


@on_torch_ranks(2)
def test_other_callbacks_and_futures_hold_nobody_up(rank):
    released = threading.Event()
    standing = dist.irecv(torch.ones(1), 1 - rank).get_future()
    # One rank calls from a callback, and the other from its main thread.
    if rank == 0:
        started().then(lambda _: check_sum(1)).wait()
    else:
        started().wait()
        check_sum(1)

    gate = torch.futures.Future()
    if rank == 0:
        gate.then(lambda _: released.wait())
    opener = threading.Thread(target=gate.set_result, args=(None,))
    opener.start()
    check_sum(2)
    started().then(lambda _: check_sum(3)).wait()
    released.set()
    opener.join()
    dist.send(torch.ones(1), 1 - rank)
    standing.wait()


@on_torch_ranks(2)
def test_a_slow_rank_gets_the_gradients_of_one_bucket_at_a_time(rank):
    def serial_hook(state, bucket):
        (future := powerSGD_hook(state, bucket)).wait()
        return future

    def gradients(hook, delay):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(5)])
        model = DistributedDataParallel(layers, bucket_cap_mb=0.001)
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
        for layer in layers:
            layer.weight.register_hook(lambda _: time.sleep(delay))
        batches = torch.randn(2, 5, 8, 16)[rank]
        for batch in batches:
            model.zero_grad()
            model(batch).square().sum().backward()
        return [parameter.grad for parameter in layers.parameters()]

    torch.testing.assert_close(
        gradients(powerSGD_hook, 0.02 * rank), gradients(serial_hook, 0), rtol=0, atol=0
    )


@on_torch_ranks(2)
def test_products_and_allocations_keep_their_places(rank):
    def product(value, _future=None):
        x, weight = torch.full((2, 4), float(value)), torch.ones(4, 3)
        (y,) = weft.torch.grouped_matmul_all_reduce([x], [weight])
        assert y.unique().tolist() == [8 * value]

    def allocate(value, _future=None):
        shared = weft.torch.alloc((2048,), torch.float32).fill_(value)
        dist.all_reduce(shared)
        assert shared.unique().tolist() == [2 * value]

    for call in (product, allocate):
        gate = torch.futures.Future()
        result = gate.then(functools.partial(call, 1))
        # Rank 1's main thread usually calls first, and rank 0's callback always.
        opener = threading.Timer(0.05 * rank, gate.set_result, (None,))
        opener.start()
        if rank == 0:
            opener.join()
        call(10)
        result.wait()


@on_ranks(2)
def test_on_done_keeps_its_place(group):
    arrays = [np.full(4, 10.0**i) for i in range(3)]
    ended = threading.Semaphore(0)
    overtaken = threading.Event()

    def reduce(array, _error):
        if group.rank == 1:
            overtaken.wait()
        group.all_reduce(array)
        ended.release()

    # Callbacks of a transfer and of a stream, which the ranks cannot tell apart by a number.
    peer = 1 - group.rank
    work = group.batch_send_recv(
        [weft.Send(np.ones(1), peer), weft.Recv(np.ones(1))], async_op=True
    )
    work.on_done(functools.partial(reduce, arrays[0]))
    with weft.Stream() as stream:
        stream.record().on_done(functools.partial(reduce, arrays[1]))
    work = group.all_reduce(arrays[2], async_op=True)
    overtaken.set()
    work.wait()
    assert ended.acquire() and ended.acquire()
    assert [array[0] for array in arrays] == [2, 20, 200]


@on_ranks(1)
def test_closing_does_not_wait_for_a_function_for_ever(group):
    started, released = threading.Event(), threading.Event()
    function = group.collective_stream().run(lambda: (started.set(), released.wait()))
    queued = group.barrier(async_op=True)
    started.wait()
    group.abort()
    group.close()
    assert queued.done() and not function.done()
    released.set()
    wait_until(function.done)


@on_torch_ranks(1)
def test_futures_behave_as_before(_rank):
    future = torch.futures.Future()
    with pytest.raises(TypeError):
        future.then(None)
    failed = future.then(lambda _: 1 / 0)
    future.set_result(1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        failed.wait()
    assert future.then(lambda done: done.value() + 1).wait() == 2

    # The end of a chain does not keep the tensors of its beginning.
    data = torch.ones(4)
    alive = weakref.ref(data)
    total = dist.all_reduce(data, async_op=True).get_future().then(lambda f: f.value()[0].sum())
    del data
    assert total.wait() == 4
    wait_until(lambda: gc.collect() >= 0 and alive() is None)


@on_torch_ranks(2)
def test_a_future_behind_a_function_ends(rank):
    group = weft.torch.weft_group()
    stream = group.collective_stream()
    futures = []

    def wait_for_later_future():
        futures.append(started().then(lambda future: future.value()))
        with pytest.raises(weft.InvalidArgumentError, match="later work on its own stream"):
            futures[0].wait()

    stream.run(wait_for_later_future).wait()
    assert futures[0].wait()[0].tolist() == [2] * 4

    signal.signal(signal.SIGINT, signal.default_int_handler)
    released = threading.Event()
    stream.run(released.wait)
    future = started()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        future.wait()
    released.set()
    future.wait()

    hasty = dist.new_group()
    dist.barrier()
    released.clear()
    weft.torch.weft_group(hasty).collective_stream().run(released.wait)
    hasty.set_timeout(timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(RuntimeError, match="queued behind a function"):
            torch.futures.wait_all([started(hasty)])
    dist.barrier()
    released.set()


@on_torch_ranks(1)
def test_a_callback_cannot_wait_for_a_future_behind_it(_rank):
    for behind in (
        lambda _gate, own: own,
        lambda _gate, own: own.then(lambda _: None),
        lambda gate, _own: gate.then(lambda _: None),
        lambda _gate, own: torch.futures.collect_all([own]),
    ):
        gate, box = torch.futures.Future(), []
        earlier = gate.then(lambda _: 7)
        own = gate.then(lambda _, box=box, earlier=earlier: (earlier.wait(), box[0].wait()))
        box.append(behind(gate, own))
        gate.set_result(None)
        with pytest.raises(RuntimeError, match="only after the callback that waits for it"):
            own.wait()

    stream = weft.torch.weft_group().collective_stream()
    stream.run(lambda: torch.futures.wait_all([dist.barrier(async_op=True).get_future()]))
    with pytest.raises(weft.Error, match="cannot wait for later work"):
        stream.wait()


@on_torch_ranks(2)
def test_threads_with_their_own_groups_share_a_callback(rank):
    def run(index):
        time.sleep(0.1 * (index ^ rank))  # the ranks' threads usually start in opposite orders
        started = dist.all_reduce(torch.ones(1), group=groups[index], async_op=True).get_future()
        callback = functools.partial(check_sum, 10 + index, group=groups[index])
        torch.futures.collect_all([started]).then(callback).wait()

    groups = [dist.new_group() for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
