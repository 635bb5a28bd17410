/* Mismatches and bad arguments: every rank gets an error, no buffer changes, the group works on. */
#include "support/harness.h"

#include <stdlib.h>

enum { RANKS = 3, ODD_ONE = 2, ELEMENTS = 3 * 50000 };

typedef struct bench {
    weft_group *group;
    weft_work **work, *handle;
    bool odd; /* this is the rank that does it differently */
    int32_t src[ELEMENTS], dst[ELEMENTS];
} bench;

static _Thread_local bench *b;

static weft_buffer src(size_t count)
{
    return (weft_buffer){b->src, count, WEFT_INT32, NULL};
}

static weft_buffer dst(size_t count)
{
    return (weft_buffer){b->dst, count, WEFT_INT32, NULL};
}

static weft_buffer typed(weft_buffer buffer, weft_dtype dtype)
{
    buffer.dtype = dtype;
    return buffer;
}

static weft_buffer moved(weft_buffer buffer, size_t bytes)
{
    buffer.data = (char *)buffer.data + bytes;
    return buffer;
}

/* Parameter bits: 1 asynchronous, 2 in shared buffers. */
static void begin(const weft_test *t)
{
    CHECK_OK(weft_alloc(t->group, sizeof *b, (void **)&b));
    if (!(t->parameter & 2)) {
        CHECK_OK(weft_free(b));
        b = test_alloc(sizeof *b);
    }
    b->group = t->group;
    b->work = t->parameter & 1 ? &b->handle : NULL;
    b->odd = t->rank == ODD_ONE;
    for (int i = 0; i < ELEMENTS; i++)
        b->src[i] = i + 1;
}

static void end(const weft_test *t)
{
    if (t->parameter & 2)
        CHECK_OK(weft_free(b));
    else
        free(b);
}

static void expect(weft_status status, weft_status want, const char *message)
{
    if (b->work && status == WEFT_OK) {
        status = weft_work_wait(b->handle, 0);
        weft_work_release(b->handle);
    } else if (b->work) {
        CHECK(b->handle == NULL);
    }
    CHECK_FAILS(status, want, message);
    for (int i = 0; i < ELEMENTS; i += i < 100 ? 1 : 97)
        CHECK(b->src[i] == i + 1 && b->dst[i] == 0);
    test_group_works(b->group);
}

static void mismatch(weft_status status, const char *message)
{
    expect(status, WEFT_ERR_MISMATCH, message);
}

static void ranks_differ(weft_test *t)
{
    begin(t);
    weft_group *g = t->group;
    const bool odd = b->odd;
    const weft_dtype dtype = odd ? WEFT_FLOAT32 : WEFT_INT32;
    const size_t count = odd ? ELEMENTS : 4;
    const int64_t counts[] = {1, odd ? 3 : 2, 1}, ones[] = {1, 1, 1},
                  expected[] = {1, odd ? 5 : 1, 1};
    const int64_t matrix[] = {1, 1, 1, 1, 1, odd ? 7 : 1, 1, 1, 1};

    mismatch(odd ? weft_barrier(g, b->work) : weft_all_reduce(g, src(4), dst(4), WEFT_SUM, b->work),
             "operation: rank 0 called all_reduce, rank 2 called barrier (2 of 3 ranks");
    mismatch(weft_all_reduce(g, src(count), dst(count), WEFT_SUM, b->work),
             "count: rank 0 has 4 elements, rank 2 has 150000 elements");
    mismatch(weft_all_reduce(g, typed(src(ELEMENTS), dtype), typed(dst(ELEMENTS), dtype), WEFT_SUM,
                             b->work),
             "type: rank 0 has int32, rank 2 has float32");
    mismatch(weft_broadcast(g, t->rank == 0 ? src(9) : dst(9), odd, b->work),
             "root: rank 0 has root 0, rank 2 has root 1");
    mismatch(weft_reduce_scatter(g, src(9), dst(3), odd ? WEFT_MAX : WEFT_SUM, b->work),
             "reduction: rank 0 has sum, rank 2 has max");
    mismatch(weft_all_gather(g, src(!odd), dst(odd ? 0 : 3), b->work), "rank 2 has 0 elements");
    mismatch(weft_all_gather_v(g, src(9), dst(9), counts, RANKS, b->work),
             "counts[1]: rank 0 has 2, rank 2 has 3");
    mismatch(weft_reduce_scatter_v(g, src(9), dst(9), counts, RANKS, WEFT_SUM, b->work),
             "counts[1]: rank 0 has 2, rank 2 has 3");
    mismatch(weft_gather_v(g, src(9), dst(9), counts, RANKS, 1, b->work),
             "counts[1]: rank 0 has 2, rank 2 has 3");
    mismatch(weft_scatter_v(g, src(9), dst(9), counts, RANKS, 1, b->work),
             "counts[1]: rank 0 has 2, rank 2 has 3");
    mismatch(weft_scatter_v(g, src(9), dst(9), ones, RANKS, odd, b->work),
             "root: rank 0 has root 0, rank 2 has root 1");
    mismatch(weft_all_to_all_v(g, src(9), dst(9), ones, expected, RANKS, b->work),
             "rank 1 sends 1 elements to rank 2, which expects 5");
    mismatch(weft_all_to_all_vc(g, src(9), dst(9), matrix, 9, b->work),
             "count[1][2]: rank 0 has 1, rank 2 has 7");
    end(t);
}

