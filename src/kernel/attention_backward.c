/* The backward pass of attention, for one tile of queries. */
#include "kernel/exp2.h"
#include "kernel/operands.h"
#include "kernel/scores.h"

enum {
    /* Key tiles go to the parts in stripes, so that a narrow mask's queries touch few parts. */
    STRIPE_TILES = 4,
    /* Row stride of the weights: an odd number of cache lines, to spread rows over all sets. */
    TILE_STRIDE = WEFT_BACKWARD_QUERIES | WEFT_WIDEST_VECTOR,
};

/* A tile of queries, and the scratch arrays that each key tile uses. */
typedef struct workspace {
    _Alignas(WEFT_CACHE_LINE) float lse[WEFT_BACKWARD_QUERIES], delta[WEFT_BACKWARD_QUERIES];
    query_tile tile;
    int32_t dropout_words[WEFT_TILE_KEYS]; /* of the key tile */
    float *weights, *grads;                /* [key][query] */
    float *weights_along, *grads_along;    /* the same arrays, or copies paired along the queries */
    float *k_spare, *v_spare;
    float *q_rows, *grad_out_rows;
    float *q_columns, *grad_out_columns, *grad_q_columns; /* panel after panel */
} workspace;

static void lay_out(workspace *self, const weft_head *head, float *scratch)
{
    const size_t tile_floats = (size_t)WEFT_TILE_KEYS * TILE_STRIDE;

    self->weights = scratch;
    self->grads = self->weights + tile_floats;
    float *const pairs = self->grads + tile_floats;
    self->weights_along = uses_pairs(head) ? pairs : self->weights;
    self->grads_along = uses_pairs(head) ? pairs + WEFT_BACKWARD_QUERIES / 2 : self->grads;
    self->k_spare = pairs + tile_floats;
    self->v_spare = self->k_spare + WEFT_TILE_KEYS * row_stride(head);
    self->q_rows = self->v_spare + WEFT_TILE_KEYS * row_stride(head);
    self->grad_out_rows = self->q_rows + WEFT_BACKWARD_QUERIES * row_stride(head);
    self->q_columns = self->grad_out_rows + WEFT_BACKWARD_QUERIES * row_stride(head);
    self->grad_out_columns = self->q_columns + WEFT_BACKWARD_QUERIES * head->size;
    self->grad_q_columns = self->grad_out_columns + WEFT_BACKWARD_QUERIES * head->value_size;
}

static void pack_rows(float *to, const weft_head *head, weft_rows from, size_t size,
                      weft_span queries)
{
    const size_t padded = weft_padded_size(size), stride = row_stride(head);

    for (size_t i = 0; i < queries.count; i++) {
        weft_widen(head->dtype, to + i * stride, weft_row(from, queries.start + i), size);
        memset(to + i * stride + size, 0, (padded - size) * sizeof(float));
    }
    pair_down(head, (matrix){to, stride}, queries.count, padded);
}

static void pack_queries(workspace *self, const weft_head *head)
{
    const query_tile *tile = &self->tile;
    const size_t size = head->size, value_size = head->value_size;

    pack_rows(self->q_rows, head, head->q, size, tile->queries);
    pack_rows(self->grad_out_rows, head, head->grad_out, value_size, tile->queries);
    for (size_t i = 0; i < tile->panel_count; i++) {
        pack_columns(self->q_columns + i * size * PANEL, head, head->q, size, &tile->panels[i],
                     score_sign(head));
        pack_columns(self->grad_out_columns + i * value_size * PANEL, head, head->grad_out,
                     value_size, &tile->panels[i], 1);
    }
    memset(self->grad_q_columns, 0, tile->panel_count * size * PANEL * sizeof(float));
    for (size_t lane = 0; lane < tile->queries.count; lane++) {
        const float *lse = weft_row(head->lse, tile->queries.start + lane);
        const float *delta = weft_row(head->delta, tile->queries.start + lane);
        /* A query without keys has an lse of -infinity. Subtracting that would give NaN. */
        self->lse[lane] = *lse == -INFINITY ? 0 : (float)(*lse * M_LOG2E);
        self->delta[lane] = *delta * head->scale;
    }
    /* Spare lanes get no weight, which a bias could otherwise overflow. */
    for (size_t lane = tile->queries.count; lane < WEFT_BACKWARD_QUERIES; lane++)
        self->lse[lane] = INFINITY;
}

typedef struct weight_options {
    bool softcap, alibi, dropout;
} weight_options;

/* Turns some keys' scores into weights, and the weights' gradients into the unscaled scores'
 * gradients. `keys` are an even number, and count from the tile's first, which is at `position`. */
