/* Conversions between float32 and the compute types: float32, bfloat16 and float16. */
#ifndef WEFT_SIMD_CONVERT_H
#define WEFT_SIMD_CONVERT_H

#include "simd/half.h"
#include "simd/vector.h"

#include <weft/buffer.h>

#include <math.h>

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

/* Loads LANES elements into a register. */
WEFT_INLINE vec vec_widen(weft_dtype dtype, const void *from)
{
    if (dtype == WEFT_FLOAT32)
        return vec_load(from);
#if defined(__AVX512F__)
    const __m256i halves = _mm256_loadu_si256(from);
    return dtype == WEFT_FLOAT16 ? (vec)_mm512_cvtph_ps(halves)
                                 : (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
#elif defined(__AVX2__)
    const __m128i halves = _mm_loadu_si128(from);
    return dtype == WEFT_FLOAT16 ? (vec)_mm256_cvtph_ps(halves)
                                 : (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
#else
    float floats[LANES];
    weft_widen(dtype, floats, from, LANES);
    return vec_load(floats);
#endif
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

/* Stores LANES elements from a register. Even float32 gets one pattern for NaN. */
WEFT_INLINE void vec_narrow(weft_dtype dtype, void *to, vec value)
{
    typedef uint16_t halves __attribute__((vector_size(LANES * sizeof(uint16_t))));
    /* NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself */
    const vec one_nan = vec_select(value == value, value, vec_splat(NAN));

    if (dtype == WEFT_FLOAT32) {
        vec_store(to, one_nan);
    } else if (dtype == WEFT_BFLOAT16) {
        const uvec bits = (uvec)one_nan;
        const halves rounded =
            __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
        memcpy(to, &rounded, sizeof rounded);
    } else {
#if defined(__AVX512F__)
        _mm256_storeu_si256(to, _mm512_cvtps_ph(one_nan, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
        _mm_storeu_si128(to, _mm256_cvtps_ph(one_nan, _MM_FROUND_TO_NEAREST_INT));
#else
        for (size_t i = 0; i < LANES; i++)
            ((uint16_t *)to)[i] = weft_to_float16(one_nan[i]);
#endif
    }
}

#endif
