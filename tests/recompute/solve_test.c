/* The solver against brute force, dynamic programming over bytes, and published optima. */
#include "problems.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_FOR_BRUTE_FORCE = 11, BUDGETS = 6 };

static const double in_flights[] = {0, 1, 2, 2.5, 7};

static size_t tally_all_plans(const weft_recompute_problem *problem, tally *all)
{
    size_t count = 0;

    for (unsigned subset = 0; subset < 1U << problem->count; subset++) {
        bool recompute[MOST_FOR_BRUTE_FORCE] = {false};
        for (size_t i = 0; i < problem->count; i++)
            recompute[i] = subset >> i & 1;
        all[count] = cost_of_plan(problem, recompute);
        count += isfinite(all[count].seconds) != 0;
    }
    return count;
}

/* Returns whether truncating the fronts lost time. */
static bool compare_at_budget(weft_recompute_problem problem, const tally *all, size_t count)
{
    bool recompute[MOST_FOR_BRUTE_FORCE];
    weft_recompute_plan plan = {sizeof plan};
    double fastest = INFINITY;
    int64_t least = INT64_MAX;

    for (size_t i = 0; i < count; i++) {
        least = all[i].peak < least ? all[i].peak : least;
        if (all[i].peak <= problem.budget_bytes)
            fastest = fmin(fastest, all[i].seconds);
    }
    const weft_status status = weft_recompute_solve(&problem, recompute, &plan);
    CHECK_EQ(plan.least_budget_bytes, least);
    CHECK_EQ(status, isfinite(fastest) ? WEFT_OK : WEFT_ERR_INVALID);
    if (status != WEFT_OK)
        return false;
    check_plan(&problem, recompute, &plan);
    CHECK(same_seconds(plan.extra_seconds, fastest) && plan.loss_seconds == 0);

    problem.front_limit = 1;
    CHECK_OK(weft_recompute_solve(&problem, recompute, &plan));
    check_plan(&problem, recompute, &plan);
    CHECK(plan.extra_seconds - plan.loss_seconds <= fastest * (1 + 1e-9) + 1e-12);
    return !same_seconds(plan.extra_seconds, fastest);
}

static void equals_brute_force(weft_test *t)
{
    static const uint64_t scales[] = {4, 100, 1ULL << 36};
    static tally all[1 << MOST_FOR_BRUTE_FORCE];
    const uint64_t rounds = test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 300 : 3000);
    uint64_t seed = test_setting("WEFT_TEST_SEED", 1) + (uint64_t)t->rank;
    int truncated = 0;

    for (uint64_t round = 0; round < rounds; round++) {
        weft_recompute_module modules[MOST_FOR_BRUTE_FORCE];
        weft_recompute_problem problem = {
            .size = sizeof problem,
            .modules = modules,
            .count = test_random(&seed, MOST_FOR_BRUTE_FORCE + 1),
            .static_bytes = 1 + (int64_t)test_random(&seed, 50),
            .in_flight = in_flights[test_random(&seed, WEFT_COUNT_OF(in_flights))],
            .count_recomputation = (int32_t)test_random(&seed, 2)};
        random_modules(&seed, modules, problem.count, scales[round % WEFT_COUNT_OF(scales)]);
        const size_t count = tally_all_plans(&problem, all);
        /* Just what some plan needs, and a byte less. */
        for (int i = 0; i < BUDGETS; i++) {
            problem.budget_bytes = all[test_random(&seed, count)].peak - i % 2;
            truncated += compare_at_budget(problem, all, count);
        }
    }
    CHECK(truncated > 0);
}

