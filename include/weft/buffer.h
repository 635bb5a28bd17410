/* Element types, reductions and buffers. */
#ifndef WEFT_BUFFER_H
#define WEFT_BUFFER_H

#include <weft/status.h>

typedef struct weft_stream weft_stream;

typedef enum weft_dtype {
    WEFT_BYTES = 1, /* opaque bytes, which can be moved but not reduced */
    WEFT_BOOL,
    WEFT_INT8,
    WEFT_UINT8,
    WEFT_INT16,
    WEFT_UINT16,
    WEFT_INT32,
    WEFT_UINT32,
    WEFT_INT64,
    WEFT_UINT64,
    WEFT_FLOAT16,
    WEFT_BFLOAT16,
    WEFT_FLOAT32,
    WEFT_FLOAT64,
    WEFT_FLOAT8_E4M3FN, /* these four can be moved, but not reduced */
    WEFT_FLOAT8_E4M3FNUZ,
    WEFT_FLOAT8_E5M2,
    WEFT_FLOAT8_E5M2FNUZ,
    WEFT_NAMED_TYPES = 0x40000000 /* the values from here on are those of weft_dtype_named */
} weft_dtype;

/* Reduction operators. Inputs are combined in rank order; 16-bit floats are combined in float32 and
 * rounded once. Across hosts, each host combines its ranks' inputs first, and the hosts' results
 * follow in order. So a result's bits depend only on the values and on which ranks share a host.
 *
 * Integer sums and products wrap around. For bool, sum and max mean "any", and product and min mean
 * "all". For GPUs see gpu.h. */
typedef enum weft_op {
    WEFT_SUM = 0,
    WEFT_PRODUCT,
    WEFT_MIN,     /* propagates NaN */
    WEFT_MAX,     /* propagates NaN */
    WEFT_AVG,     /* divides before rounding; integers round toward zero; not for bool */
    WEFT_BIT_AND, /* the bitwise three are for integers and bool */
    WEFT_BIT_OR,
    WEFT_BIT_XOR
} weft_op;

/* `data` is aligned to its type, and may be NULL if `count` is 0. */
typedef struct weft_buffer {
    void *data;
    size_t count; /* elements */
    weft_dtype dtype;
    /* The stream that writes and uses the buffer, which also gives its device. NULL: host memory
     * that is ready now. */
    weft_stream *stream;
} weft_buffer;

/* Makes a type that is counted, moved and reduced like `base`, a plain weft_dtype. The new type
 * matches only types of the same base and `name`, compared by a 24-bit digest. So ranks get a
 * mismatch if their bytes hold different structs, or if only one rank's floats are complex. */
WEFT_API weft_status weft_dtype_named(weft_dtype base, const char *name, weft_dtype *dtype);

/* Bytes of one element, or 0 if `dtype` is no type. */
WEFT_API size_t weft_dtype_size(weft_dtype dtype);

/* Names such as "float32" and "sum", or NULL for a value outside the enumeration. */
WEFT_API const char *weft_dtype_name(weft_dtype dtype);
WEFT_API const char *weft_op_name(weft_op op);

#endif
