#include "kernel/product_steps.h"

WEFT_INLINE void multiply_down(const weft_product *p, bool pairs, size_t column, size_t rows,
                               size_t vectors, prefetcher *ahead)
{
    const weft_format format = {WEFT_FLOAT32, WEFT_WIDEST_VECTOR, pairs};
    size_t row = 0;

    for (; row + rows <= p->rows; row += rows) {
        block_cursor at = block_at(p, row, column, rows, vectors, pairs);
        vec sums[MAX_ROWS][MAX_VECTORS] = {0};

        add_last_steps(sums, p, &at, ahead);
        store_block(p, sums, row, column, rows, vectors);
    }
    multiply_last_rows(p, format, row, column, rows, vectors);
}

WEFT_INLINE void multiply_one_panel(const weft_product *p, bool pairs)
{
    prefetcher ahead = prefetcher_for(p, p->rows / PANEL_ROWS);

    if (p->columns == PANEL)
        multiply_down(p, pairs, 0, PANEL_ROWS, PANEL_VECTORS, &ahead);
    else if (p->columns > LANES)
        multiply_down(p, pairs, 0, PANEL_ROWS, 2, &ahead);
    else
        multiply_down(p, pairs, 0, MAX_ROWS, 1, &ahead);
}

WEFT_INLINE void multiply_across(const weft_product *p, bool pairs)
{
    prefetcher ahead = prefetcher_for(p, p->rows / BLOCK_ROWS * (p->columns / BLOCK_COLUMNS));
    size_t column = 0;

    for (; column + BLOCK_COLUMNS <= p->columns; column += BLOCK_COLUMNS)
        multiply_down(p, pairs, column, BLOCK_ROWS, BLOCK_VECTORS, &ahead);
    for (; BLOCK_VECTORS > 2 && column + (size_t)2 * LANES <= p->columns;
         column += (size_t)2 * LANES)
        multiply_down(p, pairs, column, BLOCK_ROWS, 2, &ahead);
    if (column < p->columns)
        multiply_down(p, pairs, column, MAX_ROWS, 1, &ahead);
}

void WEFT_PER_ISA(weft_multiply)(const weft_product *product)
{
    const weft_product p = *product;

    multiply_across(&p, false);
}

/* These functions restate their contracts' strides, so that the loops see constants. */

void WEFT_PER_ISA(weft_multiply_by_panel)(const weft_product *product)
{
    weft_product p = *product;

    p.a_depth_stride = 1;
    p.b_stride = PANEL;
    p.add = false;
    WITH_CONSTANT_PAIRS(p.pairs, multiply_one_panel, &p);
}

void WEFT_PER_ISA(weft_add_to_panel)(const weft_product *product)
{
    weft_product p = *product;

    p.a_row_stride = 1;
    p.c_stride = PANEL;
    p.add = true;
    WITH_CONSTANT_PAIRS(p.pairs, multiply_one_panel, &p);
}

void WEFT_PER_ISA(weft_add_to_rows)(const weft_product *product)
{
    weft_product p = *product;

    p.a_depth_stride = 1;
    p.add = true;
    p.rescale = NULL;
    WITH_CONSTANT_PAIRS(p.pairs, multiply_across, &p);
}
