/* The small matrix product that tiles are made of. */
#ifndef WEFT_KERNEL_PRODUCT_H
#define WEFT_KERNEL_PRODUCT_H

#include "kernel/vector.h"

typedef struct weft_lines {
    const char *start;
    size_t count;
} weft_lines;

/* c = a b, or c += a b. Elements of `a` are broadcast one by one, so it may have any strides and
 * needs no packing. Rows of `b` and `c` are read as vectors: `columns` is a multiple of LANES. */
typedef struct weft_product {
    size_t rows, columns, depth;
    const float *a;
    size_t a_row_stride, a_depth_stride;
    const void *b;
    size_t b_stride;
    float *c;
    size_t c_stride;
    bool add;
    bool pairs;           /* if HAS_PAIRS: the elements of `a` and `b` are pairs, along the depth */
    const float *rescale; /* with `add`, optional: a factor for each column of the old c */
    weft_lines ahead;     /* optional: what the next product reads, to fetch meanwhile */
} weft_product;

void WEFT_PER_ISA(weft_multiply)(const weft_product *product);

#endif
