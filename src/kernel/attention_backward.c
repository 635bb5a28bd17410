#include "kernel/tile.h"

/* What the key tiles need of a tile of queries. */
typedef struct packed_queries {
    float lse[WEFT_TILE_QUERIES], delta[WEFT_TILE_QUERIES];
    float *q_columns, *grad_out_columns, *grad_q_columns;
    float *q_rows, *grad_out_rows;
    size_t row_stride;
} packed_queries;

static void pack_rows(float *to, size_t stride, weft_rows from, weft_span queries, size_t size,
                      float factor)
{
    for (size_t i = 0; i < queries.count; i++, to += stride) {
        const float *row = weft_row(from, queries.start + i);
        for (size_t d = 0; d < size; d++)
            to[d] = row[d] * factor;
        memset(to + size, 0, (weft_padded_size(size) - size) * sizeof(float));
    }
}

static void pack_queries(packed_queries *packed, const weft_head *head, const query_tile *tile,
                         float *memory)
{
    const size_t size = head->size, columns = size * TILE_STRIDE;
    const size_t stride = weft_padded_size(size) | WEFT_WIDEST_VECTOR; /* odd, like TILE_STRIDE */

    *packed = (packed_queries){.q_columns = memory,
                               .grad_out_columns = memory + columns,
                               .grad_q_columns = memory + 2 * columns,
                               .q_rows = memory + 3 * columns,
                               .grad_out_rows = memory + 3 * columns + WEFT_TILE_QUERIES * stride,
                               .row_stride = stride};
    pack_columns(packed->q_columns, head->q, tile, size, head->scale * LOG2_E);
    pack_columns(packed->grad_out_columns, head->grad_out, tile, size, 1);
    memset(packed->grad_q_columns, 0, columns * sizeof(float));
    pack_rows(packed->q_rows, stride, head->q, tile->queries, size, head->scale);
    pack_rows(packed->grad_out_rows, stride, head->grad_out, tile->queries, size, 1);
    for (size_t lane = 0; lane < tile->queries.count; lane++) {
        const float lse = head->lse[tile->queries.start + lane];
        /* A query that sees no key has -infinity, which its scores must not be measured from. */
        packed->lse[lane] = lse == -INFINITY ? 0 : (float)(lse * M_LOG2E);
        packed->delta[lane] = head->delta[tile->queries.start + lane];
    }
}

/* Turns scores into weights, and the weights' gradients into the scores'. */
static void softmax_backward(float *scores, float *grads, const packed_queries *packed, size_t rows,
                             size_t width)
{
    for (size_t lane = 0; lane < width; lane += LANES) {
        const vec lse = vec_load(&packed->lse[lane]), delta = vec_load(&packed->delta[lane]);
        for (size_t at = lane; at < rows * TILE_STRIDE; at += TILE_STRIDE) {
            const vec weight = vec_exp2(vec_load(scores + at) - lse);
            vec_store(scores + at, weight);
            vec_store(grads + at, weight * (vec_load(grads + at) - delta));
        }
    }
}

/* block[key] += the sum of weights[key][query] * rows[query]. */
static void add_weighted_queries(float *block, const float *weights, const float *rows,
                                 size_t row_stride, size_t size, const query_tile *tile,
                                 const key_tile *keys)
{
    const size_t stride = weft_padded_size(size);

    WEFT_PER_ISA(weft_multiply)(&(weft_product){.rows = keys->count,
                                                .columns = weft_round_up(size, LANES),
                                                .depth = tile->queries.count,
                                                .a = weights,
                                                .a_row_stride = TILE_STRIDE,
                                                .a_depth_stride = 1,
                                                .b = rows,
                                                .b_stride = row_stride,
                                                .c = block + keys->row * stride,
                                                .c_stride = stride,
                                                .add = true});
}

static bool next_shared_tile(const weft_head *head, const query_tile *tile, size_t share,
                             size_t shares, key_cursor *cursor, key_tile *keys)
{
    while (next_key_tile(head, tile, cursor, keys))
        if (keys->index % shares == share)
            return true;
    return false;
}

void WEFT_PER_ISA(weft_attention_backward)(const weft_head *head, weft_span queries, size_t share,
                                           size_t shares, float *scratch)
{
    const size_t size = head->size, tile_floats = (size_t)WEFT_TILE_KEYS * TILE_STRIDE;
    float *const weights = scratch, *const grads = scratch + tile_floats;
    _Alignas(WEFT_CACHE_LINE) packed_queries packed;
    key_cursor cursor = {0};
    query_tile tile;
    key_tile keys;

    query_tile_init(&tile, head, queries);
    if (!next_shared_tile(head, &tile, share, shares, &cursor, &keys))
        return;
    pack_queries(&packed, head, &tile, grads + tile_floats);

    do {
        compute_scores(weights, head, packed.q_columns, &tile, &keys);
        dot_keys(grads, head->v, packed.grad_out_columns, size, &tile, &keys);
        softmax_backward(weights, grads, &packed, keys.count, tile.width);
        add_weighted_queries(head->grad_v, weights, packed.grad_out_rows, packed.row_stride, size,
                             &tile, &keys);
        add_weighted_queries(head->grad_k, grads, packed.q_rows, packed.row_stride, size, &tile,
                             &keys);
        add_weighted_keys(packed.grad_q_columns, NULL, head->k, grads, size, &tile, &keys);
    } while (next_shared_tile(head, &tile, share, shares, &cursor, &keys));

    for (size_t lane = 0; lane < queries.count; lane++) {
        float *grad_q = weft_row(head->grad_q, queries.start + lane);
        for (size_t d = 0; d < size; d++)
            grad_q[d] += packed.grad_q_columns[d * TILE_STRIDE + lane] * head->scale;
    }
}
