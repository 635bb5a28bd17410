/* One plan for all ranks that share layers. */
#include "base/settings.h"
#include "group/group.h"
#include "recompute/solve.h"

#include <weft/collectives.h>

#include <stdlib.h>
#include <string.h>

enum { ROOT = 0 };

/* Costs for which larger is worse, so that one max-reduction finds the worst rank's. A double holds
 * each value exactly. */
typedef struct max_costs {
    double static_bytes, in_flight, count_recomputation;
    struct module_costs {
        /* A parent's largest total could be less than the sum of its children's largest. */
        double own_bytes;
        double boundary_bytes, working_bytes, seconds, pinned;
    } nodes[];
} max_costs;

/* The first broadcast. The list of `length` recomputed modules follows. */
typedef struct plan_message {
    int64_t length;
    weft_recompute_plan plan;
} plan_message;

typedef struct agreement {
    weft_group *group;
    const char *name;
    weft_module_tree own;
    max_costs *max_costs;
    weft_recompute_module *worst;
    int64_t budget;
    bool *flags;
    int32_t *list;
    plan_message message;
} agreement;

static size_t costs_bytes(size_t count)
{
    return sizeof(max_costs) + count * sizeof(struct module_costs);
}

static weft_status allocate(agreement *self)
{
    const size_t count = self->own.count;

    self->max_costs = weft_calloc(costs_bytes(count), "the measurements");
    self->worst = weft_calloc(count * sizeof *self->worst, "the measurements");
    self->flags = weft_calloc(count * sizeof *self->flags, "the policy");
    self->list = weft_calloc(count * sizeof *self->list, "the policy");
    return self->max_costs && self->worst && self->flags && self->list ? WEFT_OK
                                                                       : WEFT_ERR_RESOURCE;
}

static weft_status compare_trees(const agreement *self)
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

static void write_costs(const weft_module_tree *tree, max_costs *out)
{
    out->static_bytes = (double)tree->problem.static_bytes;
    out->in_flight = tree->problem.in_flight;
    out->count_recomputation = tree->problem.count_recomputation != 0;
    for (size_t at = 0; at < tree->count; at++) {
        const weft_tree_node *node = &tree->nodes[at];
        const weft_recompute_module *module = &tree->problem.modules[node->module];
        out->nodes[at] = (struct module_costs){
            (double)node->choices[WEFT_KEEP].held, (double)module->boundary_bytes,
            (double)module->working_bytes, module->seconds, module->pinned != 0};
    }
}

/* Backwards, so that children come before their parents. */
static void read_costs(const weft_module_tree *tree, const max_costs *in,
                       weft_recompute_module *worst)
{
    for (size_t at = tree->count; at-- > 0;) {
        const size_t index = tree->nodes[at].module;
        const int32_t parent = tree->problem.modules[index].parent;
        const struct module_costs *most = &in->nodes[at];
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

static weft_status find_worst(agreement *self)
{
    const weft_buffer budget = {&self->budget, 1, WEFT_INT64, NULL};
    const weft_buffer all = {self->max_costs, costs_bytes(self->own.count) / sizeof(double),
                             WEFT_FLOAT64, NULL};

    self->budget = self->own.problem.budget_bytes;
    write_costs(&self->own, self->max_costs);
    WEFT_TRY(weft_all_reduce(self->group, budget, budget, WEFT_MIN, NULL));
    WEFT_TRY(weft_all_reduce(self->group, all, all, WEFT_MAX, NULL));
    read_costs(&self->own, self->max_costs, self->worst);
    return WEFT_OK;
}

static weft_status solve_for_all(agreement *self)
{
    weft_recompute_problem problem = self->own.problem;
    weft_module_tree tree;

    problem.size = sizeof problem;
    problem.modules = self->worst;
    problem.budget_bytes = self->budget;
    problem.static_bytes = (int64_t)self->max_costs->static_bytes;
    problem.in_flight = self->max_costs->in_flight;
    problem.count_recomputation = self->max_costs->count_recomputation != 0;
    weft_status status = weft_tree_read(&problem, &tree);
    if (status == WEFT_OK)
        status = weft_solve(&tree, self->flags, &self->message.plan);
    weft_tree_free(&tree);
    for (size_t i = 0; i < problem.count; i++)
        if (self->flags[i])
            self->list[self->message.length++] = (int32_t)i;
    return status;
}

static weft_status share_policy(agreement *self)
{
    plan_message *message = &self->message;
    const weft_status status = self->group->rank == ROOT ? solve_for_all(self) : WEFT_OK;

    if (status != WEFT_OK)
        return weft_group_refuse(self->group, self->name, status);
    const weft_buffer header = {message, sizeof *message, WEFT_BYTES, NULL};
    WEFT_TRY(weft_in(self->name, weft_broadcast(self->group, header, ROOT, NULL)));
    const weft_buffer list = {self->list, (size_t)message->length, WEFT_INT32, NULL};
    WEFT_TRY(weft_in(self->name, weft_broadcast(self->group, list, ROOT, NULL)));

    for (int64_t i = 0; i < message->length; i++)
        self->flags[self->list[i]] = true;
    return weft_in(self->name, weft_solve_check_budget(&message->plan, self->budget));
}

static weft_status agree(agreement *self, const weft_recompute_problem *problem, bool *recompute,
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
        recompute[i] = self->flags[i];
        if (worst)
            worst[i] = self->worst[i];
    }
    return WEFT_OK;
}

weft_status weft_recompute_agree(weft_group *group, const weft_recompute_problem *problem,
                                 bool *recompute, weft_recompute_plan *plan,
                                 weft_recompute_module *worst)
{
    agreement self = {.group = group,
                      .name = weft_call_shapes[WEFT_CALL_RECOMPUTE].name,
                      .message.plan.least_budget_bytes = -1};
    weft_status status = weft_group_check(group, self.name);

    if (status == WEFT_OK)
        status = agree(&self, problem, recompute, plan, worst);
    weft_write_results(plan, &self.message.plan, sizeof self.message.plan);
    weft_tree_free(&self.own);
    free(self.max_costs);
    free(self.worst);
    free(self.flags);
    free(self.list);
    return status;
}
