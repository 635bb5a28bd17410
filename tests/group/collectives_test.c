#include "base/machine.h"
#include "support/cases.h"
#include "support/reference.h"

#include <stdlib.h>
#include <string.h>

enum { SLOT_BYTES = 128 << 10, MOST_COUNT = SLOT_BYTES / 4 + 1 };

enum { CACHE_BYTES = 96 << 10 };

/* Takes the place of the library's, so that small outputs are already too large for the cache. */
size_t weft_machine_cache_bytes(void)
{
    return CACHE_BYTES;
}

/* The back end changes its ways at powers of two, where n blocks fill a cache line or a slot, and
 * where one block or n fill a rank's share of the cache. */
static size_t list_thresholds(int ranks, size_t *counts)
{
    static const size_t bytes[] = {4, 32, 64, 2 << 10, 4 << 10, SLOT_BYTES};
    const size_t pair_buffer = SLOT_BYTES / weft_max((size_t)ranks - 1, 1) / 64 * 64 / 4;
    size_t count = 0;

    for (; count < WEFT_COUNT_OF(bytes); count++)
        counts[count] = bytes[count] / 4;
    counts[count++] = 8 / (size_t)ranks;
    counts[count++] = pair_buffer;
    counts[count++] = CACHE_BYTES / 4 / (size_t)ranks;
    counts[count++] = CACHE_BYTES / 4 / (size_t)ranks / (size_t)ranks;
    return count;
}

static void sweep_thresholds(weft_test *t, char *arena)
{
    size_t thresholds[16];
    const size_t threshold_count = list_thresholds(t->size, thresholds);
    uint64_t seed = 0;

    for (case_kind kind = 0; kind < CASE_KINDS; kind++) {
        for (size_t i = 0; i < 3 * threshold_count; i++) {
            if (!test_takes_case(i + kind, 4))
                continue;
            test_case each = {
                t->group,      kind, WEFT_FLOAT32, WEFT_SUM, thresholds[i / 3] + i % 3 - 1,
                .arena = arena};
            /* Sanitizers are slow, so there the two manners take turns. */
            for (size_t manner = TEST_SANITIZED ? i % 2 : 0; manner < 2;
                 manner += 1 + TEST_SANITIZED) {
                each.in_place = test_random(&seed, 2) == 1;
                each.seed = seed;
                case_run(each, manner == 1);
            }
        }
    }
}

static void sizes_around_every_threshold(weft_test *t)
{
    sweep_thresholds(t, NULL);
}

static void the_same_in_shared_buffers(weft_test *t)
{
    void *arena;

    CHECK_OK(weft_alloc(t->group, case_bytes(MOST_COUNT, WEFT_FLOAT32, t->size), &arena));
    sweep_thresholds(t, arena);
    CHECK_OK(weft_free(arena));
}

static void many_rounds(weft_test *t)
{
    for (case_kind kind = 0; kind < CASE_KINDS; kind++)
        case_run((test_case){t->group, kind, WEFT_INT64, WEFT_SUM, 3 * SLOT_BYTES / 8 + 5, kind,
                             kind % 2 == 0},
                 false);
}

static void every_type_and_reduction(weft_test *t)
{
    uint64_t seed = 0;

    for (case_kind kind = 0; kind < CASE_KINDS; kind++) {
        const bool reduces = kind == CASE_ALL_REDUCE || kind == CASE_REDUCE ||
                             kind == CASE_REDUCE_SCATTER || kind == CASE_REDUCE_SCATTER_V;
        for (weft_dtype dtype = WEFT_BYTES; dtype <= WEFT_FLOAT64; dtype++)
            for (weft_op op = WEFT_SUM; op <= (reduces ? WEFT_BIT_XOR : WEFT_SUM); op++, seed++)
                if (!reduces || reference_allows(dtype, op))
                    case_run((test_case){t->group, kind, dtype, op, seed % 4 == 0 ? 2111 : 3, seed,
                                         seed % 3 == 0},
                             seed % 5 < 2);
    }
}

static void barrier_waits_for_the_last(weft_test *t)
{
    for (int round = 1; round <= 4; round++) {
        weft_work *work = NULL;
        if (t->rank == round % t->size)
            test_sleep(0.02);
        t->common->flags[0]++;
        CHECK_OK(weft_barrier(t->group, round % 2 == 0 ? &work : NULL));
        if (work)
            test_complete(work);
        CHECK(t->common->flags[0] >= round * t->size);
    }
}

static void listed_blocks_may_lie_anywhere(weft_test *t)
{
    int32_t mine = 10 + t->rank, backwards[2 * TEST_MAX_RANKS] = {0};
    weft_buffer blocks[TEST_MAX_RANKS];

    for (size_t i = 0; i < (size_t)t->size; i++)
        blocks[i] = INT32(backwards[2 * ((size_t)t->size - 1 - i)]);
    CHECK_OK(weft_all_gather_list(t->group, INT32(mine), blocks, (size_t)t->size, NULL));
    for (int i = 0; i < 2 * t->size; i++)
        CHECK_EQ(backwards[i], i % 2 == 1 ? 0 : 10 + t->size - 1 - i / 2);
    CHECK_OK(
        weft_reduce_scatter_list(t->group, blocks, (size_t)t->size, INT32(mine), WEFT_SUM, NULL));
    CHECK_EQ(mine, t->size * (10 + t->rank));
}

