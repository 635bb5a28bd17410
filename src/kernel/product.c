#include "kernel/product_block.h"

typedef struct prefetcher {
    weft_lines left;
    size_t each;
} prefetcher;

WEFT_INLINE prefetcher prefetcher_for(weft_lines lines, size_t blocks)
{
    return (prefetcher){lines, weft_divide_up(lines.count, weft_max(blocks, 1))};
}

/* Prefetches a few lines before each block. All at once, they would delay the product's loads. */
WEFT_INLINE void prefetch_some(prefetcher *self)
{
    for (size_t line = weft_min(self->each, self->left.count); line > 0; line--) {
        __builtin_prefetch(self->left.start, 0, 2);
        self->left.start += WEFT_CACHE_LINE;
        self->left.count--;
    }
}

WEFT_INLINE void multiply_down(const weft_product *p, bool pairs, size_t column, size_t rows,
                               size_t vectors, prefetcher *ahead)
{
    const weft_format format = {WEFT_FLOAT32, WEFT_WIDEST_VECTOR, pairs};
    size_t row = 0;

    for (; row + rows <= p->rows; row += rows) {
        prefetch_some(ahead);
        multiply_block(p, format, row, column, rows, vectors);
    }
    multiply_last_rows(p, format, row, column, rows, vectors);
}

WEFT_INLINE void multiply_one_panel(const weft_product *p, bool pairs)
{
    prefetcher ahead = prefetcher_for(p->ahead, p->rows / PANEL_ROWS);

    if (p->columns == PANEL)
        multiply_down(p, pairs, 0, PANEL_ROWS, PANEL_VECTORS, &ahead);
    else if (p->columns > LANES)
        multiply_down(p, pairs, 0, PANEL_ROWS, 2, &ahead);
    else
        multiply_down(p, pairs, 0, MAX_ROWS, 1, &ahead);
}

WEFT_INLINE void multiply_across(const weft_product *p, bool pairs)
{
    prefetcher ahead =
        prefetcher_for(p->ahead, p->rows / BLOCK_ROWS * (p->columns / BLOCK_COLUMNS));
    size_t column = 0;

    for (; column + BLOCK_COLUMNS <= p->columns; column += BLOCK_COLUMNS)
        multiply_down(p, pairs, column, BLOCK_ROWS, BLOCK_VECTORS, &ahead);
    for (; BLOCK_VECTORS > 2 && column + (size_t)2 * LANES <= p->columns;
         column += (size_t)2 * LANES)
        multiply_down(p, pairs, column, BLOCK_ROWS, 2, &ahead);
    if (column < p->columns)
        multiply_down(p, pairs, column, MAX_ROWS, 1, &ahead);
}

#define WITH_CONSTANT_PAIRS(function, p) \
    (HAS_PAIRS && (p)->pairs ? function(p, true) : function(p, false))

/* These functions restate their contracts' strides, so that the loops see constants. */

void WEFT_PER_ISA(weft_multiply_by_panel)(const weft_product *product)
{
    weft_product p = *product;

    p.a_depth_stride = 1;
    p.b_stride = PANEL;
    p.add = false;
    WITH_CONSTANT_PAIRS(multiply_one_panel, &p);
}

void WEFT_PER_ISA(weft_add_to_panel)(const weft_product *product)
{
    weft_product p = *product;

    p.a_row_stride = 1;
    p.c_stride = PANEL;
    p.add = true;
    WITH_CONSTANT_PAIRS(multiply_one_panel, &p);
}

void WEFT_PER_ISA(weft_add_to_rows)(const weft_product *product)
{
    weft_product p = *product;

    p.a_depth_stride = 1;
    p.add = true;
    p.rescale = NULL;
    WITH_CONSTANT_PAIRS(multiply_across, &p);
}
