/* The small matrix products that attention's tiles and a recurrence's chunks are made of. */
#ifndef WEFT_KERNEL_PRODUCT_H
#define WEFT_KERNEL_PRODUCT_H

#include "kernel/isa.h"

/* A panel's register block has as many sums as the others. Its rows divide usual head sizes. */
enum {
    PANEL_VECTORS = 3,
    PANEL_ROWS = BLOCK_ROWS * BLOCK_VECTORS / PANEL_VECTORS,
    PANEL = PANEL_VECTORS * LANES,
};

typedef struct matrix {
    float *data;
    size_t stride;
} matrix;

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
    weft_lines ahead;     /* optional: what the next product reads, to prefetch meanwhile */
} weft_product;

/* Calls an inline `function` with `pairs` as its last argument, and a constant. */
#define WITH_CONSTANT_PAIRS(pairs, function, ...) \
    (HAS_PAIRS && (pairs) ? function(__VA_ARGS__, true) : function(__VA_ARGS__, false))

/* Any product but of pairs. */
void WEFT_PER_ISA(weft_multiply)(const weft_product *product);

/* c = a b, where the rows of a are dense and b is a panel. */
void WEFT_PER_ISA(weft_multiply_by_panel)(const weft_product *product);

/* c = c rescale + a b, where the columns of a are dense and c is a panel. */
void WEFT_PER_ISA(weft_add_to_panel)(const weft_product *product);

/* c += a b, where the rows of a are dense. */
void WEFT_PER_ISA(weft_add_to_rows)(const weft_product *product);

#endif
