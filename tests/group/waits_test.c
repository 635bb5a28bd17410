/* Waits for work that is held up: they end at a timeout or an abort, or at once if deadlocked. */
#include "support/harness.h"

enum { SHORT_MS = 200, UNTOUCHED = 7 };

static weft_stream *new_stream(void)
{
    weft_stream *stream;
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &stream));
    return stream;
}

static weft_stream *stream_of(weft_group *group, bool p2p)
{
    weft_stream *stream;
    CHECK_OK(
        (p2p ? weft_group_p2p_stream : weft_group_collective_stream)(group, WEFT_HOST, &stream));
    return stream;
}

/* It counts 1 when it starts and 3 when it ends, and the test counts 2 to let it end. */
static weft_status hold(void *stage)
{
    *(atomic_int *)stage += 1;
    test_await(stage, 2);
    *(atomic_int *)stage += 1;
    return WEFT_OK;
}

static void start_holding(weft_stream *stream, atomic_int *stage, weft_work **work)
{
    CHECK_OK(weft_stream_run(stream, hold, stage, work));
    test_await(stage, 1);
}

static void stop_holding(atomic_int *stage)
{
    *stage += 1;
    test_await(stage, 3);
}

static void keep_status(void *status, weft_status outcome, const char *message)
{
    (void)message;
    *(atomic_int *)status = outcome;
}

/* The parameter's bits: a receive instead of a collective, and an abort instead of the timeout. */
static void calls_behind_a_function_fail_and_leave_their_buffers(weft_test *t)
{
    const bool p2p = t->parameter & 1, aborts = t->parameter & 2;
    const weft_status cause = aborts ? WEFT_ERR_ABORTED : WEFT_ERR_TIMEOUT;
    const char *words = aborts ? "enough" : "0.2 s, queued behind a function";
    weft_stream *stream = stream_of(t->group, p2p), *follower = new_stream();
    atomic_int stage = 0, reported = WEFT_OK;
    int32_t value = UNTOUCHED;
    weft_work *work;

    if (t->rank == 1) { /* its part is there to be taken */
        value = 1;
        CHECK_OK(p2p ? weft_send(t->group, INT32(value), 0, 0, &work)
                     : weft_broadcast(t->group, INT32(value), 1, &work));
        test_barrier(t, 2);
        test_await(&t->common->flags[0], 1);
        if (aborts)
            weft_group_abort(t->group, "enough");
        CHECK_FAILS(weft_barrier(t->group, NULL), cause, words);
        weft_work_wait(work, 0);
        weft_work_release(work);
        weft_stream_release(follower);
        return;
    }
    test_barrier(t, 2);
    start_holding(stream, &stage, NULL);
    CHECK_OK(weft_group_set_timeout(t->group, aborts ? TEST_TIMEOUT_MS : SHORT_MS));
    CHECK_OK(p2p ? weft_recv(t->group, INT32(value), 1, 0, &work)
                 : weft_broadcast(t->group, INT32(value), 1, &work));
    CHECK_OK(weft_work_on_done(work, keep_status, &reported));
    CHECK_OK(weft_stream_wait_for(follower, work));
    t->common->flags[0] = 1;

    test_await(&reported, 1); /* it ends although nobody waits for it */
    CHECK_EQ(reported, cause);
    CHECK_FAILS(weft_work_wait(work, 0), cause, words);
    CHECK_FAILS(weft_stream_wait(follower, 0), cause, words);
    stop_holding(&stage);
    weft_group_destroy(t->group);
    t->group = NULL;
    CHECK_EQ(value, UNTOUCHED);
    CHECK_EQ(weft_work_sender(work), -1);
    weft_work_release(work);
    weft_stream_release(follower);
}

static void a_blocking_call_behind_a_function_times_out(weft_test *t)
{
    atomic_int stage = 0;

    start_holding(stream_of(t->group, false), &stage, NULL);
    CHECK_OK(weft_group_set_timeout(t->group, SHORT_MS));
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT,
                "rank 0 could not go on with barrier: it timed out after 0.2 s");
    stop_holding(&stage);
}

