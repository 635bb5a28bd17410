/* Detects a y that overlaps another matrix. Strided matrices may interleave, so a dense matrix
 * counts with its whole extent, and any other with its first element only. */
#include "matmul/products.h"

#include <stdlib.h>

typedef struct extent {
    uintptr_t start, end;
    const char *name;
    size_t problem;
    bool written;
} extent;

enum { MATRICES = 4 };

static extent extent_of(const char *name, weft_matrix matrix, weft_dtype dtype, size_t rows,
                        size_t columns)
{
    const bool dense = (matrix.column_stride == 1 && matrix.row_stride == (int64_t)columns) ||
                       (matrix.row_stride == 1 && matrix.column_stride == (int64_t)rows);
    const size_t elements = dense ? rows * columns : weft_min(rows * columns, 1);
    const uintptr_t start = (uintptr_t)matrix.data;

    return (extent){start, start + elements * weft_element_bytes(dtype), name};
}

static size_t list_extents(const weft_products *products, extent *list)
{
    size_t count = 0;

    for (size_t i = 0; i < products->count; i++) {
        const weft_problem *problem = &products->problems[i];
        const weft_gemm_args *f = &problem->gemm;
        const extent all[MATRICES] = {
            extent_of("y", problem->y, f->dtype, problem->own_rows.count, f->columns),
            extent_of("x", f->x, f->dtype, f->rows, f->depth),
            extent_of("w", f->packed ? (weft_matrix){f->w.data, (int64_t)f->columns, 1} : f->w,
                      f->dtype, f->depth, f->columns),
            extent_of("the bias", (weft_matrix){(void *)f->bias, (int64_t)f->columns, 1},
                      f->bias_dtype, problem->has_bias, f->columns)};

        for (size_t j = 0; j < MATRICES; j++)
            if (all[j].end > all[j].start)
                list[count++] = (extent){all[j].start, all[j].end, all[j].name, i, j == 0};
    }
    return count;
}

static int by_start(const void *a, const void *b)
{
    const uintptr_t first = ((const extent *)a)->start, second = ((const extent *)b)->start;
    return (first > second) - (first < second);
}

static weft_status report(const extent *y, const extent *other)
{
    return weft_fail(WEFT_ERR_INVALID,
                     "y of group %zu overlaps %s of group %zu, but must have memory of its own",
                     y->problem, other->name, other->problem);
}

/* Whatever overlaps an earlier extent also overlaps the one that reaches furthest. */
static weft_status find_overlap(const extent *sorted, size_t count)
{
    extent furthest = {0}, furthest_y = {0};

    for (const extent *next = sorted; next < sorted + count; next++) {
        if (next->start < furthest_y.end)
            return report(&furthest_y, next);
        if (next->written && next->start < furthest.end)
            return report(next, &furthest);
        furthest = next->end > furthest.end ? *next : furthest;
        furthest_y = next->written ? *next : furthest_y;
    }
    return WEFT_OK;
}

weft_status weft_products_check_overlaps(const weft_products *products)
{
    extent *list =
        weft_calloc((products->count * MATRICES + 1) * sizeof *list, "a list of matrices");

    if (!list)
        return WEFT_ERR_RESOURCE;
    const size_t count = list_extents(products, list);
    qsort(list, count, sizeof *list, by_start);
    const weft_status status = find_overlap(list, count);
    free(list);
    return status;
}
