/* The one-copy path, with a kernel that reads, refuses, or takes too long. */
#include "support/cases.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { COUNT = 40001 }; /* of int64: too many for an eager message */

typedef enum behaviour { READS, REFUSES, READS_HALF, STALLS } behaviour;

static _Thread_local behaviour kernel;
static _Thread_local int reads;
static _Thread_local test_common *common;

/* Takes the place of the C library's. A stall lasts from flag 0 to flag 1. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
ssize_t process_vm_readv(pid_t process, const struct iovec *local, unsigned long local_count,
                         const struct iovec *remote, unsigned long remote_count,
                         unsigned long flags)
{
    const struct iovec half = {local->iov_base, local->iov_len / 2};

    reads++;
    if (kernel == REFUSES) {
        errno = EPERM;
        return -1;
    }
    if (kernel == STALLS) {
        atomic_store(&common->flags[0], 1);
        test_await(&common->flags[1], 1);
    }
    return syscall(SYS_process_vm_readv, process, kernel == READS_HALF ? &half : local, local_count,
                   remote, remote_count, flags);
}

static void join(weft_test *t, const char *setting)
{
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* for Yama */
    if (setting)
        setenv("WEFT_ONE_COPY", setting, true);
    CHECK_OK(weft_group_create(&t->options, &t->group));
    common = t->common;
    reads = 0;
}

static int64_t reads_of_all(weft_test *t)
{
    int64_t total[] = {reads};

    CHECK_OK(weft_all_reduce(t->group, BUFFER(total, WEFT_INT64), BUFFER(total, WEFT_INT64),
                             WEFT_SUM, NULL));
    reads = 0;
    return total[0];
}

static void run_case(weft_test *t, case_kind kind, uint64_t seed)
{
    case_run((test_case){t->group, kind, WEFT_INT64, WEFT_SUM, COUNT, seed, seed % 2}, false);
}

/* Each rank sends to the next. A late receiver finds the RTS among the unexpected messages. */
static void pass_around(weft_test *t, bool is_late)
{
    const int next = (t->rank + 1) % t->size, previous = (t->rank + t->size - 1) % t->size;
    int64_t *sent = test_alloc(COUNT * sizeof *sent), *got = test_alloc(COUNT * sizeof *got);
    int32_t word = 0, other;
    weft_work *work;

    for (size_t i = 0; i < COUNT; i++)
        sent[i] = (int64_t)weft_hash((uint64_t)t->rank, i);
    CHECK_OK(weft_send(t->group, (weft_buffer){sent, COUNT, WEFT_INT64}, next, 0, &work));
    if (is_late)
        CHECK_OK(weft_batch_send_recv(t->group,
                                      (weft_p2p_op[]){{WEFT_SEND, INT32(word), next, 1},
                                                      {WEFT_RECV, INT32(other), previous, 1}},
                                      2, NULL));
    CHECK_OK(weft_recv(t->group, (weft_buffer){got, COUNT, WEFT_INT64}, previous, 0, NULL));
    test_complete(work);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(got[i] == (int64_t)weft_hash((uint64_t)previous, i));
    free(sent);
    free(got);
}

static void every_collective_is_right(weft_test *t)
{
    join(t, NULL);
    for (case_kind kind = 0; kind < CASE_KINDS; kind++)
        for (uint64_t seed = 0; seed < 2; seed++)
            run_case(t, kind, seed);
    reads = 0;
    run_case(t, CASE_ALL_TO_ALL, 0);
    CHECK_EQ(reads, t->size - 1);
    pass_around(t, false);
    pass_around(t, true);
}

/* Blocking calls, since the count of reads is this thread's. */
static void send_to_rank_1(weft_test *t)
{
    static _Thread_local int64_t data[COUNT];

    for (size_t i = 0; i < COUNT; i++)
        data[i] = t->rank == 0 ? (int64_t)i : -1;
    if (t->rank == 0)
        CHECK_OK(weft_send(t->group, BUFFER(data, WEFT_INT64), 1, 0, NULL));
    if (t->rank == 1)
        CHECK_OK(weft_recv(t->group, BUFFER(data, WEFT_INT64), 0, 0, NULL));
    for (size_t i = 0; i < COUNT && t->rank < 2; i++)
        CHECK_EQ(data[i], i);
}

static void one_failure_makes_all_ranks_stage(weft_test *t)
{
    join(t, NULL);
    send_to_rank_1(t);
    CHECK_EQ(reads_of_all(t), 1);
    kernel = t->rank == 1 ? (behaviour)t->parameter : READS;
    for (int again = 0; again < 2; again++) {
        run_case(t, CASE_ALL_TO_ALL, 0);
        CHECK_EQ(reads_of_all(t) > 0, !again);
        send_to_rank_1(t);
        CHECK_EQ(reads_of_all(t), !again);
    }
}

static void a_rank_that_opts_out_neither_reads_nor_is_read(weft_test *t)
{
    const uint64_t unwilling = t->parameter;

    join(t, (uint64_t)t->rank == unwilling ? "0" : "1");
    run_case(t, CASE_ALL_TO_ALL, 0);
    send_to_rank_1(t);
    CHECK_EQ(reads_of_all(t), 0);
}

/* The sender's call fails during the read, and its caller reuses the buffer. */
static void a_late_read_is_never_a_success(weft_test *t)
{
    static _Thread_local int64_t data[COUNT];
    const weft_buffer buffer = BUFFER(data, WEFT_INT64);
    const bool is_collective = t->parameter;
    weft_work *work;

    join(t, NULL);
    if (t->rank == 1) {
        kernel = STALLS;
        CHECK_EQ(is_collective ? weft_broadcast(t->group, buffer, 0, NULL)
                               : weft_recv(t->group, buffer, 0, 0, NULL),
                 WEFT_ERR_ABORTED);
        return;
    }
    CHECK_OK(is_collective ? weft_broadcast(t->group, buffer, 0, &work)
                           : weft_send(t->group, buffer, 1, 0, &work));
    test_await(&t->common->flags[0], 1);
    weft_group_abort(t->group, "the test is over");
    CHECK_EQ(weft_work_wait(work, 0), WEFT_ERR_ABORTED);
    weft_work_release(work);
    memset(data, 1, sizeof data);
    atomic_store(&t->common->flags[1], 1);
}

static void a_bad_setting_is_refused(weft_test *t)
{
    setenv("WEFT_ONE_COPY", "perhaps", true);
    CHECK_FAILS(weft_group_create(&t->options, &t->group), WEFT_ERR_INVALID,
                "WEFT_ONE_COPY is \"perhaps\"");
}

int main(void)
{
    char from = 0, to;

    if (process_vm_readv(getpid(), &(struct iovec){&to, 1}, 1, &(struct iovec){&from, 1}, 1, 0) <
        0) {
        test_skip("one_copy", "the kernel refuses process_vm_readv");
        return test_finish();
    }
    setenv("WEFT_ONE_COPY", "1", true);
    for (int ranks = 2; ranks <= 3; ranks++) {
        RUN(every_collective_is_right, ranks, .no_group = true);
        RUN(one_failure_makes_all_ranks_stage, ranks, ranks == 2 ? READS_HALF : REFUSES,
            .no_group = true);
    }
    for (uint64_t either = 0; either < 2; either++) {
        RUN(a_rank_that_opts_out_neither_reads_nor_is_read, 2, either, .no_group = true,
            .processes = true);
        RUN(a_late_read_is_never_a_success, 2, either, .no_group = true);
    }
    RUN(a_bad_setting_is_refused, 1, .no_group = true);
    return test_finish();
}
