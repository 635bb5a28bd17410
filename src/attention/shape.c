#include "attention/shape.h"

#include "base/error.h"
#include "base/settings.h"
#include "base/threads.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

_Static_assert(WEFT_MAX_HEAD_SIZE == WEFT_LONGEST_ROW, "the kernels' rows hold any head");

/* Far beyond any memory, and small enough that no size derived from it overflows. */
#define MAX_ELEMENTS 0x1p52

weft_status weft_check_heads(int64_t batch, int64_t heads, const char *name, int64_t shared_heads,
                             size_t most_tokens, size_t mask_rows)
{
    WEFT_TRY(weft_check_range("batch", batch, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("heads", heads, 1, INT32_MAX));
    WEFT_TRY(weft_check_range(name, shared_heads, 1, heads));
    if (heads % shared_heads != 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "%s is %" PRId64 ", but must divide the %" PRId64 " heads", name,
                         shared_heads, heads);
    if (mask_rows > 1 && (size_t)batch != mask_rows)
        return weft_fail(WEFT_ERR_INVALID,
                         "batch is %" PRId64 ", but must be %zu: the mask has that many rows",
                         batch, mask_rows);
    if ((double)batch * (double)heads * (double)most_tokens * WEFT_MAX_HEAD_SIZE > MAX_ELEMENTS)
        return weft_fail(WEFT_ERR_INVALID,
                         "a batch of %" PRId64 " with %" PRId64 " heads is larger than any memory",
                         batch, heads);
    return WEFT_OK;
}

weft_status weft_check_arithmetic(weft_dtype dtype, double scale)
{
    if (dtype != WEFT_FLOAT32 && dtype != WEFT_BFLOAT16 && dtype != WEFT_FLOAT16)
        return weft_fail(WEFT_ERR_INVALID,
                         "the type is %s, but must be float32, bfloat16 or float16",
                         weft_dtype_name(dtype) ? weft_dtype_name(dtype) : "unknown");
    if (!(fabs(scale) <= FLT_MAX / 2))
        return weft_fail(WEFT_ERR_INVALID, "scale is %g, but must be finite in float32", scale);
    return WEFT_OK;
}

weft_status weft_shape_read(weft_shape *shape, const weft_attention_args *given,
                            weft_attention_args *args, size_t most_tokens, size_t mask_rows)
{
    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "args is NULL");
    WEFT_TRY(weft_read_options(given, args, sizeof *args, "args"));
    args->kv_heads = args->kv_heads != 0 ? args->kv_heads : args->heads;
    args->value_size = args->value_size != 0 ? args->value_size : args->head_size;
    WEFT_TRY(weft_check_heads(args->batch, args->heads, "kv_heads", args->kv_heads, most_tokens,
                              mask_rows));
    WEFT_TRY(weft_check_range("head_size", args->head_size, 1, WEFT_MAX_HEAD_SIZE));
    WEFT_TRY(weft_check_range("value_size", args->value_size, 1, WEFT_MAX_HEAD_SIZE));

    const weft_dtype dtype = args->dtype != 0 ? (weft_dtype)args->dtype : WEFT_FLOAT32;
    WEFT_TRY(weft_check_arithmetic(dtype, args->scale));

    *shape =
        (weft_shape){.batch = (size_t)args->batch,
                     .heads = (size_t)args->heads,
                     .kv_heads = (size_t)args->kv_heads,
                     .head_size = (size_t)args->head_size,
                     .value_size = (size_t)args->value_size,
                     .scale = args->scale != 0 ? args->scale : 1 / sqrt((double)args->head_size),
                     .dtype = dtype,
                     .result_dtype = args->float32_results != 0 ? WEFT_FLOAT32 : dtype};
    WEFT_TRY(weft_score_options_read(&shape->scores, args));
    return weft_threads_read(args->threads, &shape->compute.threads);
}

/* What ranks compare of an array with a number for each head. The sum is for the error message. */
typedef struct summary {
    int64_t count, sum, digest;
} summary;

static summary summarize(const float *values, size_t heads)
{
    const size_t count = values ? heads : 0;
    uint64_t digest = 0;
    double sum = 0;

    for (size_t i = 0; i < count; i++) {
        digest = weft_hash(digest, (uint64_t)weft_bits_of(values[i]));
        sum += values[i];
    }
    return (summary){(int64_t)count, weft_bits_of(sum), (int64_t)digest};
}

