/* Element-wise reductions. Built with -fwrapv, so that signed sums and products wrap. */
#include "kernel/isa.h"
#include "simd/sum_halves.h"

/* Elements whose partial results stay in the first-level cache while the inputs pass. */
enum { BLOCK = 512 };

__extension__ typedef __int128 int128;

/* Which NaN an addition returns depends on the order of its operands, which the compiler picks loop
 * by loop. One pattern for all keeps the bits the same. */
#define ONE_NAN(x) (isnan(x) ? NAN : (x))

#define NAME int8
#define ELEMENT int8_t
#define TOTAL int64_t
#include "kernel/reduce_type.h"

#define NAME uint8
#define ELEMENT uint8_t
#define TOTAL int64_t
#include "kernel/reduce_type.h"

#define NAME int16
#define ELEMENT int16_t
#define TOTAL int64_t
#include "kernel/reduce_type.h"

#define NAME uint16
#define ELEMENT uint16_t
#define TOTAL int64_t
#include "kernel/reduce_type.h"

#define NAME int32
#define ELEMENT int32_t
#define TOTAL int64_t
#include "kernel/reduce_type.h"

#define NAME uint32
#define ELEMENT uint32_t
#define TOTAL int64_t
#include "kernel/reduce_type.h"

#define NAME int64
#define ELEMENT int64_t
#define TOTAL int128
#include "kernel/reduce_type.h"

#define NAME uint64
#define ELEMENT uint64_t
#define TOTAL int128
#include "kernel/reduce_type.h"

#define NAME float16
#define HALF WEFT_FLOAT16
#define ELEMENT uint16_t
#define WIDE float
#define WIDEN weft_from_float16
#define NARROW weft_to_float16
#include "kernel/reduce_type.h"

#define NAME bfloat16
#define HALF WEFT_BFLOAT16
#define ELEMENT uint16_t
#define WIDE float
#define WIDEN weft_from_bfloat16
#define NARROW weft_to_bfloat16
#include "kernel/reduce_type.h"

#define NAME float32
#define ELEMENT float
#define WIDE float
#define WIDEN
#define NARROW ONE_NAN
#include "kernel/reduce_type.h"

#define NAME float64
#define ELEMENT double
#define WIDE double
#define WIDEN
#define NARROW ONE_NAN
#include "kernel/reduce_type.h"

static void reduce_bool(weft_op op, void *dst, const void *const *inputs, size_t input_count,
                        size_t count)
{
    const weft_op on_bytes = op == WEFT_SUM ? WEFT_MAX : op == WEFT_PRODUCT ? WEFT_MIN : op;
    reduce_uint8(on_bytes, dst, inputs, input_count, count);
}

void WEFT_PER_ISA(weft_reduce)(weft_dtype dtype, weft_op op, void *dst, const void *const *inputs,
                               size_t input_count, size_t count)
{
    static void (*const by_type[])(weft_op, void *, const void *const *, size_t, size_t) = {
        [WEFT_BOOL] = reduce_bool,         [WEFT_INT8] = reduce_int8,
        [WEFT_UINT8] = reduce_uint8,       [WEFT_INT16] = reduce_int16,
        [WEFT_UINT16] = reduce_uint16,     [WEFT_INT32] = reduce_int32,
        [WEFT_UINT32] = reduce_uint32,     [WEFT_INT64] = reduce_int64,
        [WEFT_UINT64] = reduce_uint64,     [WEFT_FLOAT16] = reduce_float16,
        [WEFT_BFLOAT16] = reduce_bfloat16, [WEFT_FLOAT32] = reduce_float32,
        [WEFT_FLOAT64] = reduce_float64,
    };

    if (input_count > 1)
        by_type[dtype](op, dst, inputs, input_count, count);
    else if (dst != inputs[0] && count > 0)
        memcpy(dst, inputs[0], count * weft_dtype_size(dtype));
}
