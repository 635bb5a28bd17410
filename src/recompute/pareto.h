/* The fastest walk, by carrying a Pareto front of partial plans from place to place. */
#ifndef WEFT_RECOMPUTE_PARETO_H
#define WEFT_RECOMPUTE_PARETO_H

#include "recompute/lower_bound.h"

typedef struct weft_pareto_search {
    size_t limit;  /* of a front; a longer one is thinned to its most promising plans */
    double cutoff; /* only walks of fewer seconds are wanted */
    bool *flags;   /* gets the fastest of those, if one is `found` */
    bool found;
    double least_dropped; /* no walk that thinning lost has fewer seconds; infinite if none was */
    size_t effort;        /* the partial plans that it looked at */
} weft_pareto_search;

weft_status weft_pareto_run(const weft_module_tree *tree, const weft_lower_bound *bound,
                            weft_pareto_search *search);

#endif
