/* Context-parallel attention: each sequence is split across the ranks of a group. */
#ifndef WEFT_ATTENTION_H
#define WEFT_ATTENTION_H

#include <weft/group.h>

#define WEFT_MAX_HEAD_SIZE 512
#define WEFT_NO_WINDOW (-1)

/* Which tokens a rank holds. The ranks' token counts differ by at most one. */
typedef enum weft_layout {
    WEFT_LAYOUT_AUTO = 0,   /* contiguous for a full mask, head-tail for causal, else balanced */
    WEFT_LAYOUT_CONTIGUOUS, /* rank r of n holds part r of n */
    WEFT_LAYOUT_HEAD_TAIL,  /* parts r and 2n-1-r of 2n, which evens out causal work */
    WEFT_LAYOUT_BALANCED    /* as few parts as even out the work of the plan's mask */
} weft_layout;

typedef enum weft_method {
    WEFT_METHOD_AUTO = 0,   /* the cheapest of the others for each call's shape */
    WEFT_METHOD_RING,       /* one rank's keys at a time, while the next ones arrive */
    WEFT_METHOD_ALL_GATHER, /* all keys at once */
    WEFT_METHOD_ULYSSES,    /* an all-to-all from split tokens to split heads, and back */
    WEFT_METHOD_HYBRID      /* Ulysses within teams of consecutive ranks, a ring across teams */
} weft_method;

/* A layout and a mask, for calls with any batch size and heads. A plan runs one call at a time. All
 * plans of a process share one cached workspace. Destroying a plan frees it, unless the plan took
 * another's layout. */
typedef struct weft_attention_plan weft_attention_plan;

/* The mask and the layout. A query sees the keys that all given rules allow, which form one
 * interval. If the interval is empty, the query's output is zeros. A rule has either one row for
 * the whole batch, or one row for each batch entry.
 *
 * Append only, without padding: fields beyond the caller's `size` read as zero. */
typedef struct weft_attention_options {
    size_t size;    /* sizeof(weft_attention_options) */
    int64_t length; /* tokens of the whole sequence; any number from 1 up */
    int32_t causal; /* nonzero: no key after the query */
    int32_t layout; /* a weft_layout */
    int64_t window; /* only keys fewer than this many positions from the query; 0: any */
    /* Only keys of the query's document. The lengths of each row add up to `length`. */
    const int64_t *documents;
    size_t document_count; /* over all rows */
    /* Only the keys from first_key[row][query] to before end_key[row][query]. */
    const int32_t *first_key, *end_key; /* [interval_rows][length], or both NULL */
    int64_t interval_rows;              /* 0: one */
    int32_t method;                     /* a weft_method */
    int32_t team_size; /* ranks per team of the hybrid method; divides the ranks; 0: the cheapest */
    /* Optional: a plan of the same length and number of ranks, whose layout is copied, as for one
     * batch's mask. `layout` must then be 0. */
    const weft_attention_plan *layout_of;
} weft_attention_options;

/* [batch, heads, this rank's tokens, head size]. Strides count elements, and the last dimension is
 * contiguous. If all strides are 0, the whole tensor is contiguous. */
typedef struct weft_tensor {
    void *data;
    int64_t batch_stride, head_stride, token_stride;
} weft_tensor;

/* Append only, like the options. The ranks must agree on all but the tensors, `threads`,
 * `float32_results` and `seed`. */
typedef struct weft_attention_args {
    size_t size; /* sizeof(weft_attention_args) */
    int64_t batch;
    int64_t heads;
    int64_t kv_heads; /* of k and v; divides `heads`; 0: equal to `heads` */
    int64_t head_size;
    double scale;    /* of the scores; 0: 1 / sqrt(head_size) */
    int32_t dtype;   /* WEFT_FLOAT32 (or 0), WEFT_BFLOAT16 or WEFT_FLOAT16; sums are float32 */
    int32_t threads; /* 0: OpenMP's default. The result does not depend on it */
    weft_tensor q, k, v;
    weft_tensor out;      /* written by the forward pass, read by the backward pass */
    float *lse;           /* likewise: dense [batch, heads, tokens], the scores' log-sum-exp */
    weft_tensor grad_out; /* read by the backward pass */
    weft_tensor grad_q, grad_k, grad_v; /* written by the backward pass */
    int64_t window;          /* overrides the plan's, as does WEFT_NO_WINDOW; 0: the plan's */
    int64_t float32_results; /* nonzero: outputs and gradients are float32, whatever `dtype` is */
    int64_t on_gpu;     /* nonzero: weft_attention_choose uses a GPU's costs. The passes need 0 */
    int64_t value_size; /* the head size of v, out and their gradients; 0: `head_size` */

    /* These change each scaled score s, in this order. The arrays hold a number for each of
     * `heads`. */
    double softcap;            /* c, up to 1e30: s becomes c tanh(s / c); 0: none */
    const float *alibi_slopes; /* optional: s loses slope * |query position - key position| */
    const float *sinks;        /* optional: a score that joins each softmax, and has no value */
    float *grad_sinks;         /* optional: the backward pass writes this rank's share */
    /* The probability, below 1, of zeroing a weight. Whether one is zeroed depends only on rank 0's
     * `seed`, the batch row, the head and the two positions. Both passes need the same seed. */
    double dropout;
    uint64_t seed;
} weft_attention_args;

