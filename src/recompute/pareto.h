/* Finds the fastest plan, by carrying a Pareto front of partial plans from node to node. */
#ifndef WEFT_RECOMPUTE_PARETO_H
#define WEFT_RECOMPUTE_PARETO_H

#include "recompute/lower_bound.h"

typedef struct weft_pareto_search {
    size_t limit;  /* of a front; a longer one keeps the plans with the best lower bounds */
    double cutoff; /* only plans of fewer seconds are wanted */
    bool *flags;   /* gets the fastest such plan, if one is `found` */
    bool found;
    double least_dropped; /* a lower bound on the seconds of truncated plans; infinite if none */
    size_t effort;        /* the number of partial plans examined */
} weft_pareto_search;

weft_status weft_pareto_run(const weft_module_tree *tree, const weft_lower_bound *bound,
                            weft_pareto_search *search);

#endif
