/* The softmax of a cross-entropy, on the logits of some classes. Each lane is a token, so nothing
 * is summed across lanes. */
#ifndef WEFT_KERNEL_LOGITS_H
#define WEFT_KERNEL_LOGITS_H

#include "kernel/matmul.h"

enum { WEFT_LOSS_TOKENS = WEFT_STEP_COLUMNS };

typedef struct weft_logits {
    float *values; /* [classes][WEFT_LOSS_TOKENS] */
    weft_span classes;
    size_t tokens;     /* rounded up to whole panels */
    const float *bias; /* of all classes; optional */
    float scale, softcap;
} weft_logits;

/* For each token, the sum of exp(logit - base). */
typedef struct weft_exp_sums {
    float base[WEFT_LOSS_TOKENS], sum[WEFT_LOSS_TOKENS];
} weft_exp_sums;

/* What each token's gradient depends on, besides its logits. */
typedef struct weft_loss_targets {
    float base[WEFT_LOSS_TOKENS];    /* its greatest logit */
    float log_sum[WEFT_LOSS_TOKENS]; /* of exp(logit - base). Added to the base, it would round */
    float factor[WEFT_LOSS_TOKENS];
    int32_t label[WEFT_LOSS_TOKENS];
} weft_loss_targets;

/* Turns products into logits in place, and sums their exponentials. */
typedef void weft_logits_kernel(const weft_logits *logits, weft_exp_sums *sums);

/* Turns logits in place into factor (softmax - one-hot), times the soft cap's derivative. */
typedef void weft_logits_gradient_kernel(const weft_logits *logits,
                                         const weft_loss_targets *targets);

#endif