static weft_status sleep_until_stopped(void *stop)
{
    if (!*(atomic_int *)stop)
        test_sleep(0.02);
    return WEFT_OK;
}

static void short_functions_add_up(weft_test *t)
{
    atomic_int stop = 0;

    for (int i = 0; i < 5000; i++)
        CHECK_EQ(weft_stream_run(stream_of(t->group, false), sleep_until_stopped, &stop, NULL),
                 WEFT_OK);
    CHECK_OK(weft_group_set_timeout(t->group, SHORT_MS));
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "queued behind a function");
    stop = 1;
    weft_group_destroy(t->group);
    t->group = NULL;
}

static void a_call_keeps_its_timeout_behind_a_longer_one(weft_test *t)
{
    weft_work *patient;

    if (t->rank == 1) {
        test_await(&t->common->finished, 1);
        return;
    }
    CHECK_OK(weft_barrier(t->group, &patient));
    CHECK_OK(weft_group_set_timeout(t->group, SHORT_MS));
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "a call with a longer timeout");
    CHECK_EQ(weft_work_wait(patient, 0), WEFT_ERR_TIMEOUT);
    weft_work_release(patient);
}

static void waits_on_a_groups_stream_end_while_its_function_runs(weft_test *t)
{
    weft_stream *stream = stream_of(t->group, false);
    weft_work *function, *record;
    atomic_int stage = 0;

    CHECK_OK(weft_group_set_timeout(t->group, SHORT_MS));
    start_holding(stream, &stage, &function);
    CHECK_FAILS(weft_stream_wait(stream, 0), WEFT_ERR_TIMEOUT, "0.2 s; the stream goes on");
    CHECK_FAILS(weft_work_wait(function, 0), WEFT_ERR_TIMEOUT, "0.2 s; the work goes on");

    CHECK_OK(weft_group_set_timeout(t->group, TEST_TIMEOUT_MS));
    CHECK_OK(weft_stream_record(stream, &record));
    weft_group_abort(t->group, "enough");
    CHECK_FAILS(weft_stream_wait(stream, 0), WEFT_ERR_ABORTED, "enough; a function still holds");
    CHECK_FAILS(weft_work_wait(record, 0), WEFT_ERR_ABORTED, "the work goes on");
    CHECK(!weft_work_done(function));

    stop_holding(&stage);
    while (!weft_work_done(record))
        test_sleep(0.001);
    test_complete(function);
    test_complete(record);
}

static void destroying_gives_up_on_a_function(weft_test *t)
{
    int32_t value = UNTOUCHED;
    atomic_int stage = 0;
    weft_work *work;

    if (t->rank == 1) {
        CHECK_FAILS(weft_recv(t->group, INT32(value), 0, 0, NULL), WEFT_ERR_TIMEOUT,
                    "a function on its stream did not return within 0.2 s");
        t->common->flags[0] = 1;
        return;
    }
    start_holding(stream_of(t->group, false), &stage, NULL);
    CHECK_OK(weft_broadcast(t->group, INT32(value), 1, &work));
    CHECK_OK(weft_group_set_timeout(t->group, SHORT_MS));
    weft_group_destroy(t->group);
    t->group = NULL;
    CHECK(weft_work_done(work) && weft_work_wait(work, 0) != WEFT_OK);
    weft_work_release(work);
    test_await(&t->common->flags[0], 1);
    stop_holding(&stage);
    test_await_no_threads();
}

/* ---- Deadlocks */

typedef struct scene {
    weft_group *group, *other_group;
    weft_stream *own, *other;
    weft_work *work;
    atomic_int stage;
    int32_t value;
} scene;

/* Not the timeout of a minute, which would also end these waits. */
#define CHECK_DEADLOCK(call) CHECK_FAILS(call, WEFT_ERR_INVALID, "work that is queued behind it")

static weft_buffer on_stream(scene *self, weft_stream *stream)
{
    return (weft_buffer){&self->value, 1, WEFT_INT32, stream};
}

