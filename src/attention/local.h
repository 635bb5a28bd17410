/* This rank's arithmetic in a pass, spread over its threads. */
#ifndef WEFT_ATTENTION_LOCAL_H
#define WEFT_ATTENTION_LOCAL_H

#include "attention/pass.h"

/* Copies this rank's keys and values into a block. */
void weft_local_pack(const weft_pass *pass, float *block);

/* Clears what the blocks add to. For the backward pass it also computes `delta`. */
void weft_local_begin(const weft_pass *pass);

/* Merges the attention over `owner`'s block into the output. */
void weft_local_forward(const weft_pass *pass, int owner, const float *block);

/* Adds to the queries' gradient, and sets `grads` to what they contribute to the block's. */
void weft_local_backward(const weft_pass *pass, int owner, const float *block, float *grads);

void weft_local_add(const weft_pass *pass, float *sum, const float *term, size_t floats);

/* Copies the finished gradients of this rank's block out. */
void weft_local_unpack(const weft_pass *pass, const float *grads);

#endif
