#include "recompute/module_tree.h"

#include "base/numbers.h"
#include "base/settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Sums below this are exact in a double. */
#define MAX_BYTES (INT64_C(1) << 53)
#define MAX_SECONDS 1e15

/* A module's links, as indices. */
typedef struct tree_links {
    int32_t first_child, next_sibling;
    int32_t node; /* -1 until the module has a node */
} tree_links;

static weft_status check_settings(const weft_recompute_problem *problem)
{
    if (problem->count > INT32_MAX)
        return weft_fail(WEFT_ERR_INVALID, "count is %zu, but must be at most %d", problem->count,
                         INT32_MAX);
    if (!problem->modules && problem->count > 0)
        return weft_fail(WEFT_ERR_INVALID, "modules is NULL");
    if (problem->static_bytes < 0 || problem->static_bytes > MAX_BYTES)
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
        if (sizes[i] < 0 || sizes[i] > MAX_BYTES)
            return weft_fail(WEFT_ERR_INVALID,
                             "module %zu has %s %" PRId64 ", but that must be from 0 to 2^53",
                             index, names[i], sizes[i]);
    if (!(module->seconds >= 0 && module->seconds <= MAX_SECONDS))
        return weft_fail(WEFT_ERR_INVALID,
                         "module %zu has seconds %g, but that must be from 0 to %g", index,
                         module->seconds, MAX_SECONDS);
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
    if (total * problem->in_flight > (double)MAX_BYTES)
        return weft_fail(WEFT_ERR_INVALID,
                         "the modules in flight add up to %g bytes, but must stay within 2^53",
                         total * problem->in_flight);
    return WEFT_OK;
}

/* Returns the first layer. */
static int32_t link_modules(const weft_recompute_problem *problem, tree_links *links)
{
    int32_t first_layer = -1;

    for (size_t i = 0; i < problem->count; i++)
        links[i] = (tree_links){-1, -1, -1};
    for (int32_t i = (int32_t)problem->count - 1; i >= 0; i--) {
        const int32_t parent = problem->modules[i].parent;
        int32_t *first = parent == WEFT_NO_PARENT ? &first_layer : &links[parent].first_child;
        links[i].next_sibling = *first;
        *first = i;
    }
    return first_layer;
}

/* The caller sets where recomputing leads, and subtracts what the children keep. */
static weft_tree_node node_of(const weft_recompute_problem *problem, size_t index, size_t next)
{
    const weft_recompute_module *module = &problem->modules[index];
    const int64_t comes_back = problem->count_recomputation ? module->kept_bytes : 0;
    const int64_t working =
        module->pinned ? WEFT_UNLIMITED_BYTES : weft_max_bytes(module->working_bytes, comes_back);

    return (weft_tree_node){
        index,
        {[WEFT_KEEP] = {next, module->kept_bytes, module->working_bytes, 0},
         [WEFT_RECOMPUTE] = {0, module->boundary_bytes, working, module->seconds}}};
}

/* Depth first, and without recursion, since a tree may be as deep as it is large. */
static weft_status lay_out(weft_module_tree *tree, tree_links *links)
{
    const weft_recompute_module *modules = tree->problem.modules;
    int32_t at = link_modules(&tree->problem, links);

    while (at >= 0) {
        const int32_t parent = modules[at].parent;
        if (parent != WEFT_NO_PARENT &&
            (tree->nodes[links[parent].node].choices[WEFT_KEEP].held -= modules[at].kept_bytes) < 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "module %d has kept_bytes %" PRId64
                             ", but that must include what its children keep, which is more",
                             parent, modules[parent].kept_bytes);
        links[at].node = (int32_t)tree->count;
        tree->nodes[tree->count] = node_of(&tree->problem, (size_t)at, tree->count + 1);
        tree->count++;

        int32_t next = links[at].first_child;
        for (; next < 0 && at >= 0; at = modules[at].parent) {
            tree->nodes[links[at].node].choices[WEFT_RECOMPUTE].next = tree->count;
            next = links[at].next_sibling;
        }
        at = next;
    }
    for (size_t i = 0; i < tree->problem.count; i++)
        if (links[i].node < 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "the parents of module %zu form a cycle, but must lead to a layer", i);
    return WEFT_OK;
}

weft_status weft_tree_read(const weft_recompute_problem *given, weft_module_tree *tree)
{
    weft_recompute_problem *problem = &tree->problem;

    *tree = (weft_module_tree){.count = 0};
    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "problem is NULL");
    WEFT_TRY(weft_read_options(given, problem, sizeof *problem, "problem"));
    if (problem->in_flight == 0)
        problem->in_flight = 1;
    WEFT_TRY(check_settings(problem));
    WEFT_TRY(check_modules(problem));

    tree_links *links = weft_calloc(problem->count * sizeof *links, "the modules");
    tree->nodes = weft_calloc(problem->count * sizeof *tree->nodes, "the modules");
    const weft_status status = links && tree->nodes ? lay_out(tree, links) : WEFT_ERR_RESOURCE;
    free(links);
    return status;
}

void weft_tree_free(weft_module_tree *tree)
{
    free(tree->nodes);
}

int64_t weft_tree_other_bytes(const weft_module_tree *tree, int64_t held)
{
    const double others = ceil((tree->problem.in_flight - 1) * (double)held);
    return tree->problem.static_bytes + (int64_t)fmin(others, (double)WEFT_UNLIMITED_BYTES);
}

weft_cost weft_tree_cost(const weft_module_tree *tree, const bool *flags)
{
    weft_cost cost = {0};
    int64_t top = 0; /* the most that one micro-batch needs at once */

    for (size_t at = 0; at < tree->count;) {
        const weft_tree_node *node = &tree->nodes[at];
        const weft_tree_choice *choice = &node->choices[flags[node->module]];
        top = weft_max_bytes(top, cost.held + choice->working);
        cost.held += choice->held;
        cost.seconds += choice->seconds;
        at = choice->next;
    }
    cost.peak = weft_max_bytes(top, cost.held) + weft_tree_other_bytes(tree, cost.held);
    return cost;
}
