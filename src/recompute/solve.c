#include "recompute/solve.h"

#include "base/numbers.h"
#include "base/settings.h"
#include "recompute/search.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    FIRST_LIMIT = 16, /* of a front. A narrow search finds a cutoff that keeps wide ones short */
    WIDENING = 8,
    MIN_DEFAULT_LIMIT = 256,
    SEARCH_EFFORT = 1 << 23, /* partial plans, from which the default limit follows */
    TOTAL_EFFORT = 1 << 25
};

/* Seconds closer than this ratio differ by rounding. */
#define SAME (1 - 1e-10)

typedef struct solver {
    const weft_module_tree *tree;
    int64_t budget;
    size_t limit, effort;
    weft_lower_bound bound;
    bool *trial, *best;
    weft_cost best_cost;
    double least_unexplored; /* no plan that the search passed over has fewer seconds */
} solver;

static double cutoff(const solver *self)
{
    return SAME * self->best_cost.seconds;
}

/* Searches with ever wider fronts, until none is truncated. Raises `*least` to a lower bound for
 * all plans within the bound's limits. Stops if the best plan is `over` the budget. */
static weft_status widen(solver *self, double *least, bool *over)
{
    weft_pareto_search search = {.limit = weft_min(FIRST_LIMIT, self->limit), .flags = self->trial};

    while (*least < cutoff(self)) {
        search.cutoff = cutoff(self);
        WEFT_TRY(weft_pareto_run(self->tree, &self->bound, &search));
        self->effort += search.effort;
        if (search.found) {
            const weft_cost cost = weft_tree_cost(self->tree, self->trial);
            if ((*over = cost.peak > self->budget))
                break;
            self->best_cost = cost;
            memcpy(self->best, self->trial, self->tree->count * sizeof *self->best);
        }
        *least = fmax(*least, search.least_dropped);
        if (search.limit == self->limit)
            break;
        search.limit = weft_min(WIDENING * search.limit, self->limit);
    }
    return WEFT_OK;
}

/* Searches the plans that hold from `low` to `high` bytes, which take `least` seconds or more.
 *
 * The room in mid-plan depends on what the other micro-batches hold, which is known only at the
 * end. So this assumes `low`, and splits the range if the best plan then breaks the budget. Only a
 * problem with both working memory and several micro-batches needs a split. */
static weft_status search_range(solver *self, int64_t low, int64_t high, double least)
{
    bool over = false;

    if (least < cutoff(self) && self->effort < TOTAL_EFFORT) {
        size_t multiplier = 0;
        self->bound.room = self->budget - weft_tree_other_bytes(self->tree, low);
        self->bound.most_held = high;
        weft_bound_compute(&self->bound, self->tree);
        self->effort += self->tree->count * WEFT_MULTIPLIERS;
        least = fmax(least, weft_bound_seconds(&self->bound, 0, 0, &multiplier));
        WEFT_TRY(widen(self, &least, &over));
    }
    if (!over) {
        self->least_unexplored = fmin(self->least_unexplored, least);
        return WEFT_OK;
    }
    const int64_t middle = low + (high - low) / 2;
    WEFT_TRY(search_range(self, middle + 1, high, least));
    return search_range(self, low, middle, least);
}

/* The most that each micro-batch can hold within `budget`, or -1. */
static int64_t most_held(const weft_module_tree *tree, int64_t budget)
{
    int64_t fits = -1;

    for (int64_t too_much = budget + 1; too_much - fits > 1;) {
        const int64_t held = fits + (too_much - fits) / 2;
        if (held + weft_tree_other_bytes(tree, held) <= budget)
            fits = held;
        else
            too_much = held;
    }
    return fits;
}

static int64_t most_working(const weft_module_tree *tree)
{
    int64_t most = 0;

    for (size_t at = 0; at < tree->count; at++)
        for (int kind = 0; kind < WEFT_CHOICES; kind++) {
            const int64_t working = tree->nodes[at].choices[kind].working;
            most = working < WEFT_UNLIMITED_BYTES ? weft_max_bytes(most, working) : most;
        }
    return most;
}

/* Plans that leave room for the most working memory all fit. So they need no splitting, and leave a
 * good cutoff and a narrow range for the rest. */
