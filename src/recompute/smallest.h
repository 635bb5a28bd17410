/* The plan with the lowest peak, however slow. */
#ifndef WEFT_RECOMPUTE_SMALLEST_H
#define WEFT_RECOMPUTE_SMALLEST_H

#include "recompute/forest.h"

/* Writes that plan to `choices`, and to `least_held` the least that any plan holds. */
weft_status weft_smallest_plan(const weft_forest *forest, bool *choices, int64_t *least_held);

#endif
