/* Which keys a tile of queries meets.
 *
 * A tile keeps its queries across the vector lanes and its keys down the rows. So the softmax needs
 * no horizontal step, and keys and values are used where they lie. */
#ifndef WEFT_KERNEL_TILE_H
#define WEFT_KERNEL_TILE_H

#include "kernel/vector.h"

/* An odd number of cache lines, so that the rows of a panel spread over all cache sets. */
enum { TILE_STRIDE = WEFT_TILE_QUERIES + WEFT_WIDEST_VECTOR };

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
    size_t run, run_row, run_index; /* the run, and its first row and tile */
    size_t offset;                  /* within it */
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

/* The next tile of which a query may see a key, trimmed to the keys that any may see. After the
 * last it is empty. */
static inline key_tile next_key_tile(const weft_head *head, const query_tile *tile,
                                     key_cursor *cursor)
{
    while (cursor->run < head->run_count) {
        const weft_span run = head->runs[cursor->run];
        const size_t first = weft_max(run.start + cursor->offset, tile->any_first);
        const size_t run_end = weft_min(run.start + run.count, tile->any_end);

        if (first < run_end) {
            const size_t index = (first - run.start) / WEFT_TILE_KEYS;
            cursor->offset = (index + 1) * WEFT_TILE_KEYS;
            const size_t end = weft_min(run.start + cursor->offset, run_end);
            return (key_tile){.row = cursor->run_row + first - run.start,
                              .position = first,
                              .count = end - first,
                              .index = cursor->run_index + index,
                              .ragged = first < tile->all_first || end > tile->all_end};
        }
        *cursor = (key_cursor){cursor->run + 1, cursor->run_row + run.count,
                               cursor->run_index + weft_divide_up(run.count, WEFT_TILE_KEYS), 0};
    }
    return (key_tile){0};
}

/* Sets scores[key][query] to -infinity where the query does not see the key. */
static inline void mask_scores(float *scores, const query_tile *tile, const key_tile *keys)
{
    for (size_t lane = 0; keys->ragged && lane < tile->width; lane += LANES) {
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
