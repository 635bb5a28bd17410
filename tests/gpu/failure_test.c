/* Failures where the vendor's library alone would hang or give garbage. Each test ends with its
 * stream running. */
#include "gpu/fixture.h"
#include "support/suspension.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGE = 200003 };

static weft_status sum(fixture *gpu, weft_group *group, size_t count)
{
    const weft_buffer data = fixture_filled(gpu, count, 1);
    return fixture_outcome(gpu, weft_all_reduce(group, data, data, WEFT_SUM, NULL));
}

typedef enum mismatch {
    COUNT,
    TYPE,
    REDUCTION,
    OPERATION,
    DEVICE,
    MATRIX,
    SPLITS,
    REFUSAL,
    MISMATCHES
} mismatch;

static const char *const messages[MISMATCHES] = {
    [COUNT] = "differ in count: rank 0 has 4 elements, rank 1 has 3 elements",
    [TYPE] = "differ in type: rank 0 has int32, rank 1 has float32",
    [REDUCTION] = "differ in reduction: rank 0 has sum, rank 1 has max",
    [OPERATION] = "differ in operation: rank 0 called all_reduce, rank 1 called broadcast",
    [DEVICE] = "rank 0 has its buffers on an accelerator, rank 1 has its buffers on the host",
    [MATRIX] = "differ in count[0][1]: rank 0 has 1, rank 1 has 2",
    [SPLITS] = "rank 0 sends 1 elements to rank 1, which expects 2",
    [REFUSAL] = ("all_reduce: op is bit_xor for int32 on " A_GPU ", but " LIBRARY),
};

/* Rank 1 makes the call that differs. */
static weft_status disagree(weft_test *t, mismatch how, weft_buffer src, weft_buffer dst)
{
    const int64_t odd = t->rank, matrix[] = {1, 1 + odd, 1, 1}, received[] = {1 + odd, 1};
    int32_t on_host[4] = {0};

    if (how == MATRIX)
        return weft_all_to_all_vc(t->group, src, dst, matrix, 4, NULL);
    if (how == SPLITS)
        return weft_all_to_all_v(t->group, src, dst, (int64_t[]){1, 1}, received, 2, NULL);
    if (odd && how == OPERATION)
        return weft_broadcast(t->group, dst, 0, NULL);
    if (odd && how == DEVICE)
        src = dst = BUFFER(on_host, WEFT_INT32);
    if (odd && how == COUNT)
        src.count = dst.count = 3;
    if (odd && how == TYPE)
        src.dtype = dst.dtype = WEFT_FLOAT32;
    const weft_op op = how == REDUCTION ? WEFT_MAX : how == REFUSAL ? WEFT_BIT_XOR : WEFT_SUM;
    return weft_all_reduce(t->group, src, dst, odd ? op : WEFT_SUM, NULL);
}

static weft_status status_of(mismatch how, int rank)
{
    return how != REFUSAL ? WEFT_ERR_MISMATCH : rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;
}

/* In the second half of the parameters, the mismatch is the group's first call. */
static void a_disagreement_is_named_and_breaks_the_group(weft_test *t)
{
    const mismatch how = t->parameter % MISMATCHES;
    fixture gpu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&gpu, 4, 1), dst = fixture_filled(&gpu, 4, 0);
    weft_group *next;

    if (t->parameter < MISMATCHES)
        fixture_group_works(&gpu, t->group);
    CHECK_FAILS(fixture_outcome(&gpu, disagree(t, how, src, dst)), status_of(how, t->rank),
                messages[how]);
    test_barrier(t, t->size);
    CHECK_FAILS(sum(&gpu, t->group, 1), status_of(how, 0), messages[how]);
    CHECK_FAILS(weft_barrier(t->group, NULL), status_of(how, 0), messages[how]);
    fixture_synchronize(gpu.stream);

    CHECK_OK(weft_group_subset(t->group, (int[]){1, 0}, 2, NULL, &next));
    fixture_group_works(&gpu, next);
    weft_group_destroy(next);
    fixture_finish(t, &gpu);
}

