#include "kernel/product_block.h"

/* A few lines before each block: all at once, they would hold up the product's own loads. */
WEFT_INLINE void multiply_and_fetch(const weft_product *p, weft_format format, size_t column,
                                    weft_lines *ahead, size_t each)
{
    const size_t rest_rows = p->rows % BLOCK_ROWS, whole_rows = p->rows - rest_rows;

    for (size_t row = 0; row < whole_rows; row += BLOCK_ROWS) {
        for (size_t line = weft_min(each, ahead->count); line > 0; line--, ahead->count--) {
            __builtin_prefetch(ahead->start, 0, 2);
            ahead->start += WEFT_CACHE_LINE;
        }
        multiply_block(p, format, row, column, BLOCK_ROWS, BLOCK_VECTORS);
    }
    if (rest_rows > 0) {
        weft_product rest = *p;
        rest.rows = rest_rows;
        rest.a += whole_rows * p->a_row_stride;
        rest.c += whole_rows * p->c_stride;
        multiply_panel(&rest, format, column, BLOCK_VECTORS);
    }
}

WEFT_INLINE void multiply(const weft_product *product, bool pairs)
{
    const size_t blocks = product->rows / BLOCK_ROWS * (product->columns / BLOCK_COLUMNS);
    const size_t lines_each = weft_divide_up(product->ahead.count, weft_max(blocks, 1));
    weft_lines ahead = product->ahead;
    const weft_format format = {WEFT_FLOAT32, WEFT_WIDEST_VECTOR, pairs};
    size_t column = 0;

    for (; column + BLOCK_COLUMNS <= product->columns; column += BLOCK_COLUMNS)
        multiply_and_fetch(product, format, column, &ahead, lines_each);
    for (; column + (size_t)2 * LANES <= product->columns; column += (size_t)2 * LANES)
        multiply_panel(product, format, column, 2);
    if (column < product->columns)
        multiply_panel(product, format, column, 1);
}

void WEFT_PER_ISA(weft_multiply)(const weft_product *product)
{
    if (HAS_PAIRS && product->pairs)
        multiply(product, true);
    else
        multiply(product, false);
}
