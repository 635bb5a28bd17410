#include "support/harness.h"

#include <stdlib.h>
#include <string.h>

/* On one host: the largest eager message, and a FIFO's ring. */
enum { EAGER_BYTES = 32 << 10, RING_BYTES = 256 << 10, LARGE = 3 * RING_BYTES + 7 };

static weft_buffer empty(size_t bytes)
{
    return (weft_buffer){test_alloc(bytes), bytes, WEFT_UINT8, NULL};
}

static weft_buffer filled(size_t bytes, uint64_t seed)
{
    const weft_buffer buffer = empty(bytes);
    for (size_t i = 0; i < bytes; i++)
        ((uint8_t *)buffer.data)[i] = (uint8_t)weft_hash(seed, i);
    return buffer;
}

static void check_and_free(weft_buffer buffer, uint64_t seed)
{
    for (size_t i = 0; i < buffer.count; i++)
        CHECK(((uint8_t *)buffer.data)[i] == (uint8_t)weft_hash(seed, i));
    free(buffer.data);
}

static void ring_at_every_threshold(weft_test *t)
{
    static const size_t thresholds[] = {1,          32,   EAGER_BYTES, 2 * (size_t)EAGER_BYTES,
                                        RING_BYTES, LARGE};
    const int next = (t->rank + 1) % t->size, previous = (t->rank + t->size - 1) % t->size;

    for (size_t i = 0; i < 3 * WEFT_COUNT_OF(thresholds); i++) {
        for (int manner = 0; manner < 3; manner++) {
            const size_t bytes = thresholds[i / 3] + i % 3 - 1;
            const weft_p2p_op ops[] = {{WEFT_SEND, filled(bytes, i + (size_t)t->rank), next, -5},
                                       {WEFT_RECV, empty(bytes), previous, -5}};
            weft_work *work = NULL;

            /* Batches and single calls match each other. */
            if ((manner + t->rank) % 3 < 2) {
                CHECK_OK(weft_batch_send_recv(t->group, ops, 2,
                                              (manner + t->rank) % 3 == 1 ? &work : NULL));
            } else {
                CHECK_OK(weft_send(t->group, ops[0].buffer, next, -5, &work));
                CHECK_OK(weft_recv(t->group, ops[1].buffer, previous, -5, NULL));
            }
            if (work)
                test_complete(work);
            check_and_free(ops[0].buffer, i + (size_t)t->rank);
            check_and_free(ops[1].buffer, i + (size_t)previous);
        }
    }
}

/* All sends first, three to each peer and to itself, in a batch longer than the stack's. */
static void batches_cannot_deadlock(weft_test *t)
{
    static const size_t sizes[] = {LARGE, 5, EAGER_BYTES + 1};
    const size_t half = 3 * (size_t)t->size;
    weft_p2p_op ops[2 * 3 * TEST_MAX_RANKS] = {0};

    for (size_t i = 0; i < half; i++) {
        ops[i] = (weft_p2p_op){WEFT_SEND, filled(sizes[i % 3], 100 * (size_t)t->rank + i),
                               (int)i / 3, 0};
        ops[half + i] = (weft_p2p_op){WEFT_RECV, empty(sizes[i % 3]), (int)i / 3, 0};
    }
    CHECK_OK(weft_batch_send_recv(t->group, ops, 2 * half, NULL));
    for (size_t i = 0; i < half; i++) {
        free(ops[i].buffer.data);
        check_and_free(ops[half + i].buffer, 100 * (i / 3) + 3 * (size_t)t->rank + i % 3);
    }
    CHECK_OK(weft_batch_send_recv(t->group, NULL, 0, NULL));
}

/* More unexpected bytes than a sender has credits for, large messages among them, received in
 * reverse. */
