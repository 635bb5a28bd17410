#include "coll/hier/partial.h"

#include <string.h>

enum { BLOCK = 512 }; /* elements that are finished at once, on the stack */

__extension__ typedef __int128 int128;

static bool is_half(weft_dtype dtype)
{
    return dtype == WEFT_FLOAT16 || dtype == WEFT_BFLOAT16;
}

weft_partial weft_partial_of(const weft_hier_group *hier, const weft_call *call)
{
    weft_partial form = {
        hier->local_group->kernels, call, hier->size, call->dtype, call->op, .components = 1};

    /* With one rank a host, the ordinary kernel sees all inputs at once. */
    if (weft_shape_of(call)->reduces && !hier->is_flat) {
        form.op = call->op == WEFT_AVG ? WEFT_SUM : call->op;
        if (is_half(call->dtype) && (form.op == WEFT_SUM || form.op == WEFT_PRODUCT))
            form.dtype = WEFT_FLOAT32;
        /* An average of integers needs the exact sum, so the high and low halves are summed
         * separately. */
        if (call->op == WEFT_AVG && call->dtype < WEFT_FLOAT16) {
            form.dtype = WEFT_INT64;
            form.components = 2;
        }
    }
    form.width = form.components * weft_dtype_size(form.dtype);
    form.is_plain = form.width == weft_dtype_size(call->dtype);
    return form;
}

static int128 load_integer(weft_dtype dtype, const char *from)
{
    const size_t width = weft_dtype_size(dtype);
    const bool is_signed =
        dtype == WEFT_INT8 || dtype == WEFT_INT16 || dtype == WEFT_INT32 || dtype == WEFT_INT64;
    uint64_t bits = 0;

    memcpy(&bits, from, width);
    return is_signed && bits >> (8 * width - 1) ? bits - ((int128)1 << 8 * width) : bits;
}

void weft_partial_make(const weft_partial *form, void *to, const void *from, size_t count)
{
    const weft_dtype dtype = form->call->dtype;
    int64_t *halves = to;

    if (count == 0)
        return;
    if (form->is_plain)
        memcpy(to, from, count * form->width);
    else if (is_half(dtype))
        form->kernels->widen(dtype, to, from, count);
    for (size_t i = 0; form->components == 2 && i < count; i++) {
        const int128 value = load_integer(dtype, (const char *)from + i * weft_dtype_size(dtype));
        halves[2 * i] = (int64_t)(value & UINT32_MAX);
        halves[2 * i + 1] = (int64_t)(value >> 32);
    }
}

typedef union sums {
    float singles[BLOCK];
    double doubles[BLOCK];
    int64_t halves[2 * BLOCK];
} sums;

static void write_result(const weft_partial *form, char *dst, sums *total, size_t count)
{
    const weft_dtype dtype = form->call->dtype;
    const size_t width = weft_dtype_size(dtype);

    if (form->components == 2) {
        for (size_t i = 0; i < count; i++) {
            const int128 sum = total->halves[2 * i + 1] * ((int128)1 << 32) + total->halves[2 * i];
            memcpy(dst + i * width, &(uint64_t){(uint64_t)(sum / form->ranks)}, width);
        }
    } else if (dtype == WEFT_FLOAT64) {
        for (size_t i = 0; i < count; i++)
            ((double *)dst)[i] = total->doubles[i] / form->ranks;
    } else {
        for (size_t i = 0; form->call->op == WEFT_AVG && i < count; i++)
            total->singles[i] /= (float)form->ranks;
        form->kernels->narrow(dtype, dst, total->singles, count);
    }
}

void weft_partial_finish(const weft_partial *form, char *dst, const void **inputs,
                         size_t input_count, size_t count)
{
    const size_t width = weft_dtype_size(form->call->dtype);
    sums total;

    if (form->is_plain && form->op == form->call->op) {
        if (count > 0)
            form->kernels->reduce(form->dtype, form->op, dst, inputs, input_count, count);
        return;
    }
    for (size_t start = 0; start < count; start += BLOCK) {
        const size_t length = weft_min(BLOCK, count - start);
        form->kernels->reduce(form->dtype, form->op, &total, inputs, input_count,
                              length * form->components);
        write_result(form, dst + start * width, &total, length);
        for (size_t i = 0; i < input_count; i++)
            inputs[i] = (const char *)inputs[i] + length * form->width;
    }
}
