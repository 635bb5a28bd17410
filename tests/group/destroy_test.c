/* Leaving a group in good order: nothing is lost, and nobody waits for what cannot come. */
#include "support/harness.h"
#include "support/suspension.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 1 << 20, EAGER_BYTES = 256 << 10 };

typedef enum leaving { DESTROYS, FINALIZES, EXITS, LEAVINGS } leaving;

static weft_buffer large_buffer(int32_t first)
{
    int32_t *data = test_alloc(LARGE * sizeof *data);

    for (int32_t i = 0; i < LARGE; i++)
        data[i] = first + i;
    return (weft_buffer){data, LARGE, WEFT_INT32, NULL};
}

static void check_and_free(weft_buffer buffer, int32_t first)
{
    for (int32_t i = 0; i < LARGE; i++)
        CHECK(((int32_t *)buffer.data)[i] == first + i);
    free(buffer.data);
}

static void leave(weft_test *t, leaving how)
{
    t->common->flags[0] = 1;
    if (how == EXITS)
        exit(EXIT_SUCCESS);
    if (how == FINALIZES)
        CHECK_OK(weft_group_finalize(t->group, 0));
    weft_group_destroy(t->group);
    t->group = NULL;
}

/* Rank 0 has usually begun to wait by then, and has told the others so. */
static void await_leaving(weft_test *t)
{
    test_await(&t->common->flags[0], 1);
    test_sleep(test_over_network() ? 0.5 : 0.15);
}

static void pending_work_ends_first(weft_test *t)
{
    static weft_buffer message; /* which an exit leaves reachable */
    static int32_t sums[TEST_MAX_RANKS], unused;
    int32_t *sum = &sums[t->rank];
    weft_work *works[4];

    *sum = t->rank + 1;
    if (t->rank > 0) {
        const weft_buffer received = large_buffer(0);
        await_leaving(t);
        for (int i = 0; i < 2; i++)
            CHECK_OK(weft_all_reduce(t->group, INT32(*sum), INT32(*sum), WEFT_SUM, NULL));
        await_leaving(t);
        CHECK_OK(weft_recv(t->group, received, 0, t->rank, NULL));
        check_and_free(received, 7);
        CHECK_EQ(*sum, 18);
        return;
    }
    message = large_buffer(7);
    for (int i = 0; i < 2; i++) {
        CHECK_OK(weft_all_reduce(t->group, INT32(*sum), INT32(*sum), WEFT_SUM, &works[i]));
        weft_work_release(works[i]);
        CHECK_OK(weft_send(t->group, message, i + 1, i + 1, &works[i]));
        weft_work_release(works[i]);
    }
    CHECK_OK(weft_recv(t->group, INT32(unused), 0, 0, &works[0]));
    leave(t, (leaving)t->parameter);
    CHECK_EQ(*sum, 18);
    CHECK_FAILS(weft_work_wait(works[0], 0), WEFT_ERR_ABORTED, "destroyed");
    weft_work_release(works[0]);
    free(message.data);
}

static void an_exchange_needs_no_wait(weft_test *t)
{
    const weft_buffer sent = large_buffer(t->rank), received = large_buffer(-1);
    const weft_p2p_op ops[] = {{WEFT_SEND, sent, 1 - t->rank}, {WEFT_RECV, received, 1 - t->rank}};
    weft_work *work;

    if (t->rank == 1)
        await_leaving(t);
    CHECK_OK(weft_batch_send_recv(t->group, ops, 2, &work));
    leave(t, FINALIZES);
    test_complete(work);
    check_and_free(received, 1 - t->rank);
    free(sent.data);
}