static void unmatched_messages_hold_up_nothing(weft_test *t)
{
    enum { MESSAGES = 400 };
    weft_buffer buffers[MESSAGES];
    weft_work *works[MESSAGES];

    for (int tag = 0; tag < MESSAGES; tag++) {
        const size_t bytes = tag % 100 == 0 ? LARGE : 16000;
        buffers[tag] = t->rank == 0 ? filled(bytes, (uint64_t)tag) : empty(bytes);
        if (t->rank == 0)
            CHECK_OK(weft_send(t->group, buffers[tag], 1, tag, &works[tag]));
    }
    test_group_works(t->group);
    for (int tag = MESSAGES - 1; tag >= 0; tag--) {
        if (t->rank == 0)
            test_complete(works[tag]);
        else
            CHECK_OK(weft_recv(t->group, buffers[tag], 0, tag, NULL));
        check_and_free(buffers[tag], (uint64_t)tag);
    }
}

static void receive_from_any_rank(weft_test *t)
{
    const size_t bytes = t->parameter;
    int seen = 0;

    if (t->rank != 0) {
        const weft_buffer data = filled(bytes, (uint64_t)t->rank);
        CHECK_OK(weft_send(t->group, data, 0, 7, NULL));
        free(data.data);
        return;
    }
    for (int i = 1; i < t->size; i++) {
        const weft_buffer data = empty(bytes);
        weft_work *work;
        CHECK_OK(weft_recv(t->group, data, WEFT_ANY_RANK, 7, &work));
        CHECK_OK(weft_work_wait(work, 0));
        CHECK(weft_work_sender(work) > 0);
        seen |= 1 << weft_work_sender(work);
        check_and_free(data, (uint64_t)weft_work_sender(work));
        weft_work_release(work);
    }
    CHECK_EQ(seen, (1 << t->size) - 2);
    /* Only now, with no sender left, does it fail. */
    CHECK_FAILS(weft_recv(t->group, INT32(seen), WEFT_ANY_RANK, 7, NULL), WEFT_ERR_PEER_LOST,
                "a receive from any rank with tag 7");
}

/* The sender does not even poll. */
static void transfers_advance_by_themselves(weft_test *t)
{
    const weft_buffer data = t->rank == 0 ? filled(LARGE, 1) : empty(LARGE);
    weft_work *work;

    CHECK_OK((t->rank == 0 ? weft_send : weft_recv)(t->group, data, 1 - t->rank, 0, &work));
    while (t->rank == 1 && !weft_work_done(work))
        test_sleep(0.001);
    t->common->flags[0] += t->rank;
    test_await(&t->common->flags[0], 1);
    test_complete(work);
    check_and_free(data, 1);
}

static void a_receive_that_differs_fails(weft_test *t)
{
    static const struct {
        size_t sent, expected;
        weft_dtype dtype;
        const char *message;
    } cases[] = {
        {8, 4, WEFT_UINT8,
         "recv: rank 0 sent 8 elements of uint8 with tag 3, but the receive is for 4 of uint8"},
        {4, 8, WEFT_UINT8, "sent 4 elements"},
        {8, 8, WEFT_INT8, "is for 8 of int8"},
        {LARGE, 4, WEFT_UINT8, "sent 786439 elements"},
        {0, LARGE, WEFT_UINT8, "sent 0 elements"},
    };
    int32_t value = t->rank == 0 ? 42 : 0;

    for (size_t i = 0; i < WEFT_COUNT_OF(cases); i++) {
        weft_buffer data =
            filled(t->rank == 0 ? cases[i].sent : cases[i].expected, (uint64_t)t->rank);
        data.dtype = t->rank == 0 ? WEFT_UINT8 : cases[i].dtype;
        if (t->rank == 0)
            CHECK_OK(weft_send(t->group, data, 1, 3, NULL));
        else
            CHECK_FAILS(weft_recv(t->group, data, 0, 3, NULL), WEFT_ERR_MISMATCH, cases[i].message);
        check_and_free(data, (uint64_t)t->rank);
    }
    CHECK_OK((t->rank == 0 ? weft_send : weft_recv)(t->group, INT32(value), 1 - t->rank, 3, NULL));
    CHECK_EQ(value, 42);
    test_group_works(t->group);
}