static void refused(weft_status status, const char *message)
{
    expect(status, b->odd ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED, message);
    if (!b->odd)
        CHECK_CONTAINS(weft_last_error(), "rank 2 refused ");
}

/* The odd rank makes the bad call, and the others a good one. */
#define REFUSED(call, message)                                                                   \
    refused(b->odd ? (call)                                                                      \
                   : weft_all_reduce(b->group, src(ELEMENTS), dst(ELEMENTS), WEFT_SUM, b->work), \
            message)

static void one_rank_passes_bad_buffers(weft_test *t)
{
    begin(t);
    weft_group *g = t->group;
    weft_work **w = b->work;

    REFUSED(weft_all_reduce(g, (weft_buffer){NULL, 4, WEFT_INT32, NULL}, dst(4), WEFT_SUM, w),
            "all_reduce: src has 4 elements, but its data is NULL");
    REFUSED(weft_all_reduce(g, src(4), typed(dst(4), 99), WEFT_SUM, w), "dst has type 99");
    REFUSED(weft_all_reduce(g, src(SIZE_MAX / 2), dst(4), WEFT_SUM, w), "whose size overflows");
    REFUSED(weft_all_reduce(g, moved(src(4), 1), dst(4), WEFT_SUM, w),
            "must be aligned to 4 bytes");
    REFUSED(weft_all_reduce(g, src(4), dst(5), WEFT_SUM, w),
            "dst has 5 elements, but a src of 4 on 3 ranks needs 4");
    REFUSED(weft_all_reduce(g, src(4), moved(src(4), 4), WEFT_SUM, w),
            "in place they must be the same");
    REFUSED(weft_all_reduce(g, src(4), dst(4), 42, w), "op is 42");
    REFUSED(weft_all_reduce(g, typed(src(4), WEFT_FLOAT32), typed(dst(4), WEFT_FLOAT32),
                            WEFT_BIT_OR, w),
            "bit_or needs integers or bool, but the type is float32");
    REFUSED(weft_all_reduce(g, typed(src(4), WEFT_BYTES), typed(dst(4), WEFT_BYTES), WEFT_SUM, w),
            "moved but not reduced");
    REFUSED(weft_all_reduce(g, typed(src(4), WEFT_BOOL), typed(dst(4), WEFT_BOOL), WEFT_AVG, w),
            "avg needs numbers");
    REFUSED(weft_broadcast(g, dst(4), 3, w), "broadcast: root is 3, but must be from 0 to 2");
    REFUSED(weft_all_gather(g, dst(2), dst(6), w), "src must be this rank's block of dst");
    REFUSED(weft_reduce_scatter(g, src(7), dst(2), WEFT_SUM, w),
            "7 elements, which do not divide among 3 ranks");
    REFUSED(weft_all_to_all(g, src(3), src(3), w), "cannot work in place");
    REFUSED(weft_all_gather_list(g, src(1), (weft_buffer[]){dst(1)}, 1, w),
            "the list has 1 blocks");
    REFUSED(weft_all_gather_list(g, src(1), (weft_buffer[]){dst(1), dst(1), dst(1)}, 3, w),
            "block 1: it overlaps block 0");
    REFUSED(weft_scatter_list(g, (weft_buffer[]){src(1), src(2), src(1)}, 3, dst(1), 2, w),
            "block 1: it has 2 elements of int32, but must have 1");
    const weft_buffer sent[] = {src(1), src(2), src(0)};
    REFUSED(weft_all_to_all_list(g, sent, NULL, 3, w), "dst: the list has 0 blocks");
    REFUSED(weft_all_to_all_list(g, sent, (weft_buffer[]){dst(0), dst(1), dst(1)}, 3, w),
            "dst's block 2 overlaps another block");
    REFUSED(weft_all_to_all_list(g, sent, (weft_buffer[]){dst(0), src(1), dst(1)}, 3, w),
            "dst's block 1 overlaps another block");
    REFUSED(weft_all_to_all_list(g, sent, (weft_buffer[]){dst(0), typed(dst(1), WEFT_INT8), dst(0)},
                                 3, w),
            "dst: block 1 is int8, but src's first block is int32");
    b->handle = NULL;
    REFUSED(weft_refuse(g, "my_call", "100% \"wrong\""), "my_call: 100% \"wrong\"");
    end(t);
}

