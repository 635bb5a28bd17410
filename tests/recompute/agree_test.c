/* Ranks with different measurements get one plan, or one failure. */
#include "problems.h"

#include <stdlib.h>

enum { COUNT = 40, SCALE = 1000 };

/* One tree for each `stage`, with other values on each rank. */
static weft_recompute_problem problem_of(int stage, int rank, weft_recompute_module *modules)
{
    uint64_t seed = 10 + (uint64_t)stage;
    const size_t count = COUNT - (size_t)stage;

    random_modules(&seed, modules, count, SCALE);
    seed += (uint64_t)rank;
    for (size_t i = 0; i < count; i++) {
        const int64_t more = (int64_t)test_random(&seed, SCALE / 4);
        for (int32_t at = (int32_t)i; at != WEFT_NO_PARENT; at = modules[at].parent)
            modules[at].kept_bytes += more;
        modules[i].boundary_bytes += (int64_t)test_random(&seed, SCALE / 8);
        modules[i].working_bytes += (int64_t)test_random(&seed, SCALE);
        modules[i].seconds += 1e-3 * (double)test_random(&seed, SCALE);
        modules[i].pinned = test_random(&seed, 30) == 0;
    }
    return (weft_recompute_problem){.size = sizeof(weft_recompute_problem),
                                    .modules = modules,
                                    .count = count,
                                    .static_bytes = rank * 7 % 5,
                                    .budget_bytes = 32 * SCALE + (rank + 1) % 3 * SCALE,
                                    .in_flight = 1.5 + rank % 2 * 0.5,
                                    .count_recomputation = rank % 4 == 1};
}

static int64_t own_bytes(const weft_recompute_problem *problem, size_t index)
{
    int64_t bytes = problem->modules[index].kept_bytes;

    for (size_t i = 0; i < problem->count; i++)
        bytes -= problem->modules[i].parent == (int32_t)index ? problem->modules[i].kept_bytes : 0;
    return bytes;
}

#define RAISE(most, value) ((most) = (value) > (most) ? (value) : (most))

/* The worst of `ranks` ranks from `first`. */
static weft_recompute_problem worst_of(int stage, int first, int ranks, weft_recompute_module *most)
{
    weft_recompute_problem worst = problem_of(stage, first, most);

    for (int rank = first + 1; rank < first + ranks; rank++) {
        weft_recompute_module modules[COUNT];
        const weft_recompute_problem other = problem_of(stage, rank, modules);
        if (other.budget_bytes < worst.budget_bytes)
            worst.budget_bytes = other.budget_bytes;
        RAISE(worst.static_bytes, other.static_bytes);
        RAISE(worst.in_flight, other.in_flight);
        RAISE(worst.count_recomputation, other.count_recomputation);
        for (size_t i = 0; i < worst.count; i++) {
            const int64_t more = own_bytes(&other, i) - own_bytes(&worst, i);
            for (int32_t at = (int32_t)i; more > 0 && at != WEFT_NO_PARENT; at = most[at].parent)
                most[at].kept_bytes += more;
            RAISE(most[i].boundary_bytes, modules[i].boundary_bytes);
            RAISE(most[i].working_bytes, modules[i].working_bytes);
            RAISE(most[i].seconds, modules[i].seconds);
            RAISE(most[i].pinned, modules[i].pinned);
        }
    }
    return worst;
}

static void check_agreement(weft_group *group, int stage, int rank)
{
    weft_recompute_module modules[COUNT], most[COUNT], told[COUNT];
    const weft_recompute_problem own = problem_of(stage, rank, modules);
    const weft_recompute_problem worst =
        worst_of(stage, rank - weft_group_rank(group), weft_group_size(group), most);
    bool got[COUNT], want[COUNT];
    weft_recompute_plan plan = {sizeof plan}, wanted = {sizeof wanted};

    CHECK_OK(weft_recompute_agree(group, &own, got, &plan, told));
    CHECK_OK(weft_recompute_solve(&worst, want, &wanted));
    check_plan(&worst, got, &plan);
    CHECK(plan.extra_seconds > 0 && cost_of_plan(&own, got).peak <= own.budget_bytes);
    for (size_t i = 0; i < own.count; i++) {
        CHECK_EQ(got[i], want[i]);
        CHECK(told[i].kept_bytes == most[i].kept_bytes && told[i].seconds == most[i].seconds);
    }
}

static void all_get_the_plan_for_the_worst(weft_test *t)
{
    check_agreement(t->group, 0, t->rank);
}