static weft_status search_all(solver *self, int64_t low)
{
    const int64_t high = most_held(self->tree, self->budget);
    const int64_t safe = most_held(self->tree, self->budget - most_working(self->tree));

    if (self->tree->problem.in_flight > 1 && low <= safe && safe < high) {
        WEFT_TRY(search_range(self, low, safe, 0));
        low = safe + 1;
    }
    return search_range(self, low, high, 0);
}

static weft_status optimise(solver *self, bool *recompute, weft_recompute_plan *plan)
{
    const weft_cost keeping_all = weft_tree_cost(self->tree, self->trial);
    int64_t least_held;

    WEFT_TRY(weft_min_peak_plan(self->tree, self->best, &least_held));
    self->best_cost = weft_tree_cost(self->tree, self->best);
    const int64_t least_budget = self->best_cost.peak;
    if (least_budget > self->budget) {
        plan->least_budget_bytes = least_budget;
        return WEFT_OK;
    }
    if (keeping_all.peak <= self->budget) {
        self->best_cost = keeping_all;
        memset(self->best, 0, self->tree->count * sizeof *self->best);
    }
    WEFT_TRY(search_all(self, least_held));

    const weft_cost cost = self->best_cost;
    const double loss =
        self->least_unexplored < cutoff(self) ? cost.seconds - self->least_unexplored : 0;
    *plan =
        (weft_recompute_plan){sizeof *plan, cost.peak, cost.held, least_budget, cost.seconds, loss};
    for (size_t i = 0; i < self->tree->count; i++)
        recompute[i] = self->best[i];
    return WEFT_OK;
}

weft_status weft_solve(const weft_module_tree *tree, bool *recompute, weft_recompute_plan *plan)
{
    const weft_recompute_problem *problem = &tree->problem;
    const size_t count = tree->count;
    solver self = {
        .tree = tree,
        .budget = problem->budget_bytes < WEFT_UNLIMITED_BYTES ? problem->budget_bytes
                                                               : WEFT_UNLIMITED_BYTES - 1,
        .limit = problem->front_limit ? (size_t)problem->front_limit
                                      : weft_max(MIN_DEFAULT_LIMIT, SEARCH_EFFORT / (count + 1)),
        .bound.nodes = weft_calloc((count + 1) * sizeof(weft_node_bound), "the solver"),
        .trial = weft_calloc(count * sizeof(bool), "the solver"),
        .best = weft_calloc(count * sizeof(bool), "the solver"),
        .least_unexplored = INFINITY};

    const weft_status status = self.bound.nodes && self.trial && self.best
                                   ? optimise(&self, recompute, plan)
                                   : WEFT_ERR_RESOURCE;
    free(self.bound.nodes);
    free(self.trial);
    free(self.best);
    return status;
}

weft_status weft_solve_prepare(const weft_recompute_problem *problem, const bool *recompute,
                               const weft_recompute_plan *plan, weft_module_tree *tree)
{
    WEFT_TRY(weft_tree_read(problem, tree));
    WEFT_TRY(weft_check_results(plan, "plan"));
    if (!recompute && tree->count > 0)
        return weft_fail(WEFT_ERR_INVALID, "recompute is NULL");
    return WEFT_OK;
}

weft_status weft_solve_check_budget(const weft_recompute_plan *plan, int64_t budget)
{
    if (plan->least_budget_bytes <= budget)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "the budget is %" PRId64 " bytes, but the smallest possible is %" PRId64,
                     budget, plan->least_budget_bytes);
}

weft_status weft_recompute_solve(const weft_recompute_problem *problem, bool *recompute,
                                 weft_recompute_plan *plan)
{
    weft_recompute_plan found = {.least_budget_bytes = -1};
    weft_module_tree tree;
    weft_status status = weft_solve_prepare(problem, recompute, plan, &tree);

    if (status == WEFT_OK)
        status = weft_solve(&tree, recompute, &found);
    if (status == WEFT_OK)
        status = weft_solve_check_budget(&found, tree.problem.budget_bytes);
    weft_write_results(plan, &found, sizeof found);
    weft_tree_free(&tree);
    return weft_in("recompute_solve", status);
}