static void one_rank_passes_bad_counts(weft_test *t)
{
    static const int64_t good[9] = {1, 1, 1, 1, 1, 2, 1, 1, 1}, negative[9] = {[3] = -3};
    static const int64_t long_row[9] = {INT64_MAX, 1}, long_column[9] = {[1] = INT64_MAX, [7] = 1};
    begin(t);
    weft_group *g = t->group;
    weft_work **w = b->work;

    REFUSED(weft_all_to_all_vc(g, src(9), dst(9), good, 4, w),
            "the matrix has 4 entries, but 3 ranks need 9");
    REFUSED(weft_all_to_all_vc(g, src(9), dst(9), NULL, 9, w), "the matrix is NULL");
    REFUSED(weft_all_to_all_vc(g, src(9), dst(9), negative, 9, w),
            "all_to_all_vc: count[1][0] is -3");
    REFUSED(weft_all_to_all_vc(g, src(9), dst(9), long_row, 9, w), "the row's sum overflows");
    REFUSED(weft_all_to_all_vc(g, src(9), dst(9), long_column, 9, w), "the column's sum overflows");
    REFUSED(weft_all_to_all_vc(g, src(9), typed(dst(9), WEFT_UINT32), good, 9, w),
            "src is int32 and dst is uint32");
    REFUSED(weft_all_to_all_vc(g, src(2), dst(9), good, 9, w),
            "src has 2 elements, but the counts make rank 2 send 3");
    REFUSED(weft_all_to_all_vc(g, src(9), dst(3), good, 9, w),
            "dst has 3 elements, but the counts make rank 2 receive 4");
    REFUSED(weft_all_to_all_vc(g, src(9), moved(src(9), 8), good, 9, w), "overlap");
    REFUSED(weft_all_to_all_v(g, src(9), dst(9), good, negative + 2, 3, w), "recv_counts[1] is -3");
    REFUSED(weft_all_to_all_v(g, src(9), dst(9), good, NULL, 3, w), "recv_counts is NULL");
    REFUSED(weft_all_gather_v(g, src(9), dst(9), good, 2, w),
            "counts has 2 entries, but the group has 3 ranks");
    REFUSED(weft_reduce_scatter_v(g, src(9), dst(9), long_row, 3, WEFT_SUM, w),
            "the sum overflows");
    end(t);
}

static void one_rank_passes_bad_counts_with_a_root(weft_test *t)
{
    static const int64_t good[] = {1, 2, 3}, negative[] = {1, -2, 3};
    begin(t);
    weft_group *g = t->group;
    weft_work **w = b->work;

    for (int root = 0; root < RANKS; root++) {
        REFUSED(weft_gather_v(g, src(2), dst(6), good, 3, root, w),
                "gather_v: src has 2 elements, but the counts make rank 2 send 3");
        REFUSED(weft_scatter_v(g, src(6), dst(2), good, 3, root, w),
                "scatter_v: dst has 2 elements, but the counts make rank 2 receive 3");
        REFUSED(weft_gather_v(g, src(3), dst(6), NULL, 3, root, w), "gather_v: counts is NULL");
        REFUSED(weft_scatter_v(g, src(6), dst(3), negative, 3, root, w),
                "scatter_v: counts[1] is -2, but must not be negative");
    }
    REFUSED(weft_gather_v(g, src(3), dst(5), good, 3, ODD_ONE, w),
            "dst has 5 elements, but the counts make rank 2 receive 6");
    REFUSED(weft_scatter_v(g, src(5), dst(3), good, 3, ODD_ONE, w),
            "src has 5 elements, but the counts make rank 2 send 6");
    REFUSED(weft_gather_v(g, dst(3), dst(6), good, 3, ODD_ONE, w),
            "src must be this rank's block of dst");
    REFUSED(weft_scatter_v(g, src(6), src(3), good, 3, ODD_ONE, w),
            "dst must be this rank's block of src");
    REFUSED(weft_gather_v(g, src(3), dst(6), good, 3, 3, w), "root is 3, but must be from 0 to 2");

    /* No buffer of this rank bounds the others' counts, and these bytes add up to 2^64. */
    const int64_t wrapping[] = {((int64_t)1 << 62) - ELEMENTS, 0, ELEMENTS};
    REFUSED(weft_gather_v(g, src(ELEMENTS), dst(0), wrapping, 3, 0, w),
            "counts[0] is 4611686018427237904, with which the sum overflows");
    end(t);
}