static void comparing_first_changes_nothing(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&gpu, 4, 1), dst = fixture_filled(&gpu, 4, 7);

    for (mismatch how = 0; how < 2 * MISMATCHES; how++) {
        CHECK_FAILS(disagree(t, how % MISMATCHES, src, dst), status_of(how % MISMATCHES, t->rank),
                    messages[how % MISMATCHES]);
        if (how >= MISMATCHES)
            fixture_group_works(&gpu, t->group);
    }
    CHECK_EQ(fixture_read(&gpu, dst), 7);
    CHECK_FAILS((t->rank == 0 ? weft_send : weft_recv)(t->group, dst, 1 - t->rank, t->rank, NULL),
                WEFT_ERR_MISMATCH, "with tag 1");
    fixture_finish(t, &gpu);
}

typedef enum moment { BEFORE_THE_CALL, ON_THE_GPU, IN_A_RECEIVE, DESTROYING, MOMENTS } moment;

/* On the GPU, the hosts have agreed long before, and NCCL reports nothing. */
static void a_lost_rank_is_named(weft_test *t)
{
    const moment when = t->parameter;
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, LARGE, 1);
    weft_group *survivors;

    fixture_group_works(&gpu, t->group);
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    if (when == IN_A_RECEIVE && t->rank < 2)
        CHECK_OK((t->rank == 1 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, NULL));
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    CHECK_OK(weft_barrier(t->group, NULL));
    if (t->rank == 1 && when != BEFORE_THE_CALL)
        CHECK_OK(weft_stream_run(gpu.stream, test_hold, &t->common->flags[0], NULL));

    weft_status status = WEFT_OK;
    if (when == IN_A_RECEIVE)
        status = (t->rank == 1 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, NULL);
    else if (t->rank != 1 || when != BEFORE_THE_CALL)
        status = weft_all_reduce(t->group, data, data, WEFT_SUM, NULL);
    if (when != BEFORE_THE_CALL) /* the hosts take their calls in order */
        CHECK_OK(weft_barrier(t->group, NULL));
    test_barrier(t, t->size);
    if (t->rank == 1) {
        if (when != DESTROYING)
            test_die(t);
        CHECK_FAILS(weft_group_finalize(t->group, 1), WEFT_ERR_TIMEOUT, "timed out");
        t->common->flags[0] = 1;
        weft_group_destroy(t->group);
        t->group = NULL;
        CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_PEER_LOST, "rank 1 destroyed");
        fixture_close(&gpu);
        return;
    }
    CHECK_FAILS(fixture_outcome(&gpu, status), WEFT_ERR_PEER_LOST,
                when == DESTROYING ? "rank 1 destroyed its group during a call on its " GPU
                                   : "rank 1 died");
    CHECK(when == DESTROYING || test_is_within(t, 5));
    CHECK_OK(weft_group_subset(t->group, (int[]){0}, 1, NULL, &survivors));
    fixture_group_works(&gpu, survivors);
    weft_group_destroy(survivors);
    fixture_finish(t, &gpu);
}

/* Rank 1's GPU is delayed for longer than the grace period of a dead rank. */
static void a_rank_may_leave_after_its_last_call(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    fixture_group_works(&gpu, t->group);
    if (t->rank == 1)
        fixture_delay(gpu.stream, 1.5);
    const weft_buffer data = fixture_filled(&gpu, 1, 42 + t->rank);
    CHECK_OK(weft_broadcast(t->group, data, 0, NULL));
    weft_group_destroy(t->group); /* which waits for the call */
    t->group = NULL;
    CHECK_EQ(fixture_read(&gpu, data), 42);
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    fixture_close(&gpu);
    test_await_no_threads();
    CHECK(fixture_is_real() || fixture_controls()->communicators == 0);
}

