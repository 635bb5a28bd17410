#include "recompute/front.h"

#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A list of recomputed modules, latest first. Plans share their common past. */
typedef struct history {
    int32_t module; /* -1: none */
    int32_t rest;   /* an index into the archive; -1: none */
} history;

/* The choices up to some place. */
typedef struct partial {
    int64_t held;
    double seconds;
    double promise; /* the least seconds of any whole plan that begins so */
    history history;
} partial;

/* From little memory and many seconds to much and few. */
typedef struct front {
    partial *plans;
    size_t count;
} front;

typedef struct sweeper {
    const weft_forest *forest;
    const weft_outlook *outlook;
    weft_sweep *sweep;
    front *fronts; /* for each place, and for the end */
    history *archive;
    size_t archived, capacity;
} sweeper;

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

static weft_status thin(front *self, weft_sweep *sweep)
{
    double *promises = weft_calloc(self->count * sizeof *promises, "thinning a front");
    size_t ties = sweep->limit, count = 0;

    if (!promises)
        return WEFT_ERR_RESOURCE;
    for (size_t i = 0; i < self->count; i++)
        promises[i] = self->plans[i].promise;
    const double dropped = select_value(promises, self->count, (ptrdiff_t)sweep->limit);
    for (size_t i = 0; i < self->count; i++)
        ties -= promises[i] < dropped;
    free(promises);

    for (const partial *plan = self->plans; plan < self->plans + self->count; plan++) {
        const bool wins_tie = plan->promise == dropped && ties > 0;
        ties -= wins_tie;
        if (plan->promise < dropped || wins_tie)
            self->plans[count++] = *plan;
    }
    self->count = count;
    sweep->least_dropped = fmin(sweep->least_dropped, dropped);
    return WEFT_OK;
}

/* Leaves the plans that can still fit and beat the cutoff. So each survivor of thinning fits. */
static weft_status prune(sweeper *self, size_t place)
{
    front *here = &self->fronts[place];
    size_t count = 0, price = 0;

    self->sweep->effort += here->count;
    for (size_t i = 0; i < here->count; i++) {
        partial plan = here->plans[i];
        plan.promise = plan.seconds + weft_outlook_seconds(self->outlook, place, plan.held, &price);
        if (plan.promise < self->sweep->cutoff)
            here->plans[count++] = plan;
    }
    here->count = count;
    return count > self->sweep->limit ? thin(here, self->sweep) : WEFT_OK;
}

/* Makes room in each plan for one more recomputed module. */
static weft_status archive(sweeper *self, front *here)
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

/* Adds a plan that holds at least as much as the front's last, unless that is as good. */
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

/* Merges the plans at `place`, after `choice`, into the front where that leads. */
static weft_status advance(sweeper *self, size_t place, int choice)
{
    const weft_move *move = &self->forest->places[place].moves[choice];
    const front *from = &self->fronts[place];
    front *to = &self->fronts[move->next];
    front merged = {malloc((from->count + to->count) * sizeof *merged.plans), 0};
    size_t old = 0;

    if (!merged.plans)
        return out_of_memory(from->count + to->count);
    for (size_t i = 0; i < from->count; i++) {
        partial plan = from->plans[i];
        if (plan.held + move->working > self->outlook->room)
            break;
        plan.held += move->held;
        plan.seconds += move->seconds;
        if (choice == WEFT_RECOMPUTE)
            plan.history.module = (int32_t)self->forest->places[place].module;
        while (old < to->count && to->plans[old].held <= plan.held)
            append(&merged, to->plans[old++]);
        append(&merged, plan);
    }
    while (old < to->count)
        append(&merged, to->plans[old++]);
    free(to->plans);
    *to = merged;
    /* The end of a deep tree is reached from each of its levels. */
    return to->count > 2 * self->sweep->limit ? prune(self, move->next) : WEFT_OK;
}

static weft_status walk(sweeper *self)
{
    const size_t end = self->forest->count;

    self->fronts[0].plans = weft_calloc(sizeof(partial), "a front");
    if (!self->fronts[0].plans)
        return WEFT_ERR_RESOURCE;
    self->fronts[0].plans[self->fronts[0].count++].history = (history){-1, -1};
    for (size_t place = 0; place < end; place++) {
        front *here = &self->fronts[place];
        WEFT_TRY(prune(self, place));
        WEFT_TRY(archive(self, here));
        for (int choice = 0; choice < WEFT_CHOICES && here->count > 0; choice++)
            WEFT_TRY(advance(self, place, choice));
        free(here->plans);
        here->plans = NULL;
    }
    return prune(self, end);
}

static void write_choices(const sweeper *self, history latest)
{
    memset(self->sweep->choices, 0, self->forest->count * sizeof(bool));
    for (;; latest = self->archive[latest.rest]) {
        if (latest.module >= 0)
            self->sweep->choices[latest.module] = true;
        if (latest.rest < 0)
            return;
    }
}

weft_status weft_front_sweep(const weft_forest *forest, const weft_outlook *outlook,
                             weft_sweep *sweep)
{
    front *fronts = weft_calloc((forest->count + 1) * sizeof *fronts, "the fronts");
    sweeper self = {.forest = forest, .outlook = outlook, .sweep = sweep, .fronts = fronts};

    if (!fronts)
        return WEFT_ERR_RESOURCE;
    sweep->least_dropped = INFINITY;
    sweep->effort = 0;
    const weft_status status = walk(&self);
    const front *last = &fronts[forest->count];
    sweep->found = status == WEFT_OK && last->count > 0;
    if (sweep->found)
        write_choices(&self, last->plans[last->count - 1].history);
    for (size_t i = 0; i <= forest->count; i++)
        free(fronts[i].plans);
    free(fronts);
    free(self.archive);
    return status;
}
