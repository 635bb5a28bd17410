/* The backward pass of attention, for one tile of queries. */
#include "kernel/operands.h"

enum {
    /* Key tiles go to the parts in stripes, so that a narrow mask's queries touch few parts. */
    STRIPE_TILES = 4,
    /* Row stride of the weights: an odd number of cache lines, to spread rows over all sets. */
    TILE_STRIDE = WEFT_TILE_QUERIES | WEFT_WIDEST_VECTOR,
};

/* A tile of queries, and the scratch arrays that each key tile uses. */
typedef struct workspace {
    _Alignas(WEFT_CACHE_LINE) float lse[WEFT_TILE_QUERIES], delta[WEFT_TILE_QUERIES];
    query_tile tile;
    float *weights, *grads, *spare; /* [key][query] */
    float *k_spare, *v_spare;
    float *q_rows, *grad_out_rows;
    float *q_columns, *grad_out_columns, *grad_q_columns; /* panel after panel */
} workspace;

static void lay_out(workspace *self, const weft_head *head, float *scratch)
{
    const size_t tile_floats = (size_t)WEFT_TILE_KEYS * TILE_STRIDE;

    self->weights = scratch;
    self->grads = self->weights + tile_floats;
    self->spare = self->grads + tile_floats;
    self->k_spare = self->spare + tile_floats;
    self->v_spare = self->k_spare + WEFT_TILE_KEYS * row_stride(head);
    self->q_rows = self->v_spare + WEFT_TILE_KEYS * row_stride(head);
    self->grad_out_rows = self->q_rows + WEFT_TILE_QUERIES * row_stride(head);
    self->q_columns = self->grad_out_rows + WEFT_TILE_QUERIES * row_stride(head);
    self->grad_out_columns = self->q_columns + WEFT_TILE_QUERIES * head->size;
    self->grad_q_columns = self->grad_out_columns + WEFT_TILE_QUERIES * head->size;
}

static void pack_rows(float *to, const weft_head *head, weft_rows from, weft_span queries)
{
    const size_t size = head->size, padded = weft_padded_size(size), stride = row_stride(head);

    for (size_t i = 0; i < queries.count; i++) {
        weft_widen(head->dtype, to + i * stride, weft_row(from, queries.start + i), size);
        memset(to + i * stride + size, 0, (padded - size) * sizeof(float));
    }
    pair_down(head, (matrix){to, stride}, queries.count, padded);
}

static void pack_queries(workspace *self, const weft_head *head)
{
    const query_tile *tile = &self->tile;
    const size_t panel_floats = head->size * PANEL;

    pack_rows(self->q_rows, head, head->q, tile->queries);
    pack_rows(self->grad_out_rows, head, head->grad_out, tile->queries);
    for (size_t i = 0; i < tile->panel_count; i++) {
        pack_columns(self->q_columns + i * panel_floats, head, head->q, &tile->panels[i],
                     score_sign(head));
        pack_columns(self->grad_out_columns + i * panel_floats, head, head->grad_out,
                     &tile->panels[i], 1);
    }
    memset(self->grad_q_columns, 0, tile->panel_count * panel_floats * sizeof(float));
    for (size_t lane = 0; lane < tile->queries.count; lane++) {
        const float *lse = weft_row(head->lse, tile->queries.start + lane);
        const float *delta = weft_row(head->delta, tile->queries.start + lane);
        /* A query without keys has an lse of -infinity. Subtracting that would give NaN. */
        self->lse[lane] = *lse == -INFINITY ? 0 : (float)(*lse * M_LOG2E);
        self->delta[lane] = *delta * head->scale;
    }
}

/* Turns scores into weights, and the weights' gradients into the unscaled scores' gradients. */
static void softmax_backward(const workspace *self, const weft_head *head, weft_span lanes,
                             weft_span keys)
{
    const float factor = score_factor(head), scale = head->scale;
    float *const scores = self->weights + keys.start * TILE_STRIDE;
    float *const grads = self->grads + keys.start * TILE_STRIDE;

    for (size_t lane = lanes.start; lane < lanes.start + lanes.count; lane += LANES) {
        const vec lse = vec_load(&self->lse[lane]), delta = vec_load(&self->delta[lane]);
#pragma GCC unroll 2
        for (size_t at = lane; at < keys.count * TILE_STRIDE; at += TILE_STRIDE) {
            const vec weight = vec_exp2(vec_load(scores + at) * factor - lse, 1);
            vec_store(scores + at, weight);
            vec_store(grads + at, weight * (vec_load(grads + at) * scale - delta));
        }
    }
}

