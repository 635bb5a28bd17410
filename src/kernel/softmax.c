/* Any score can be a query's base, as long as the weights stay in range. So most tiles keep the old
 * base, and need not find their greatest score first. A tile whose weights grow too large is
 * computed again, with the base moved up. */
#include "kernel/softmax.h"

#include "kernel/exp2.h"
#include "kernel/operands.h"
#include "kernel/product_steps.h"

enum {
    /* Exponentials run between a product's steps only with AVX-512's 32 registers, and a block of
     * fewer rows than usual. Otherwise the sums would spill. */
    INTERLEAVES = LANES == 16,
    SCORE_ROWS = 6,
    /* The product's steps for each vector of two rows of weights. The weights then keep up with the
     * scores from a depth of 27. */
    STEPS_PER_WEIGHT = 3,
    /* A query's weights in one tile add up to at most 2 to this power. */
    MOST_POWER = 20,
};

/* Turns `vectors` of `row`, which is even, and of the next row from scores into weights. */
WEFT_INLINE void weigh(weight_sums *sums, const softmax *state, float *scores, size_t row,
                       weft_span vectors, bool pairs)
{
    vec x[EXP2_MOST_VECTORS];

#pragma GCC unroll 6
    for (size_t i = 0; i < 2 * vectors.count; i++) {
        const size_t lane = (vectors.start + i / 2) * LANES;
        x[i] = vec_load(scores + (row + i % 2) * PANEL + lane) - vec_load(state->base + lane);
    }
    exp2_each(x, 2 * vectors.count, state->factor, pairs);
#pragma GCC unroll 3
    for (size_t j = 0; j < vectors.count; j++) {
        const size_t lane = (vectors.start + j) * LANES;
        const vec first = x[2 * j], second = x[2 * j + 1];

        vec_store(sums->exact + lane, vec_load(sums->exact + lane) + (first + second));
        if (pairs)
            vec_store(sums->rounded + lane,
                      vec_add_pair_products(vec_load(sums->rounded + lane), vec_pair(first, second),
                                            vec_pair(vec_splat(1), vec_splat(1))));
        store_rows((matrix){scores + lane, PANEL}, row, first, second, pairs);
    }
}

/* Weighs the product's rows from `row` on. */
WEFT_INLINE void weigh_rest(weight_sums *sums, const softmax *state, weft_product p, size_t row,
                            bool pairs)
{
    for (; row < p.rows; row += 2)
        if (p.columns == PANEL)
            weigh(sums, state, p.c, row, (weft_span){0, PANEL_VECTORS}, pairs);
        else
            for (size_t j = 0; j < p.columns / LANES; j++)
                weigh(sums, state, p.c, row, (weft_span){j, 1}, pairs);
}

/* Applies the head's options and the mask to the scores of the keys at `positions`. */
WEFT_INLINE void change_scores(matrix scores, const weft_head *head, const query_panel *panel,
                               weft_span positions)
{
    if (head->softcap > 0)
        WEFT_PER_ISA(weft_cap_scores)(scores, head, panel, positions.count);
    if (head->alibi_slope != 0)
        WEFT_PER_ISA(weft_add_alibi)(scores, head, panel, positions);
    mask_scores(scores, panel, positions);
}

/* Changes the product's rows from `row` on, and makes their number even. */
WEFT_INLINE void finish_scores(const weft_product *p, const weft_head *head,
                               const query_panel *panel, size_t position, size_t row)
{
    change_scores((matrix){p->c + row * PANEL, PANEL}, head, panel,
                  (weft_span){position + row, p->rows - row});
    pad_to_even((matrix){p->c, PANEL}, p->rows, -INFINITY);
}

static void compute_scores(const weft_product *p, const weft_head *head, const query_panel *panel,
                           size_t position)
{
    WEFT_PER_ISA(weft_multiply_by_panel)(p);
    finish_scores(p, head, panel, position, 0);
}

/* Computes a whole panel's scores, and meanwhile weighs earlier rows on the units that the product
 * leaves idle. Returns how many it has weighed. `plain` is a constant, since a call that
 * might change the scores would cost plain attention its registers. */
