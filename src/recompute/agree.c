/* One plan for all ranks that share layers. */
#include "base/settings.h"
#include "group/group.h"
#include "recompute/solve.h"

#include <weft/collectives.h>

#include <stdlib.h>
#include <string.h>

enum { ROOT = 0 };

/* Values of which the largest is the worst, so that one reduction finds them all. A double holds
 * each exactly. */
typedef struct demands {
    double static_bytes, in_flight, count_recomputation;
    struct module_demands {
        /* A parent's largest total could be less than the sum of its children's largest. */
        double own_bytes;
        double boundary_bytes, working_bytes, seconds, pinned;
    } places[];
} demands;

/* What comes before the list of recomputed modules. */
typedef struct announcement {
    int64_t length;
    weft_recompute_plan plan;
} announcement;

typedef struct meeting {
    weft_group *group;
    const char *name;
    weft_forest own;
    demands *demands;
    weft_recompute_module *worst;
    int64_t budget;
    bool *choices;
    int32_t *list;
    announcement news;
} meeting;

static size_t demands_bytes(size_t count)
{
    return sizeof(demands) + count * sizeof(struct module_demands);
}

static weft_status allocate(meeting *self)
{
    const size_t count = self->own.count;

    self->demands = weft_calloc(demands_bytes(count), "the measurements");
    self->worst = weft_calloc(count * sizeof *self->worst, "the measurements");
    self->choices = weft_calloc(count * sizeof *self->choices, "the policy");
    self->list = weft_calloc(count * sizeof *self->list, "the policy");
    return self->demands && self->worst && self->choices && self->list ? WEFT_OK
                                                                       : WEFT_ERR_RESOURCE;
}

static weft_status compare_trees(const meeting *self)
{
    static const weft_field fields[] = {{.name = "the number of modules"},
                                        {"the tree of modules", WEFT_FIELD_DIGEST}};
    uint64_t digest = 0;

    for (size_t i = 0; i < self->own.count; i++)
        digest = weft_hash(digest, (uint64_t)self->own.problem.modules[i].parent);
    const int64_t values[] = {(int64_t)self->own.count, (int64_t)digest};
    return weft_group_agree(self->group, WEFT_CALL_RECOMPUTE, fields, values, WEFT_COUNT_OF(fields),
                            NULL);
}

static void write_demands(const weft_forest *forest, demands *out)
{
    out->static_bytes = (double)forest->problem.static_bytes;
    out->in_flight = forest->problem.in_flight;
    out->count_recomputation = forest->problem.count_recomputation != 0;
    for (size_t at = 0; at < forest->count; at++) {
        const weft_place *place = &forest->places[at];
        const weft_recompute_module *module = &forest->problem.modules[place->module];
        out->places[at] = (struct module_demands){
            (double)place->moves[WEFT_KEEP].held, (double)module->boundary_bytes,
            (double)module->working_bytes, module->seconds, module->pinned != 0};
    }
}

/* Backwards, so that children come before their parents. */
static void read_demands(const weft_forest *forest, const demands *in, weft_recompute_module *worst)
{
    for (size_t at = forest->count; at-- > 0;) {
        const size_t index = forest->places[at].module;
        const int32_t parent = forest->problem.modules[index].parent;
        const struct module_demands *most = &in->places[at];
        worst[index] = (weft_recompute_module){.parent = parent,
                                               .pinned = most->pinned != 0,
                                               .kept_bytes = worst[index].kept_bytes +
                                                             (int64_t)most->own_bytes,
                                               .boundary_bytes = (int64_t)most->boundary_bytes,
                                               .working_bytes = (int64_t)most->working_bytes,
                                               .seconds = most->seconds};
        if (parent != WEFT_NO_PARENT)
            worst[parent].kept_bytes += worst[index].kept_bytes;
    }
}

static weft_status find_worst(meeting *self)
{
    const weft_buffer budget = {&self->budget, 1, WEFT_INT64, NULL};
    const weft_buffer all = {self->demands, demands_bytes(self->own.count) / sizeof(double),
                             WEFT_FLOAT64, NULL};

    self->budget = self->own.problem.budget_bytes;
    write_demands(&self->own, self->demands);
    WEFT_TRY(weft_all_reduce(self->group, budget, budget, WEFT_MIN, NULL));
    WEFT_TRY(weft_all_reduce(self->group, all, all, WEFT_MAX, NULL));
    read_demands(&self->own, self->demands, self->worst);
    return WEFT_OK;
}

static weft_status solve_for_all(meeting *self)
{
    weft_recompute_problem problem = self->own.problem;
    weft_forest forest;

    problem.size = sizeof problem;
    problem.modules = self->worst;
    problem.budget_bytes = self->budget;
    problem.static_bytes = (int64_t)self->demands->static_bytes;
    problem.in_flight = self->demands->in_flight;
    problem.count_recomputation = self->demands->count_recomputation != 0;
    weft_status status = weft_forest_read(&problem, &forest);
    if (status == WEFT_OK)
        status = weft_solve(&forest, self->choices, &self->news.plan);
    weft_forest_free(&forest);
    for (size_t i = 0; i < problem.count; i++)
        if (self->choices[i])
            self->list[self->news.length++] = (int32_t)i;
    return status;
}

static weft_status share_policy(meeting *self)
{
    announcement *news = &self->news;
    const weft_status status = self->group->rank == ROOT ? solve_for_all(self) : WEFT_OK;

    if (status != WEFT_OK)
        return weft_group_refuse(self->group, self->name, status);
    const weft_buffer heading = {news, sizeof *news, WEFT_BYTES, NULL};
    WEFT_TRY(weft_in(self->name, weft_broadcast(self->group, heading, ROOT, NULL)));
    const weft_buffer list = {self->list, (size_t)news->length, WEFT_INT32, NULL};
    WEFT_TRY(weft_in(self->name, weft_broadcast(self->group, list, ROOT, NULL)));

    for (int64_t i = 0; i < news->length; i++)
        self->choices[self->list[i]] = true;
    return weft_in(self->name, weft_solve_verdict(&news->plan, self->budget));
}

static weft_status agree(meeting *self, const weft_recompute_problem *problem, bool *recompute,
                         const weft_recompute_plan *plan, weft_recompute_module *worst)
{
    weft_status status = weft_solve_prepare(problem, recompute, plan, &self->own);

    if (status == WEFT_OK)
        status = allocate(self);
    if (status != WEFT_OK)
        return weft_group_refuse(self->group, self->name, status);
    WEFT_TRY(compare_trees(self));
    WEFT_TRY(weft_in(self->name, find_worst(self)));
    WEFT_TRY(share_policy(self));
    for (size_t i = 0; i < self->own.count; i++) {
        recompute[i] = self->choices[i];
        if (worst)
            worst[i] = self->worst[i];
    }
    return WEFT_OK;
}

weft_status weft_recompute_agree(weft_group *group, const weft_recompute_problem *problem,
                                 bool *recompute, weft_recompute_plan *plan,
                                 weft_recompute_module *worst)
{
    meeting self = {.group = group,
                    .name = weft_call_shapes[WEFT_CALL_RECOMPUTE].name,
                    .news.plan.least_budget_bytes = -1};
    weft_status status = weft_group_check(group, self.name);

    if (status == WEFT_OK)
        status = agree(&self, problem, recompute, plan, worst);
    weft_write_results(plan, &self.news.plan, sizeof self.news.plan);
    weft_forest_free(&self.own);
    free(self.demands);
    free(self.worst);
    free(self.choices);
    free(self.list);
    return status;
}
