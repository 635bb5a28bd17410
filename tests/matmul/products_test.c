#include "group/group.h"
#include "support/products.h"
#include "support/tables.h"

#include <stdlib.h>
#include <string.h>

static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};

/* Each list has many chunks, and exercises one way of computing them. */
static const test_shape long_lists[][3] = {
    {{150, 20, 512, true}, {3, 9, 4200, true}, {77, 0, 300, true}},
    {{1100, 5, 290, .y = TEST_PADDED}, {0, 4, 8}, {30, 3, 256, .w = TEST_PACKED}},
    {{100, 1100, 256, true, .uneven_k = true}, {400, 2, 100, .y = TEST_SCATTERED}, {9, 1, 1}},
    {{90, 9, 1100, true}, {4, 530, 300, .w = TEST_TRANSPOSED}, {41, 3, 2000}},
};

static size_t seeds(void)
{
    return test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 3 : 18);
}

/* The long lists and then seeded ones. NULL after the last. */
static test_products *make_list(int rank, int ranks, size_t index, test_sharing sharing)
{
    const weft_dtype dtype = dtypes[(index + (size_t)ranks + sharing) % WEFT_COUNT_OF(dtypes)];
    test_shape shapes[TEST_MOST_PROBLEMS];

    if (index < WEFT_COUNT_OF(long_lists))
        return test_products_make(rank, ranks, dtype, sharing, long_lists[index], 3);
    if (index >= WEFT_COUNT_OF(long_lists) + seeds())
        return NULL;
    const size_t count = test_random_shapes(index * 64 + (size_t)ranks * 8 + sharing, shapes);
    return test_products_make(rank, ranks, dtype, sharing, shapes, count);
}

static void check_same_on_all(weft_test *t, uint64_t digest)
{
    uint64_t first = digest;

    CHECK_OK(weft_broadcast(t->group, (weft_buffer){&first, 1, WEFT_UINT64}, 0, NULL));
    CHECK(first == digest);
}

static void local_products_match_float64(weft_test *t)
{
    test_products *p;

    setenv("WEFT_ISA", weft_isa_available(t->parameter), true);
    for (size_t i = 0; (p = make_list(0, 1, i, TEST_ALL_ROWS)); i++) {
        CHECK_OK(weft_matmul(&p->args, NULL));
        const uint64_t alone = test_products_check(p);
        p->args.threads = 3;
        CHECK_OK(weft_matmul(&p->args, NULL));
        CHECK(test_products_check(p) == alone);
        test_products_free(p);
    }
}

static void all_reduce_matches_float64(weft_test *t)
{
    test_products *p;

    for (size_t i = 0; (p = make_list(t->rank, t->size, i, TEST_ALL_ROWS)); i++) {
        p->args.threads = t->rank == 1 && i % 2 ? 2 : 1;
        CHECK_OK(weft_matmul_all_reduce(t->group, &p->args, NULL));
        check_same_on_all(t, test_products_check(p));
        test_products_free(p);
    }
}

static void reduce_scatter_matches_float64(weft_test *t)
{
    test_products *p;

    for (size_t i = 0;
         (p = make_list(t->rank, t->size, i, i % 2 ? TEST_EVEN_SHARES : TEST_UNEVEN_SHARES)); i++) {
        CHECK_OK(weft_matmul_reduce_scatter(t->group, &p->args, NULL));
        test_products_check(p);
        test_products_free(p);
    }
}

static void the_pipeline_matches_float64(weft_test *t)
{
    test_use_pipeline(t->group);
    all_reduce_matches_float64(t);
    reduce_scatter_matches_float64(t);
}

static void every_table_matches_float64(weft_test *t)
{
    t->group->kernels = test_kernels(t->parameter);
    all_reduce_matches_float64(t);
}

static void float32_has_the_unfused_bits(weft_test *t)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(long_lists); i++) {
        test_shape shapes[3];
        for (size_t j = 0; j < 3; j++) {
            shapes[j] = long_lists[i][j];
            shapes[j].y = TEST_DENSE;
        }
        test_products *p =
            test_products_make(t->rank, t->size, WEFT_FLOAT32, TEST_ALL_ROWS, shapes, 3);

        CHECK_OK(weft_matmul_all_reduce(t->group, &p->args, NULL));
        const uint64_t fused = test_products_check(p);
        for (size_t j = 0; t->rank > 0 && j < 3; j++)
            p->problems[j].bias = NULL;
        CHECK_OK(weft_matmul(&p->args, NULL));
        for (size_t j = 0; j < 3; j++) {
            const weft_buffer y = {p->problems[j].y.data, shapes[j].m * shapes[j].n, WEFT_FLOAT32};
            CHECK_OK(weft_all_reduce(t->group, y, y, WEFT_SUM, NULL));
        }
        CHECK(test_products_check(p) == fused);
        test_products_free(p);
    }
}

