/* Local products on every table, at each row count up to past the kernels' limits. */
#include "matmul/compute.h"
#include "support/products.h"
#include "support/tables.h"

#include <stdlib.h>

static const weft_dtype dtypes[] = {WEFT_FLOAT32, WEFT_BFLOAT16, WEFT_FLOAT16};

static uint64_t multiply_and_check(const weft_kernels *kernels, test_products *p, size_t threads)
{
    weft_products *products;

    CHECK_OK(weft_products_read(&p->args, NULL, WEFT_CALL_NONE, &products));
    products->kernels = kernels;
    products->threads = threads;
    CHECK_OK(weft_compute_locally(products));
    free(products);
    return test_products_check(p);
}

static void check_shape(const weft_kernels *kernels, weft_dtype dtype, test_shape shape)
{
    test_products *p = test_products_make(0, 1, dtype, TEST_ALL_ROWS, &shape, 1);

    CHECK(multiply_and_check(kernels, p, 1) == multiply_and_check(kernels, p, 2));
    test_products_free(p);
}

static void every_row_count_matches_float64(weft_test *t)
{
    static const size_t ks[] = {1, 7, 16, 33, 70}, ns[] = {1, 16, 35, 64, 83, 150};
    uint64_t seed = 0;

    for (size_t m = 1; m <= test_setting("WEFT_TEST_ROUNDS", 70); m++)
        for (size_t type = 0; type < WEFT_COUNT_OF(dtypes); type++)
            for (test_layout w = 0; w < TEST_LAYOUTS; w++) {
                test_shape shape = {m, .bias = m % 2, .w = w};

                shape.k = ks[test_random(&seed, WEFT_COUNT_OF(ks))];
                shape.n = ns[test_random(&seed, WEFT_COUNT_OF(ns))];
                shape.x = (test_layout)test_random(&seed, TEST_PACKED);
                check_shape(test_kernels(t->parameter), dtypes[type], shape);
            }
}

/* Several steps of the depth, with an odd rest. */
static void deep_products_match_float64(weft_test *t)
{
    static const size_t ms[] = {5, 19, 67};

    for (size_t i = 0; i < WEFT_COUNT_OF(ms); i++)
        for (size_t type = 0; type < 2; type++)
            for (test_layout w = 0; w < TEST_LAYOUTS; w++)
                check_shape(test_kernels(t->parameter), dtypes[type],
                            (test_shape){ms[i], i < 2 ? 2071 : 531, 19, true, .w = w});
}

int main(void)
{
    for (size_t isa = 0; test_kernels(isa); isa++) {
        RUN(every_row_count_matches_float64, 1, .parameter = isa, .no_group = true);
        RUN(deep_products_match_float64, 1, .parameter = isa, .no_group = true);
    }
    return test_finish();
}