/* The parameter says whether the late rank has made the call, on a delayed stream. */
static void a_timeout_frees_the_gpu(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const uint64_t timeout_ms = test_short_timeout(500);
    char message[160];

    snprintf(message, sizeof message,
             "rank 0 timed out in all_reduce #3 (its timeout is %g s), waiting for %s",
             (double)timeout_ms / 1000,
             t->parameter ? "the " GPU "s: its peers have made the call"
                          : "rank 1 (last call: all_reduce #2)");
    fixture_group_works(&gpu, t->group);
    CHECK_OK(sum(&gpu, t->group, LARGE));
    const weft_buffer data = fixture_filled(&gpu, LARGE, 1);
    if (t->rank == 1) {
        CHECK_OK(weft_stream_run(gpu.stream, test_hold, &t->common->flags[0], NULL));
        if (t->parameter)
            CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
        t->common->flags[1] = 1;
        const weft_status status = weft_stream_wait(gpu.stream, 0);
        CHECK_FAILS(t->parameter ? status : weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT,
                    message);
    } else {
        test_await(&t->common->flags[1], 1);
        CHECK_OK(weft_group_set_timeout(t->group, timeout_ms));
        CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
        fixture_synchronize(gpu.stream); /* as a program that never asks weft */
        t->common->flags[0] = 1;
        CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_TIMEOUT, message);
    }
    fixture_finish(t, &gpu);
}

static void abort_ends_all_queued_calls(weft_test *t)
{
    enum { CALLS = 20 };
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    weft_work *works[CALLS];

    fixture_group_works(&gpu, t->group);
    if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        weft_group_abort(t->group, "enough");
    }
    for (int i = 0; t->rank == 0 && i < CALLS; i++)
        CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, &works[i]));
    t->common->flags[0] = 1;
    for (int i = 0; t->rank == 0 && i < CALLS; i++) {
        CHECK_FAILS(weft_work_wait(works[i], 0), WEFT_ERR_ABORTED, "aborted the group: enough");
        weft_work_release(works[i]);
    }
    fixture_finish(t, &gpu);
}

/* The parameter says whether an abort ends the call, or else its timeout. */
static void a_call_behind_a_function_fails(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    weft_stream *stream;
    weft_work *work;

    fixture_group_works(&gpu, t->group);
    CHECK_OK(weft_group_collective_stream(t->group, gpu.device, &stream));
    CHECK_OK(weft_stream_run(stream, test_hold, &t->common->flags[t->rank], NULL));
    CHECK_OK(weft_group_set_timeout(t->group, t->parameter ? TEST_TIMEOUT_MS : 200));
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, &work));
    if (t->parameter)
        weft_group_abort(t->group, "enough");
    CHECK_FAILS(weft_work_wait(work, 0), t->parameter ? WEFT_ERR_ABORTED : WEFT_ERR_TIMEOUT,
                t->parameter ? "enough" : "queued behind a function");
    weft_work_release(work);
    t->common->flags[t->rank] = 1;
    fixture_finish(t, &gpu);
}

static weft_status wait_for_work(void *work)
{
    while (!*(_Atomic(weft_work *) *)work)
        test_sleep(0.001);
    CHECK_FAILS(weft_work_wait(*(_Atomic(weft_work *) *)work, 0), WEFT_ERR_INVALID,
                "work that is queued behind it");
    return WEFT_OK;
}

static void a_function_cannot_wait_for_a_call_behind_it(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    _Atomic(weft_work *) later = NULL;
    weft_work *work;

    fixture_group_works(&gpu, t->group);
    CHECK_OK(weft_stream_run(gpu.stream, wait_for_work, (void *)&later, NULL));
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, &work));
    later = work;
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    test_complete(work);
    CHECK_EQ(fixture_read(&gpu, data), t->size);
    fixture_finish(t, &gpu);
}

typedef struct queued_sum {
    weft_group *group;
    weft_buffer data;
    weft_work *work;
} queued_sum;

static weft_status queue_sum(void *context)
{
    queued_sum *self = context;
    return weft_all_reduce(self->group, self->data, self->data, WEFT_SUM, &self->work);
}