static void stages_plan_apart(weft_test *t)
{
    const weft_axis axes[] = {{"pp", 2}, {"dp", 2}, {"cp", 1}, {"tp", 2}};
    const char *const sharing[] = {"dp", "cp", "tp"};
    weft_mesh *mesh;
    weft_group *group;
    int stage;

    CHECK_OK(weft_mesh_create(t->group, axes, WEFT_COUNT_OF(axes), &mesh));
    CHECK_OK(weft_mesh_coordinate(mesh, "pp", &stage));
    CHECK_OK(weft_mesh_group(mesh, sharing, WEFT_COUNT_OF(sharing), &group));
    check_agreement(group, stage, t->rank);
    weft_group_destroy(group);
    weft_mesh_destroy(mesh);
}

/* Every third module is slow on the last rank, and the budget holds just those. */
static void long_policies_arrive_whole(weft_test *t)
{
    const size_t count = t->parameter;
    weft_recompute_module *modules = test_alloc(count * sizeof *modules);
    bool *recompute = test_alloc(count * sizeof *recompute);
    const weft_recompute_problem problem = {sizeof problem, modules, count,
                                            .budget_bytes = (int64_t)count / 3 * 8};
    weft_recompute_plan plan = {sizeof plan};

    for (size_t i = 0; i < count; i++)
        modules[i] =
            (weft_recompute_module){.parent = WEFT_NO_PARENT,
                                    .kept_bytes = 8,
                                    .seconds = i % 3 == 0 && t->rank == t->size - 1 ? 5 : 1};
    CHECK_OK(weft_recompute_agree(t->group, &problem, recompute, &plan, NULL));
    for (size_t i = 0; i < count; i++)
        CHECK_EQ(recompute[i], i % 3 != 0);
    CHECK_EQ(plan.extra_seconds, count / 3 * 2);
    free(modules);
    free(recompute);
}

static void one_failure_is_everyones(weft_test *t)
{
    const bool odd_one = t->rank == (int)t->parameter;
    weft_recompute_module modules[] = {{-1, 0, 100, 10, 0, 1}, {-1, 0, 50, 10 + t->rank, 0, 1}};
    weft_recompute_problem problem = {sizeof problem, modules, 2, .budget_bytes = 100};
    const weft_status refusal = odd_one ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED;
    bool recompute[2];
    weft_recompute_plan plan = {sizeof plan};

#define AGREE() weft_recompute_agree(t->group, &problem, recompute, &plan, NULL)
    modules[1].seconds = odd_one ? NAN : 1;
    CHECK_FAILS(AGREE(), refusal, "recompute_agree: module 1 has seconds nan");
    modules[1].seconds = 1;

    problem.count = odd_one ? 1 : 2;
    CHECK_FAILS(AGREE(), WEFT_ERR_MISMATCH, "the number of modules");
    problem.count = 2;

    modules[1].parent = odd_one ? 0 : WEFT_NO_PARENT;
    CHECK_FAILS(AGREE(), WEFT_ERR_MISMATCH, "the tree of modules");
    modules[1].parent = WEFT_NO_PARENT;

    problem.budget_bytes = odd_one ? 21 : 100;
    CHECK_FAILS(AGREE(), WEFT_ERR_INVALID, "is 21 bytes, but the smallest possible is 22");
    CHECK_EQ(plan.least_budget_bytes, 22);
    problem.budget_bytes = 100;

    /* Each rank's values are in range, but the worst of them together are not. */
    problem.in_flight = odd_one ? 1e6 : 1;
    modules[0].kept_bytes = odd_one ? 100 : INT64_C(1) << 50;
    CHECK_FAILS(AGREE(), t->rank == 0 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED, "within 2^53");
    problem.in_flight = 1;
    modules[0].kept_bytes = 100;

    CHECK_FAILS(weft_recompute_agree(t->group, &problem, recompute, odd_one ? NULL : &plan, NULL),
                refusal, "plan is NULL");
    CHECK_OK(AGREE());
    CHECK(recompute[0] && !recompute[1]);
}

static void a_dead_rank_is_named(weft_test *t)
{
    weft_recompute_module modules[COUNT];
    const weft_recompute_problem problem = problem_of(0, t->rank, modules);
    bool recompute[COUNT];
    weft_recompute_plan plan = {sizeof plan};

    if (t->rank == 0)
        test_die(t);
    CHECK_FAILS(AGREE(), WEFT_ERR_PEER_LOST, "rank 0");
}

int main(void)
{
    for (int ranks = 1; ranks <= 4; ranks++)
        RUN(all_get_the_plan_for_the_worst, ranks);
    RUN(stages_plan_apart, 8);
    /* The policies have 200 and 34,000 entries. */
    RUN(long_policies_arrive_whole, 3, .parameter = 300);
    RUN(long_policies_arrive_whole, 3, .parameter = 51000);
    for (uint64_t odd_one = 0; odd_one < 3; odd_one += 2)
        RUN(one_failure_is_everyones, 3, .parameter = odd_one);
    RUN(a_dead_rank_is_named, 3, .processes = true);
    return test_finish();
}
