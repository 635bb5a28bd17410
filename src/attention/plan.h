/* The state behind a public attention plan. */
#ifndef WEFT_ATTENTION_PLAN_H
#define WEFT_ATTENTION_PLAN_H

#include "attention/cost.h"
#include "group/group.h"

enum {
    WEFT_PLAN_SCHEDULES = 4, /* windows that a model's layers may alternate between at no cost */
    WEFT_PLAN_FIELDS = 9,
};

struct weft_attention_plan {
    weft_group *group;
    weft_mask mask;
    weft_shards shards;
    bool copies_layout; /* such a plan serves one batch, and the next wants the workspace again */
    weft_choice wanted;
    int64_t values[WEFT_PLAN_FIELDS]; /* what the ranks must agree on */
    weft_schedule schedules[WEFT_PLAN_SCHEDULES];
    size_t schedules_made;
};

#define WEFT_PLAN_FIELD_LIST                                                                    \
    {.name = "length"}, {.name = "causal"}, {.name = "the plan's window"},                      \
        {"documents", WEFT_FIELD_DIGEST}, {"intervals", WEFT_FIELD_DIGEST}, {.name = "layout"}, \
        {.name = "method"}, {.name = "team_size"},                                              \
    {                                                                                           \
        "the ranks' tokens", WEFT_FIELD_DIGEST                                                  \
    }

/* The names and kinds of the plan's values, followed by those of a pass. */
extern const weft_field weft_attention_fields[];

/* Fails, on this rank alone, unless `plan` and its group can take the call `name`. */
weft_status weft_plan_check(const weft_attention_plan *plan, const char *name);

/* The schedule for a call's `window`, with its mask set. */
weft_status weft_plan_schedule(weft_attention_plan *plan, int64_t window, weft_schedule **schedule);

#endif
