/* Small arithmetic: ranges, rounding and hashes. */
#ifndef WEFT_BASE_NUMBERS_H
#define WEFT_BASE_NUMBERS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { WEFT_CACHE_LINE = 64 };

#define WEFT_COUNT_OF(array) (sizeof(array) / sizeof *(array))

typedef struct weft_span {
    size_t start, count;
} weft_span;

static inline size_t weft_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t weft_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t weft_divide_up(size_t value, size_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline size_t weft_round_up(size_t value, size_t multiple)
{
    return weft_divide_up(value, multiple) * multiple;
}

/* Part `index` of `parts` consecutive parts, whose sizes differ by at most one. */
static inline weft_span weft_span_part(weft_span whole, size_t index, size_t parts)
{
    const size_t each = whole.count / parts, longer = whole.count % parts;
    return (weft_span){whole.start + index * each + weft_min(index, longer),
                       each + (index < longer)};
}

/* At most `most` items of `whole`, after its first `skip`. */
static inline weft_span weft_span_window(weft_span whole, size_t skip, size_t most)
{
    skip = weft_min(skip, whole.count);
    return (weft_span){whole.start + skip, weft_min(most, whole.count - skip)};
}

/* The intersection; {0, 0} if it is empty. */
static inline weft_span weft_span_overlap(weft_span a, weft_span b)
{
    const size_t start = weft_max(a.start, b.start);
    const size_t end = weft_min(a.start + a.count, b.start + b.count);
    return start < end ? (weft_span){start, end - start} : (weft_span){0, 0};
}

/* The shortest span that holds both. */
static inline weft_span weft_span_hull(weft_span a, weft_span b)
{
    if (a.count == 0 || b.count == 0)
        return a.count == 0 ? b : a;
    const size_t start = weft_min(a.start, b.start);
    return (weft_span){start, weft_max(a.start + a.count, b.start + b.count) - start};
}

static inline int64_t weft_bits_of(double value)
{
    int64_t bits;

    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Folds `value` into `hash` with SplitMix64's finaliser. The hash is not cryptographic. */
static inline uint64_t weft_hash(uint64_t hash, uint64_t value)
{
    uint64_t x = hash * 0x9e3779b97f4a7c15U + value + 1;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

static inline uint64_t weft_hash_text(uint64_t hash, const char *text)
{
    for (; *text; text++)
        hash = weft_hash(hash, (unsigned char)*text);
    return weft_hash(hash, 0);
}

#endif
