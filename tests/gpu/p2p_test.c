/* Sends and receives on a GPU. */
#include "gpu/fixture.h"

#include <string.h>

#include <weft/counters.h>

#include <stdlib.h>

enum { LARGE = 200003 }; /* more than travels before its receive has started */

static void a_batch_shifts_both_ways(weft_test *t)
{
    const int after = (t->rank + 1) % t->size, before = (t->rank + t->size - 1) % t->size;
    weft_counters counters = {.size = sizeof counters};
    fixture gpu = fixture_open(t->rank);

    fixture_delay(gpu.stream, 0.01);
    const weft_p2p_op ops[] = {
        {WEFT_SEND, fixture_filled(&gpu, LARGE, 100 + t->rank), after, 1},
        {WEFT_SEND, fixture_buffer(&gpu, 0, WEFT_FLOAT16), after, 2},
        {WEFT_SEND, fixture_filled(&gpu, 3, 200 + t->rank), before, 3},
        {WEFT_RECV, fixture_filled(&gpu, LARGE, -1), before, 1},
        {WEFT_RECV, fixture_buffer(&gpu, 0, WEFT_FLOAT16), before, 2},
        {WEFT_RECV, fixture_filled(&gpu, 3, -1), after, 3},
    };
    CHECK_OK(weft_batch_send_recv(t->group, ops, WEFT_COUNT_OF(ops), NULL));
    CHECK_EQ(fixture_read(&gpu, ops[3].buffer), 100 + before);
    CHECK_EQ(fixture_read(&gpu, ops[5].buffer), 200 + after);
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    /* NCCL gets one group for each peer, and HCCL one call for each transfer. */
    const int launches = BY_VENDOR(t->size < 3 ? 1 : 2, 4);
    CHECK(fixture_is_real() || fixture_controls()->launches == (t->size > 1 ? launches : 0));

    CHECK_OK(weft_batch_send_recv(t->group, (weft_p2p_op[]){ops[1], ops[4]}, 2, NULL));
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    CHECK_OK(weft_group_counters(t->group, &counters));
    CHECK_EQ(counters.exchanges, 2);
    CHECK_EQ(counters.bytes_sent, t->size > 1 ? 4 * (LARGE + 3) : 0);
    fixture_close(&gpu);
}

static void single_calls_answer_a_batch(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer first = fixture_filled(&gpu, LARGE, 10 + t->rank),
                      second = fixture_filled(&gpu, LARGE, 20 + t->rank);
    weft_work *works[2];

    if (t->rank == 0) {
        const weft_p2p_op ops[] = {{WEFT_SEND, first, 1}, {WEFT_SEND, second, 1}};
        CHECK_OK(weft_batch_send_recv(t->group, ops, 2, NULL));
    } else {
        CHECK_OK(weft_recv(t->group, second, 0, 0, &works[0]));
        CHECK_OK(weft_recv(t->group, first, 0, 0, &works[1]));
        CHECK_OK(weft_work_wait(works[0], 0));
        CHECK_EQ(weft_work_sender(works[0]), 0);
        test_complete(works[0]);
        test_complete(works[1]);
        CHECK(fixture_read(&gpu, second) == 10 && fixture_read(&gpu, first) == 20);
    }
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    fixture_close(&gpu);
}

/* Each rank's first call on the GPU is a send or a receive. */
static void a_pipeline_passes_a_value_on(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer value = fixture_filled(&gpu, LARGE, 42 + t->rank);

    if (t->rank > 0)
        CHECK_OK(weft_recv(t->group, value, t->rank - 1, 0, NULL));
    if (t->rank < t->size - 1)
        CHECK_OK(weft_send(t->group, value, t->rank + 1, 0, NULL));
    CHECK_EQ(fixture_read(&gpu, value), 42);
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    fixture_close(&gpu);
}