/* The others make no call until rank 0 is back from all of its own. */
static void refusals_do_not_wait(weft_test *t)
{
    static const char *const reasons[] = {"first", "second", "third", "fourth"};

    if (t->rank != 0)
        test_await(&t->common->flags[0], 1);
    for (size_t i = 0; i < WEFT_COUNT_OF(reasons); i++) {
        if (t->rank == 0)
            CHECK_FAILS(weft_refuse(t->group, "call", reasons[i]), WEFT_ERR_INVALID, reasons[i]);
        else
            CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_REFUSED, reasons[i]);
    }
    t->common->flags[0] = 1;
    test_group_works(t->group);
}

static void a_refusal_outlives_its_rank(weft_test *t)
{
    if (t->rank == 0) {
        CHECK_EQ(weft_refuse(t->group, "call", "last words"), WEFT_ERR_INVALID);
        test_die(t);
    }
    while (!weft_group_is_gone(t->group, 0))
        test_sleep(0.001);
    CHECK_FAILS(weft_barrier(t->group, NULL), WEFT_ERR_REFUSED, "last words");
}

static void null_handles_are_errors(weft_test *t)
{
    CHECK_FAILS(weft_barrier(NULL, NULL), WEFT_ERR_INVALID, "barrier: group is NULL");
    CHECK_FAILS(weft_group_create(&t->options, NULL), WEFT_ERR_INVALID, "group is NULL");
    CHECK_FAILS(weft_work_wait(NULL, 0), WEFT_ERR_INVALID, "work is NULL");
    CHECK_FAILS(weft_stream_wait(NULL, 0), WEFT_ERR_INVALID, "stream is NULL");
    CHECK_FAILS(weft_attention_forward(NULL, NULL), WEFT_ERR_INVALID, "plan is NULL");
    CHECK_FAILS(weft_free(t), WEFT_ERR_INVALID, "not from weft_alloc");
    CHECK_EQ(weft_group_rank(NULL), -1);
}

static void named_types_match_by_name(weft_test *t)
{
    float values[] = {1, 2};
    weft_dtype pair, point;

    CHECK_OK(weft_dtype_named(WEFT_FLOAT32, "pair", &pair));
    CHECK_OK(weft_dtype_named(WEFT_FLOAT32, "point", &point));
    CHECK_FAILS(weft_dtype_named(pair, "twice", &pair), WEFT_ERR_INVALID, "without a name");
    CHECK_FAILS(weft_broadcast(t->group, BUFFER(values, t->rank == 1 ? point : pair), 0, NULL),
                WEFT_ERR_MISMATCH, "rank 0 has pair, rank 1 has point");
    CHECK_OK(weft_all_reduce(t->group, BUFFER(values, pair), BUFFER(values, pair), WEFT_SUM, NULL));
    CHECK(values[0] == (float)t->size && values[1] == 2 * values[0]);
    if (t->rank == 0)
        CHECK_OK(weft_send(t->group, BUFFER(values, pair), 1, 0, NULL));
    if (t->rank == 1)
        CHECK_FAILS(weft_recv(t->group, BUFFER(values, WEFT_FLOAT32), 0, 0, NULL),
                    WEFT_ERR_MISMATCH,
                    "sent 2 elements of pair with tag 0, but the receive is for 2 of float32");
}

int main(void)
{
    for (uint64_t manner = 0; manner < 4; manner++) {
        if (!test_takes_case(manner, 2))
            continue;
        RUN(ranks_differ, RANKS, .parameter = manner);
        RUN(one_rank_passes_bad_buffers, RANKS, .parameter = manner);
        RUN(one_rank_passes_bad_counts, RANKS, .parameter = manner);
        RUN(one_rank_passes_bad_counts_with_a_root, RANKS, .parameter = manner);
    }
    RUN(named_types_match_by_name, RANKS);
    RUN(refusals_do_not_wait, RANKS);
    RUN(a_refusal_outlives_its_rank, RANKS, .processes = true);
    RUN(null_handles_are_errors, 1);
    return test_finish();
}
