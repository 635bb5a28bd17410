/* 16-bit floats, without branches so that loops over them vectorise. */
#ifndef WEFT_SIMD_HALF_H
#define WEFT_SIMD_HALF_H

#include <math.h>
#include <stdint.h>
#include <string.h>

static inline uint32_t weft_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float weft_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float weft_from_bfloat16(uint16_t half)
{
    return weft_bits_float((uint32_t)half << 16);
}

/* Both conversions to 16 bits round to nearest, ties to even, and give one pattern for any NaN. */
static inline uint16_t weft_to_bfloat16(float value)
{
    const uint32_t bits = weft_float_bits(value);
    const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return (uint16_t)((isnan(value) ? 0x7fc00000 : rounded) >> 16);
}

static inline float weft_from_float16(uint16_t half)
{
    const int32_t magnitude = half & 0x7fff;
    const uint32_t bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    const uint32_t normal = ((uint32_t)magnitude << 13) + (bias << 23);
    const uint32_t subnormal = weft_float_bits((float)magnitude * 0x1p-24F);
    return weft_bits_float((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000U) << 16);
}

static inline uint16_t weft_to_float16(float value)
{
    const uint32_t bits = weft_float_bits(value);
    const int32_t magnitude = (int32_t)(bits & 0x7fffffff);
    const int32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    /* Floats from 0.5 to 1 are 2^-24 apart, like float16's subnormals, so the addition rounds. */
    const int32_t subnormal =
        (int32_t)(weft_float_bits(fabsf(value) + 0.5F) - weft_float_bits(0.5F));
    const int32_t finite = magnitude < (127 - 14) << 23 ? subnormal : normal;
    const uint32_t half = (uint32_t)(finite < 0x7c00 ? finite : 0x7c00) | ((bits >> 16) & 0x8000);
    return (uint16_t)(isnan(value) ? 0x7e00 : half);
}

#endif
