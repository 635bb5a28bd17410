/* The arguments of the attention kernels. */
#ifndef WEFT_KERNEL_HEAD_H
#define WEFT_KERNEL_HEAD_H

#include "base/numbers.h"
#include "kernel/dropout.h"

#include <weft/buffer.h>

#include <math.h>

enum {
    WEFT_TILE_QUERIES = 192,
    WEFT_BACKWARD_QUERIES = 96, /* at a time, since the backward pass keeps more for each query */
    WEFT_TILE_KEYS = 120,
    WEFT_WIDEST_VECTOR = 16, /* floats */
    WEFT_LONGEST_ROW = 512,
};

typedef struct weft_rows {
    char *data;
    ptrdiff_t stride; /* bytes */
} weft_rows;

static inline void *weft_row(weft_rows rows, size_t index)
{
    return rows.data + (ptrdiff_t)index * rows.stride;
}

/* One head of this rank's queries, against one block of keys. */
typedef struct weft_head {
    size_t size, value_size; /* of q and k; of v and out */
    float scale;
    float softcap, alibi_slope; /* 0: none */
    const float *sink;          /* optional; only the only block reads it */
    weft_dropout dropout;
    weft_dtype dtype;     /* of q, k, v and grad_out; the rest is float32 */
    bool only_block;      /* no other block has keys */
    weft_dtype out_dtype; /* the only block may round its output */

    /* By query. Query i sees the keys at the positions from first_key[i] to before end_key[i]. */
    const int32_t *first_key, *end_key;
    const int32_t *positions;
    weft_rows q, out, lse, grad_out, grad_q;
    weft_rows delta; /* out . grad_out */

    /* By key. The block's rows hold the positions of `runs`, one run after the other. */
    const weft_span *runs;
    size_t run_count;
    weft_rows k, v;           /* dense */
    weft_rows grad_k, grad_v; /* rows of weft_padded_size() */
} weft_head;

static inline size_t weft_padded_size(size_t head_size)
{
    return weft_round_up(head_size, WEFT_WIDEST_VECTOR);
}

/* Floats of cache-aligned scratch memory that a call of either attention kernel needs. The
 * backward pass needs more. `head_size` is the larger of the two. */
static inline size_t weft_tile_scratch(size_t head_size)
{
    const size_t queries = WEFT_BACKWARD_QUERIES + WEFT_WIDEST_VECTOR;
    const size_t size = weft_padded_size(head_size) + WEFT_WIDEST_VECTOR;
    return (3 * queries + 2 * size) * WEFT_TILE_KEYS + 5 * size * queries;
}

/* Merges the block's part of attention into `out`, which starts as 0, and `lse`, which starts as
 * the sink or -infinity. The only block sets them instead. `queries` are at most WEFT_TILE_QUERIES.
 */
typedef void weft_forward_kernel(const weft_head *head, weft_span queries, float *scratch);

/* Adds to the three gradients, for partition `part` of `parts` of the keys. */
typedef void weft_backward_kernel(const weft_head *head, weft_span queries, size_t part,
                                  size_t parts, float *scratch);

/* Merges a query's result over other keys, whose weights 2^(score - max) add up to `sum`, into its
 * log-sum-exp, and gives the factors for the old and the other output. */
static inline void weft_merge_factors(float *lse, double max, double sum, float *old_factor,
                                      float *other_factor)
{
    const double before = *lse * M_LOG2E, top = fmax(before, max);
    const double old_sum = exp2(before - top), unit = exp2(max - top);
    const double total = old_sum + unit * sum;

    *old_factor = (float)(old_sum / total);
    *other_factor = (float)(unit / total);
    *lse = (float)((top + log2(total)) * M_LN2);
}

#endif
