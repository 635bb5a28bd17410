/* Routes, dispatch and combine. Any rank can make any rank's batch, and so the expected results. */
#include "group/group.h"
#include "support/harness.h"
#include "support/reference.h"
#include "support/tables.h"

#include <stdlib.h>
#include <string.h>

enum { ID, X, WEIGHT, Y, GRAD };

typedef struct batch {
    uint64_t seed;
    size_t ranks, experts, used_experts, choices, width, tokens[TEST_MAX_RANKS];
    weft_dtype dtype;
} batch;

/* Names a token, or with a choice a row. */
typedef struct source {
    size_t rank, token, choice;
} source;

static uint64_t draw(const batch *b, int what, source s, size_t column)
{
    return weft_hash(weft_hash(b->seed, (uint64_t)what),
                     ((s.rank * 4096 + s.token) * 16 + s.choice) * 8192 + column);
}

static size_t expert_of(const batch *b, source s)
{
    return draw(b, ID, s, 0) % b->used_experts;
}

/* Sums of products of these are exact in float32, but not in 16 bits. */
static double value_of(const batch *b, int what, source s, size_t column)
{
    return (double)(draw(b, what, s, column) % 63) / 8 - 4;
}

static weft_route *make_route(const weft_test *t, const batch *b)
{
    const size_t rank = (size_t)t->rank, count = b->tokens[rank] * b->choices;
    int64_t *ids = test_alloc(count * sizeof *ids);
    weft_route *route;

    for (size_t i = 0; i < count; i++)
        ids[i] = (int64_t)expert_of(b, (source){rank, i / b->choices, i % b->choices});
    CHECK_OK(
        weft_route_create(t->group,
                          &(weft_route_options){sizeof(weft_route_options), (int64_t)b->experts,
                                                (int64_t)b->tokens[rank], (int64_t)b->choices, ids},
                          &route));
    free(ids);
    return route;
}

/* The sources of this rank's rows, in their promised order. Checks the counts. */
static source *list_rows(const weft_test *t, const batch *b, const weft_route_tables *tables)
{
    source *rows = test_alloc((size_t)tables->rows * sizeof *rows);
    const int64_t first = weft_first_expert((int64_t)b->experts, t->rank, t->size);
    int64_t count = 0;

    CHECK_EQ(first + tables->experts, weft_first_expert((int64_t)b->experts, t->rank + 1, t->size));
    for (int64_t expert = 0, before = 0; expert < tables->experts; expert++, before = count) {
        for (size_t rank = 0; rank < b->ranks; rank++) {
            for (size_t i = 0; i < b->tokens[rank] * b->choices; i++) {
                const source s = {rank, i / b->choices, i % b->choices};
                if ((int64_t)expert_of(b, s) != first + expert)
                    continue;
                CHECK(count < tables->rows);
                rows[count++] = s;
            }
        }
        CHECK_EQ(tables->counts[expert], count - before);
    }
    CHECK_EQ(tables->rows, count);
    return rows;
}

/* Without `sources`, for this rank's tokens. */
static void *make_array(const batch *b, int what, size_t rank, const source *sources, size_t count)
{
    void *array = test_alloc(count * b->width * weft_dtype_size(b->dtype));

    for (size_t i = 0; i < count * b->width; i++) {
        const source s = sources ? sources[i / b->width] : (source){rank, i / b->width};
        reference_store(b->dtype, array, i,
                        reference_encode(b->dtype, value_of(b, what, s, i % b->width)));
    }
    return array;
}

static void check_element(weft_dtype dtype, const void *array, size_t index, double wanted)
{
    CHECK(reference_decode(dtype, reference_load(dtype, array, index)) ==
          reference_decode(dtype, reference_encode(dtype, wanted)));
}

static double weight_of(const batch *b, const weft_experts_args *args, source s)
{
    return args->is_weighted ? value_of(b, WEIGHT, s, 0) : 1;
}

