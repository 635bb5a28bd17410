/* Attention problems with their float64 answers. */
#ifndef WEFT_SUPPORT_ATTENTION_H
#define WEFT_SUPPORT_ATTENTION_H

#include "support/harness.h"

enum { Q, K, V, GRAD_OUT, OUT, GRAD_Q, GRAD_K, GRAD_V, TENSORS };

typedef struct shape {
    size_t batch, heads, kv_heads, size;
    weft_attention_options options; /* its size is filled in */
    weft_dtype dtype;               /* 0: float32 */
    double scale;
    int64_t window; /* of the call */
    bool float32_results;
    size_t value_size; /* 0: `size` */
    double softcap, dropout;
    bool has_slopes, has_sinks; /* problem_make draws them */
} shape;

/* The inputs are whole on every rank. The shards are [batch, tokens, heads, size] in memory, as
 * models keep them. */
typedef struct problem {
    shape shape;
    weft_attention_plan *plan;
    size_t length, tokens;
    int64_t *positions;
    float *whole[OUT];
    void *local[TENSORS];
    weft_attention_args args;
    weft_group *group;
    float *by_head; /* the slopes, the sinks and their gradient */
} problem;

/* Whether the shape's mask lets `query` see `key`, by the rules as the header words them. */
bool shape_sees(const shape *s, size_t row, size_t query, size_t key);

problem problem_make(weft_group *group, shape s);
void problem_free(problem *p);
size_t problem_bytes(const problem *p, int tensor);

/* Both passes. */
void problem_run(problem *p);
void problem_check(const problem *p);

#endif
