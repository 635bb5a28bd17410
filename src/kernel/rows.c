/* Arithmetic on single rows, in float32. */
#include "kernel/gather.h"

WEFT_INLINE void axpy(weft_dtype dtype, float *sum, float weight, const char *row, size_t count)
{
    const size_t bytes = dtype == WEFT_FLOAT32 ? 4 : 2;
    size_t i = 0;

    for (; i + LANES <= count; i += LANES)
        vec_store(sum + i, vec_load(sum + i) + weight * vec_widen(dtype, row + i * bytes));
    for (; i < count; i++)
        sum[i] += weight * read_one(dtype, row + i * bytes);
}

void WEFT_PER_ISA(weft_axpy)(weft_dtype dtype, float *sum, float weight, const void *row,
                             size_t count)
{
    WITH_CONSTANT_TYPE(axpy, dtype, sum, weight, row, count);
}

WEFT_INLINE float dot(weft_dtype dtype, const char *a, const char *b, size_t count)
{
    const size_t bytes = dtype == WEFT_FLOAT32 ? 4 : 2;
    vec sums = {0};
    size_t i = 0;

    for (; i + LANES <= count; i += LANES)
        sums += vec_widen(dtype, a + i * bytes) * vec_widen(dtype, b + i * bytes);
    float sum = vec_sum_lanes(sums);
    for (; i < count; i++)
        sum += read_one(dtype, a + i * bytes) * read_one(dtype, b + i * bytes);
    return sum;
}

float WEFT_PER_ISA(weft_dot)(weft_dtype dtype, const void *a, const void *b, size_t count)
{
    return WITH_CONSTANT_TYPE(dot, dtype, a, b, count);
}
