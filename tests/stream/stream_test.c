#include "support/harness.h"

#include <pthread.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static weft_stream *new_stream(weft_priority priority)
{
    weft_stream *stream;
    CHECK_OK(weft_stream_acquire(WEFT_HOST, priority, &stream));
    return stream;
}

static weft_status twice(void *value)
{
    *(int *)value *= 2;
    return WEFT_OK;
}

static weft_status plus_one(void *value)
{
    *(int *)value += 1;
    return WEFT_OK;
}

static weft_status fail(void *message)
{
    return weft_set_error(WEFT_ERR_FUNCTION, message);
}

static void handles_tie_streams_together(weft_test *t)
{
    weft_stream *first = new_stream(WEFT_PRIORITY_NORMAL),
                *second = new_stream(WEFT_PRIORITY_NORMAL);
    weft_work *event;
    int value = 1;

    CHECK_OK(weft_stream_run(first, test_hold, &t->common->flags[0], NULL));
    CHECK_OK(weft_stream_run(first, plus_one, &value, NULL));
    CHECK_OK(weft_stream_run(first, twice, &value, NULL));
    CHECK_OK(weft_stream_record(first, &event));
    CHECK_OK(weft_stream_wait_for(second, event));
    CHECK_OK(weft_stream_run(second, plus_one, &value, NULL));
    weft_stream_release(first); /* a released stream still finishes its queue */

    CHECK_FAILS(weft_work_wait(event, 20), WEFT_ERR_TIMEOUT,
                "timed out after 0.02 s; the work goes on");
    CHECK_FAILS(weft_stream_wait(second, 20), WEFT_ERR_TIMEOUT, "the stream goes on");
    CHECK(!weft_work_done(event));
    t->common->flags[0] = 1;
    CHECK_OK(weft_stream_wait(second, 0));
    CHECK(weft_work_done(event));
    CHECK_EQ(value, 5);
    weft_work_release(event);
    weft_stream_release(second);
    test_await_no_threads();
}

static void errors_are_sticky_until_waited_for(weft_test *t)
{
    weft_stream *first = new_stream(WEFT_PRIORITY_NORMAL), *second = new_stream(WEFT_PRIORITY_HIGH);
    weft_work *skipped;
    int value = 0;

    (void)t;
    CHECK_OK(weft_stream_run(first, fail, "out of cheese", NULL));
    CHECK_OK(weft_stream_run(first, plus_one, &value, &skipped));
    CHECK_OK(weft_stream_wait_for(second, skipped));
    CHECK_OK(weft_stream_run(second, plus_one, &value, NULL));
    CHECK_FAILS(weft_work_wait(skipped, 0), WEFT_ERR_FUNCTION, "out of cheese");
    CHECK_FAILS(weft_stream_wait(second, 0), WEFT_ERR_FUNCTION, "out of cheese");
    CHECK_EQ(value, 0);

    CHECK_OK(weft_stream_run(first, plus_one, &value, NULL));
    CHECK_OK(weft_stream_run(second, plus_one, &value, NULL));
    CHECK_OK(weft_stream_wait(second, 0));
    CHECK_FAILS(weft_stream_wait(first, 0), WEFT_ERR_FUNCTION, "out of cheese");
    CHECK_EQ(value, 1);
    weft_work_release(skipped);
    weft_stream_release(first);
    weft_stream_release(second);
}

static void a_refused_function_gives_no_handle(weft_test *t)
{
    weft_stream *stream = new_stream(WEFT_PRIORITY_NORMAL);
    weft_work *earlier;

    (void)t;
    CHECK_OK(weft_stream_record(stream, &earlier));
    weft_work *work = earlier;
    CHECK_FAILS(weft_stream_run(stream, NULL, NULL, &work), WEFT_ERR_INVALID,
                "stream_run: function is NULL");
    CHECK(!work);
    test_complete(earlier);
    weft_stream_release(stream);
}

static void ids_lead_back_until_released(weft_test *t)
{
    weft_stream *stream = new_stream(WEFT_PRIORITY_HIGH), *found;
    const int64_t id = weft_stream_id(stream);

    (void)t;
    CHECK_OK(weft_stream_from_id(id, &found));
    CHECK(found == stream && weft_stream_priority(stream) == WEFT_PRIORITY_HIGH);
    weft_stream_release(stream);
    CHECK_FAILS(weft_stream_wait(stream, 0), WEFT_ERR_INVALID, "has been released");
    CHECK(new_stream(WEFT_PRIORITY_NORMAL) != stream);
    CHECK(new_stream(WEFT_PRIORITY_HIGH) == stream && weft_stream_id(stream) > id);
    CHECK_FAILS(weft_stream_from_id(id, &found), WEFT_ERR_INVALID, "no stream has the id");
    CHECK_FAILS(weft_stream_acquire(-2, WEFT_PRIORITY_HIGH, &found), WEFT_ERR_INVALID,
                "device is -2");
}

static weft_status read_niceness(void *niceness)
{
    *(int *)niceness = getpriority(PRIO_PROCESS, (id_t)gettid());
    return WEFT_OK;
}