/* Two ranks ping-pong a long list of shallow products, unless one of them cannot. */
static void ping_pong_gives_the_same_bits(weft_test *t)
{
    static const test_shape shapes[] = {{1030, 3, 512, true},
                                        {0, 9, 7},
                                        {WEFT_FEW_ROWS + 1, 40, 256, .y = TEST_PADDED},
                                        {333, 2, 768, true, .w = TEST_PACKED, .uneven_k = true}};
    test_products *p = test_products_make(t->rank, 2, dtypes[t->parameter % WEFT_COUNT_OF(dtypes)],
                                          TEST_ALL_ROWS, shapes, 4);

    t->group->kernels = test_kernels(t->parameter / WEFT_COUNT_OF(dtypes));
    CHECK_OK(weft_matmul_all_reduce(t->group, &p->args, NULL));
    const uint64_t ping_pong = test_products_check(p);
    check_same_on_all(t, ping_pong);
    p->args.threads = 1 + t->rank;
    CHECK_OK(weft_matmul_all_reduce(t->group, &p->args, NULL));
    CHECK(test_products_check(p) == ping_pong);
    test_products_free(p);
}

/* Each rank's NaN has its own payload. With enough rows two ranks ping-pong; with fewer, rank 1
 * stores y in another way. */
static void nans_are_the_same_on_all(weft_test *t)
{
    enum { N = 256 };
    const size_t m = t->parameter;
    float *x = test_alloc(m * sizeof *x), *w = test_alloc(N * sizeof *w);
    uint32_t *y = test_alloc(m * N * sizeof *y);
    const uint32_t nan = 0xffc00001 + (uint32_t)t->rank;
    const bool transposed = t->rank == 1 && m < 1000;
    const weft_matmul_problem problem = {
        (int64_t)m, 1,   N,
        {x},        {w}, transposed ? (weft_matrix){y, 1, (int64_t)m} : (weft_matrix){y}};
    uint64_t digest = 0;

    for (size_t i = 0; i < m; i++)
        memcpy(&x[i], &nan, sizeof nan);
    CHECK_OK(weft_matmul_all_reduce(
        t->group, &(weft_matmul_args){sizeof(weft_matmul_args), &problem, 1, .threads = 1}, NULL));
    for (size_t i = 0; i < m * N; i++) {
        const uint32_t bits = y[transposed ? i % N * m + i / N : i];
        CHECK_EQ(bits & 0x7fc00000, 0x7fc00000);
        digest = weft_hash(digest, bits);
    }
    check_same_on_all(t, digest);
    free(x);
    free(w);
    free(y);
}

static void the_packed_format_is_as_documented(weft_test *t)
{
    enum { K = 3, N = 18 };
    uint16_t w[N][K], packed[2][K][WEFT_PANEL_COLUMNS];

    (void)t;
    memset(packed, 0xff, sizeof packed);
    for (size_t i = 0; i < (size_t)N * K; i++)
        w[i / K][i % K] = (uint16_t)(i + 1);
    CHECK_OK(weft_matmul_pack(WEFT_BFLOAT16, K, N, (weft_matrix){w, 1, K}, packed));
    for (size_t k = 0; k < K; k++)
        for (size_t n = 0; n < (size_t)2 * WEFT_PANEL_COLUMNS; n++)
            CHECK_EQ(packed[n / WEFT_PANEL_COLUMNS][k][n % WEFT_PANEL_COLUMNS],
                     n < N ? w[n][k] : 0);
}