static weft_status wait_for_own_buffer(void *context)
{
    scene *self = context;
    const weft_buffer data = on_stream(self, self->own);

    CHECK_OK(weft_all_reduce(self->group, data, data, WEFT_SUM, &self->work));
    CHECK_DEADLOCK(weft_work_wait(self->work, 0));
    CHECK_DEADLOCK(weft_work_wait(self->work, TEST_TIMEOUT_MS));
    CHECK_DEADLOCK(weft_stream_wait(stream_of(self->group, false), 0));
    return WEFT_OK;
}

/* The call that needs this stream is still queued behind another, and the awaited one behind it. */
static weft_status wait_through_the_queue(void *context)
{
    scene *self = context;
    const weft_buffer data = on_stream(self, self->own);
    weft_work *needy;

    start_holding(stream_of(self->group, false), &self->stage, NULL);
    CHECK_OK(weft_all_reduce(self->group, data, data, WEFT_SUM, &needy));
    CHECK_OK(weft_barrier(self->group, &self->work));
    CHECK_DEADLOCK(weft_work_wait(self->work, 0));
    stop_holding(&self->stage);
    weft_work_release(needy);
    return WEFT_OK;
}

static weft_status wait_through_a_stream_and_two_groups(void *context)
{
    scene *self = context;
    const weft_buffer data = on_stream(self, self->other);
    weft_work *record;

    CHECK_OK(weft_stream_record(self->own, &record));
    CHECK_OK(weft_stream_wait_for(self->other, record));
    CHECK_OK(weft_barrier(self->group, NULL));
    CHECK_OK(weft_broadcast(self->other_group, data, 0, NULL));
    CHECK_OK(weft_all_reduce(self->group, data, data, WEFT_SUM, &self->work));
    CHECK_DEADLOCK(weft_work_wait(self->work, 0));
    weft_work_release(record);
    return WEFT_OK;
}

static weft_status wait_for_own_message(void *context)
{
    scene *self = context;
    const int rank = weft_group_rank(self->group);

    self->value = 2 * (1 - rank);
    CHECK_OK((rank == 0 ? weft_send : weft_recv)(self->group, on_stream(self, self->own), 1 - rank,
                                                 0, &self->work));
    CHECK_DEADLOCK(weft_work_wait(self->work, 0));
    return WEFT_OK;
}

/* Each wait fails, the function returns, and the work then goes on to its right result. */
static void a_wait_behind_itself_fails_at_once(weft_test *t)
{
    weft_function *const functions[] = {wait_for_own_buffer, wait_through_the_queue,
                                        wait_through_a_stream_and_two_groups, wait_for_own_message};
    scene self = {t->group, .own = new_stream(), .other = new_stream()};

    CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &self.other_group));
    for (size_t i = 0; i < WEFT_COUNT_OF(functions); i++) {
        self.value = 1;
        CHECK_OK(weft_stream_run(self.own, functions[i], &self, NULL));
        CHECK_OK(weft_stream_wait(self.own, 0));
        test_complete(self.work);
        CHECK_EQ(self.value, 2);
    }
    weft_group_destroy(self.other_group);
    weft_stream_release(self.own);
    weft_stream_release(self.other);
}

static weft_status block_on_own_buffer(void *context)
{
    scene *self = context;
    int32_t sum = UNTOUCHED;

    CHECK_DEADLOCK(
        weft_all_reduce(self->group, on_stream(self, self->own), INT32(sum), WEFT_SUM, NULL));
    test_group_works(self->group);
    CHECK_EQ(sum, UNTOUCHED);
    return WEFT_OK;
}

static void a_blocking_call_behind_itself_is_refused_on_every_rank(weft_test *t)
{
    scene self = {t->group, .own = new_stream()};

    if (t->rank == 0) {
        CHECK_OK(weft_stream_run(self.own, block_on_own_buffer, &self, &self.work));
        test_complete(self.work);
    } else {
        CHECK_FAILS(weft_all_reduce(t->group, INT32(self.value), INT32(self.value), WEFT_SUM, NULL),
                    WEFT_ERR_REFUSED, "queued behind it");
        test_group_works(t->group);
    }
    weft_stream_release(self.own);
}

