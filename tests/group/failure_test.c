/* Ranks that die, leave, stall, abort, fork or run out of memory. */
#include "support/harness.h"
#include "support/suspension.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LARGE = 8 << 20 };

typedef enum ending { KILLED, CRASHED, EXITED, DESTROYED, KILLED_WITH_CHILD, ENDINGS } ending;
typedef enum waiting {
    IN_BARRIER,
    IN_HANDLE,
    IN_RECV,
    IN_LARGE_SEND,
    IN_TRANSFERS,
    WAITINGS
} waiting;

static void leave(weft_test *t, ending how)
{
    t->common->may_die[t->rank] = true;
    t->common->may_crash[t->rank] = how == CRASHED;
    if (how == KILLED_WITH_CHILD && fork() == 0) {
        test_await(&t->common->finished, t->size - 1);
        _exit(EXIT_SUCCESS);
    }
    t->common->when = test_seconds();
    if (how == DESTROYED) {
        weft_group_finalize(t->group, 1); /* in the middle of any pending calls */
        weft_group_destroy(t->group);
        t->group = NULL;
        test_await(&t->common->finished, t->size - 1);
    } else if (how == EXITED) {
        _exit(EXIT_SUCCESS);
    } else {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(SIGSEGV, SIG_DFL);
        raise(how == CRASHED ? SIGSEGV : SIGKILL);
    }
}

/* Waits for rank 1 in one of several ways. */
static weft_status wait_in(weft_test *t, waiting where, weft_buffer large)
{
    weft_status status = WEFT_OK;
    weft_work *work = NULL;

    if (where == IN_BARRIER || where == IN_HANDLE)
        status = weft_barrier(t->group, where == IN_HANDLE ? &work : NULL);
    else if (where != IN_TRANSFERS)
        status = (where == IN_RECV ? weft_recv : weft_send)(t->group, large, 1, 9, NULL);
    while (where == IN_TRANSFERS && status == WEFT_OK)
        status = weft_all_reduce(t->group, large, large, WEFT_SUM, NULL);
    if (work)
        status = weft_work_wait(work, 0);
    weft_work_release(work);
    return status;
}

static weft_buffer large_buffer(void)
{
    static char data[TEST_MAX_RANKS][LARGE];
    static atomic_int used;
    return (weft_buffer){data[used++], LARGE, WEFT_UINT8, NULL};
}

static void survivors_name_the_lost_rank(weft_test *t)
{
    const ending how = t->parameter % ENDINGS;
    const waiting where = t->parameter / ENDINGS;
    const char *cause = how == DESTROYED ? "rank 1 destroyed its group" : "rank 1 died or exited";
    const weft_buffer large = large_buffer();
    weft_work *work;

    test_group_works(t->group);
    test_barrier(t, t->size);
    if (t->rank == 1) {
        for (int i = 0; where == IN_TRANSFERS && i < 1000 &&
                        weft_all_reduce(t->group, large, large, WEFT_SUM, &work) == WEFT_OK;
             i++)
            weft_work_release(work);
        test_sleep(0.02);
        leave(t, how);
        return;
    }
    CHECK_FAILS(wait_in(t, where, large), WEFT_ERR_PEER_LOST, cause);
    CHECK(test_is_within(t, test_over_network() ? 2 : 1));
    CHECK_FAILS(weft_barrier(t->group, &work), WEFT_ERR_PEER_LOST, cause);
    CHECK_FAILS(weft_send(t->group, large, t->rank, 0, NULL), WEFT_ERR_PEER_LOST, cause);
}

static void a_rank_may_exit_after_its_last_call(weft_test *t)
{
    int32_t value = t->rank == 1 ? 42 : 0;

    test_group_works(t->group);
    test_barrier(t, t->size);
    if (t->rank == 1) {
        CHECK_OK(weft_send(t->group, INT32(value), 0, 0, NULL));
        test_die(t);
    }
    while (!weft_group_is_gone(t->group, 1))
        test_sleep(0.001);
    CHECK_OK(weft_recv(t->group, INT32(value), 1, 0, NULL));
    CHECK_EQ(value, 42);
    CHECK_FAILS(weft_send(t->group, INT32(value), 1, 0, NULL), WEFT_ERR_PEER_LOST, "rank 1 died");
}

