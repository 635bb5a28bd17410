/* A cross-entropy whose arguments have been checked.
 *
 * The tokens go in tiles, and the classes in strips whose logits fit the second-level cache. Logits
 * are held transposed, so the weight is the operand that a product reads in place, and only a
 * tile's few hidden states are packed. */
#ifndef WEFT_LOSS_LOSS_H
#define WEFT_LOSS_LOSS_H

#include "kernel/kernels.h"

#include <weft/loss.h>

enum { WEFT_STRIP_CLASSES = 256, WEFT_STRIP_FLOATS = WEFT_STRIP_CLASSES * WEFT_LOSS_TOKENS };

/* One thread's part of the workspace. */
typedef struct weft_loss_scratch {
    weft_matmul_scratch matmul;
    float sums[WEFT_STRIP_FLOATS];
    uint16_t rounded[WEFT_STRIP_FLOATS]; /* a strip's gradient, as an operand of 16 bits */
} weft_loss_scratch;

typedef struct weft_loss {
    weft_cross_entropy_args args; /* with the defaults filled in */
    const weft_kernels *kernels;
    size_t features, classes, strips, threads;
    bool has_gradients;

    /* The workspace. The arrays are a tile's. */
    weft_loss_scratch *scratch;
    float *logits;               /* a strip after the other; only with gradients */
    weft_exp_sums *exp_sums;     /* for each strip */
    void *hidden;                /* [token][feature] */
    void *by_feature, *by_token; /* `hidden` packed, with that as the depth */
    float *grad_hidden;          /* [feature][WEFT_LOSS_TOKENS] */
} weft_loss;

/* Computes the losses, and adds to gradients that are zero. */
weft_status weft_loss_compute(const weft_loss *loss);

#endif
