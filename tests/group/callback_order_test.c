/* Collectives from callbacks pair up as if each callback had run where it was attached. */
#include "group/group.h"
#include "support/harness.h"

/* Sums a value that only this call has, so any other partner gives another result. */
static weft_status try_sum(weft_group *group, int64_t id)
{
    const int64_t size = weft_group_size(group);
    int64_t value = id << 16 * weft_group_rank(group);
    const weft_buffer data = {&value, 1, WEFT_INT64, NULL};
    const weft_status status = weft_all_reduce(group, data, data, WEFT_SUM, NULL);

    for (int64_t rank = 0; status == WEFT_OK && rank < size; rank++)
        CHECK_EQ(value >> 16 * rank & 0xffff, id);
    return status;
}

/* What a callback does, in this order. */
typedef struct job {
    weft_group *group;
    atomic_int *awaits; /* optional: until it is nonzero */
    double sleeps;
    int64_t id; /* of its sum; 0: none */
    weft_status expected;
    const char *words;
    atomic_int done;
} job;

static void do_job(job *self)
{
    if (self->awaits)
        test_await(self->awaits, 1);
    test_sleep(self->sleeps);
    if (self->id != 0)
        CHECK_EQ(try_sum(self->group, self->id), self->expected);
    if (self->words)
        CHECK_CONTAINS(weft_last_error(), self->words);
    self->done = 1;
}

/* Each is a function of its own, which weft tells from the others. */
#define DEFINE_CALLBACK(name, body)                                          \
    static void name(void *context, weft_status status, const char *message) \
    {                                                                        \
        CHECK(status == WEFT_OK && *message == '\0');                        \
        body(context);                                                       \
    }

DEFINE_CALLBACK(one, do_job)
DEFINE_CALLBACK(another, do_job)

static void after_barrier(weft_group *group, weft_callback *callback, job *context)
{
    weft_work *work;

    CHECK_OK(weft_barrier(group, &work));
    CHECK_OK(weft_work_on_done(work, callback, context));
    test_complete(work);
}

/* The parameter says whether the ranks use different functions. */
static void a_slow_callback_keeps_its_place(weft_test *t)
{
    weft_callback *callback = t->parameter && t->rank == 1 ? another : one;
    job first = {t->group, .sleeps = t->rank == 1 ? 0.7 : 0, .id = 1}, second = {t->group, .id = 2};
    weft_work *work;

    CHECK_OK(weft_barrier(t->group, &work));
    CHECK_OK(weft_work_on_done(work, callback, &first));
    CHECK_OK(weft_work_on_done(work, callback, &second));
    test_complete(work);
    CHECK_OK(try_sum(t->group, 3));
    test_await(&first.done, 1);
    test_await(&second.done, 1);
}

/* Rank 0 has a callback that returns only after all else, from the same function as the others. */
static void a_callback_without_collectives_holds_nobody_up(weft_test *t)
{
    atomic_int released = 0;
    job idle = {.awaits = &released}, busy = {t->group, .id = 2};

    if (t->rank == 0)
        after_barrier(t->group, one, &idle);
    else
        CHECK_OK(weft_barrier(t->group, NULL));
    CHECK_OK(try_sum(t->group, 1));
    after_barrier(t->group, one, &busy);
    CHECK_OK(try_sum(t->group, 3));
    test_await(&busy.done, 1);
    released = 1;
    if (t->rank == 0)
        test_await(&idle.done, 1);
}

static void a_callback_may_wait_for_later_collectives(weft_test *t)
{
    job later = {t->group, .id = 2}, waiting = {t->group, &later.done, .id = 1};

    after_barrier(t->group, one, &waiting);
    after_barrier(t->group, one, &later);
    test_await(&waiting.done, 1);
}

/* The callback is attached before a call of another size, which cannot be taken for its own. */
static void a_callback_pairs_with_a_peers_main_thread(weft_test *t)
{
    job answer = {t->group, .id = 1};
    int32_t command = 0;
    weft_work *work;

    if (t->rank == 0) {
        CHECK_OK(weft_recv(t->group, INT32(command), 1, 0, &work));
        CHECK_OK(weft_work_on_done(work, one, &answer));
        weft_work_release(work);
    }
    CHECK_OK(weft_barrier(t->group, NULL));
    if (t->rank == 1)
        CHECK_OK(weft_send(t->group, INT32(command), 0, 0, NULL));
    if (t->rank == 0)
        test_await(&answer.done, 1);
    else
        do_job(&answer);
    CHECK_OK(try_sum(t->group, 2));
}

