/* Linear recurrences over a sequence that an attention plan splits across ranks. */
#ifndef WEFT_RECURRENCE_H
#define WEFT_RECURRENCE_H

#include <weft/attention.h>

/* How each token changes a head's state S, which is [key_size][value_size] and starts at zero in
 * each document. In both rules S first decays by exp(log_decay), and the output is scale S^T q. */
typedef enum weft_recurrence_rule {
    WEFT_GATED_DELTA_RULE = 0, /* S += beta k (v - S^T k)^T */
    WEFT_STATE_SPACE_SCAN      /* S += k v^T, as in Mamba-2 */
} weft_recurrence_rule;

/* Append only, without padding: fields beyond the caller's `size` read as zero. The ranks must
 * agree on all but the arrays and `threads`. */
typedef struct weft_recurrence_args {
    size_t size;  /* sizeof(weft_recurrence_args) */
    int64_t rule; /* a weft_recurrence_rule */
    int64_t batch, heads;
    int64_t key_heads; /* of q and k; each serves neighbouring heads; 0: equal to `heads` */
    int64_t key_size;
    int64_t value_size; /* 0: `key_size` */
    double scale;       /* 0: 1 / sqrt(key_size) */
    int32_t dtype;      /* WEFT_FLOAT32 (or 0), WEFT_BFLOAT16 or WEFT_FLOAT16; sums are float32 */
    int32_t threads;    /* 0: OpenMP's default. The result does not depend on it */
    weft_tensor q, k, v;
    const float *log_decay; /* dense [batch, heads, tokens]; at most 0 */
    const float *beta;      /* likewise dense; only for the delta rule */
    weft_tensor out;        /* written by the forward pass */
    /* Written by the forward pass and read by the backward pass: the state that enters each of this
     * rank's runs, as dense [batch, heads, weft_attention_runs, key_size, value_size]. */
    float *states;
    weft_tensor grad_out;               /* read by the backward pass */
    weft_tensor grad_q, grad_k, grad_v; /* written by the backward pass, as are the next two */
    float *grad_log_decay, *grad_beta;
} weft_recurrence_args;

/* The two passes: blocking collectives of the plan's group, on host memory. The bytes that a rank
 * sends depend on its number of runs, and not on their length.
 *
 * The plan must be causal, and its window is ignored. A token that is not its own key is padding:
 * it leaves the state alone, and its output and gradients are zeros. Any other token's keys must
 * begin at itself, or where those of the token before it do. A pass's outputs must not overlap its
 * other arrays. */
WEFT_API weft_status weft_recurrence_forward(weft_attention_plan *plan,
                                             const weft_recurrence_args *args);
WEFT_API weft_status weft_recurrence_backward(weft_attention_plan *plan,
                                              const weft_recurrence_args *args);

#endif