/* Creates a plan. This is a collective of `group`, which must outlive the plan. All ranks must pass
 * equal options. The plan copies the options' arrays. */
WEFT_API weft_status weft_attention_plan_create(weft_group *group,
                                                const weft_attention_options *options,
                                                weft_attention_plan **plan);
WEFT_API void weft_attention_plan_destroy(weft_attention_plan *plan);

/* How many tokens `rank` holds, which may be none; -1 if there is no such rank. */
WEFT_API int64_t weft_attention_tokens(const weft_attention_plan *plan, int rank);

/* Into how many runs of consecutive tokens those fall; -1 if there is no such rank. */
WEFT_API int64_t weft_attention_runs(const weft_attention_plan *plan, int rank);

/* Writes the global positions of `rank`'s tokens, in their local order, which is ascending. */
WEFT_API weft_status weft_attention_positions(const weft_attention_plan *plan, int rank,
                                              int64_t *positions);

/* 1 if one mask serves every batch row, or else the batch size that calls must have. -1 for
 * NULL. */
WEFT_API int64_t weft_attention_mask_rows(const weft_attention_plan *plan);

/* Writes the interval of keys that each of `rank`'s tokens sees. Both arrays are [mask
 * rows][tokens]. `window` is as in weft_attention_args. */
WEFT_API weft_status weft_attention_intervals(const weft_attention_plan *plan, int rank,
                                              int64_t window, int32_t *first_key, int32_t *end_key);

/* The two passes: blocking collectives of the plan's group, on host memory. A pass's outputs must
 * not overlap its other tensors. */
WEFT_API weft_status weft_attention_forward(weft_attention_plan *plan,
                                            const weft_attention_args *args);
WEFT_API weft_status weft_attention_backward(weft_attention_plan *plan,
                                             const weft_attention_args *args);

/* Gives the method and team size that a pass would use for `args`. This is a collective, which
 * checks and compares `args` but not the tensors. The ring and the all-gather have teams of one. */
WEFT_API weft_status weft_attention_choose(weft_attention_plan *plan,
                                           const weft_attention_args *args, weft_method *method,
                                           int *team_size);

/* A block of attention on one rank, for callers that move the keys themselves. Append only, like
 * the options. */
typedef struct weft_attention_block {
    size_t size;           /* sizeof(weft_attention_block) */
    int64_t queries, keys; /* the tokens of q and of k */
    /* Query i sees the rows of k from first_key[row][i] to before end_key[row][i]. */
    const int32_t *first_key, *end_key;   /* [interval_rows][queries]; both NULL: all */
    int64_t interval_rows;                /* the batch size; 0 or 1: one row for the whole batch */
    int64_t query_position, key_position; /* of the first rows, for ALiBi and dropout */
} weft_attention_block;

/* Compute one block on this rank. The backward pass takes the merged `out` and `lse` of all blocks,
 * and writes this block's contribution to the gradients. `args->window` must be 0. Give `sinks` to
 * only one of a query's blocks. */
WEFT_API weft_status weft_attention_block_forward(const weft_attention_block *block,
                                                  const weft_attention_args *args);
WEFT_API weft_status weft_attention_block_backward(const weft_attention_block *block,
                                                   const weft_attention_args *args);

/* Merges the result over other keys into `out` and `lse`. Each `out` is dense [rows][head_size].
 * The result over no keys is zeros and -infinity. */
WEFT_API weft_status weft_attention_merge(int64_t rows, int64_t head_size, float *out, float *lse,
                                          const float *other_out, const float *other_lse);

#define WEFT_MAX_DECODE_QUERIES 64

/* A step of decoding: a few new tokens attend to a cache of which each rank holds some keys. A
 * query sees the keys up to its own position. Append only, like the options. */
typedef struct weft_decode_step {
    size_t size;      /* sizeof(weft_decode_step) */
    int64_t queries;  /* the tokens of q, which are the same on every rank; 0: one */
    int64_t position; /* of the first query; the others follow it */
    int64_t keys;     /* the tokens of this rank's k and v, which may be none */
    /* [keys], ascending. A position must be on only one rank. NULL, on one rank: 0, 1, 2... */
    const int32_t *key_positions;
    const int32_t *first_positions; /* [batch], optional: a row's earlier keys are padding */
} weft_decode_step;

/* A blocking collective on host memory. Each rank attends to its own keys, and one all-gather
 * merges the results in rank order. So every rank gets the same `out`, and `lse` if that is not
 * NULL. A NULL `group` stands for this rank alone. `args->dropout` must be 0. */
WEFT_API weft_status weft_attention_decode(weft_group *group, const weft_decode_step *step,
                                           const weft_attention_args *args);

#endif
