/* The forward pass of attention, for one tile of queries. */
#include "kernel/operands.h"

/* The online softmax of a panel's queries: the weights so far are 2^((score - max) * factor), and
 * add up to `sum`. */
typedef struct softmax {
    float max[PANEL], sum[PANEL];
    float rescale[PANEL]; /* the factor that the latest max applies to older weights */
} softmax;

/* Turns scores into weights. The vectors of a row are independent chains. */
WEFT_INLINE void compute_weights(softmax *state, float *scores, size_t rows, size_t vectors,
                                 float factor)
{
    vec max[PANEL_VECTORS], sum[PANEL_VECTORS];

    for (size_t j = 0; j < vectors; j++) {
        max[j] = vec_load(state->max + j * LANES);
        sum[j] = (vec){0};
    }
    for (const float *row = scores; row < scores + rows * PANEL; row += PANEL)
        for (size_t j = 0; j < vectors; j++)
            max[j] = vec_max(vec_load(row + j * LANES), max[j]);
    for (float *row = scores; row < scores + rows * PANEL; row += PANEL) {
#pragma GCC unroll 3
        for (size_t j = 0; j < vectors; j++) {
            const vec weight = vec_exp2(vec_load(row + j * LANES) - max[j], factor);
            vec_store(row + j * LANES, weight);
            sum[j] += weight;
        }
    }
    for (size_t j = 0, lane = 0; j < vectors; j++, lane += LANES) {
        const vec rescale = vec_exp2(vec_load(state->max + lane) - max[j], factor);

        vec_store(state->max + lane, max[j]);
        vec_store(state->rescale + lane, rescale);
        vec_store(state->sum + lane, vec_load(state->sum + lane) * rescale + sum[j]);
    }
}

static void softmax_add(softmax *state, float *scores, size_t rows, size_t width, float factor)
{
    if (width == PANEL)
        compute_weights(state, scores, rows, PANEL_VECTORS, factor);
    else if (width > LANES)
        compute_weights(state, scores, rows, 2, factor);
    else
        compute_weights(state, scores, rows, 1, factor);
}

/* Merges this block's result into the output, in proportion to their softmax sums. */
static void merge(const weft_head *head, const query_panel *panel, const softmax *state,
                  const float *out_columns, float *spare)
{
    const matrix rows = unpack_columns(spare, head, out_columns, panel);

    for (size_t lane = 0; lane < panel->queries.count; lane++) {
        float *out = weft_row(head->out, panel->queries.start + lane);
        float old_factor, new_factor;

        if (state->sum[lane] == 0)
            continue;
        weft_merge_factors(weft_row(head->lse, panel->queries.start + lane),
                           (double)state->max[lane] * score_factor(head), state->sum[lane],
                           &old_factor, &new_factor);
#pragma omp simd
        for (size_t d = 0; d < head->size; d++)
            out[d] = out[d] * old_factor + rows.data[lane * rows.stride + d] * new_factor;
    }
}

void WEFT_PER_ISA(weft_attention_forward)(const weft_head *head, weft_span queries, float *scratch)
{
    const size_t panel_floats = head->size * PANEL, key_floats = WEFT_TILE_KEYS * row_stride(head);
    float *const k_spare = scratch, *const v_spare = k_spare + key_floats;
    const matrix scores = {v_spare + key_floats, PANEL};
    float *const q_columns = scores.data + (size_t)WEFT_TILE_KEYS * PANEL;
    float *const out_columns = q_columns + head->size * WEFT_TILE_QUERIES;
    const float factor = score_factor(head);
    _Alignas(WEFT_CACHE_LINE) softmax states[TILE_PANELS] = {0};
    key_cursor cursor = {0};
    query_tile tile;

    query_tile_init(&tile, head, queries);
    key_tile keys = next_key_tile(head, &tile, &cursor);
    if (keys.count == 0)
        return;
    for (size_t i = 0; i < tile.panel_count; i++) {
        pack_columns(q_columns + i * panel_floats, head, head->q, &tile.panels[i],
                     score_sign(head));
        /* Finite, so that a masked score minus the max is -infinity and not NaN. */
        for (size_t lane = 0; lane < PANEL; lane++)
            states[i].max[lane] = -FLT_MAX;
    }
    memset(out_columns, 0, tile.panel_count * panel_floats * sizeof(float));

    while (keys.count > 0) {
        const key_tile next = next_key_tile(head, &tile, &cursor);
        const matrix k = keys_along(head, head->k, &keys, k_spare);
        const matrix v = keys_down(head, keys_along(head, head->v, &keys, v_spare), &keys, v_spare);

        for (size_t i = 0; i < tile.panel_count; i++) {
            const query_panel *panel = &tile.panels[i];
            const weft_span seen = keys_seen(panel, &keys);

            if (seen.count == 0)
                continue;
            dot_keys(scores, head, k, seen, q_columns + i * panel_floats, panel,
                     panel_lines(head->k, &next, i));
            mask_scores(scores, panel, (weft_span){keys.position + seen.start, seen.count});
            softmax_add(&states[i], scores.data, seen.count, panel->width, factor);
            add_weighted_keys(out_columns + i * panel_floats, states[i].rescale, head, v, seen,
                              scores, panel, panel_lines(head->v, &next, i));
        }
        keys = next;
    }
    for (size_t i = 0; i < tile.panel_count; i++)
        merge(head, &tile.panels[i], &states[i], out_columns + i * panel_floats, k_spare);
}
