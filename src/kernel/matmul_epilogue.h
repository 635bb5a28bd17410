/* Interleaves deferred epilogues with a product. Each strip takes some rows of an epilogue, and
 * stores a block of them after each block that it computes. The rows' TLB misses then overlap. */
#ifndef WEFT_KERNEL_MATMUL_EPILOGUE_H
#define WEFT_KERNEL_MATMUL_EPILOGUE_H

#include "kernel/gather.h"
#include "kernel/product_block.h"

enum {
    EPILOGUE_STEP = (int)BLOCK_COLUMNS < WEFT_PANEL_COLUMNS ? (int)BLOCK_COLUMNS
                                                            : WEFT_PANEL_COLUMNS
};

_Static_assert((int)BLOCK_ROWS <= WEFT_EPILOGUE_ROWS, "the epilogue keeps up with a strip");

/* Some rows of an epilogue. */
typedef struct epilogue_rows {
    size_t rows, columns;
    weft_dtype dtype;
    bool adds, reuses;
    const float *first, *last;
    size_t stride;
    char *y;
    ptrdiff_t y_stride; /* bytes */
} epilogue_rows;

WEFT_INLINE const float *input_at(const weft_epilogue *epilogue, size_t index, size_t row,
                                  size_t column)
{
    return (const float *)epilogue->inputs[index] + epilogue->start + row * epilogue->stride +
           column;
}

/* Ranks may add in different code, which picks different NaNs. A single input needs no fix. */
WEFT_INLINE void store_vector(weft_dtype dtype, void *to, vec sum, bool added)
{
    if (dtype == WEFT_FLOAT32 && !added)
        vec_store(to, sum);
    else
        vec_narrow(dtype, to, sum);
}

/* Takes a line from any cache that shares it. Without -mprfchw the built-in would only read it. */
WEFT_INLINE void prefetch_to_write(const void *line)
{
#if defined(__x86_64__) && defined(__AVX2__)
    __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
    __builtin_prefetch(line, 1);
#endif
}

WEFT_INLINE epilogue_rows take_rows(weft_deferred *deferred, size_t most_rows, size_t most_columns)
{
    if (!deferred || deferred->count == 0)
        return (epilogue_rows){0};
    weft_epilogue *d = &deferred->epilogues[deferred->count - 1];
    if (d->columns > most_columns)
        return (epilogue_rows){0};

    const epilogue_rows taken = {weft_min(most_rows, d->rows - d->row),
                                 d->columns,
                                 d->dtype,
                                 d->input_count > 1,
                                 d->reuses_input,
                                 input_at(d, 0, d->row, 0),
                                 input_at(d, d->input_count - 1, d->row, 0),
                                 d->stride,
                                 weft_matrix_from(d->y, d->dtype, d->row, 0).data,
                                 d->y.row_stride * (ptrdiff_t)weft_element_bytes(d->dtype)};
    d->row += taken.rows;
    deferred->count -= d->row == d->rows;
    return taken;
}

/* Prefetches one cache line of each row. */
WEFT_INLINE void prefetch_lines(const void *first, ptrdiff_t stride, size_t rows, bool to_write)
{
    const char *line = first;

#pragma GCC unroll 6
    for (ptrdiff_t row = 0; row < (ptrdiff_t)rows; row++) {
        if (to_write)
            prefetch_to_write(line + row * stride);
        else
            __builtin_prefetch(line + row * stride);
    }
}

WEFT_INLINE void prefetch_panel(const epilogue_rows *from, size_t rows, size_t column)
{
    const ptrdiff_t stride = (ptrdiff_t)(from->stride * sizeof(float));

    /* Only as far as the second-level cache: in the first, the rows of y often share one set. */
#pragma GCC unroll 6
    for (ptrdiff_t row = 0; row < (ptrdiff_t)rows; row++)
        __builtin_prefetch(
            from->y + row * from->y_stride + column * weft_element_bytes(from->dtype), 0, 2);
    prefetch_lines(from->first + column, stride, rows, from->reuses);
    if (from->adds)
        prefetch_lines(from->last + column, stride, rows, false);
}

WEFT_INLINE void store_panel(weft_dtype dtype, const epilogue_rows *from, size_t rows,
                             size_t column)
{
    const size_t width = weft_element_bytes(dtype);

#pragma GCC unroll 6
    for (ptrdiff_t row = 0; row < (ptrdiff_t)rows; row++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < EPILOGUE_STEP; i += LANES) {
            const size_t at = (size_t)row * from->stride + column + i;
            const vec first = vec_load(from->first + at);
            store_vector(dtype, from->y + row * from->y_stride + (column + i) * width,
                         from->adds ? first + vec_load(from->last + at) : first, from->adds);
        }
    }
}

#endif
