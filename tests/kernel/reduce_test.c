#include "support/harness.h"
#include "support/reference.h"
#include "support/tables.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_INPUTS = 5, MAX_COUNT = 1 << 16 };

/* Reduces into the last input, which also shows that `dst` may be one. */
static void compare(const weft_kernels *kernels, weft_dtype dtype, weft_op op, size_t inputs,
                    size_t count, uint64_t (*element)(weft_dtype, size_t input, size_t index))
{
    void *arrays[MAX_INPUTS] = {0};
    uint64_t column[MAX_INPUTS];

    for (size_t input = 0; input < inputs; input++) {
        arrays[input] = test_alloc(count * weft_dtype_size(dtype));
        for (size_t i = 0; i < count; i++)
            reference_store(dtype, arrays[input], i, element(dtype, input, i));
    }
    kernels->reduce(dtype, op, arrays[inputs - 1], (const void *const *)arrays, inputs, count);
    for (size_t i = 0; i < count; i++) {
        for (size_t input = 0; input < inputs; input++)
            column[input] = element(dtype, input, i);
        CHECK_EQ(reference_load(dtype, arrays[inputs - 1], i),
                 reference_reduce(dtype, op, column, inputs));
    }
    for (size_t input = 0; input < inputs; input++)
        free(arrays[input]);
}

static uint64_t ordinary(weft_dtype dtype, size_t input, size_t index)
{
    return reference_element(dtype, weft_hash(input, index));
}

static void every_type_and_reduction(weft_test *t)
{
    static const size_t counts[] = {0, 1, 15, 67, 511, 512, 513, 1100};
    const weft_kernels *kernels = test_kernels(t->parameter);

    for (weft_dtype dtype = WEFT_BOOL; dtype <= WEFT_FLOAT64; dtype++)
        for (weft_op op = WEFT_SUM; op <= WEFT_BIT_XOR; op++)
            for (size_t inputs = 1; inputs <= MAX_INPUTS && reference_allows(dtype, op); inputs++)
                for (size_t i = 0; i < WEFT_COUNT_OF(counts); i++)
                    compare(kernels, dtype, op, inputs, counts[i], ordinary);
}

static uint64_t special(weft_dtype dtype, size_t input, size_t index)
{
    static const double values[] = {0, -0.0, INFINITY, -INFINITY, NAN, 1, 65504, 3e38, 6e-8, 1e-40};
    const uint64_t random = weft_hash(input, index),
                   bits = reference_encode(dtype, values[random % WEFT_COUNT_OF(values)]);

    /* NaNs with payloads and either sign, which an addition may pass on in either order. */
    return isnan(reference_decode(dtype, bits))
               ? bits | (random >> 59) | (random >> 8 & 1) << (8 * weft_dtype_size(dtype) - 1)
               : bits;
}

static void special_floats(weft_test *t)
{
    for (weft_dtype dtype = WEFT_FLOAT16; dtype <= WEFT_FLOAT64; dtype++)
        for (weft_op op = WEFT_SUM; op <= WEFT_AVG; op++)
            for (size_t inputs = 2; inputs <= 4; inputs++)
                compare(test_kernels(t->parameter), dtype, op, inputs, 3001, special);
}

static uint64_t every_pattern(weft_dtype dtype, size_t input, size_t index)
{
    (void)dtype;
    /* A partner a few binades away, so that many sums are ties. */
    return input == 0 ? index : (index + weft_hash(input, index) % 4096) & 0xffff;
}

static void every_16_bit_float(weft_test *t)
{
    for (weft_dtype dtype = WEFT_FLOAT16; dtype <= WEFT_BFLOAT16; dtype++)
        for (weft_op op = WEFT_SUM; op <= WEFT_AVG; op++)
            compare(test_kernels(t->parameter), dtype, op, 2, MAX_COUNT, every_pattern);
}

static void copies_at_any_alignment(weft_test *t)
{
    const weft_kernels *kernels = test_kernels(t->parameter);
    char src[300];

    for (size_t i = 0; i < sizeof src; i++)
        src[i] = (char)(1 + i % 127);
    for (size_t start = 0; start < 65; start++) {
        for (size_t bytes = 0; bytes < 200; bytes++) {
            char dst[300] = {0};
            kernels->copy_non_temporal(dst + start, src + 3, bytes);
            for (size_t i = 0; i < sizeof dst; i++)
                CHECK(dst[i] == (i >= start && i < start + bytes ? src[i - start + 3] : 0));
        }
    }
}

int main(void)
{
    for (size_t isa = 0; test_kernels(isa); isa++) {
        RUN(every_type_and_reduction, 1, .parameter = isa, .no_group = true);
        RUN(copies_at_any_alignment, 1, .parameter = isa, .no_group = true);
        RUN(special_floats, 1, .parameter = isa, .no_group = true);
        RUN(every_16_bit_float, 1, .parameter = isa, .no_group = true);
    }
#ifdef __x86_64__
    test_skip_missing_kernels();
#endif
    return test_finish();
}
