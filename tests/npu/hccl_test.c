/* What weft does about the ways in which ACL and HCCL differ from CUDA and NCCL. */
#include "device/acl/runtime.h"
#include "gpu/fixture.h"

#include <pthread.h>
#include <stdlib.h>

enum { MB = 1 << 20 };

static void a_captured_call_is_refused(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&npu, 1, 1);

    fixture_group_works(&npu, t->group);
    fixture_begin_capture(npu.stream);
    CHECK_FAILS(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL), WEFT_ERR_INVALID,
                "captured into a graph, but calls on an NPU cannot be");
    CHECK_FAILS(weft_send(t->group, data, 1 - t->rank, 0, NULL), WEFT_ERR_INVALID, "cannot be");
    fixture_end_capture(npu.stream); /* which fails if weft has invalidated it */
    fixture_group_works(&npu, t->group);
    fixture_finish(t, &npu);
}

static void the_threads_device_stays(weft_test *t)
{
    fixture npu = fixture_open(0);
    const weft_buffer data = fixture_filled(&npu, 1, 1);
    aclrtContext before, after;
    weft_stream *third;

    CHECK_EQ(weft_acl.aclrtSetDevice(1), ACL_SUCCESS);
    CHECK_EQ(weft_acl.aclrtGetCurrentContext(&before), ACL_SUCCESS);
    CHECK_OK(weft_stream_acquire(2, WEFT_PRIORITY_NORMAL, &third));
    CHECK_OK(fixture_outcome(&npu, weft_all_reduce(t->group, data, data, WEFT_SUM, NULL)));
    CHECK(weft_acl.aclrtGetCurrentContext(&after) == ACL_SUCCESS && after == before);
    weft_stream_release(third);
    CHECK_EQ(weft_acl.aclrtSetDevice(0), ACL_SUCCESS);
    fixture_finish(t, &npu);
}

static void a_chip_that_cannot_abort_is_refused(weft_test *t)
{
    static const char *const chips[] = {"Ascend910B", "Ascend310P3"};
    weft_stream *stream;

    setenv("WEFT_TEST_CHIP", chips[t->parameter], true);
    CHECK_FAILS(weft_stream_acquire(0, WEFT_PRIORITY_NORMAL, &stream), WEFT_ERR_INVALID,
                "must be an A2, an A3 or a 950");
    CHECK_CONTAINS(weft_last_error(), chips[t->parameter]);
}

static long long megabytes_in_use(void)
{
    return fixture_controls()->device_bytes / MB;
}

static void memory_is_bounded_and_comes_back(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&npu, MB, 1);
    const weft_p2p_op ops[] = {{WEFT_SEND, data, 1 - t->rank},
                               {WEFT_RECV, fixture_filled(&npu, MB, 0), 1 - t->rank}};
    const long long before = megabytes_in_use();

    CHECK_OK(weft_batch_send_recv(t->group, ops, 2, NULL));
    CHECK_EQ(megabytes_in_use() - before, 40);
    for (int round = 0; round < 3; round++) /* all three share rank 1's scratch memory */
        CHECK_OK(weft_reduce(t->group, data, data, WEFT_MAX, 0, NULL));
    CHECK_EQ(megabytes_in_use() - before, 40 + 400 + 4 * t->rank);
    weft_group_destroy(t->group);
    t->group = NULL;
    CHECK_EQ(megabytes_in_use(), before);
    fixture_close(&npu);
    test_await_no_threads();
}

/* HCCL would give up on the late rank after its own, shorter time. */
static void first_calls_wait_for_the_groups_timeout(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&npu, 1, 1 + t->rank);

    fixture_controls()->connect_timeout_ms = (int)test_short_timeout(300);
    for (int call = 0; call < 4; call++) {
        if (t->rank == call % 2)
            test_sleep(1.2e-3 * fixture_controls()->connect_timeout_ms);
        if (call < 2)
            CHECK_OK(call == 0 ? weft_all_reduce(t->group, data, data, WEFT_SUM, NULL)
                               : weft_broadcast(t->group, data, 0, NULL));
        else
            CHECK_OK((t->rank == call % 2 ? weft_recv : weft_send)(t->group, data, 1 - t->rank, 0,
                                                                   NULL));
    }
    CHECK_EQ(fixture_read(&npu, data), 3);
    fixture_finish(t, &npu);
}

/* The second gather has a new root, so it connects inside HCCL although its kind is known. The
 * parameter says whether HCCL's timeout comes before the group's. */
static void a_late_rank_is_named_while_hccl_connects(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&npu, 1, 1), dst = fixture_filled(&npu, 3, 0);

    CHECK_OK(fixture_outcome(&npu, weft_gather(t->group, src, dst, 0, NULL)));
    test_barrier(t, t->size);
    if (t->rank == 2) {
        test_await(&t->common->flags[0], 2);
    } else {
        if (t->parameter)
            fixture_controls()->connect_timeout_ms = (int)test_short_timeout(500);
        else
            CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(500)));
        CHECK_FAILS(fixture_outcome(&npu, weft_gather(t->group, src, dst, 1, NULL)),
                    WEFT_ERR_TIMEOUT, "rank 2");
        if (t->parameter)
            CHECK_CONTAINS(weft_last_error(), "HCCL_CONNECT_TIMEOUT");
        t->common->flags[0]++;
    }
    fixture_finish(t, &npu);
}

