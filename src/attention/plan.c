#include "attention/plan.h"

#include "base/settings.h"
#include "heap/workspace.h"

#include <string.h>

const weft_field weft_attention_fields[] = {
    WEFT_PLAN_FIELD_LIST,
    [WEFT_PLAN_FIELDS] = WEFT_SHAPE_FIELD_LIST,
    {.name = "the chosen method"},
    {.name = "the chosen team size"},
};

static weft_status check_options(const weft_attention_options *options, int ranks)
{
    if (options->layout < WEFT_LAYOUT_AUTO || options->layout > WEFT_LAYOUT_BALANCED)
        return weft_fail(WEFT_ERR_INVALID, "layout is %d, which is no weft_layout",
                         options->layout);
    if (options->method < WEFT_METHOD_AUTO || options->method > WEFT_METHOD_HYBRID)
        return weft_fail(WEFT_ERR_INVALID, "method is %d, which is no weft_method",
                         options->method);
    if (options->team_size == 0)
        return WEFT_OK;
    if (options->method != WEFT_METHOD_HYBRID)
        return weft_fail(WEFT_ERR_INVALID, "team_size is %d, but only the hybrid method takes one",
                         options->team_size);
    if (options->team_size < 0 || ranks % options->team_size != 0)
        return weft_fail(WEFT_ERR_INVALID, "team_size is %d, but must divide the %d ranks",
                         options->team_size, ranks);
    return WEFT_OK;
}

static weft_status copy_layout(weft_attention_plan *plan, const weft_attention_options *options)
{
    const weft_attention_plan *other = options->layout_of;

    if (options->layout != WEFT_LAYOUT_AUTO)
        return weft_fail(WEFT_ERR_INVALID, "layout is %d, but must be 0 beside layout_of",
                         options->layout);
    if (other->mask.length != plan->mask.length || other->shards.ranks != (size_t)plan->group->size)
        return weft_fail(
            WEFT_ERR_INVALID, "layout_of has %zu tokens on %zu ranks, but must have %zu on %d",
            other->mask.length, other->shards.ranks, plan->mask.length, plan->group->size);
    plan->copies_layout = true;
    return weft_shards_copy(&plan->shards, &other->shards);
}

static weft_status build(weft_attention_plan *plan, const weft_attention_options *given)
{
    const weft_mask *mask = &plan->mask;
    weft_attention_options options;

    WEFT_TRY(weft_read_options(given, &options, sizeof options, "options"));
    WEFT_TRY(check_options(&options, plan->group->size));
    WEFT_TRY(weft_mask_open(&plan->mask, &options));

    const weft_layout layout =
        options.layout != WEFT_LAYOUT_AUTO ? (weft_layout)options.layout : weft_layout_for(mask);
    WEFT_TRY(options.layout_of
                 ? copy_layout(plan, &options)
                 : weft_shards_open(&plan->shards, layout, mask, (size_t)plan->group->size));

    const int64_t values[WEFT_PLAN_FIELDS] = {options.length,
                                              mask->causal,
                                              (int64_t)mask->window,
                                              (int64_t)weft_mask_digest_documents(mask),
                                              (int64_t)weft_mask_digest_intervals(mask),
                                              layout,
                                              options.method,
                                              options.team_size,
                                              (int64_t)weft_shards_digest(&plan->shards)};
    memcpy(plan->values, values, sizeof values);
    plan->wanted = (weft_choice){(weft_method)options.method, (size_t)options.team_size};
    return WEFT_OK;
}

weft_status weft_attention_plan_create(weft_group *group, const weft_attention_options *options,
                                       weft_attention_plan **plan)
{
    const char *name = weft_call_shapes[WEFT_CALL_ATTENTION_PLAN].name;

    WEFT_TRY(weft_group_check(group, name));
    if (!plan)
        return weft_group_refuse(group, name, weft_fail(WEFT_ERR_INVALID, "plan is NULL"));
    *plan = NULL;
    weft_attention_plan *self = weft_calloc(sizeof *self, "a plan");
    if (!self)
        return weft_group_refuse(group, name, WEFT_ERR_RESOURCE);

    self->group = group;
    weft_status status = build(self, options);
    status = status == WEFT_OK
                 ? weft_group_agree(group, WEFT_CALL_ATTENTION_PLAN, weft_attention_fields,
                                    self->values, WEFT_PLAN_FIELDS, NULL)
                 : weft_group_refuse(group, name, status);
    if (status == WEFT_OK)
        *plan = self;
    else
        weft_attention_plan_destroy(self);
    return status;
}

