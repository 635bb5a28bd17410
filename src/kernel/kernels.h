/* Arithmetic on one rank: one table per instruction set. */
#ifndef WEFT_KERNEL_KERNELS_H
#define WEFT_KERNEL_KERNELS_H

#include "base/numbers.h"

#include <weft/buffer.h>

/* Combines `terms[0]` to `terms[term_count - 1]` in that order. `dst` may be one of them. */
typedef void weft_reduce_kernel(weft_dtype dtype, weft_op op, void *dst, const void *const *terms,
                                size_t term_count, size_t count);

/* memcpy. Past the caches, it saves reading each line before writing it, but its stores are in no
 * order with any others until weft_streaming_fence. */
typedef void weft_copy_kernel(char *dst, const char *src, size_t bytes);

/* Between float32 and `dtype`, which is float32, bfloat16 or float16. */
typedef void weft_widen_kernel(weft_dtype dtype, float *to, const void *from, size_t count);
typedef void weft_narrow_kernel(weft_dtype dtype, void *to, const float *from, size_t count);

enum {
    WEFT_TILE_QUERIES = 64,
    WEFT_TILE_KEYS = 96,
    WEFT_WIDEST_VECTOR = 16, /* floats */
};

typedef struct weft_rows {
    float *data;
    ptrdiff_t stride;
} weft_rows;

static inline float *weft_row(weft_rows rows, size_t index)
{
    return rows.data + (ptrdiff_t)index * rows.stride;
}

/* One head of this rank's queries, against one block of keys. */
typedef struct weft_head {
    size_t size;
    float scale;

    /* By query. Query i sees the keys at the positions from first_key[i] to before end_key[i]. */
    const int32_t *first_key, *end_key;
    weft_rows q, out, grad_out, grad_q;
    float *lse;
    const float *delta; /* out . grad_out */

    /* By key. The block's rows hold the positions of `runs`, one run after the other. */
    const weft_span *runs;
    size_t run_count;
    const float *k, *v;     /* dense */
    float *grad_k, *grad_v; /* rows of weft_padded_size(size) */
} weft_head;

static inline size_t weft_padded_size(size_t head_size)
{
    return weft_round_up(head_size, WEFT_WIDEST_VECTOR);
}

/* Floats of cache-aligned scratch memory that a call of either attention kernel needs. */
static inline size_t weft_tile_scratch(size_t head_size)
{
    const size_t row = WEFT_TILE_QUERIES + WEFT_WIDEST_VECTOR;
    return (2 * (size_t)WEFT_TILE_KEYS + 5 * (weft_padded_size(head_size) + WEFT_WIDEST_VECTOR)) *
           row;
}

/* Merges the block's part of attention into `out` and `lse`, which start as 0 and -infinity.
 * `queries` are at most WEFT_TILE_QUERIES. */
typedef void weft_forward_kernel(const weft_head *head, weft_span queries, float *scratch);

/* Adds to the three gradients, for the key tiles whose index is `share` modulo `shares`. */
typedef void weft_backward_kernel(const weft_head *head, weft_span queries, size_t share,
                                  size_t shares, float *scratch);

typedef struct weft_kernels {
    const char *name;
    weft_reduce_kernel *reduce;
    weft_copy_kernel *copy, *copy_past_caches;
    weft_widen_kernel *widen;
    weft_narrow_kernel *narrow;
    weft_forward_kernel *attention_forward;
    weft_backward_kernel *attention_backward;
} weft_kernels;

/* The best table that this CPU runs, or the one that WEFT_ISA names. */
weft_status weft_kernels_select(const weft_kernels **kernels);

#endif
