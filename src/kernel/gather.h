/* Reads a matrix of any strides and any compute type as float32. */
#ifndef WEFT_KERNEL_GATHER_H
#define WEFT_KERNEL_GATHER_H

#include "kernel/isa.h"
#include "simd/convert.h"

/* Calls an inline `function` with `dtype` as a constant, so that each type gets its own loops. */
#define WITH_CONSTANT_TYPE(function, dtype, ...)                       \
    ((dtype) == WEFT_FLOAT32    ? function(WEFT_FLOAT32, __VA_ARGS__)  \
     : (dtype) == WEFT_BFLOAT16 ? function(WEFT_BFLOAT16, __VA_ARGS__) \
                                : function(WEFT_FLOAT16, __VA_ARGS__))

typedef float quad __attribute__((vector_size(4 * sizeof(float))));

WEFT_INLINE float read_one(weft_dtype dtype, const void *from)
{
    float value;
    weft_widen(dtype, &value, from, 1);
    return value;
}

/* Copies `rows` by `columns` elements to rows of floats that lie `stride` apart. */
void WEFT_PER_ISA(weft_gather_floats)(weft_dtype dtype, float *to, size_t stride, weft_matrix from,
                                      size_t rows, size_t columns);

#endif
