/* Context-parallel attention: each sequence is split across the ranks of a group. */
#ifndef WEFT_ATTENTION_H
#define WEFT_ATTENTION_H

#include <weft/group.h>

#define WEFT_MAX_HEAD_SIZE 256

typedef enum weft_layout {
    WEFT_LAYOUT_AUTO = 0,   /* head-tail if causal, otherwise contiguous */
    WEFT_LAYOUT_CONTIGUOUS, /* rank r of n holds part r of n */
    WEFT_LAYOUT_HEAD_TAIL   /* parts r and 2n-1-r of 2n, which evens out causal work */
} weft_layout;

/* Append only, without padding: fields beyond the caller's `size` read as zero. */
typedef struct weft_attention_options {
    size_t size;    /* sizeof(weft_attention_options) */
    int64_t length; /* tokens of the whole sequence; any number from 1 up */
    int32_t causal; /* nonzero: a query sees the keys up to its own position; 0: all keys */
    int32_t layout; /* a weft_layout */
} weft_attention_options;

/* The layout, the mask and the workspace, for calls of any batch and heads, one at a time. */
typedef struct weft_attention_plan weft_attention_plan;

/* [batch, heads, this rank's tokens, head size]. Strides count elements; the last dimension is
 * dense. All strides 0: the whole tensor is. */
typedef struct weft_tensor {
    void *data;
    int64_t batch_stride, head_stride, token_stride;
} weft_tensor;

/* Append only, like the options. The ranks must agree on the shape, the type and the scale. */
typedef struct weft_attention_args {
    size_t size; /* sizeof(weft_attention_args) */
    int64_t batch;
    int64_t heads;
    int64_t kv_heads; /* of k and v; divides `heads`; 0: as many */
    int64_t head_size;
    double scale;    /* of the scores; 0: 1 / sqrt(head_size) */
    int32_t dtype;   /* WEFT_FLOAT32, which is the default */
    int32_t threads; /* 0: OpenMP's default. The result does not depend on it */
    weft_tensor q, k, v;
    weft_tensor out;      /* written by the forward pass, read by the backward pass */
    float *lse;           /* likewise: dense [batch, heads, tokens], the scores' log-sum-exp */
    weft_tensor grad_out; /* read by the backward pass */
    weft_tensor grad_q, grad_k, grad_v; /* written by it */
} weft_attention_args;

/* A collective of `group`, which must outlive the plan. Options that differ are an error. */
WEFT_API weft_status weft_attention_plan_create(weft_group *group,
                                                const weft_attention_options *options,
                                                weft_attention_plan **plan);
WEFT_API void weft_attention_plan_destroy(weft_attention_plan *plan);

/* How many tokens `rank` holds, which may be none; -1 if there is no such rank. */
WEFT_API int64_t weft_attention_tokens(const weft_attention_plan *plan, int rank);

/* Writes the global positions of those tokens, in their local order. */
WEFT_API weft_status weft_attention_positions(const weft_attention_plan *plan, int rank,
                                              int64_t *positions);

/* Blocking collectives of the plan's group. Keys and values pass around a ring, and the next block
 * travels while this one is computed. What a pass writes must not overlap its other tensors. */
WEFT_API weft_status weft_attention_forward(weft_attention_plan *plan,
                                            const weft_attention_args *args);
WEFT_API weft_status weft_attention_backward(weft_attention_plan *plan,
                                             const weft_attention_args *args);

#endif