static void a_waiting_receive_holds_up_no_collective(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer value = fixture_filled(&gpu, 1, t->rank);
    weft_work *work = NULL;

    CHECK_OK(weft_group_connect_gpu(t->group, gpu.device));
    fixture_group_works(&gpu, t->group);
    if (t->rank < 2) /* NCCL connects a pair on the host, in its first transfer */
        CHECK_OK((t->rank == 1 ? weft_send : weft_recv)(t->group, value, 1 - t->rank, 0, NULL));
    const weft_buffer later = fixture_filled(&gpu, 1, 7 * t->rank);
    if (t->rank == 0)
        CHECK_OK(weft_recv(t->group, later, 1, 0, &work));
    fixture_group_works(&gpu, t->group);
    if (t->rank == 1)
        CHECK_OK(weft_send(t->group, later, 0, 0, &work));
    if (t->rank < 2) {
        test_complete(work);
        CHECK(fixture_read(&gpu, value) == 1 && fixture_read(&gpu, later) == 7);
    }
    fixture_close(&gpu);
}

static void what_the_library_cannot_do_starts_nothing(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_buffer one = fixture_filled(&gpu, 1, 1), two = fixture_filled(&gpu, 2, 2);
    int32_t on_host = 0;

    CHECK_FAILS(weft_recv(t->group, one, WEFT_ANY_RANK, 0, NULL), WEFT_ERR_INVALID,
                "recv: peer is WEFT_ANY_RANK, but " LIBRARY " cannot");
    CHECK_FAILS(weft_send(t->group, one, t->rank, 0, NULL), WEFT_ERR_INVALID,
                "must be in one batch");
    weft_p2p_op ops[] = {{WEFT_SEND, one, t->rank}, {WEFT_RECV, two, t->rank}};
    CHECK_FAILS(weft_batch_send_recv(t->group, ops, 2, NULL), WEFT_ERR_MISMATCH,
                "sent 1 elements of int32");
    ops[1].buffer = INT32(on_host);
    CHECK_FAILS(weft_batch_send_recv(t->group, ops, 2, NULL), WEFT_ERR_INVALID,
                "another has no stream");
    fixture_group_works(&gpu, t->group);
    fixture_close(&gpu);
}

/* NCCL would deliver a part, or garbage, or hang. */
static void a_mismatch_is_named_on_both_ranks(weft_test *t)
{
    static const char *const messages[] = {
        "rank 0 sent 4 elements of int32 with tag 0, but rank 1's receive is for 3 of int32",
        "rank 0 sent 4 elements of int32 with tag 0, but rank 1's receive is for 5 of int32",
        "rank 1's receive is for 4 of float32",
        "with tag 9; on an accelerator they match in order"};
    fixture gpu = fixture_open(t->rank);
    weft_buffer data = fixture_filled(&gpu, 5, 0);

    fixture_group_works(&gpu, t->group);
    data.count = t->rank == 0 || t->parameter > 1 ? 4 : 3 + 2 * t->parameter;
    data.dtype = t->rank == 1 && t->parameter == 2 ? WEFT_FLOAT32 : WEFT_INT32;
    const int tag = t->rank == 1 && t->parameter == 3 ? 9 : 0;
    const weft_status status =
        (t->rank == 0 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, tag, NULL);
    CHECK_FAILS(status != WEFT_OK ? status : weft_stream_wait(gpu.stream, 0), WEFT_ERR_MISMATCH,
                messages[t->parameter % WEFT_COUNT_OF(messages)]);
    fixture_close(&gpu);
}

