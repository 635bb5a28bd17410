#include "support/reference.h"

#include "support/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

__extension__ typedef __int128 wide;

uint64_t reference_load(weft_dtype dtype, const void *array, size_t index)
{
    switch (weft_dtype_size(dtype)) {
    case 1:
        return ((const uint8_t *)array)[index];
    case 2:
        return ((const uint16_t *)array)[index];
    case 4:
        return ((const uint32_t *)array)[index];
    default:
        return ((const uint64_t *)array)[index];
    }
}

void reference_store(weft_dtype dtype, void *array, size_t index, uint64_t bits)
{
    const size_t size = weft_dtype_size(dtype);

    if (size == 4) /* most tests' type, which a constant size makes quick */
        memcpy((char *)array + index * 4, &bits, 4);
    else
        memcpy((char *)array + index * size, &bits, size);
}

static int fraction_bits(weft_dtype dtype)
{
    return dtype == WEFT_FLOAT16 ? 10 : 7;
}

static double decode_half(int fraction, uint64_t bits)
{
    const int top = (1 << (15 - fraction)) - 1, exponent = (int)(bits >> fraction) & top;
    const int digits = (int)bits & ((1 << fraction) - 1);
    double size = ldexp(digits + (exponent > 0 ? 1 << fraction : 0),
                        (exponent > 0 ? exponent : 1) - top / 2 - fraction);

    if (exponent == top)
        size = digits != 0 ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

static uint64_t encode_half(int fraction, double value)
{
    const int top = (1 << (15 - fraction)) - 1, least = 1 - top / 2;
    const uint64_t infinity = (uint64_t)top << fraction, sign = signbit(value) ? 0x8000 : 0;

    if (isnan(value))
        return infinity | 1U << (fraction - 1);
    if (isinf(value))
        return sign | infinity;
    const int exponent = value == 0 || ilogb(value) < least ? least : ilogb(value);
    const uint64_t digits = (uint64_t)nearbyint(ldexp(fabs(value), fraction - exponent));
    const uint64_t bits = ((uint64_t)(exponent - least) << fraction) + digits;
    return sign | (bits < infinity ? bits : infinity);
}

typedef union number {
    uint64_t bits;
    uint32_t low_bits;
    float single;
    double full;
} number;

double reference_decode(weft_dtype dtype, uint64_t bits)
{
    if (dtype < WEFT_FLOAT32)
        return decode_half(fraction_bits(dtype), bits);
    return dtype == WEFT_FLOAT32 ? (number){.bits = bits}.single : (number){.bits = bits}.full;
}

uint64_t reference_encode(weft_dtype dtype, double value)
{
    if (dtype < WEFT_FLOAT32)
        return encode_half(fraction_bits(dtype), value);
    value = isnan(value) ? NAN : value;
    return dtype == WEFT_FLOAT32 ? (number){.single = (float)value}.low_bits
                                 : (number){.full = value}.bits;
}

uint64_t reference_element(weft_dtype dtype, uint64_t random)
{
    if (dtype >= WEFT_FLOAT16)
        return reference_encode(dtype, (double)(int64_t)random * 0x1p-64 * (1 << (random & 3)));
    return dtype == WEFT_BOOL ? random >> 63 : random >> (64 - 8 * weft_dtype_size(dtype));
}

bool reference_allows(weft_dtype dtype, weft_op op)
{
    return dtype != WEFT_BYTES && !(dtype == WEFT_BOOL && op == WEFT_AVG) &&
           !(dtype >= WEFT_FLOAT16 && op >= WEFT_BIT_AND);
}

static double combine_floats(weft_dtype dtype, weft_op op, double a, double b)
{
    double result = op == WEFT_PRODUCT ? a * b : a + b;

    if (isnan(a) || isnan(b))
        return NAN;
    if (op == WEFT_MIN || op == WEFT_MAX)
        result = (op == WEFT_MIN ? b < a : b > a) ? b : a;
    /* Rounding a double's sum, product or quotient of floats gives what float arithmetic does. */
    return dtype == WEFT_FLOAT64 ? result : (float)result;
}

/* Without `hosts` all inputs lie on one. */
static uint64_t reduce_floats(weft_dtype dtype, weft_op op, const uint64_t *inputs,
                              const int *hosts, size_t count)
{
    double result = 0;

    for (size_t host = 0, used = 0; used < count; host++) {
        const size_t before = used;
        double partial = 0;
        for (size_t i = 0; i < count; i++) {
            if (hosts && hosts[i] != (int)host)
                continue;
            const double input = reference_decode(dtype, inputs[i]);
            partial = used++ == before ? input : combine_floats(dtype, op, partial, input);
        }
        result = host == 0 ? partial : combine_floats(dtype, op, result, partial);
    }
    result = op == WEFT_AVG ? result / (double)count : result;
    return reference_encode(dtype, dtype == WEFT_FLOAT64 ? result : (float)result);
}

static wide combine_integers(weft_op op, wide a, wide b)
{
    switch (op) {
    case WEFT_PRODUCT:
        __builtin_mul_overflow(a, b, &a); /* wraps, and only the low bits count */
        return a;
    case WEFT_MIN:
        return a < b ? a : b;
    case WEFT_MAX:
        return a > b ? a : b;
    case WEFT_BIT_AND:
        return a & b;
    case WEFT_BIT_OR:
        return a | b;
    case WEFT_BIT_XOR:
        return a ^ b;
    default:
        return a + b;
    }
}

uint64_t reference_reduce(weft_dtype dtype, weft_op op, const uint64_t *inputs, size_t count)
{
    if (count < 2)
        return inputs[0];
    if (dtype >= WEFT_FLOAT16)
        return reduce_floats(dtype, op, inputs, NULL, count);

    const wide range = (wide)1 << 8 * weft_dtype_size(dtype);
    const bool is_signed = weft_dtype_name(dtype)[0] == 'i';
    wide result = 0;
    for (size_t i = 0; i < count; i++) {
        const wide input = is_signed && inputs[i] >= range / 2 ? inputs[i] - range : inputs[i];
        result = i == 0 ? input : combine_integers(op, result, input);
    }
    result = op == WEFT_AVG ? result / (wide)count : result;
    return dtype == WEFT_BOOL ? result != 0 : (uint64_t)(result & (range - 1));
}

uint64_t reference_reduce_by_host(weft_dtype dtype, weft_op op, const uint64_t *inputs,
                                  const int *hosts, size_t count)
{
    return dtype >= WEFT_FLOAT16 && count > 1 ? reduce_floats(dtype, op, inputs, hosts, count)
                                              : reference_reduce(dtype, op, inputs, count);
}

static double dot(const float *a, const float *b, size_t size)
{
    double sum = 0;
    for (size_t d = 0; d < size; d++)
        sum += (double)a[d] * b[d];
    return sum;
}

static uint32_t dropout_word(const reference_head *head, uint32_t which, size_t position)
{
    const uint64_t inputs[] = {head->seed % (1ULL << 32), head->seed >> 32, head->row, head->index,
                               position};
    uint32_t x = which * 0x9e3779b9U;

    for (size_t i = 0; i < WEFT_COUNT_OF(inputs); i++) {
        x ^= (uint32_t)inputs[i];
        x ^= x >> 16;
        x *= 0x85ebca6bU;
        x ^= x >> 13;
        x *= 0xc2b2ae35U;
        x ^= x >> 16;
    }
    return x;
}

/* What dropout multiplies a weight by, as the manual specifies it. */
static double dropout_factor(const reference_head *head, size_t query, size_t key)
{
    if (head->dropout == 0)
        return 1;
    const uint32_t random = (dropout_word(head, 1, query) ^ dropout_word(head, 3, key)) *
                            (dropout_word(head, 2, query) | 1);
    return (random ^ 0x80000000U) >= floor(head->dropout * 0x1p32) ? 1 / (1 - head->dropout) : 0;
}

typedef struct weight {
    double value, cap_derivative, dropout_factor, grad;
} weight;

static void attend(const reference_head *head, size_t query)
{
    const size_t size = head->size, value_size = head->value_size ? head->value_size : size;
    const size_t first = (size_t)head->first[query], end = (size_t)head->end[query];
    const float *q = head->q + query * size, *grad_out = head->grad_out + query * value_size;
    double *out = head->out + query * value_size, *grad_q = head->grad_q + query * size;
    weight *weights = test_alloc(end * sizeof *weights);
    double max = head->sink ? *head->sink : -INFINITY, delta = 0;

    memset(out, 0, value_size * sizeof *out);
    memset(grad_q, 0, size * sizeof *grad_q);
    for (size_t key = first; key < end; key++) {
        const double score = head->scale * dot(q, head->k + key * size, size), cap = head->softcap;
        const double factor = dropout_factor(head, query, key);

        weights[key] = (weight){(cap > 0 ? cap * tanh(score / cap) : score) -
                                    head->slope * fabs((double)query - (double)key),
                                cap > 0 ? pow(cosh(score / cap), -2) : 1, factor,
                                factor * dot(grad_out, head->v + key * value_size, value_size)};
        max = fmax(max, weights[key].value);
    }
    const double of_sink = head->sink ? exp(*head->sink - max) : 0;
    double sum = of_sink;

    for (size_t key = first; key < end; key++)
        sum += weights[key].value = exp(weights[key].value - max);
    for (size_t key = first; key < end; key++)
        delta += (weights[key].value /= sum) * weights[key].grad;
    if (head->grad_sink)
        *head->grad_sink -= of_sink / sum * delta;
    for (size_t key = first; key < end; key++) {
        const weight w = weights[key];
        const double grad_score = head->scale * w.cap_derivative * w.value * (w.grad - delta);

        for (size_t d = 0; d < size; d++) {
            grad_q[d] += grad_score * head->k[key * size + d];
            head->grad_k[key * size + d] += grad_score * q[d];
        }
        for (size_t d = 0; d < value_size; d++) {
            out[d] += w.value * w.dropout_factor * head->v[key * value_size + d];
            head->grad_v[key * value_size + d] += w.value * w.dropout_factor * grad_out[d];
        }
    }
    free(weights);
}

void reference_attention(const reference_head *head)
{
    for (size_t query = 0; query < head->queries; query++)
        attend(head, query);
}

bool reference_row_matches(const float *got, const double *want, size_t size)
{
    double largest = 1;

    for (size_t d = 0; d < size; d++)
        largest = fmax(largest, fabs(want[d]));
    for (size_t d = 0; d < size; d++)
        if (!(fabs(got[d] - want[d]) <= 2e-6 * largest + 1e-5 * fabs(want[d])))
            return false;
    return true;
}
