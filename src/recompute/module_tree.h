/* A checked problem, as its modules in preorder. A plan is a path from node 0 to the end. */
#ifndef WEFT_RECOMPUTE_MODULE_TREE_H
#define WEFT_RECOMPUTE_MODULE_TREE_H

#include "base/error.h"

#include <weft/recompute.h>

/* More than any peak, and small enough to add to one. */
#define WEFT_UNLIMITED_BYTES (INT64_C(1) << 61)

enum { WEFT_KEEP, WEFT_RECOMPUTE, WEFT_CHOICES };

/* A choice for a module. Keeping it leads on to its children, and recomputing it skips them. */
typedef struct weft_tree_choice {
    size_t next;
    int64_t held;    /* from this node on */
    int64_t working; /* beyond what was held before; unlimited if the choice is forbidden */
    double seconds;
} weft_tree_choice;

typedef struct weft_tree_node {
    size_t module;
    weft_tree_choice choices[WEFT_CHOICES];
} weft_tree_node;

typedef struct weft_module_tree {
    weft_recompute_problem problem;
    size_t count;
    weft_tree_node *nodes; /* the modules in the order in which they start */
} weft_module_tree;

/* The memory and time of a plan. */
typedef struct weft_cost {
    int64_t held;
    int64_t peak; /* with static memory and the other micro-batches */
    double seconds;
} weft_cost;

/* Call weft_tree_free whatever this returns. */
weft_status weft_tree_read(const weft_recompute_problem *given, weft_module_tree *tree);
void weft_tree_free(weft_module_tree *tree);

/* Static memory and the other micro-batches, if each holds `held`. */
int64_t weft_tree_other_bytes(const weft_module_tree *tree, int64_t held);

/* `flags` says for each module whether it is recomputed. */
weft_cost weft_tree_cost(const weft_module_tree *tree, const bool *flags);

static inline int64_t weft_max_bytes(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

#endif
