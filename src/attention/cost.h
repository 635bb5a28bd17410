/* Choosing the method. docs/attention.md states the model. */
#ifndef WEFT_ATTENTION_COST_H
#define WEFT_ATTENTION_COST_H

#include "attention/schedule.h"

typedef struct weft_choice {
    weft_method method;
    size_t team_size;
} weft_choice;

/* The cheapest that `wanted` allows, where 0 allows any. All ranks come to the same. */
weft_choice weft_choose(weft_choice wanted, const weft_shape *shape, const weft_shards *shards,
                        const weft_schedule *schedule);

#endif
