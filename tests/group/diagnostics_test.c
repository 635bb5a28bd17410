/* An error names the rank that began the trouble, whichever groups lie in between. */
#include "support/store.h"
#include "support/suspension.h"

#include <stdio.h>
#include <string.h>

/* A chain takes up to 50 ms a hop to reach its first rank, and twice that across hosts. */
enum { TIMEOUT_MS = 600, LONG_TIMEOUT_MS = 1200 };

typedef enum origin { SUBSET, ROOT } origin;
typedef enum ending { BUSY, STOPPED, DEADLOCK, ENDINGS } ending;

static weft_store stores[TEST_MAX_RANKS];

/* The group of `first` and the rank after it, or NULL on other ranks. */
static weft_group *make_pair(weft_test *t, int first, origin from)
{
    const int members[] = {first, (first + 1) % t->size};
    weft_group_options options = t->options;
    weft_group *group = NULL;

    if (t->rank != members[0] && t->rank != members[1])
        return NULL;
    options.rank = t->rank == members[1];
    options.ranks = 2;
    options.job_rank_count = 2;
    options.job_ranks = members;
    options.store = &stores[first];
    CHECK_OK(from == SUBSET ? weft_group_subset(t->group, members, 2, NULL, &group)
                            : weft_group_create(&options, &group));
    return group;
}

/* Each rank shares a group with the next, and the last with the first. */
typedef struct ring {
    weft_group *previous, *next;
} ring;

static ring make_ring(weft_test *t, origin from)
{
    ring self = {NULL, NULL};

    for (int first = 0; first < t->size; first++) {
        weft_group *group = make_pair(t, first, from);
        if (group)
            *(first == t->rank ? &self.next : &self.previous) = group;
    }
    return self;
}

static void destroy_ring(ring self)
{
    weft_group_destroy(self.previous);
    weft_group_destroy(self.next);
}

/* Rank 0 times out in `group` with the `expected` words, and lets the other ranks go on. */
static void time_out(weft_test *t, weft_group *group, uint64_t timeout_ms, const char *expected)
{
    CHECK_OK(weft_group_set_timeout(group, test_short_timeout(timeout_ms)));
    CHECK_FAILS(weft_barrier(group, NULL), WEFT_ERR_TIMEOUT, expected);
    t->common->flags[0] = 1;
}

static void await_timeout(weft_test *t)
{
    test_await(&t->common->flags[0], 1);
}

/* Waits for the next rank, each rank in another way, until that destroys their group. */
static void wait_for_next(weft_test *t, weft_group *next)
{
    weft_work *work = NULL;
    int32_t value = 0;
    weft_status status = t->rank % 3 == 2
                             ? weft_recv(next, INT32(value), 1, 7, NULL)
                             : weft_all_reduce(next, INT32(value), INT32(value), WEFT_SUM,
                                               t->rank % 3 == 0 ? &work : NULL);

    if (work)
        status = weft_work_wait(work, 0);
    weft_work_release(work);
    CHECK_EQ(status, WEFT_ERR_PEER_LOST);
}

static void follow_ring(weft_test *t, origin from, ending how, uint64_t timeout_ms,
                        const char *expected)
{
    const ring self = make_ring(t, from);
    const int last = t->size - 1;

    test_barrier(t, t->size);
    if (t->rank == 0) {
        if (how == STOPPED)
            test_stop(t, last);
        time_out(t, self.next, timeout_ms, expected);
        if (how == STOPPED)
            test_continue(t, last);
    } else if (t->rank < last || how == DEADLOCK) {
        wait_for_next(t, self.next);
    }
    await_timeout(t);
    destroy_ring(self);
}

