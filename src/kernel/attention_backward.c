#include "kernel/operands.h"

/* Shares take turns of this many key tiles, so that a narrow mask's queries meet few shares. */
enum { STRIPE_TILES = 4 };

/* What the key tiles need of a tile of queries. */
typedef struct packed_queries {
    float lse[WEFT_TILE_QUERIES], delta[WEFT_TILE_QUERIES];
    float *q_columns, *grad_out_columns, *grad_q_columns;
    float *q_rows, *grad_out_rows;
} packed_queries;

static void pack_rows(float *to, const weft_head *head, weft_rows from, weft_span queries)
{
    const size_t size = head->size, padded = weft_padded_size(size), stride = row_stride(head);

    for (size_t i = 0; i < queries.count; i++) {
        weft_widen(head->dtype, to + i * stride, weft_row(from, queries.start + i), size);
        memset(to + i * stride + size, 0, (padded - size) * sizeof(float));
    }
    pair_down(head, (matrix){to, stride}, queries.count, padded);
}

static void pack_queries(packed_queries *packed, const weft_head *head, const query_tile *tile,
                         float *memory)
{
    const size_t columns = head->size * TILE_STRIDE, rows = WEFT_TILE_QUERIES * row_stride(head);

    *packed = (packed_queries){.q_columns = memory,
                               .grad_out_columns = memory + columns,
                               .grad_q_columns = memory + 2 * columns,
                               .q_rows = memory + 3 * columns,
                               .grad_out_rows = memory + 3 * columns + rows};
    pack_columns(packed->q_columns, head, head->q, tile, score_sign(head));
    pack_columns(packed->grad_out_columns, head, head->grad_out, tile, 1);
    memset(packed->grad_q_columns, 0, columns * sizeof(float));
    pack_rows(packed->q_rows, head, head->q, tile->queries);
    pack_rows(packed->grad_out_rows, head, head->grad_out, tile->queries);
    for (size_t lane = 0; lane < tile->queries.count; lane++) {
        const float *lse = weft_row(head->lse, tile->queries.start + lane);
        const float *delta = weft_row(head->delta, tile->queries.start + lane);
        /* A query that sees no key has -infinity, which its scores must not be measured from. */
        packed->lse[lane] = *lse == -INFINITY ? 0 : (float)(*lse * M_LOG2E);
        packed->delta[lane] = *delta * head->scale;
    }
}

/* Turns scores into weights, and the weights' gradients into those of the unscaled scores. */
static void softmax_backward(float *scores, float *grads, const weft_head *head,
                             const packed_queries *packed, size_t rows, size_t width)
{
    const float factor = score_factor(head), scale = head->scale;

    for (size_t lane = 0; lane < width; lane += LANES) {
        const vec lse = vec_load(&packed->lse[lane]), delta = vec_load(&packed->delta[lane]);
        for (size_t at = lane; at < rows * TILE_STRIDE; at += TILE_STRIDE) {
            const vec weight = vec_exp2(vec_load(scores + at) * factor - lse, 1);
            vec_store(scores + at, weight);
            vec_store(grads + at, weight * (vec_load(grads + at) * scale - delta));
        }
    }
}

/* block[key] += the sum of weights[key][query] * rows[query]. Pairs go through `spare`. */
static void add_weighted_queries(weft_rows block, const weft_head *head, const float *weights,
                                 const float *rows, const query_tile *tile, const key_tile *keys,
                                 float *spare, weft_lines ahead)
{
    for (size_t key = 0; uses_pairs(head) && key < keys->count; key++)
        weft_narrow(WEFT_BFLOAT16, spare + key * TILE_STRIDE, weights + key * TILE_STRIDE,
                    tile->width);
    WEFT_PER_ISA(weft_multiply)(&(weft_product){.rows = keys->count,
                                                .columns = weft_round_up(head->size, LANES),
                                                .depth = depth_of(head, tile->queries.count),
                                                .a = uses_pairs(head) ? spare : weights,
                                                .a_row_stride = TILE_STRIDE,
                                                .a_depth_stride = 1,
                                                .b = rows,
                                                .b_stride = row_stride(head),
                                                .c = weft_row(block, keys->row),
                                                .c_stride = (size_t)block.stride / sizeof(float),
                                                .add = true,
                                                .pairs = uses_pairs(head),
                                                .ahead = ahead});
}

static key_tile next_shared_tile(const weft_head *head, const query_tile *tile, size_t share,
                                 size_t shares, key_cursor *cursor)
{
    key_tile keys;

    do
        keys = next_key_tile(head, tile, cursor);
    while (keys.count > 0 && keys.index / STRIPE_TILES % shares != share);
    return keys;
}

void WEFT_PER_ISA(weft_attention_backward)(const weft_head *head, weft_span queries, size_t share,
                                           size_t shares, float *scratch)
{
    const size_t tile_floats = (size_t)WEFT_TILE_KEYS * TILE_STRIDE;
    const size_t key_floats = WEFT_TILE_KEYS * row_stride(head);
    float *const weights = scratch, *const grads = weights + tile_floats;
    float *const spare = grads + tile_floats;
    float *const k_spare = spare + tile_floats, *const v_spare = k_spare + key_floats;
    _Alignas(WEFT_CACHE_LINE) packed_queries packed;
    key_cursor cursor = {0};
    query_tile tile;

    query_tile_init(&tile, head, queries);
    key_tile keys = next_shared_tile(head, &tile, share, shares, &cursor);
    if (keys.count == 0)
        return;
    pack_queries(&packed, head, &tile, v_spare + key_floats);

    while (keys.count > 0) {
        const key_tile next = next_shared_tile(head, &tile, share, shares, &cursor);
        const matrix v = keys_along(head, head->v, &keys, v_spare);
        dot_keys(grads, head, v, packed.grad_out_columns, &tile, &keys, lines_of(head->k, &keys));
        const matrix k = keys_along(head, head->k, &keys, k_spare);
        dot_keys(weights, head, k, packed.q_columns, &tile, &keys, lines_of(head->grad_v, &keys));
        mask_scores(weights, &tile, &keys);
        softmax_backward(weights, grads, head, &packed, keys.count, tile.width);
        add_weighted_queries(head->grad_v, head, weights, packed.grad_out_rows, &tile, &keys, spare,
                             lines_of(head->grad_k, &keys));
        add_weighted_queries(head->grad_k, head, grads, packed.q_rows, &tile, &keys, spare,
                             (weft_lines){0});
        add_weighted_keys(packed.grad_q_columns, NULL, head, keys_down(head, k, &keys, k_spare),
                          grads, &tile, &keys, lines_of(head->v, &next));
        keys = next;
    }

    for (size_t lane = 0; lane < queries.count; lane++) {
        float *grad_q = weft_row(head->grad_q, queries.start + lane);
        for (size_t d = 0; d < head->size; d++)
            grad_q[d] += packed.grad_q_columns[d * TILE_STRIDE + lane];
    }
}
