/* Calls, their buffers' streams and the group's own streams. */
#include "support/harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static weft_status plus_one(void *value)
{
    *(int32_t *)value += 1;
    return WEFT_OK;
}

static weft_status fail(void *message)
{
    return weft_set_error(WEFT_ERR_FUNCTION, message);
}

static void a_blocking_call_blocks_only_the_stream(weft_test *t)
{
    int32_t value = 0;
    weft_buffer buffer = INT32(value);

    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &buffer.stream));
    CHECK_OK(weft_stream_run(buffer.stream, test_hold, &t->common->flags[t->rank], NULL));
    CHECK_OK(weft_stream_run(buffer.stream, plus_one, &value, NULL));
    CHECK_OK(weft_all_reduce(t->group, buffer, buffer, WEFT_SUM, NULL));
    CHECK_OK(weft_stream_run(buffer.stream, plus_one, &value, NULL));
    CHECK_OK((t->rank == 0 ? weft_send : weft_recv)(t->group, buffer, 1 - t->rank, 0, NULL));
    CHECK_OK(weft_stream_run(buffer.stream, plus_one, &value, NULL));
    t->common->flags[t->rank] = 1;
    CHECK_OK(weft_stream_wait(buffer.stream, 0));
    CHECK_EQ(value, 4);
    weft_stream_release(buffer.stream);
}

static void nobody_consumes_stale_data(weft_test *t)
{
    const weft_status status = t->rank == 0 ? WEFT_ERR_FUNCTION : WEFT_ERR_REFUSED;
    int32_t value = 5;
    weft_buffer buffer = INT32(value);

    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &buffer.stream));
    for (int p2p = 0; p2p < 2; p2p++) {
        if (t->rank == 0)
            CHECK_OK(weft_stream_run(buffer.stream, fail, "no data", NULL));
        if (p2p)
            CHECK_OK(
                (t->rank == 0 ? weft_send : weft_recv)(t->group, buffer, 1 - t->rank, 0, NULL));
        else
            CHECK_OK(weft_all_reduce(t->group, buffer, buffer, WEFT_SUM, NULL));
        CHECK_OK(weft_stream_run(buffer.stream, plus_one, &value, NULL));
        CHECK_FAILS(weft_stream_wait(buffer.stream, 0), status, "no data");
        CHECK_EQ(value, 5);
        test_group_works(t->group);
    }
    weft_stream_release(buffer.stream);
}

static weft_status use_group(void *group)
{
    test_group_works(group);
    return WEFT_OK;
}

static void callers_order_work_against_the_groups_stream(weft_test *t)
{
    weft_stream *stream, *again, *p2p;
    weft_work *work = NULL;
    int32_t value = 0;

    if (t->rank == 0) /* one rank's stream is made by a collective, the other's by the query */
        CHECK_OK(weft_barrier(t->group, &work));
    CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &stream));
    if (t->rank == 1)
        CHECK_OK(weft_barrier(t->group, &work));
    weft_work_release(work);

    CHECK_OK(weft_stream_from_id(weft_stream_id(stream), &again));
    CHECK_OK(weft_stream_run(again, test_hold, &t->common->flags[t->rank], NULL));
    CHECK_OK(weft_stream_run(again, plus_one, &value, NULL));
    CHECK_OK(weft_all_reduce(t->group, INT32(value), INT32(value), WEFT_SUM, &work));
    CHECK_OK(weft_stream_run(again, plus_one, &value, NULL));
    CHECK_OK(weft_stream_run(again, use_group, t->group, NULL));
    t->common->flags[t->rank] = 1;
    CHECK_OK(weft_stream_wait(stream, 0));
    CHECK_EQ(value, 3);

    weft_stream_release(stream);
    CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &again));
    CHECK_OK(weft_group_p2p_stream(t->group, WEFT_HOST, &p2p));
    CHECK(again == stream && p2p != stream && weft_stream_id(stream) > 0);
    CHECK_FAILS(weft_group_p2p_stream(t->group, 3, &p2p), WEFT_ERR_INVALID, "device is 3");

    weft_group_destroy(t->group);
    t->group = NULL;
    test_complete(work); /* a handle outlives its group */
}

