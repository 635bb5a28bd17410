/* The public passes: check the arguments, compare them across ranks and run. */
#include "recurrence/pass.h"

#include "attention/shape.h"
#include "base/settings.h"
#include "base/threads.h"
#include "heap/workspace.h"

#include <inttypes.h>
#include <string.h>

static const weft_field fields[] = {
    WEFT_PLAN_FIELD_LIST,       {.name = "batch"},          {.name = "heads"},
    {.name = "key_heads"},      {.name = "key_size"},       {.name = "value_size"},
    {"type", WEFT_FIELD_DTYPE}, {"scale", WEFT_FIELD_REAL},
};

/* Fills in the defaults. */
static weft_status check_shape(weft_recurrence_args *args, const weft_mask *mask)
{
    args->key_heads = args->key_heads != 0 ? args->key_heads : args->heads;
    args->value_size = args->value_size != 0 ? args->value_size : args->key_size;
    args->dtype = args->dtype != 0 ? args->dtype : WEFT_FLOAT32;
    if (args->rule != WEFT_GATED_DELTA_RULE && args->rule != WEFT_STATE_SPACE_SCAN)
        return weft_fail(WEFT_ERR_INVALID, "rule is %" PRId64 ", which is no weft_recurrence_rule",
                         args->rule);
    WEFT_TRY(weft_check_heads(args->batch, args->heads, "key_heads", args->key_heads, mask->length,
                              mask->rows));
    WEFT_TRY(weft_check_range("key_size", args->key_size, 1, WEFT_MAX_HEAD_SIZE));
    WEFT_TRY(weft_check_range("value_size", args->value_size, 1, WEFT_MAX_HEAD_SIZE));
    WEFT_TRY(weft_check_arithmetic((weft_dtype)args->dtype, args->scale));
    args->scale = args->scale != 0 ? args->scale : 1 / sqrt((double)args->key_size);
    return WEFT_OK;
}

static weft_status check_arrays(const weft_recurrence_pass *pass)
{
    const weft_recurrence_args *args = &pass->args;
    const bool backward = pass->backward, has_beta = args->rule == WEFT_GATED_DELTA_RULE;
    const size_t bytes = weft_dtype_size((weft_dtype)args->dtype);
    const struct {
        const char *name;
        const void *data;
        size_t alignment;
        bool is_used, is_written;
    } arrays[] = {
        {"q", args->q.data, bytes, true},
        {"k", args->k.data, bytes, true},
        {"v", args->v.data, bytes, true},
        {"log_decay", args->log_decay, sizeof(float), true},
        {"beta", args->beta, sizeof(float), has_beta},
        {"grad_out", args->grad_out.data, bytes, backward},
        {"states", args->states, sizeof(float), true, !backward},
        {"out", args->out.data, bytes, !backward, true},
        {"grad_q", args->grad_q.data, bytes, backward, true},
        {"grad_k", args->grad_k.data, bytes, backward, true},
        {"grad_v", args->grad_v.data, bytes, backward, true},
        {"grad_log_decay", args->grad_log_decay, sizeof(float), backward, true},
        {"grad_beta", args->grad_beta, sizeof(float), backward && has_beta, true},
    };

    for (size_t i = 0; args->batch > 0 && pass->shard.tokens > 0 && i < WEFT_COUNT_OF(arrays);
         i++) {
        if (!arrays[i].is_used)
            continue;
        if (!arrays[i].data || (uintptr_t)arrays[i].data % arrays[i].alignment != 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "%s is at %p, but must be aligned memory for this rank's %zu tokens",
                             arrays[i].name, arrays[i].data, pass->shard.tokens);
        for (size_t other = 0; other < i && arrays[i].is_written; other++)
            if (arrays[other].is_used && arrays[other].data == arrays[i].data)
                return weft_fail(WEFT_ERR_INVALID,
                                 "%s is the same memory as %s, but the pass cannot work in place",
                                 arrays[i].name, arrays[other].name);
    }
    return WEFT_OK;
}

static size_t position_of(weft_shard shard, size_t token)
{
    const weft_span *run = shard.runs;

    for (; token >= run->count; run++)
        token -= run->count;
    return run->start + token;
}

/* Padding may hold anything. A NaN passes, and shows in the results. */
static weft_status check_decays(const weft_recurrence_pass *pass, size_t row, size_t head)
{
    const size_t first = (row * (size_t)pass->args.heads + head) * pass->shard.tokens;
    const weft_span pieces = weft_pieces_of(&pass->pieces, row);

    for (size_t i = 0; i < pieces.count; i++) {
        const weft_span tokens = pass->pieces.all[pieces.start + i].tokens;
        for (size_t token = tokens.start; token < tokens.start + tokens.count; token++)
            if (pass->args.log_decay[first + token] > 0)
                return weft_fail(
                    WEFT_ERR_INVALID,
                    "log_decay is %g at token %zu of head %zu in row %zu, but must be at most 0",
                    (double)pass->args.log_decay[first + token], position_of(pass->shard, token),
                    head, row);
    }
    return WEFT_OK;
}