/* Each block is an allocation of its own, and an empty one has none. */
static void both_lists_may_lie_anywhere(weft_test *t)
{
    weft_buffer src[TEST_MAX_RANKS], dst[TEST_MAX_RANKS];

    for (int peer = t->size - 1; peer >= 0; peer--) {
        const size_t sent = (size_t)((t->rank + 2 * peer) % 3) * t->parameter,
                     received = (size_t)((peer + 2 * t->rank) % 3) * t->parameter;
        dst[peer] = (weft_buffer){received ? test_alloc(4 * received) : NULL, received, WEFT_INT32};
        src[peer] = (weft_buffer){sent ? test_alloc(4 * sent) : NULL, sent, WEFT_INT32};
        for (size_t i = 0; i < sent; i++)
            ((int32_t *)src[peer].data)[i] = 100 * (int)i + 10 * t->rank + peer;
    }
    CHECK_OK(weft_all_to_all_list(t->group, src, dst, (size_t)t->size, NULL));
    for (int peer = 0; peer < t->size; peer++) {
        for (size_t i = 0; i < dst[peer].count; i++)
            CHECK_EQ(((int32_t *)dst[peer].data)[i], 100 * (int)i + 10 * peer + t->rank);
        free(src[peer].data);
        free(dst[peer].data);
    }
}

/* Only rank 1 has a block, so the others may have no memory at all. */
static void empty_blocks_need_no_memory(weft_test *t)
{
    const int64_t counts[] = {0, (int64_t)t->parameter, 0};
    const size_t bytes = t->parameter * sizeof(int32_t);
    const weft_buffer none = {NULL, 0, WEFT_INT32, NULL};
    const weft_buffer first = {test_alloc(bytes + 1), t->parameter, WEFT_INT32, NULL},
                      second = {test_alloc(bytes + 1), t->parameter, WEFT_INT32, NULL};
    const weft_buffer own = t->rank == 1 ? first : none;

    for (int root = 0; root < t->size; root++) {
        memset(first.data, 1 + root, bytes);
        CHECK_OK(weft_gather_v(t->group, own, second, counts, 3, root, NULL));
        memset(first.data, 0, bytes);
        CHECK_OK(weft_scatter_v(t->group, second, own, counts, 3, root, NULL));
        for (size_t i = 0; t->rank == 1 && i < bytes; i++)
            CHECK_EQ(((char *)first.data)[i], 1 + root);
    }
    free(first.data);
    free(second.data);
}

static uint64_t encode(weft_dtype dtype, int value)
{
    return dtype == WEFT_INT32 ? (uint64_t)value : reference_encode(dtype, value);
}

/* torch_npu's cases: rank i sends the value 10i+j to rank j. */
static void upstream_count_matrices(weft_test *t)
{
    static const int64_t two[] = {1, 3, 2, 1},
                         four[] = {1, 2, 0, 3, 2, 1, 4, 0, 0, 3, 1, 2, 4, 0, 2, 1};
    static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_INT32, WEFT_FLOAT16};
    const int64_t *matrix = t->size == 2 ? two : four;

    for (size_t i = 0; i < 2 * WEFT_COUNT_OF(dtypes); i++) {
        const weft_dtype dtype = dtypes[i / 2];
        uint32_t src[8] = {0}, dst[8] = {0}, want[8] = {0};
        size_t sent = 0, received = 0;
        weft_work *work = NULL;

        for (int peer = 0; peer < t->size; peer++) {
            for (int64_t n = 0; n < matrix[t->rank * t->size + peer]; n++)
                reference_store(dtype, src, sent++, encode(dtype, 10 * t->rank + peer));
            for (int64_t n = 0; n < matrix[peer * t->size + t->rank]; n++)
                reference_store(dtype, want, received++, encode(dtype, 10 * peer + t->rank));
        }
        CHECK_OK(weft_all_to_all_vc(t->group, (weft_buffer){src, sent, dtype, NULL},
                                    (weft_buffer){dst, received, dtype, NULL}, matrix,
                                    (size_t)t->size * (size_t)t->size, i % 2 == 1 ? &work : NULL));
        if (work)
            test_complete(work);
        CHECK(memcmp(dst, want, sizeof dst) == 0);
    }
}

int main(void)
{
    static const int sizes[] = {1, 2, 3, 4, 5, 8};

    for (size_t i = 0; i < WEFT_COUNT_OF(sizes); i++) {
        if (test_over_network() ? !test_takes_size(sizes[i]) : TEST_SANITIZED && sizes[i] > 4)
            continue;
        if (test_is_reduced() && sizes[i] != 2 && sizes[i] != 3)
            continue;
        RUN(sizes_around_every_threshold, sizes[i]);
        RUN(the_same_in_shared_buffers, sizes[i]);
        RUN(many_rounds, sizes[i]);
        RUN(every_type_and_reduction, sizes[i]);
        RUN(barrier_waits_for_the_last, sizes[i]);
    }
    RUN(both_lists_may_lie_anywhere, 4, 1);
    RUN(both_lists_may_lie_anywhere, 2, 100003);
    RUN(listed_blocks_may_lie_anywhere, 3);
    RUN(empty_blocks_need_no_memory, 3, .parameter = 0);
    RUN(empty_blocks_need_no_memory, 3, .parameter = 5);
    RUN(empty_blocks_need_no_memory, 3, .parameter = 1100000);
    RUN(upstream_count_matrices, 2);
    RUN(upstream_count_matrices, 4);
    return test_finish();
}
