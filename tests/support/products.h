/* Seeded lists of matrix products, in every layout, and their results in float64. */
#ifndef WEFT_SUPPORT_PRODUCTS_H
#define WEFT_SUPPORT_PRODUCTS_H

#include "support/harness.h"

enum { TEST_MOST_PROBLEMS = 8 };

typedef enum test_layout {
    TEST_DENSE,
    TEST_TRANSPOSED,
    TEST_PADDED,    /* dense rows, further apart */
    TEST_SCATTERED, /* no unit stride, and the rows run backwards */
    TEST_PACKED,    /* only for w */
    TEST_LAYOUTS
} test_layout;

typedef struct test_shape {
    size_t m, k, n;
    bool bias;
    test_layout x, w, y;
    bool uneven_k; /* rank r has k / (r + 1) */
} test_shape;

typedef struct test_products {
    int rank, ranks;
    test_shape shapes[TEST_MOST_PROBLEMS];
    weft_matmul_problem problems[TEST_MOST_PROBLEMS];
    weft_matmul_args args;
    int64_t shares[TEST_MOST_PROBLEMS][TEST_MAX_RANKS];
    weft_span rows[TEST_MOST_PROBLEMS]; /* those that y holds */
    void *memory[TEST_MOST_PROBLEMS][4];
} test_products;

typedef enum test_sharing { TEST_ALL_ROWS, TEST_EVEN_SHARES, TEST_UNEVEN_SHARES } test_sharing;

/* The part of `rank` of `ranks`. Only rank 0's bias has the values that the reference adds. */
test_products *test_products_make(int rank, int ranks, weft_dtype dtype, test_sharing sharing,
                                  const test_shape *shapes, size_t count);
void test_products_free(test_products *products);

/* Up to TEST_MOST_PROBLEMS shapes around the kernels' limits. Returns how many. */
size_t test_random_shapes(uint64_t seed, test_shape *shapes);

/* Checks each y against the sum over the ranks, and that the gaps in it were left alone. Then it
 * wipes them. Returns a digest of their bits. */
uint64_t test_products_check(test_products *products);

/* Checks that nothing has written to any y. */
void test_products_check_untouched(const test_products *products);

/* Makes the group do without its back end's producer, as it does between hosts. */
void test_use_pipeline(weft_group *group);

#endif
