#include "attention/scores.h"

#include "base/error.h"

#include <float.h>

/* Larger ones could overflow a float32 score. */
#define MAX_SOFTCAP 1e30
#define MAX_SLOPE 1e20

weft_status weft_score_options_read(weft_score_options *options, const weft_attention_args *args)
{
    if (!(args->softcap >= 0 && args->softcap <= MAX_SOFTCAP))
        return weft_fail(WEFT_ERR_INVALID, "softcap is %g, but must be positive and at most %g",
                         args->softcap, MAX_SOFTCAP);
    if (!(args->dropout >= 0 && args->dropout < 1))
        return weft_fail(WEFT_ERR_INVALID, "dropout is %g, but must be at least 0 and below 1",
                         args->dropout);
    for (size_t head = 0; args->alibi_slopes && head < (size_t)args->heads; head++)
        if (!(fabsf(args->alibi_slopes[head]) <= MAX_SLOPE))
            return weft_fail(WEFT_ERR_INVALID, "alibi_slopes[%zu] is %g, but must be from %g to %g",
                             head, args->alibi_slopes[head], -MAX_SLOPE, MAX_SLOPE);
    for (size_t head = 0; args->sinks && head < (size_t)args->heads; head++)
        if (!(args->sinks[head] < INFINITY))
            return weft_fail(WEFT_ERR_INVALID, "sinks[%zu] is %g, but must be finite, or -inf",
                             head, args->sinks[head]);
    if (args->grad_sinks && !args->sinks)
        return weft_fail(WEFT_ERR_INVALID, "grad_sinks is set, but needs sinks");

    /* A tiny cap must not round to 0, which stands for none. */
    *options = (weft_score_options){.softcap = args->softcap > 0 ? fmax(args->softcap, FLT_MIN) : 0,
                                    .dropout = args->dropout > 0 ? args->dropout : 0,
                                    .alibi_slopes = args->alibi_slopes,
                                    .sinks = args->sinks,
                                    .grad_sinks = args->grad_sinks,
                                    .seed = args->seed};
    return WEFT_OK;
}

void weft_score_options_apply(const weft_score_options *options, size_t row, size_t index,
                              weft_head *head)
{
    head->softcap = (float)options->softcap;
    if (options->alibi_slopes)
        head->alibi_slope = options->alibi_slopes[index];
    if (options->sinks)
        head->sink = &options->sinks[index];
    if (options->dropout > 0)
        head->dropout =
            weft_dropout_of_head(options->dropout, options->seed, (uint32_t)row, (uint32_t)index);
}

/* A sink is a key whose value is 0, so its score's gradient is its weight times -delta. */
void weft_sinks_backward(const weft_score_options *options, weft_view lse, weft_view delta,
                         size_t batch, size_t heads, size_t tokens)
{
    for (size_t head = 0; options->grad_sinks && head < heads; head++) {
        const float sink = options->sinks[head];
        double sum = 0;

        for (size_t row = 0; sink != -INFINITY && row < batch; row++) {
            const weft_rows lses = weft_view_rows(&lse, row * heads + head);
            const weft_rows deltas = weft_view_rows(&delta, row * heads + head);

            for (size_t token = 0; token < tokens; token++)
                sum -= expf(sink - *(float *)weft_row(lses, token)) *
                       (double)*(float *)weft_row(deltas, token);
        }
        options->grad_sinks[head] = (float)sum;
    }
}
