/* The forward pass of attention, for one tile of queries. */
#include "kernel/operands.h"
#include "kernel/softmax.h"

/* Merges this block's result into a query's output, in proportion to their softmax sums. */
static void merge(const weft_head *head, size_t query, const float *row, softmax_total total)
{
    float *out = weft_row(head->out, query);
    float old_factor, new_factor;

    if (total.sum == 0)
        return;
    weft_merge_factors(weft_row(head->lse, query), total.power, total.sum, &old_factor,
                       &new_factor);
    new_factor *= (float)total.sum / total.divisor;
#pragma omp simd
    for (size_t d = 0; d < head->value_size; d++)
        out[d] = out[d] * old_factor + row[d] * new_factor;
}

/* Sets a query's output, and overwrites `row`. */
static void set(const weft_head *head, size_t query, float *row, softmax_total total)
{
    float *lse = weft_row(head->lse, query);
    float factor = 1 / total.divisor;

    *lse = head->sink ? *head->sink : -INFINITY;
    if (total.sum != 0 && head->sink) {
        float of_sink, of_keys;

        weft_merge_factors(lse, total.power, total.sum, &of_sink, &of_keys);
        factor *= of_keys * (float)total.sum;
    } else if (total.sum != 0) {
        *lse = (float)((total.power + log2(total.sum)) * M_LN2);
    }
    for (size_t d = 0; d < head->value_size; d += LANES)
        vec_store(row + d, total.sum == 0 ? (vec){0} : vec_load(row + d) * factor);
    weft_narrow(head->out_dtype, weft_row(head->out, query), row, head->value_size);
}

static void finish(const weft_head *head, const query_panel *panel, const softmax *state,
                   const float *out_columns, float *spare)
{
    const matrix rows = unpack_columns(spare, head, out_columns, head->value_size, panel);

    for (size_t lane = 0; lane < panel->queries.count; lane++) {
        const size_t query = panel->queries.start + lane;
        softmax_total total = softmax_total_of(state, lane, uses_pairs(head));

        if (has_dropout(head))
            total.divisor /= head->dropout.scale;
        if (head->only_block)
            set(head, query, rows.data + lane * rows.stride, total);
        else
            merge(head, query, rows.data + lane * rows.stride, total);
    }
}

void WEFT_PER_ISA(weft_attention_forward)(const weft_head *head, weft_span queries, float *scratch)
{
    const size_t q_floats = head->size * PANEL, out_floats = head->value_size * PANEL;
    const size_t key_floats = WEFT_TILE_KEYS * row_stride(head);
    float *const k_spare = scratch, *const v_spare = k_spare + key_floats;
    const matrix scores = {v_spare + key_floats, PANEL};
    float *const q_columns = scores.data + (size_t)WEFT_TILE_KEYS * PANEL;
    float *const out_columns = q_columns + head->size * WEFT_TILE_QUERIES;
    softmax states[TILE_PANELS];
    key_cursor cursor = {0};
    query_tile tile;

    query_tile_init(&tile, head, queries);
    key_tile keys = next_key_tile(head, &tile, &cursor);
    if (keys.count == 0 && !head->only_block)
        return;
    for (size_t i = 0; i < tile.panel_count; i++) {
        pack_columns(q_columns + i * q_floats, head, head->q, head->size, &tile.panels[i],
                     score_sign(head));
        softmax_init(&states[i], head);
    }
    memset(out_columns, 0, tile.panel_count * out_floats * sizeof(float));

    while (keys.count > 0) {
        const key_tile next = next_key_tile(head, &tile, &cursor);
        const matrix k = keys_along(head, head->k, head->size, &keys, k_spare);
        const matrix along = keys_along(head, head->v, head->value_size, &keys, v_spare);
        const matrix v = keys_down(head, along, head->value_size, &keys, v_spare);

        for (size_t i = 0; i < tile.panel_count; i++) {
            const query_panel *panel = &tile.panels[i];
            const weft_span seen = keys_seen(panel, &keys);

            if (seen.count == 0)
                continue;
            const weft_product product =
                dot_keys(scores, head, k, head->size, seen, q_columns + i * q_floats, panel,
                         panel_lines(head->k, &next, &tile, i));
            const weft_span positions = {keys.position + seen.start, seen.count};
            const float *rescale =
                WEFT_PER_ISA(weft_softmax_add)(&states[i], &product, panel, positions.start);

            if (has_dropout(head))
                WEFT_PER_ISA(weft_drop_weights)(scores, head, panel, positions, uses_pairs(head));
            add_weighted_keys(out_columns + i * out_floats, rescale, head, v, head->value_size,
                              seen, scores, panel, panel_lines(head->v, &next, &tile, i));
        }
        keys = next;
    }
    for (size_t i = 0; i < tile.panel_count; i++)
        finish(head, &tile.panels[i], &states[i], out_columns + i * out_floats, k_spare);
}
