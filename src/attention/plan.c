#include "attention/plan.h"

#include "base/settings.h"

#include <inttypes.h>
#include <stdlib.h>

static weft_status read_options(const weft_attention_options *given,
                                weft_attention_options *options)
{
    WEFT_TRY(weft_read_options(given, options, sizeof *options, "options"));
    if (options->length < 1 || options->length > INT32_MAX)
        return weft_fail(WEFT_ERR_INVALID, "length is %" PRId64 ", but must be from 1 to %d",
                         options->length, INT32_MAX);
    if (options->layout < WEFT_LAYOUT_AUTO || options->layout > WEFT_LAYOUT_HEAD_TAIL)
        return weft_fail(WEFT_ERR_INVALID, "layout is %d, which is no weft_layout",
                         options->layout);
    options->causal = options->causal != 0;
    if (options->layout == WEFT_LAYOUT_AUTO)
        options->layout = options->causal ? WEFT_LAYOUT_HEAD_TAIL : WEFT_LAYOUT_CONTIGUOUS;
    return WEFT_OK;
}

static weft_shard shard_of(const weft_attention_options *options, size_t rank, size_t ranks)
{
    const weft_span all = {0, (size_t)options->length};

    if (options->layout == WEFT_LAYOUT_CONTIGUOUS || ranks == 1) {
        const weft_span part = weft_span_part(all, rank, ranks);
        return (weft_shard){part.count, 1, {part}};
    }
    const weft_span head = weft_span_part(all, rank, 2 * ranks);
    const weft_span tail = weft_span_part(all, 2 * ranks - 1 - rank, 2 * ranks);
    return (weft_shard){head.count + tail.count, 2, {head, tail}};
}

static weft_status make_mask(weft_attention_plan *plan)
{
    const weft_shard *shard = &plan->shards[plan->group->rank];
    size_t query = 0;

    plan->first_key = weft_calloc(2 * shard->tokens * sizeof *plan->first_key, "the mask");
    if (!plan->first_key)
        return WEFT_ERR_RESOURCE;
    plan->end_key = plan->first_key + shard->tokens;
    for (const weft_span *run = shard->runs; run < shard->runs + shard->run_count; run++)
        for (size_t position = run->start; position < run->start + run->count; position++)
            plan->end_key[query++] =
                (int32_t)(plan->options.causal ? (int64_t)position + 1 : plan->options.length);
    return WEFT_OK;
}

static weft_status build(weft_attention_plan *plan, const weft_attention_options *options)
{
    const size_t ranks = (size_t)plan->group->size;

    WEFT_TRY(read_options(options, &plan->options));
    for (size_t rank = 0; rank < ranks; rank++) {
        plan->shards[rank] = shard_of(&plan->options, rank, ranks);
        plan->most_tokens = weft_max(plan->most_tokens, plan->shards[rank].tokens);
    }
    return make_mask(plan);
}

static weft_status agree(const weft_attention_plan *plan)
{
    static const weft_field fields[] = {{.name = "length"}, {.name = "causal"}, {.name = "layout"}};
    const int64_t values[] = {plan->options.length, plan->options.causal, plan->options.layout};
    return weft_group_agree(plan->group, WEFT_CALL_ATTENTION_PLAN, fields, values,
                            WEFT_COUNT_OF(fields), NULL);
}

weft_status weft_attention_plan_create(weft_group *group, const weft_attention_options *options,
                                       weft_attention_plan **plan)
{
    const char *name = weft_call_shapes[WEFT_CALL_ATTENTION_PLAN].name;

    WEFT_TRY(weft_group_check(group, name));
    if (!plan)
        return weft_group_refuse(group, name, weft_fail(WEFT_ERR_INVALID, "plan is NULL"));
    *plan = NULL;
    weft_attention_plan *self =
        weft_calloc(sizeof *self + (size_t)group->size * sizeof *self->shards, "a plan");
    if (!self)
        return weft_group_refuse(group, name, WEFT_ERR_RESOURCE);

    self->group = group;
    weft_status status = build(self, options);
    status = status == WEFT_OK ? agree(self) : weft_group_refuse(group, name, status);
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
    free(plan->first_key);
    free(plan->workspace);
    free(plan);
}

int64_t weft_attention_tokens(const weft_attention_plan *plan, int rank)
{
    return plan && rank >= 0 && rank < plan->group->size ? (int64_t)plan->shards[rank].tokens : -1;
}

weft_status weft_attention_positions(const weft_attention_plan *plan, int rank, int64_t *positions)
{
    if (!plan)
        return weft_fail(WEFT_ERR_INVALID, "attention_positions: plan is NULL");
    if (weft_attention_tokens(plan, rank) < 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "attention_positions: rank is %d, but must be from 0 to %d", rank,
                         plan->group->size - 1);

    const weft_shard *shard = &plan->shards[rank];
    if (!positions)
        return shard->tokens == 0
                   ? WEFT_OK
                   : weft_fail(WEFT_ERR_INVALID, "attention_positions: positions is NULL");
    for (const weft_span *run = shard->runs; run < shard->runs + shard->run_count; run++)
        for (size_t i = 0; i < run->count; i++)
            *positions++ = (int64_t)(run->start + i);
    return WEFT_OK;
}

weft_status weft_plan_reserve(weft_attention_plan *plan, size_t floats)
{
    const size_t bytes = weft_round_up(floats * sizeof(float), WEFT_CACHE_LINE);

    if (floats <= plan->workspace_floats)
        return WEFT_OK;
    free(plan->workspace);
    plan->workspace = aligned_alloc(WEFT_CACHE_LINE, bytes);
    plan->workspace_floats = plan->workspace ? floats : 0;
    if (!plan->workspace)
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes of workspace", bytes);
    return WEFT_OK;
}
