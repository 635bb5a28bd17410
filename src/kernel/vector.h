/* The vector type of the instruction set being compiled. */
#ifndef WEFT_KERNEL_VECTOR_H
#define WEFT_KERNEL_VECTOR_H

#include "kernel/isa.h"

#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

/* A product keeps BLOCK_ROWS by BLOCK_VECTORS sums in registers, and needs a few more beside.
 * WEFT_WIDE_VECTORS gives AVX-512's shapes to any CPU, for the tests. */
#if defined(__AVX512F__) || defined(WEFT_WIDE_VECTORS)
enum { LANES = 16, BLOCK_ROWS = 6, BLOCK_VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, BLOCK_ROWS = 6, BLOCK_VECTORS = 2 };
#else
enum { LANES = 4, BLOCK_ROWS = 6, BLOCK_VECTORS = 2 };
#endif

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ivec __attribute__((vector_size(LANES * sizeof(float))));

WEFT_INLINE vec vec_load(const float *from)
{
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

WEFT_INLINE ivec ivec_load(const int32_t *from)
{
    ivec value;
    memcpy(&value, from, sizeof value);
    return value;
}

WEFT_INLINE void vec_store(float *to, vec value)
{
    memcpy(to, &value, sizeof value);
}

WEFT_INLINE vec vec_splat(float value)
{
    return value - (vec){0};
}

/* `mask` is the result of a comparison. */
WEFT_INLINE vec vec_select(ivec mask, vec yes, vec no)
{
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* Gives `b` if either is NaN. */
WEFT_INLINE vec vec_max(vec a, vec b)
{
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#elif defined(__x86_64__) && !defined(WEFT_WIDE_VECTORS)
    return _mm_max_ps(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

/* 2^x for x up to 127, within 2e-7 relative. It keeps NaN, and gives 0 below -100: subnormal
 * weights would slow the products that follow. */
WEFT_INLINE vec vec_exp2(vec x)
{
    /* Adding 1.5 * 2^23 rounds x and leaves it, with the exponent's bias, in the low bits. */
    const float shifter = 0x1.8p23F + 127;
    const vec shifted = x + shifter;
    const vec fraction = x - (shifted - shifter);
    const vec power = (vec)((ivec)shifted << 23);

    /* A minimax fit of 2^f on [-1/2, 1/2] that is exact at 0. */
    vec fit = fraction * 0.00132647272F + 0.00967151269F;
    fit = fit * fraction + 0.0555073374F;
    fit = fit * fraction + 0.240222421F;
    fit = fit * fraction + 0.693146978F;
    fit = fit * fraction + 1.0F;
    return vec_select(x < -100.0F, (vec){0}, fit * power);
}

#endif
