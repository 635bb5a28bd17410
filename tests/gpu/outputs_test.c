/* What a program reads after a failed call, if it waits as the vendor's users do and never asks
 * weft. */
#include "gpu/fixture.h"

#include <math.h>

enum { COUNT = 1000 };

static void check_all(const fixture *gpu, weft_buffer buffer, int32_t expected)
{
    fixture_read(gpu, buffer);
    for (size_t i = 0; i < buffer.count; i++)
        CHECK_EQ(((const int32_t *)fixture_on_host(gpu, buffer))[i], expected);
}

static weft_buffer part(weft_buffer whole, size_t start, size_t count)
{
    whole.data = (int32_t *)whole.data + start;
    whole.count = count;
    return whole;
}

/* NCCL's kernels pair up and end at once, with a sum on one rank and a maximum on the other. The
 * hosts compare late, behind a function. */
static void a_mismatch_gives_nan_even_if_the_kernels_end(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_buffer data = fixture_filled(&gpu, COUNT, 0);
    weft_stream *on_host;

    fixture_group_works(&gpu, t->group);
    data.dtype = WEFT_FLOAT32;
    CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &on_host));
    CHECK_OK(weft_stream_run(on_host, test_hold, &t->common->flags[0], NULL));
    CHECK_OK(weft_all_reduce(t->group, data, data, t->rank ? WEFT_MAX : WEFT_SUM, NULL));
    fixture_download(&gpu, data);
    test_barrier(t, t->size);
    test_sleep(0.1);
    t->common->flags[0] = 1;

    fixture_synchronize(gpu.stream);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(isnan(((const float *)fixture_on_host(&gpu, data))[i]));
    CHECK_FAILS(weft_group_finalize(t->group, 0), WEFT_ERR_MISMATCH, "differ in reduction");
    CHECK_FAILS(weft_group_synchronize_gpu(t->group), WEFT_ERR_MISMATCH, "differ in reduction");
    fixture_finish(t, &gpu);
}

/* Rank 1 dies with all of these queued, long after the hosts have agreed on them. */
static void only_the_outputs_of_failed_calls_are_filled(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer earlier = fixture_filled(&gpu, COUNT, 1),
                      src = fixture_filled(&gpu, COUNT, 3), sum = fixture_filled(&gpu, COUNT, 4),
                      after_sum = fixture_filled(&gpu, 16, 5),
                      whole = fixture_filled(&gpu, 2 * (size_t)COUNT, 6),
                      own = part(whole, (size_t)t->rank * COUNT, COUNT),
                      sent = fixture_filled(&gpu, COUNT, 7), got = fixture_filled(&gpu, COUNT, 8);
    const weft_p2p_op shift[] = {{WEFT_SEND, src, 1 - t->rank}, {WEFT_RECV, got, 1 - t->rank}};

    /* NCCL connects each algorithm at its first use, which may wait for a delayed stream. */
    CHECK_OK(weft_all_gather(t->group, own, whole, NULL));
    CHECK_OK(weft_broadcast(t->group, sent, 0, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, NULL));
    CHECK_OK(weft_all_reduce(t->group, earlier, earlier, WEFT_SUM, NULL));
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    if (t->rank == 1)
        CHECK_OK(weft_stream_run(gpu.stream, test_hold, &t->common->flags[0], NULL));
    CHECK_OK(weft_all_reduce(t->group, src, sum, WEFT_SUM, NULL));
    CHECK_OK(weft_all_gather(t->group, own, whole, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, shift, 2, NULL));
    CHECK_OK(weft_broadcast(t->group, sent, 0, NULL));
    CHECK_OK(weft_barrier(t->group, NULL));
    test_barrier(t, t->size);
    if (t->rank == 1)
        test_die(t);

    check_all(&gpu, sum, FIXTURE_POISON);
    check_all(&gpu, part(whole, COUNT, COUNT), FIXTURE_POISON);
    check_all(&gpu, got, FIXTURE_POISON);
    check_all(&gpu, earlier, 2);
    check_all(&gpu, src, 3);
    check_all(&gpu, after_sum, 5);
    check_all(&gpu, own, 6);
    check_all(&gpu, sent, 7);
    CHECK_FAILS(weft_group_finalize(t->group, 0), WEFT_ERR_PEER_LOST, "rank 1 died");
    fixture_finish(t, &gpu);
}

/* Rank 1's kernel starts only as it is aborted, and then hands rank 0's stale data. */
static void a_peers_abort_gives_no_result(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, COUNT, 1);

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    fixture_controls()->kernels_hang = t->rank == 1;
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    CHECK_OK(weft_barrier(t->group, NULL));
    test_barrier(t, t->size);
    const double began = test_seconds();
    if (t->rank == 1)
        weft_group_abort(t->group, "enough");
    check_all(&gpu, data, FIXTURE_POISON);
    CHECK(t->rank == 0 || test_seconds() - began >= 0.5); /* the time that a slow peer has */
    fixture_finish(t, &gpu);
}

/* The call has ended on the GPU, so its buffer may be in use again, but weft cannot tell yet. */
static void a_call_that_has_ended_is_not_filled(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, COUNT, 1);

    fixture_group_works(&gpu, t->group);
    fixture_controls()->events_lag = true;
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    check_all(&gpu, data, 1);
    weft_group_abort(t->group, NULL);
    while (fixture_controls()->communicators > 0)
        test_sleep(0.01);
    check_all(&gpu, data, 1);
    fixture_controls()->events_lag = false;
    fixture_finish(t, &gpu);
}

/* CUDA may queue the fill behind the very stream that waits for it. */
static void a_fill_that_cannot_run_hangs_nothing(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, COUNT, 1);

    fixture_group_works(&gpu, t->group);
    fixture_controls()->has_one_queue = true;
    for (int call = 0; t->rank == 0 && call < 50; call++)
        CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    test_barrier(t, t->size);
    if (t->rank == 1)
        test_die(t);
    fixture_synchronize(gpu.stream);
    CHECK(test_is_within(t, 5));
    CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_PEER_LOST, "rank 1 died");
    vendor_synchronize_device(); /* for the late fills */
    fixture_finish(t, &gpu);
}

int main(void)
{
    RUN_ON_GPUS(a_mismatch_gives_nan_even_if_the_kernels_end, 2);
    RUN_ON_GPUS(only_the_outputs_of_failed_calls_are_filled, 2, .processes = true);
    RUN_ON_MOCK(a_peers_abort_gives_no_result, 2);
    RUN_ON_MOCK(a_call_that_has_ended_is_not_filled, 1);
    RUN_ON_MOCK(a_fill_that_cannot_run_hangs_nothing, 2);
    return test_finish();
}
