/* Several threads of a rank that use one group at once. */
#include "support/harness.h"

#include <pthread.h>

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

int main(void)
{
    RUN(no_call_or_count_is_lost, 2);
    return test_finish();
}
