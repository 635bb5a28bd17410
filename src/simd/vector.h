/* The vector type of the instruction set being compiled. */
#ifndef WEFT_SIMD_VECTOR_H
#define WEFT_SIMD_VECTOR_H

#include "base/numbers.h"

#include <stdbool.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(WEFT_NEON)
#include <arm_neon.h>
#endif

/* For helpers whose arguments must be constants in the caller's loop. */
#define WEFT_INLINE static inline __attribute__((always_inline))

/* A product keeps BLOCK_ROWS by BLOCK_VECTORS sums in registers, and needs a few more beside. */
#if defined(__AVX512F__)
enum { LANES = 16, BLOCK_ROWS = 6, BLOCK_VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, BLOCK_ROWS = 6, BLOCK_VECTORS = 2 };
#elif defined(WEFT_NEON)
enum { LANES = 4, BLOCK_ROWS = 6, BLOCK_VECTORS = 4 };
#else
enum { LANES = 4, BLOCK_ROWS = 6, BLOCK_VECTORS = 2 };
#endif

/* Whether products can take "pairs": words that hold two bfloat16s, the earlier in the low half. */
#if defined(__AVX512BF16__)
enum { HAS_PAIRS = 1 };
#else
enum { HAS_PAIRS = 0 };
#endif

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ivec __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t uvec __attribute__((vector_size(LANES * sizeof(float))));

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

/* If either is NaN, so is the result, or it is `b`. */
WEFT_INLINE vec vec_max(vec a, vec b)
{
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
    return _mm_max_ps(a, b);
#elif defined(WEFT_NEON)
    return vmaxq_f32(a, b);
#else
    return vec_select(a > b, a, b);
#endif
}

/* Likewise. */
WEFT_INLINE vec vec_min(vec a, vec b)
{
#if defined(__AVX512F__)
    return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_min_ps(a, b);
#elif defined(__x86_64__)
    return _mm_min_ps(a, b);
#elif defined(WEFT_NEON)
    return vminq_f32(a, b);
#else
    return vec_select(a < b, a, b);
#endif
}

WEFT_INLINE float vec_sum_lanes(vec x)
{
    float sum = 0;

    for (size_t lane = 0; lane < LANES; lane++)
        sum += x[lane];
    return sum;
}

/* Rounds to bfloat16, ties away from zero. */
WEFT_INLINE vec vec_pair(vec low, vec high)
{
    return (vec)(((uvec)low + 0x8000) >> 16 | (((uvec)high + 0x8000) & 0xffff0000));
}

/* Stores neighbouring lanes as LANES / 2 pairs. Only if HAS_PAIRS. */
WEFT_INLINE void vec_store_pairs(float *to, vec value)
{
#if defined(__AVX512BF16__)
    _mm256_storeu_si256((void *)to, (__m256i)_mm512_cvtneps_pbh(value));
#else
    (void)to, (void)value;
#endif
}

WEFT_INLINE vec vec_splat_pair(const float *pair)
{
    uint32_t bits;
    memcpy(&bits, pair, sizeof bits);
    return (vec)(bits + (uvec){0});
}

/* `sum` plus the two products of each lane's pairs. */
WEFT_INLINE vec vec_add_pair_products(vec sum, vec a, vec b)
{
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
    return sum + (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
#endif
}

#endif