static void groups_may_have_callbacks_in_opposite_orders(weft_test *t)
{
    weft_group *groups[2] = {t->group};
    weft_work *works[2];

    CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &groups[1]));
    job jobs[] = {{groups[0], .id = 1}, {groups[1], .id = 2}};
    for (int i = 0; i < 2; i++) {
        CHECK_OK(weft_barrier(groups[i ^ t->rank], &works[i]));
        CHECK_OK(weft_work_on_done(works[i], one, &jobs[i ^ t->rank]));
    }
    for (int i = 0; i < 2; i++) {
        test_await(&jobs[i].done, 1);
        test_complete(works[i]);
    }
    weft_group_destroy(groups[1]);
}

/* Rank 0's main thread gets ahead of a callback whose counterpart is in rank 1's main thread. */
static void an_overtaken_callback_breaks_the_group(weft_test *t)
{
    const char *words = "rank 0 made it from a callback that a later collective";
    atomic_int overtaken = 0;
    job late = {t->group, &overtaken, .id = 1, .expected = WEFT_ERR_MISMATCH, .words = words};

    if (t->rank == 0)
        after_barrier(t->group, one, &late);
    else
        CHECK_OK(weft_barrier(t->group, NULL));
    CHECK_OK(try_sum(t->group, 1));
    test_barrier(t, 2);
    overtaken = 1;
    if (t->rank == 0)
        test_await(&late.done, 1);
    else
        do_job(&late);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_MISMATCH, "wait for the callback");
}

/* Rank 1's callback never returns, and weft cannot know that it will make no collective. */
static void a_doubt_that_lasts_times_out(weft_test *t)
{
    job unsure = {t->group, .id = 1, .expected = WEFT_ERR_TIMEOUT};
    job idle = {.awaits = &unsure.done};

    after_barrier(t->group, t->rank == 0 ? one : another, t->rank == 0 ? &unsure : &idle);
    if (t->rank == 1) {
        test_barrier(t, 2);
        CHECK_OK(weft_group_set_timeout(t->group, 300));
        do_job(&unsure);
        test_await(&idle.done, 1);
    } else {
        test_barrier(t, 2);
        test_await(&unsure.done, 1);
    }
    CHECK_EQ(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT);
    /* On a slow machine the time may run out in a wait for the other rank instead. */
    CHECK_CONTAINS(weft_last_error(), "rank 1");
}

static void an_interrupt_ends_the_wait_for_a_callback(weft_test *t)
{
    job unsure = {t->group, .id = 1, .expected = WEFT_ERR_ABORTED, .words = "rank 1 was interr"};
    job idle = {.awaits = &t->common->flags[0]};

    after_barrier(t->group, one, t->rank == 0 ? &unsure : &idle);
    if (t->rank == 1) {
        weft_set_interrupt_check(test_always);
        CHECK_EQ(try_sum(t->group, 1), WEFT_ERR_INTERRUPTED);
        t->common->flags[0] = 1;
    }
    test_await(t->rank == 0 ? &unsure.done : &idle.done, 1);
}

static void expect_destruction(job *self)
{
    CHECK(try_sum(self->group, self->id) != WEFT_OK);
    CHECK_CONTAINS(weft_last_error(), "destroyed");
    self->done = 1;
}

DEFINE_CALLBACK(fail_to_sum, expect_destruction)

static void destroying_ends_the_wait_for_a_callback(weft_test *t)
{
    job unsure = {t->group, .id = 1};
    job idle = {.awaits = &t->common->flags[0]};
    weft_work *work;

    if (t->rank == 0) {
        after_barrier(t->group, fail_to_sum, &unsure);
        test_await(&unsure.done, 1);
        return;
    }
    after_barrier(t->group, one, &idle);
    CHECK_OK(weft_barrier(t->group, &work));
    test_sleep(0.1); /* so that it has usually begun to wait */
    CHECK_EQ(weft_group_finalize(t->group, 1), WEFT_ERR_TIMEOUT);
    weft_group_destroy(t->group);
    t->group = NULL;
    CHECK(weft_work_wait(work, 0) != WEFT_OK);
    CHECK_CONTAINS(weft_last_error(), "destroyed");
    weft_work_release(work);
    t->common->flags[0] = 1;
    test_await(&idle.done, 1);
}

