/* Products of very few rows, as in decoding. Memory bounds them, so they read w once, in its own
 * type, as a few long streams side by side: that is what memory delivers fastest. */
#include "kernel/matmul_steps.h"

enum {
    /* Streams often fall into one set of a cache of 8 ways, where x and the sums need room too. */
    ROW_STREAMS = 6,
    /* For a packed weight: the streams, and the depth that is read from each at a time. */
    PANEL_STREAMS = 4,
    PANEL_DEPTH = 16,
    /* The dot products that are kept in registers. Each column is a stream. */
    DOT_ROWS = 3,
    DOT_COLUMNS = 4,
    /* The sums stay out of y, whose rows would often fall into one cache set too. */
    SUMS_STRIDE = WEFT_SMALL_M_COLUMNS + 5 * WEFT_PANEL_COLUMNS,
    /* The last step takes any rest that is less than a vector. */
    MOST_DEPTH = WEFT_SMALL_M_STEP_DEPTH + WEFT_WIDEST_VECTOR,
    /* The sums lie in the scratch memory's panels, after the one panel in use. */
    SUMS_START = MOST_DEPTH * WEFT_PANEL_COLUMNS,
};

_Static_assert(SUMS_START + MOST_DOT_ROWS * SUMS_STRIDE <= WEFT_STEP_DEPTH * WEFT_STEP_COLUMNS,
               "the sums fit");
_Static_assert(WEFT_SMALL_M_ROWS == 3, "each number of rows has its own loops");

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

WEFT_INLINE void multiply_rows(weft_product product, weft_format format, size_t rows)
{
    size_t column = 0;

    for (; column + BLOCK_COLUMNS <= product.columns; column += BLOCK_COLUMNS)
        multiply_block(&product, format, 0, column, rows, BLOCK_VECTORS);
    for (; BLOCK_COLUMNS > WEFT_PANEL_COLUMNS && column < product.columns; column += LANES)
        multiply_block(&product, format, 0, column, rows, 1);
}

/* The streams' blocks are so shallow that their loops must know the depth and the rows. */
WEFT_INLINE void multiply_depth(weft_dtype dtype, weft_product product, size_t panel_stride,
                                size_t depth)
{
    const weft_format format = {dtype, panel_stride};

    product.depth = depth;
    product.add = true;
    product.rescale = NULL;
    if (product.rows == 1)
        multiply_rows(product, format, 1);
    else if (product.rows == 2)
        multiply_rows(product, format, 2);
    else
        multiply_rows(product, format, 3);
}

/* Multiplies the depth from `done` on. */
__attribute__((noinline)) static void multiply_rest(weft_dtype dtype, weft_product product,
                                                    size_t panel_stride, size_t done)
{
    product.depth -= done;
    product.a += done;
    product.b = (const char *)product.b + done * product.b_stride * weft_element_bytes(dtype);
    if (product.depth > 0)
        WITH_CONSTANT_TYPE(multiply_depth, dtype, product, panel_stride, product.depth);
}

/* Each stream is a part of the depth, and gives a row at a time. */
__attribute__((noinline)) static void stream_rows(weft_dtype dtype, const weft_product *whole)
{
    const size_t part = whole->depth / ROW_STREAMS;
    weft_product product = *whole;

    product.a_depth_stride = part;
    product.b_stride = part * whole->b_stride;
    for (size_t k = 0; k < part; k++, product.a++) {
        product.b = (const char *)whole->b + k * whole->b_stride * weft_element_bytes(dtype);
        WITH_CONSTANT_TYPE(multiply_depth, dtype, product, WEFT_PANEL_COLUMNS, ROW_STREAMS);
    }
    multiply_rest(dtype, *whole, WEFT_PANEL_COLUMNS, part * ROW_STREAMS);
}

/* Each stream is a panel. */
__attribute__((noinline)) static void stream_panels(weft_dtype dtype, const weft_product *whole,
                                                    size_t panel_stride)
{
    weft_product product = *whole;
    size_t k = 0;

    product.a_depth_stride = 1;
    product.b_stride = WEFT_PANEL_COLUMNS;
    for (; k + PANEL_DEPTH <= whole->depth; k += PANEL_DEPTH, product.a += PANEL_DEPTH) {
        product.b = (const char *)whole->b + k * WEFT_PANEL_COLUMNS * weft_element_bytes(dtype);
        WITH_CONSTANT_TYPE(multiply_depth, dtype, product, panel_stride, PANEL_DEPTH);
    }
    multiply_rest(dtype, *whole, panel_stride, k);
}

static void multiply_packed(const weft_product_tile *tile, slab x, weft_span depth)
{
    enum { COLUMNS = PANEL_STREAMS * WEFT_PANEL_COLUMNS };
    const weft_gemm_args *gemm = tile->gemm;
    weft_product product = product_of(tile, x, depth.count);

    for (size_t column = 0; column < padded_columns(tile); column += COLUMNS) {
        product.columns = weft_min(COLUMNS, padded_columns(tile) - column);
        product.b = weft_weight_from(gemm, depth.start, tile->columns.start + column).data;
        product.c = tile->sums + column;
        stream_panels(gemm->dtype, &product, gemm->depth * WEFT_PANEL_COLUMNS);
    }
}

