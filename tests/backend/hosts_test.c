/* What only the back ends for several hosts have. tests.cmake runs the groups' tests over them. */
#include "support/cases.h"
#include "support/costs.h"
#include "support/reference.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    RIDING_BYTES = 128 << 10,
    EAGER_BYTES = 256 << 10,
    SLICE_BYTES = 504 << 10,
    /* Far enough into a send, or into a block among 4 ranks, to reach a synchronous fragment. */
    LONG_BYTES = 17 * SLICE_BYTES
};

/* On the hosts 7, 2, 7, 5, 2. */
static void hosts_are_numbered_by_their_lowest_ranks(weft_test *t)
{
    static const int hosts[] = {0, 1, 0, 2, 1};
    weft_group *group;

    CHECK_CONTAINS(weft_group_backend(t->group), "hosts");
    for (int rank = 0; rank < t->size; rank++)
        CHECK_EQ(weft_group_host(t->group, rank), hosts[rank]);
    CHECK_EQ(weft_group_host(t->group, t->size), -1);

    CHECK_OK(weft_group_split(t->group, hosts[t->rank], 0, NULL, &group));
    CHECK_CONTAINS(weft_group_backend(group), "shm");
    test_group_works(group);
    weft_group_destroy(group);

    CHECK_OK(weft_group_split(t->group, 0, -t->rank, NULL, &group));
    for (int rank = 0; rank < t->size; rank++)
        CHECK_EQ(weft_group_host(group, rank), ((int[]){0, 1, 2, 0, 2})[rank]);
    test_group_works(group);
    weft_group_destroy(group);
}

static void one_host_loads_no_ucx(weft_test *t)
{
    setenv("WEFT_UCX_LIBRARY", "/nonexistent", true);
    t->options.backend = t->parameter ? "hosts" : NULL;
    CHECK_OK(weft_group_create(&t->options, &t->group));
    CHECK_CONTAINS(weft_group_backend(t->group), "shm");
    test_group_works(t->group);
}

/* On the hosts 0, 1, 0, 1. In rank order the first sum would be 1. */
static void sums_go_host_by_host(weft_test *t)
{
    float single[] = {((float[]){0x1p24F, 1, -0x1p24F, 1})[t->rank]};
    /* The hosts have 257 and 1. Rounded to bfloat16 on the way, those would give 256. */
    uint16_t half[] = {
        (uint16_t)reference_encode(WEFT_BFLOAT16, ((double[]){256, 1, 1, 0})[t->rank])};
    int64_t large[] = {INT64_MAX - t->rank, INT64_MIN + t->rank};

    CHECK_OK(weft_all_reduce(t->group, BUFFER(single, WEFT_FLOAT32), BUFFER(single, WEFT_FLOAT32),
                             WEFT_SUM, NULL));
    CHECK(single[0] == 2);
    CHECK_OK(weft_all_reduce(t->group, BUFFER(half, WEFT_BFLOAT16), BUFFER(half, WEFT_BFLOAT16),
                             WEFT_SUM, NULL));
    CHECK(reference_decode(WEFT_BFLOAT16, half[0]) == 258);
    CHECK_OK(weft_all_reduce(t->group, BUFFER(large, WEFT_INT64), BUFFER(large, WEFT_INT64),
                             WEFT_AVG, NULL));
    CHECK(large[0] == INT64_MAX - 2 && large[1] == INT64_MIN + 2);
}

/* Blocks that just ride along with the headers and just do not, for each way of counting them. */
static void sizes_around_every_threshold(weft_test *t)
{
    const size_t n = (size_t)t->size, hosts = t->parameter;
    const size_t thresholds[] = {
        RIDING_BYTES,         RIDING_BYTES / hosts, RIDING_BYTES / n, RIDING_BYTES / hosts / n,
        RIDING_BYTES / n / n, EAGER_BYTES,          SLICE_BYTES};
    uint64_t seed = 0;

    for (case_kind kind = 0; kind < CASE_KINDS; kind++) {
        for (size_t i = 0; i < 2 * WEFT_COUNT_OF(thresholds); i++) {
            const bool in_place = test_random(&seed, 2) == 1;
            if (!TEST_SANITIZED || test_random(&seed, 4) == 0)
                case_run((test_case){t->group, kind, WEFT_INT64, WEFT_SUM,
                                     thresholds[i / 2] / 8 + i % 2, seed, in_place},
                         false);
        }
    }
}