/* Process 2 only continues rank 1, well after rank 0 has begun to leave. */
static void a_stopped_receiver_gets_everything(weft_test *t)
{
    const size_t bytes = test_over_network() ? EAGER_BYTES : 1024;
    static char data[EAGER_BYTES];
    enum { MESSAGES = 6 };

    t->options.ranks = 2;
    if (t->rank == 2) {
        test_await(&t->common->flags[0], 1);
        test_sleep(1.2);
        kill(t->common->pids[1], SIGCONT);
        return;
    }
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_barrier(t, 2);
    if (t->rank == 0) {
        test_stop(t, 1);
        t->common->flags[0] = 1;
    }
    for (int tag = 0; tag < MESSAGES; tag++) {
        const weft_buffer buffer = {memset(data, t->rank ? -1 : tag, bytes), bytes, WEFT_BYTES};
        CHECK_OK((t->rank ? weft_recv : weft_send)(t->group, buffer, 1 - t->rank, tag, NULL));
        CHECK(data[0] == tag && data[bytes - 1] == tag);
    }
    if (t->rank == 0)
        leave(t, (leaving)t->parameter);
}

static void a_delivery_that_times_out_is_reported(weft_test *t)
{
    int32_t value = 0;

    test_barrier(t, 2);
    if (t->rank == 1) {
        test_await(&t->common->finished, 1);
        return;
    }
    test_stop(t, 1);
    CHECK_OK(weft_send(t->group, INT32(value), 1, 0, NULL));
    CHECK_OK(weft_group_set_timeout(t->group, 200));
    CHECK_FAILS(weft_group_finalize(t->group, 0), WEFT_ERR_TIMEOUT,
                "rank 0 timed out after 0.2 s, waiting for rank 1 to take its last messages");
    kill(t->common->pids[1], SIGCONT);
}

typedef enum obstacle { BARRIER, RECEIVE, SEND, CLOSING_SEND, DEATH, OBSTACLES } obstacle;

/* Rank 1 will never receive, so neither may wait for the timeout. */
static void a_peer_that_cannot_receive_ends_the_wait(weft_test *t)
{
    const weft_buffer large = large_buffer(0);
    const obstacle how = (obstacle)t->parameter;
    weft_work *work = NULL;

    test_barrier(t, 2);
    t->common->when = test_seconds();
    if (t->rank == 0) {
        CHECK_OK(weft_send(t->group, large, 1, 0, &work));
        t->common->flags[0] = 1;
        CHECK_FAILS(weft_group_finalize(t->group, 0), WEFT_ERR_PEER_LOST, "needed it in");
    } else {
        test_await(&t->common->flags[0], 1);
        if (how == DEATH)
            test_die(t);
        if (how == CLOSING_SEND)
            CHECK_OK(weft_send(t->group, large, 0, 5, &work));
        CHECK_FAILS(how == BARRIER   ? weft_barrier(t->group, NULL)
                    : how == RECEIVE ? weft_recv(t->group, large, 0, 5, NULL)
                    : how == SEND    ? weft_send(t->group, large, 0, 5, NULL)
                                     : weft_group_finalize(t->group, 0),
                    WEFT_ERR_PEER_LOST, "destroyed its group, but rank");
    }
    CHECK(test_is_within(t, 2));
    weft_work_release(work);
    free(large.data);
}

typedef enum haste { ABORTS, HAS_A_LIMIT, FAILS, HASTES } haste;

static void a_rank_may_leave_at_once(weft_test *t)
{
    weft_work *work;

    test_barrier(t, 2);
    t->common->when = test_seconds();
    if (t->rank == 1) {
        while (!weft_group_is_gone(t->group, 0))
            test_sleep(0.001);
        CHECK(test_is_within(t, 2));
        return;
    }
    CHECK_OK(weft_barrier(t->group, &work));
    weft_work_release(work);
    if (t->parameter == ABORTS)
        weft_group_abort(t->group, NULL);
    else if (t->parameter == HAS_A_LIMIT)
        CHECK_FAILS(weft_group_finalize(t->group, 10), WEFT_ERR_TIMEOUT, "timed out");
    else
        test_exit_with_failure(t);
}