static void calls_that_needed_a_batch_time_out(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    const weft_p2p_op ops[] = {{WEFT_RECV, fixture_filled(&gpu, LARGE, 0), 1 - t->rank},
                               {WEFT_SEND, fixture_filled(&gpu, LARGE, 0), 1 - t->rank}};
    weft_work *works[2];

    CHECK_OK(weft_batch_send_recv(t->group, ops, 2, NULL));
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    CHECK_OK(weft_barrier(t->group, NULL));
    CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(1000)));
    CHECK_OK(weft_recv(t->group, ops[0].buffer, 1 - t->rank, 0, &works[0]));
    CHECK_OK(weft_send(t->group, ops[1].buffer, 1 - t->rank, 0, &works[1]));
    for (int i = 0; i < 2; i++) {
        CHECK_FAILS(weft_work_wait(works[i], 0), WEFT_ERR_TIMEOUT, "that belongs in its batch");
        CHECK_OK(weft_stream_wait_for(gpu.stream, works[i])); /* before the buffers are freed */
        weft_work_release(works[i]);
    }
    fixture_close(&gpu);
}

static void an_absent_peer_is_named_at_the_first_send(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    if (t->rank == 0) {
        CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(500)));
        CHECK_FAILS(weft_send(t->group, fixture_filled(&gpu, 1, 0), 1, 0, NULL), WEFT_ERR_TIMEOUT,
                    "rank 1");
        CHECK(!strstr(weft_last_error(), "a receive of"));
    } else {
        test_await(&t->common->finished, 1);
    }
    fixture_close(&gpu);
}

static void check_communicators(int count)
{
    CHECK(fixture_is_real() || fixture_controls()->communicators == count);
}

/* The parameter's lowest bit says whether the third rank calls weft_group_connect_gpu, and the rest
 * which rank that is. */
static void a_lone_send_connects_only_its_pair(weft_test *t)
{
    const int third = (int)t->parameter / 2, sender = (third + 1) % 3, receiver = (third + 2) % 3;
    fixture gpu = fixture_open(t->rank);
    const weft_buffer data = fixture_filled(&gpu, LARGE, t->rank);

    if (t->rank == sender)
        CHECK_OK(weft_send(t->group, data, receiver, 0, NULL));
    else if (t->rank == receiver)
        CHECK_OK(weft_recv(t->group, data, sender, 0, NULL));
    else if (t->parameter % 2)
        CHECK_OK(weft_group_connect_gpu(t->group, gpu.device));
    CHECK_OK(weft_barrier(t->group, NULL));
    CHECK_EQ(fixture_read(&gpu, data), t->rank == third ? third : sender);
    check_communicators(t->rank != third);

    fixture_group_works(&gpu, t->group);
    check_communicators(1 + (t->rank != third));
    fixture_close(&gpu);
}

static void a_group_that_never_sends_has_one_communicator(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    CHECK_OK(weft_group_connect_gpu(t->group, gpu.device));
    check_communicators(1);
    fixture_group_works(&gpu, t->group);
    check_communicators(1);
    fixture_close(&gpu);
}

/* Rank 1 receives its part of rank 0's batch only after rank 2 has received and forwarded its
 * own. */
static void a_batch_serves_its_peers_in_any_order(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    for (int round = 0; round < 2; round++) { /* the first connects */
        const weft_buffer first = fixture_filled(&gpu, LARGE, 10 + t->rank),
                          second = fixture_filled(&gpu, LARGE, 20 + t->rank);
        if (t->rank == 0) {
            const weft_p2p_op ops[] = {{WEFT_SEND, first, 1}, {WEFT_SEND, second, 2}};
            CHECK_OK(weft_batch_send_recv(t->group, ops, 2, NULL));
        } else {
            CHECK_OK(weft_recv(t->group, second, t->rank == 1 ? 2 : 0, 0, NULL));
            CHECK_OK(t->rank == 1 ? weft_recv(t->group, first, 0, 0, NULL)
                                  : weft_send(t->group, second, 1, 0, NULL));
        }
        CHECK_EQ(fixture_read(&gpu, second), 20);
        CHECK_EQ(fixture_read(&gpu, first), t->rank == 2 ? 12 : 10);
    }
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    fixture_close(&gpu);
}