/* Too many modules for brute force, but so few bytes that a table can list every sum. */
static void equals_a_table_over_bytes(weft_test *t)
{
    enum { COUNT = 300, SCALE = 60, MOST = COUNT * SCALE };
    static weft_recompute_module modules[COUNT];
    static double fastest[MOST], next[MOST];
    uint64_t seed = 2 + (uint64_t)t->rank;

    for (int round = 0; round < (TEST_SANITIZED ? 4 : 20); round++) {
        const int64_t budget = MOST / 6 + (int64_t)test_random(&seed, MOST / 4);
        for (int64_t held = 0; held <= budget; held++)
            fastest[held] = held == 0 ? 0 : INFINITY;
        for (int i = 0; i < COUNT; i++) {
            const int64_t kept = 8 + (int64_t)test_random(&seed, SCALE - 8);
            /* Seconds that follow bytes make it hard, and gradients fill memory from the end. */
            const weft_recompute_module m = modules[i] = (weft_recompute_module){
                .parent = WEFT_NO_PARENT,
                .kept_bytes = kept,
                .boundary_bytes = (int64_t)test_random(&seed, 4),
                .working_bytes = round % 2 ? (budget - 100) * (COUNT - i) / COUNT : 0,
                .seconds = (double)kept + 1e-3 * (double)test_random(&seed, 9000)};
            for (int64_t held = 0; held <= budget + SCALE; held++)
                next[held] = INFINITY;
            for (int64_t held = 0; held + m.working_bytes <= budget; held++) {
                double *keeping = &next[held + kept], *recomputing = &next[held + m.boundary_bytes];
                *keeping = fmin(*keeping, fastest[held]);
                *recomputing = fmin(*recomputing, fastest[held] + m.seconds);
            }
            memcpy(fastest, next, sizeof fastest);
        }
        double want = INFINITY;
        for (int64_t held = 0; held <= budget; held++)
            want = fmin(want, fastest[held]);

        const weft_recompute_problem problem = {sizeof problem, modules, COUNT,
                                                .budget_bytes = budget};
        bool recompute[COUNT];
        weft_recompute_plan plan = {sizeof plan};
        CHECK_OK(weft_recompute_solve(&problem, recompute, &plan));
        check_plan(&problem, recompute, &plan);
        CHECK(same_seconds(plan.extra_seconds, want) && plan.loss_seconds == 0);
    }
}

/* The profile in the tests of MindSpeed's solver, in MiB and milliseconds. */
typedef struct part {
    int64_t kept, boundary;
    double time;
} part;

static const part whole_layer = {3312, 64, 100.179};
static const struct {
    part whole;
    size_t count;
    part children[4];
} published[] = {{{384, 64, 1.971}, 0, {{0}}},
                 {{1792, 80, 50.975},
                  4,
                  {{192, 64, 9.331}, {0, 64, 1.735}, {1664, 208, 22.879}, {64, 64, 8.334}}},
                 {{384, 64, 1.891}, 0, {{0}}},
                 {{752, 64, 38.396}, 3, {{172, 64, 9.366}, {172, 64, 8.879}, {64, 172, 13.798}}}};

static int32_t add_module(weft_recompute_module *modules, size_t *count, int32_t parent, part size)
{
    modules[*count] = (weft_recompute_module){.parent = parent,
                                              .kept_bytes = size.kept,
                                              .boundary_bytes = size.boundary,
                                              .seconds = size.time};
    return (int32_t)(*count)++;
}

/* In that model a parent with a recomputed child counts as the sum of its children, whatever it
 * kept itself. So each allowed subset of children is an alternative to recomputing the parent, and
 * alternatives are modules nested in each other. */
static void add_published_layer(weft_recompute_module *modules, size_t *count)
{
    const int32_t layer = add_module(modules, count, WEFT_NO_PARENT, whole_layer);

    for (size_t i = 0; i < WEFT_COUNT_OF(published); i++) {
        int32_t innermost = add_module(modules, count, layer, published[i].whole);
        for (unsigned subset = 1; subset + 1 < 1U << published[i].count; subset++) {
            part sum = {.kept = published[i].whole.kept};
            bool allowed = true;
            for (size_t j = 0; j < published[i].count; j++) {
                const part child = published[i].children[j];
                const bool chosen = subset >> j & 1;
                allowed &= !chosen || child.kept >= child.boundary;
                sum.boundary += chosen ? child.boundary : child.kept;
                sum.time += chosen ? child.time : 0;
            }
            if (allowed)
                innermost = add_module(modules, count, innermost, sum);
        }
    }
}

