/* What the forward and backward attention kernels share.
 *
 * A tile keeps its queries across the vector lanes and its keys down the rows. So the softmax needs
 * no horizontal step, and keys and values are used where they lie. */
#ifndef WEFT_KERNEL_TILE_H
#define WEFT_KERNEL_TILE_H

#include "kernel/product.h"

#include <math.h>
#include <string.h>

/* An odd number of cache lines, so that the rows of a panel spread over all cache sets. */
enum { TILE_STRIDE = WEFT_TILE_QUERIES + WEFT_WIDEST_VECTOR };

/* Scores are kept in base 2, which is what the exponential computes in. */
#define LOG2_E 1.44269504F

typedef struct query_tile {
    weft_span queries;
    size_t width; /* their count, rounded up to whole vectors */
    /* Each lane's keys. Spare lanes repeat the last query's. */
    int32_t first[WEFT_TILE_QUERIES], end[WEFT_TILE_QUERIES];
    size_t any_first, any_end; /* no query sees a key outside these */
    size_t all_first, all_end; /* every query sees the keys inside these */
} query_tile;

typedef struct key_tile {
    size_t row, position, count;
    size_t index; /* among the block's tiles, whichever the queries */
    bool ragged;  /* some query does not see some key */
} key_tile;

/* Where next_key_tile is in the block. Zero is the start. */
typedef struct key_cursor {
    size_t run, run_row, offset, index;
} key_cursor;

static inline void query_tile_init(query_tile *tile, const weft_head *head, weft_span queries)
{
    *tile = (query_tile){.queries = queries,
                         .width = weft_round_up(queries.count, LANES),
                         .any_first = SIZE_MAX,
                         .all_end = SIZE_MAX};
    for (size_t lane = 0; lane < tile->width; lane++) {
        const size_t query = queries.start + weft_min(lane, queries.count - 1);
        const size_t first = (size_t)head->first_key[query], end = (size_t)head->end_key[query];

        tile->first[lane] = (int32_t)first;
        tile->end[lane] = (int32_t)end;
        tile->all_first = weft_max(tile->all_first, first);
        tile->all_end = weft_min(tile->all_end, end);
        if (first < end) {
            tile->any_first = weft_min(tile->any_first, first);
            tile->any_end = weft_max(tile->any_end, end);
        }
    }
}

/* Finds the next tile of which a query may see a key, trimmed to the keys that any may see. */
static inline bool next_key_tile(const weft_head *head, const query_tile *tile, key_cursor *cursor,
                                 key_tile *keys)
{
    while (cursor->run < head->run_count) {
        const weft_span run = head->runs[cursor->run];
        if (cursor->offset >= run.count) {
            *cursor = (key_cursor){cursor->run + 1, cursor->run_row + run.count, 0, cursor->index};
            continue;
        }
        const weft_span whole = weft_span_window(run, cursor->offset, WEFT_TILE_KEYS);
        const size_t first = weft_max(whole.start, tile->any_first);
        const size_t end = weft_min(whole.start + whole.count, tile->any_end);

        cursor->offset += WEFT_TILE_KEYS;
        cursor->index++;
        if (first < end) {
            *keys = (key_tile){.row = cursor->run_row + first - run.start,
                               .position = first,
                               .count = end - first,
                               .index = cursor->index - 1,
                               .ragged = first < tile->all_first || end > tile->all_end};
            return true;
        }
    }
    return false;
}

/* Turns the queries' rows into columns, times `factor`. Spare lanes get zeros. */
static inline void pack_columns(float *to, weft_rows from, const query_tile *tile, size_t size,
                                float factor)
{
    for (size_t lane = 0; lane < tile->queries.count; lane++) {
        const float *row = weft_row(from, tile->queries.start + lane);
        for (size_t d = 0; d < size; d++)
            to[d * TILE_STRIDE + lane] = row[d] * factor;
    }
    for (size_t lane = tile->queries.count; lane < tile->width; lane++)
        for (size_t d = 0; d < size; d++)
            to[d * TILE_STRIDE + lane] = 0;
}

/* to[key][query] = block[key] . columns[query], for a dense `block` of keys or values. */
static inline void dot_keys(float *to, const float *block, const float *columns, size_t size,
                            const query_tile *tile, const key_tile *keys)
{
    WEFT_PER_ISA(weft_multiply)(&(weft_product){.rows = keys->count,
                                                .columns = tile->width,
                                                .depth = size,
                                                .a = block + keys->row * size,
                                                .a_row_stride = size,
                                                .a_depth_stride = 1,
                                                .b = columns,
                                                .b_stride = TILE_STRIDE,
                                                .c = to,
                                                .c_stride = TILE_STRIDE});
}

/* columns[query] = columns[query] * rescale[query] + the sum of weights[key][query] * block[key].
 */
static inline void add_weighted_keys(float *columns, const float *rescale, const float *block,
                                     const float *weights, size_t size, const query_tile *tile,
                                     const key_tile *keys)
{
    WEFT_PER_ISA(weft_multiply)(&(weft_product){.rows = size,
                                                .columns = tile->width,
                                                .depth = keys->count,
                                                .a = block + keys->row * size,
                                                .a_row_stride = 1,
                                                .a_depth_stride = size,
                                                .b = weights,
                                                .b_stride = TILE_STRIDE,
                                                .c = columns,
                                                .c_stride = TILE_STRIDE,
                                                .add = true,
                                                .rescale = rescale});
}

/* The tile's scores, -infinity where a query does not see the key. */
static inline void compute_scores(float *scores, const weft_head *head, const float *q_columns,
                                  const query_tile *tile, const key_tile *keys)
{
    dot_keys(scores, head->k, q_columns, head->size, tile, keys);
    if (!keys->ragged)
        return;
    for (size_t lane = 0; lane < tile->width; lane += LANES) {
        const ivec first = ivec_load(&tile->first[lane]), end = ivec_load(&tile->end[lane]);
        for (size_t key = 0; key < keys->count; key++) {
            const int32_t position = (int32_t)(keys->position + key);
            float *score = scores + key * TILE_STRIDE + lane;
            vec_store(score, vec_select((first <= position) & (end > position), vec_load(score),
                                        vec_splat(-INFINITY)));
        }
    }
}

#endif
