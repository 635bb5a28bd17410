/* The arguments of the recurrence kernels: one head, over consecutive tokens of one document. */
#ifndef WEFT_KERNEL_RECURRENCE_H
#define WEFT_KERNEL_RECURRENCE_H

#include "kernel/head.h"

enum {
    WEFT_CHUNK = 32,          /* tokens that advance the state together */
    WEFT_CHUNK_ROW_SETS = 13, /* a chunk's scratch, in sets of WEFT_CHUNK rows */
};

typedef struct weft_recurrence_head {
    size_t tokens, key_size, value_size;
    float scale;
    weft_dtype dtype, grad_qk_dtype;
    weft_rows q, k, v, out, grad_out, grad_q, grad_k, grad_v;
    const float *log_decay;
    const float *beta; /* NULL: the state-space scan */
    float *grad_log_decay, *grad_beta;
    /* Dense [key_size][value_size], or NULL for zeros. */
    const float *state;      /* before the first token */
    const float *grad_state; /* of the state after the last token */
    float *scratch;
} weft_recurrence_head;

/* What a run of tokens does to a state, or to its gradient: x becomes factor M x + U. `matrices`
 * holds U and then, for the delta rule, the transpose of M. Otherwise M is the identity. */
typedef struct weft_state_map {
    float factor;
    float matrices[];
} weft_state_map;

typedef void weft_recurrence_kernel(const weft_recurrence_head *head);

/* Gives the map of the state or, if `backward`, that of its gradient. */
typedef void weft_state_map_kernel(const weft_recurrence_head *head, bool backward,
                                   weft_state_map *map);

/* Of the kernels' matrices. A power of two would put a column into few cache sets. */
static inline size_t weft_recurrence_stride(size_t key_size, size_t value_size)
{
    return weft_round_up(weft_max(key_size, value_size), (size_t)2 * WEFT_WIDEST_VECTOR) +
           WEFT_WIDEST_VECTOR;
}

/* The backward pass keeps a state and a set of rows for each chunk of its `tokens`. The other
 * kernels need the floats of no tokens. */
static inline size_t weft_recurrence_scratch_floats(size_t key_size, size_t value_size,
                                                    size_t tokens)
{
    const size_t stride = weft_recurrence_stride(key_size, value_size);
    const size_t saved_rows = weft_round_up(value_size, WEFT_WIDEST_VECTOR) + WEFT_CHUNK;

    return stride * ((size_t)WEFT_CHUNK_ROW_SETS * WEFT_CHUNK + 2 * stride +
                     weft_divide_up(tokens, WEFT_CHUNK) * saved_rows);
}

#endif
