/* Sends and receives in a group across hosts, where ranks 0 and 1 share a host. */
#include "support/harness.h"

#include <stdlib.h>

/* A send of up to EAGER_BYTES completes before its receive, until CREDIT_BYTES are unmatched. */
enum { EAGER_BYTES = 256 << 10, CREDIT_BYTES = 4 << 20, ENVELOPE_BYTES = 64 };

static weft_buffer filled(size_t bytes, uint64_t seed)
{
    const weft_buffer buffer = {test_alloc(bytes), bytes, WEFT_UINT8, NULL};

    for (size_t i = 0; i < bytes; i += 61)
        ((uint8_t *)buffer.data)[i] = (uint8_t)weft_hash(seed, i);
    return buffer;
}

static void check_and_free(weft_buffer buffer, uint64_t seed)
{
    for (size_t i = 0; i < buffer.count; i += 61)
        CHECK(((uint8_t *)buffer.data)[i] == (uint8_t)weft_hash(seed, i));
    free(buffer.data);
}

static void send_filled(weft_test *t, size_t bytes, int peer, int tag, uint64_t seed)
{
    const weft_buffer data = filled(bytes, seed);

    CHECK_OK(weft_send(t->group, data, peer, tag, NULL));
    free(data.data);
}

static void receive_filled(weft_test *t, size_t bytes, int peer, int tag, uint64_t seed)
{
    const weft_buffer data = filled(bytes, ~seed);

    CHECK_OK(weft_recv(t->group, data, peer, tag, NULL));
    check_and_free(data, seed);
}

/* Rank 0 spends all its credits on each rank, itself included, while the others are outside weft.
 */
static void sends_complete_before_their_receives(weft_test *t)
{
    const size_t bytes = t->parameter;
    const int messages = (int)weft_min(CREDIT_BYTES / (bytes + ENVELOPE_BYTES), 3000);

    for (int i = 0; t->rank == 0 && i < messages * t->size; i++)
        send_filled(t, bytes, i / messages, i % messages, (uint64_t)i);
    test_barrier(t, t->size);
    for (int tag = 0; tag < messages; tag++)
        receive_filled(t, bytes, 0, tag, (uint64_t)t->rank * messages + tag);
}

static void a_sender_may_leave_before_its_receiver_starts(weft_test *t)
{
    for (int i = 0; t->rank == 0 && i < 8; i++)
        send_filled(t, EAGER_BYTES, 1 + i % 2, 0, (uint64_t)i);
    if (t->rank == 0) {
        weft_group_destroy(t->group);
        t->group = NULL;
    }
    test_barrier(t, t->size);
    for (int i = t->rank - 1; t->rank > 0 && i < 8; i += 2)
        receive_filled(t, EAGER_BYTES, 0, 0, (uint64_t)i);
}

/* The credits return, so this goes on for longer than they would last. */
static void both_ranks_send_first(weft_test *t)
{
    for (uint64_t i = 0; t->rank < 2 && i < 40; i++) {
        send_filled(t, EAGER_BYTES - i, 1 - t->rank, 0, i + (uint64_t)t->rank);
        receive_filled(t, EAGER_BYTES - i, 1 - t->rank, 0, i + 1 - (uint64_t)t->rank);
    }
}

static void a_larger_send_waits_for_its_receive(weft_test *t)
{
    const weft_buffer data = filled(EAGER_BYTES + 1, 1);
    weft_work *work = NULL;

    if (t->rank == 0)
        CHECK_OK(weft_send(t->group, data, 1, 0, &work));
    test_group_works(t->group);
    CHECK(!work || !weft_work_done(work));
    test_barrier(t, t->size);
    if (t->rank == 1)
        receive_filled(t, data.count, 0, 0, 1);
    if (work)
        test_complete(work);
    free(data.data);
}

static void a_larger_send_survives_its_sender(weft_test *t)
{
    enum { BYTES = 3 << 20 };

    if (t->rank == 1) {
        receive_filled(t, BYTES, 0, 0, 1);
        return;
    }
    send_filled(t, BYTES, 1, 0, 1);
    test_die(t);
}

static void a_wrong_receive_discards_every_frame(weft_test *t)
{
    const weft_buffer wrong = filled(EAGER_BYTES / 2, 9);
    weft_work *work = NULL;

    if (t->rank == 1)
        CHECK_OK(weft_recv(t->group, wrong, 0, 0, &work));
    test_barrier(t, t->size);
    for (uint64_t i = 0; t->rank == 0 && i < 3; i++)
        send_filled(t, EAGER_BYTES, 1, 0, i);
    test_barrier(t, t->size);
    if (t->rank == 1) { /* One message was expected, and the next is unexpected. */
        CHECK_FAILS(weft_work_wait(work, 0), WEFT_ERR_MISMATCH, "sent 262144 elements");
        weft_work_release(work);
        CHECK_FAILS(weft_recv(t->group, wrong, 0, 0, NULL), WEFT_ERR_MISMATCH,
                    "sent 262144 elements");
        receive_filled(t, EAGER_BYTES, 0, 0, 2);
    }
    check_and_free(wrong, 9);
}