/* Rank 1 answers in one order, and then in the other. */
static void a_batch_meets_single_calls_in_both_directions(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    for (int round = 0; round < 3; round++) { /* the first connects both directions */
        const weft_p2p_op ops[] = {
            {WEFT_SEND, fixture_filled(&gpu, LARGE, 10 * round + t->rank), 1 - t->rank},
            {WEFT_RECV, fixture_filled(&gpu, LARGE, -1), 1 - t->rank}};
        if (t->rank == 0 || round == 0)
            CHECK_OK(weft_batch_send_recv(t->group, ops, 2, NULL));
        else
            for (int i = 0; i < 2; i++)
                CHECK_OK(weft_batch_send_recv(t->group, &ops[(i + round) % 2], 1, NULL));
        CHECK_EQ(fixture_read(&gpu, ops[1].buffer), 10 * round + 1 - t->rank);
    }
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    fixture_close(&gpu);
}

/* The ranks arrive in a random order. Where a device connects one pair at a time, choosing the
 * first peer to arrive would close a cycle. */
static void all_ranks_connect_at_once(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_p2p_op ops[2 * TEST_MAX_RANKS] = {0}, *op = ops;
    uint64_t seed = t->parameter * TEST_MAX_RANKS + (uint64_t)t->rank;

    for (int peer = 0; peer < t->size; peer++) {
        *op++ = (weft_p2p_op){WEFT_SEND, fixture_filled(&gpu, 3, 10 * t->rank + peer), peer};
        *op++ = (weft_p2p_op){WEFT_RECV, fixture_filled(&gpu, 3, -1), peer};
    }
    test_barrier(t, t->size);
    test_sleep(0.002 * (double)test_random(&seed, 5));
    CHECK_OK(weft_batch_send_recv(t->group, ops, (size_t)(op - ops), NULL));
    for (int peer = 0; peer < t->size; peer++)
        CHECK_EQ(fixture_read(&gpu, ops[2 * peer + 1].buffer), 10 * peer + t->rank);
    CHECK_OK(weft_stream_wait(gpu.stream, 0));
    fixture_close(&gpu);
}

int main(void)
{
    for (int ranks = 1; ranks <= fixture_take(4, 3); ranks++)
        RUN_ON_GPUS(a_batch_shifts_both_ways, ranks, .processes = true);
    RUN_ON_GPUS(single_calls_answer_a_batch, 2);
    RUN_ON_GPUS(a_pipeline_passes_a_value_on, 3);
    RUN_ON_GPUS(a_waiting_receive_holds_up_no_collective, 3);
    RUN_ON_GPUS(what_the_library_cannot_do_starts_nothing, 1);
    for (uint64_t i = 0; i < (uint64_t)fixture_take(4, 1); i++)
        RUN_ON_GPUS(a_mismatch_is_named_on_both_ranks, 2, .parameter = i);
    RUN_ON_GPUS(calls_that_needed_a_batch_time_out, 2);
    RUN_ON_MOCK(an_absent_peer_is_named_at_the_first_send, 2);
    for (uint64_t i = (uint64_t)fixture_take(0, 4); i < 6; i++)
        RUN_ON_GPUS(a_lone_send_connects_only_its_pair, 3, .parameter = i, .processes = true);
    RUN_ON_MOCK(a_group_that_never_sends_has_one_communicator, 3);
    RUN_ON_GPUS(a_batch_serves_its_peers_in_any_order, 3);

    RUN_ON_GPUS(a_batch_meets_single_calls_in_both_directions, 2);
    for (uint64_t seed = 0; seed < (uint64_t)fixture_take(3, 1); seed++)
        RUN_ON_GPUS(all_ranks_connect_at_once, fixture_take(4, 3), .parameter = seed);
    if (ON_NPU)
        return test_finish();

    /* In both of these a thread makes one launch at a time. */
    fixture_choose_library(false);
    RUN_ON_MOCK(a_batch_shifts_both_ways, 4);
    fixture_choose_library(true);
    setenv("NCCL_COMM_BLOCKING", "1", true);
    RUN_ON_GPUS(a_batch_shifts_both_ways, 3, .processes = true);
    return test_finish();
}