static void messages_use_the_jobs_ranks_too(weft_test *t)
{
    weft_group *group;

    if (t->rank == 0)
        return;
    CHECK_OK(weft_group_subset(t->group, (int[]){2, 1}, 2, NULL, &group));
    if (t->rank == 1)
        CHECK_FAILS(weft_barrier(group, NULL), WEFT_ERR_PEER_LOST,
                    "rank 0 (rank 2 of the job) destroyed its group");
    weft_group_destroy(group);
}

static double cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Rank 1 is stopped and rank 2 busy in another group, while rank 0 waits. */
static void a_timeout_names_the_late_ranks(weft_test *t)
{
    const waiting where = t->parameter;
    const weft_buffer large = large_buffer();
    weft_group *other;
    int32_t value = 0;

    CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &other));
    test_group_works(t->group);
    test_barrier(t, t->size);
    if (t->rank == 1)
        test_await(&t->common->flags[0], 1);
    if (t->rank == 2)
        CHECK_OK(weft_recv(other, INT32(value), 0, 0, NULL));
    if (t->rank == 0) {
        const uint64_t timeout_ms = test_short_timeout(1500);
        test_stop(t, 1);
        t->common->flags[0] = 1;
        CHECK_OK(weft_group_set_timeout(t->group, timeout_ms));
        const double start = test_seconds(), cpu_start = cpu_seconds();
        char words[256];
        /* Only shared memory shows what a stopped rank did last. */
        snprintf(words, sizeof words, "%s (its timeout is %g s), waiting for rank 1 (%s)%s",
                 where <= IN_HANDLE ? "rank 0 timed out in barrier #3" : "with tag 9",
                 (double)timeout_ms / 1000,
                 test_over_network() ? "no answer: stopped or cut off" : "last call: all_reduce #2",
                 where <= IN_HANDLE ? ", rank 2 (last call: all_reduce #2)" : "");
        CHECK_FAILS(wait_in(t, where, large), WEFT_ERR_TIMEOUT, words);
        CHECK(test_seconds() - start >= (double)timeout_ms / 1000);
        const double share = (cpu_seconds() - cpu_start) / (test_seconds() - start);
        CHECK(share < (test_is_full() ? 0.02 : 0.1) || TEST_SANITIZED);
        CHECK_OK(weft_send(other, INT32(value), 2, 0, NULL));
        test_continue(t, 1);
    }
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "rank 0 timed out");
    test_group_works(other);
    weft_group_destroy(other);
}

static void *abort_soon(void *group)
{
    test_sleep(0.05);
    weft_group_abort(group, "enough");
    return NULL;
}

static void abort_ends_every_wait(weft_test *t)
{
    weft_buffer large = large_buffer();
    weft_work *pending[2];
    pthread_t thread;
    int32_t value;

    if (t->rank == 1) {
        test_await(&t->common->finished, t->size - 1);
        return;
    }
    weft_buffer held = INT32(value);
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &held.stream));
    CHECK_OK(weft_stream_run(held.stream, test_hold, &t->common->flags[t->rank], NULL));
    CHECK_OK(weft_recv(t->group, (weft_buffer){NULL, 0, WEFT_BYTES, NULL}, 1, 0, &pending[0]));
    CHECK_OK(weft_broadcast(t->group, held, 1, &pending[1]));
    test_barrier(t, t->size - 1);
    const bool aborts = t->rank == 0;
    if (aborts)
        CHECK_EQ(pthread_create(&thread, NULL, abort_soon, t->group), 0);
    CHECK_FAILS(wait_in(t, t->parameter, large), WEFT_ERR_ABORTED,
                "rank 0 aborted the group: enough");
    for (int i = 0; i < 2; i++) {
        CHECK_FAILS(weft_work_wait(pending[i], 0), WEFT_ERR_ABORTED, "enough");
        weft_work_release(pending[i]);
    }
    if (aborts)
        pthread_join(thread, NULL);
    t->common->flags[t->rank] = 1;
    CHECK_OK(weft_stream_wait(held.stream, 0));
    weft_stream_release(held.stream);
}