static void a_timeout_follows_the_chain(weft_test *t)
{
    const ending how = t->parameter % ENDINGS;
    const bool is_remote = weft_group_host(t->group, 2) != weft_group_host(t->group, 3);
    const char *const ends[ENDINGS] = {
        "is not waiting for any rank",
        is_remote ? "does not answer (stopped or cut off)" : "is stopped",
        "waits in all_reduce #1 for rank 0, which closes a cycle of waits (a deadlock)"};
    char expected[400];

    snprintf(expected, sizeof expected,
             "waiting for rank 1 (last call: none). In the job, rank 1 waits in all_reduce #1 for "
             "rank 2, which waits in a receive with tag 7 for rank 3, which %s",
             ends[how]);
    /* Silence shows after half a second. */
    follow_ring(t, t->parameter / ENDINGS, how,
                is_remote && how == STOPPED ? LONG_TIMEOUT_MS : TIMEOUT_MS, expected);
}

static void a_long_chain_keeps_its_end(weft_test *t)
{
    follow_ring(t, SUBSET, BUSY, LONG_TIMEOUT_MS,
                "for rank 5, which waits through 1 more rank for rank 7, which is not waiting for "
                "any rank");
}

/* Rank 1 waits for rank 2 in the start-up of a group. */
static void a_chain_passes_through_start_up(weft_test *t)
{
    weft_group *front = make_pair(t, 0, SUBSET), *back = NULL;

    if (t->rank == 0)
        time_out(
            t, front, TIMEOUT_MS,
            ". In the job, rank 1 waits in start-up for rank 2, which is not waiting for any rank");
    if (t->rank == 2)
        await_timeout(t);
    back = make_pair(t, 1, t->parameter);
    weft_group_destroy(front);
    weft_group_destroy(back);
}

/* All but rank 0 are in a collective that lacks only the last rank. Across hosts most of them wait
 * for a rank that is in it too. */
static void a_chain_skips_the_ranks_that_have_arrived(weft_test *t)
{
    weft_group *front = make_pair(t, 0, SUBSET), *back;

    CHECK_OK(weft_group_split(t->group, t->rank == 0 ? WEFT_NO_COLOR : 0, 0, NULL, &back));
    if (t->rank == 0)
        time_out(
            t, front, TIMEOUT_MS,
            ". In the job, rank 1 waits in barrier #1 for rank 5, which is not waiting for any");
    if (t->rank == t->size - 1)
        await_timeout(t);
    if (back)
        CHECK_OK(weft_barrier(back, NULL));
    weft_group_destroy(front);
    weft_group_destroy(back);
}

/* Rank 1 has a receive from rank 0 posted and a collective with it queued, but blocks on rank 2. */
static void a_blocking_wait_counts_most(weft_test *t)
{
    weft_group *other = make_pair(t, 0, SUBSET);
    const ring self = make_ring(t, SUBSET);
    weft_work *works[2];
    int32_t value = 0;

    if (t->rank == 0)
        time_out(t, self.next, TIMEOUT_MS,
                 t->parameter
                     ? ". In the job, rank 1 waits in all_reduce #1 for rank 2, which is not"
                     : ". In the job, rank 1 waits asynchronously in barrier #1 for rank 0, "
                       "which closes a cycle of waits");
    CHECK(t->rank != 0 || !strstr(weft_last_error(), "deadlock"));
    if (t->rank == 1) {
        CHECK_OK(weft_recv(other, INT32(value), 0, 0, &works[0]));
        CHECK_OK(weft_barrier(other, &works[1]));
        if (t->parameter)
            wait_for_next(t, self.next);
    }
    await_timeout(t);
    if (t->rank == 0) {
        CHECK_OK(weft_send(other, INT32(value), 1, 0, NULL));
        CHECK_OK(weft_barrier(other, NULL));
    }
    for (size_t i = 0; t->rank == 1 && i < WEFT_COUNT_OF(works); i++)
        test_complete(works[i]);
    destroy_ring(self);
    test_barrier(t, t->size);
    weft_group_destroy(other);
}

typedef struct late_barrier {
    weft_group *group;
    bool has_handle;
    atomic_int has_ended;
} late_barrier;

static void make_barrier(void *context, weft_status status, const char *message)
{
    late_barrier *self = context;
    weft_work *work = NULL;

    CHECK(status == WEFT_OK && *message == '\0');
    CHECK_OK(weft_barrier(self->group, self->has_handle ? &work : NULL));
    if (work)
        test_complete(work);
    self->has_ended = 1;
}

