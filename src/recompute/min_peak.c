/* The plan with the lowest peak, however slow. */
#include "recompute/search.h"

#include <stdlib.h>
#include <string.h>

/* The last step of the path to a node that holds the fewest bytes. */
typedef struct path {
    int64_t held;
    size_t from;
    bool kind;
} path;

/* Finds the plan that holds least among those that never need more than `room`, if there is one. */
static bool hold_least(const weft_module_tree *tree, int64_t room, path *paths, bool *flags)
{
    for (size_t at = 0; at <= tree->count; at++)
        paths[at].held = at == 0 ? 0 : WEFT_UNLIMITED_BYTES;
    for (size_t at = 0; at < tree->count; at++)
        for (int kind = 0; kind < WEFT_CHOICES; kind++) {
            const weft_tree_choice *choice = &tree->nodes[at].choices[kind];
            const int64_t held = paths[at].held;
            if (held + choice->working <= room && held + choice->held < paths[choice->next].held)
                paths[choice->next] = (path){held + choice->held, at, kind};
        }
    if (paths[tree->count].held > room)
        return false;
    memset(flags, 0, tree->count * sizeof *flags);
    for (size_t at = tree->count; at > 0; at = paths[at].from)
        flags[tree->nodes[paths[at].from].module] = paths[at].kind;
    return true;
}

/* Less room can only mean more bytes held, which the other micro-batches multiply. This tries each
 * step of that trade-off. Each step rules out a choice for good, which bounds their number. */
weft_status weft_min_peak_plan(const weft_module_tree *tree, bool *flags, int64_t *least_held)
{
    path *paths = weft_calloc((tree->count + 1) * sizeof *paths, "the smallest plan");
    bool *trial = weft_calloc(tree->count * sizeof *trial, "the smallest plan");
    const weft_status status = paths && trial ? WEFT_OK : WEFT_ERR_RESOURCE;
    int64_t room = WEFT_UNLIMITED_BYTES - 1, least_peak = WEFT_UNLIMITED_BYTES;

    *least_held = WEFT_UNLIMITED_BYTES;
    while (status == WEFT_OK && hold_least(tree, room, paths, trial)) {
        const weft_cost cost = weft_tree_cost(tree, trial);
        if (cost.held < *least_held)
            *least_held = cost.held;
        if (cost.peak < least_peak) {
            least_peak = cost.peak;
            memcpy(flags, trial, tree->count * sizeof *flags);
        }
        room = least_peak - weft_tree_other_bytes(tree, cost.held) - 1;
    }
    free(paths);
    free(trial);
    return status;
}
