#include "recompute/forest.h"

#include "base/numbers.h"
#include "base/settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Sums below this are exact in a double. */
#define MOST_BYTES (INT64_C(1) << 53)
#define MOST_SECONDS 1e15

/* A module's links, as indices. */
typedef struct family {
    int32_t first_child, next_sibling;
    int32_t place; /* -1 until it has one */
} family;

static weft_status check_settings(const weft_recompute_problem *problem)
{
    if (problem->count > INT32_MAX)
        return weft_fail(WEFT_ERR_INVALID, "count is %zu, but must be at most %d", problem->count,
                         INT32_MAX);
    if (!problem->modules && problem->count > 0)
        return weft_fail(WEFT_ERR_INVALID, "modules is NULL");
    if (problem->static_bytes < 0 || problem->static_bytes > MOST_BYTES)
        return weft_fail(WEFT_ERR_INVALID,
                         "static_bytes is %" PRId64 ", but must be from 0 to 2^53",
                         problem->static_bytes);
    if (problem->budget_bytes < 0)
        return weft_fail(WEFT_ERR_INVALID, "budget_bytes is %" PRId64 ", but must not be negative",
                         problem->budget_bytes);
    if (!isfinite(problem->in_flight) || problem->in_flight < 1)
        return weft_fail(WEFT_ERR_INVALID, "in_flight is %g, but must be finite and at least 1",
                         problem->in_flight);
    if (problem->front_limit < 0)
        return weft_fail(WEFT_ERR_INVALID, "front_limit is %d, but must not be negative",
                         problem->front_limit);
    return WEFT_OK;
}

static weft_status check_module(const weft_recompute_module *module, size_t index, size_t count)
{
    static const char *const names[] = {"kept_bytes", "boundary_bytes", "working_bytes"};
    const int64_t sizes[] = {module->kept_bytes, module->boundary_bytes, module->working_bytes};

    if (module->parent < WEFT_NO_PARENT || module->parent >= (int64_t)count)
        return weft_fail(WEFT_ERR_INVALID,
                         "module %zu has parent %d, but that must be from -1 (none) to %zu", index,
                         module->parent, count - 1);
    for (size_t i = 0; i < WEFT_COUNT_OF(sizes); i++)
        if (sizes[i] < 0 || sizes[i] > MOST_BYTES)
            return weft_fail(WEFT_ERR_INVALID,
                             "module %zu has %s %" PRId64 ", but that must be from 0 to 2^53",
                             index, names[i], sizes[i]);
    if (!(module->seconds >= 0 && module->seconds <= MOST_SECONDS))
        return weft_fail(WEFT_ERR_INVALID,
                         "module %zu has seconds %g, but that must be from 0 to %g", index,
                         module->seconds, MOST_SECONDS);
    return WEFT_OK;
}

static weft_status check_modules(const weft_recompute_problem *problem)
{
    double total = 0;

    for (size_t i = 0; i < problem->count; i++) {
        const weft_recompute_module *module = &problem->modules[i];
        WEFT_TRY(check_module(module, i, problem->count));
        total += (double)module->boundary_bytes;
        total += module->parent == WEFT_NO_PARENT ? (double)module->kept_bytes : 0;
    }
    if (total * problem->in_flight > (double)MOST_BYTES)
        return weft_fail(WEFT_ERR_INVALID,
                         "the modules in flight add up to %g bytes, but must stay within 2^53",
                         total * problem->in_flight);
    return WEFT_OK;
}

/* Returns the first layer. */
static int32_t link_families(const weft_recompute_problem *problem, family *families)
{
    int32_t first_layer = -1;

    for (size_t i = 0; i < problem->count; i++)
        families[i] = (family){-1, -1, -1};
    for (int32_t i = (int32_t)problem->count - 1; i >= 0; i--) {
        const int32_t parent = problem->modules[i].parent;
        int32_t *first = parent == WEFT_NO_PARENT ? &first_layer : &families[parent].first_child;
        families[i].next_sibling = *first;
        *first = i;
    }
    return first_layer;
}

