/* Finds the fastest plan, by carrying a Pareto front of partial plans from node to node. */
#include "recompute/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A list of recomputed modules, latest first. Plans share their common prefix. */
typedef struct history {
    int32_t module; /* -1: none */
    int32_t rest;   /* an index into the archive; -1: none */
} history;

/* A plan's choices up to some node. */
typedef struct partial {
    int64_t held;
    double seconds;
    double min_seconds; /* a lower bound for any whole plan with this prefix */
    history history;
} partial;

/* A Pareto front, sorted by rising memory and falling seconds. */
typedef struct front {
    partial *plans;
    size_t count;
} front;

typedef struct searcher {
    const weft_module_tree *tree;
    const weft_lower_bound *bound;
    weft_pareto_search *search;
    front *fronts; /* for each node, and for the end */
    history *archive;
    size_t archived, capacity;
} searcher;

static weft_status out_of_memory(size_t plans)
{
    return weft_fail(WEFT_ERR_RESOURCE, "cannot hold %zu partial plans: lower front_limit", plans);
}

/* The value that sorting would put at `rank`. Reorders `values`. */
static double select_value(double *values, size_t count, ptrdiff_t rank)
{
    for (ptrdiff_t first = 0, last = (ptrdiff_t)count - 1; first < last;) {
        const double pivot = values[rank];
        ptrdiff_t low = first, high = last;
        while (low <= high) {
            while (values[low] < pivot)
                low++;
            while (values[high] > pivot)
                high--;
            if (low <= high) {
                const double swapped = values[low];
                values[low++] = values[high];
                values[high--] = swapped;
            }
        }
        first = high < rank ? low : first;
        last = low > rank ? high : last;
    }
    return values[rank];
}

static weft_status truncate_front(front *self, weft_pareto_search *search)
{
    double *bounds = weft_calloc(self->count * sizeof *bounds, "thinning a front");
    size_t ties = search->limit, count = 0;

    if (!bounds)
        return WEFT_ERR_RESOURCE;
    for (size_t i = 0; i < self->count; i++)
        bounds[i] = self->plans[i].min_seconds;
    const double dropped = select_value(bounds, self->count, (ptrdiff_t)search->limit);
    for (size_t i = 0; i < self->count; i++)
        ties -= bounds[i] < dropped;
    free(bounds);

    for (const partial *plan = self->plans; plan < self->plans + self->count; plan++) {
        const bool wins_tie = plan->min_seconds == dropped && ties > 0;
        ties -= wins_tie;
        if (plan->min_seconds < dropped || wins_tie)
            self->plans[count++] = *plan;
    }
    self->count = count;
    search->least_dropped = fmin(search->least_dropped, dropped);
    return WEFT_OK;
}

/* Keeps the plans that can still fit and beat the cutoff, so all that survive truncation fit. */
static weft_status prune(searcher *self, size_t node)
{
    front *here = &self->fronts[node];
    size_t count = 0, multiplier = 0;

    self->search->effort += here->count;
    for (size_t i = 0; i < here->count; i++) {
        partial plan = here->plans[i];
        plan.min_seconds =
            plan.seconds + weft_bound_seconds(self->bound, node, plan.held, &multiplier);
        if (plan.min_seconds < self->search->cutoff)
            here->plans[count++] = plan;
    }
    here->count = count;
    return count > self->search->limit ? truncate_front(here, self->search) : WEFT_OK;
}

/* Makes room in each plan for one more recomputed module. */
static weft_status archive(searcher *self, front *here)
{
    const size_t needed = self->archived + here->count;

    if (needed > self->capacity) {
        history *grown =
            needed <= INT32_MAX ? realloc(self->archive, 2 * needed * sizeof *grown) : NULL;
        if (!grown)
            return out_of_memory(needed);
        self->archive = grown;
        self->capacity = 2 * needed;
    }
    for (size_t i = 0; i < here->count; i++) {
        history *latest = &here->plans[i].history;
        if (latest->module >= 0) {
            self->archive[self->archived] = *latest;
            *latest = (history){-1, (int32_t)self->archived++};
        }
    }
    return WEFT_OK;
}

/* Adds a plan that holds at least as much as the front's last, unless the last is as fast. */
static void append(front *self, partial plan)
{
    if (self->count > 0) {
        const partial *last = &self->plans[self->count - 1];
        if (last->seconds <= plan.seconds)
            return;
        self->count -= last->held == plan.held;
    }
    self->plans[self->count++] = plan;
}

/* Extends the plans at `node` by a choice, and merges them into the next node's front. */
static weft_status extend(searcher *self, size_t node, int kind)
{
    const weft_tree_choice *choice = &self->tree->nodes[node].choices[kind];
    const front *from = &self->fronts[node];
    front *to = &self->fronts[choice->next];
    front merged = {malloc((from->count + to->count) * sizeof *merged.plans), 0};
    size_t old = 0;

    if (!merged.plans)
        return out_of_memory(from->count + to->count);
    for (size_t i = 0; i < from->count; i++) {
        partial plan = from->plans[i];
        if (plan.held + choice->working > self->bound->room)
            break;
        plan.held += choice->held;
        plan.seconds += choice->seconds;
        if (kind == WEFT_RECOMPUTE)
            plan.history.module = (int32_t)self->tree->nodes[node].module;
        while (old < to->count && to->plans[old].held <= plan.held)
            append(&merged, to->plans[old++]);
        append(&merged, plan);
    }
    while (old < to->count)
        append(&merged, to->plans[old++]);
    free(to->plans);
    *to = merged;
    /* The end of a deep tree is reached from each of its levels. */
    return to->count > 2 * self->search->limit ? prune(self, choice->next) : WEFT_OK;
}

static weft_status visit_nodes(searcher *self)
{
    const size_t end = self->tree->count;

    self->fronts[0].plans = weft_calloc(sizeof(partial), "a front");
    if (!self->fronts[0].plans)
        return WEFT_ERR_RESOURCE;
    self->fronts[0].plans[self->fronts[0].count++].history = (history){-1, -1};
    for (size_t node = 0; node < end; node++) {
        front *here = &self->fronts[node];
        WEFT_TRY(prune(self, node));
        WEFT_TRY(archive(self, here));
        for (int kind = 0; kind < WEFT_CHOICES && here->count > 0; kind++)
            WEFT_TRY(extend(self, node, kind));
        free(here->plans);
        here->plans = NULL;
    }
    return prune(self, end);
}

static void write_flags(const searcher *self, history latest)
{
    memset(self->search->flags, 0, self->tree->count * sizeof(bool));
    for (;; latest = self->archive[latest.rest]) {
        if (latest.module >= 0)
            self->search->flags[latest.module] = true;
        if (latest.rest < 0)
            return;
    }
}

weft_status weft_pareto_run(const weft_module_tree *tree, const weft_lower_bound *bound,
                            weft_pareto_search *search)
{
    front *fronts = weft_calloc((tree->count + 1) * sizeof *fronts, "the fronts");
    searcher self = {.tree = tree, .bound = bound, .search = search, .fronts = fronts};

    if (!fronts)
        return WEFT_ERR_RESOURCE;
    search->least_dropped = INFINITY;
    search->effort = 0;
    const weft_status status = visit_nodes(&self);
    const front *last = &fronts[tree->count];
    search->found = status == WEFT_OK && last->count > 0;
    if (search->found)
        write_flags(&self, last->plans[last->count - 1].history);
    for (size_t i = 0; i <= tree->count; i++)
        free(fronts[i].plans);
    free(fronts);
    free(self.archive);
    return status;
}
