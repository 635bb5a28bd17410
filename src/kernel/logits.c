#include "kernel/exp2.h"
#include "kernel/scores.h"
#include "simd/tanh.h"

static void finish_row(const weft_logits *logits, size_t row, weft_exp_sums *sums)
{
    const float bias = logits->bias ? logits->bias[logits->classes.start + row] : 0;
    const float scale = logits->scale, cap = logits->softcap;
    float *values = logits->values + row * WEFT_LOSS_TOKENS;

    for (size_t lane = 0; lane < logits->tokens; lane += LANES) {
        vec logit = (vec_load(values + lane) + bias) * scale;

        if (cap > 0)
            logit = vec_tanh(logit / cap) * cap;
        vec_store(values + lane, logit);
        vec_store(sums->base + lane, vec_max(logit, vec_load(sums->base + lane)));
    }
}

void WEFT_PER_ISA(weft_finish_logits)(const weft_logits *logits, weft_exp_sums *sums)
{
    /* A base of minus infinity would make NaN of the classes that a bias rules out. */
    for (size_t lane = 0; lane < WEFT_LOSS_TOKENS; lane++)
        sums->base[lane] = -FLT_MAX, sums->sum[lane] = 0;
    for (size_t row = 0; row < logits->classes.count; row++)
        finish_row(logits, row, sums);
    for (size_t row = 0; row < logits->classes.count; row++) {
        const float *values = logits->values + row * WEFT_LOSS_TOKENS;

        for (size_t lane = 0; lane < logits->tokens; lane += LANES) {
            const vec term = vec_exp(vec_load(values + lane) - vec_load(sums->base + lane));
            vec_store(sums->sum + lane, vec_load(sums->sum + lane) + term);
        }
    }
}

void WEFT_PER_ISA(weft_logits_gradient)(const weft_logits *logits, const weft_loss_targets *targets)
{
    const float cap = logits->softcap;

    for (size_t row = 0; row < logits->classes.count; row++) {
        const int32_t class = (int32_t)(logits->classes.start + row);
        float *values = logits->values + row * WEFT_LOSS_TOKENS;

        for (size_t lane = 0; lane < logits->tokens; lane += LANES) {
            const vec logit = vec_load(values + lane);
            const vec softmax =
                vec_exp(logit - vec_load(targets->base + lane) - vec_load(targets->log_sum + lane));
            vec gradient =
                vec_select(ivec_load(targets->label + lane) == class, softmax - 1, softmax);

            if (cap > 0)
                gradient *= cap_derivative(logit / cap);
            vec_store(values + lane, gradient * vec_load(targets->factor + lane));
        }
    }
}
