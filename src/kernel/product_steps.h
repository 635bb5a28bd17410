/* A register block of an attention tile's product, a few steps of its depth at a time. */
#ifndef WEFT_KERNEL_PRODUCT_STEPS_H
#define WEFT_KERNEL_PRODUCT_STEPS_H

#include "kernel/product_block.h"

/* Spreads a product's prefetches evenly over its steps. In bursts they would delay its loads. */
typedef struct prefetcher {
    const char *next;
    size_t stride; /* bytes a step */
} prefetcher;

WEFT_INLINE prefetcher prefetcher_for(const weft_product *p, size_t blocks)
{
    const size_t bytes = p->ahead.count * WEFT_CACHE_LINE, steps = weft_max(blocks * p->depth, 1);

    return (prefetcher){bytes > 0 ? p->ahead.start : p->b,
                        weft_min(weft_divide_up(bytes, steps), WEFT_CACHE_LINE)};
}

/* Everything but the pointers and `steps_left` is a constant. */
typedef struct block_cursor {
    size_t rows, vectors;
    bool pairs;
    const float *a, *b;
    size_t steps_left;
} block_cursor;

WEFT_INLINE block_cursor block_at(const weft_product *p, size_t row, size_t column, size_t rows,
                                  size_t vectors, bool pairs)
{
    return (block_cursor){
        rows, vectors, pairs, p->a + row * p->a_row_stride, (const float *)p->b + column, p->depth};
}

/* Prefetches once, and takes `steps`, which is a small constant. */
WEFT_INLINE void add_steps(vec sums[MAX_ROWS][MAX_VECTORS], const weft_product *p, block_cursor *at,
                           size_t steps, prefetcher *ahead)
{
    const weft_format format = {WEFT_FLOAT32, WEFT_WIDEST_VECTOR, at->pairs};

    __builtin_prefetch(ahead->next, 0, 2);
    ahead->next += steps * ahead->stride;
#pragma GCC unroll 4
    for (size_t step = 0; step < steps; step++, at->a += p->a_depth_stride, at->b += p->b_stride)
        add_step(sums, at->a, p->a_row_stride, (const char *)at->b, format, at->rows, at->vectors);
    at->steps_left -= steps;
}

WEFT_INLINE void add_last_steps(vec sums[MAX_ROWS][MAX_VECTORS], const weft_product *p,
                                block_cursor *at, prefetcher *ahead)
{
#pragma GCC unroll 4
    while (at->steps_left > 0)
        add_steps(sums, p, at, 1, ahead);
}

#endif