static void clear_keys(const workspace *self, size_t lane, size_t first, size_t end)
{
    for (size_t key = first; key < end; key++) {
        memset(self->weights + key * TILE_STRIDE + lane, 0, PANEL * sizeof(float));
        memset(self->grads + key * TILE_STRIDE + lane, 0, PANEL * sizeof(float));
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

    dot_keys((matrix){self->grads + at, TILE_STRIDE}, head, v, seen,
             self->grad_out_columns + lane * head->size, panel,
             panel_lines(head->grad_v, keys, index));
    dot_keys(scores, head, k, seen, self->q_columns + lane * head->size, panel, (weft_lines){0});
    mask_scores(scores, panel, (weft_span){keys->position + seen.start, seen.count});
    softmax_backward(self, head, (weft_span){lane, panel->width}, seen);
    clear_keys(self, lane, 0, seen.start);
    clear_keys(self, lane, seen.start + seen.count, keys->count);
}

/* block[key] += the sum of weights[key][query] * rows[query]. */
static void add_weighted_queries(weft_rows block, const workspace *self, const weft_head *head,
                                 const float *weights, const float *rows, const key_tile *keys,
                                 weft_lines ahead)
{
    const size_t queries = self->tile.queries.count;

    for (size_t key = 0; uses_pairs(head) && key < keys->count; key++)
        weft_narrow(WEFT_BFLOAT16, self->spare + key * TILE_STRIDE, weights + key * TILE_STRIDE,
                    weft_round_up(queries, LANES));
    WEFT_PER_ISA(weft_add_to_rows)(&(weft_product){.rows = keys->count,
                                                   .columns = weft_round_up(head->size, LANES),
                                                   .depth = depth_of(head, queries),
                                                   .a = uses_pairs(head) ? self->spare : weights,
                                                   .a_row_stride = TILE_STRIDE,
                                                   .b = rows,
                                                   .b_stride = row_stride(head),
                                                   .c = weft_row(block, keys->row),
                                                   .c_stride = (size_t)block.stride / sizeof(float),
                                                   .pairs = uses_pairs(head),
                                                   .ahead = ahead});
}

static void process_key_tile(const workspace *self, const weft_head *head, const key_tile *keys,
                             const key_tile *next)
{
    const query_tile *tile = &self->tile;
    const matrix k = keys_along(head, head->k, keys, self->k_spare);
    const matrix v = keys_along(head, head->v, keys, self->v_spare);

    for (size_t i = 0; i < tile->panel_count; i++)
        compute_panel_weights(self, head, i, k, v, keys);
    add_weighted_queries(head->grad_v, self, head, self->weights, self->grad_out_rows, keys,
                         lines_of(head->grad_k, keys));
    add_weighted_queries(head->grad_k, self, head, self->grads, self->q_rows, keys,
                         lines_of(head->v, next));

    const matrix down = keys_down(head, k, keys, self->k_spare);
    for (size_t i = 0; i < tile->panel_count; i++) {
        const weft_span seen = keys_seen(&tile->panels[i], keys);
        add_weighted_keys(self->grad_q_columns + i * PANEL * head->size, NULL, head, down, seen,
                          (matrix){self->grads + seen.start * TILE_STRIDE + i * PANEL, TILE_STRIDE},
                          &tile->panels[i], panel_lines(head->k, next, i));
    }
}

static void add_to_grad_q(const workspace *self, const weft_head *head, size_t index)
{
    const query_panel *panel = &self->tile.panels[index];
    const matrix rows = unpack_columns(self->k_spare, head,
                                       self->grad_q_columns + index * PANEL * head->size, panel);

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

void WEFT_PER_ISA(weft_attention_backward)(const weft_head *head, weft_span queries, size_t part,
                                           size_t parts, float *scratch)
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