/* The parameter says whether rank 1 makes a callback's call after the main thread's later one. */
static void calls_from_callbacks_cannot_be_reordered(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    queued_sum sums[] = {{t->group, fixture_filled(&gpu, 1, 1)},
                         {t->group, fixture_filled(&gpu, 1, 10)}};
    weft_continuation *continuation;

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    CHECK_OK(weft_continuation_create("callback", NULL, &continuation));
    for (int step = 0; step < 2; step++) {
        const int i = step ^ (t->parameter && t->rank == 1);
        const weft_status status =
            i == 0 ? weft_continuation_run(continuation, queue_sum, &sums[0]) : queue_sum(&sums[1]);
        CHECK(status == WEFT_OK || (t->parameter && status == WEFT_ERR_MISMATCH));
    }
    weft_continuation_release(continuation);
    for (int i = 0; i < 2; i++) {
        if (!t->parameter) {
            test_complete(sums[i].work);
            CHECK_EQ(fixture_read(&gpu, sums[i].data), i == 0 ? 2 : 20);
        } else if (sums[i].work) {
            CHECK_FAILS(weft_work_wait(sums[i].work, 0), WEFT_ERR_MISMATCH, "different orders");
            weft_work_release(sums[i].work);
        }
    }
    fixture_finish(t, &gpu);
}

static weft_status fail_when_told(void *flag)
{
    test_hold(flag);
    return weft_set_error(WEFT_ERR_FUNCTION, "no data");
}

static void a_failed_input_reaches_the_peers(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);

    fixture_group_works(&gpu, t->group);
    if (t->rank == 1)
        CHECK_OK(weft_stream_run(gpu.stream, fail_when_told, &t->common->flags[0], NULL));
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    test_barrier(t, t->size);
    t->common->flags[0] = 1;
    CHECK_EQ(fixture_read(&gpu, data), FIXTURE_POISON);
    CHECK_FAILS(weft_stream_wait(gpu.stream, 0), WEFT_ERR_FUNCTION, "no data");
    fixture_finish(t, &gpu);
}

static void a_send_after_a_failure_reaches_its_peer(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    weft_work *failed;

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    if (t->rank == 1) {
        t->common->flags[0] = 1;
        CHECK_OK(weft_stream_run(gpu.stream, fail_when_told, &t->common->flags[0], &failed));
        CHECK_EQ(weft_work_wait(failed, 0), WEFT_ERR_FUNCTION);
        weft_work_release(failed);
    }
    const weft_status posted =
        (t->rank == 1 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, NULL);
    const weft_status waited = weft_stream_wait(gpu.stream, 0);
    CHECK_FAILS(posted != WEFT_OK ? posted : waited, WEFT_ERR_FUNCTION, "no data");
    fixture_finish(t, &gpu);
}

static void an_interrupt_ends_the_first_call(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    if (t->rank == 0) {
        const weft_buffer data = fixture_filled(&gpu, 1, 1);
        weft_set_interrupt_check(test_always);
        CHECK_FAILS(weft_broadcast(t->group, data, 0, NULL), WEFT_ERR_INTERRUPTED, "interrupted");
        weft_set_interrupt_check(NULL);
        t->common->flags[0] = 1;
    }
    test_await(&t->common->flags[0], 1);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_ABORTED, "rank 0 was interrupted in");
    fixture_finish(t, &gpu);
}

static void two_ranks_cannot_share_a_gpu(weft_test *t)
{
    fixture gpu = fixture_open(0); /* so both pose as the same host, if as any */

    CHECK_FAILS(sum(&gpu, t->group, 1), WEFT_ERR_SYSTEM,
                BY_VENDOR("Duplicate GPU", "HcclCommInitRootInfoConfig failed"));
    fixture_finish(t, &gpu);
}

/* ---- Faults of the library's own */

/* An Ascend 950 reports none, so there the call times out. */
static void an_asynchronous_error_is_reported(weft_test *t)
{
    const char *chip = getenv("WEFT_TEST_CHIP");
    const bool is_silent = chip && strstr(chip, "950");
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    if (is_silent)
        CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(500)));
    fixture_controls()->kernels_hang = true;
    const weft_status status = weft_all_reduce(t->group, data, data, WEFT_SUM, NULL);
    fixture_controls()->network_is_down = t->rank == 1;
    if (is_silent)
        CHECK_FAILS(fixture_outcome(&gpu, status), WEFT_ERR_TIMEOUT, "waiting for the NPUs");
    else
        CHECK_FAILS(fixture_outcome(&gpu, status), WEFT_ERR_SYSTEM,
                    "on rank 1, the communicator failed with " BY_VENDOR(
                        "NCCL error 6", "HCCL error 21") ": remote error: the network");
    fixture_finish(t, &gpu);
}

