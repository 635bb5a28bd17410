/* Groups large enough to take the paths that avoid work for each pair of ranks. With
 * WEFT_TEST_SCALE=1 they have hundreds or thousands of ranks, and need the machine to themselves.
 */
#include "scale/collectives.h"
#include "scale/jobs.h"
#include "support/costs.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { SOME = 72, HOST_RANKS = 8, VICTIM = 37 };

static job_layout layout; /* of the running case */

static void exchange_with_neighbours(weft_group *group)
{
    const int rank = weft_group_rank(group), size = weft_group_size(group);
    const int before = (rank + size - 1) % size;
    int32_t own = rank, other = -1;
    const weft_p2p_op ops[] = {{WEFT_RECV, INT32(other), before},
                               {WEFT_SEND, INT32(own), (rank + 1) % size}};

    CHECK_OK(weft_batch_send_recv(group, ops, 2, NULL));
    CHECK_EQ(other, before);
}

static void split_in_reverse(weft_group *group)
{
    const int rank = weft_group_rank(group), size = weft_group_size(group);
    weft_group *half;

    CHECK_OK(weft_group_split(group, rank % 2, -rank, NULL, &half));
    CHECK_EQ(weft_group_rank(half), (size - 1 - rank) / 2);
    check_all_reduce(half, 3);
    weft_group_destroy(half);
}

/* The counts reach inline data, each size of slot, and several chunks of a pair buffer. */
static void every_collective(weft_group *group)
{
    check_every_collective(group, 1);
    check_every_collective(group, 100);
    check_every_collective(group, weft_group_size(group) > SOME ? 200 : 1100);
    check_all_reduce(group, 40001);
    check_broadcast(group, 100001);
    exchange_with_neighbours(group);
    split_in_reverse(group);
    if (layout.hosts > 1)
        test_check_costs(group, (256 << 10) / (size_t)weft_group_size(group) / 64 * 64, false);
}

static void small_calls(weft_group *group)
{
    test_check_small_costs(group);
    check_all_reduce(group, 4);
    check_broadcast(group, 100);
    exchange_with_neighbours(group);
    CHECK_OK(weft_barrier(group, NULL));
}

static void mismatches(weft_group *group)
{
    const int rank = weft_group_rank(group);
    const size_t size = (size_t)weft_group_size(group);
    int32_t *data = test_alloc(2 * size * sizeof *data);
    int64_t *ones = test_alloc(2 * size * sizeof *ones), *expected = ones + size;

    for (size_t i = 0; i < 2 * size; i++)
        ones[i] = 1;
    expected[70] = rank != VICTIM;
    expected[71] = rank != 2;
    CHECK_FAILS(weft_all_to_all_v(group, (weft_buffer){data, size, WEFT_INT32},
                                  (weft_buffer){data + size, size, WEFT_INT32}, ones, expected,
                                  size, NULL),
                WEFT_ERR_MISMATCH, "rank 70 sends 1 elements to rank 37, which expects 0");
    CHECK_FAILS(weft_broadcast(group, INT32(*data), rank == VICTIM, NULL), WEFT_ERR_MISMATCH,
                "rank 37 has root 1");
    check_all_reduce(group, 1);
    free(data);
    free(ones);
}

static void overlaps(weft_group *group)
{
    const int rank = weft_group_rank(group);
    int32_t data[2 * SOME] = {0}, own = 0;
    weft_buffer src[SOME], dst[SOME];

    for (int i = 0; i < SOME; i++) {
        src[i] = INT32(data[i * 10 % (2 * SOME)]);
        dst[i] = INT32(data[i * 10 % (2 * SOME) + 1]);
    }
    src[3] = src[60]; /* blocks that are only read may overlap */
    CHECK_OK(weft_all_to_all_list(group, src, dst, SOME, NULL));
    CHECK_OK(weft_all_gather_list(group, INT32(own), dst, SOME, NULL));
    CHECK_FAILS(weft_all_gather_list(group, INT32(own), src, SOME, NULL), WEFT_ERR_INVALID,
                "block 60: it overlaps block 3");
    dst[66] = rank == VICTIM ? src[9] : dst[66];
    CHECK_FAILS(weft_all_to_all_list(group, src, dst, SOME, NULL),
                rank == VICTIM ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED, "block 66 overlaps");
}

