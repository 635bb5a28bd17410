/* The softmax's exponential. */
#ifndef WEFT_KERNEL_EXP2_H
#define WEFT_KERNEL_EXP2_H

#include "kernel/product.h"

enum {
    EXP2_MOST_VECTORS = 2 * PANEL_VECTORS,
    /* Lower powers give 0, because subnormal weights would slow the products that follow. */
    EXP2_LEAST_POWER = -100,
};

/* split_power leaves the fraction of x * factor in `x`, and returns the rest in the form that
 * scale_by_power takes. The polynomials are minimax fits of 2^fraction that are exact at 0. */
#if defined(__AVX512F__)
/* On [0, 1]. */
static const float exp2_fine[] = {0.00186714169F, 0.00901700556F, 0.0557999313F,
                                  0.240164444F,   0.693151295F,   1};
static const float exp2_coarse[] = {0.0770677254F, 0.22764425F, 0.695116937F, 1};

WEFT_INLINE vec split_power(vec *x, float factor)
{
    const vec power = *x * factor;

    *x = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF);
    return power;
}

/* The instruction rounds the power down. */
WEFT_INLINE vec scale_by_power(vec value, vec power)
{
    return _mm512_maskz_scalef_ps(
        _mm512_cmp_ps_mask(power, vec_splat(EXP2_LEAST_POWER), _CMP_NLT_UQ), value, power);
}
#else
/* On [-1/2, 1/2]. */
static const float exp2_fine[] = {0.00132647272F, 0.00967151269F, 0.0555073374F,
                                  0.240222421F,   0.693146978F,   1};
static const float exp2_coarse[] = {0.0550089F, 0.2422110F, 0.6932829F, 1};

/* Adding 1.5 * 2^23 rounds the power and leaves it, with the exponent's bias, in the low bits. */
#define EXP2_SHIFTER (0x1.8p23F + 127)

WEFT_INLINE vec split_power(vec *x, float factor)
{
    const vec shifted = *x * factor + EXP2_SHIFTER;

    *x = *x * factor - (shifted - EXP2_SHIFTER);
    return vec_min(vec_splat(EXP2_SHIFTER + 128), shifted);
}

WEFT_INLINE vec scale_by_power(vec value, vec shifted)
{
    const vec scaled = value * (vec)((ivec)shifted << 23);
    return (vec)((ivec)scaled & ~(shifted < EXP2_SHIFTER + EXP2_LEAST_POWER));
}
#endif

/* Turns each x into 2^(x * factor). NaN stays NaN, and an overflow is not finite. The relative
 * error is 2e-7, or 1e-4 if `coarse`, which is for weights that are then rounded to bfloat16. The
 * vectors advance together, because one alone would wait for each step's latency. */
WEFT_INLINE void exp2_each(vec *x, size_t count, float factor, bool coarse)
{
    const float *terms = coarse ? exp2_coarse : exp2_fine;
    const size_t term_count = coarse ? WEFT_COUNT_OF(exp2_coarse) : WEFT_COUNT_OF(exp2_fine);
    vec power[EXP2_MOST_VECTORS], fit[EXP2_MOST_VECTORS];

#pragma GCC unroll 6
    for (size_t i = 0; i < count; i++) {
        power[i] = split_power(&x[i], factor);
        fit[i] = vec_splat(terms[0]);
    }
#pragma GCC unroll 5
    for (size_t term = 1; term < term_count; term++)
#pragma GCC unroll 6
        for (size_t i = 0; i < count; i++)
            fit[i] = fit[i] * x[i] + terms[term];
#pragma GCC unroll 6
    for (size_t i = 0; i < count; i++)
        x[i] = scale_by_power(fit[i], power[i]);
}

WEFT_INLINE vec vec_exp(vec x)
{
    exp2_each(&x, 1, (float)M_LOG2E, false);
    return x;
}

#endif
