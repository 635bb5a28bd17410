/* The tile kernels on masks of arbitrary intervals, with the keys in two blocks. */
#include "kernel/kernels.h"
#include "support/harness.h"
#include "support/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

extern const weft_kernels weft_kernels_wide;

enum { MOST_TOKENS = 260, MOST_SIZE = 256, ELEMENTS = MOST_TOKENS * MOST_SIZE, SHARES = 2 };

typedef struct problem {
    size_t queries, keys, size;
    int32_t first[MOST_TOKENS], end[MOST_TOKENS];
    float q[ELEMENTS], k[ELEMENTS], v[ELEMENTS], grad_out[ELEMENTS];
    float out[ELEMENTS], grad_q[ELEMENTS], grad_k[ELEMENTS], grad_v[ELEMENTS];
    float lse[MOST_TOKENS], delta[MOST_TOKENS];
    double want[4][ELEMENTS];
} problem;

static problem *make_problem(uint64_t seed)
{
    static const size_t sizes[] = {1, 7, 16, 24, 48, 64, 80, 112, 129, 256};
    problem *p = test_alloc(sizeof *p);
    float *inputs[] = {p->q, p->k, p->v, p->grad_out};
    const bool banded = seed % 3 != 0;

    p->size = sizes[seed % WEFT_COUNT_OF(sizes)];
    p->queries = 1 + test_random(&seed, 150);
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
    for (size_t input = 0; input < WEFT_COUNT_OF(inputs); input++)
        for (size_t i = 0; i < MOST_TOKENS * p->size; i++)
            inputs[input][i] = (float)test_random(&seed, 2001) / 1000 - 1;
    return p;
}

static void run_pass(const weft_kernels *kernels, problem *p, float scale, bool backward)
{
    const size_t size = p->size, cuts[] = {0, p->keys / 3, p->keys};
    const ptrdiff_t stride = (ptrdiff_t)size;
    float *scratch = aligned_alloc(WEFT_CACHE_LINE, weft_tile_scratch(size) * sizeof(float));

    CHECK(scratch);
    memset(scratch, 0xff, weft_tile_scratch(size) * sizeof(float)); /* NaNs */
    for (size_t block = 0; block < 2; block++) {
        const weft_span keys = {cuts[block], cuts[block + 1] - cuts[block]};
        const weft_span runs[] = {weft_span_part(keys, 0, 2), weft_span_part(keys, 1, 2)};
        const weft_head head = {size,
                                scale,
                                p->first,
                                p->end,
                                {p->q, stride},
                                {p->out, stride},
                                {p->grad_out, stride},
                                {p->grad_q, stride},
                                p->lse,
                                p->delta,
                                runs,
                                2,
                                p->k + keys.start * size,
                                p->v + keys.start * size,
                                p->grad_k + keys.start * weft_padded_size(size),
                                p->grad_v + keys.start * weft_padded_size(size)};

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

static void check_problem(const weft_kernels *kernels, uint64_t seed)
{
    problem *p = make_problem(seed);
    const size_t size = p->size, padded = weft_padded_size(size);
    const float scale = 1 / sqrtf((float)size);

    reference_attention(&(reference_head){p->queries, size, scale, p->first, p->end, p->q, p->k,
                                          p->v, p->grad_out, p->want[0], p->want[1], p->want[2],
                                          p->want[3]});
    run_pass(kernels, p, scale, false);
    for (size_t i = 0; i < p->queries * size; i++)
        p->delta[i / size] += p->out[i] * p->grad_out[i];
    run_pass(kernels, p, scale, true);

    for (size_t i = 0; i < p->queries; i++) {
        CHECK(reference_row_matches(p->out + i * size, p->want[0] + i * size, size));
        CHECK(reference_row_matches(p->grad_q + i * size, p->want[1] + i * size, size));
        CHECK((p->lse[i] == -INFINITY) == (p->first[i] == p->end[i]));
    }
    for (size_t i = 0; i < p->keys; i++) {
        CHECK(reference_row_matches(p->grad_k + i * padded, p->want[2] + i * size, size));
        CHECK(reference_row_matches(p->grad_v + i * padded, p->want[3] + i * size, size));
    }
    free(p);
}

static void tiles_match_float64(weft_test *t)
{
    const weft_kernels *kernels = &weft_kernels_wide;

    if (weft_isa_available(t->parameter)) {
        setenv("WEFT_ISA", weft_isa_available(t->parameter), true);
        CHECK_OK(weft_kernels_select(&kernels));
    }
    for (uint64_t seed = 0; seed < (TEST_SANITIZED ? 10 : 60); seed++)
        check_problem(kernels, seed);
}

int main(void)
{
    size_t isa = 0;

    do
        RUN(tiles_match_float64, 1, .parameter = isa, .no_group = true);
    while (weft_isa_available(isa++));
    return test_finish();
}
