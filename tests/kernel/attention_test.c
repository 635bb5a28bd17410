/* The tile kernels on masks of arbitrary intervals, with the keys in two blocks. */
#include "support/harness.h"
#include "support/reference.h"
#include "support/tables.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TOKENS = 260, MOST_SIZE = 256, ELEMENTS = MOST_TOKENS * MOST_SIZE, SHARES = 2 };

static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};

typedef struct problem {
    size_t queries, keys, size;
    int32_t first[MOST_TOKENS], end[MOST_TOKENS];
    float q[ELEMENTS], k[ELEMENTS], v[ELEMENTS], grad_out[ELEMENTS];
    float out[ELEMENTS], grad_q[ELEMENTS], grad_k[ELEMENTS], grad_v[ELEMENTS];
    weft_dtype dtype;
    uint32_t typed[4][ELEMENTS]; /* the four inputs in that type */
    float lse[MOST_TOKENS], delta[MOST_TOKENS];
    double want[4][ELEMENTS];
} problem;

static void set_input(problem *p, size_t input, size_t index, double value)
{
    float *inputs[] = {p->q, p->k, p->v, p->grad_out};
    const uint64_t bits = reference_encode(p->dtype, value);

    reference_store(p->dtype, p->typed[input], index, bits);
    inputs[input][index] = (float)reference_decode(p->dtype, bits);
}

static problem *make_problem(uint64_t seed, weft_dtype dtype)
{
    static const size_t sizes[] = {1, 7, 16, 24, 48, 64, 80, 112, 129, 256};
    problem *p = test_alloc(sizeof *p);
    const bool banded = seed % 3 != 0;

    p->dtype = dtype;
    p->size = sizes[seed % WEFT_COUNT_OF(sizes)];
    p->queries = 1 + test_random(&seed, WEFT_TILE_QUERIES + 20);
    p->keys = 1 + test_random(&seed, MOST_TOKENS);
    for (size_t i = 0; i < p->queries; i++) {
        const size_t first =
            banded ? i * p->keys / p->queries / 4 : test_random(&seed, p->keys + 1);
        const size_t count = banded
                                 ? p->keys * 3 / 4
                                 : test_random(&seed, 2) * test_random(&seed, p->keys - first + 1);
        p->first[i] = (int32_t)first;
        p->end[i] = (int32_t)(first + count);
        p->lse[i] = -INFINITY;
    }
    for (size_t input = 0; input < WEFT_COUNT_OF(p->typed); input++)
        for (size_t i = 0; i < MOST_TOKENS * p->size; i++)
            set_input(p, input, i, (double)test_random(&seed, 2001) / 1000 - 1);
    return p;
}

static weft_rows rows_of(void *data, size_t row_bytes, size_t first_row)
{
    return (weft_rows){(char *)data + first_row * row_bytes, (ptrdiff_t)row_bytes};
}

static void run_pass(const weft_kernels *kernels, problem *p, float scale, bool backward)
{
    const size_t size = p->size, cuts[] = {0, p->keys / 3, p->keys};
    const size_t width = weft_dtype_size(p->dtype), padded = weft_padded_size(size);
    float *scratch = aligned_alloc(WEFT_CACHE_LINE, weft_tile_scratch(size) * sizeof(float));

    CHECK(scratch);
    memset(scratch, 0xff, weft_tile_scratch(size) * sizeof(float)); /* NaNs */
    for (size_t block = 0; block < 2; block++) {
        const weft_span keys = {cuts[block], cuts[block + 1] - cuts[block]};
        const weft_span runs[] = {weft_span_part(keys, 0, 2), weft_span_part(keys, 1, 2)};
        const weft_head head = {.size = size,
                                .value_size = size,
                                .scale = scale,
                                .dtype = p->dtype,
                                .first_key = p->first,
                                .end_key = p->end,
                                .positions = p->first, /* no option reads them */
                                .q = rows_of(p->typed[0], size * width, 0),
                                .out = rows_of(p->out, size * sizeof(float), 0),
                                .lse = rows_of(p->lse, sizeof(float), 0),
                                .grad_out = rows_of(p->typed[3], size * width, 0),
                                .grad_q = rows_of(p->grad_q, size * sizeof(float), 0),
                                .delta = rows_of(p->delta, sizeof(float), 0),
                                .runs = runs,
                                .run_count = 2,
                                .k = rows_of(p->typed[1], size * width, keys.start),
                                .v = rows_of(p->typed[2], size * width, keys.start),
                                .grad_k = rows_of(p->grad_k, padded * sizeof(float), keys.start),
                                .grad_v = rows_of(p->grad_v, padded * sizeof(float), keys.start)};

        for (size_t skip = 0; skip < p->queries; skip += WEFT_TILE_QUERIES) {
            const weft_span queries =
                weft_span_window((weft_span){0, p->queries}, skip, WEFT_TILE_QUERIES);
            if (!backward)
                kernels->attention_forward(&head, queries, scratch);
            for (size_t share = 0; backward && share < SHARES; share++)
                kernels->attention_backward(&head, queries, share, SHARES, scratch);
        }
    }
    free(scratch);
}

