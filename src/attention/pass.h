/* A forward or backward pass whose arguments have been checked. */
#ifndef WEFT_ATTENTION_PASS_H
#define WEFT_ATTENTION_PASS_H

#include "attention/plan.h"

typedef struct weft_pass {
    weft_attention_plan *plan;
    weft_call_kind kind;
    uint64_t sequence;        /* among the group's collectives */
    weft_attention_args args; /* with defaults and strides filled in */
    size_t batch, heads, kv_heads, head_size, tokens, threads;

    /* In the workspace. A block is [k, v][batch][kv head][token][size], as long as its owner's. */
    float *scratch; /* weft_tile_scratch() for each thread */
    float *blocks[2];
    float *grads[3]; /* like blocks, with rows of weft_padded_size() */
    float *delta;    /* like lse */
} weft_pass;

/* Checks the arguments, finds the workspace and agrees with the other ranks. */
weft_status weft_pass_open(weft_pass *pass, weft_attention_plan *plan, weft_call_kind kind,
                           const weft_attention_args *args);

/* Floats of a block of `tokens`, and of its gradients. */
static inline size_t weft_block_floats(const weft_pass *pass, size_t tokens)
{
    return 2 * pass->batch * pass->kv_heads * tokens * pass->head_size;
}

static inline size_t weft_grad_floats(const weft_pass *pass, size_t tokens)
{
    return 2 * pass->batch * pass->kv_heads * tokens * weft_padded_size(pass->head_size);
}

#endif
