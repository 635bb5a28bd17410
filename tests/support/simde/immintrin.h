/* Stands in for the compiler's header, so that an x86 instruction set's own kernel source runs on
 * any CPU. The build includes it first, and defines EMULATE_AVX2 and the like. */
#ifndef WEFT_SUPPORT_SIMDE_IMMINTRIN_H
#define WEFT_SUPPORT_SIMDE_IMMINTRIN_H

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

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

/* The rest is what SIMDe 0.7.4 lacks, made of its 256-bit functions. */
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
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
