/* The cost model that chooses the method. docs/attention.md describes it. */
#ifndef WEFT_ATTENTION_COST_H
#define WEFT_ATTENTION_COST_H

#include "attention/schedule.h"

typedef struct weft_choice {
    weft_method method;
    size_t team_size;
} weft_choice;

/* The cost of moving a byte and of one exchange, in floating-point operations. */
typedef struct weft_unit_costs {
    double byte, exchange;
} weft_unit_costs;

/* Unit costs are constants, so that a choice never varies between ranks or runs. */
weft_unit_costs weft_unit_costs_of(bool on_gpu, weft_dtype dtype, bool spans_hosts);

/* The cheapest choice that `wanted` allows; 0 allows any. All ranks get the same result. */
weft_choice weft_method_choose(weft_choice wanted, weft_unit_costs units, const weft_shape *shape,
                               const weft_shards *shards, const weft_schedule *schedule);

#endif
