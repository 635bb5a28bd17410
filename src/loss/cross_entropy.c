/* The public calls: they check the arguments and lay out the workspace. */
#include "base/pages.h"
#include "base/settings.h"
#include "base/threads.h"
#include "loss/loss.h"
#include "matmul/products.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static weft_status check_numbers(const weft_cross_entropy_args *args)
{
    WEFT_TRY(weft_check_product_type(args->dtype));
    WEFT_TRY(weft_check_range("tokens", args->tokens, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("features", args->features, 1, INT32_MAX));
    WEFT_TRY(weft_check_range("classes", args->classes, 1, INT32_MAX));
    if (!(fabs(args->scale) <= FLT_MAX))
        return weft_fail(WEFT_ERR_INVALID, "scale is %g, but must be finite", args->scale);
    if (args->softcap != 0 && !(args->softcap >= FLT_MIN && args->softcap <= FLT_MAX))
        return weft_fail(WEFT_ERR_INVALID, "softcap is %g, but must be positive and finite",
                         args->softcap);
    return WEFT_OK;
}

static weft_status read_sizes(const weft_cross_entropy_args *given, weft_loss *loss)
{
    weft_cross_entropy_args *args = &loss->args;

    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "args is NULL");
    WEFT_TRY(weft_read_options(given, args, sizeof *args, "args"));
    args->dtype = args->dtype ? args->dtype : WEFT_FLOAT32;
    args->scale = args->scale == 0 ? 1 : args->scale;
    WEFT_TRY(check_numbers(args));
    loss->features = (size_t)args->features;
    loss->classes = (size_t)args->classes;
    loss->strips = weft_divide_up(loss->classes, WEFT_STRIP_CLASSES);
    loss->has_gradients = args->grad_hidden || args->grad_weight || args->grad_bias;
    WEFT_TRY(weft_threads_read(args->threads, &loss->threads));
    loss->threads = weft_min(loss->threads, loss->strips);
    return weft_kernels_select(&loss->kernels);
}

static void *take(char *workspace, size_t *used, size_t bytes)
{
    void *part = workspace ? workspace + *used : NULL;

    *used += weft_round_up(bytes, WEFT_CACHE_LINE);
    return part;
}

/* Returns the workspace's size. Without one, it only counts. */
static size_t lay_out(weft_loss *loss, char *workspace)
{
    const size_t states = weft_round_up(loss->features, WEFT_PANEL_COLUMNS) * WEFT_LOSS_TOKENS;
    const size_t state_bytes = states * weft_element_bytes(loss->args.dtype);
    const size_t logits = loss->has_gradients ? loss->classes * WEFT_LOSS_TOKENS : 0;
    size_t used = 0;

    loss->scratch = take(workspace, &used, loss->threads * sizeof *loss->scratch);
    loss->logits = take(workspace, &used, logits * sizeof(float));
    loss->exp_sums = take(workspace, &used, loss->strips * sizeof *loss->exp_sums);
    loss->hidden = take(workspace, &used, state_bytes);
    loss->by_feature = take(workspace, &used, state_bytes);
    loss->by_token = take(workspace, &used, state_bytes);
    loss->grad_hidden = take(workspace, &used, states * sizeof(float));
    return used;
}

static weft_status read_memory(weft_loss *loss)
{
    weft_cross_entropy_args *args = &loss->args;
    const size_t tokens = (size_t)args->tokens;

    WEFT_TRY(weft_matrix_read(&args->hidden, "hidden", args->dtype, tokens, loss->features));
    WEFT_TRY(weft_matrix_read(&args->weight, "weight", args->dtype, loss->classes, loss->features));
    if (!args->workspace || (uintptr_t)args->workspace % WEFT_CACHE_LINE != 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "workspace is %p, but must be memory aligned to %d bytes", args->workspace,
                         WEFT_CACHE_LINE);
    if (tokens > 0 && !(args->labels && args->losses))
        return weft_fail(WEFT_ERR_INVALID, "%s is NULL", args->labels ? "losses" : "labels");
    for (size_t i = 0; i < tokens; i++)
        if (args->labels[i] >= args->classes)
            return weft_fail(WEFT_ERR_INVALID,
                             "the label of token %zu is %" PRId64 ", but there are %zu classes", i,
                             args->labels[i], loss->classes);
    return WEFT_OK;
}

static void clear(float *values, size_t count)
{
    if (values && count > 0) {
        weft_pages_populate(values, count * sizeof *values);
        memset(values, 0, count * sizeof *values);
    }
}

static weft_status run(const weft_cross_entropy_args *given)
{
    weft_loss loss = {.threads = 0};
    const weft_cross_entropy_args *args = &loss.args;

    WEFT_TRY(read_sizes(given, &loss));
    WEFT_TRY(read_memory(&loss));
    weft_pages_populate(args->workspace, lay_out(&loss, args->workspace));
    clear(args->losses, (size_t)args->tokens);
    clear(args->grad_hidden, (size_t)args->tokens * loss.features);
    clear(args->grad_weight, loss.classes * loss.features);
    clear(args->grad_bias, loss.classes);
    return weft_loss_compute(&loss);
}

weft_status weft_cross_entropy_workspace(const weft_cross_entropy_args *args, size_t *bytes)
{
    weft_loss loss = {.threads = 0};

    if (!bytes)
        return weft_in("linear_cross_entropy", weft_fail(WEFT_ERR_INVALID, "bytes is NULL"));
    WEFT_TRY(weft_in("linear_cross_entropy", read_sizes(args, &loss)));
    *bytes = lay_out(&loss, NULL);
    return WEFT_OK;
}

weft_status weft_linear_cross_entropy(const weft_cross_entropy_args *args)
{
    return weft_in("linear_cross_entropy", run(args));
}
