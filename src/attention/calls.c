/* The public passes: check the arguments, compare them across ranks and run a method. */
#include "attention/pass.h"

#include "heap/workspace.h"

#include <weft/collectives.h>

#include <string.h>

static bool spans_hosts(const weft_group *group)
{
    for (int rank = 1; rank < group->size; rank++)
        if (weft_group_host(group, rank) != 0)
            return true;
    return false;
}

static weft_status choose(weft_pass *pass, const weft_attention_args *given,
                          weft_attention_args *args)
{
    weft_attention_plan *plan = pass->plan;
    weft_shape *shape = &pass->own.shape;

    WEFT_TRY(weft_shape_read(shape, given, args, plan->mask.length, plan->mask.rows));
    WEFT_TRY(weft_plan_schedule(plan, args->window, &pass->schedule));
    shape->compute.kernels = plan->group->kernels;
    const weft_unit_costs units =
        weft_unit_costs_of(args->on_gpu != 0, shape->dtype, spans_hosts(plan->group));
    pass->choice = weft_method_choose(plan->wanted, units, shape, &plan->shards, pass->schedule);
    return WEFT_OK;
}

static void lay_out(weft_pass *pass, weft_arena *arena)
{
    weft_local_lay_out(&pass->own, pass->given, arena);
    pass->team = pass->own;
    pass->team.queries = pass->schedule->queries;
    if (pass->choice.team_size > 1)
        weft_ulysses_lay_out(pass, arena);
    (pass->choice.method == WEFT_METHOD_ALL_GATHER ? weft_gather_lay_out
                                                   : weft_ring_lay_out)(pass, arena);
}

static weft_status prepare(weft_pass *pass, const weft_attention_args *given)
{
    weft_attention_plan *plan = pass->plan;
    const size_t rank = (size_t)plan->group->rank;
    const size_t tokens = weft_shard_of(&plan->shards, rank, 1).tokens;
    weft_local *own = &pass->own;
    weft_attention_args args;

    own->backward = pass->kind == WEFT_CALL_ATTENTION_BACKWARD;
    own->only_block = plan->group->size == 1;
    own->queries.tokens = own->keys = tokens;
    WEFT_TRY(choose(pass, given, &args));
    WEFT_TRY(weft_shape_views(&own->shape, &args, own->backward, tokens, tokens, pass->given));
    WEFT_TRY(weft_schedule_set_team(pass->schedule, &plan->shards, rank, pass->choice.team_size));

    weft_arena measure = {0};
    lay_out(pass, &measure);
    if (!(pass->workspace = weft_workspace_take(WEFT_FOR_ATTENTION, measure.used)))
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes of workspace", measure.used);
    lay_out(pass, &(weft_arena){pass->workspace, measure.used});
    return WEFT_OK;
}

/* Compares the plan's values too, because ranks may pass different plans. */
static weft_status agree(weft_pass *pass)
{
    int64_t values[] = {[WEFT_PLAN_FIELDS + WEFT_SHAPE_FIELDS] = pass->choice.method,
                        (int64_t)pass->choice.team_size};

    memcpy(values, pass->plan->values, sizeof pass->plan->values);
    weft_shape_values(&pass->own.shape, pass->schedule->mask.window, values + WEFT_PLAN_FIELDS);
    return weft_group_agree(pass->plan->group, pass->kind, weft_attention_fields, values,
                            WEFT_COUNT_OF(values), &pass->sequence);
}

/* Ranks often seed their generators differently, so rank 0's seed counts. */
static weft_status share_seed(weft_pass *pass)
{
    weft_score_options *scores = &pass->team.shape.scores;

    if (scores->dropout == 0)
        return WEFT_OK;
    return weft_broadcast(pass->plan->group, (weft_buffer){&scores->seed, 1, WEFT_UINT64}, 0, NULL);
}

static weft_status compute(weft_pass *pass)
{
    WEFT_TRY(agree(pass));
    WEFT_TRY(share_seed(pass));
    weft_local_find_delta(&pass->own, pass->given);
    WEFT_TRY(pass->choice.team_size > 1 ? weft_ulysses_inputs(pass) : WEFT_OK);
    WEFT_TRY(pass->choice.method == WEFT_METHOD_ALL_GATHER ? weft_gather_run(pass)
                                                           : weft_ring_run(pass));
    WEFT_TRY(pass->choice.team_size > 1 ? weft_ulysses_results(pass) : WEFT_OK);
    weft_local_round_results(&pass->own, pass->given);
    return WEFT_OK;
}

static weft_status run(weft_attention_plan *plan, weft_call_kind kind,
                       const weft_attention_args *args)
{
    const char *name = weft_call_shapes[kind].name;
    weft_pass pass = {.plan = plan, .kind = kind};

    WEFT_TRY(weft_plan_check(plan, name));
    weft_status status = prepare(&pass, args);
    status = status == WEFT_OK ? compute(&pass) : weft_group_refuse(plan->group, name, status);
    weft_workspace_give_back(WEFT_FOR_ATTENTION, pass.workspace);
    return status;
}

weft_status weft_attention_forward(weft_attention_plan *plan, const weft_attention_args *args)
{
    return run(plan, WEFT_CALL_ATTENTION_FORWARD, args);
}

weft_status weft_attention_backward(weft_attention_plan *plan, const weft_attention_args *args)
{
    return run(plan, WEFT_CALL_ATTENTION_BACKWARD, args);
}

weft_status weft_attention_choose(weft_attention_plan *plan, const weft_attention_args *args,
                                  weft_method *method, int *team_size)
{
    weft_pass pass = {.plan = plan, .kind = WEFT_CALL_ATTENTION_CHOOSE};
    const char *name = weft_call_shapes[pass.kind].name;
    weft_attention_args checked;

    WEFT_TRY(weft_plan_check(plan, name));
    if (!method || !team_size)
        return weft_group_refuse(
            plan->group, name,
            weft_fail(WEFT_ERR_INVALID, "%s is NULL", method ? "team_size" : "method"));
    const weft_status status = choose(&pass, args, &checked);
    WEFT_TRY(status == WEFT_OK ? agree(&pass) : weft_group_refuse(plan->group, name, status));
    *method = pass.choice.method;
    *team_size = (int)pass.choice.team_size;
    return WEFT_OK;
}
