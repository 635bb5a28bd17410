/* Sums and averages of 16-bit floats, a vector at a time. They give the bits of the plain loops in
 * reduce_type.h, in which a compiler spends more on moving halves between lanes than on adding. */
#ifndef WEFT_SIMD_SUM_HALVES_H
#define WEFT_SIMD_SUM_HALVES_H

#include "simd/half.h"
#include "simd/vector.h"

#include <weft/buffer.h>

/* The floats of one vector of halves, in whatever order widening leaves them. */
typedef struct widened {
    vec first, second;
} widened;

enum { HALVES = 2 * LANES };

WEFT_INLINE vec one_nan(vec value)
{
    /* NOLINTNEXTLINE(misc-redundant-expression): NaN alone differs from itself */
    const ivec is_nan = value != value;
    return vec_select(is_nan, vec_splat(NAN), value);
}

/* A 32-bit lane holds two halves, and each becomes a float where it is. */
WEFT_INLINE widened widen_bfloat16(const uint16_t *from)
{
    uvec pairs;

    memcpy(&pairs, from, sizeof pairs);
    return (widened){(vec)(pairs << 16), (vec)(pairs & 0xffff0000)};
}

WEFT_INLINE uvec round_to_upper_half(vec value)
{
    const uvec bits = (uvec)one_nan(value);
    return bits + 0x7fff + ((bits >> 16) & 1);
}

WEFT_INLINE void narrow_bfloat16(uint16_t *to, widened value)
{
    const uvec pairs =
        round_to_upper_half(value.first) >> 16 | (round_to_upper_half(value.second) & 0xffff0000);
    memcpy(to, &pairs, sizeof pairs);
}

#if defined(__F16C__)
enum { CONVERTS_FLOAT16 = true };

WEFT_INLINE vec load_float16(const uint16_t *from)
{
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)from));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)from));
#endif
}

WEFT_INLINE void store_float16(uint16_t *to, vec value)
{
#if defined(__AVX512F__)
    _mm256_storeu_si256((__m256i_u *)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
    _mm_storeu_si128((__m128i_u *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#endif
}
#else
enum { CONVERTS_FLOAT16 = false };
#endif

WEFT_INLINE widened widen_halves(weft_dtype dtype, const uint16_t *from)
{
#if defined(__F16C__)
    if (dtype == WEFT_FLOAT16)
        return (widened){load_float16(from), load_float16(from + LANES)};
#endif
    (void)dtype;
    return widen_bfloat16(from);
}

WEFT_INLINE void narrow_halves(weft_dtype dtype, uint16_t *to, widened value)
{
#if defined(__F16C__)
    if (dtype == WEFT_FLOAT16) {
        store_float16(to, one_nan(value.first));
        store_float16(to + LANES, one_nan(value.second));
        return;
    }
#endif
    (void)dtype;
    narrow_bfloat16(to, value);
}

WEFT_INLINE size_t fold_halves(weft_dtype dtype, weft_op op, uint16_t *dst,
                               const void *const *inputs, size_t input_count, size_t count)
{
    const uint16_t *first = inputs[0], *second = inputs[1];
    size_t done = 0;

    for (; done + HALVES <= count; done += HALVES) {
        widened sum = widen_halves(dtype, first + done);
        for (size_t t = 1; t < input_count; t++) {
            const uint16_t *input = t == 1 ? second : inputs[t];
            const widened more = widen_halves(dtype, input + done);
            sum = (widened){sum.first + more.first, sum.second + more.second};
        }
        if (op == WEFT_AVG)
            sum = (widened){sum.first / (float)input_count, sum.second / (float)input_count};
        narrow_halves(dtype, dst + done, sum);
    }
    return done;
}

/* Returns the number of elements done: all whole vectors, or 0 if there is no fast path. */
WEFT_INLINE size_t sum_halves(weft_dtype dtype, weft_op op, uint16_t *dst,
                              const void *const *inputs, size_t input_count, size_t count)
{
    if ((op != WEFT_SUM && op != WEFT_AVG) || (dtype == WEFT_FLOAT16 && !CONVERTS_FLOAT16))
        return 0;
    /* Two inputs get a loop of their own. */
    return input_count == 2 ? fold_halves(dtype, op, dst, inputs, 2, count)
                            : fold_halves(dtype, op, dst, inputs, input_count, count);
}

#endif
