/* Element types and which reductions they allow. */
#ifndef WEFT_BASE_DTYPE_H
#define WEFT_BASE_DTYPE_H

#include <weft/buffer.h>

enum { WEFT_DTYPE_END = WEFT_FLOAT8_E5M2FNUZ + 1, WEFT_OP_END = WEFT_BIT_XOR + 1 };

/* A named type has its base in the lowest bits, and its name's digest above them. */
enum { WEFT_BASE_BITS = 6 };

static inline uint32_t weft_dtype_name_bits(weft_dtype dtype)
{
    return (uint32_t)dtype >> 30 == 1 ? (uint32_t)dtype >> WEFT_BASE_BITS << WEFT_BASE_BITS : 0;
}

static inline weft_dtype weft_dtype_base(weft_dtype dtype)
{
    return (weft_dtype)((uint32_t)dtype - weft_dtype_name_bits(dtype));
}

static inline size_t weft_buffer_bytes(weft_buffer buffer)
{
    return buffer.count * weft_dtype_size(buffer.dtype);
}

/* Fails unless `op` is defined for `dtype`, which must be a type. */
weft_status weft_check_op(weft_op op, weft_dtype dtype);

/* Fails unless `buffer` could be real memory. `name` is what the message calls it. */
weft_status weft_check_buffer(weft_buffer buffer, const char *name);

#endif
