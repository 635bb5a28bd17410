/* Making deliveries on the side of a product. Each strip takes a band of rows along, and delivers a
 * block of it after each block of its own. The rows' pages are then looked up side by side. */
#ifndef WEFT_KERNEL_MATMUL_BAND_H
#define WEFT_KERNEL_MATMUL_BAND_H

#include "kernel/gather.h"
#include "kernel/product_block.h"

enum {
    BAND_STEP = (int)BLOCK_COLUMNS < WEFT_PANEL_COLUMNS ? (int)BLOCK_COLUMNS : WEFT_PANEL_COLUMNS
};

/* WEFT_BAND_ROWS rows of a delivery, or else no columns. */
typedef struct band {
    size_t columns;
    weft_dtype dtype;
    bool adds;
    const float *first, *last;
    size_t stride;
    char *y;
    ptrdiff_t y_stride; /* bytes */
} band;

WEFT_INLINE const float *term_at(const weft_delivery *delivery, size_t index, size_t row,
                                 size_t column)
{
    return (const float *)delivery->terms[index] + delivery->start + row * delivery->stride +
           column;
}

/* Takes a line from any cache that shares it. Without -mprfchw the built-in would only read it. */
WEFT_INLINE void prefetch_to_write(const void *line)
{
#if defined(__AVX2__)
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* A delivery's last band overlaps the one before. It only writes those rows again. */
WEFT_INLINE band take_band(weft_backlog *backlog, size_t most_columns)
{
    if (!backlog || backlog->count == 0)
        return (band){0};
    weft_delivery *d = &backlog->deliveries[backlog->count - 1];
    if (d->columns > most_columns)
        return (band){0};

    const size_t row = weft_min(d->row, d->rows - WEFT_BAND_ROWS);
    d->row = row + WEFT_BAND_ROWS;
    backlog->count -= d->row == d->rows;
    return (band){d->columns,
                  d->dtype,
                  d->term_count > 1,
                  term_at(d, 0, row, 0),
                  term_at(d, d->term_count - 1, row, 0),
                  d->stride,
                  weft_matrix_from(d->y, d->dtype, row, 0).data,
                  d->y.row_stride * (ptrdiff_t)weft_element_bytes(d->dtype)};
}

WEFT_INLINE void fetch_panel(const band *from, size_t column)
{
    const char *y = from->y + column * weft_element_bytes(from->dtype);

#pragma GCC unroll 6
    for (ptrdiff_t row = 0; row < WEFT_BAND_ROWS; row++)
        prefetch_to_write(y + row * from->y_stride);
#pragma GCC unroll 6
    for (size_t row = 0, at = column; row < WEFT_BAND_ROWS; row++, at += from->stride) {
        __builtin_prefetch(from->first + at);
        __builtin_prefetch(from->last + at);
    }
}

WEFT_INLINE void deliver_panel(weft_dtype dtype, const band *from, size_t column)
{
    const size_t width = weft_element_bytes(dtype);

#pragma GCC unroll 6
    for (ptrdiff_t row = 0; row < WEFT_BAND_ROWS; row++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < BAND_STEP; i += LANES) {
            const size_t at = (size_t)row * from->stride + column + i;
            const vec first = vec_load(from->first + at);
            vec_narrow(dtype, from->y + row * from->y_stride + (column + i) * width,
                       from->adds ? first + vec_load(from->last + at) : first);
        }
    }
}

#endif