static void reaches_the_optima_of_a_published_profile(weft_test *t)
{
    static const struct {
        int64_t layers, in_flight, gib;
        double optimum;
    } cases[] = {{10, 1, 52, 0},     {10, 2, 52, 184.8},  {10, 2, 54, 170.8}, {32, 1, 52, 986.9},
                 {32, 1, 54, 944.5}, {32, 2, 52, 1888.8}, {32, 2, 54, 1813.7}};
    static weft_recompute_module modules[32 * 20];
    bool recompute[WEFT_COUNT_OF(modules)];
    weft_recompute_plan plan = {sizeof plan};
    weft_recompute_problem problem = {.size = sizeof problem,
                                      .modules = modules,
                                      .static_bytes = 16600,
                                      .budget_bytes = cases[t->parameter].gib * 1024,
                                      .in_flight = (double)cases[t->parameter].in_flight};

    for (int i = 0; i < cases[t->parameter].layers; i++)
        add_published_layer(modules, &problem.count);
    CHECK_OK(weft_recompute_solve(&problem, recompute, &plan));
    check_plan(&problem, recompute, &plan);
    CHECK(fabs(plan.extra_seconds - cases[t->parameter].optimum) <= 0.05);
    CHECK(plan.loss_seconds == 0);
}

static void a_tree_may_be_as_deep_as_it_is_large(weft_test *t)
{
    enum { COUNT = 50000 };
    static weft_recompute_module modules[COUNT];
    static bool recompute[COUNT];
    const weft_recompute_problem problem = {sizeof problem, modules, COUNT,
                                            .budget_bytes = (int64_t)t->parameter};
    weft_recompute_plan plan = {sizeof plan};

    for (int32_t i = 0; i < COUNT; i++)
        modules[i] =
            (weft_recompute_module){.parent = i - 1, .kept_bytes = COUNT - i, .seconds = COUNT - i};
    CHECK_OK(weft_recompute_solve(&problem, recompute, &plan));
    for (size_t i = 0; i < COUNT; i++)
        CHECK_EQ(recompute[i], i == t->parameter);
}

#define CHECK_REFUSED(change, part)                                                      \
    do {                                                                                 \
        weft_recompute_module m[] = {                                                    \
            {-1, 0, 100, 10, 0, 2}, {0, 0, 60, 10, 0, 1}, {0, 0, 30, 10, 0, 1}};         \
        weft_recompute_problem p = {sizeof p, m, 3, .budget_bytes = 50};                 \
        change;                                                                          \
        CHECK_FAILS(weft_recompute_solve(&p, recompute, &plan), WEFT_ERR_INVALID, part); \
        CHECK(recompute[0] && recompute[1] && recompute[2]);                             \
    } while (0)

static void bad_input_is_refused(weft_test *t)
{
    bool recompute[] = {true, true, true};
    weft_recompute_plan plan = {sizeof plan};

    (void)t;
    CHECK_REFUSED(p.budget_bytes = 9,
                  "recompute_solve: the budget is 9 bytes, but the smallest possible is 10");
    CHECK_EQ(plan.least_budget_bytes, 10);
    CHECK_REFUSED(p.count_recomputation = 1, "the smallest possible is 70");
    CHECK_REFUSED(m[1].kept_bytes = -1, "module 1 has kept_bytes -1");
    CHECK_EQ(plan.least_budget_bytes, -1);
    CHECK_REFUSED(m[2].boundary_bytes = INT64_MAX, "module 2 has boundary_bytes 92233");
    CHECK_REFUSED(m[0].working_bytes = -7, "module 0 has working_bytes -7");
    CHECK_REFUSED(m[1].seconds = NAN, "module 1 has seconds nan");
    CHECK_REFUSED(m[1].seconds = INFINITY, "module 1 has seconds inf");
    CHECK_REFUSED(m[1].seconds = -0.5, "module 1 has seconds -0.5");
    CHECK_REFUSED(m[1].parent = 3, "module 1 has parent 3");
    CHECK_REFUSED(m[1].parent = -2, "module 1 has parent -2");
    CHECK_REFUSED(m[2].parent = 2, "the parents of module 2 form a cycle");
    CHECK_REFUSED(m[0].parent = 1, "the parents of module 0 form a cycle");
    CHECK_REFUSED(m[2].kept_bytes = 41, "module 0 has kept_bytes 100, but that must include");
    CHECK_REFUSED(p.budget_bytes = -1, "budget_bytes is -1");
    CHECK_REFUSED(p.static_bytes = -1, "static_bytes is -1");
    CHECK_REFUSED(p.in_flight = NAN, "in_flight is nan");
    CHECK_REFUSED(p.in_flight = 0.5, "in_flight is 0.5");
    CHECK_REFUSED(p.in_flight = 1e300, "must stay within 2^53");
    CHECK_REFUSED(p.front_limit = -1, "front_limit is -1");
    CHECK_REFUSED(p.modules = NULL, "modules is NULL");
    CHECK_REFUSED(p.count = SIZE_MAX, "count is 1844");
    CHECK_REFUSED(p.size = 0, "problem.size is 0");
    CHECK_FAILS(weft_recompute_solve(NULL, recompute, &plan), WEFT_ERR_INVALID, "problem is NULL");
}

