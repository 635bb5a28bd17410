/* Arithmetic on one rank: one table per instruction set. Any thread may call a kernel. */
#ifndef WEFT_KERNEL_KERNELS_H
#define WEFT_KERNEL_KERNELS_H

#include "kernel/decode.h"
#include "kernel/head.h"
#include "kernel/logits.h"
#include "kernel/matmul.h"
#include "kernel/recurrence.h"

#include <weft/buffer.h>

/* Combines `inputs[0]` to `inputs[input_count - 1]` in that order. `dst` may be an input. */
typedef void weft_reduce_kernel(weft_dtype dtype, weft_op op, void *dst, const void *const *inputs,
                                size_t input_count, size_t count);

/* memcpy. The non-temporal form does not read a line before writing it, but its stores are
 * unordered with all others until weft_streaming_fence. */
typedef void weft_copy_kernel(char *dst, const char *src, size_t bytes);

/* Between float32 and `dtype`, which is float32, bfloat16 or float16. */
typedef void weft_widen_kernel(weft_dtype dtype, float *to, const void *from, size_t count);
typedef void weft_narrow_kernel(weft_dtype dtype, void *to, const float *from, size_t count);

/* `sum` += `weight` * `row`, and the dot product of two rows. `dtype` is as above. */
typedef void weft_axpy_kernel(weft_dtype dtype, float *sum, float weight, const void *row,
                              size_t count);
typedef float weft_dot_kernel(weft_dtype dtype, const void *a, const void *b, size_t count);

typedef struct weft_kernels {
    const char *name;
    weft_reduce_kernel *reduce;
    weft_copy_kernel *copy, *copy_non_temporal;
    weft_widen_kernel *widen;
    weft_narrow_kernel *narrow;
    weft_axpy_kernel *axpy;
    weft_dot_kernel *dot;
    weft_forward_kernel *attention_forward;
    weft_backward_kernel *attention_backward;
    weft_decode_kernel *decode;
    weft_recurrence_kernel *recurrence_forward, *recurrence_backward;
    weft_state_map_kernel *find_state_map;
    weft_matmul_kernel *matmul;
    weft_epilogue_kernel *epilogue;
    weft_logits_kernel *finish_logits;
    weft_logits_gradient_kernel *logits_gradient;
} weft_kernels;

/* The tables that this CPU runs, best first. NULL after the last. */
const weft_kernels *weft_kernels_available(size_t index);

/* The best table that this CPU runs, or the one that WEFT_ISA names. */
weft_status weft_kernels_select(const weft_kernels **kernels);

#endif
