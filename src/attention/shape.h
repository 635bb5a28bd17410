/* The checked arguments of an attention call. */
#ifndef WEFT_ATTENTION_SHAPE_H
#define WEFT_ATTENTION_SHAPE_H

#include "attention/scores.h"
#include "attention/view.h"

#include <weft/attention.h>

typedef struct weft_shape {
    size_t batch, heads, kv_heads, head_size, value_size;
    double scale;
    weft_score_options scores;
    weft_dtype dtype, result_dtype;
    weft_compute_context compute;
} weft_shape;

/* The tensors of a pass. Each role is a bit of a weft_roles. */
typedef enum weft_role {
    WEFT_Q,
    WEFT_K,
    WEFT_V,
    WEFT_OUT,
    WEFT_LSE,
    WEFT_GRAD_OUT,
    WEFT_GRAD_Q,
    WEFT_GRAD_K,
    WEFT_GRAD_V,
    WEFT_DELTA, /* out . grad_out, which is all that the backward pass needs of out */
    WEFT_ROLES
} weft_role;

typedef unsigned weft_roles;

enum {
    WEFT_FORWARD_INPUTS = 1 << WEFT_Q | 1 << WEFT_K | 1 << WEFT_V,
    WEFT_FORWARD_RESULTS = 1 << WEFT_OUT | 1 << WEFT_LSE,
    WEFT_BACKWARD_INPUTS = WEFT_FORWARD_INPUTS | 1 << WEFT_LSE | 1 << WEFT_GRAD_OUT |
        1 << WEFT_DELTA,
    WEFT_BACKWARD_RESULTS = 1 << WEFT_GRAD_Q | 1 << WEFT_GRAD_K | 1 << WEFT_GRAD_V,
    WEFT_KEY_ROLES = 1 << WEFT_K | 1 << WEFT_V | 1 << WEFT_GRAD_K | 1 << WEFT_GRAD_V,
    WEFT_VALUE_ROLES = 1 << WEFT_V | 1 << WEFT_OUT | 1 << WEFT_GRAD_OUT | 1 << WEFT_GRAD_V,
};

static inline bool weft_roles_have(weft_roles roles, weft_role role)
{
    return (roles >> role & 1) != 0;
}

/* The elements of one token's head. */
static inline size_t weft_role_width(const weft_shape *shape, weft_role role)
{
    if (role == WEFT_LSE || role == WEFT_DELTA)
        return 1;
    return weft_roles_have(WEFT_VALUE_ROLES, role) ? shape->value_size : shape->head_size;
}

/* `shared_heads`, called `name`, each serve several of `heads`. */
weft_status weft_check_heads(int64_t batch, int64_t heads, const char *name, int64_t shared_heads,
                             size_t most_tokens, size_t mask_rows);
weft_status weft_check_arithmetic(weft_dtype dtype, double scale);

/* Fills in the defaults and the thread count. No rank has more than `most_tokens`. */
weft_status weft_shape_read(weft_shape *shape, const weft_attention_args *given,
                            weft_attention_args *args, size_t most_tokens, size_t mask_rows);

/* What the ranks compare of a shape, as weft_fields. */
enum { WEFT_SHAPE_FIELDS = 16 };
#define WEFT_SHAPE_FIELD_LIST                                                                 \
    {.name = "batch"}, {.name = "heads"}, {.name = "kv_heads"}, {.name = "head_size"},        \
        {.name = "value_size"}, {"type", WEFT_FIELD_DTYPE}, {"scale", WEFT_FIELD_REAL},       \
        {.name = "window"}, {"softcap", WEFT_FIELD_REAL}, {"dropout", WEFT_FIELD_REAL},       \
        {.name = "the number of alibi_slopes"}, {"the sum of alibi_slopes", WEFT_FIELD_REAL}, \
        {"alibi_slopes", WEFT_FIELD_DIGEST}, {.name = "the number of sinks"},                 \
        {"the sum of sinks", WEFT_FIELD_REAL},                                                \
    {                                                                                         \
        "sinks", WEFT_FIELD_DIGEST                                                            \
    }

void weft_shape_values(const weft_shape *shape, size_t window, int64_t values[WEFT_SHAPE_FIELDS]);

weft_view weft_view_of(weft_tensor tensor, weft_dtype dtype, size_t heads, size_t tokens,
                       size_t width);

/* Views of the caller's tensors, for all roles before WEFT_DELTA that the pass has. */
weft_status weft_shape_views(const weft_shape *shape, const weft_attention_args *args,
                             bool backward, size_t queries, size_t keys, weft_view *views);

#endif