static void death(weft_group *group)
{
    const weft_status first = weft_barrier(group, NULL);

    if (weft_group_rank(group) == VICTIM)
        raise(SIGKILL);
    CHECK_FAILS(first != WEFT_OK ? first : weft_barrier(group, NULL), WEFT_ERR_PEER_LOST,
                "rank 37 died");
}

/* The late rank waits for a message that never comes, which ends with the group. Across hosts a
 * timeout may name only the first ranks of a chain, if the machine is too busy to trace it all. */
static void late_rank(weft_group *group)
{
    int32_t unused;

    CHECK_OK(weft_barrier(group, NULL));
    if (weft_group_rank(group) == VICTIM) {
        CHECK_EQ(weft_recv(group, INT32(unused), VICTIM + 1, 0, NULL), WEFT_ERR_TIMEOUT);
        return;
    }
    CHECK_OK(weft_group_set_timeout(group, 3000));
    CHECK_FAILS(weft_barrier(group, NULL), WEFT_ERR_TIMEOUT,
                layout.hosts == 1 ? "waiting for rank 37 (last call: recv)" : "waiting for rank");
}

static void (*function)(weft_group *);

static void run_job(weft_test *t)
{
    const double start = test_seconds();

    (void)t;
    job_run(layout, function, layout.processes - (function == death));
    printf("%d ranks on %d hosts in %d processes: %.1f s\n", layout.ranks, layout.hosts,
           layout.processes, test_seconds() - start);
}

#define RUN_JOB(each, ...)                                  \
    (function = (each), layout = (job_layout){__VA_ARGS__}, \
     test_run(#each, run_job, (test_setup){1, .no_group = true}))

static weft_status create_alone(weft_test *t, int ranks, const char *backend)
{
    t->options.ranks = ranks;
    t->options.backend = backend;
    return weft_group_create(&t->options, &t->group);
}

/* No peer comes, so only a refusal that waits for nobody ends these. */
static void limits_are_refused_at_once(weft_test *t)
{
    CHECK_FAILS(create_alone(t, WEFT_MAX_RANKS + 1, NULL), WEFT_ERR_INVALID, "from 1 to 16384");
    CHECK_FAILS(create_alone(t, WEFT_MAX_LOCAL_RANKS + 1, "shm"), WEFT_ERR_RESOURCE,
                "4097 ranks on this host, but a host may have at most 4096");
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 4096}) == 0);
    CHECK_FAILS(create_alone(t, WEFT_MAX_RANKS, NULL), WEFT_ERR_RESOURCE,
                "rank 0, which admits 16384 ranks, needs 16640 file descriptors, but may have "
                "4096: raise ulimit -Hn");
    if (TEST_SANITIZED) /* a sanitizer needs more addresses */
        return;
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){8UL << 30, 8UL << 30}) == 0);
    CHECK_FAILS(create_alone(t, 2048, "shm"), WEFT_ERR_RESOURCE, "ulimit -v");
}

static void run_large(void)
{
    RUN_JOB(every_collective, 256, 1, 1);
    RUN_JOB(every_collective, 256, 32, 32);
    RUN_JOB(small_calls, 1024, 1, 1024);
    RUN_JOB(small_calls, 1024, 128, 128);
    RUN_JOB(death, 2048, 1, 2048);
    if (!test_is_full())
        return;
    RUN_JOB(small_calls, 4096, 512, 512);
    RUN_JOB(small_calls, 4096, 1, 4096);
    RUN_JOB(late_rank, 1024, 1, 1024);
    RUN_JOB(late_rank, 1024, 128, 128);
    RUN_JOB(mismatches, 1024, 128, 128);
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (test_setting("WEFT_TEST_SCALE", 0)) {
        run_large();
        return test_finish();
    }
    RUN(limits_are_refused_at_once, 1, .no_group = true);
    RUN_JOB(overlaps, SOME, 1, 1);
    for (int hosts = 1; hosts <= SOME / HOST_RANKS; hosts += HOST_RANKS) {
        RUN_JOB(mismatches, SOME, hosts, hosts);
        if (test_is_reduced())
            continue;
        RUN_JOB(every_collective, SOME, hosts, hosts);
        RUN_JOB(late_rank, SOME, hosts, hosts);
        if (!TEST_SANITIZED)
            RUN_JOB(death, SOME, hosts, SOME);
    }
    return test_finish();
}
