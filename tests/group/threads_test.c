/* The threads that use one group at once: a rank's own, those that wait for handles, and weft's. */
#include "stream/work.h"
#include "support/harness.h"

#include <pthread.h>
#include <sched.h>

enum { THREADS = 3, ROUNDS = 500 };

typedef struct worker {
    weft_test *t;
    int number;
} worker;

static void run_threads(weft_test *t, void *(*run)(void *))
{
    pthread_t threads[THREADS];
    worker workers[THREADS];

    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){t, i};
        CHECK_EQ(pthread_create(&threads[i], NULL, run, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_join(threads[i], NULL), 0);
}

/* All threads' collectives are alike, so any two may pair. Each thread has a tag of its own. */
static void *reduce_and_exchange(void *context)
{
    const worker *self = context;
    weft_group *group = self->t->group;
    const int peer = 1 - self->t->rank;

    for (int32_t round = 0; round < ROUNDS; round++) {
        int32_t sum = 1 + self->t->rank, got = -1;
        const weft_p2p_op ops[] = {{WEFT_SEND, INT32(round), peer, self->number},
                                   {WEFT_RECV, INT32(got), peer, self->number}};
        weft_work *works[2];
        const bool is_async = round % THREADS == self->number;

        CHECK_OK(weft_all_reduce(group, INT32(sum), INT32(sum), WEFT_SUM, is_async ? works : NULL));
        CHECK_OK(weft_batch_send_recv(group, ops, 2, is_async ? works + 1 : NULL));
        for (int i = 0; is_async && i < 2; i++)
            test_complete(works[i]);
        CHECK_EQ(sum, 3);
        CHECK_EQ(got, round);
    }
    return NULL;
}

static void no_call_or_count_is_lost(weft_test *t)
{
    const size_t calls = (size_t)THREADS * ROUNDS;
    weft_counters counters = {.size = sizeof counters};

    run_threads(t, reduce_and_exchange);
    CHECK_OK(weft_group_counters(t->group, &counters));
    CHECK_EQ(counters.collectives, calls);
    CHECK_EQ(counters.exchanges, calls);
    CHECK_EQ(counters.bytes_sent, 2 * calls * sizeof(int32_t));
    CHECK_EQ(counters.bytes_received, 2 * calls * sizeof(int32_t));
}

/* Makes an asynchronous all-reduce whose sum is 3 on two ranks. */
static weft_work *start_sum(weft_test *t, int32_t *sum)
{
    weft_work *work;

    *sum = 1 + t->rank;
    CHECK_OK(weft_all_reduce(t->group, INT32(*sum), INT32(*sum), WEFT_SUM, &work));
    return work;
}

/* Each call doubles the result of the one before, and the ranks wait in opposite orders. */
static void a_waiter_keeps_the_order_of_calls(weft_test *t)
{
    enum { CALLS = 4 };

    for (int round = 0; round < ROUNDS; round++) {
        int32_t values[CALLS + 1] = {round};
        weft_work *works[CALLS];

        for (int i = 0; i < CALLS; i++)
            CHECK_OK(weft_all_reduce(t->group, INT32(values[i]), INT32(values[i + 1]), WEFT_SUM,
                                     &works[i]));
        for (int i = 0; i < CALLS; i++)
            test_complete(works[t->rank == round % 2 ? i : CALLS - 1 - i]);
        CHECK_EQ(values[CALLS], round << CALLS);
    }
}

/* The peer starts late, and rank 0 never waits, though its waits have run the earlier calls. */
static void a_call_ends_without_its_wait(weft_test *t)
{
    int32_t sum;

    for (int round = 0; round < ROUNDS; round++)
        test_complete(start_sum(t, &sum));
    if (t->rank == 1)
        test_await(&t->common->flags[0], 1);
    weft_work *work = start_sum(t, &sum);
    t->common->flags[0] = 1;
    while (!weft_work_done(work))
        test_sleep(0.001);
    CHECK_EQ(sum, 3);
    test_complete(work);
}

/* If the waiter had begun the call, the interrupt would break the group. */
static void a_wait_for_a_late_peer_can_be_interrupted(weft_test *t)
{
    int32_t sum;

    for (int attempt = 1; attempt <= 5; attempt++) {
        for (int round = 0; round < 50; round++)
            test_complete(start_sum(t, &sum));
        if (t->rank == 1)
            test_await(&t->common->flags[0], attempt);
        weft_work *work = start_sum(t, &sum);
        if (t->rank == 0) {
            weft_set_interrupt_check(test_always);
            CHECK_FAILS(weft_work_wait(work, 0), WEFT_ERR_INTERRUPTED, "the work goes on");
            weft_set_interrupt_check(NULL);
            t->common->flags[0] = attempt;
        }
        test_complete(work);
        CHECK_EQ(sum, 3);
    }
}

static void *complete(void *work)
{
    test_complete(work);
    return NULL;
}

static void a_group_may_be_destroyed_during_a_wait(weft_test *t)
{
    weft_group *whole = t->group;

    for (int round = 0; round < 20; round++) {
        int32_t sum, got = -1;
        weft_work *works[2];
        pthread_t threads[2];

        CHECK_OK(weft_group_split(whole, 0, 0, NULL, &t->group));
        works[0] = start_sum(t, &sum);
        CHECK_OK(weft_recv(t->group, INT32(got), 1 - t->rank, 0, &works[1]));
        for (int i = 0; i < 2; i++)
            CHECK_EQ(pthread_create(&threads[i], NULL, complete, weft_work_retain(works[i])), 0);
        CHECK_OK(weft_send(t->group, INT32(round), 1 - t->rank, 0, NULL));
        while (!weft_work_done(works[1]))
            sched_yield();
        weft_group_destroy(t->group);
        for (int i = 0; i < 2; i++) {
            CHECK_EQ(pthread_join(threads[i], NULL), 0);
            test_complete(works[i]);
        }
        CHECK_EQ(sum, 3);
        CHECK_EQ(got, round);
    }
    t->group = whole;
}

int main(void)
{
    RUN(a_waiter_keeps_the_order_of_calls, 2);
    RUN(a_call_ends_without_its_wait, 2);
    RUN(a_wait_for_a_late_peer_can_be_interrupted, 2, .processes = true);
    RUN(a_group_may_be_destroyed_during_a_wait, 2);
    RUN(no_call_or_count_is_lost, 2);
    return test_finish();
}
