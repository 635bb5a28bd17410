#include "bench/values.h"

#include "simd/half.h"

#include <string.h>

/* The values repeat with a prime period, so that a shifted block is detected. */
enum { PERIOD = 1021 };

typedef struct period {
    char bytes[PERIOD * sizeof(uint64_t)];
} period;

bool bench_has_type(weft_dtype dtype)
{
    return dtype >= WEFT_INT8 && dtype <= WEFT_FLOAT64;
}

/* A small integer, which every type holds exactly. A sum is exact until its final rounding. */
static int64_t value_of(size_t rank, size_t index)
{
    return (int64_t)(weft_hash(rank, index % PERIOD) % 127);
}

static void encode(weft_dtype dtype, int64_t value, char *to)
{
    const size_t width = weft_dtype_size(dtype);
    const float single = (float)value;

    if (dtype == WEFT_FLOAT64)
        memcpy(to, &(double){single}, width);
    else if (dtype == WEFT_FLOAT32)
        memcpy(to, &single, width);
    else if (dtype == WEFT_BFLOAT16)
        memcpy(to, &(uint16_t){weft_to_bfloat16(single)}, width);
    else if (dtype == WEFT_FLOAT16)
        memcpy(to, &(uint16_t){weft_to_float16(single)}, width);
    else
        memcpy(to, &value, width); /* the low bytes, since sums of integers wrap */
}

static period period_of(weft_dtype dtype, bench_values values)
{
    period result;

    for (size_t i = 0; i < PERIOD; i++) {
        int64_t sum = values.ranks.count > 0 ? 0 : -1;
        for (size_t rank = 0; rank < values.ranks.count; rank++)
            sum += value_of(values.ranks.start + rank, values.offset + i);
        encode(dtype, sum, result.bytes + i * weft_dtype_size(dtype));
    }
    return result;
}

void bench_fill(weft_buffer buffer, bench_values values)
{
    const period each = period_of(buffer.dtype, values);
    const size_t width = weft_dtype_size(buffer.dtype);

    for (size_t at = 0; at < buffer.count; at += PERIOD)
        memcpy((char *)buffer.data + at * width, each.bytes,
               weft_min(PERIOD, buffer.count - at) * width);
}

int64_t bench_check(weft_buffer buffer, bench_values values)
{
    const period each = period_of(buffer.dtype, values);
    const size_t width = weft_dtype_size(buffer.dtype);
    int64_t wrong = 0;

    for (size_t at = 0; at < buffer.count; at += PERIOD) {
        const char *got = (const char *)buffer.data + at * width;
        const size_t bytes = weft_min(PERIOD, buffer.count - at) * width;
        if (memcmp(got, each.bytes, bytes) == 0)
            continue;
        for (size_t i = 0; i < bytes; i += width)
            wrong += memcmp(got + i, each.bytes + i, width) != 0;
    }
    return wrong;
}
