#include "reduction.h"

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef union number {
    uint64_t bits;
    float single;
    double wide;
} number;

static int fraction_bits(number_type type)
{
    return type.format == AS_BFLOAT ? 7 : 10;
}

/* Of a 16-bit type. Greater magnitudes are NaN. */
static uint64_t infinity_bits(number_type type)
{
    return 0x8000 - (1U << fraction_bits(type));
}

static double decode(number_type type, uint64_t bits)
{
    if (type.width > 2)
        return type.width == 4 ? (number){bits}.single : (number){bits}.wide;
    const int fraction = fraction_bits(type), bias = (1 << (14 - fraction)) - 1;
    const uint64_t magnitude = bits & 0x7fff;
    const int exponent = (int)magnitude >> fraction;
    const uint64_t digits = (bits & ((1U << fraction) - 1)) | (exponent > 0 ? 1U << fraction : 0);
    const double sign = bits >> 15 ? -1 : 1;

    if (magnitude >= infinity_bits(type))
        return magnitude == infinity_bits(type) ? sign * INFINITY : NAN;
    return ldexp(sign * (double)digits, (exponent > 0 ? exponent : 1) - bias - fraction);
}

static uint64_t encode_magnitude(number_type type, double value)
{
    if (!isfinite(value))
        return isnan(value) ? 0x7fff : infinity_bits(type);
    const int fraction = fraction_bits(type), least = 2 - (1 << (14 - fraction));
    const int exponent = value != 0 && ilogb(value) > least ? ilogb(value) : least;
    const uint64_t bits = ((uint64_t)(exponent - least) << fraction) +
                          (uint64_t)rint(ldexp(value, fraction - exponent));

    return bits < infinity_bits(type) ? bits : infinity_bits(type);
}

static uint64_t encode(number_type type, double value)
{
    number result = {0};

    if (type.width == 2)
        return (signbit(value) ? 0x8000 : 0) + encode_magnitude(type, fabs(value));
    if (type.width == 4)
        result.single = (float)value;
    else
        result.wide = value;
    return result.bits;
}

static uint64_t combine_floats(const reduction *job, uint64_t left, uint64_t right)
{
    const double a = decode(job->type, left), b = decode(job->type, right);

    if (job->op == MINIMUM || job->op == MAXIMUM)
        return encode(job->type, job->op == MINIMUM ? fmin(a, b) : fmax(a, b));
    return encode(job->type, job->op == PRODUCT ? a * b : a + b);
}

static int64_t widen(number_type type, uint64_t bits)
{
    const size_t unused = 64 - 8 * type.width;
    return (int64_t)(bits << unused) >> unused;
}

static uint64_t combine_integers(const reduction *job, uint64_t a, uint64_t b)
{
    const number_type type = job->type;
    const bool less = type.format == AS_SIGNED ? widen(type, a) < widen(type, b) : a < b;

    if (job->op == MINIMUM || job->op == MAXIMUM)
        return less == (job->op == MINIMUM) ? a : b;
    return (job->op == PRODUCT ? a * b : a + b) & UINT64_MAX >> (64 - 8 * type.width);
}

static uint64_t divide(const reduction *job, uint64_t sum)
{
    if (job->type.format >= AS_FLOAT)
        return encode(job->type, decode(job->type, sum) / job->ranks);
    return job->type.format == AS_SIGNED ? (uint64_t)(widen(job->type, sum) / job->ranks)
                                         : sum / (uint64_t)job->ranks;
}

void run_reduction(const reduction *job, size_t count)
{
    const size_t width = job->type.width;

    for (size_t i = 0; i < count; i++) {
        uint64_t result = 0;
        for (int rank = job->ranks - 1; rank >= 0; rank--) {
            uint64_t input = 0;
            memcpy(&input, job->inputs + ((size_t)rank * job->count + i) * width, width);
            result = rank == job->ranks - 1         ? input
                     : job->type.format >= AS_FLOAT ? combine_floats(job, result, input)
                                                    : combine_integers(job, result, input);
        }
        result = job->op == AVERAGE ? divide(job, result) : result;
        memcpy(job->dst + i * width, &result, width);
    }
}
