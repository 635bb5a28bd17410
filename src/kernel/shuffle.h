/* Moving 32-bit lanes between vectors. A quad is four neighbouring lanes. */
#ifndef WEFT_KERNEL_SHUFFLE_H
#define WEFT_KERNEL_SHUFFLE_H

#include "kernel/vector.h"

typedef struct two_vecs {
    vec low, high;
} two_vecs;

/* In each quad: a0 b0 a1 b1, and a2 b2 a3 b3. */
WEFT_INLINE two_vecs vec_zip(vec a, vec b)
{
#if defined(__AVX512F__)
    return (two_vecs){_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b)};
#elif defined(__AVX2__)
    return (two_vecs){_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)};
#else
    return (two_vecs){{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}};
#endif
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
    for (size_t i = 0; i < LANES; i += 4) {
        const two_vecs even = vec_zip(x[i], x[i + 2]), odd = vec_zip(x[i + 1], x[i + 3]);
        const two_vecs low = vec_zip(even.low, odd.low), high = vec_zip(even.high, odd.high);

        x[i] = low.low, x[i + 1] = low.high, x[i + 2] = high.low, x[i + 3] = high.high;
    }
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