void weft_attention_plan_destroy(weft_attention_plan *plan)
{
    if (!plan)
        return;
    for (size_t i = 0; i < WEFT_PLAN_SCHEDULES; i++)
        weft_schedule_close(&plan->schedules[i]);
    weft_shards_close(&plan->shards);
    weft_mask_close(&plan->mask);
    if (!plan->copies_layout)
        weft_workspace_free_idle(WEFT_FOR_ATTENTION);
    free(plan);
}

weft_status weft_plan_check(const weft_attention_plan *plan, const char *name)
{
    if (!plan)
        return weft_fail(WEFT_ERR_INVALID, "%s: plan is NULL", name);
    return weft_group_check(plan->group, name);
}

weft_status weft_plan_schedule(weft_attention_plan *plan, int64_t window, weft_schedule **schedule)
{
    weft_mask mask;

    WEFT_TRY(weft_mask_for_call(&plan->mask, window, &mask));
    for (*schedule = plan->schedules; *schedule < plan->schedules + WEFT_PLAN_SCHEDULES;
         ++*schedule)
        if ((*schedule)->ranges && (*schedule)->mask.window == mask.window)
            return WEFT_OK;
    *schedule = &plan->schedules[plan->schedules_made++ % WEFT_PLAN_SCHEDULES];
    return weft_schedule_set_mask(*schedule, &plan->shards, &mask);
}

int64_t weft_attention_tokens(const weft_attention_plan *plan, int rank)
{
    if (!plan || rank < 0 || (size_t)rank >= plan->shards.ranks)
        return -1;
    return (int64_t)weft_shard_of(&plan->shards, (size_t)rank, 1).tokens;
}

int64_t weft_attention_runs(const weft_attention_plan *plan, int rank)
{
    if (weft_attention_tokens(plan, rank) < 0)
        return -1;
    return (int64_t)weft_shard_of(&plan->shards, (size_t)rank, 1).run_count;
}

int64_t weft_attention_mask_rows(const weft_attention_plan *plan)
{
    return plan ? (int64_t)plan->mask.rows : -1;
}

static weft_status find_shard(const weft_attention_plan *plan, int rank, bool has_room,
                              weft_shard *shard)
{
    if (!plan)
        return weft_fail(WEFT_ERR_INVALID, "plan is NULL");
    WEFT_TRY(weft_check_range("rank", rank, 0, (int64_t)plan->shards.ranks - 1));
    *shard = weft_shard_of(&plan->shards, (size_t)rank, 1);
    if (has_room || shard->tokens == 0)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "an array is NULL, but must have room for %zu tokens",
                     shard->tokens);
}

weft_status weft_attention_positions(const weft_attention_plan *plan, int rank, int64_t *positions)
{
    weft_shard shard;

    WEFT_TRY(weft_in("attention_positions", find_shard(plan, rank, positions != NULL, &shard)));
    for (size_t run = 0; positions && run < shard.run_count; run++)
        for (size_t i = 0; i < shard.runs[run].count; i++)
            *positions++ = (int64_t)(shard.runs[run].start + i);
    return WEFT_OK;
}

weft_status weft_attention_intervals(const weft_attention_plan *plan, int rank, int64_t window,
                                     int32_t *first_key, int32_t *end_key)
{
    const char *name = "attention_intervals";
    weft_shard shard;
    weft_mask mask;

    WEFT_TRY(weft_in(name, find_shard(plan, rank, first_key && end_key, &shard)));
    WEFT_TRY(weft_in(name, weft_mask_for_call(&plan->mask, window, &mask)));
    weft_mask_write(&mask, shard.runs, shard.tokens, first_key, end_key);
    return WEFT_OK;
}
