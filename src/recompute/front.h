/* The fastest walk, by carrying a Pareto front of partial plans from place to place. */
#ifndef WEFT_RECOMPUTE_FRONT_H
#define WEFT_RECOMPUTE_FRONT_H

#include "recompute/outlook.h"

typedef struct weft_sweep {
    size_t limit;  /* of a front; a longer one is thinned to its most promising plans */
    double cutoff; /* only walks of fewer seconds are wanted */
    bool *choices; /* gets the fastest of those, if one is `found` */
    bool found;
    double least_dropped; /* no walk that thinning lost has fewer seconds; infinite if none was */
    size_t effort;        /* the partial plans that it looked at */
} weft_sweep;

weft_status weft_front_sweep(const weft_forest *forest, const weft_outlook *outlook,
                             weft_sweep *sweep);

#endif
