/* A checked problem, with its trees laid out so that a plan is a walk from place 0 to the end. */
#ifndef WEFT_RECOMPUTE_FOREST_H
#define WEFT_RECOMPUTE_FOREST_H

#include "base/error.h"

#include <weft/recompute.h>

/* More than any peak, and small enough to add to one. */
#define WEFT_UNLIMITED_BYTES (INT64_C(1) << 61)

enum { WEFT_KEEP, WEFT_RECOMPUTE, WEFT_CHOICES };

/* A choice for a module. Keeping it leads on to its children, and recomputing it skips them. */
typedef struct weft_move {
    size_t next;
    int64_t held;    /* from here on */
    int64_t working; /* beyond what was held before; unlimited if the choice is forbidden */
    double seconds;
} weft_move;

typedef struct weft_place {
    size_t module;
    weft_move moves[WEFT_CHOICES];
} weft_place;

typedef struct weft_forest {
    weft_recompute_problem problem;
    size_t count;
    weft_place *places; /* the modules in the order in which they start */
} weft_forest;

/* What a walk adds up to. */
typedef struct weft_cost {
    int64_t held;
    int64_t top;  /* the most that one micro-batch needs at once */
    int64_t peak; /* with static memory and the other micro-batches */
    double seconds;
} weft_cost;

/* Call weft_forest_free whatever this returns. */
weft_status weft_forest_read(const weft_recompute_problem *given, weft_forest *forest);
void weft_forest_free(weft_forest *forest);

/* Static memory and the other micro-batches, if each holds `held`. */
int64_t weft_forest_beside(const weft_forest *forest, int64_t held);

/* `choices` has a flag for each module. */
weft_cost weft_forest_cost(const weft_forest *forest, const bool *choices);

static inline int64_t weft_more_bytes(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

#endif
