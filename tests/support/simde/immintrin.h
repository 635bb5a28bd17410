/* Stands in for the compiler's header, so that an x86 instruction set's own kernel source runs on
 * any CPU. The build includes it first, and defines EMULATE_AVX2 and the like. */
#ifndef WEFT_SUPPORT_SIMDE_IMMINTRIN_H
#define WEFT_SUPPORT_SIMDE_IMMINTRIN_H

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <math.h>
#include <string.h>

/* Only now, or SIMDe would use these instructions itself. */
/* NOLINTBEGIN(bugprone-reserved-identifier) */
#define __AVX2__ 1
#define __F16C__ 1
#define __FMA__ 1
#if defined(EMULATE_AVX512) || defined(EMULATE_AVX512_BF16)
#define __AVX512F__ 1
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#define __AVX512VL__ 1
#endif
#if defined(EMULATE_AVX512_BF16)
#define __AVX512BF16__ 1
#endif

/* The rest is what SIMDe 0.7.4 lacks, made of its other functions. */
#define __m128i_u simde__m128i
#define __m256i_u simde__m256i

#ifndef _mm512_cvtph_ps
static inline simde__m512 _mm512_cvtph_ps(simde__m256i halves)
{
    simde__m128i from[2];
    simde__m512 result;

    memcpy(from, &halves, sizeof from);
    const simde__m256 to[] = {simde_mm256_cvtph_ps(from[0]), simde_mm256_cvtph_ps(from[1])};
    memcpy(&result, to, sizeof result);
    return result;
}
#endif

#ifndef _mm512_cvtps_ph
static inline simde__m256i _mm512_cvtps_ph(simde__m512 floats, int rounding)
{
    simde__m256 from[2];

    memcpy(from, &floats, sizeof from);
    return simde_mm256_set_m128i(simde_mm256_cvtps_ph(from[1], rounding),
                                 simde_mm256_cvtps_ph(from[0], rounding));
}
#endif

#ifndef _mm512_cvtepu16_epi32
static inline simde__m512i _mm512_cvtepu16_epi32(simde__m256i halves)
{
    simde__m128i from[2];
    simde__m512i result;

    memcpy(from, &halves, sizeof from);
    const simde__m256i to[] = {simde_mm256_cvtepu16_epi32(from[0]),
                               simde_mm256_cvtepu16_epi32(from[1])};
    memcpy(&result, to, sizeof result);
    return result;
}
#endif

#ifndef _mm512_reduce_ps
/* Only for rounding down, and no bits of the fraction. An infinity gives 0. */
static inline simde__m512 _mm512_reduce_ps(simde__m512 floats, int rounding)
{
    float lanes[16];

    memcpy(lanes, &floats, sizeof lanes);
    for (size_t i = 0; i < 16; i++)
        lanes[i] = rounding != SIMDE_MM_FROUND_TO_NEG_INF ? NAN
                   : isinf(lanes[i])                      ? 0
                                                          : lanes[i] - floorf(lanes[i]);
    return simde_mm512_loadu_ps(lanes);
}
#endif

#ifndef _mm512_cvtneps_pbh
/* Rounds to nearest even. NaN stays NaN, and subnormal numbers give 0. */
static inline simde__m256i _mm512_cvtneps_pbh(simde__m512 floats)
{
    uint32_t bits[16];
    uint16_t halves[16];

    memcpy(bits, &floats, sizeof bits);
    for (size_t i = 0; i < 16; i++) {
        const uint32_t magnitude = bits[i] & 0x7fffffff;
        const uint32_t rounded = magnitude > 0x7f800000 ? bits[i] | 0x400000
                                 : magnitude < 0x800000 ? bits[i] - magnitude
                                                        : bits[i] + 0x7fff + (bits[i] >> 16 & 1);
        halves[i] = (uint16_t)(rounded >> 16);
    }
    return simde_mm256_loadu_si256(halves);
}
#endif
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
