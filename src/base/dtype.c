#include "base/dtype.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/process.h"

#include <stdatomic.h>
#include <string.h>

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

/* Type names, for messages. They are never freed, so reading needs no lock; hence the limit. */
enum { MAX_NAMES = 1024 };

typedef struct named_type {
    const struct named_type *next;
    weft_dtype dtype;
    char name[];
} named_type;

static _Atomic(const named_type *) named_types;
static atomic_int name_count;

static const named_type *find_named(weft_dtype dtype)
{
    const named_type *type = named_types;

    while (type && type->dtype != dtype)
        type = type->next;
    return type;
}

static bool is_listed(weft_dtype dtype)
{
    return dtype >= WEFT_BYTES && (size_t)dtype < WEFT_DTYPE_END;
}

weft_status weft_dtype_named(weft_dtype base, const char *name, weft_dtype *dtype)
{
    if (!is_listed(base))
        return weft_fail(WEFT_ERR_INVALID,
                         "dtype_named: base is %d, but must be a weft_dtype without a name",
                         (int)base);
    if (!name || !dtype)
        return weft_fail(WEFT_ERR_INVALID, "dtype_named: %s is NULL", name ? "dtype" : "name");
    const uint64_t digest = (weft_hash_text(0, name) << WEFT_BASE_BITS) % WEFT_NAMED_TYPES;
    *dtype = (weft_dtype)(WEFT_NAMED_TYPES + digest + base);
    if (name_count >= MAX_NAMES || find_named(*dtype))
        return WEFT_OK;

    named_type *type = weft_calloc(sizeof *type + strlen(name) + 1, "a type's name");
    if (!type)
        return weft_in("dtype_named", WEFT_ERR_RESOURCE);
    type->dtype = *dtype;
    memcpy(type->name, name, strlen(name) + 1);
    weft_process_lock();
    type->next = named_types;
    named_types = type;
    name_count++;
    weft_process_unlock();
    return WEFT_OK;
}

size_t weft_dtype_size(weft_dtype dtype)
{
    if ((size_t)dtype >= WEFT_DTYPE_END)
        dtype = weft_dtype_base(dtype);
    return (size_t)dtype < WEFT_DTYPE_END ? dtypes[dtype].size : 0;
}

const char *weft_dtype_name(weft_dtype dtype)
{
    if (!is_listed(weft_dtype_base(dtype)))
        return NULL;
    if (is_listed(dtype))
        return dtypes[dtype].name;
    const named_type *type = find_named(dtype);
    return type ? type->name : "a type whose name this rank does not know";
}

const char *weft_op_name(weft_op op)
{
    static const char *const names[WEFT_OP_END] = {"sum", "product", "min",    "max",
                                                   "avg", "bit_and", "bit_or", "bit_xor"};
    return (size_t)op < WEFT_OP_END ? names[op] : NULL;
}

weft_status weft_check_op(weft_op op, weft_dtype dtype)
{
    const weft_dtype base = weft_dtype_base(dtype);

    if (!weft_op_name(op))
        return weft_fail(WEFT_ERR_INVALID, "op is %d, which is no weft_op", (int)op);
    if (base == WEFT_BYTES || base > WEFT_FLOAT64)
        return weft_fail(WEFT_ERR_INVALID, "the type is %s, which can be moved but not reduced",
                         weft_dtype_name(dtype));
    if (op >= WEFT_BIT_AND && base >= WEFT_FLOAT16)
        return weft_fail(WEFT_ERR_INVALID, "%s needs integers or bool, but the type is %s",
                         weft_op_name(op), weft_dtype_name(dtype));
    if (op == WEFT_AVG && base == WEFT_BOOL)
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
