/* What the rest of a walk must cost at least, from each place on. */
#ifndef WEFT_RECOMPUTE_OUTLOOK_H
#define WEFT_RECOMPUTE_OUTLOOK_H

#include "recompute/forest.h"

enum { WEFT_PRICES = 64 };

/* Put a price on memory, and the cheapest walk is a shortest path. That gives a line under the
 * seconds that are still to come, as a function of the room that is left. */
typedef struct weft_prospect {
    int64_t least_room;
    double intercepts[WEFT_PRICES];
} weft_prospect;

typedef struct weft_outlook {
    int64_t room;               /* for one micro-batch, at any moment */
    int64_t most_held;          /* at the end; at most `room` */
    double prices[WEFT_PRICES]; /* seconds a byte, rising from 0 */
    weft_prospect *prospects;   /* for each place, and for the end */
} weft_outlook;

/* Fills in the prices and the prospects. */
void weft_outlook_survey(weft_outlook *outlook, const weft_forest *forest);

/* The least seconds from `place` on for a walk that holds `held`, or infinity if none fits.
 * `*price` is where to start looking: 0, or as a call with less `held` left it. */
double weft_outlook_seconds(const weft_outlook *outlook, size_t place, int64_t held, size_t *price);

#endif