static void a_failure_of_pending_work_is_returned(weft_test *t)
{
    int32_t value = 0;
    weft_work *work;

    if (t->rank == 1) {
        await_leaving(t);
        CHECK_EQ(weft_barrier(t->group, NULL), WEFT_ERR_MISMATCH);
        return;
    }
    CHECK_OK(weft_broadcast(t->group, INT32(value), 0, &work));
    t->common->flags[0] = 1;
    /* On a busy machine the call may have failed before. */
    const weft_status status = weft_group_finalize(t->group, 0);
    if (status != WEFT_OK || test_is_full())
        CHECK_FAILS(status, WEFT_ERR_MISMATCH, "the ranks differ in operation");
    CHECK_EQ(weft_work_wait(work, 0), WEFT_ERR_MISMATCH);
    weft_work_release(work);
}

/* ---- Receives that stay posted */

static void a_receive_is_timed_only_while_it_is_awaited(weft_test *t)
{
    int32_t value = t->rank;
    weft_work *works[2];

    if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        CHECK_OK(weft_send(t->group, INT32(value), 0, 0, NULL));
        test_await(&t->common->finished, 1);
        return;
    }
    const uint64_t timeout_ms = test_short_timeout(250);
    CHECK_OK(weft_group_set_timeout(t->group, timeout_ms));
    CHECK_OK(weft_recv(t->group, INT32(value), WEFT_ANY_RANK, 0, &works[0]));
    CHECK_OK(weft_recv(t->group, (weft_buffer){NULL, 0, WEFT_BYTES}, 1, 1, &works[1]));
    test_sleep(1.5 * (double)timeout_ms / 1000);
    for (int poll = 0; poll < 5; poll++)
        CHECK_FAILS(weft_work_wait(works[0], timeout_ms / 3), WEFT_ERR_TIMEOUT, "the work goes on");
    t->common->flags[0] = 1;
    test_complete(works[0]);
    CHECK_EQ(value, 1);
    CHECK_FAILS(weft_work_wait(works[1], 0), WEFT_ERR_TIMEOUT, "a receive with tag 1");
    weft_work_release(works[1]);
}

static void a_receive_whose_sender_leaves_fails_alone(weft_test *t)
{
    int32_t value = t->rank;
    weft_work *work;

    if (t->rank == 0) {
        CHECK_OK(weft_recv(t->group, INT32(value), 2, 0, &work));
        while (!weft_work_done(work))
            test_sleep(0.001);
        CHECK_FAILS(weft_work_wait(work, 0), WEFT_ERR_PEER_LOST, "rank 2 ");
        weft_work_release(work);
        t->common->flags[0] = 1;
        CHECK_OK(weft_recv(t->group, INT32(value), 1, 0, NULL));
        CHECK_EQ(value, 1);
    } else if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        CHECK_OK(weft_send(t->group, INT32(value), 0, 0, NULL));
    }
}

int main(void)
{
    for (uint64_t how = 0; how < LEAVINGS; how++) {
        RUN(pending_work_ends_first, 3, .parameter = how, .processes = how == EXITS);
        RUN(a_stopped_receiver_gets_everything, 3, .parameter = how, .processes = true,
            .no_group = true, .full = how == FINALIZES || !test_over_network());
    }
    RUN(an_exchange_needs_no_wait, 2);
    if (test_over_network())
        RUN(a_delivery_that_times_out_is_reported, 2, .processes = true);
    for (uint64_t how = 0; how < OBSTACLES; how++)
        RUN(a_peer_that_cannot_receive_ends_the_wait, 2, .parameter = how,
            .processes = how == DEATH);
    for (uint64_t how = 0; how < HASTES; how++)
        RUN(a_rank_may_leave_at_once, 2, .parameter = how, .processes = how == FAILS);
    RUN(a_failure_of_pending_work_is_returned, 2);
    RUN(a_receive_is_timed_only_while_it_is_awaited, 2);
    RUN(a_receive_whose_sender_leaves_fails_alone, 3);
    return test_finish();
}