static void any_budget_is_allowed(weft_test *t)
{
    const weft_recompute_module module = {.parent = WEFT_NO_PARENT, .kept_bytes = 8};
    const weft_recompute_problem problem = {sizeof problem, &module, 1, .budget_bytes = INT64_MAX,
                                            .in_flight = 1000};
    weft_recompute_plan plan = {sizeof plan};
    bool recompute = true;

    (void)t;
    CHECK_OK(weft_recompute_solve(&problem, &recompute, &plan));
    CHECK(!recompute && plan.peak_bytes == 8000);
    CHECK_FAILS(weft_recompute_solve(&problem, NULL, &plan), WEFT_ERR_INVALID, "recompute is NULL");
    CHECK_FAILS(weft_recompute_solve(&problem, &recompute, NULL), WEFT_ERR_INVALID, "plan is NULL");
    plan.size = SIZE_MAX;
    CHECK_FAILS(weft_recompute_solve(&problem, &recompute, &plan), WEFT_ERR_INVALID,
                "plan.size is 1844");
    /* An older program's struct ends sooner. */
    plan = (weft_recompute_plan){offsetof(weft_recompute_plan, loss_seconds), .loss_seconds = 7};
    CHECK_OK(weft_recompute_solve(&problem, &recompute, &plan));
    CHECK(plan.size == offsetof(weft_recompute_plan, loss_seconds) && plan.loss_seconds == 7);
}

static void stages_hold_their_warm_up(weft_test *t)
{
    static const struct {
        int stage, stages, micro_batches, chunks;
        double want;
    } cases[] = {{0, 1, 8, 1, 1},   {0, 1, 8, 3, 1}, {0, 4, 8, 1, 4},
                 {3, 4, 8, 1, 1},   {0, 4, 2, 1, 2}, {0, 4, 8, 2, 5.5},
                 {3, 4, 8, 2, 2.5}, {0, 4, 4, 2, 4}, {1, 2, 8, 4, 1.75}};
    double got;

    (void)t;
    for (size_t i = 0; i < WEFT_COUNT_OF(cases); i++) {
        CHECK_OK(weft_recompute_in_flight(cases[i].stage, cases[i].stages, cases[i].micro_batches,
                                          cases[i].chunks, &got));
        CHECK(got == cases[i].want);
    }
    CHECK_FAILS(weft_recompute_in_flight(4, 4, 8, 1, &got), WEFT_ERR_INVALID, "stage is 4");
    CHECK_FAILS(weft_recompute_in_flight(0, 4, 8, 0, &got), WEFT_ERR_INVALID, "0 chunks");
    CHECK_FAILS(weft_recompute_in_flight(0, 4, 8, 1, NULL), WEFT_ERR_INVALID, "is NULL");
}

int main(void)
{
    RUN(equals_brute_force, 1);
    RUN(equals_a_table_over_bytes, 1);
    for (uint64_t i = 0; i < 7; i++)
        RUN(reaches_the_optima_of_a_published_profile, 1, .parameter = i);
    RUN(a_tree_may_be_as_deep_as_it_is_large, 1, .parameter = 40000);
    RUN(bad_input_is_refused, 1);
    RUN(any_budget_is_allowed, 1);
    RUN(stages_hold_their_warm_up, 1);
    return test_finish();
}