WEFT_INLINE size_t compute_scores_weighing(weight_sums *sums, const softmax *state, weft_product p,
                                           const query_panel *panel, size_t position, bool plain,
                                           bool pairs)
{
    prefetcher ahead = prefetcher_for(&p, p.rows / SCORE_ROWS);
    size_t row = 0, weighed = 0;

    p.a_depth_stride = 1;
    p.b_stride = p.c_stride = PANEL;
    p.add = false;
    for (; row + SCORE_ROWS <= p.rows; row += SCORE_ROWS) {
        block_cursor at = block_at(&p, row, 0, SCORE_ROWS, PANEL_VECTORS, pairs);
        vec scores[MAX_ROWS][MAX_VECTORS] = {0};

        for (; weighed < row && at.steps_left >= (size_t)STEPS_PER_WEIGHT * PANEL_VECTORS;
             weighed += 2) {
#pragma GCC unroll 3
            for (size_t j = 0; j < PANEL_VECTORS; j++) {
                add_steps(scores, &p, &at, STEPS_PER_WEIGHT, &ahead);
                weigh(sums, state, p.c, weighed, (weft_span){j, 1}, pairs);
            }
        }
        add_last_steps(scores, &p, &at, &ahead);
        store_block(&p, scores, row, 0, SCORE_ROWS, PANEL_VECTORS);

        const matrix block = {p.c + row * PANEL, PANEL};
        if (plain)
            mask_scores(block, panel, (weft_span){position + row, SCORE_ROWS});
        else
            change_scores(block, state->head, panel, (weft_span){position + row, SCORE_ROWS});
    }
    multiply_last_rows(&p, (weft_format){WEFT_FLOAT32, WEFT_WIDEST_VECTOR, pairs}, row, 0,
                       SCORE_ROWS, PANEL_VECTORS);
    finish_scores(&p, state->head, panel, position, row);
    return weighed;
}

/* False for NaN. */
static bool in_range(const weight_sums *sums)
{
    int32_t all = 1;

    for (size_t lane = 0; lane < PANEL; lane++)
        all &= fabsf(sums->exact[lane]) <= 1 << MOST_POWER;
    return all;
}

/* Moves each base up to the greatest of the product's scores, and rescales the sums. */
static void move_base(softmax *state, const weft_product *p)
{
    int32_t steady = 1;

    for (size_t lane = 0; lane < p->columns; lane += LANES) {
        const vec old = vec_load(state->base + lane);
        vec even = old, odd = old;

        for (size_t row = 0; row < p->rows; row += 2) {
            even = vec_max(vec_load(p->c + row * PANEL + lane), even);
            odd = vec_max(vec_load(p->c + (row + 1) * PANEL + lane), odd);
        }
        const vec base = vec_max(even, odd);
        vec rescale = old - base;

        exp2_each(&rescale, 1, state->factor, false);
        vec_store(state->base + lane, base);
        vec_store(state->rescale + lane, rescale);
    }
    for (size_t lane = 0; lane < p->columns; lane++) {
        /* A base that has just risen far, or has met no key yet, is likely to move again. */
        steady &=
            (state->sums.exact[lane] == 0 ? state->base[lane] > -FLT_MAX
                                          : state->rescale[lane] > 1.0F / (1 << (MOST_POWER / 2)));
        state->sums.exact[lane] *= state->rescale[lane];
        state->sums.rounded[lane] *= state->rescale[lane];
    }
    state->steady = steady;
}

WEFT_INLINE const float *add_tile(softmax *state, const weft_product *p, const query_panel *panel,
                                  size_t position, bool pairs)
{
    const float *rescale = NULL;
    weight_sums sums = {0};

    if (state->steady) {
        size_t weighed = 0;

        if (!INTERLEAVES || p->columns != PANEL)
            compute_scores(p, state->head, panel, position);
        else if (state->head->softcap == 0 && state->head->alibi_slope == 0)
            weighed = compute_scores_weighing(&sums, state, *p, panel, position, true, pairs);
        else
            weighed = compute_scores_weighing(&sums, state, *p, panel, position, false, pairs);
        weigh_rest(&sums, state, *p, weighed, pairs);
    }
    if (!state->steady || !in_range(&sums)) {
        compute_scores(p, state->head, panel, position);
        move_base(state, p);
        rescale = state->rescale;
        sums = (weight_sums){0};
        weigh_rest(&sums, state, *p, 0, pairs);
    }
    for (size_t lane = 0; lane < PANEL; lane++) {
        state->sums.exact[lane] += sums.exact[lane];
        state->sums.rounded[lane] += sums.rounded[lane];
    }
    return rescale;
}

const float *WEFT_PER_ISA(weft_softmax_add)(softmax *state, const weft_product *scores,
                                            const query_panel *panel, size_t position)
{
    return WITH_CONSTANT_PAIRS(scores->pairs, add_tile, state, scores, panel, position);
}
