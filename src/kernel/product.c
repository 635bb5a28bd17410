#include "kernel/product_block.h"

WEFT_INLINE void multiply(const weft_product *product, bool pairs)
{
    const size_t panel = (size_t)BLOCK_VECTORS * LANES;
    const weft_format format = {WEFT_FLOAT32, WEFT_WIDEST_VECTOR, pairs};
    size_t column = 0;

    for (; column + panel <= product->columns; column += panel)
        multiply_panel(product, format, column, BLOCK_VECTORS);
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