static void check_tokens(const batch *b, size_t rank, const weft_experts_args *args)
{
    for (size_t i = 0; i < b->tokens[rank] * b->width; i++) {
        double sum = 0;
        for (source s = {rank, i / b->width}; s.choice < b->choices; s.choice++)
            sum += weight_of(b, args, s) * value_of(b, Y, s, i % b->width);
        check_element(b->dtype, args->tokens, i, sum);
    }
    for (size_t i = 0; args->has_grad_weights && i < b->tokens[rank] * b->choices; i++) {
        const source s = {rank, i / b->choices, i % b->choices};
        double sum = 0;
        for (size_t d = 0; d < b->width; d++)
            sum += value_of(b, Y, s, d) * value_of(b, GRAD, (source){rank, s.token}, d);
        check_element(WEFT_FLOAT32, args->grad_weights, i, sum);
    }
}

static void check_passes(const weft_test *t, const batch *b, const weft_route *route)
{
    const size_t rank = (size_t)t->rank, tokens = b->tokens[rank];
    weft_route_tables tables = {sizeof tables};

    CHECK_OK(weft_route_get_tables(route, &tables));
    const size_t rows = (size_t)tables.rows;
    source *sources = list_rows(t, b, &tables);
    void *copies = make_array(b, ID, rank, sources, rows),
         *y = make_array(b, Y, rank, sources, rows);
    float *weights = test_alloc(2 * tokens * b->choices * sizeof *weights);
    weft_experts_args args = {sizeof args,
                              (int64_t)b->width,
                              (int32_t)b->dtype,
                              TEST_UNDER_TSAN ? 1 : 1 + (int32_t)(b->seed % 2),
                              make_array(b, X, rank, NULL, tokens),
                              copies,
                              .is_weighted = b->seed % 5 != 0,
                              .has_grad_weights = b->seed % 7 != 0,
                              weights,
                              make_array(b, GRAD, rank, NULL, tokens),
                              make_array(b, ID, rank, sources, rows),
                              weights + tokens * b->choices};

    for (size_t i = 0; i < tokens * b->choices; i++)
        weights[i] = (float)value_of(b, WEIGHT, (source){rank, i / b->choices, i % b->choices}, 0);
    CHECK_OK(weft_dispatch(route, &args));
    args.rows = y;
    CHECK_OK(weft_combine(route, &args));
    CHECK_OK(weft_combine_backward(route, &args));

    check_tokens(b, rank, &args);
    for (size_t i = 0; i < rows * b->width; i++) {
        const source s = sources[i / b->width], token = {s.rank, s.token};
        check_element(b->dtype, copies, i, value_of(b, X, token, i % b->width));
        check_element(b->dtype, args.grad_rows, i,
                      weight_of(b, &args, s) * value_of(b, GRAD, token, i % b->width));
    }
    void *all[] = {sources,       copies, y, weights, args.tokens, (void *)args.grad_tokens,
                   args.grad_rows};
    for (size_t i = 0; i < WEFT_COUNT_OF(all); i++)
        free(all[i]);
}

static batch random_batch(size_t ranks, uint64_t round)
{
    static const weft_dtype types[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};
    uint64_t seed = round * TEST_MAX_RANKS + ranks;
    batch b = {round, ranks, 1 + test_random(&seed, 9), .dtype = types[round % 3]};

    b.used_experts = round % 4 == 1 ? 1 + test_random(&seed, b.experts) : b.experts;
    b.choices = 1 + test_random(&seed, 4);
    b.width = round % 10 == 3 ? 2100 : test_random(&seed, 40);
    for (size_t rank = 0; rank < ranks; rank++)
        b.tokens[rank] = test_random(&seed, 4) == 0 ? 0 : test_random(&seed, 30);
    return b;
}

/* Each route is used after the next has been made. */
static void random_batches_match_the_reference(weft_test *t)
{
    batch b = random_batch((size_t)t->size, 0);
    weft_route *route = make_route(t, &b);
    size_t table = 0;

    for (uint64_t round = 1; round <= test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 15 : 80);
         round++) {
        const batch next = random_batch((size_t)t->size, round);
        weft_route *next_route = make_route(t, &next);

        table = test_kernels(table + 1) ? table + 1 : 0;
        t->group->kernels = test_kernels(table);
        check_passes(t, &b, route);
        weft_route_destroy(route);
        b = next, route = next_route;
    }
    weft_route_destroy(route);
}

