/* The plan with the lowest peak, however slow. */
#ifndef WEFT_RECOMPUTE_MIN_PEAK_H
#define WEFT_RECOMPUTE_MIN_PEAK_H

#include "recompute/module_tree.h"

/* Writes that plan to `flags`, and the fewest bytes that any plan holds to `least_held`. */
weft_status weft_min_peak_plan(const weft_module_tree *tree, bool *flags, int64_t *least_held);

#endif