/* Rank 1's callback waits for rank 0, but its main thread is only busy. */
static void a_wait_in_a_callback_is_no_deadlock(weft_test *t)
{
    late_barrier barrier = {make_pair(t, 0, SUBSET), t->parameter};
    weft_work *work;

    CHECK_OK(weft_barrier(barrier.group, &work));
    CHECK_OK(weft_work_wait(work, 0));
    if (t->rank == 0) {
        time_out(t, t->group, TIMEOUT_MS,
                 "rank 1 waits asynchronously in barrier #2 for rank 0, which closes a cycle");
        CHECK(!strstr(weft_last_error(), "deadlock"));
    }
    CHECK_OK(weft_work_on_done(work, make_barrier, &barrier));
    test_await(&barrier.has_ended, 1);
    weft_work_release(work);
    weft_group_destroy(barrier.group);
}

static void do_nothing(void *context, weft_status status, const char *message)
{
    CHECK(!context && status == WEFT_OK && *message == '\0');
}

static void meet_timeout(void *context, weft_status status, const char *message)
{
    weft_test *t = context;

    CHECK(status == WEFT_OK && *message == '\0');
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "rank 0 timed out");
    t->common->flags[1] = 1;
}

/* Rank 1 makes rank 0's call from a callback, and so behind another that waits for rank 2. */
static void a_chain_passes_through_a_callback(weft_test *t)
{
    weft_group *back = make_pair(t, 1, SUBSET);
    weft_test front = *t;
    weft_work *earlier = NULL, *later = NULL;

    front.group = make_pair(t, 0, SUBSET);
    if (front.group)
        CHECK_OK(weft_barrier(front.group, &later));
    if (t->rank == 0) {
        time_out(t, front.group, TIMEOUT_MS, "waiting for a callback of rank 1's");
        CHECK_CONTAINS(weft_last_error(), "for rank 1, which waits asynchronously in barrier #1 "
                                          "for rank 2, which is not waiting for any rank");
    } else if (t->rank == 1) {
        CHECK_OK(weft_barrier(back, &earlier));
        CHECK_OK(weft_work_on_done(earlier, do_nothing, NULL));
        CHECK_OK(weft_work_on_done(later, meet_timeout, &front));
    }
    test_await(&t->common->flags[1], 1);
    if (t->rank == 2)
        CHECK_OK(weft_barrier(back, NULL));
    if (earlier)
        test_complete(earlier);
    weft_work_release(later);
    weft_group_destroy(front.group);
    weft_group_destroy(back);
}

/* Ranks 0 and 1 block on each other, but only because rank 1's first call is queued behind one that
 * waits for rank 2. */
static void a_cycle_with_a_way_out_is_no_deadlock(weft_test *t)
{
    weft_group *other = make_pair(t, 0, SUBSET);
    const ring self = make_ring(t, SUBSET);
    weft_work *first = NULL, *second = NULL;
    weft_stream *stream;

    if (t->rank == 0) {
        time_out(t, self.next, TIMEOUT_MS, "for rank 2, which is not waiting for any rank");
        CHECK(!strstr(weft_last_error(), "deadlock"));
        CHECK_OK(weft_barrier(other, NULL));
    } else if (t->rank == 1) {
        CHECK_OK(weft_barrier(self.next, &first));
        CHECK_OK(weft_group_collective_stream(self.previous, WEFT_HOST, &stream));
        CHECK_OK(weft_stream_wait_for(stream, first));
        CHECK_OK(weft_barrier(self.previous, &second));
        CHECK_OK(weft_barrier(other, NULL));
        test_complete(first);
        CHECK_EQ(weft_work_wait(second, 0), WEFT_ERR_TIMEOUT);
        weft_work_release(second);
    } else {
        await_timeout(t);
        CHECK_OK(weft_barrier(self.previous, NULL));
    }
    test_barrier(t, t->size);
    destroy_ring(self);
    weft_group_destroy(other);
}