static weft_status route_to(const weft_test *t, int64_t experts, const int64_t ids[3],
                            weft_route **route)
{
    const weft_route_options options = {sizeof options, experts, 1, 3, ids};
    return weft_route_create(t->group, &options, route);
}

static void a_token_crosses_once(weft_test *t)
{
    weft_counters before = {sizeof before}, after = before;
    float token[100] = {0}, rows[6][100];
    const weft_experts_args args = {sizeof args, 100, .tokens = token, rows};
    weft_route *route;

    CHECK_OK(route_to(t, 6, (int64_t[]){5, 3, 4}, &route));
    CHECK_OK(weft_group_counters(t->group, &before));
    CHECK_OK(weft_dispatch(route, &args));
    CHECK_OK(weft_combine(route, &args));
    CHECK_OK(weft_group_counters(t->group, &after));
    CHECK_EQ(after.bytes_sent - before.bytes_sent, sizeof token);
    weft_route_destroy(route);
}

static void lower_ranks_hold_more_experts(weft_test *t)
{
    (void)t;
    for (int rank = 0; rank <= 3; rank++) {
        CHECK_EQ(weft_first_expert(8, rank, 3), ((int[]){0, 3, 6, 8})[rank]);
        CHECK_EQ(weft_first_expert(2, rank, 3), ((int[]){0, 1, 2, 2})[rank]);
    }
    CHECK_EQ(weft_first_expert(8, 4, 3), -1);
}

static void bad_calls_fail_on_every_rank(weft_test *t)
{
    const weft_status refused = t->rank == 1 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;
    const int64_t ids[] = {0, 1, 2};
    float token[4] = {0}, rows[4][4];
    const weft_experts_args good = {sizeof good, 4, .tokens = token, rows};
    weft_experts_args args = good;
    weft_route *routes[2];

    CHECK_FAILS(route_to(t, 4, (int64_t[]){0, 0, 3 + t->rank}, routes), refused,
                "expert_ids[0][2] is 4, but must be from 0 to 3");
    CHECK_FAILS(route_to(t, 4, (int64_t[]){-t->rank, 0, 0}, routes), refused, "is -1");
    CHECK_FAILS(route_to(t, 4 + t->rank, ids, routes), WEFT_ERR_MISMATCH,
                "differ in experts: rank 0 has 4, rank 1 has 5");
    CHECK(!routes[0]);
    CHECK_OK(route_to(t, 4, ids, &routes[0]));
    CHECK_OK(route_to(t, 4, ids, &routes[1]));
    CHECK_FAILS(weft_combine(routes[t->rank], &args), WEFT_ERR_MISMATCH, "differ in the route");
    args.width = 4 - t->rank;
    CHECK_FAILS(weft_dispatch(routes[0], &args), WEFT_ERR_MISMATCH, "differ in width");
    args = good, args.dtype = t->rank == 1 ? WEFT_INT32 : 0;
    CHECK_FAILS(weft_combine(routes[0], &args), refused, "the type is int32");
    args = good, args.is_weighted = t->rank;
    CHECK_FAILS(weft_combine(routes[0], &args), refused, "weights is at");
    args = good, args.tokens = t->rank == 1 ? rows[1] : token;
    CHECK_FAILS(weft_dispatch(routes[0], &args), refused, "the tokens and the rows overlap");
    CHECK_OK(weft_dispatch(routes[1], &good));
    weft_route_destroy(routes[0]);
    weft_route_destroy(routes[1]);
}

int main(void)
{
    for (int ranks = 1; ranks <= 5; ranks++)
        RUN(random_batches_match_the_reference, ranks);
    RUN(a_token_crosses_once, 2);
    RUN(lower_ranks_hold_more_experts, 1, .no_group = true);
    RUN(bad_calls_fail_on_every_rank, 2);
    return test_finish();
}