void weft_shape_values(const weft_shape *shape, size_t window, int64_t values[WEFT_SHAPE_FIELDS])
{
    const summary slopes = summarize(shape->scores.alibi_slopes, shape->heads);
    const summary sinks = summarize(shape->scores.sinks, shape->heads);
    const int64_t all[WEFT_SHAPE_FIELDS] = {(int64_t)shape->batch,
                                            (int64_t)shape->heads,
                                            (int64_t)shape->kv_heads,
                                            (int64_t)shape->head_size,
                                            (int64_t)shape->value_size,
                                            shape->dtype,
                                            weft_bits_of(shape->scale),
                                            (int64_t)window,
                                            weft_bits_of(shape->scores.softcap),
                                            weft_bits_of(shape->scores.dropout),
                                            slopes.count,
                                            slopes.sum,
                                            slopes.digest,
                                            sinks.count,
                                            sinks.sum,
                                            sinks.digest};

    memcpy(values, all, sizeof all);
}

weft_view weft_view_of(weft_tensor tensor, weft_dtype dtype, size_t heads, size_t tokens,
                       size_t width)
{
    const ptrdiff_t bytes = (ptrdiff_t)weft_dtype_size(dtype);

    if (tensor.batch_stride == 0 && tensor.head_stride == 0 && tensor.token_stride == 0)
        return weft_view_by_head(tensor.data, dtype, tokens, width, width);
    return (weft_view){.data = tensor.data,
                       .dtype = dtype,
                       .width = width,
                       .row_heads = heads,
                       .batch_stride = tensor.batch_stride * bytes,
                       .head_stride = tensor.head_stride * bytes,
                       .token_stride = tensor.token_stride * bytes};
}

weft_status weft_shape_views(const weft_shape *shape, const weft_attention_args *args,
                             bool backward, size_t queries, size_t keys, weft_view *views)
{
    const weft_roles written = backward ? WEFT_BACKWARD_RESULTS : WEFT_FORWARD_RESULTS;
    const struct {
        const char *name;
        weft_tensor tensor;
        weft_dtype dtype;
    } given[] = {
        [WEFT_Q] = {"q", args->q, shape->dtype},
        [WEFT_K] = {"k", args->k, shape->dtype},
        [WEFT_V] = {"v", args->v, shape->dtype},
        [WEFT_OUT] = {"out", args->out, shape->result_dtype},
        [WEFT_LSE] = {"lse", {args->lse}, WEFT_FLOAT32},
        [WEFT_GRAD_OUT] = {"grad_out", args->grad_out, shape->dtype},
        [WEFT_GRAD_Q] = {"grad_q", args->grad_q, shape->result_dtype},
        [WEFT_GRAD_K] = {"grad_k", args->grad_k, shape->result_dtype},
        [WEFT_GRAD_V] = {"grad_v", args->grad_v, shape->result_dtype},
    };

    if (args->on_gpu != 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "on_gpu is %" PRId64 ", but must be 0: this call takes host memory",
                         args->on_gpu);
    for (weft_role role = WEFT_Q; role <= (backward ? WEFT_GRAD_V : WEFT_LSE); role++) {
        const bool of_keys = weft_roles_have(WEFT_KEY_ROLES, role);
        const size_t tokens = of_keys ? keys : queries;
        void *const data = given[role].tensor.data;

        views[role] = weft_view_of(given[role].tensor, given[role].dtype,
                                   of_keys ? shape->kv_heads : shape->heads, tokens,
                                   weft_role_width(shape, role));
        if (shape->batch * tokens == 0)
            continue;
        if (!data || (uintptr_t)data % weft_dtype_size(given[role].dtype) != 0)
            return weft_fail(WEFT_ERR_INVALID,
                             "%s is at %p, but must be aligned memory for this rank's %zu tokens",
                             given[role].name, data, tokens);
        /* Strided tensors may interleave, so only the commonest overlap can be detected. */
        for (weft_role other = WEFT_Q; other < role && weft_roles_have(written, role); other++)
            if (data == given[other].tensor.data)
                return weft_fail(WEFT_ERR_INVALID,
                                 "%s is the same memory as %s, but attention cannot work in place",
                                 given[role].name, given[other].name);
    }
    return WEFT_OK;
}