WEFT_INLINE void compute_weights(const workspace *self, const weft_head *head, weft_span keys,
                                 size_t position, size_t lane, size_t vectors, weight_options with,
                                 bool pairs)
{
    const query_panel *panel = &self->tile.panels[lane / PANEL];
    const float factor = score_factor(head), slope = head->alibi_slope;
    const weft_dropout dropout = head->dropout;
    const float scale = with.dropout ? head->scale * dropout.scale : head->scale;
    const size_t start = keys.start * TILE_STRIDE;
    float *const scores = self->weights + start + lane, *const grads = self->grads + start + lane;
    float *const pair_weights = self->weights_along + start + lane / 2;
    float *const pair_grads = self->grads_along + start + lane / 2;
    const float *const lse = self->lse + lane, *const delta = self->delta + lane;

    for (size_t row = 0; row < keys.count; row += 2) {
        vec x[EXP2_MOST_VECTORS];

#pragma GCC unroll 6
        for (size_t i = 0; i < 2 * vectors; i++) {
            const size_t key = row + i % 2, column = i / 2 * LANES;

            x[i] = vec_load(scores + key * TILE_STRIDE + column) * factor - vec_load(lse + column);
            if (with.alibi)
                x[i] +=
                    alibi_bias(slope, panel, lane % PANEL + column, position + keys.start + key);
        }
        exp2_each(x, 2 * vectors, 1, pairs);
#pragma GCC unroll 6
        for (size_t i = 0; i < 2 * vectors; i++) {
            const size_t key = row + i % 2, at = key * TILE_STRIDE, column = i / 2 * LANES;
            vec weight = x[i], grad = vec_load(grads + at + column);

            if (with.dropout) {
                const ivec kept = dropout_keeps(dropout.threshold, panel, lane % PANEL + column,
                                                self->dropout_words[keys.start + key]);
                weight = vec_select(kept, weight * dropout.scale, (vec){0});
                grad = vec_select(kept, grad, (vec){0});
            }
            x[i] *= grad * scale - vec_load(delta + column);
            if (with.softcap)
                x[i] *= cap_derivative(vec_load(scores + at + column));
            if (pairs) {
                vec_store_pairs(pair_weights + at + column / 2, weight);
                vec_store_pairs(pair_grads + at + column / 2, x[i]);
            } else {
                vec_store(scores + at + column, weight);
            }
        }
#pragma GCC unroll 3
        for (size_t i = 0; i < 2 * vectors; i += 2)
            store_rows((matrix){grads + i / 2 * LANES, TILE_STRIDE}, row, x[i], x[i + 1], pairs);
    }
}

WEFT_INLINE void softmax_backward(const workspace *self, const weft_head *head, weft_span keys,
                                  size_t position, weft_span lanes, bool pairs)
{
    const weight_options with = {head->softcap > 0, head->alibi_slope != 0, has_dropout(head)};

    if (lanes.count < PANEL)
        for (size_t lane = 0; lane < lanes.count; lane += LANES)
            compute_weights(self, head, keys, position, lanes.start + lane, 1, with, pairs);
    else if (with.softcap || with.alibi || with.dropout)
        compute_weights(self, head, keys, position, lanes.start, PANEL_VECTORS, with, pairs);
    else /* constants, so that plain attention tests for no option */
        compute_weights(self, head, keys, position, lanes.start, PANEL_VECTORS, (weight_options){0},
                        pairs);
}

static void clear_keys(const workspace *self, const weft_head *head, size_t lane, size_t first,
                       size_t end)
{
    const size_t bytes = depth_of(head, PANEL) * sizeof(float);

    for (size_t key = first; key < end; key++) {
        memset(self->weights_along + key * TILE_STRIDE + depth_of(head, lane), 0, bytes);
        memset(self->grads_along + key * TILE_STRIDE + depth_of(head, lane), 0, bytes);
    }
}

/* Fills panel `index` of the weights and of their gradients. */
static void compute_panel_weights(const workspace *self, const weft_head *head, size_t index,
                                  matrix k, matrix v, const key_tile *keys)
{
    const query_panel *panel = &self->tile.panels[index];
    const weft_span seen = keys_seen(panel, keys);
    const size_t lane = index * PANEL, at = seen.start * TILE_STRIDE + lane;
    const matrix scores = {self->weights + at, TILE_STRIDE};
    const matrix grads = {self->grads + at, TILE_STRIDE};
    const weft_product of_grads = dot_keys(grads, head, v, head->value_size, seen,
                                           self->grad_out_columns + lane * head->value_size, panel,
                                           panel_lines(head->grad_v, keys, &self->tile, index));
    const weft_product of_scores =
        dot_keys(scores, head, k, head->size, seen, self->q_columns + lane * head->size, panel,
                 (weft_lines){0});

    WEFT_PER_ISA(weft_multiply_by_panel)(&of_grads);
    WEFT_PER_ISA(weft_multiply_by_panel)(&of_scores);
    if (head->softcap > 0)
        WEFT_PER_ISA(weft_cap_scores)(scores, head, panel, seen.count);
    mask_scores(scores, panel, (weft_span){keys->position + seen.start, seen.count});
    pad_to_even(grads, seen.count, 0);
    const weft_span even = {seen.start, pad_to_even(scores, seen.count, -INFINITY)};
    WITH_CONSTANT_PAIRS(uses_pairs(head), softmax_backward, self, head, even, keys->position,
                        (weft_span){lane, panel->width});
    clear_keys(self, head, lane, 0, seen.start);
    clear_keys(self, head, lane, seen.start + seen.count, keys->count);
}