static void work_that_outlasts_finalizing_fails(weft_test *t)
{
    const weft_buffer large = large_buffer();
    weft_work *pending[3];

    if (t->rank == 1) {
        test_await(&t->common->finished, 1);
        CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_PEER_LOST,
                    "rank 0 destroyed its group during barrier #1");
        return;
    }
    CHECK_OK(weft_barrier(t->group, &pending[0]));
    CHECK_OK(weft_barrier(t->group, &pending[1]));
    CHECK_OK(weft_send(t->group, large, 1, 0, &pending[2]));
    CHECK_EQ(weft_group_finalize(t->group, 1), WEFT_ERR_TIMEOUT);
    weft_group_destroy(t->group);
    t->group = NULL;
    for (int i = 0; i < 3; i++) {
        CHECK(weft_work_done(pending[i]) && weft_work_wait(pending[i], 0) != WEFT_OK);
        CHECK_CONTAINS(weft_last_error(), "destroyed");
        weft_work_release(pending[i]);
    }
}

static void an_interrupt_ends_the_wait(weft_test *t)
{
    if (t->rank == 1) {
        test_await(&t->common->flags[0], 1);
        if (t->parameter == IN_HANDLE) /* the work went on */
            CHECK_OK(weft_barrier(t->group, NULL));
        else
            CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_ABORTED,
                        "rank 0 was interrupted in");
        return;
    }
    weft_set_interrupt_check(test_always);
    CHECK_FAILS(wait_in(t, t->parameter, large_buffer()), WEFT_ERR_INTERRUPTED, "interrupted");
    t->common->flags[0] = 1;
    test_await(&t->common->finished, 1);
}

static weft_group *interrupted_group;

static bool call_again(void)
{
    CHECK_FAILS(weft_barrier(interrupted_group, NULL), WEFT_ERR_ABORTED,
                "in the middle of another");
    return false;
}

static void a_collective_inside_a_collective_is_an_error(weft_test *t)
{
    if (t->rank == 1)
        test_await(&t->common->finished, 1);
    interrupted_group = t->group;
    weft_set_interrupt_check(call_again);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_ABORTED, "a signal handler called it");
}

/* The parameter says what holds the stream: 0 a wait for other work, 1 a function. */
static void a_held_stream_does_not_hold_the_caller(weft_test *t)
{
    weft_stream *own, *other;
    weft_work *held;
    pthread_t thread;

    CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &own));
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &other));
    CHECK_OK(
        weft_stream_run(t->parameter == 0 ? other : own, test_hold, &t->common->flags[0], &held));
    if (t->parameter == 0) {
        CHECK_OK(weft_group_set_timeout(t->group, 200));
        CHECK_OK(weft_stream_wait_for(own, held));
        CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, "waiting for other work");
    } else {
        CHECK_EQ(pthread_create(&thread, NULL, abort_soon, t->group), 0);
        CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_ABORTED, "enough");
        pthread_join(thread, NULL);
    }
    t->common->flags[0] = 1;
    test_complete(held);
    weft_stream_release(other);
}

static weft_status destroy(void *group)
{
    weft_group_destroy(group);
    return WEFT_OK;
}

static void a_group_may_be_destroyed_on_its_own_stream(weft_test *t)
{
    weft_stream *own;
    weft_work *queued;

    CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &own));
    CHECK_OK(weft_stream_run(own, test_hold, &t->common->flags[0], NULL));
    CHECK_OK(weft_stream_run(own, destroy, t->group, NULL));
    CHECK_OK(weft_recv(t->group, (weft_buffer){NULL, 0, WEFT_BYTES, own}, 0, 0, &queued));
    t->group = NULL;
    t->common->flags[0] = 1;
    CHECK_FAILS(weft_work_wait(queued, 0), WEFT_ERR_ABORTED, "destroyed");
    weft_work_release(queued);
    test_await_no_threads();
}