/* Each sender's messages arrive in order, whether their receives are posted before or after them.
 */
static void receives_from_any_rank_mix_local_and_remote_senders(weft_test *t)
{
    enum { MESSAGES = 24, AT_ONCE = 3 };
    const size_t bytes = t->parameter;
    uint64_t next[TEST_MAX_RANKS] = {0};

    for (uint64_t i = 0; t->rank > 0 && i < MESSAGES; i++)
        send_filled(t, bytes, 0, 5, 100 * (uint64_t)t->rank + i);
    for (int i = 0; t->rank == 0 && i < MESSAGES * (t->size - 1); i += AT_ONCE) {
        weft_buffer buffers[AT_ONCE];
        weft_work *works[AT_ONCE];
        for (int j = 0; j < AT_ONCE; j++) {
            buffers[j] = filled(bytes, 0);
            CHECK_OK(weft_recv(t->group, buffers[j], WEFT_ANY_RANK, 5, &works[j]));
        }
        for (int j = 0; j < AT_ONCE; j++) {
            CHECK_OK(weft_work_wait(works[j], 0));
            const int sender = weft_work_sender(works[j]);
            check_and_free(buffers[j], 100 * (uint64_t)sender + next[sender]++);
            weft_work_release(works[j]);
        }
    }
    test_group_works(t->group);
}

/* A busy rank keeps rank 0's backlog from emptying. Rank 2's one message must not wait for that. */
static void a_busy_sender_does_not_starve_a_local_one(weft_test *t)
{
    enum { BACKLOG = 8, ROUNDS = 50 };
    const int busy = (int)t->parameter;
    atomic_int *sent = &t->common->flags[0], *received = &t->common->flags[1];
    int32_t sender = t->rank;

    if (t->rank == 2)
        CHECK_OK(weft_send(t->group, INT32(sender), 0, 0, NULL));
    test_barrier(t, t->size);
    for (; t->rank == busy && *sent < ROUNDS; ++*sent) {
        test_await(received, *sent - BACKLOG);
        CHECK_OK(weft_send(t->group, INT32(sender), 0, 0, NULL));
    }
    for (; t->rank == 0 && *received <= ROUNDS; ++*received) {
        test_await(sent, (int)weft_min((size_t)*received + BACKLOG, ROUNDS));
        if (*received == 0) /* lets the progress thread take in a remote rank's backlog */
            test_sleep(0.05);
        CHECK_OK(weft_recv(t->group, INT32(sender), WEFT_ANY_RANK, 0, NULL));
        CHECK(sender == busy || *received <= 2 * BACKLOG);
    }
}

/* Rank 1 was alive at the first send, a moment before. */
static void a_send_to_a_rank_known_to_be_dead_fails(weft_test *t)
{
    int32_t value = 0;

    if (t->rank < 2)
        CHECK_OK(
            (t->rank == 0 ? weft_send : weft_recv)(t->group, INT32(value), 1 - t->rank, 0, NULL));
    test_barrier(t, t->size);
    if (t->rank == 1)
        test_die(t);
    while (!weft_group_is_gone(t->group, 1))
        test_sleep(0.001);
    if (t->rank == 0)
        CHECK_FAILS(weft_send(t->group, INT32(value), 1, 0, NULL), WEFT_ERR_PEER_LOST,
                    "rank 1 died");
}

int main(void)
{
    static const size_t sizes[] = {200, (32 << 10) + 1, EAGER_BYTES, 3 * (size_t)EAGER_BYTES};

    for (size_t i = 0; i < WEFT_COUNT_OF(sizes); i++) {
        if (sizes[i] <= EAGER_BYTES)
            RUN(sends_complete_before_their_receives, 3, .parameter = sizes[i], .hosts = "001");
        RUN(receives_from_any_rank_mix_local_and_remote_senders, 5, .parameter = sizes[i],
            .hosts = "00101");
    }
    RUN(a_sender_may_leave_before_its_receiver_starts, 3, .hosts = "001");
    RUN(both_ranks_send_first, 3, .hosts = "001");
    RUN(a_larger_send_waits_for_its_receive, 3, .hosts = "001");
    RUN(a_larger_send_survives_its_sender, 2, .hosts = "01", .processes = true);
    RUN(a_wrong_receive_discards_every_frame, 3, .hosts = "001");
    RUN(a_busy_sender_does_not_starve_a_local_one, 4, .parameter = 1, .hosts = "0001");
    RUN(a_busy_sender_does_not_starve_a_local_one, 4, .parameter = 3, .hosts = "0001");
    RUN(a_send_to_a_rank_known_to_be_dead_fails, 3, .hosts = "001", .processes = true);
    return test_finish();
}