/* Such a callback stands for one that weft cannot see, as a future's in C++. */
static void notifications_that_make_collectives_keep_their_order(weft_test *t)
{
    job jobs[] = {{t->group, .id = 1}, {t->group, .id = 2}};
    weft_stream *streams[2];
    weft_work *works[2];
    atomic_int gates[2] = {0, 0};

    for (int i = 0; i < 2; i++) {
        CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &streams[i]));
        CHECK_OK(weft_stream_run(streams[i], test_hold, &gates[i], &works[i]));
        CHECK_OK(weft_work_notify(works[i], one, &jobs[i]));
    }
    for (int i = 0; i < 2; i++) { /* the ranks' works end in opposite orders */
        gates[i ^ t->rank] = 1;
        CHECK_OK(weft_stream_wait(streams[i ^ t->rank], 0));
    }
    for (int i = 0; i < 2; i++) {
        test_await(&jobs[i].done, 1);
        weft_work_release(works[i]);
        weft_stream_release(streams[i]);
    }
}

static weft_status run_job(void *context)
{
    do_job(context);
    return WEFT_OK;
}

static weft_status queue_sum(void *context)
{
    job *self = context;
    const weft_buffer data = {&self->id, 1, WEFT_INT64, NULL};
    weft_work *work;

    CHECK_OK(weft_all_reduce(self->group, data, data, WEFT_SUM, &work));
    weft_work_release(work);
    return WEFT_OK;
}

/* Rank 0 runs the continuation before the later call, and rank 1 after it. */
static void a_continuation_has_the_place_where_it_was_made(weft_test *t)
{
    job early = {t->group, .id = 1}, late = {t->group, .id = 10}, last = {t->group, .id = 3};
    weft_continuation *continuation;

    CHECK_FAILS(weft_continuation_create(NULL, NULL, &continuation), WEFT_ERR_INVALID,
                "continuation_create: name is NULL");
    CHECK_OK(weft_continuation_create("early", NULL, &continuation));
    CHECK_FAILS(weft_continuation_run(continuation, NULL, NULL), WEFT_ERR_INVALID,
                "function is NULL");
    if (t->rank == 1)
        CHECK_OK(queue_sum(&late));
    CHECK_OK(weft_continuation_run(continuation, run_job, &early));
    weft_continuation_release(continuation);
    if (t->rank == 0)
        CHECK_OK(queue_sum(&late));
    do_job(&last);
    CHECK_EQ(late.id, 10 * t->size);
}

/* Attention tags its messages with the number that this gets. */
static weft_status make_agreement(void *context)
{
    job *self = context;
    uint64_t sequence;

    CHECK_OK(weft_group_agree(self->group, WEFT_CALL_MESH, NULL, NULL, 0, &sequence));
    self->id = (int64_t)sequence;
    return WEFT_OK;
}

static void ranks_number_a_reordered_call_alike(weft_test *t)
{
    job early = {t->group}, late = {t->group, .id = 10};
    weft_continuation *continuation;

    CHECK_OK(weft_continuation_create("early", NULL, &continuation));
    if (t->rank == 1)
        CHECK_OK(queue_sum(&late));
    CHECK_OK(weft_continuation_run(continuation, make_agreement, &early));
    weft_continuation_release(continuation);
    if (t->rank == 0)
        CHECK_OK(queue_sum(&late));
    CHECK_EQ(early.id, 1);
    CHECK_FAILS(weft_broadcast(t->group, (weft_buffer){NULL, 0, WEFT_BYTES, NULL}, t->rank, NULL),
                WEFT_ERR_MISMATCH, "broadcast #3");
}

int main(void)
{
    RUN(a_slow_callback_keeps_its_place, 3, .parameter = false, .processes = true);
    RUN(a_slow_callback_keeps_its_place, 2, .parameter = true, .processes = true);
    RUN(a_callback_without_collectives_holds_nobody_up, 2, .processes = true);
    RUN(a_callback_may_wait_for_later_collectives, 2, .processes = true);
    RUN(a_callback_pairs_with_a_peers_main_thread, 2, .processes = true);
    RUN(groups_may_have_callbacks_in_opposite_orders, 2, .processes = true);
    RUN(an_overtaken_callback_breaks_the_group, 2, .processes = true);
    RUN(a_doubt_that_lasts_times_out, 2, .processes = true);
    RUN(an_interrupt_ends_the_wait_for_a_callback, 2, .processes = true);
    RUN(destroying_ends_the_wait_for_a_callback, 2, .processes = true);
    RUN(notifications_that_make_collectives_keep_their_order, 2, .processes = true);
    RUN(a_continuation_has_the_place_where_it_was_made, 2, .processes = true);
    RUN(ranks_number_a_reordered_call_alike, 2, .processes = true);
    return test_finish();
}
