/* A call's options for its scores and weights. */
#ifndef WEFT_ATTENTION_SCORES_H
#define WEFT_ATTENTION_SCORES_H

#include "attention/view.h"

#include <weft/attention.h>

/* As in weft_attention_args. */
typedef struct weft_score_options {
    double softcap, dropout;
    const float *alibi_slopes, *sinks;
    float *grad_sinks;
    uint64_t seed;
} weft_score_options;

/* `args->heads` must have been checked. */
weft_status weft_score_options_read(weft_score_options *options, const weft_attention_args *args);

/* Gives a kernel's `head` the options of head `index` in batch row `row`. */
void weft_score_options_apply(const weft_score_options *options, size_t row, size_t index,
                              weft_head *head);

/* Writes `grad_sinks`, if it is wanted, from all `batch` times `heads` heads of some tokens. */
void weft_sinks_backward(const weft_score_options *options, weft_view lse, weft_view delta,
                         size_t batch, size_t heads, size_t tokens);

#endif
