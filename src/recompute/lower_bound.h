/* What the rest of a walk must cost at least, from each place on. */
#ifndef WEFT_RECOMPUTE_LOWER_BOUND_H
#define WEFT_RECOMPUTE_LOWER_BOUND_H

#include "recompute/module_tree.h"

enum { WEFT_MULTIPLIERS = 64 };

/* Put a price on memory, and the cheapest walk is a shortest path. That gives a line under the
 * seconds that are still to come, as a function of the room that is left. */
typedef struct weft_node_bound {
    int64_t least_room;
    double intercepts[WEFT_MULTIPLIERS];
} weft_node_bound;

typedef struct weft_lower_bound {
    int64_t room;                         /* for one micro-batch, at any moment */
    int64_t most_held;                    /* at the end; at most `room` */
    double multipliers[WEFT_MULTIPLIERS]; /* seconds a byte, rising from 0 */
    weft_node_bound *nodes;               /* for each place, and for the end */
} weft_lower_bound;

/* Fills in the prices and the prospects. */
void weft_bound_compute(weft_lower_bound *bound, const weft_module_tree *tree);

/* The least seconds from `node` on for a walk that holds `held`, or infinity if none fits.
 * `*price` is where to start looking: 0, or as a call with less `held` left it. */
double weft_bound_seconds(const weft_lower_bound *bound, size_t at, int64_t held,
                          size_t *multiplier);

#endif
