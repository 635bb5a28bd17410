/* A list of products whose arguments have been checked. */
#ifndef WEFT_MATMUL_PRODUCTS_H
#define WEFT_MATMUL_PRODUCTS_H

#include "group/group.h"

/* The results of all products form one sequence of floats, which is what the ranks add up. It
 * depends on each m and n alone. A product's part is cut into strips of columns; each strip holds
 * all its rows, one after the other and padded to whole panels. */
typedef struct weft_problem {
    weft_gemm_args gemm;
    weft_matrix y;
    weft_span own_rows; /* the rows that y holds */
    bool has_bias;      /* even where this rank does not add it */
    bool has_shares;    /* the caller passed shares */
    weft_span range;    /* in the sequence, in whole grains */
    size_t first_block; /* see blocks.h */
} weft_problem;

/* One flat allocation, which may be copied. After the problems come the ends of their shares. */
typedef struct weft_products {
    weft_compound_op op;
    weft_group *group; /* NULL for a local product */
    const weft_kernels *kernels;
    weft_stream *stream;
    weft_dtype dtype;
    bool scatters;
    size_t threads;
    size_t floats, blocks; /* of the whole sequence */
    size_t count;
    weft_problem problems[];
} weft_products;

/* For a reduce-scatter: the row at which each rank's share of problem `index` ends. */
static inline size_t *weft_share_ends(const weft_products *products, size_t index)
{
    return (size_t *)(products->problems + products->count) + index * (size_t)products->group->size;
}

/* Checks `given` for the call `kind` of `group`, or with NULL for a local product. The caller frees
 * `*products`. */
weft_status weft_products_read(const weft_matmul_args *given, weft_group *group,
                               weft_call_kind kind, weft_products **products);

/* Fails unless a product takes `dtype`. */
weft_status weft_check_product_type(weft_dtype dtype);

/* Fails unless `matrix` could be real memory, and fills in its strides. */
weft_status weft_matrix_read(weft_matrix *matrix, const char *name, weft_dtype dtype, size_t rows,
                             size_t columns);

/* In overlap.c: fails if a y is certain to share memory with another matrix. */
weft_status weft_products_check_overlaps(const weft_products *products);

#endif
