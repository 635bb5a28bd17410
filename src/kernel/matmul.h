/* The kernels of a large matrix product. */
#ifndef WEFT_KERNEL_MATMUL_H
#define WEFT_KERNEL_MATMUL_H

#include "base/numbers.h"

#include <weft/matmul.h>

enum {
    /* A tile takes at most this much of the depth at a time, against at most this many columns.
     * That step of w stays in cache while the rows of x pass. */
    WEFT_STEP_DEPTH = 512,
    WEFT_STEP_COLUMNS = 256,
    /* Up to this many rows only memory's speed counts, so w is read in place, in long streams. */
    WEFT_SMALL_M_ROWS = 3,
    /* Up to this many rows, a copy of w pays only if it stays in the first-level cache. */
    WEFT_FEW_ROWS = 96,
    /* Small-m tiles are wide, so that they read w in long runs. */
    WEFT_SMALL_M_COLUMNS = 2048,
    /* Of a deferred epilogue: the most inputs, and the rows handled at once. */
    WEFT_MAX_DEFERRED_INPUTS = 2,
    WEFT_EPILOGUE_ROWS = 6,
    /* A slab is the rows of x that are converted at once. A stride that is a power of two would put
     * them all into one cache set. */
    WEFT_SLAB_ROWS = 48,
    WEFT_SLAB_STRIDE = WEFT_STEP_DEPTH + WEFT_CACHE_LINE / sizeof(float),
    /* Small-m steps are deep, which keeps the runs of w long. */
    WEFT_SMALL_M_STEP_DEPTH = 2048,
};

/* x is [rows, depth] and w is [depth, columns]. The strides are filled in. */
typedef struct weft_gemm_args {
    weft_dtype dtype, bias_dtype;
    size_t rows, depth, columns;
    weft_matrix x, w;
    bool packed;      /* w is in panels, and its strides are those within one */
    const void *bias; /* optional */
} weft_gemm_args;

/* An epilogue adds the inputs in order, rounds once and stores a rectangle of y. The same inputs
 * give the same bits, NaNs included. */
typedef struct weft_epilogue {
    weft_dtype dtype;
    weft_matrix y;
    size_t rows, columns;
    const void *const *inputs; /* of floats */
    size_t input_count;
    size_t start, stride; /* of the rectangle in each input */
    size_t row;           /* the first row that is not yet stored */
    /* In a ping-pong, the only input is a full strip's rows, which this rank overwrites next. So
     * they are prefetched for writing. */
    bool reuses_input;
} weft_epilogue;

typedef void weft_epilogue_kernel(const weft_epilogue *epilogue);

/* Whether this epilogue can be interleaved with a later tile's multiplications. */
static inline bool weft_epilogue_can_defer(const weft_epilogue *epilogue)
{
    return epilogue->input_count <= WEFT_MAX_DEFERRED_INPUTS && epilogue->y.column_stride == 1 &&
           epilogue->columns <= WEFT_STEP_COLUMNS && epilogue->columns % WEFT_PANEL_COLUMNS == 0;
}

/* A stack of deferred epilogues. An epilogue waits for memory and a product for the multipliers, so
 * a tile runs some rows of the top epilogue with each strip, and pops it when done. */
typedef struct weft_deferred {
    weft_epilogue *epilogues;
    size_t count;
} weft_deferred;

/* Which steps of the depth a call takes. The last step may write to another buffer. */
typedef enum weft_steps { WEFT_ALL_STEPS, WEFT_LEADING_STEPS, WEFT_LAST_STEP } weft_steps;

/* A rectangle of x w + bias. Its bits do not depend on where it is cut. */
typedef struct weft_product_tile {
    const weft_gemm_args *gemm;
    weft_span rows;
    /* From a panel's start: at most WEFT_STEP_COLUMNS, or WEFT_SMALL_M_COLUMNS for small m. */
    weft_span columns;
    float *sums; /* the result, in rows that are rounded up to whole panels */
    size_t stride;

    /* A product of few rows takes all steps at once, and may leave the epilogues deferred. */
    weft_steps steps;
    const float *leading_sums; /* for the last step: the leading steps' result, same stride */
    bool has_panels;           /* the scratch memory already holds this step of these columns */
    weft_deferred *deferred;   /* optional */
    bool accumulates;          /* add to `sums`; only for one step and no bias */
} weft_product_tile;

/* One thread's scratch memory, for copies of x and w. */
typedef struct weft_matmul_scratch {
    _Alignas(WEFT_CACHE_LINE) float slab[WEFT_SLAB_ROWS * WEFT_SLAB_STRIDE];
    float panels[WEFT_STEP_DEPTH * WEFT_STEP_COLUMNS];
} weft_matmul_scratch;

typedef void weft_matmul_kernel(const weft_product_tile *tile, weft_matmul_scratch *scratch);

static inline bool weft_is_small_m(const weft_gemm_args *gemm)
{
    return gemm->rows <= WEFT_SMALL_M_ROWS;
}

/* Small m counts as few too. */
static inline bool weft_has_few_rows(const weft_gemm_args *gemm)
{
    return gemm->rows <= WEFT_FEW_ROWS;
}

/* For the compute types only. */
static inline size_t weft_element_bytes(weft_dtype dtype)
{
    return dtype == WEFT_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
}

/* The part of `matrix` from that element on. */
static inline weft_matrix weft_matrix_from(weft_matrix matrix, weft_dtype dtype, size_t row,
                                           size_t column)
{
    matrix.data = (char *)matrix.data +
                  ((int64_t)row * matrix.row_stride + (int64_t)column * matrix.column_stride) *
                      (int64_t)weft_element_bytes(dtype);
    return matrix;
}

/* weft_matrix_from for w. If w is packed, the part ends with the column's panel. */
static inline weft_matrix weft_weight_from(const weft_gemm_args *gemm, size_t row, size_t column)
{
    if (!gemm->packed)
        return weft_matrix_from(gemm->w, gemm->dtype, row, column);
    return weft_matrix_from(gemm->w, gemm->dtype, column / WEFT_PANEL_COLUMNS * gemm->depth + row,
                            column % WEFT_PANEL_COLUMNS);
}

#endif
