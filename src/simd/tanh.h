/* The tanh of a soft cap. */
#ifndef WEFT_SIMD_TANH_H
#define WEFT_SIMD_TANH_H

#include "base/numbers.h"
#include "simd/vector.h"

/* tanh(x) is x P(x^2) / Q(x^2), a minimax fit with a relative error of 3e-7 in float32. The form
 * 1 - 2 / (e^2x + 1) would cancel near 0, and a large cap would multiply that error. */
static const float tanh_p[] = {1.34198306e-8F, 2.06612694e-5F, 0.00349899638F, 0.133839801F, 1};
static const float tanh_q[] = {7.80473272e-7F, 0.000329103903F, 0.0258902069F, 0.46717301F, 1};

#define TANH_SATURATES 9.0F

/* NaN stays NaN. */
WEFT_INLINE vec vec_tanh(vec x)
{
    x = vec_max(vec_splat(-TANH_SATURATES), vec_min(vec_splat(TANH_SATURATES), x));
    const vec square = x * x;
    vec p = vec_splat(tanh_p[0]), q = vec_splat(tanh_q[0]);

#pragma GCC unroll 4
    for (size_t term = 1; term < WEFT_COUNT_OF(tanh_p); term++) {
        p = p * square + tanh_p[term];
        q = q * square + tanh_q[term];
    }
    return x * p / q;
}

#endif