/* Rank 0's call never starts, since its group's stream waits for a call of another group's. With
 * the parameter, that wait has begun before the timeout is lowered. */
static void a_call_that_is_held_up_names_the_late_rank(weft_test *t)
{
    const ring self = make_ring(t, SUBSET);
    weft_stream *stream;
    weft_work *work = NULL;

    if (t->rank == 0) {
        CHECK_OK(weft_barrier(self.previous, &work));
        CHECK_OK(weft_group_collective_stream(self.next, WEFT_HOST, &stream));
        CHECK_OK(weft_stream_wait_for(stream, work));
        test_sleep(t->parameter ? 0.1 : 0);
        time_out(t, self.next, TIMEOUT_MS / 2,
                 ". In the job, rank 0 waits in barrier #1 for rank 2, which is not waiting");
        test_complete(work);
    }
    await_timeout(t);
    if (t->rank == 2)
        CHECK_OK(weft_barrier(self.next, NULL));
    test_barrier(t, t->size);
    destroy_ring(self);
}

/* Rank 1 is stopped, and rank 2 waits for rank 3. */
static void each_cause_is_named(weft_test *t)
{
    weft_group *front = NULL, *back = make_pair(t, 2, SUBSET);

    if (t->rank < 3)
        CHECK_OK(weft_group_subset(t->group, (int[]){0, 1, 2}, 3, NULL, &front));
    test_barrier(t, t->size);
    if (t->rank == 0) {
        test_stop(t, 1);
        time_out(t, front, TIMEOUT_MS,
                 "rank 2 waits in barrier #1 for rank 3, which is not waiting");
        CHECK_CONTAINS(weft_last_error(), weft_group_host(front, 1) == 0
                                              ? "In the job, rank 1 is stopped; rank 2"
                                              : "rank 1 (no answer");
        test_continue(t, 1);
    }
    if (t->rank != 2)
        await_timeout(t);
    if (back)
        CHECK_OK(weft_barrier(back, NULL));
    weft_group_destroy(front);
    weft_group_destroy(back);
}

/* Ranks 1 and 2 are also ranks 1 and 0 of another job, in which the first waits for the second. */
static void another_job_is_not_followed(weft_test *t)
{
    weft_group *front = make_pair(t, 0, ROOT), *other = NULL;
    weft_group_options options = t->options;

    options.rank = 2 - t->rank;
    options.ranks = 2;
    options.store = &stores[1];
    if (t->rank > 0)
        CHECK_OK(weft_group_create(&options, &other));
    if (t->rank == 0) {
        time_out(t, front, TIMEOUT_MS / 2, "");
        CHECK(!strstr(weft_last_error(), "In the job"));
    }
    if (t->rank == 2)
        await_timeout(t);
    if (other)
        CHECK_OK(weft_barrier(other, NULL));
    weft_group_destroy(front);
    weft_group_destroy(other);
}

/* Rank 1 has waited for rank 2, and is through. */
static void a_wait_that_has_ended_is_forgotten(weft_test *t)
{
    const ring self = make_ring(t, SUBSET);
    int32_t value = 0;

    for (int transfers = 0; transfers < 2 && t->rank > 0; transfers++) {
        weft_group *group = t->rank == 1 ? self.next : self.previous;
        test_sleep(t->rank == 2 ? 0.15 : 0);
        CHECK_OK(transfers ? (t->rank == 1 ? weft_recv : weft_send)(group, INT32(value),
                                                                    2 - t->rank, 0, NULL)
                           : weft_barrier(group, NULL));
    }
    test_barrier(t, t->size);
    if (t->rank == 0) {
        CHECK_OK(weft_group_set_timeout(self.next, 100));
        CHECK_FAILS(weft_barrier(self.next, NULL), WEFT_ERR_TIMEOUT, "waiting for rank 1");
        CHECK(!strstr(weft_last_error(), "In the job"));
    }
    test_barrier(t, t->size);
    destroy_ring(self);
}

typedef enum reaction { DIES, DESTROYS, ABORTS, LINGERS, GOES_ON, REACTIONS } reaction;

