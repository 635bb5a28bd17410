#include "kernel/product.h"

/* `rows` and `vectors` are constants, so the loops over them unroll and the sums stay in registers.
 * The sums start at zero and join c at the end, which also keeps rounding errors small. */
WEFT_INLINE void multiply_block(const weft_product *p, size_t row, size_t column, size_t rows,
                                size_t vectors, bool pairs)
{
    const size_t row_stride = p->a_row_stride, depth_stride = p->a_depth_stride;
    const size_t b_stride = p->b_stride, c_stride = p->c_stride;
    const float *a = p->a + row * row_stride;
    const float *b = p->b + column;
    float *c = p->c + row * c_stride + column;
    vec sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};

#pragma GCC unroll 4
    for (size_t k = p->depth; k > 0; k--, a += depth_stride, b += b_stride) {
#pragma GCC unroll 6
        for (size_t i = 0; i < rows; i++) {
            const vec factor =
                pairs ? vec_splat_pair(a + i * row_stride) : vec_splat(a[i * row_stride]);
#pragma GCC unroll 4
            for (size_t j = 0; j < vectors; j++) {
                const vec term = vec_load(b + j * LANES);
                sums[i][j] = pairs ? vec_add_pair_products(sums[i][j], factor, term)
                                   : sums[i][j] + factor * term;
            }
        }
    }

    const bool add = p->add;
    const float *rescale = p->rescale;
#pragma GCC unroll 4
    for (size_t j = 0; j < vectors; j++) {
        const vec keep = rescale ? vec_load(rescale + column + j * LANES) : vec_splat(1);
#pragma GCC unroll 6
        for (size_t i = 0; i < rows; i++) {
            float *to = c + i * c_stride + j * LANES;
            vec_store(to, add ? vec_load(to) * keep + sums[i][j] : sums[i][j]);
        }
    }
}

/* One panel of b stays in the first-level cache while the rows of a pass. */
WEFT_INLINE void multiply_panel(const weft_product *p, size_t column, size_t vectors, bool pairs)
{
    size_t row = 0;

    for (; row + BLOCK_ROWS <= p->rows; row += BLOCK_ROWS)
        multiply_block(p, row, column, BLOCK_ROWS, vectors, pairs);
    if (row + 4 <= p->rows) {
        multiply_block(p, row, column, 4, vectors, pairs);
        row += 4;
    }
    if (row + 2 <= p->rows) {
        multiply_block(p, row, column, 2, vectors, pairs);
        row += 2;
    }
    if (row < p->rows)
        multiply_block(p, row, column, 1, vectors, pairs);
}

WEFT_INLINE void multiply(const weft_product *product, bool pairs)
{
    const size_t panel = (size_t)BLOCK_VECTORS * LANES;
    size_t column = 0;

    for (; column + panel <= product->columns; column += panel)
        multiply_panel(product, column, BLOCK_VECTORS, pairs);
    for (; column + (size_t)2 * LANES <= product->columns; column += (size_t)2 * LANES)
        multiply_panel(product, column, 2, pairs);
    if (column < product->columns)
        multiply_panel(product, column, 1, pairs);
}

void WEFT_PER_ISA(weft_multiply)(const weft_product *product)
{
    if (HAS_PAIRS && product->pairs)
        multiply(product, true);
    else
        multiply(product, false);
}