/* Three chunks, so that each stage's buffers are used again. */
static void many_chunks(weft_test *t)
{
    for (case_kind kind = 0; kind < CASE_KINDS; kind++) {
        const bool is_split = kind <= CASE_REDUCE;
        const bool is_direct = kind == CASE_GATHER || kind == CASE_SCATTER ||
                               kind == CASE_GATHER_V || kind == CASE_SCATTER_V;
        const size_t bytes =
            is_direct ? LONG_BYTES : 2 * (size_t)SLICE_BYTES * (is_split ? (size_t)t->size : 1);
        if (!TEST_SANITIZED || kind % 3 == 1)
            case_run((test_case){t->group, kind, WEFT_INT64, WEFT_SUM, bytes / 8 + 7, kind,
                                 kind % 2 == 0},
                     kind % 3 == 0);
    }
}

static void check_filled(const char *data, size_t bytes, int value)
{
    CHECK(data[0] == value && memcmp(data, data + 1, bytes - 1) == 0);
}

/* A root sends its first chunk before it knows whether the others agree. The last rank does not. */
static void a_failed_broadcast_delivers_nothing(weft_test *t)
{
    enum { BYTES = 5 * SLICE_BYTES };
    const int last = t->size - 1, is_last = t->rank == last;
    char *data = memset(test_alloc(BYTES), t->rank + 1, BYTES);
    const weft_buffer all = {data, BYTES, WEFT_BYTES, NULL},
                      less = {data, BYTES - (size_t)is_last, WEFT_BYTES, NULL};

    CHECK_FAILS(weft_broadcast(t->group, less, 0, NULL), WEFT_ERR_MISMATCH, "differ in count");
    CHECK_FAILS(weft_broadcast(t->group, all, is_last ? last : 0, NULL), WEFT_ERR_MISMATCH,
                "differ in root");
    if (is_last)
        CHECK_EQ(weft_refuse(t->group, "broadcast", "no reason"), WEFT_ERR_INVALID);
    else
        CHECK_FAILS(weft_broadcast(t->group, all, 0, NULL), WEFT_ERR_REFUSED, "no reason");
    check_filled(data, BYTES, t->rank + 1);

    memset(data, t->rank == 0 ? 100 : 0, BYTES);
    CHECK_OK(weft_broadcast(t->group, all, 0, NULL));
    check_filled(data, BYTES, 100);
    free(data);
}

/* The root's first chunk cannot reach rank 1, and yet the root reports rank 1's reason. */
static void a_refusal_outlives_the_receiver_of_a_broadcast(weft_test *t)
{
    static char data[2 * SLICE_BYTES];

    test_group_works(t->group);
    if (t->rank == 1) {
        CHECK_EQ(weft_refuse(t->group, "broadcast", "last words"), WEFT_ERR_INVALID);
        test_die(t);
    }
    while (!weft_group_is_gone(t->group, 1))
        test_sleep(0.001);
    CHECK_FAILS(weft_broadcast(t->group, BUFFER(data, WEFT_BYTES), 0, NULL), WEFT_ERR_REFUSED,
                "last words");
}

static void large_reductions_of_every_form(weft_test *t)
{
    static const struct {
        weft_dtype dtype;
        weft_op op;
    } forms[] = {{WEFT_FLOAT16, WEFT_AVG}, {WEFT_BFLOAT16, WEFT_PRODUCT}, {WEFT_BFLOAT16, WEFT_MAX},
                 {WEFT_FLOAT32, WEFT_AVG}, {WEFT_FLOAT64, WEFT_AVG},      {WEFT_INT8, WEFT_AVG},
                 {WEFT_UINT64, WEFT_AVG},  {WEFT_BOOL, WEFT_SUM}};
    static const case_kind kinds[] = {CASE_ALL_REDUCE, CASE_REDUCE, CASE_REDUCE_SCATTER_V};

    for (size_t i = 0; i < WEFT_COUNT_OF(forms); i++)
        case_run(
            (test_case){t->group, kinds[i % 3], forms[i].dtype, forms[i].op, 70001, i, i % 2 == 0},
            false);
}

static void counters_match_the_formulas(weft_test *t)
{
    test_check_costs(t->group, SLICE_BYTES + 4096, true);
}

