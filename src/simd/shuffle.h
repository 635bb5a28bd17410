/* Moving 32-bit lanes between vectors. A quad is four neighbouring lanes. */
#ifndef WEFT_SIMD_SHUFFLE_H
#define WEFT_SIMD_SHUFFLE_H

#include "simd/vector.h"

typedef struct two_vecs {
    vec low, high;
} two_vecs;

/* In each quad, two lanes of `a` and then two of `b`, which two bits of `lanes` each choose. */
#if defined(__AVX512F__)
#define VEC_SHUFFLE _mm512_shuffle_ps
#elif defined(__AVX2__)
#define VEC_SHUFFLE _mm256_shuffle_ps
#else
#define VEC_SHUFFLE(a, b, lanes) \
    ((vec){(a)[(lanes) & 3], (a)[(lanes) >> 2 & 3], (b)[(lanes) >> 4 & 3], (b)[(lanes) >> 6]})
#endif

/* Transposes the 4 x 4 square in each quad of four vectors. */
WEFT_INLINE void vec_transpose_in_quads(vec x[4])
{
    const vec low01 = VEC_SHUFFLE(x[0], x[1], 0x44), high01 = VEC_SHUFFLE(x[0], x[1], 0xee);
    const vec low23 = VEC_SHUFFLE(x[2], x[3], 0x44), high23 = VEC_SHUFFLE(x[2], x[3], 0xee);

    x[0] = VEC_SHUFFLE(low01, low23, 0x88), x[1] = VEC_SHUFFLE(low01, low23, 0xdd);
    x[2] = VEC_SHUFFLE(high01, high23, 0x88), x[3] = VEC_SHUFFLE(high01, high23, 0xdd);
}

/* The even quads of a and then of b, and the odd ones. */
WEFT_INLINE two_vecs vec_unzip_quads(vec a, vec b)
{
#if defined(__AVX512F__)
    return (two_vecs){(vec)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0x88),
                      (vec)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0xdd)};
#elif defined(__AVX2__)
    return (two_vecs){_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31)};
#else
    return (two_vecs){a, b};
#endif
}

/* Transposes each 4 x 4 square within its quads, and then the squares. */
WEFT_INLINE void vec_transpose(vec x[LANES])
{
#pragma GCC unroll 4
    for (size_t i = 0; i < LANES; i += 4)
        vec_transpose_in_quads(x + i);
#pragma GCC unroll 2
    for (size_t apart = 4; apart < LANES; apart *= 2) {
#pragma GCC unroll 8
        for (size_t pair = 0; pair < LANES / 2; pair++) {
            const size_t i = pair / apart * 2 * apart + pair % apart;
            const two_vecs both = vec_unzip_quads(x[i], x[i + apart]);
            x[i] = both.low, x[i + apart] = both.high;
        }
    }
}

#endif
