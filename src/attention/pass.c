#include "attention/pass.h"

#include "base/settings.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

#ifdef _OPENMP
#include <omp.h>
#endif

enum { MAX_THREADS = 1024 };

/* Far beyond any memory, and small enough that no size derived from it overflows. */
#define MAX_ELEMENTS 0x1p52

static size_t default_threads(void)
{
#ifdef _OPENMP
    return (size_t)omp_get_max_threads();
#else
    return 1;
#endif
}

static weft_status read_shape(weft_pass *pass)
{
    weft_attention_args *args = &pass->args;

    args->kv_heads = args->kv_heads != 0 ? args->kv_heads : args->heads;
    WEFT_TRY(weft_check_range("batch", args->batch, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("heads", args->heads, 1, INT32_MAX));
    WEFT_TRY(weft_check_range("kv_heads", args->kv_heads, 1, args->heads));
    WEFT_TRY(weft_check_range("head_size", args->head_size, 1, WEFT_MAX_HEAD_SIZE));
    WEFT_TRY(weft_check_range("threads", args->threads, 0, MAX_THREADS));
    if (args->heads % args->kv_heads != 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "kv_heads is %" PRId64 ", but must divide the %" PRId64 " heads",
                         args->kv_heads, args->heads);
    if ((double)args->batch * (double)args->heads * (double)pass->plan->most_tokens *
            WEFT_MAX_HEAD_SIZE >
        MAX_ELEMENTS)
        return weft_fail(WEFT_ERR_INVALID,
                         "a batch of %" PRId64 " with %" PRId64 " heads is larger than any memory",
                         args->batch, args->heads);
    if (args->dtype != 0 && args->dtype != WEFT_FLOAT32)
        return weft_fail(WEFT_ERR_INVALID, "the type is %s, but must be float32",
                         weft_dtype_name(args->dtype) ? weft_dtype_name(args->dtype) : "unknown");
    if (!(fabs(args->scale) <= FLT_MAX))
        return weft_fail(WEFT_ERR_INVALID, "scale is %g, but must be finite", args->scale);

    args->scale = args->scale != 0 ? args->scale : 1 / sqrt((double)args->head_size);
    pass->batch = (size_t)args->batch;
    pass->heads = (size_t)args->heads;
    pass->kv_heads = (size_t)args->kv_heads;
    pass->head_size = (size_t)args->head_size;
    pass->tokens = pass->plan->shards[pass->plan->group->rank].tokens;
    pass->threads = args->threads > 0 ? (size_t)args->threads : default_threads();
    return WEFT_OK;
}

static weft_status check_data(const weft_pass *pass, const void *data, const char *name)
{
    if (pass->batch * pass->tokens > 0 && (!data || (uintptr_t)data % sizeof(float) != 0))
        return weft_fail(WEFT_ERR_INVALID,
                         "%s is at %p, but must be aligned memory for this rank's %zu tokens", name,
                         data, pass->tokens);
    return WEFT_OK;
}

static weft_status read_tensors(weft_pass *pass)
{
    weft_attention_args *args = &pass->args;
    const bool backward = pass->kind == WEFT_CALL_ATTENTION_BACKWARD;
    const struct {
        const char *name;
        weft_tensor *tensor;
        int64_t heads;
        bool written;
    } tensors[] = {
        {"q", &args->q, args->heads, false},
        {"k", &args->k, args->kv_heads, false},
        {"v", &args->v, args->kv_heads, false},
        {"out", &args->out, args->heads, !backward},
        {"grad_out", &args->grad_out, args->heads, false},
        {"grad_q", &args->grad_q, args->heads, true},
        {"grad_k", &args->grad_k, args->kv_heads, true},
        {"grad_v", &args->grad_v, args->kv_heads, true},
    };

    for (size_t i = 0; i < (backward ? WEFT_COUNT_OF(tensors) : 4); i++) {
        weft_tensor *tensor = tensors[i].tensor;
        WEFT_TRY(check_data(pass, tensor->data, tensors[i].name));
        if (tensor->batch_stride == 0 && tensor->head_stride == 0 && tensor->token_stride == 0) {
            tensor->token_stride = args->head_size;
            tensor->head_stride = tensor->token_stride * (int64_t)pass->tokens;
            tensor->batch_stride = tensor->head_stride * tensors[i].heads;
        }
        /* Strided tensors may interleave, so only the commonest overlap can be told for sure. */
        for (size_t j = 0; j < i && tensors[i].written && pass->batch * pass->tokens > 0; j++)
            if (tensor->data == tensors[j].tensor->data)
                return weft_fail(WEFT_ERR_INVALID,
                                 "%s is the same memory as %s, but attention cannot work in place",
                                 tensors[i].name, tensors[j].name);
    }
    return check_data(pass, args->lse, "lse");
}

static weft_status find_workspace(weft_pass *pass)
{
    const bool backward = pass->kind == WEFT_CALL_ATTENTION_BACKWARD,
               alone = pass->plan->group->size == 1;
    const size_t block = weft_block_floats(pass, pass->plan->most_tokens);
    const size_t grads = backward ? weft_grad_floats(pass, pass->plan->most_tokens) : 0;
    const struct {
        float **at;
        size_t floats;
    } parts[] = {
        {&pass->scratch, pass->threads * weft_tile_scratch(pass->head_size)},
        {&pass->blocks[0], block},
        {&pass->blocks[1], alone ? 0 : block},
        {&pass->grads[0], grads},
        {&pass->grads[1], alone ? 0 : grads},
        {&pass->grads[2], alone ? 0 : grads},
        {&pass->delta, backward ? pass->batch * pass->heads * pass->tokens : 0},
    };
    size_t starts[WEFT_COUNT_OF(parts) + 1] = {0};

    for (size_t i = 0; i < WEFT_COUNT_OF(parts); i++)
        starts[i + 1] = starts[i] + weft_round_up(parts[i].floats, WEFT_WIDEST_VECTOR);
    WEFT_TRY(weft_plan_reserve(pass->plan, starts[WEFT_COUNT_OF(parts)]));
    for (size_t i = 0; i < WEFT_COUNT_OF(parts); i++)
        *parts[i].at = pass->plan->workspace + starts[i];
    return WEFT_OK;
}

static weft_status prepare(weft_pass *pass, const weft_attention_args *args)
{
    if (!args)
        return weft_fail(WEFT_ERR_INVALID, "args is NULL");
    WEFT_TRY(weft_read_options(args, &pass->args, sizeof pass->args, "args"));
    WEFT_TRY(read_shape(pass));
    WEFT_TRY(read_tensors(pass));
    return find_workspace(pass);
}

/* The plan's options are among the values, because ranks may come with different plans. */
static weft_status agree(weft_pass *pass)
{
    static const weft_field fields[] = {{.name = "length"},    {.name = "causal"},
                                        {.name = "layout"},    {.name = "batch"},
                                        {.name = "heads"},     {.name = "kv_heads"},
                                        {.name = "head_size"}, {"scale", WEFT_FIELD_REAL}};
    const weft_attention_options *options = &pass->plan->options;
    const weft_attention_args *args = &pass->args;
    int64_t scale;

    memcpy(&scale, &args->scale, sizeof scale);
    const int64_t values[] = {options->length, options->causal, options->layout, args->batch,
                              args->heads,     args->kv_heads,  args->head_size, scale};
    return weft_group_agree(pass->plan->group, pass->kind, fields, values, WEFT_COUNT_OF(fields),
                            &pass->sequence);
}

weft_status weft_pass_open(weft_pass *pass, weft_attention_plan *plan, weft_call_kind kind,
                           const weft_attention_args *args)
{
    const char *name = weft_call_shapes[kind].name;

    if (!plan)
        return weft_fail(WEFT_ERR_INVALID, "%s: plan is NULL", name);
    WEFT_TRY(weft_group_check(plan->group, name));
    *pass = (weft_pass){.plan = plan, .kind = kind};
    const weft_status status = prepare(pass, args);
    return status == WEFT_OK ? agree(pass) : weft_group_refuse(plan->group, name, status);
}
