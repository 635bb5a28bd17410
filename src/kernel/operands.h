/* The operands of an attention tile's products, and the two products that both passes make.
 *
 * Operands are floats, or pairs where the CPU multiplies bfloat16 itself. A pair holds two steps of
 * the product's depth, so an operand is paired along its rows or down its columns to match. */
#ifndef WEFT_KERNEL_OPERANDS_H
#define WEFT_KERNEL_OPERANDS_H

#include "kernel/gather.h"
#include "kernel/tile.h"

static inline bool uses_pairs(const weft_head *head)
{
    return HAS_PAIRS && head->dtype == WEFT_BFLOAT16 && (head->size | head->value_size) % 2 == 0;
}

static inline size_t depth_of(const weft_head *head, size_t steps)
{
    return uses_pairs(head) ? weft_divide_up(steps, 2) : steps;
}

/* The row stride of scratch arrays: an odd number of cache lines, to spread over all sets. */
static inline size_t row_stride(const weft_head *head)
{
    return weft_padded_size(weft_max(head->size, head->value_size)) | WEFT_WIDEST_VECTOR;
}

/* Stores a vector of `row`, which is even, and of the next row, for a product down the columns. */
WEFT_INLINE void store_rows(matrix to, size_t row, vec first, vec second, bool pairs)
{
    if (pairs) {
        vec_store(to.data + row / 2 * to.stride, vec_pair(first, second));
    } else {
        vec_store(to.data + row * to.stride, first);
        vec_store(to.data + (row + 1) * to.stride, second);
    }
}

/* In place, if the head uses pairs: row i becomes rows 2i and 2i + 1. */
static inline void pair_down(const weft_head *head, matrix m, size_t rows, size_t columns)
{
    for (size_t row = 0; uses_pairs(head) && row < rows; row += 2) {
        const float *low = m.data + row * m.stride, *high = low + m.stride;
        for (size_t i = 0; i < columns; i += LANES)
            vec_store(m.data + row / 2 * m.stride + i,
                      vec_pair(vec_load(low + i), row + 1 < rows ? vec_load(high + i) : (vec){0}));
    }
}

/* Turns the queries' rows into a panel's columns, times `sign`. Spare lanes get zeros. */
static inline void pack_columns(float *to, const weft_head *head, weft_rows from, size_t size,
                                const query_panel *panel, float sign)
{
    const weft_matrix columns = {weft_row(from, panel->queries.start), 1,
                                 from.stride / (ptrdiff_t)weft_element_bytes(head->dtype)};

    if (panel->queries.count < PANEL)
        memset(to, 0, size * PANEL * sizeof *to);
    WEFT_PER_ISA(weft_gather_floats)(head->dtype, to, PANEL, columns, size, panel->queries.count);
    for (size_t i = 0; sign < 0 && i < size * PANEL; i++)
        to[i] = -to[i];
    pair_down(head, (matrix){to, PANEL}, size, panel->width);
}

static inline matrix unpack_columns(float *to, const weft_head *head, const float *columns,
                                    size_t size, const query_panel *panel)
{
    WEFT_PER_ISA(weft_gather_floats)(WEFT_FLOAT32, to, row_stride(head),
                                     (weft_matrix){(float *)columns, 1, PANEL},
                                     panel->queries.count, size);
    return (matrix){to, row_stride(head)};
}

/* A tile of keys or values for a product along their rows. It uses `spare` if it must widen. */
static inline matrix keys_along(const weft_head *head, weft_rows block, size_t size,
                                const key_tile *keys, float *spare)
{
    const size_t stride = row_stride(head);

    if (head->dtype == WEFT_FLOAT32 || uses_pairs(head))
        return (matrix){weft_row(block, keys->row), (size_t)block.stride / sizeof(float)};
    for (size_t key = 0; key < keys->count; key++)
        weft_widen(head->dtype, spare + key * stride, weft_row(block, keys->row + key), size);
    return (matrix){spare, stride};
}

/* The same tile for a product down its columns. Only pairs need `spare`, which keys_along left. */
static inline matrix keys_down(const weft_head *head, matrix along, size_t size,
                               const key_tile *keys, float *spare)
{
    const size_t stride = row_stride(head);

    if (!uses_pairs(head))
        return along;
    for (size_t key = 0; key < keys->count; key += 2) {
        const bool last = key + 1 == keys->count;
        const uint16_t *low = (const uint16_t *)(along.data + key * along.stride);
        const uint16_t *high = last ? low : low + 2 * along.stride;
        float *restrict to = spare + key / 2 * stride;
        size_t d = 0;

        for (; !last && d + LANES <= size; d += LANES)
            vec_store(to + d, (vec)((uvec)vec_widen(WEFT_BFLOAT16, low + d) >> 16 |
                                    (uvec)vec_widen(WEFT_BFLOAT16, high + d)));
        for (; d < size; d++)
            to[d] = weft_bits_float(low[d] | (last ? 0 : (uint32_t)high[d] << 16));
    }
    return (matrix){spare, stride};
}

/* Each product prefetches the rows of a later product, which the CPU would not predict. */
static inline weft_lines lines_of(weft_rows block, const key_tile *keys)
{
    return (weft_lines){weft_row(block, keys->row),
                        keys->count * (size_t)block.stride / WEFT_CACHE_LINE};
}

static inline weft_lines panel_lines(weft_rows block, const key_tile *keys, const query_tile *tile,
                                     size_t panel)
{
    const weft_lines all = lines_of(block, keys);
    const size_t each = weft_divide_up(all.count, tile->panel_count);

    return (weft_lines){all.start + panel * each * WEFT_CACHE_LINE, each};
}

/* The product to[key][query] = along[keys.start + key] . columns[query]. */
static inline weft_product dot_keys(matrix to, const weft_head *head, matrix along, size_t size,
                                    weft_span keys, const float *columns, const query_panel *panel,
                                    weft_lines ahead)
{
    return (weft_product){.rows = keys.count,
                          .columns = panel->width,
                          .depth = depth_of(head, size),
                          .a = along.data + keys.start * along.stride,
                          .a_row_stride = along.stride,
                          .b = columns,
                          .c = to.data,
                          .c_stride = to.stride,
                          .pairs = uses_pairs(head),
                          .ahead = ahead};
}

/* columns[query] = columns[query] * rescale[query] + the sum of weights[key][query] *
 * down[keys.start + key]. The weights come from store_rows. */
static inline void add_weighted_keys(float *columns, const float *rescale, const weft_head *head,
                                     matrix down, size_t size, weft_span keys, matrix weights,
                                     const query_panel *panel, weft_lines ahead)
{
    WEFT_PER_ISA(weft_add_to_panel)(
        &(weft_product){.rows = size,
                        .columns = panel->width,
                        .depth = depth_of(head, keys.count),
                        .a = down.data + depth_of(head, keys.start) * down.stride,
                        .a_depth_stride = down.stride,
                        .b = weights.data,
                        .b_stride = weights.stride,
                        .c = columns,
                        .pairs = uses_pairs(head),
                        .rescale = rescale,
                        .ahead = ahead});
}

#endif
