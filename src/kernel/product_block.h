/* The block of a product whose sums stay in registers. All of it is inlined, with `rows`, `vectors`
 * and most of the format as constants, so that the loops over them unroll. */
#ifndef WEFT_KERNEL_PRODUCT_BLOCK_H
#define WEFT_KERNEL_PRODUCT_BLOCK_H

#include "kernel/product.h"
#include "simd/convert.h"

enum { BLOCK_COLUMNS = BLOCK_VECTORS * LANES, MAX_ROWS = 8, MAX_VECTORS = 4 };

typedef struct weft_format {
    weft_dtype dtype;    /* of b */
    size_t panel_stride; /* in b, from a column to the one WEFT_WIDEST_VECTOR further on */
    bool pairs;
} weft_format;

WEFT_INLINE size_t column_offset(weft_format format, size_t column)
{
    return (column / WEFT_WIDEST_VECTOR * format.panel_stride + column % WEFT_WIDEST_VECTOR) *
           weft_element_bytes(format.dtype);
}

/* A prefetch cursor over evenly spaced runs of cache lines. */
typedef struct weft_prefetch {
    const char *line;
    size_t lines_left, runs_left; /* in this run; including this run */
    size_t run_lines;
    ptrdiff_t gap; /* bytes from a run's end to the next one's start */
} weft_prefetch;

/* Prefetching past the last run is harmless. */
WEFT_INLINE void prefetch_next(weft_prefetch *prefetch)
{
    __builtin_prefetch(prefetch->line, 0, 2);
    prefetch->line += WEFT_CACHE_LINE;
    if (--prefetch->lines_left == 0) {
        prefetch->line += prefetch->gap;
        prefetch->lines_left = prefetch->run_lines;
        prefetch->runs_left -= prefetch->runs_left > 0;
    }
}

WEFT_INLINE void add_step(vec sums[MAX_ROWS][MAX_VECTORS], const float *a, size_t row_stride,
                          const char *b, weft_format format, size_t rows, size_t vectors)
{
#pragma GCC unroll 8
    for (size_t i = 0; i < rows; i++) {
        const vec factor =
            format.pairs ? vec_splat_pair(a + i * row_stride) : vec_splat(a[i * row_stride]);
#pragma GCC unroll 4
        for (size_t j = 0; j < vectors; j++) {
            const vec input = vec_widen(format.dtype, b + column_offset(format, j * LANES));
            sums[i][j] = format.pairs ? vec_add_pair_products(sums[i][j], factor, input)
                                      : sums[i][j] + factor * input;
        }
    }
}

WEFT_INLINE void store_block(const weft_product *p, vec sums[MAX_ROWS][MAX_VECTORS], size_t row,
                             size_t column, size_t rows, size_t vectors)
{
    const size_t c_stride = p->c_stride;
    const bool add = p->add;
    const float *rescale = p->rescale;
    float *c = p->c + row * c_stride + column;

#pragma GCC unroll 4
    for (size_t j = 0; j < vectors; j++) {
        const vec keep = rescale ? vec_load(rescale + column + j * LANES) : vec_splat(1);
#pragma GCC unroll 8
        for (size_t i = 0; i < rows; i++) {
            float *to = c + i * c_stride + j * LANES;
            vec_store(to, add ? vec_load(to) * keep + sums[i][j] : sums[i][j]);
        }
    }
}

/* The sums start at zero and are added to c at the end, which keeps rounding errors small.
 * `prefetch` advances one line every few steps, which is about the speed of memory. */
WEFT_INLINE void multiply_block_prefetching(const weft_product *p, weft_format format, size_t row,
                                            size_t column, size_t rows, size_t vectors,
                                            weft_prefetch *prefetch)
{
    enum { STEPS_PER_LINE = LANES > 8 ? 2 : 4 };
    const size_t row_stride = p->a_row_stride, depth_stride = p->a_depth_stride;
    const size_t b_stride = p->b_stride * weft_element_bytes(format.dtype);
    const float *a = p->a + row * row_stride;
    const char *b = (const char *)p->b + column_offset(format, column);
    vec sums[MAX_ROWS][MAX_VECTORS] = {0};
    size_t k = p->depth;

    for (; prefetch && k >= STEPS_PER_LINE; k -= STEPS_PER_LINE) {
        prefetch_next(prefetch);
#pragma GCC unroll 4
        for (size_t step = 0; step < STEPS_PER_LINE; step++, a += depth_stride, b += b_stride)
            add_step(sums, a, row_stride, b, format, rows, vectors);
    }
#pragma GCC unroll 4
    for (; k > 0; k--, a += depth_stride, b += b_stride)
        add_step(sums, a, row_stride, b, format, rows, vectors);
    store_block(p, sums, row, column, rows, vectors);
}

WEFT_INLINE void multiply_block(const weft_product *p, weft_format format, size_t row,
                                size_t column, size_t rows, size_t vectors)
{
    multiply_block_prefetching(p, format, row, column, rows, vectors, NULL);
}

/* Multiplies the rows from `row` on, which are fewer than `most`. */
WEFT_INLINE void multiply_last_rows(const weft_product *p, weft_format format, size_t row,
                                    size_t column, size_t most, size_t vectors)
{
    if (most > 4 && row + 4 <= p->rows) {
        multiply_block(p, format, row, column, 4, vectors);
        row += 4;
    }
    if (row + 2 <= p->rows) {
        multiply_block(p, format, row, column, 2, vectors);
        row += 2;
    }
    if (row < p->rows)
        multiply_block(p, format, row, column, 1, vectors);
}

/* One panel of b stays in the first-level cache while the rows of a pass. */
WEFT_INLINE void multiply_panel(const weft_product *p, weft_format format, size_t column,
                                size_t vectors)
{
    size_t row = 0;

    for (; row + BLOCK_ROWS <= p->rows; row += BLOCK_ROWS)
        multiply_block(p, format, row, column, BLOCK_ROWS, vectors);
    multiply_last_rows(p, format, row, column, BLOCK_ROWS, vectors);
}

#endif