/* The calls are queued behind a held stream, and their lists are overwritten meanwhile. */
static void asynchronous_calls_keep_their_order(weft_test *t)
{
    test_products *lists[] = {make_list(t->rank, t->size, 0, TEST_ALL_ROWS),
                              make_list(t->rank, t->size, 1, TEST_UNEVEN_SHARES),
                              make_list(0, 1, 2, TEST_ALL_ROWS), make_list(0, 1, 0, TEST_ALL_ROWS)};
    weft_matmul_problem problems[3];
    weft_matmul_args args[WEFT_COUNT_OF(lists)];
    weft_work *fused, *sum, *local;
    weft_stream *stream;
    atomic_int go = 0;
    int32_t one = 1;

    if (t->parameter)
        test_use_pipeline(t->group);
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &stream));
    CHECK_OK(weft_stream_run(stream, test_hold, &go, NULL));
    for (size_t i = 0; i < WEFT_COUNT_OF(lists); i++) {
        args[i] = lists[i]->args;
        args[i].stream = i < 3 ? stream : NULL;
    }
    args[0].problems = memcpy(problems, lists[0]->problems, sizeof problems);
    CHECK_OK(weft_matmul_all_reduce(t->group, &args[0], &fused));
    CHECK_OK(weft_all_reduce(t->group, INT32(one), INT32(one), WEFT_SUM, &sum));
    CHECK_OK(weft_matmul_reduce_scatter(t->group, &args[1], NULL));
    CHECK_OK(weft_matmul(&args[2], NULL));
    CHECK_OK(weft_matmul(&args[3], &local));
    memset(problems, 0, sizeof problems);
    memset(lists[1]->shares, 0, sizeof lists[1]->shares);

    test_complete(local);
    CHECK(!weft_work_done(fused));
    for (size_t i = 0; i < 3; i++)
        test_products_check_untouched(lists[i]);
    go = 1;
    test_complete(fused);
    test_complete(sum);
    CHECK_EQ(one, t->size);
    CHECK_OK(weft_stream_wait(stream, 0));
    weft_stream_release(stream);
    for (size_t i = 0; i < WEFT_COUNT_OF(lists); i++) {
        test_products_check(lists[i]);
        test_products_free(lists[i]);
    }
}

static void the_counters_see_the_sums(weft_test *t)
{
    const test_shape shape = {32, 4, 64};
    test_products *p =
        test_products_make(t->rank, t->size, WEFT_BFLOAT16, TEST_ALL_ROWS, &shape, 1);
    weft_counters counters = {sizeof counters};

    CHECK_OK(weft_matmul_all_reduce(t->group, &p->args, NULL));
    CHECK_OK(weft_matmul_reduce_scatter(t->group, &p->args, NULL));
    CHECK_OK(weft_group_counters(t->group, &counters));
    CHECK_EQ(counters.collectives, 2);
    CHECK_EQ(counters.bytes_sent, sizeof(float) * (32 + 16) * 64);
    CHECK_EQ(counters.bytes_received, counters.bytes_sent);
    test_products_free(p);
}

int main(void)
{
    for (size_t isa = 0; weft_isa_available(isa) && !test_is_reduced(); isa++)
        RUN(local_products_match_float64, 1, .parameter = isa, .no_group = true);
    for (int ranks = 1; ranks <= 4; ranks++) {
        RUN(all_reduce_matches_float64, ranks, .full = test_is_reduced() && ranks != 2);
        RUN(reduce_scatter_matches_float64, ranks, .full = test_is_reduced() && ranks != 3);
        RUN(float32_has_the_unfused_bits, ranks, .full = test_is_reduced());
    }
    RUN(the_pipeline_matches_float64, 3);
    for (size_t isa = 1; test_kernels(isa); isa++)
        RUN(every_table_matches_float64, 2, .parameter = isa, .full = test_is_reduced());
    for (size_t i = 0; test_kernels(i / WEFT_COUNT_OF(dtypes)); i++)
        RUN(ping_pong_gives_the_same_bits, 2, .parameter = i, .full = i > 2 && i % 4 != 0);
    RUN(nans_are_the_same_on_all, 2, .parameter = 200);
    RUN(nans_are_the_same_on_all, 2, .parameter = 3300);
    RUN(nans_are_the_same_on_all, 3, .parameter = 200);
    RUN(the_packed_format_is_as_documented, 1, .no_group = true);
    RUN(asynchronous_calls_keep_their_order, 2);
    RUN(asynchronous_calls_keep_their_order, 2, .parameter = true);
    RUN(the_counters_see_the_sums, 2);
    return test_finish();
}