/* The last rank dies, which fails rank 2, which fails rank 1, whose reaction rank 0 sees. */
static void the_first_failure_is_passed_on(weft_test *t)
{
    static const char first[] = ". Earlier, in another group: rank 1 (rank 3 of the job) died or "
                                "exited, but rank 0 (rank 2 of the job) needed it in a receive";
    static const struct {
        weft_status status;
        const char *words;
    } outcomes[REACTIONS] = {
        {WEFT_ERR_PEER_LOST, "rank 1 died or exited, but rank 0 needed it in barrier #1. Earlier"},
        {WEFT_ERR_PEER_LOST,
         "rank 1 destroyed its group, but rank 0 needed it in barrier #1. Earlier"},
        {WEFT_ERR_ABORTED, "rank 1 aborted the group: too bad. Earlier"},
        {WEFT_ERR_TIMEOUT, ". In the job, rank 1 had another group fail. Earlier"},
        {WEFT_ERR_PEER_LOST, "rank 1 died or exited, but rank 0 needed it in barrier #2"}};
    const reaction how = t->parameter % REACTIONS;
    ring self = make_ring(t, t->parameter / REACTIONS);

    test_barrier(t, t->size);
    if (t->rank == 1 || t->rank == 2)
        wait_for_next(t, self.next);
    if (t->rank >= 2)
        test_die(t);
    if (how == GOES_ON)
        CHECK_OK(weft_barrier(t->rank == 0 ? self.next : self.previous, NULL));
    test_barrier(t, 2);
    if (t->rank == 0) {
        weft_set_thread_timeout(how == LINGERS ? test_short_timeout(100) : 0);
        CHECK_FAILS(weft_barrier(self.next, NULL), outcomes[how].status, outcomes[how].words);
        CHECK_EQ(strstr(weft_last_error(), first) != NULL, how != GOES_ON);
    } else if (how == DIES || how == GOES_ON) {
        test_die(t);
    } else if (how == ABORTS) {
        weft_group_abort(self.previous, "too bad");
    } else if (how == DESTROYS) {
        weft_group_destroy(self.previous);
        self.previous = NULL;
    }
    if (how != DIES && how != GOES_ON)
        test_barrier(t, 2);
    destroy_ring(self);
}

int main(void)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(stores); i++)
        stores[i] = test_store_create();
    for (uint64_t i = 0; i < 2 * (uint64_t)ENDINGS; i++)
        RUN(a_timeout_follows_the_chain, 4, .parameter = i, .processes = i % ENDINGS == STOPPED,
            .full = test_over_network() && i % 2 == 0);
    RUN(a_long_chain_keeps_its_end, 8, .full = test_over_network());
    RUN(a_chain_passes_through_start_up, 3, .parameter = SUBSET);
    RUN(a_chain_passes_through_start_up, 3, .parameter = ROOT);
    RUN(a_chain_skips_the_ranks_that_have_arrived, 6);
    RUN(a_blocking_wait_counts_most, 3, .parameter = false);
    RUN(a_blocking_wait_counts_most, 3, .parameter = true);
    RUN(a_wait_in_a_callback_is_no_deadlock, 2, .parameter = false);
    RUN(a_wait_in_a_callback_is_no_deadlock, 2, .parameter = true, .full = test_over_network());
    RUN(a_chain_passes_through_a_callback, 3, .processes = true);
    RUN(a_cycle_with_a_way_out_is_no_deadlock, 3);
    RUN(a_call_that_is_held_up_names_the_late_rank, 3, .parameter = false);
    RUN(a_call_that_is_held_up_names_the_late_rank, 3, .parameter = true);
    RUN(each_cause_is_named, 4, .processes = true);
    RUN(another_job_is_not_followed, 3);
    RUN(a_wait_that_has_ended_is_forgotten, 3);
    for (uint64_t i = 0; i < REACTIONS + 1; i++)
        RUN(the_first_failure_is_passed_on, 4, .parameter = i, .processes = true,
            .full = test_over_network() && i != DIES && i != GOES_ON);
    return test_finish();
}
