/* Helpers that the small-m kernel and the general kernel share. */
#ifndef WEFT_KERNEL_MATMUL_STEPS_H
#define WEFT_KERNEL_MATMUL_STEPS_H

#include "kernel/gather.h"
#include "kernel/product_block.h"

_Static_assert(WEFT_PANEL_COLUMNS == WEFT_WIDEST_VECTOR, "the product reads packed weights");

WEFT_INLINE size_t padded_columns(const weft_product_tile *tile)
{
    return weft_round_up(tile->columns.count, WEFT_PANEL_COLUMNS);
}

/* Sets `rows` rows of the tile's sums, from `first` on, to the bias or else to zero. */
WEFT_INLINE void start_sums(const weft_product_tile *tile, float *first, size_t rows)
{
    const weft_gemm_args *gemm = tile->gemm;
    const size_t biased = gemm->bias ? tile->columns.count : 0;

    if (gemm->bias)
        weft_widen(gemm->bias_dtype, first,
                   (const char *)gemm->bias +
                       tile->columns.start * weft_element_bytes(gemm->bias_dtype),
                   biased);
    memset(first + biased, 0, (padded_columns(tile) - biased) * sizeof *first);
    for (size_t row = 1; row < rows; row++)
        memcpy(first + row * tile->stride, first, padded_columns(tile) * sizeof *first);
}

/* Rows of float32 with unit stride. */
typedef struct slab {
    const float *data;
    size_t stride;
} slab;

/* Gives up to a slab's rows of one step of x, in place if possible. A small-m product reads them at
 * many depths at once, so it always needs the slab's padding. */
WEFT_INLINE slab read_slab(const weft_gemm_args *gemm, weft_span rows, weft_span depth,
                           weft_matmul_scratch *scratch)
{
    const weft_matrix x = weft_matrix_from(gemm->x, gemm->dtype, rows.start, depth.start);

    if (gemm->dtype == WEFT_FLOAT32 && x.column_stride == 1 && x.row_stride >= 0 &&
        !weft_is_small_m(gemm))
        return (slab){x.data, (size_t)x.row_stride};
    const size_t stride =
        WEFT_SLAB_STRIDE + (weft_is_small_m(gemm) ? WEFT_SMALL_M_STEP_DEPTH - WEFT_STEP_DEPTH : 0);
    WEFT_PER_ISA(weft_gather_floats)
    (gemm->dtype, scratch->slab, stride, x, rows.count, depth.count);
    return (slab){scratch->slab, stride};
}

/* Multiplies the columns of `product` from `column` on, which are whole panels. */
WEFT_INLINE void multiply_panels(const weft_product *product, weft_format format, size_t column)
{
    for (; column + BLOCK_COLUMNS <= product->columns; column += BLOCK_COLUMNS)
        multiply_panel(product, format, column, BLOCK_VECTORS);
    for (; BLOCK_COLUMNS > WEFT_PANEL_COLUMNS && column < product->columns; column += LANES)
        multiply_panel(product, format, column, 1);
}

/* Copies `columns` of one step of w to `panels`, as float32 with zeros beyond the last column. */
void WEFT_PER_ISA(weft_copy_panels)(const weft_gemm_args *gemm, weft_span depth, weft_span columns,
                                    float *panels);

void WEFT_PER_ISA(weft_small_m_tile)(const weft_product_tile *tile, weft_matmul_scratch *scratch);

#endif