static void groups_may_be_queued_in_opposite_orders(weft_test *t)
{
    weft_group *groups[2] = {t->group};
    weft_work *works[2];

    CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &groups[1]));
    for (int i = 0; i < 2; i++)
        CHECK_OK(weft_barrier(groups[i ^ t->rank], &works[i]));
    test_complete(works[0]);
    test_complete(works[1]);
    weft_group_destroy(groups[1]);
}

static weft_priority priority_of(weft_group *group)
{
    weft_stream *stream;
    CHECK_OK(weft_group_collective_stream(group, WEFT_HOST, &stream));
    return weft_stream_priority(stream);
}

static void priority_is_read_when_the_stream_is_made(weft_test *t)
{
    weft_group *by_option, *by_variable;
    weft_stream *stream;

    CHECK_OK(weft_group_create(&t->options, &by_variable));
    t->options.high_priority = 1;
    CHECK_OK(weft_group_create(&t->options, &by_option));
    CHECK_OK(weft_barrier(by_option, NULL));
    CHECK_EQ(priority_of(by_option), WEFT_PRIORITY_HIGH);
    CHECK_EQ(priority_of(t->group), WEFT_PRIORITY_NORMAL);
    setenv("WEFT_HIGH_PRIORITY", "maybe", true);
    CHECK_FAILS(weft_group_collective_stream(by_variable, WEFT_HOST, &stream), WEFT_ERR_INVALID,
                "WEFT_HIGH_PRIORITY is \"maybe\"");
    setenv("WEFT_HIGH_PRIORITY", "Yes", true);
    CHECK_EQ(priority_of(by_variable), WEFT_PRIORITY_HIGH);
    CHECK_EQ(priority_of(t->group), WEFT_PRIORITY_NORMAL);
    weft_group_destroy(by_option);
    weft_group_destroy(by_variable);
}

static void a_full_queue_refuses(weft_test *t)
{
    weft_stream *stream;
    weft_work *work;
    int32_t value = 0;

    if (t->rank == 1) {
        CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_REFUSED, "65536 unfinished entries");
    } else {
        CHECK_OK(weft_group_collective_stream(t->group, WEFT_HOST, &stream));
        CHECK_OK(weft_stream_run(stream, test_hold, &t->common->flags[0], NULL));
        for (int i = 1; i < WEFT_MAX_QUEUED; i++)
            CHECK_OK(weft_stream_run(stream, plus_one, &value, NULL));
        CHECK_FAILS(weft_barrier(t->group, &work), WEFT_ERR_RESOURCE, "which is the limit");
        t->common->flags[0] = 1;
        CHECK_OK(weft_stream_wait(stream, 0));
    }
    test_group_works(t->group);
}

/* From here on, any system call but these kills the process. Some clocks need the kernel. */
static void forbid_system_calls(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog filter = {WEFT_COUNT_OF(rules), rules};

    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

/* On one rank, where nothing waits: a wait that lasts does sleep. */
static void an_idle_blocking_call_stays_in_user_space(weft_test *t)
{
    int32_t value = 1;

    test_group_works(t->group);
    forbid_system_calls();
    for (int i = 0; i < 1000; i++) { /* CHECK_OK may sleep */
        CHECK_EQ(weft_all_reduce(t->group, INT32(value), INT32(value), WEFT_SUM, NULL), WEFT_OK);
        CHECK_EQ(value, 1);
    }
    _Exit(EXIT_SUCCESS);
}

int main(void)
{
    RUN(a_blocking_call_blocks_only_the_stream, 2);
    RUN(nobody_consumes_stale_data, 2);
    RUN(callers_order_work_against_the_groups_stream, 2);
    RUN(groups_may_be_queued_in_opposite_orders, 2);
    RUN(priority_is_read_when_the_stream_is_made, 1);
    RUN(a_full_queue_refuses, 2);
    if (!TEST_SANITIZED)
        RUN(an_idle_blocking_call_stays_in_user_space, 1);
    return test_finish();
}