/* Lacks only where recomputing leads, and the children's share of what it keeps. */
static weft_place place_of(const weft_recompute_problem *problem, size_t index, size_t next)
{
    const weft_recompute_module *module = &problem->modules[index];
    const int64_t comes_back = problem->count_recomputation ? module->kept_bytes : 0;
    const int64_t working =
        module->pinned ? WEFT_UNLIMITED_BYTES : weft_more_bytes(module->working_bytes, comes_back);

    return (weft_place){index,
                        {[WEFT_KEEP] = {next, module->kept_bytes, module->working_bytes, 0},
                         [WEFT_RECOMPUTE] = {0, module->boundary_bytes, working, module->seconds}}};
}

/* Depth first, and without recursion, since a tree may be as deep as it is large. */
static weft_status lay_out(weft_forest *forest, family *families)
{
    const weft_recompute_module *modules = forest->problem.modules;
    int32_t at = link_families(&forest->problem, families);

    while (at >= 0) {
        const int32_t parent = modules[at].parent;
        if (parent != WEFT_NO_PARENT &&
            (forest->places[families[parent].place].moves[WEFT_KEEP].held -=
             modules[at].kept_bytes) < 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "module %d has kept_bytes %" PRId64
                             ", but that must include what its children keep, which is more",
                             parent, modules[parent].kept_bytes);
        families[at].place = (int32_t)forest->count;
        forest->places[forest->count] = place_of(&forest->problem, (size_t)at, forest->count + 1);
        forest->count++;

        int32_t next = families[at].first_child;
        for (; next < 0 && at >= 0; at = modules[at].parent) {
            forest->places[families[at].place].moves[WEFT_RECOMPUTE].next = forest->count;
            next = families[at].next_sibling;
        }
        at = next;
    }
    for (size_t i = 0; i < forest->problem.count; i++)
        if (families[i].place < 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "the parents of module %zu form a cycle, but must lead to a layer", i);
    return WEFT_OK;
}

weft_status weft_forest_read(const weft_recompute_problem *given, weft_forest *forest)
{
    weft_recompute_problem *problem = &forest->problem;

    *forest = (weft_forest){.count = 0};
    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "problem is NULL");
    WEFT_TRY(weft_read_options(given, problem, sizeof *problem, "problem"));
    if (problem->in_flight == 0)
        problem->in_flight = 1;
    WEFT_TRY(check_settings(problem));
    WEFT_TRY(check_modules(problem));

    family *families = weft_calloc(problem->count * sizeof *families, "the modules");
    forest->places = weft_calloc(problem->count * sizeof *forest->places, "the modules");
    const weft_status status =
        families && forest->places ? lay_out(forest, families) : WEFT_ERR_RESOURCE;
    free(families);
    return status;
}

void weft_forest_free(weft_forest *forest)
{
    free(forest->places);
}

int64_t weft_forest_beside(const weft_forest *forest, int64_t held)
{
    const double others = ceil((forest->problem.in_flight - 1) * (double)held);
    return forest->problem.static_bytes + (int64_t)fmin(others, (double)WEFT_UNLIMITED_BYTES);
}

weft_cost weft_forest_cost(const weft_forest *forest, const bool *choices)
{
    weft_cost cost = {0};

    for (size_t at = 0; at < forest->count;) {
        const weft_place *place = &forest->places[at];
        const weft_move *move = &place->moves[choices[place->module]];
        cost.top = weft_more_bytes(cost.top, cost.held + move->working);
        cost.held += move->held;
        cost.seconds += move->seconds;
        at = move->next;
    }
    cost.top = weft_more_bytes(cost.top, cost.held);
    cost.peak = cost.top + weft_forest_beside(forest, cost.held);
    return cost;
}