/* Rank 0's kernel hangs, and rank 1 suspends it meanwhile. */
static void a_suspension_does_not_count(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    fixture_controls()->kernels_hang = true;
    if (t->rank == 0) {
        test_await(&t->common->flags[0], 1);
        weft_set_thread_timeout(600);
    }
    const double start = test_seconds();
    const weft_status status = weft_all_reduce(t->group, data, data, WEFT_SUM, NULL);
    t->common->flags[0]++;
    if (t->rank == 1) {
        test_await(&t->common->flags[0], 2);
        test_sleep(0.06);
        test_suspend(t, 0, 0.7);
    }
    CHECK_FAILS(fixture_outcome(&gpu, status), WEFT_ERR_TIMEOUT, "rank 0 timed out");
    if (t->rank == 0)
        test_check_waited(t, start, 0.6, 0.7);
    test_barrier(t, t->size);
    fixture_finish(t, &gpu);
}

/* The parameter says which of the call's transfers fails. */
static void a_call_that_fails_halfway_is_reported(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&gpu, 2, 1), dst = fixture_filled(&gpu, 2, 0);
    const weft_p2p_op ops[] = {{WEFT_SEND, src, 1 - t->rank}, {WEFT_RECV, dst, 1 - t->rank}};

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    /* HCCL's all-to-all is one call. */
    const int failing = ON_NPU && t->parameter >= 3 ? 1 : (int)t->parameter;
    fixture_controls()->failing_transfer = t->rank == 1 ? failing : 0;
    const weft_status status =
        t->parameter < 3 ? weft_batch_send_recv(t->group, ops, 2, NULL)
                         : weft_all_to_all_vc(t->group, src, dst, (int64_t[]){1, 1, 1, 1}, 4, NULL);
    CHECK_FAILS(fixture_outcome(&gpu, status), WEFT_ERR_SYSTEM, "a transfer was told to fail");
    CHECK_CONTAINS(weft_last_error(), BY_VENDOR("rank 1 could not go on with", "on rank 1, Hccl"));
    CHECK_EQ(fixture_controls()->open_groups, 0);
    fixture_finish(t, &gpu);
}

/* The parameter says whether the communicator blocks, so that the caller itself is inside NCCL. The
 * mock ends the process if the communicator is aborted under that thread. */
static void a_launch_that_is_stuck_comes_back(weft_test *t)
{
    setenv("NCCL_COMM_BLOCKING", t->parameter ? "1" : "0", true);
    fixture gpu = fixture_open(t->rank);

    fixture_group_works(&gpu, t->group);
    test_barrier(t, t->size);
    if (t->rank == 0)
        CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(500)));
    fixture_controls()->launches_block = true;
    CHECK_FAILS(sum(&gpu, t->group, 1), WEFT_ERR_TIMEOUT, "all_reduce");
    CHECK_CONTAINS(weft_last_error(), LIBRARY " ");
    CHECK_EQ(fixture_controls()->revocations, t->parameter);
    fixture_finish(t, &gpu);
}

static void *unblock_launches(void *controls)
{
    test_sleep(2.5);
    ((mock_controls *)controls)->launches_block = false;
    return NULL;
}

/* NCCL launches one rank's call on the caller's thread. The launch ends by itself. */
static void the_abort_waits_for_a_thread_in_the_library(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    pthread_t thread;

    fixture_group_works(&gpu, t->group);
    CHECK_OK(weft_group_set_timeout(t->group, 200));
    fixture_controls()->launches_block = true;
    CHECK_EQ(pthread_create(&thread, NULL, unblock_launches, fixture_controls()), 0);
    CHECK_FAILS(
        sum(&gpu, t->group, 1), WEFT_ERR_TIMEOUT,
        BY_VENDOR("rank 0 timed out in all_reduce #2", "all_reduce: HCCL is still connecting"));
    pthread_join(thread, NULL);
    fixture_finish(t, &gpu);
}