/* Rank 0 sends to rank 2, on its host, and to another host. Each first discards one message. */
static void long_messages_arrive_or_are_dropped(weft_test *t)
{
    enum { COUNT = LONG_BYTES / 4 + 3 };
    int32_t *data = test_alloc(COUNT * sizeof *data);
    const weft_buffer buffer = {data, COUNT, WEFT_INT32, NULL};

    for (int i = 0; t->rank == 0 && i < COUNT; i++)
        data[i] = i;
    for (int i = 0; t->rank == 0 && i < 4; i++)
        CHECK_OK(weft_send(t->group, buffer, 1 + i / 2, 0, NULL));
    if (t->rank != 0) {
        CHECK_FAILS(weft_recv(t->group, INT32(data[1]), 0, 0, NULL), WEFT_ERR_MISMATCH,
                    "sent 2193411 elements");
        CHECK_EQ(data[1], 0);
        CHECK_OK(weft_recv(t->group, buffer, WEFT_ANY_RANK, 0, NULL));
    }
    for (int i = 0; i < COUNT; i++)
        CHECK(data[i] == i);
    free(data);
}

/* More than the sockets hold, from a rank that then exits without destroying its group. */
static void what_was_sent_outlives_an_exit(weft_test *t)
{
    enum { MESSAGES = 15 };
    static char data[EAGER_BYTES];

    for (int tag = 0; t->rank == 1 && tag < MESSAGES; tag++) {
        memset(data, tag, sizeof data);
        CHECK_OK(weft_send(t->group, BUFFER(data, WEFT_BYTES), 0, tag, NULL));
    }
    if (t->rank == 1)
        exit(EXIT_SUCCESS);
    while (!weft_group_is_gone(t->group, 1))
        test_sleep(0.001);
    for (int tag = 0; tag < MESSAGES; tag++) {
        CHECK_OK(weft_recv(t->group, BUFFER(data, WEFT_BYTES), 1, tag, NULL));
        CHECK(data[0] == tag && data[sizeof data - 1] == tag);
    }
}

/* Rank 0 waits for rank 1 first, which is busy, and has no line to rank 3. */
static void a_death_is_named_behind_a_busy_rank(weft_test *t)
{
    test_group_works(t->group);
    test_barrier(t, t->size);
    if (t->rank == 3)
        test_die(t);
    if (t->rank != 0)
        test_await(&t->common->flags[0], 1);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_PEER_LOST,
                "rank 3 died or exited, but rank 0 needed it in barrier #2");
    for (int rank = 0; rank < t->size; rank++)
        CHECK_EQ(weft_group_is_gone(t->group, rank), rank == 3);
    t->common->flags[0] = 1;
    test_barrier(t, t->size - 1);
}

/* On the hosts 0, 1, 1. Those of host 1 wait in shared memory, where they are ranks 0 and 1. */
static void a_hosts_failures_use_the_groups_words(weft_test *t)
{
    const uint64_t timeout_ms = test_short_timeout(500);
    char words[128];

    if (t->rank == 2) {
        test_await(&t->common->finished, 2);
        return;
    }
    if (t->rank == 1)
        CHECK_OK(weft_group_set_timeout(t->group, timeout_ms));
    test_barrier(t, 2);
    snprintf(words, sizeof words,
             "rank 1 timed out in barrier #1 (its timeout is %g s), waiting for rank 2 (last call: "
             "none)",
             (double)timeout_ms / 1000);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_TIMEOUT, words);
}

int main(void)
{
    RUN(hosts_are_numbered_by_their_lowest_ranks, 5, .hosts = "72752");
    for (uint64_t asks = 0; asks < 2; asks++)
        RUN(one_host_loads_no_ucx, 2, .parameter = asks, .processes = true, .no_group = true);
    RUN(sums_go_host_by_host, 4, .hosts = "01");
    RUN(sizes_around_every_threshold, 2, .parameter = 2, .hosts = "ucx");
    RUN(sizes_around_every_threshold, 4, .parameter = 3, .hosts = "0121");
    RUN(many_chunks, 2, .hosts = "ucx");
    RUN(many_chunks, 4, .hosts = "0121");
    for (int ranks = 2; ranks <= 5; ranks += 3)
        RUN(a_failed_broadcast_delivers_nothing, ranks, .hosts = "ucx");
    RUN(a_refusal_outlives_the_receiver_of_a_broadcast, 2, .hosts = "ucx", .processes = true);
    RUN(large_reductions_of_every_form, 3, .hosts = "011");
    RUN(counters_match_the_formulas, 3, .hosts = "ucx");
    RUN(counters_match_the_formulas, 6, .hosts = "012");
    RUN(long_messages_arrive_or_are_dropped, 3, .hosts = "010");
    RUN(what_was_sent_outlives_an_exit, 2, .hosts = "ucx", .processes = true);
    RUN(a_death_is_named_behind_a_busy_rank, 8, .hosts = "ucx", .processes = true);
    RUN(a_hosts_failures_use_the_groups_words, 3, .hosts = "011");
    return test_finish();
}