/* block[key] += the sum of weights[key][query] * rows[query]. */
static void add_weighted_queries(weft_rows block, const workspace *self, const weft_head *head,
                                 const float *weights, const float *rows, size_t size,
                                 const key_tile *keys, weft_lines ahead)
{
    const size_t queries = self->tile.queries.count;

    WEFT_PER_ISA(weft_add_to_rows)(&(weft_product){.rows = keys->count,
                                                   .columns = weft_round_up(size, LANES),
                                                   .depth = depth_of(head, queries),
                                                   .a = weights,
                                                   .a_row_stride = TILE_STRIDE,
                                                   .b = rows,
                                                   .b_stride = row_stride(head),
                                                   .c = weft_row(block, keys->row),
                                                   .c_stride = (size_t)block.stride / sizeof(float),
                                                   .pairs = uses_pairs(head),
                                                   .ahead = ahead});
}

static void process_key_tile(workspace *self, const weft_head *head, const key_tile *keys,
                             const key_tile *next)
{
    const query_tile *tile = &self->tile;
    const matrix k = keys_along(head, head->k, head->size, keys, self->k_spare);
    const matrix v = keys_along(head, head->v, head->value_size, keys, self->v_spare);

    if (has_dropout(head))
        dropout_words(self->dropout_words, head, keys->position);
    for (size_t i = 0; i < tile->panel_count; i++)
        compute_panel_weights(self, head, i, k, v, keys);
    add_weighted_queries(head->grad_v, self, head, self->weights_along, self->grad_out_rows,
                         head->value_size, keys, lines_of(head->grad_k, keys));
    add_weighted_queries(head->grad_k, self, head, self->grads_along, self->q_rows, head->size,
                         keys, lines_of(head->v, next));

    const matrix down = keys_down(head, k, head->size, keys, self->k_spare);
    for (size_t i = 0; i < tile->panel_count; i++) {
        const weft_span seen = keys_seen(&tile->panels[i], keys);
        add_weighted_keys(self->grad_q_columns + i * PANEL * head->size, NULL, head, down,
                          head->size, seen,
                          (matrix){self->grads + seen.start * TILE_STRIDE + i * PANEL, TILE_STRIDE},
                          &tile->panels[i], panel_lines(head->k, next, tile, i));
    }
}

static void add_to_grad_q(const workspace *self, const weft_head *head, size_t index)
{
    const query_panel *panel = &self->tile.panels[index];
    const matrix rows = unpack_columns(
        self->k_spare, head, self->grad_q_columns + index * PANEL * head->size, head->size, panel);

    for (size_t lane = 0; lane < panel->queries.count; lane++) {
        float *grad_q = weft_row(head->grad_q, panel->queries.start + lane);
#pragma omp simd
        for (size_t d = 0; d < head->size; d++)
            grad_q[d] += rows.data[lane * rows.stride + d];
    }
}

static key_tile next_tile_of_part(const weft_head *head, const query_tile *tile, size_t part,
                                  size_t parts, key_cursor *cursor)
{
    key_tile keys;

    do
        keys = next_key_tile(head, tile, cursor);
    while (keys.count > 0 && keys.index / STRIPE_TILES % parts != part);
    return keys;
}

static void process_queries(const weft_head *head, weft_span queries, size_t part, size_t parts,
                            float *scratch)
{
    workspace self = {0};
    key_cursor cursor = {0};

    query_tile_init(&self.tile, head, queries);
    key_tile keys = next_tile_of_part(head, &self.tile, part, parts, &cursor);
    if (keys.count == 0)
        return;
    lay_out(&self, head, scratch);
    pack_queries(&self, head);
    while (keys.count > 0) {
        const key_tile next = next_tile_of_part(head, &self.tile, part, parts, &cursor);
        process_key_tile(&self, head, &keys, &next);
        keys = next;
    }
    for (size_t i = 0; i < self.tile.panel_count; i++)
        add_to_grad_q(&self, head, i);
}

void WEFT_PER_ISA(weft_attention_backward)(const weft_head *head, weft_span queries, size_t part,
                                           size_t parts, float *scratch)
{
    for (size_t skip = 0; skip < queries.count; skip += WEFT_BACKWARD_QUERIES)
        process_queries(head, weft_span_window(queries, skip, WEFT_BACKWARD_QUERIES), part, parts,
                        scratch);
}