/* The parameter says whether the first call is a transfer. */
static void ranks_need_one_version(weft_test *t)
{
    fixture_choose_library(t->rank == 0);
    fixture gpu = fixture_open(t->rank);

    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    CHECK_FAILS(t->parameter
                    ? (t->rank ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, NULL)
                    : weft_group_connect_gpu(t->group, gpu.device),
                WEFT_ERR_MISMATCH,
                BY_VENDOR("differ in NCCL's version: rank 0 has 2.28.9, rank 1 has 2.26.2",
                          " with HcclAlltoAllVC, rank 1 has capability"));
    fixture_finish(t, &gpu);
}

static void a_missing_library_is_a_refusal(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    if (t->rank == 1)
        setenv(vendor.library_setting, "libm.so.6", true);
    CHECK_FAILS(sum(&gpu, t->group, 1), t->rank == 1 ? WEFT_ERR_SYSTEM : WEFT_ERR_REFUSED,
                BY_VENDOR("NCCL 2.23 or later is needed: libm.so.6 lacks ncclGetVersion",
                          "CANN 8.1 or later is needed: libm.so.6 lacks Hccl"));
    fixture_finish(t, &gpu);
}

int main(void)
{
    for (uint64_t i = 0; i < 2 * (uint64_t)MISMATCHES;
         i += (uint64_t)fixture_take(1, MISMATCHES - 1))
        RUN_ON_GPUS(a_disagreement_is_named_and_breaks_the_group, 2, .parameter = i);
    for (moment when = 0; when < MOMENTS; when++)
        RUN_ON_GPUS(a_lost_rank_is_named, 2, .parameter = when, .processes = true);
    RUN_ON_GPUS(a_rank_may_leave_after_its_last_call, 2, .processes = true);
    RUN_ON_GPUS(a_timeout_frees_the_gpu, 2, .parameter = false);
    RUN_ON_GPUS(a_timeout_frees_the_gpu, 2, .parameter = true);
    RUN_ON_GPUS(abort_ends_all_queued_calls, 2);
    RUN_ON_MOCK(a_call_behind_a_function_fails, 1, .parameter = false);
    RUN_ON_MOCK(a_call_behind_a_function_fails, 1, .parameter = true);
    RUN_ON_MOCK(a_function_cannot_wait_for_a_call_behind_it, 2);
    for (uint64_t swapped = 0; swapped < 2; swapped++)
        RUN_ON_MOCK(calls_from_callbacks_cannot_be_reordered, 2, .parameter = swapped);
    RUN_ON_GPUS(a_failed_input_reaches_the_peers, 2);
    RUN_ON_MOCK(a_send_after_a_failure_reaches_its_peer, 2);
    RUN_ON_GPUS(an_interrupt_ends_the_first_call, 2, .processes = true);
    RUN_ON_GPUS(two_ranks_cannot_share_a_gpu, 2, .processes = true);

    RUN_ON_MOCK(an_asynchronous_error_is_reported, 2);
    RUN_ON_MOCK(a_suspension_does_not_count, 2);
    for (uint64_t transfer = 1; transfer <= BY_VENDOR(4, 3); transfer++)
        RUN_ON_MOCK(a_call_that_fails_halfway_is_reported, 2, .parameter = transfer);
    RUN_ON_MOCK(a_launch_that_is_stuck_comes_back, 2, .parameter = false);
    if (!ON_NPU)
        RUN_ON_MOCK(a_launch_that_is_stuck_comes_back, 2, .parameter = true);
    RUN_ON_MOCK(the_abort_waits_for_a_thread_in_the_library, 1);
    RUN_ON_MOCK(ranks_need_one_version, 2, .parameter = false);
    RUN_ON_MOCK(ranks_need_one_version, 2, .parameter = true);
    RUN_ON_MOCK(a_missing_library_is_a_refusal, 2);

    setenv("WEFT_COMPARE_FIRST", "1", true);
    RUN_ON_GPUS(comparing_first_changes_nothing, 2);
    return test_finish();
}
