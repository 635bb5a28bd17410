#include "kernel/operands.h"

/* The online softmax of each query: the weights so far are 2^((score - max) * factor), and add up
 * to `sum`. */
typedef struct softmax {
    float max[WEFT_TILE_QUERIES], sum[WEFT_TILE_QUERIES];
    float rescale[WEFT_TILE_QUERIES]; /* what the last tile's new max did to older weights */
    float factor;
} softmax;

static vec column_max(const float *column, size_t rows, vec max)
{
    vec other = max; /* a second chain, to hide the instruction's latency */
    size_t row = 0;

    for (; row + 2 <= rows; row += 2) {
        max = vec_max(vec_load(column + row * TILE_STRIDE), max);
        other = vec_max(vec_load(column + (row + 1) * TILE_STRIDE), other);
    }
    if (row < rows)
        max = vec_max(vec_load(column + row * TILE_STRIDE), max);
    return vec_max(max, other);
}

/* Turns scores into weights. */
static void softmax_add(softmax *state, float *scores, size_t rows, size_t width)
{
    const float factor = state->factor;

    for (size_t lane = 0; lane < width; lane += LANES) {
        const vec old_max = vec_load(&state->max[lane]);
        const vec max = column_max(scores + lane, rows, old_max);
        const vec rescale = vec_exp2(old_max - max, factor);
        vec sum = {0};

        for (size_t row = 0; row < rows; row++) {
            float *score = scores + row * TILE_STRIDE + lane;
            const vec weight = vec_exp2(vec_load(score) - max, factor);
            vec_store(score, weight);
            sum += weight;
        }
        vec_store(&state->max[lane], max);
        vec_store(&state->rescale[lane], rescale);
        vec_store(&state->sum[lane], vec_load(&state->sum[lane]) * rescale + sum);
    }
}

/* Weighs the earlier blocks' result and this block's by their shares of the whole softmax. */
static void merge(const weft_head *head, weft_span queries, const softmax *state,
                  const float *out_columns)
{
    for (size_t lane = 0; lane < queries.count; lane++) {
        float *out = weft_row(head->out, queries.start + lane);
        float old_factor, new_factor;

        if (state->sum[lane] == 0)
            continue;
        weft_merge_factors(weft_row(head->lse, queries.start + lane),
                           (double)state->max[lane] * state->factor, state->sum[lane], &old_factor,
                           &new_factor);
        for (size_t d = 0; d < head->size; d++)
            out[d] = out[d] * old_factor + out_columns[d * TILE_STRIDE + lane] * new_factor;
    }
}

void WEFT_PER_ISA(weft_attention_forward)(const weft_head *head, weft_span queries, float *scratch)
{
    float *const scores = scratch;
    float *const q_columns = scores + (size_t)WEFT_TILE_KEYS * TILE_STRIDE;
    float *const out_columns = q_columns + head->size * TILE_STRIDE;
    float *const spare = out_columns + head->size * TILE_STRIDE;
    _Alignas(WEFT_CACHE_LINE) softmax state = {.factor = score_factor(head)};
    key_cursor cursor = {0};
    query_tile tile;

    query_tile_init(&tile, head, queries);
    key_tile keys = next_key_tile(head, &tile, &cursor);
    if (keys.count == 0)
        return;
    pack_columns(q_columns, head, head->q, &tile, score_sign(head));
    memset(out_columns, 0, head->size * TILE_STRIDE * sizeof(float));
    /* Finite, so that a masked score minus the max is -infinity and not NaN. */
    for (size_t lane = 0; lane < tile.width; lane++)
        state.max[lane] = -FLT_MAX;

    while (keys.count > 0) {
        const key_tile next = next_key_tile(head, &tile, &cursor);
        dot_keys(scores, head, keys_along(head, head->k, &keys, spare), q_columns, &tile, &keys,
                 lines_of(head->v, &keys));
        mask_scores(scores, &tile, &keys);
        softmax_add(&state, scores, keys.count, tile.width);
        const matrix v = keys_down(head, keys_along(head, head->v, &keys, spare), &keys, spare);
        add_weighted_keys(out_columns, state.rescale, head, v, scores, &tile, &keys,
                          lines_of(head->k, &next));
        keys = next;
    }
    merge(head, queries, &state, out_columns);
}
