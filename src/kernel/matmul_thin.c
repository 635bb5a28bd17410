/* Products of a few rows, as in decoding. Memory bounds them, so they read w once, in its own type
 * and in the order in which it lies. */
#include "kernel/matmul_steps.h"

enum {
    /* Rows of w that are read side by side: as many streams as the hardware follows well. They
     * often fall into one set of a cache of 8 ways, where x and the sums need room too. */
    STREAMS = 6,
    /* The dot products that are kept in registers. */
    DOT_ROWS = 3,
    DOT_COLUMNS = 4,
};

WEFT_INLINE weft_product product_of(const weft_product_tile *tile, slab x, size_t depth)
{
    return (weft_product){.rows = tile->rows.count,
                          .depth = depth,
                          .a = x.data,
                          .a_row_stride = x.stride,
                          .a_depth_stride = 1,
                          .b_stride = WEFT_PANEL_COLUMNS,
                          .c = tile->sums,
                          .c_stride = tile->stride,
                          .add = true};
}

WEFT_INLINE void multiply_typed(weft_dtype dtype, const weft_product *product, size_t panel_stride)
{
    multiply_panels(product, (weft_format){dtype, panel_stride}, 0);
}

__attribute__((noinline)) static void sweep(weft_dtype dtype, weft_product product,
                                            size_t panel_stride, size_t rows_at_once)
{
    for (size_t left = product.depth; left > 0; left -= product.depth) {
        product.depth = weft_min(left, rows_at_once);
        WITH_CONSTANT_TYPE(multiply_typed, dtype, &product, panel_stride);
        product.a += product.depth;
        product.b =
            (const char *)product.b + product.depth * product.b_stride * weft_element_bytes(dtype);
    }
}

static void sweep_packed(const weft_product_tile *tile, slab x, weft_span depth)
{
    const weft_factors *factors = tile->factors;
    weft_product product = product_of(tile, x, depth.count);

    product.columns = padded_columns(tile);
    product.b = weft_weight_from(factors, depth.start, tile->columns.start).data;
    sweep(factors->dtype, product, factors->depth * WEFT_PANEL_COLUMNS, depth.count);
}

/* What cannot be read as vectors, such as the last columns, is copied to a panel first. */
static void sweep_rows(const weft_product_tile *tile, slab x, weft_span depth, float *panel)
{
    const weft_factors *factors = tile->factors;
    const weft_matrix w = weft_weight_from(factors, depth.start, tile->columns.start);
    weft_product product = product_of(tile, x, depth.count);

    if (w.column_stride == 1 && w.row_stride >= 0) {
        product.columns = tile->columns.count / WEFT_PANEL_COLUMNS * WEFT_PANEL_COLUMNS;
        product.b = w.data;
        product.b_stride = (size_t)w.row_stride;
        sweep(factors->dtype, product, WEFT_PANEL_COLUMNS, STREAMS);
    }
    for (size_t column = product.columns; column < tile->columns.count;
         column += WEFT_PANEL_COLUMNS) {
        WEFT_PER_ISA(weft_copy_panels)
        (factors, depth, weft_span_window(tile->columns, column, WEFT_PANEL_COLUMNS), panel);
        product = product_of(tile, x, depth.count);
        product.columns = WEFT_PANEL_COLUMNS;
        product.b = panel;
        product.c += column;
        WEFT_PER_ISA(weft_add_to_rows)(&product);
    }
}

typedef struct dots {
    slab x;
    const char *columns[DOT_COLUMNS]; /* of w, each dense */
    ptrdiff_t ahead; /* bytes to the next block's columns, which are fetched meanwhile */
    size_t depth;    /* whole vectors */
    float *sums;
    size_t stride;
} dots;

WEFT_INLINE float add_lanes(vec lanes)
{
    quad quads[LANES / 4], sum = {0};

    memcpy(quads, &lanes, sizeof lanes);
    for (size_t i = 0; i < LANES / 4; i++)
        sum += quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

WEFT_INLINE void dot_block(weft_dtype dtype, const dots *d, size_t row, size_t rows)
{
    const size_t width = weft_element_bytes(dtype);
    const float *x = d->x.data + row * d->x.stride;
    vec sums[DOT_ROWS][DOT_COLUMNS] = {0};

    for (size_t k = 0; k < d->depth; k += LANES) {
#pragma GCC unroll 4
        for (size_t j = 0; j < DOT_COLUMNS; j++) {
            const vec w = vec_widen(dtype, d->columns[j] + k * width);
            __builtin_prefetch(d->columns[j] + k * width + d->ahead, 0, 2);
#pragma GCC unroll 3
            for (size_t i = 0; i < rows; i++)
                sums[i][j] += vec_load(x + i * d->x.stride + k) * w;
        }
    }
#pragma GCC unroll 3
    for (size_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (size_t j = 0; j < DOT_COLUMNS; j++)
            d->sums[(row + i) * d->stride + j] += add_lanes(sums[i][j]);
}

WEFT_INLINE void dot_columns(weft_dtype dtype, const weft_product_tile *tile, slab x,
                             weft_span depth)
{
    const weft_matrix w = weft_weight_from(tile->factors, depth.start, tile->columns.start);
    const size_t rows = tile->rows.count, columns = tile->columns.count;

    for (size_t column = 0; column < columns; column += DOT_COLUMNS) {
        dots d = {x, .depth = depth.count, tile->sums + column, tile->stride};
        size_t row = 0;

        if (column + (size_t)2 * DOT_COLUMNS <= columns)
            d.ahead = DOT_COLUMNS * w.column_stride * (ptrdiff_t)weft_element_bytes(dtype);

        /* Beyond the last column it is repeated, into the padding of the sums. */
        for (size_t j = 0; j < DOT_COLUMNS; j++)
            d.columns[j] = weft_matrix_from(w, dtype, 0, weft_min(column + j, columns - 1)).data;
        for (; row + DOT_ROWS <= rows; row += DOT_ROWS)
            dot_block(dtype, &d, row, DOT_ROWS);
        if (rows - row == 2)
            dot_block(dtype, &d, row, 2);
        else if (rows - row == 1)
            dot_block(dtype, &d, row, 1);
    }
}

void WEFT_PER_ISA(weft_thin_step)(const weft_product_tile *tile, weft_span depth,
                                  weft_matmul_scratch *scratch)
{
    const weft_factors *factors = tile->factors;
    slab x = read_slab(factors, tile->rows, depth, scratch);

    if (factors->packed) {
        sweep_packed(tile, x, depth);
        return;
    }
    if (factors->w.row_stride == 1 && depth.count >= LANES) {
        const size_t whole = depth.count / LANES * LANES;

        WITH_CONSTANT_TYPE(dot_columns, factors->dtype, tile, x, (weft_span){depth.start, whole});
        depth = weft_span_window(depth, whole, SIZE_MAX);
        x.data += whole;
    }
    if (depth.count > 0)
        sweep_rows(tile, x, depth, scratch->panels);
}
