/* Local products on every table, at each row count up to past the kernels' limits. */
#include "matmul/compute.h"
#include "support/products.h"
#include "support/tables.h"

#include <stdlib.h>
#include <string.h>

static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};

static void multiply(const weft_kernels *kernels, test_products *p, size_t threads)
{
    weft_products *products;

    CHECK_OK(weft_products_read(&p->args, NULL, WEFT_CALL_NONE, &products));
    products->kernels = kernels;
    products->threads = threads;
    CHECK_OK(weft_compute_locally(products));
    free(products);
}

static void check_shape(const weft_kernels *kernels, weft_dtype dtype, test_shape shape)
{
    test_products *p = test_products_make(0, 1, dtype, TEST_ALL_ROWS, &shape, 1);

    multiply(kernels, p, 1);
    const uint64_t alone = test_products_check(p);
    multiply(kernels, p, 2);
    CHECK(test_products_check(p) == alone);
    test_products_free(p);
}

static void every_row_count_matches_float64(weft_test *t)
{
    static const size_t ks[] = {1, 7, 16, 33, 70}, ns[] = {1, 16, 35, 64, 83, 150};
    uint64_t seed = 0;

    for (size_t m = 1; m <= test_setting("WEFT_TEST_ROUNDS", WEFT_FEW_ROWS + 8); m++)
        for (size_t type = 0; type < WEFT_COUNT_OF(dtypes); type++)
            for (test_layout w = 0; w < TEST_LAYOUTS; w++) {
                test_shape shape = {m, .bias = m % 2, .w = w};

                shape.k = ks[test_random(&seed, WEFT_COUNT_OF(ks))];
                shape.n = ns[test_random(&seed, WEFT_COUNT_OF(ns))];
                shape.x = (test_layout)test_random(&seed, TEST_PACKED);
                check_shape(test_kernels(t->parameter), dtypes[type], shape);
            }
}

/* Each kernel, with several steps of the depth and an odd rest. */
static void deep_products_match_float64(weft_test *t)
{
    static const test_shape shapes[] = {{WEFT_SMALL_M_ROWS, WEFT_SMALL_M_STEP_DEPTH + 23, 83, true},
                                        {5, WEFT_SMALL_M_STEP_DEPTH + 3, 19},
                                        {7, WEFT_STEP_DEPTH + 151, WEFT_STEP_COLUMNS + 83},
                                        {WEFT_FEW_ROWS + 1, WEFT_STEP_DEPTH + 19, 19, true}};

    for (size_t i = 0; i < WEFT_COUNT_OF(shapes); i++)
        for (size_t type = 0; type < WEFT_COUNT_OF(dtypes); type++)
            for (test_shape shape = shapes[i]; shape.w < TEST_LAYOUTS; shape.w++)
                check_shape(test_kernels(t->parameter), dtypes[type], shape);
}

/* The first row has the same bits with `shape.m` rows as with each number in `fewer`. */
static void check_first_row(const weft_kernels *kernels, weft_dtype dtype, test_shape shape,
                            weft_span fewer)
{
    test_products *p = test_products_make(0, 1, dtype, TEST_ALL_ROWS, &shape, 1);
    weft_matmul_problem *problem = &p->problems[0];
    const size_t bytes = shape.n * weft_dtype_size(dtype);
    void *first = test_alloc(bytes);

    multiply(kernels, p, 1);
    memcpy(first, problem->y.data, bytes);
    for (size_t i = 0; i < fewer.count; i++) {
        problem->m = (int64_t)(fewer.start + i);
        memset(problem->y.data, 0, bytes);
        multiply(kernels, p, 1);
        CHECK(memcmp(first, problem->y.data, bytes) == 0);
    }
    free(first);
    test_products_free(p);
}

static void bits_change_only_past_3_and_6_rows(weft_test *t)
{
    const weft_kernels *kernels = test_kernels(t->parameter);

    for (size_t type = 0; type < 2; type++)
        for (test_layout w = 0; w < TEST_LAYOUTS; w++) {
            check_first_row(
                kernels, dtypes[type],
                (test_shape){WEFT_SMALL_M_ROWS, WEFT_SMALL_M_STEP_DEPTH + 23, 83, true, .w = w},
                (weft_span){1, WEFT_SMALL_M_ROWS - 1});
            check_first_row(kernels, dtypes[type],
                            (test_shape){WEFT_FEW_ROWS + 1, WEFT_STEP_DEPTH + 23, 83, true, .w = w},
                            (weft_span){7, 4});
        }
}

int main(void)
{
    for (size_t isa = 0; test_kernels(isa); isa++) {
        RUN(every_row_count_matches_float64, 1, .parameter = isa, .no_group = true);
        RUN(deep_products_match_float64, 1, .parameter = isa, .no_group = true);
        RUN(bits_change_only_past_3_and_6_rows, 1, .parameter = isa, .no_group = true);
    }
    return test_finish();
}
