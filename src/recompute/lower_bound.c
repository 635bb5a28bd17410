/* A Lagrangian lower bound on the seconds that a plan still takes, from each node on. */
#include "recompute/search.h"

#include <math.h>

enum { REFINEMENTS = 5, MIDDLE = WEFT_MULTIPLIERS / 2 };

/* Lowers a line by more than rounding may have raised it. */
#define SAFETY (1 - 1e-12)

/* Spreads from 0.01% to a factor of 20,000 on either side. Most plans need values near `middle`. */
static void spread_multipliers(double *multipliers, double middle)
{
    multipliers[0] = 0;
    multipliers[MIDDLE] = middle;
    for (int i = 1; i < MIDDLE; i++) {
        const double factor = exp(1e-4 * pow(1e5, (i - 1.0) / (MIDDLE - 2)));
        multipliers[MIDDLE - i] = middle / factor;
        multipliers[MIDDLE + i] = middle * factor;
    }
}

/* Lowers `node` to the bound for plans that start with `choice`. */
static void relax(const weft_lower_bound *bound, const weft_tree_choice *choice,
                  weft_node_bound *node)
{
    const weft_node_bound *after = &bound->nodes[choice->next];
    const int64_t least_room = weft_max_bytes(choice->working, choice->held + after->least_room);
    double at_least_room = 0;

    if (least_room > bound->room)
        return;
    if (least_room < node->least_room)
        node->least_room = least_room;
    /* The choice needs its least room, so a steeper line may pass through a flatter line's value
     * there. This brings the limits in mid-plan into the bound. */
    for (size_t i = 0; i < WEFT_MULTIPLIERS; i++) {
        const double multiplier = bound->multipliers[i];
        const double seconds = choice->seconds + after->intercepts[i] -
                               multiplier * (double)(least_room - choice->held);
        at_least_room = seconds > at_least_room ? seconds : at_least_room;
        const double intercept = at_least_room + multiplier * (double)least_room;
        if (intercept < node->intercepts[i])
            node->intercepts[i] = intercept;
    }
}

static void bound_nodes(weft_lower_bound *bound, const weft_module_tree *tree)
{
    weft_node_bound *end = &bound->nodes[tree->count];

    end->least_room = bound->room - bound->most_held;
    for (size_t i = 0; i < WEFT_MULTIPLIERS; i++)
        end->intercepts[i] = bound->multipliers[i] * (double)end->least_room;
    for (size_t at = tree->count; at-- > 0;) {
        weft_node_bound *node = &bound->nodes[at];
        node->least_room = WEFT_UNLIMITED_BYTES;
        for (size_t i = 0; i < WEFT_MULTIPLIERS; i++)
            node->intercepts[i] = INFINITY;
        for (int kind = 0; kind < WEFT_CHOICES; kind++)
            relax(bound, &tree->nodes[at].choices[kind], node);
    }
}

static double mean_multiplier(const weft_module_tree *tree)
{
    double seconds = 0, bytes = 1;

    for (size_t i = 0; i < tree->count; i++) {
        seconds += tree->problem.modules[i].seconds;
        bytes += (double)tree->problem.modules[i].kept_bytes;
    }
    return seconds / bytes;
}

void weft_bound_compute(weft_lower_bound *bound, const weft_module_tree *tree)
{
    double middle = mean_multiplier(tree);

    /* Each round centres the multipliers on the one that gave the best bound for the whole plan. */
    for (int round = 0; round < REFINEMENTS; round++) {
        size_t best = 0;
        spread_multipliers(bound->multipliers, middle);
        bound_nodes(bound, tree);
        weft_bound_seconds(bound, 0, 0, &best);
        if (best == 0 || best == MIDDLE)
            return;
        middle = bound->multipliers[best];
    }
}

double weft_bound_seconds(const weft_lower_bound *bound, size_t at, int64_t held,
                          size_t *multiplier)
{
    const weft_node_bound *node = &bound->nodes[at];
    const int64_t room = bound->room - held;
    double highest = -INFINITY;

    if (room < node->least_room)
        return INFINITY;
    /* The bounds have one maximum, which moves to higher multipliers as the room shrinks. */
    for (size_t i = *multiplier; i < WEFT_MULTIPLIERS; i++) {
        const double seconds = SAFETY * node->intercepts[i] - bound->multipliers[i] * (double)room;
        if (seconds < highest)
            break;
        highest = seconds;
        *multiplier = i;
    }
    return highest > 0 ? highest : 0;
}