static weft_view view_of(const weft_recurrence_pass *pass, weft_tensor tensor, bool of_keys)
{
    const weft_recurrence_args *args = &pass->args;

    return weft_view_of(tensor, (weft_dtype)args->dtype,
                        (size_t)(of_keys ? args->key_heads : args->heads), pass->shard.tokens,
                        (size_t)(of_keys ? args->key_size : args->value_size));
}

static void make_views(weft_recurrence_pass *pass)
{
    const weft_recurrence_args *args = &pass->args;

    pass->q = view_of(pass, args->q, true);
    pass->k = view_of(pass, args->k, true);
    pass->v = view_of(pass, args->v, false);
    if (!pass->backward) {
        pass->out = view_of(pass, args->out, false);
        return;
    }
    pass->grad_out = view_of(pass, args->grad_out, false);
    pass->grad_q = view_of(pass, args->grad_q, true);
    pass->grad_k = view_of(pass, args->grad_k, true);
    pass->grad_v = view_of(pass, args->grad_v, false);
}

static weft_status prepare(weft_recurrence_pass *pass, const weft_attention_plan *plan,
                           const weft_recurrence_args *given, void **workspace)
{
    weft_recurrence_args *args = &pass->args;
    size_t threads;

    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "args is NULL");
    WEFT_TRY(weft_read_options(given, args, sizeof *args, "args"));
    WEFT_TRY(check_shape(args, &plan->mask));
    WEFT_TRY(weft_threads_read(args->threads, &threads));
    pass->shard = weft_shard_of(&plan->shards, (size_t)plan->group->rank, 1);
    WEFT_TRY(weft_pieces_open(&pass->pieces, &plan->mask, pass->shard));
    WEFT_TRY(check_arrays(pass));
    for (size_t row = 0; row < (size_t)args->batch; row++)
        for (size_t head = 0; head < (size_t)args->heads; head++)
            WEFT_TRY(check_decays(pass, row, head));

    const size_t heads = (size_t)(args->batch * args->heads);
    make_views(pass);
    pass->exchange = (weft_state_exchange){
        .plan = plan,
        .compute = {plan->group->kernels, weft_max(1, weft_min(threads, heads))},
        .heads = heads,
        .key_size = (size_t)args->key_size,
        .value_size = (size_t)args->value_size,
        .has_matrices = args->rule == WEFT_GATED_DELTA_RULE};

    weft_arena measure = {0};
    weft_recurrence_lay_out(pass, &measure);
    if (!(*workspace = weft_workspace_take(WEFT_FOR_ATTENTION, measure.used)))
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes of workspace", measure.used);
    weft_recurrence_lay_out(pass, &(weft_arena){*workspace, measure.used});
    return WEFT_OK;
}

static weft_status agree_and_run(const weft_recurrence_pass *pass, weft_call_kind kind)
{
    const weft_attention_plan *plan = pass->exchange.plan;
    const weft_recurrence_args *args = &pass->args;
    int64_t values[WEFT_COUNT_OF(fields)] = {[WEFT_PLAN_FIELDS] = args->batch,
                                             args->heads,
                                             args->key_heads,
                                             args->key_size,
                                             args->value_size,
                                             args->dtype,
                                             weft_bits_of(args->scale)};

    memcpy(values, plan->values, sizeof plan->values);
    WEFT_TRY(weft_group_agree(plan->group, kind, fields, values, WEFT_COUNT_OF(values), NULL));
    return weft_in(weft_call_shapes[kind].name, weft_recurrence_run(pass));
}

static weft_call_kind kind_of(const weft_recurrence_args *args, bool backward)
{
    const bool has_rule = args && args->size >= offsetof(weft_recurrence_args, batch);

    if (has_rule && args->rule == WEFT_STATE_SPACE_SCAN)
        return backward ? WEFT_CALL_SCAN_BACKWARD : WEFT_CALL_SCAN;
    return backward ? WEFT_CALL_DELTA_RULE_BACKWARD : WEFT_CALL_DELTA_RULE;
}

static weft_status run(weft_attention_plan *plan, const weft_recurrence_args *args, bool backward)
{
    const weft_call_kind kind = kind_of(args, backward);
    const char *name = weft_call_shapes[kind].name;
    weft_recurrence_pass pass = {.backward = backward};
    void *workspace = NULL;

    WEFT_TRY(weft_plan_check(plan, name));
    weft_status status = prepare(&pass, plan, args, &workspace);
    status = status == WEFT_OK ? agree_and_run(&pass, kind)
                               : weft_group_refuse(plan->group, name, status);
    weft_workspace_give_back(WEFT_FOR_ATTENTION, workspace);
    weft_pieces_close(&pass.pieces);
    return status;
}

weft_status weft_recurrence_forward(weft_attention_plan *plan, const weft_recurrence_args *args)
{
    return run(plan, args, false);
}

weft_status weft_recurrence_backward(weft_attention_plan *plan, const weft_recurrence_args *args)
{
    return run(plan, args, true);
}