typedef struct waiter {
    weft_stream *awaited;
    uint64_t timeout_ms;
    atomic_int *arrivals;
    weft_status status;
} waiter;

static weft_status wait_for_the_other(void *context)
{
    waiter *self = context;

    *self->arrivals += 1;
    test_await(self->arrivals, 2);
    self->status = weft_stream_wait(self->awaited, self->timeout_ms);
    return WEFT_OK;
}

/* The parameter is the second function's timeout. A wait that has one would end anyway. */
static void only_one_of_two_functions_that_wait_for_each_other_fails(weft_test *t)
{
    weft_stream *streams[] = {new_stream(), new_stream()};
    waiter waiters[] = {{streams[1], 0, &t->common->flags[0]},
                        {streams[0], t->parameter, &t->common->flags[0]}};

    for (int i = 0; i < 2; i++)
        CHECK_OK(weft_stream_run(streams[i], wait_for_the_other, &waiters[i], NULL));
    for (int i = 0; i < 2; i++)
        CHECK_OK(weft_stream_wait(streams[i], 0));
    const int failed = t->parameter != 0 || waiters[0].status == WEFT_OK;
    CHECK_EQ(waiters[failed].status, WEFT_ERR_INVALID);
    CHECK_EQ(waiters[1 - failed].status, WEFT_OK);
    for (int i = 0; i < 2; i++)
        weft_stream_release(streams[i]);
}

static weft_status wait_for_the_work(void *context)
{
    scene *self = context;

    self->stage += 1;
    return weft_work_wait(self->work, 0);
}

/* The waits last long enough to be searched, with later work behind each that needs the waiter. */
static void waits_for_earlier_work_are_not_refused(weft_test *t)
{
    scene self = {t->group, .own = new_stream(), .value = 5};
    weft_stream *p2p = stream_of(t->group, true);
    weft_work *use, *later;

    if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        test_sleep(0.2);
        CHECK_OK(weft_send(t->group, INT32(self.value), 0, 0, NULL));
    } else {
        self.value = 0;
        CHECK_OK(weft_recv(t->group, on_stream(&self, self.own), 1, 0, &self.work));
        CHECK_OK(weft_stream_run(p2p, wait_for_the_work, &self, &use));
        CHECK_OK(weft_stream_run(self.own, wait_for_the_work, &self, NULL));
        CHECK_OK(weft_stream_record(self.own, &later));
        CHECK_OK(weft_stream_wait_for(p2p, later));
        test_await(&self.stage, 2);
        t->common->flags[0] = 1;
        CHECK_OK(weft_stream_wait(p2p, 0));
        CHECK_EQ(self.value, 5);
        test_complete(use);
        test_complete(later);
        test_complete(self.work);
    }
    weft_stream_release(self.own);
}

int main(void)
{
    for (uint64_t i = 0; i < 4; i++)
        RUN(calls_behind_a_function_fail_and_leave_their_buffers, 2, .parameter = i);
    RUN(a_blocking_call_behind_a_function_times_out, 1);
    RUN(short_functions_add_up, 1);
    RUN(a_call_keeps_its_timeout_behind_a_longer_one, 2);
    RUN(waits_on_a_groups_stream_end_while_its_function_runs, 1);
    RUN(destroying_gives_up_on_a_function, 2, .processes = true);
    RUN(a_wait_behind_itself_fails_at_once, 2);
    RUN(a_blocking_call_behind_itself_is_refused_on_every_rank, 2);
    RUN(only_one_of_two_functions_that_wait_for_each_other_fails, 1, .no_group = true);
    RUN(only_one_of_two_functions_that_wait_for_each_other_fails, 1, .no_group = true,
        .parameter = TEST_TIMEOUT_MS);
    RUN(waits_for_earlier_work_are_not_refused, 2);
    return test_finish();
}