static void normal_streams_give_way(weft_test *t)
{
    const int own = getpriority(PRIO_PROCESS, 0);
    weft_stream *stream = new_stream(t->parameter);
    int niceness = -100;

    CHECK_OK(weft_stream_run(stream, read_niceness, &niceness, NULL));
    CHECK_OK(weft_stream_wait(stream, 0));
    CHECK_EQ(niceness, t->parameter == WEFT_PRIORITY_HIGH ? own : own > 17 ? 19 : own + 2);
    weft_stream_release(stream);
}

static weft_status wait_for_own_stream(void *stream)
{
    weft_work *later;

    CHECK_OK(weft_stream_record(stream, &later));
    CHECK_FAILS(weft_work_wait(later, 0), WEFT_ERR_INVALID, "later work on its own stream");
    weft_work_release(later);
    return weft_stream_wait(stream, 0);
}

static void a_function_cannot_wait_for_itself(weft_test *t)
{
    weft_stream *stream = new_stream(WEFT_PRIORITY_NORMAL);

    (void)t;
    CHECK_OK(weft_stream_run(stream, wait_for_own_stream, stream, NULL));
    CHECK_FAILS(weft_stream_wait(stream, 0), WEFT_ERR_INVALID, "cannot wait for its own stream");
    weft_stream_release(stream);
}

static void the_queue_has_a_limit(weft_test *t)
{
    weft_stream *stream = new_stream(WEFT_PRIORITY_NORMAL);
    int value = 0;

    CHECK_OK(weft_stream_run(stream, test_hold, &t->common->flags[0], NULL));
    for (int i = 1; i < WEFT_MAX_QUEUED; i++)
        CHECK_OK(weft_stream_run(stream, plus_one, &value, NULL));
    CHECK_FAILS(weft_stream_run(stream, plus_one, &value, NULL), WEFT_ERR_RESOURCE,
                "65536 unfinished entries");
    t->common->flags[0] = 1;
    CHECK_OK(weft_stream_wait(stream, 0));
    CHECK_EQ(value, WEFT_MAX_QUEUED - 1);
    weft_stream_release(stream);
}

typedef struct callback_state {
    weft_work *work;
    pthread_t caller;
    atomic_int stage;
} callback_state;

static void inner(void *context, weft_status status, const char *message)
{
    CHECK(status == WEFT_ERR_FUNCTION && strcmp(message, "oops") == 0);
    CHECK_EQ(((callback_state *)context)->stage++, 1);
}

static void outer(void *context, weft_status status, const char *message)
{
    callback_state *self = context;

    CHECK(status == WEFT_ERR_FUNCTION && strcmp(message, "oops") == 0);
    CHECK(!pthread_equal(self->caller, pthread_self()));
    CHECK_EQ(self->stage++, 0);
    CHECK_OK(weft_work_on_done(self->work, inner, self));
    test_await(&self->stage, 2);
}

static void last(void *context, weft_status status, const char *message)
{
    (void)status, (void)message;
    CHECK_EQ(((callback_state *)context)->stage++, 2);
}

static void callbacks_run_in_order_and_may_nest(weft_test *t)
{
    weft_stream *stream = new_stream(WEFT_PRIORITY_NORMAL);
    callback_state self = {.caller = pthread_self()};

    CHECK_OK(weft_stream_run(stream, test_hold, &t->common->flags[0], NULL));
    CHECK_OK(weft_stream_run(stream, fail, "oops", &self.work));
    CHECK_OK(weft_work_on_done(self.work, outer, &self));
    CHECK_OK(weft_work_on_done(self.work, last, &self));
    t->common->flags[0] = 1;
    test_await(&self.stage, 3);
    weft_work_release(self.work);
    weft_stream_release(stream);
    test_await_no_threads();
}

static void wait_for_the_next(void *stage, weft_status status, const char *message)
{
    (void)status, (void)message;
    *(atomic_int *)stage += 1;
    test_await(stage, 3);
}

static void a_callback_may_wait_for_a_later_one(weft_test *t)
{
    weft_stream *stream = new_stream(WEFT_PRIORITY_NORMAL);
    weft_work *work;

    CHECK_OK(weft_stream_record(stream, &work));
    for (int i = 0; i < 3; i++)
        CHECK_OK(weft_work_on_done(work, wait_for_the_next, &t->common->flags[0]));
    test_await(&t->common->flags[0], 3);
    weft_work_release(work);
    weft_stream_release(stream);
    test_await_no_threads();
}

int main(void)
{
    RUN(handles_tie_streams_together, 1, .no_group = true);
    RUN(errors_are_sticky_until_waited_for, 1, .no_group = true);
    RUN(a_refused_function_gives_no_handle, 1, .no_group = true);
    RUN(ids_lead_back_until_released, 1, .no_group = true);
    RUN(normal_streams_give_way, 1, .parameter = WEFT_PRIORITY_NORMAL, .no_group = true);
    RUN(normal_streams_give_way, 1, .parameter = WEFT_PRIORITY_HIGH, .no_group = true);
    RUN(a_function_cannot_wait_for_itself, 1, .no_group = true);
    RUN(the_queue_has_a_limit, 1, .no_group = true);
    RUN(callbacks_run_in_order_and_may_nest, 1, .no_group = true);
    RUN(a_callback_may_wait_for_a_later_one, 1, .no_group = true);
    return test_finish();
}