/* A CPU that multiplies bfloat16 itself takes the weights in that type too. */
static bool matches(const problem *p, const float *got, const double *want)
{
    double error = 0, largest = 0.25;

    if (p->dtype != WEFT_BFLOAT16)
        return reference_row_matches(got, want, p->size);
    for (size_t d = 0; d < p->size; d++) {
        error += fabs(got[d] - want[d]) / (double)p->size;
        largest = fmax(largest, fabs(want[d]));
    }
    return error <= 0x1p-8 * largest;
}

static void check_forward(const weft_kernels *kernels, problem *p, float scale)
{
    const size_t size = p->size;

    reference_attention(&(reference_head){p->queries, size, scale, p->first, p->end, p->q, p->k,
                                          p->v, p->grad_out, p->want[0], p->want[1], p->want[2],
                                          p->want[3]});
    run_pass(kernels, p, scale, false);
    for (size_t i = 0; i < p->queries; i++) {
        CHECK(matches(p, p->out + i * size, p->want[0] + i * size));
        CHECK((p->lse[i] == -INFINITY) == (p->first[i] == p->end[i]));
    }
}

static void check_backward(const weft_kernels *kernels, problem *p, float scale)
{
    const size_t size = p->size, padded = weft_padded_size(size);

    for (size_t i = 0; i < p->queries * size; i++)
        p->delta[i / size] += p->out[i] * p->grad_out[i];
    run_pass(kernels, p, scale, true);

    for (size_t i = 0; i < p->queries; i++)
        CHECK(matches(p, p->grad_q + i * size, p->want[1] + i * size));
    for (size_t i = 0; i < p->keys; i++) {
        CHECK(matches(p, p->grad_k + i * padded, p->want[2] + i * size));
        CHECK(matches(p, p->grad_v + i * padded, p->want[3] + i * size));
    }
}

static void tiles_match_float64(weft_test *t)
{
    /* Seven is coprime to the periods of the types and sizes, so a sample has them all. */
    for (uint64_t i = 0; i < test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 13 : 90); i++) {
        const uint64_t seed = 7 * i % 90;
        problem *p = make_problem(seed, dtypes[seed / 10 % 3]);
        const float scale = (seed % 4 == 0 ? -1.0F : 1.0F) / sqrtf((float)p->size);

        check_forward(test_kernels(t->parameter), p, scale);
        check_backward(test_kernels(t->parameter), p, scale);
        free(p);
    }
}

enum { LATE_KEY = 200 }; /* in the second tile of its block */

/* A head of size 64, whose queries see the late key and a different number of others. */
static problem *make_long_problem(weft_dtype dtype)
{
    problem *p = make_problem(5, dtype);

    p->queries = 70;
    p->keys = MOST_TOKENS;
    for (size_t i = 0; i < p->queries; i++) {
        p->first[i] = 0;
        p->end[i] = (int32_t)(MOST_TOKENS - i / 2);
        p->lse[i] = -INFINITY;
    }
    return p;
}

/* Against the earlier keys' greatest score, the weights grow a little, a lot, or overflow. */
static void scores_may_rise_by_any_amount(weft_test *t)
{
    static const double rises[] = {3, 9, 20, 88, 250, 4000};

    for (size_t i = 0; i < WEFT_COUNT_OF(dtypes) * WEFT_COUNT_OF(rises); i++) {
        problem *p = make_long_problem(dtypes[i % WEFT_COUNT_OF(dtypes)]);

        /* They rise for only a few queries, which must suffice to move the base. */
        for (size_t query = 0; query < p->queries; query++)
            set_input(p, 0, query * p->size, query % 49 == i);
        for (size_t key = 0; key < LATE_KEY; key++)
            set_input(p, 1, key * p->size, -8 * rises[i / WEFT_COUNT_OF(dtypes)]);
        check_forward(test_kernels(t->parameter), p, 0.125F);
        free(p);
    }
}

static void a_nan_key_reaches_only_the_queries_that_see_it(weft_test *t)
{
    for (size_t i = 0; i < WEFT_COUNT_OF(dtypes); i++) {
        problem *p = make_long_problem(dtypes[i]);
        const int32_t key = MOST_TOKENS - 10;

        set_input(p, 1, (size_t)key * p->size, NAN);
        run_pass(test_kernels(t->parameter), p, 0.125F, false);
        for (size_t at = 0; at < p->queries * p->size; at++)
            CHECK(!isnan(p->out[at]) == (p->end[at / p->size] <= key));
        free(p);
    }
}

int main(void)
{
    for (size_t isa = 0; test_kernels(isa); isa++) {
        RUN(tiles_match_float64, 1, .parameter = isa, .no_group = true);
        RUN(scores_may_rise_by_any_amount, 1, .parameter = isa, .no_group = true);
        RUN(a_nan_key_reaches_only_the_queries_that_see_it, 1, .parameter = isa, .no_group = true);
    }
    return test_finish();
}
