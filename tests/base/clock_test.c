/* Timeouts leave out the time while the process is suspended, and no other time. */
#include "support/store.h"
#include "support/suspension.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { TIMEOUT_MS = 600 };
static const double timeout = TIMEOUT_MS / 1000.0, suspension = 0.7;

/* Those before IN_SUBSET have a group of their own, since a timeout breaks it. */
typedef enum waiting {
    IN_COLLECTIVE,
    IN_QUEUED_COLLECTIVE,
    IN_RECV,
    IN_QUEUED_RECV,
    IN_HANDLE,
    IN_STREAM,
    IN_SUBSET,
    IN_START_UP,
    IN_STORE,
    WAITINGS
} waiting;

typedef struct waiter {
    weft_test *t;
    waiting where;
    weft_group *group;
    pthread_t thread;
} waiter;

static weft_status wait_for_held_stream(const waiter *self)
{
    weft_stream *stream;
    weft_work *work;

    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &stream));
    CHECK_OK(weft_stream_run(stream, test_hold, &self->t->common->flags[1], NULL));
    CHECK_OK(weft_stream_record(stream, &work));
    const weft_status status = self->where == IN_HANDLE ? weft_work_wait(work, TIMEOUT_MS)
                                                        : weft_stream_wait(stream, TIMEOUT_MS);
    weft_work_release(work);
    weft_stream_release(stream);
    return status;
}

static weft_status start_alone(const waiter *self)
{
    const weft_store store = test_store_create();
    weft_group_options options = self->t->options;
    weft_group *group;

    options.timeout_ms = TIMEOUT_MS;
    options.rank = 1;
    options.store = self->where == IN_START_UP ? &store : NULL;
    const weft_status status =
        self->where == IN_SUBSET
            ? weft_group_subset(self->group, (int[]){0, 1}, 2, &options, &group)
            : weft_group_create(&options, &group);
    test_store_destroy(store);
    return status;
}

static weft_status wait_in_vain(const waiter *self)
{
    const bool is_queued = self->where == IN_QUEUED_COLLECTIVE || self->where == IN_QUEUED_RECV;
    weft_work *work = NULL, **wanted = is_queued ? &work : NULL;
    int32_t value;

    if (self->where >= IN_SUBSET)
        return start_alone(self);
    if (self->where >= IN_HANDLE)
        return wait_for_held_stream(self);
    weft_set_thread_timeout(TIMEOUT_MS);
    weft_status status = self->where < IN_RECV ? weft_barrier(self->group, wanted)
                                               : weft_recv(self->group, INT32(value), 1, 0, wanted);
    CHECK_EQ(weft_set_thread_timeout(0), TIMEOUT_MS);
    if (work)
        status = weft_work_wait(work, 0);
    weft_work_release(work);
    return status;
}

static void *run_waiter(void *context)
{
    const waiter *self = context;
    const double start = test_seconds();

    self->t->common->flags[0]++;
    CHECK_EQ(wait_in_vain(self), WEFT_ERR_TIMEOUT);
    test_check_waited(self->t, start, timeout, suspension);
    return NULL;
}

/* Rank 0 waits in every way at once, for rank 1, which only suspends it. */
static void a_suspension_does_not_count(weft_test *t)
{
    waiter waiters[WAITINGS];

    /* Port 1 of loopback, where no store answers. */
    setenv("WEFT_STORE", "tcp://127.0.0.1:1", true);
    for (waiting where = 0; where < WAITINGS; where++) {
        waiters[where] = (waiter){t, where, t->group};
        if (where < IN_HANDLE)
            CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &waiters[where].group));
    }
    for (waiting where = 0; t->rank == 0 && where < WAITINGS; where++)
        CHECK_EQ(pthread_create(&waiters[where].thread, NULL, run_waiter, &waiters[where]), 0);
    for (waiting where = 0; t->rank == 0 && where < WAITINGS; where++)
        pthread_join(waiters[where].thread, NULL);
    if (t->rank == 1) {
        test_await(&t->common->flags[0], WAITINGS);
        test_sleep(0.06);
        test_suspend(t, 0, suspension);
    }
    test_barrier(t, 2);
    t->common->flags[1] = 1;
    test_group_works(t->group);
    for (waiting where = 0; where < IN_HANDLE; where++)
        weft_group_destroy(waiters[where].group);
}

/* Rank 1 lets rank 0 run for moments only. */
static void a_starved_rank_still_times_out(weft_test *t)
{
    test_barrier(t, 2);
    if (t->rank == 0) {
        CHECK_OK(weft_group_set_timeout(t->group, 300));
        CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "rank 0 timed out");
        t->common->flags[0] = 1;
    }
    for (; t->rank == 1 && !t->common->flags[0]; test_sleep(0.005))
        test_suspend(t, 0, 0.15);
    test_barrier(t, 2);
}

static int slow_calls;

static bool check_slowly(void)
{
    slow_calls++;
    test_sleep(2 * timeout);
    return false;
}

/* The store's lookups of other hosts are slow, from the first one during the rank's wait. */
static weft_status agree_slowly(void *context, const char *key, char *value, size_t capacity)
{
    const weft_store *store = context;
    static int looks;

    if (!*value && strcmp(key, "weft-more-hosts") == 0 && looks++ > 0)
        check_slowly();
    return store->agree(store->context, key, value, capacity);
}

/* Rank 0 has a slow interrupt check and rank 1 a slow store. If each call counted as a suspension,
 * it would take four of them to use up the timeout. */
static void slow_code_of_the_callers_counts(weft_test *t)
{
    if (t->rank == 0) {
        weft_set_interrupt_check(check_slowly);
        CHECK_OK(weft_group_set_timeout(t->group, TIMEOUT_MS));
        CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "rank 0 timed out");
        weft_set_interrupt_check(NULL);
    } else {
        weft_store store = test_store_create();
        weft_group_options options = t->options;
        weft_group *group;
        options.timeout_ms = TIMEOUT_MS;
        options.store = &(weft_store){agree_slowly, &store};
        CHECK_FAILS(weft_group_create(&options, &group), WEFT_ERR_TIMEOUT, "start-up");
        test_store_destroy(store);
    }
    CHECK(slow_calls == 1 || slow_calls == 2);
    test_barrier(t, 2);
    weft_group_destroy(t->group);
    t->group = NULL;
    test_await_no_threads();
}

int main(void)
{
    RUN(a_suspension_does_not_count, 2, .processes = true);
    RUN(a_starved_rank_still_times_out, 2, .processes = true);
    RUN(slow_code_of_the_callers_counts, 2, .processes = true);
    return test_finish();
}
