#include "base/dtype.h"

#include "base/error.h"

static const struct {
    const char *name;
    size_t size;
} dtypes[WEFT_DTYPE_END] = {
    [WEFT_BYTES] = {"bytes", 1},
    [WEFT_BOOL] = {"bool", 1},
    [WEFT_INT8] = {"int8", 1},
    [WEFT_UINT8] = {"uint8", 1},
    [WEFT_INT16] = {"int16", 2},
    [WEFT_UINT16] = {"uint16", 2},
    [WEFT_INT32] = {"int32", 4},
    [WEFT_UINT32] = {"uint32", 4},
    [WEFT_INT64] = {"int64", 8},
    [WEFT_UINT64] = {"uint64", 8},
    [WEFT_FLOAT16] = {"float16", 2},
    [WEFT_BFLOAT16] = {"bfloat16", 2},
    [WEFT_FLOAT32] = {"float32", 4},
    [WEFT_FLOAT64] = {"float64", 8},
    [WEFT_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [WEFT_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [WEFT_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [WEFT_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
};

size_t weft_dtype_size(weft_dtype dtype)
{
    return (size_t)dtype < WEFT_DTYPE_END ? dtypes[dtype].size : 0;
}

const char *weft_dtype_name(weft_dtype dtype)
{
    return (size_t)dtype < WEFT_DTYPE_END ? dtypes[dtype].name : NULL;
}

const char *weft_op_name(weft_op op)
{
    static const char *const names[WEFT_OP_END] = {"sum", "product", "min",    "max",
                                                   "avg", "bit_and", "bit_or", "bit_xor"};
    return (size_t)op < WEFT_OP_END ? names[op] : NULL;
}

weft_status weft_check_op(weft_op op, weft_dtype dtype)
{
    if (!weft_op_name(op))
        return weft_fail(WEFT_ERR_INVALID, "op is %d, which is no weft_op", (int)op);
    if (dtype == WEFT_BYTES || dtype > WEFT_FLOAT64)
        return weft_fail(WEFT_ERR_INVALID, "the type is %s, which can be moved but not reduced",
                         weft_dtype_name(dtype));
    if (op >= WEFT_BIT_AND && dtype >= WEFT_FLOAT16)
        return weft_fail(WEFT_ERR_INVALID, "%s needs integers or bool, but the type is %s",
                         weft_op_name(op), weft_dtype_name(dtype));
    if (op == WEFT_AVG && dtype == WEFT_BOOL)
        return weft_fail(WEFT_ERR_INVALID, "avg needs numbers, but the type is bool");
    return WEFT_OK;
}

weft_status weft_check_buffer(weft_buffer buffer, const char *name)
{
    const size_t size = weft_dtype_size(buffer.dtype);
    ptrdiff_t bytes;

    if (size == 0)
        return weft_fail(WEFT_ERR_INVALID, "%s has type %d, which is no weft_dtype", name,
                         (int)buffer.dtype);
    if (buffer.count == 0)
        return WEFT_OK;
    if (__builtin_mul_overflow(buffer.count, size, &bytes))
        return weft_fail(WEFT_ERR_INVALID, "%s has %zu elements of %s, whose size overflows", name,
                         buffer.count, weft_dtype_name(buffer.dtype));
    if (!buffer.data)
        return weft_fail(WEFT_ERR_INVALID, "%s has %zu elements, but its data is NULL", name,
                         buffer.count);
    if (((uintptr_t)buffer.data & (size - 1)) != 0)
        return weft_fail(WEFT_ERR_INVALID, "%s is at %p, but %s must be aligned to %zu bytes", name,
                         buffer.data, weft_dtype_name(buffer.dtype), size);
    return WEFT_OK;
}
