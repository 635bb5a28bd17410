/* Random problems, and the cost of a plan as the header defines it. */
#ifndef WEFT_RECOMPUTE_PROBLEMS_H
#define WEFT_RECOMPUTE_PROBLEMS_H

#include "support/harness.h"

#include <weft/recompute.h>

#include <math.h>

typedef struct tally {
    int64_t held, top, peak;
    double seconds;
    size_t recomputed;
} tally;

static inline void tally_children(const weft_recompute_problem *problem, const bool *recompute,
                                  int32_t parent, tally *sum)
{
    for (int32_t i = 0; i < (int32_t)problem->count; i++) {
        const weft_recompute_module *module = &problem->modules[i];
        if (module->parent != parent)
            continue;
        int64_t working = module->working_bytes;
        if (recompute[i] && problem->count_recomputation && module->kept_bytes > working)
            working = module->kept_bytes;
        if (sum->held + working > sum->top)
            sum->top = sum->held + working;
        if (recompute[i]) {
            sum->held += module->boundary_bytes;
            sum->seconds += module->pinned ? INFINITY : module->seconds;
            sum->recomputed++;
            continue;
        }
        sum->held += module->kept_bytes;
        for (size_t j = 0; j < problem->count; j++)
            sum->held -= problem->modules[j].parent == i ? problem->modules[j].kept_bytes : 0;
        tally_children(problem, recompute, i, sum);
    }
}

/* A plan that recomputes a pinned module takes for ever. */
static inline tally cost_of_plan(const weft_recompute_problem *problem, const bool *recompute)
{
    const double others = problem->in_flight > 0 ? problem->in_flight - 1 : 0;
    tally sum = {0};

    tally_children(problem, recompute, WEFT_NO_PARENT, &sum);
    sum.peak = problem->static_bytes + (int64_t)ceil(others * (double)sum.held) +
               (sum.top > sum.held ? sum.top : sum.held);
    return sum;
}

static inline bool same_seconds(double a, double b)
{
    return fabs(a - b) <= 1e-9 * fmax(a, b);
}

/* The plan fits, is what it says, and has no recomputed module inside another. */
static inline void check_plan(const weft_recompute_problem *problem, const bool *recompute,
                              const weft_recompute_plan *plan)
{
    tally sum = cost_of_plan(problem, recompute);

    CHECK(sum.peak <= problem->budget_bytes);
    CHECK_EQ(plan->peak_bytes, sum.peak);
    CHECK_EQ(plan->held_bytes, sum.held);
    CHECK(isfinite(sum.seconds) && same_seconds(plan->extra_seconds, sum.seconds));
    for (size_t i = 0; i < problem->count; i++)
        sum.recomputed -= recompute[i];
    CHECK_EQ(sum.recomputed, 0);
}

/* Trees of up to `scale` bytes a module, whose parents come before or after them. A small scale
 * gives ties and zeros. */
static inline void random_modules(uint64_t *seed, weft_recompute_module *modules, size_t count,
                                  uint64_t scale)
{
    const bool backwards = test_random(seed, 2), working = test_random(seed, 2);

    for (size_t i = 0; i < count; i++) {
        const size_t parent = test_random(seed, i + i / 2 + 1);
        modules[backwards ? count - 1 - i : i] = (weft_recompute_module){
            .parent =
                parent >= i ? WEFT_NO_PARENT : (int32_t)(backwards ? count - 1 - parent : parent),
            .pinned = test_random(seed, 10) == 0,
            .kept_bytes = (int64_t)test_random(seed, scale),
            .boundary_bytes = (int64_t)test_random(seed, scale / 2),
            .working_bytes = working ? (int64_t)test_random(seed, 3 * scale) : 0,
            .seconds = 1e-3 * (double)test_random(seed, scale)};
    }
    for (size_t i = count; i-- > 0;) {
        const weft_recompute_module *module = &modules[backwards ? count - 1 - i : i];
        if (module->parent != WEFT_NO_PARENT) {
            modules[module->parent].kept_bytes += module->kept_bytes;
            modules[module->parent].seconds += module->seconds;
        }
    }
}

#endif