/* Columns that cannot be read as vectors, such as the last ones, are copied to a panel first. */
static void multiply_unpacked(const weft_product_tile *tile, slab x, weft_span depth, float *panel)
{
    const weft_gemm_args *gemm = tile->gemm;
    const weft_matrix w = weft_weight_from(gemm, depth.start, tile->columns.start);
    weft_product product = product_of(tile, x, depth.count);

    if (w.column_stride == 1 && w.row_stride >= 0) {
        product.columns = tile->columns.count / WEFT_PANEL_COLUMNS * WEFT_PANEL_COLUMNS;
        product.b = w.data;
        product.b_stride = (size_t)w.row_stride;
        stream_rows(gemm->dtype, &product);
    }
    for (size_t column = product.columns; column < tile->columns.count;
         column += WEFT_PANEL_COLUMNS) {
        const size_t count = weft_min(WEFT_PANEL_COLUMNS, tile->columns.count - column);

        if (count < WEFT_PANEL_COLUMNS)
            memset(panel, 0, depth.count * WEFT_PANEL_COLUMNS * sizeof *panel);
        WEFT_PER_ISA(weft_gather_floats)(gemm->dtype, panel, WEFT_PANEL_COLUMNS,
                                         weft_matrix_from(w, gemm->dtype, 0, column), depth.count,
                                         count);
        product = product_of(tile, x, depth.count);
        product.columns = WEFT_PANEL_COLUMNS;
        product.b = panel;
        product.c += column;
        multiply_rest(WEFT_FLOAT32, product, WEFT_PANEL_COLUMNS, 0);
    }
}

typedef struct dots {
    slab x;
    const char *columns[DOT_COLUMNS]; /* of w, each dense */
    size_t apart;                     /* how many columns lie between them */
    size_t depth;                     /* at least LANES */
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

/* Adds the products of one vector of the depth, in the lanes of `mask`. */
WEFT_INLINE void add_dots(weft_dtype dtype, vec sums[DOT_ROWS][DOT_COLUMNS], const dots *d,
                          size_t k, ivec mask, size_t rows)
{
#pragma GCC unroll 4
    for (size_t j = 0; j < DOT_COLUMNS; j++) {
        const ivec w = (ivec)vec_widen(dtype, d->columns[j] + k * weft_element_bytes(dtype));

#pragma GCC unroll 3
        for (size_t i = 0; i < rows; i++)
            sums[i][j] +=
                (vec)(mask & (ivec)vec_load(d->x.data + i * d->x.stride + k)) * (vec)(mask & w);
    }
}

/* The last vector may overlap the one before it, and then only its new lanes count. */
WEFT_INLINE void dot_block(weft_dtype dtype, const dots *d, size_t rows)
{
    static const int32_t lanes[WEFT_WIDEST_VECTOR] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                      8, 9, 10, 11, 12, 13, 14, 15};
    const int32_t overlap = (int32_t)(-d->depth % LANES);
    vec sums[DOT_ROWS][DOT_COLUMNS] = {0};

    for (size_t k = 0; k + LANES <= d->depth; k += LANES)
        add_dots(dtype, sums, d, k, ~(ivec){0}, rows);
    if (overlap > 0)
        add_dots(dtype, sums, d, d->depth - LANES, ivec_load(lanes) >= overlap, rows);
#pragma GCC unroll 3
    for (size_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (size_t j = 0; j < DOT_COLUMNS; j++)
            d->sums[i * d->stride + j * d->apart] += add_lanes(sums[i][j]);
}

WEFT_INLINE void dot_columns(weft_dtype dtype, const weft_product_tile *tile, slab x,
                             weft_span depth)
{
    const weft_matrix w = weft_weight_from(tile->gemm, depth.start, tile->columns.start);
    const size_t rows = tile->rows.count, columns = tile->columns.count;
    const size_t apart = weft_divide_up(columns, DOT_COLUMNS);

    for (size_t column = 0; column < apart; column++) {
        dots d = {x, .apart = apart, depth.count, .stride = tile->stride};

        /* The last column is repeated beyond the end, into the padding of the sums. */
        for (size_t j = 0; j < DOT_COLUMNS; j++)
            d.columns[j] =
                weft_matrix_from(w, dtype, 0, weft_min(column + j * apart, columns - 1)).data;
        for (size_t row = 0; row < rows; row += DOT_ROWS) {
            d.x.data = x.data + row * x.stride;
            d.sums = tile->sums + row * tile->stride + column;
            if (rows - row == 1)
                dot_block(dtype, &d, 1);
            else if (rows - row == 2)
                dot_block(dtype, &d, 2);
            else
                dot_block(dtype, &d, DOT_ROWS);
        }
    }
}

static void multiply_step(const weft_product_tile *tile, weft_span depth,
                          weft_matmul_scratch *scratch)
{
    const weft_gemm_args *gemm = tile->gemm;
    const slab x = {scratch->slab, MOST_DEPTH};

    WEFT_PER_ISA(weft_gather_floats)(
        gemm->dtype, scratch->slab, MOST_DEPTH,
        weft_matrix_from(gemm->x, gemm->dtype, tile->rows.start, depth.start), tile->rows.count,
        depth.count);
    if (gemm->packed)
        multiply_packed(tile, x, depth);
    else if (has_long_columns(gemm))
        WITH_CONSTANT_TYPE(dot_columns, gemm->dtype, tile, x, depth);
    else
        multiply_unpacked(tile, x, depth, scratch->panels);
}

void WEFT_PER_ISA(weft_small_m_tile)(const weft_product_tile *tile, weft_matmul_scratch *scratch)
{
    const size_t depth = tile->gemm->depth;
    weft_product_tile own = *tile;

    own.sums = scratch->panels + SUMS_START;
    own.stride = SUMS_STRIDE;
    start_sums(&own, own.sums, own.rows.count);
    for (weft_span step = {0, 0}; step.start < depth; step.start += step.count) {
        step.count = depth - step.start < MOST_DEPTH ? depth - step.start : WEFT_SMALL_M_STEP_DEPTH;
        multiply_step(&own, step, scratch);
    }
    for (size_t row = 0; row < own.rows.count; row++)
        memcpy(tile->sums + row * tile->stride, own.sums + row * own.stride,
               padded_columns(tile) * sizeof(float));
}