static void use_parents_handles(weft_test *t, weft_stream *stream, weft_work *work, int32_t *shared)
{
    weft_group *own;

    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_FORKED,
                "barrier: this group belongs to the parent process");
    CHECK_EQ(weft_send(t->group, INT32(*shared), 0, 0, NULL), WEFT_ERR_FORKED);
    CHECK_EQ(weft_stream_wait(stream, 0), WEFT_ERR_FORKED);
    CHECK_EQ(weft_work_wait(work, 0), WEFT_ERR_FORKED);
    CHECK_OK(weft_free(shared));
    weft_group_abort(t->group, NULL);
    weft_group_destroy(t->group);

    if (!test_over_network()) {
        CHECK_OK(weft_group_create(&t->options, &own));
        test_group_works(own);
    } else if (!TEST_UNDER_TSAN) { /* which has no UCX, and lets a fork start no thread */
        CHECK_FAILS(weft_group_create(&t->options, &own), WEFT_ERR_FORKED, "with spawn or exec");
    }
    _exit(EXIT_SUCCESS);
}

static void a_forked_child_cannot_harm_its_parent(weft_test *t)
{
    weft_stream *stream;
    weft_work *work;
    int32_t *shared;
    int status;

    CHECK_OK(weft_alloc(t->group, sizeof *shared, (void **)&shared));
    *shared = 42;
    CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &stream));
    CHECK_OK(weft_barrier(t->group, &work));
    if (TEST_SANITIZED) /* a thread inside their allocator would leave the child's locked */
        CHECK_OK(weft_stream_wait(stream, 0));
    const pid_t child = fork();
    if (child == 0)
        use_parents_handles(t, stream, work, shared);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    test_complete(work);
    if (t->rank == 0) /* long enough for the other rank to check on this one */
        test_sleep(0.15);
    test_group_works(t->group);
    CHECK_EQ(*shared, 42);
    CHECK_OK(weft_free(shared));
}

static void memory_runs_out(weft_test *t)
{
    const weft_status status = t->rank == 1 ? WEFT_ERR_RESOURCE : WEFT_ERR_REFUSED;
    struct rlimit limit;
    weft_work *work;
    void *memory;

    CHECK_FAILS(weft_alloc(t->group, t->rank == 1 ? SIZE_MAX : 8, &memory),
                test_over_network() ? status : WEFT_ERR_RESOURCE,
                "rank 1 asks for 18446744073709551615 bytes");
    if (TEST_SANITIZED || test_over_network()) /* neither they nor UCX live within a limit */
        return;
    getrlimit(RLIMIT_AS, &limit);
    if (t->rank == 1)
        setrlimit(RLIMIT_AS, &(struct rlimit){0, limit.rlim_max});
    CHECK_FAILS(weft_alloc(t->group, 1 << 20, &memory), status,
                "cannot map 2097152 bytes of shared memory");
    CHECK(memory == NULL);
    test_group_works(t->group);

    /* Without a thread the rank cannot queue the call, but it can still refuse it. */
    CHECK_FAILS(weft_barrier(t->group, t->rank == 1 ? &work : NULL), status,
                "cannot start the thread weft-stream");
    setrlimit(RLIMIT_AS, &limit);
    test_group_works(t->group);
}

int main(void)
{
    for (uint64_t i = 0; i < (uint64_t)ENDINGS * WAITINGS; i++)
        if (test_takes_case(i, 6))
            RUN(survivors_name_the_lost_rank, 3, .parameter = i,
                .processes = i % ENDINGS != DESTROYED);
    for (waiting where = 0; where < IN_TRANSFERS; where++) {
        if (test_takes_case(where, IN_TRANSFERS))
            RUN(a_timeout_names_the_late_ranks, 3, .parameter = where, .processes = true);
        RUN(abort_ends_every_wait, 3, .parameter = where);
        RUN(an_interrupt_ends_the_wait, 2, .parameter = where, .processes = true);
    }
    RUN(a_rank_may_exit_after_its_last_call, 2, .processes = true);
    RUN(messages_use_the_jobs_ranks_too, 3);
    RUN(work_that_outlasts_finalizing_fails, 2);
    RUN(a_collective_inside_a_collective_is_an_error, 2, .processes = true);
    RUN(a_held_stream_does_not_hold_the_caller, 1, .parameter = 0);
    RUN(a_held_stream_does_not_hold_the_caller, 1, .parameter = 1);
    RUN(a_group_may_be_destroyed_on_its_own_stream, 1);
    if (test_takes_case(0, 2))
        RUN(a_forked_child_cannot_harm_its_parent, 2, .processes = true);
    RUN(memory_runs_out, 2, .processes = true);
    return test_finish();
}
