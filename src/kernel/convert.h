/* Between float32 and the types that attention and products take: float32, bfloat16 and float16. */
#ifndef WEFT_KERNEL_CONVERT_H
#define WEFT_KERNEL_CONVERT_H

#include "kernel/half.h"
#include "kernel/vector.h"

enum { F16C_LANES = 8 };

WEFT_INLINE void weft_widen(weft_dtype dtype, float *restrict to, const void *restrict from,
                            size_t count)
{
    const uint16_t *halves = from;
    size_t i = 0;

    if (dtype == WEFT_FLOAT32) {
        memcpy(to, from, count * sizeof *to);
    } else if (dtype == WEFT_BFLOAT16) {
        for (; i < count; i++)
            to[i] = weft_from_bfloat16(halves[i]);
    } else {
#if defined(__F16C__)
        for (; i + F16C_LANES <= count; i += F16C_LANES)
            _mm256_storeu_ps(to + i,
                             _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)(halves + i))));
#endif
        for (; i < count; i++)
            to[i] = weft_from_float16(halves[i]);
    }
}

/* Rounds as half.h does, on every instruction set: to nearest even, with one pattern for NaN. */
WEFT_INLINE void weft_narrow(weft_dtype dtype, void *restrict to, const float *restrict from,
                             size_t count)
{
    uint16_t *halves = to;
    size_t i = 0;

    if (dtype == WEFT_FLOAT32) {
        memcpy(to, from, count * sizeof *from);
    } else if (dtype == WEFT_BFLOAT16) {
        for (; i < count; i++)
            halves[i] = weft_to_bfloat16(from[i]);
    } else {
#if defined(__F16C__)
        for (; i + F16C_LANES <= count; i += F16C_LANES) {
            const __m256 any = _mm256_loadu_ps(from + i);
            const __m256 one_nan =
                _mm256_blendv_ps(any, _mm256_set1_ps(NAN), _mm256_cmp_ps(any, any, _CMP_UNORD_Q));
            _mm_storeu_si128((__m128i_u *)(halves + i),
                             _mm256_cvtps_ph(one_nan, _MM_FROUND_TO_NEAREST_INT));
        }
#endif
        for (; i < count; i++)
            halves[i] = weft_to_float16(from[i]);
    }
}

#endif