static void a_dead_rank_is_named_while_hccl_connects(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    const weft_buffer src = fixture_filled(&npu, 1, 1), dst = fixture_filled(&npu, 3, 0);
    weft_group *survivors;

    CHECK_OK(fixture_outcome(&npu, weft_gather(t->group, src, dst, 0, NULL)));
    test_barrier(t, t->size);
    if (t->rank == 2) {
        test_sleep(0.1);
        test_die(t);
    }
    CHECK_FAILS(fixture_outcome(&npu, weft_gather(t->group, src, dst, 1, NULL)), WEFT_ERR_PEER_LOST,
                "rank 2 died");
    CHECK_OK(weft_group_subset(t->group, (int[]){0, 1}, 2, NULL, &survivors));
    fixture_group_works(&npu, survivors);
    weft_group_destroy(survivors);
    fixture_finish(t, &npu);
}

/* By default the stream would go on, and the call would seem to have ended. */
static void a_failed_kernel_gives_no_result(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&npu, 1, 1);

    fixture_group_works(&npu, t->group);
    test_barrier(t, t->size);
    fixture_controls()->failing_kernel = t->rank == 1;
    CHECK_FAILS(fixture_outcome(&npu, weft_all_reduce(t->group, data, data, WEFT_SUM, NULL)),
                WEFT_ERR_SYSTEM, "ACL error 507018");
    if (t->rank == 0) /* all of rank 1's streams have stopped */
        fixture_finish(t, &npu);
}

static void *end_stall(void *controls)
{
    test_sleep(2);
    ((mock_controls *)controls)->calls_stall = false;
    return NULL;
}

/* Destroying cannot end the second call, yet the first call's output is filled at once. */
static void a_stalled_call_holds_up_no_stream(weft_test *t)
{
    fixture npu = fixture_open(t->rank);
    mock_controls *controls = fixture_controls();
    const weft_buffer first = fixture_filled(&npu, 1, 1), second = fixture_filled(&npu, 1, 1);
    pthread_t thread;

    fixture_group_works(&npu, t->group);
    CHECK_OK(weft_group_set_timeout(t->group, 200));
    controls->kernels_hang = true;
    CHECK_OK(weft_all_reduce(t->group, first, first, WEFT_SUM, NULL));
    controls->calls_stall = true;
    CHECK_EQ(pthread_create(&thread, NULL, end_stall, controls), 0);
    CHECK_FAILS(weft_all_reduce(t->group, second, second, WEFT_SUM, NULL), WEFT_ERR_TIMEOUT,
                "timed out in all_reduce #2");
    CHECK_EQ(fixture_read(&npu, first), FIXTURE_POISON);
    pthread_join(thread, NULL);
    fixture_finish(t, &npu);
    test_await_no_threads();
    CHECK_EQ(controls->communicators, 0);
}

static void *sum_in(void *context)
{
    weft_group *group = context;
    fixture npu = fixture_open(0);

    for (int round = 0; round < 20; round++)
        fixture_group_works(&npu, group);
    fixture_close(&npu);
    return NULL;
}

/* The mock ends the process if two threads are in HCCL at once. */
static void threads_take_turns_in_hccl(weft_test *t)
{
    weft_group *other;
    pthread_t thread;

    CHECK_OK(weft_group_subset(t->group, (int[]){0}, 1, NULL, &other));
    CHECK_EQ(pthread_create(&thread, NULL, sum_in, other), 0);
    sum_in(t->group);
    pthread_join(thread, NULL);
    weft_group_destroy(other);
}

int main(void)
{
    RUN_ON_GPUS(a_captured_call_is_refused, 2, .processes = true);
    RUN_ON_MOCK(the_threads_device_stays, 1);
    RUN_ON_MOCK(memory_is_bounded_and_comes_back, 2);
    RUN_ON_MOCK(first_calls_wait_for_the_groups_timeout, 2);
    for (uint64_t i = 0; i < 2; i++) {
        RUN_ON_MOCK(a_chip_that_cannot_abort_is_refused, 1, .parameter = i);
        RUN_ON_MOCK(a_late_rank_is_named_while_hccl_connects, 3, .parameter = i);
    }
    RUN_ON_GPUS(a_dead_rank_is_named_while_hccl_connects, 3, .processes = true);
    RUN_ON_MOCK(a_failed_kernel_gives_no_result, 2);
    RUN_ON_MOCK(a_stalled_call_holds_up_no_stream, 1);
    RUN_ON_MOCK(threads_take_turns_in_hccl, 1);
    return test_finish();
}
