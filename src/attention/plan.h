/* The inside of an attention plan: who holds which tokens, and which keys each query sees. */
#ifndef WEFT_ATTENTION_PLAN_H
#define WEFT_ATTENTION_PLAN_H

#include "group/group.h"

#include <weft/attention.h>

/* A rank's tokens: runs of global positions, in its local order. */
typedef struct weft_shard {
    size_t tokens;
    size_t run_count;
    weft_span runs[2];
} weft_shard;

struct weft_attention_plan {
    weft_group *group;
    weft_attention_options options; /* with the layout decided */
    size_t most_tokens;             /* on any rank */
    int32_t *first_key, *end_key;   /* for each of this rank's queries */
    float *workspace;
    size_t workspace_floats;
    weft_shard shards[]; /* by rank */
};

/* Makes the workspace at least this large. What it held is lost. */
weft_status weft_plan_reserve(weft_attention_plan *plan, size_t floats);

#endif