static void a_bad_batch_starts_nothing(weft_test *t)
{
    int32_t stale = -1, fresh = 7, got = 0;
    const weft_p2p_op bad_peer[] = {{WEFT_SEND, INT32(stale), 0, 0},
                                    {WEFT_RECV, INT32(got), -1, 0}};
    const weft_p2p_op shared[] = {{WEFT_RECV, INT32(got), 0, 1},
                                  {WEFT_SEND, INT32(stale), 0, 0},
                                  {WEFT_SEND, INT32(got), 0, 0}};
    const weft_p2p_op good[] = {{WEFT_RECV, INT32(got), 0, 0}, {WEFT_SEND, INT32(fresh), 0, 0}};
    const weft_p2p_op to_itself[] = {{WEFT_RECV, INT32(got), 0, 0}, {WEFT_SEND, INT32(got), 0, 0}};

    CHECK_FAILS(weft_batch_send_recv(t->group, bad_peer, 2, NULL), WEFT_ERR_INVALID,
                "ops[1]: peer is -1, but must be from 0 to 0");
    CHECK_FAILS(weft_batch_send_recv(t->group, shared, 3, NULL), WEFT_ERR_INVALID,
                "ops[0] and ops[2] overlap");
    CHECK_FAILS(weft_send(t->group, INT32(stale), WEFT_ANY_RANK, 0, NULL), WEFT_ERR_INVALID,
                "a send needs one rank");
    CHECK_OK(weft_batch_send_recv(t->group, good, 2, NULL));
    CHECK_OK(weft_batch_send_recv(t->group, to_itself, 2, NULL));
    CHECK_EQ(got, 7);
}

static void unfinished_transfers_have_a_limit(weft_test *t)
{
    const weft_buffer nothing = {NULL, 0, WEFT_BYTES, NULL};
    weft_p2p_op *ops = test_alloc(WEFT_MAX_TRANSFERS * sizeof *ops);
    weft_work *work;

    for (size_t i = 0; i < WEFT_MAX_TRANSFERS; i++)
        ops[i] = (weft_p2p_op){t->rank == 0 ? WEFT_RECV : WEFT_SEND, nothing, 1 - t->rank, 0};
    if (t->rank == 0) {
        CHECK_OK(weft_batch_send_recv(t->group, ops, WEFT_MAX_TRANSFERS, &work));
        CHECK_FAILS(weft_recv(t->group, nothing, 1, 1, NULL), WEFT_ERR_RESOURCE,
                    "pass the limit of 65536");
    }
    test_group_works(t->group);
    if (t->rank == 1)
        CHECK_OK(weft_batch_send_recv(t->group, ops, WEFT_MAX_TRANSFERS, &work));
    test_complete(work);
    free(ops);
}

int main(void)
{
    static const int sizes[] = {1, 2, 3, 4, 5, 8};

    for (size_t i = 0; i < WEFT_COUNT_OF(sizes); i++) {
        if (test_over_network() ? !test_takes_size(sizes[i]) : TEST_SANITIZED && sizes[i] > 3)
            continue;
        RUN(ring_at_every_threshold, sizes[i]);
        RUN(batches_cannot_deadlock, sizes[i]);
    }
    RUN(unmatched_messages_hold_up_nothing, 2);
    RUN(receive_from_any_rank, 4, .parameter = 10);
    RUN(receive_from_any_rank, 4, .parameter = LARGE);
    RUN(transfers_advance_by_themselves, 2);
    RUN(a_receive_that_differs_fails, 2);
    RUN(a_bad_batch_starts_nothing, 1);
    RUN(unfinished_transfers_have_a_limit, 2);
    return test_finish();
}
