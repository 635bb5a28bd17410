/* A language model's last product and its cross-entropy in one call, which holds the logits of 256
 * tokens at a time. */
#ifndef WEFT_LOSS_H
#define WEFT_LOSS_H

#include <weft/matmul.h>

/* A token's logits are s = scale (weight h + bias), and with a soft cap c they are c tanh(s / c).
 *
 * Append only, without padding: fields beyond the caller's `size` read as zero. */
typedef struct weft_cross_entropy_args {
    size_t size; /* sizeof(weft_cross_entropy_args) */
    int64_t tokens, features, classes;
    weft_matrix hidden;    /* [tokens, features] */
    weft_matrix weight;    /* [classes, features] */
    const float *bias;     /* [classes], or NULL */
    const int64_t *labels; /* [tokens]; a token with a negative label is ignored, and is no work */
    float *losses;         /* [tokens] gets each token's loss, or 0 */

    /* Each gradient that is not NULL gets that of the sum of grad_losses[i] losses[i]. They are
     * dense, and have the shapes of hidden, weight and bias. */
    const float *grad_losses; /* [tokens]; NULL: ones */
    float *grad_hidden, *grad_weight, *grad_bias;

    void *workspace; /* of weft_cross_entropy_workspace's size, and aligned to 64 bytes */
    double scale;    /* 0: one */
    double softcap;  /* 0: none */
    int32_t dtype;   /* of hidden and weight: float32, which is the default, bfloat16 or float16 */
    int32_t threads; /* 0: OpenMP's default. The results do not depend on it */
} weft_cross_entropy_args;

/* The size of the workspace for a call with `args`: at most 1 KiB a class, 5 KiB a feature and
 * 1 MiB a thread, whatever the number of tokens. */
WEFT_API weft_status weft_cross_entropy_workspace(const weft_cross_entropy_args *args,
                                                  size_t *bytes);

/* Computes on this rank, and blocks. Logits and sums are float32. No output may overlap another
 * argument, and a bad argument changes nothing. */
WEFT_API weft_status weft_linear_cross_entropy(const weft_cross_entropy_args *args);

#endif
