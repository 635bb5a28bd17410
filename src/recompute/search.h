/* The three searches from which solve.c makes a plan. */
#ifndef WEFT_RECOMPUTE_SEARCH_H
#define WEFT_RECOMPUTE_SEARCH_H

#include "recompute/module_tree.h"

enum { WEFT_MULTIPLIERS = 64 };

/* With a multiplier that turns bytes into seconds, the best plan is a shortest path. Each
 * multiplier gives a line below the remaining seconds, as a function of the room that is left. */
typedef struct weft_node_bound {
    int64_t least_room;
    double intercepts[WEFT_MULTIPLIERS];
} weft_node_bound;

typedef struct weft_lower_bound {
    int64_t room;                         /* for one micro-batch, at any moment */
    int64_t most_held;                    /* at the end; at most `room` */
    double multipliers[WEFT_MULTIPLIERS]; /* seconds per byte, rising from 0 */
    weft_node_bound *nodes;               /* for each node, and for the end */
} weft_lower_bound;

/* Fills in the multipliers and the nodes' bounds. */
void weft_bound_compute(weft_lower_bound *bound, const weft_module_tree *tree);

/* A lower bound on the seconds from node `at` on for a plan that holds `held`; infinity if none
 * fits. `*multiplier` is the index to start at: 0, or as a call with less `held` left it. */
double weft_bound_seconds(const weft_lower_bound *bound, size_t at, int64_t held,
                          size_t *multiplier);

typedef struct weft_pareto_search {
    size_t limit;  /* of a front; a longer one keeps the plans with the best lower bounds */
    double cutoff; /* only plans of fewer seconds are wanted */
    bool *flags;   /* gets the fastest such plan, if one is `found` */
    bool found;
    double least_dropped; /* a lower bound on the seconds of truncated plans; infinite if none */
    size_t effort;        /* the number of partial plans examined */
} weft_pareto_search;

/* Finds the fastest plan. */
weft_status weft_pareto_run(const weft_module_tree *tree, const weft_lower_bound *bound,
                            weft_pareto_search *search);

/* Writes the plan with the lowest peak to `flags`, and the fewest bytes that any plan holds to
 * `least_held`. */
weft_status weft_min_peak_plan(const weft_module_tree *tree, bool *flags, int64_t *least_held);

#endif
