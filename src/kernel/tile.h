/* Which keys a tile of queries sees.
 *
 * A tile keeps its queries across the vector lanes and its keys down the rows. So the softmax needs
 * no horizontal step, and keys and values are used where they lie. It is cut into panels of the
 * queries that one register block holds, and each panel skips the keys that it does not see. */
#ifndef WEFT_KERNEL_TILE_H
#define WEFT_KERNEL_TILE_H

#include "kernel/product.h"

enum { TILE_PANELS = WEFT_TILE_QUERIES / PANEL };

_Static_assert(WEFT_TILE_QUERIES % PANEL == 0, "a tile is whole panels");
_Static_assert(WEFT_TILE_KEYS % 2 == 0, "a tile has room for pad_to_even");

typedef struct query_panel {
    weft_span queries;
    size_t width; /* the number of queries, rounded up to whole vectors */
    /* By lane. Spare lanes repeat the last query. */
    int32_t first[PANEL], end[PANEL];
    int32_t position[PANEL], dropout_word[PANEL], dropout_multiplier[PANEL];
    size_t any_first, any_end; /* no query sees a key outside these */
    size_t all_first, all_end; /* every query sees the keys inside these */
} query_panel;

typedef struct query_tile {
    weft_span queries;
    size_t any_first, any_end;
    size_t panel_count;
    query_panel panels[TILE_PANELS];
} query_tile;

typedef struct key_tile {
    size_t row, position, count;
    size_t index; /* among the block's tiles, independent of the queries */
} key_tile;

/* Where next_key_tile is in the block. Zero is the start. */
typedef struct key_cursor {
    size_t run, run_row, run_index; /* the run, and its first row and tile */
    size_t offset;                  /* within the run */
} key_cursor;

static inline bool has_dropout(const weft_head *head)
{
    return head->dropout.scale > 0;
}

static inline void query_panel_init(query_panel *panel, const weft_head *head, weft_span queries)
{
    *panel = (query_panel){.queries = queries,
                           .width = weft_round_up(queries.count, LANES),
                           .any_first = SIZE_MAX,
                           .all_end = SIZE_MAX};
    for (size_t lane = 0; lane < panel->width; lane++) {
        const size_t query = queries.start + weft_min(lane, queries.count - 1);
        const size_t first = (size_t)head->first_key[query], end = (size_t)head->end_key[query];

        panel->first[lane] = (int32_t)first;
        panel->end[lane] = (int32_t)end;
        panel->position[lane] = head->positions[query];
        panel->all_first = weft_max(panel->all_first, first);
        panel->all_end = weft_min(panel->all_end, end);
        if (first < end) {
            panel->any_first = weft_min(panel->any_first, first);
            panel->any_end = weft_max(panel->any_end, end);
        }
    }
    for (size_t lane = 0; has_dropout(head) && lane < panel->width; lane++) {
        const uint32_t position = (uint32_t)panel->position[lane];

        panel->dropout_word[lane] = (int32_t)weft_dropout_hash(head->dropout.of_queries, position);
        panel->dropout_multiplier[lane] =
            (int32_t)(weft_dropout_hash(head->dropout.of_multipliers, position) | 1);
    }
}

static inline void query_tile_init(query_tile *tile, const weft_head *head, weft_span queries)
{
    *tile = (query_tile){queries, SIZE_MAX, 0, weft_divide_up(queries.count, PANEL)};
    for (size_t i = 0; i < tile->panel_count; i++) {
        query_panel_init(&tile->panels[i], head, weft_span_window(queries, i * PANEL, PANEL));
        tile->any_first = weft_min(tile->any_first, tile->panels[i].any_first);
        tile->any_end = weft_max(tile->any_end, tile->panels[i].any_end);
    }
}

/* The next tile that holds a visible key, trimmed to the keys that any query may see. An empty tile
 * marks the end. */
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
            return (key_tile){.row = cursor->run_row + first - run.start,
                              .position = first,
                              .count = weft_min(run.start + cursor->offset, run_end) - first,
                              .index = cursor->run_index + index};
        }
        *cursor = (key_cursor){cursor->run + 1, cursor->run_row + run.count,
                               cursor->run_index + weft_divide_up(run.count, WEFT_TILE_KEYS), 0};
    }
    return (key_tile){0};
}

/* The keys that the panel may see, counted from the tile's first. They start with a whole pair. */
static inline weft_span keys_seen(const query_panel *panel, const key_tile *keys)
{
    const size_t first = weft_max(panel->any_first, keys->position);
    const size_t end = weft_min(panel->any_end, keys->position + keys->count);
    const size_t start = (first - keys->position) / 2 * 2;

    return first < end ? (weft_span){start, end - keys->position - start} : (weft_span){0, 0};
}

static inline bool sees_all(const query_panel *panel, weft_span positions)
{
    return positions.start >= panel->all_first &&
           positions.start + positions.count <= panel->all_end;
}

/* Sets scores[key][query] to -infinity where the query does not see the key. */
static inline void mask_scores(matrix scores, const query_panel *panel, weft_span positions)
{
    if (sees_all(panel, positions))
        return;
    for (size_t key = 0; key < positions.count; key++) {
        const int32_t position = (int32_t)(positions.start + key);
        float *row = scores.data + key * scores.stride;

        if (sees_all(panel, (weft_span){positions.start + key, 1}))
            continue;
        for (size_t lane = 0; lane < panel->width; lane += LANES) {
            const ivec first = ivec_load(&panel->first[lane]), end = ivec_load(&panel->end[lane]);
            vec_store(row + lane, vec_select((first <= position) & (end > position),
                                             vec_load(row + lane), vec_splat(-INFINITY)));
        }
    }
}

/* Adds a row of `value` to an odd number of a panel's rows, and returns the new number. */
static inline size_t pad_to_even(matrix panel, size_t rows, float value)
{
    for (size_t lane = 0; rows % 2 == 1 && lane < PANEL; lane++)
        panel.data[rows * panel.stride + lane] = value;
    return weft_round_up(rows, 2);
}

#endif
