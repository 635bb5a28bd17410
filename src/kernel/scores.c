#include "kernel/scores.h"

/* tanh(x) is x P(x^2) / Q(x^2), a minimax fit with a relative error of 3e-7 in float32. The form
 * 1 - 2 / (e^2x + 1) would cancel near 0, and a large cap would multiply that error. */
static const float tanh_p[] = {1.34198306e-8F, 2.06612694e-5F, 0.00349899638F, 0.133839801F, 1};
static const float tanh_q[] = {7.80473272e-7F, 0.000329103903F, 0.0258902069F, 0.46717301F, 1};

#define TANH_SATURATES 9.0F

/* NaN stays NaN. */
WEFT_INLINE vec vec_tanh(vec x)
{
    x = vec_max(vec_splat(-TANH_SATURATES), vec_min(vec_splat(TANH_SATURATES), x));
    const vec square = x * x;
    vec p = vec_splat(tanh_p[0]), q = vec_splat(tanh_q[0]);

#pragma GCC unroll 4
    for (size_t term = 1; term < WEFT_COUNT_OF(tanh_p); term++) {
        p = p * square + tanh_p[term];
        q = q * square + tanh_q[term];
    }
    return x * p / q;
}

void WEFT_PER_ISA(weft_cap_scores)(matrix scores, const weft_head *head, const query_panel *panel,
                                   size_t rows)
{
    const float factor = fminf(fabsf(head->scale) / head->softcap, FLT_MAX);

    for (size_t lane = 0; lane < panel->width; lane += LANES) {
#pragma GCC unroll 6
        for (size_t row = 0; row < rows; row++) {
            float *at = scores.data + row * scores.stride + lane;
            vec_store(at, vec_tanh(vec_load(at) * factor));
        }
    }
}

void WEFT_PER_ISA(weft_add_alibi)(matrix scores, const weft_head *head, const query_panel *panel,
                                  weft_span positions)
{
    const float factor = score_factor(head), slope = head->alibi_slope;

    for (size_t row = 0; row < positions.count; row++) {
        for (size_t lane = 0; lane < panel->width; lane += LANES) {
            float *at = scores.data + row * scores.stride + lane;
            vec_store(at, vec_load(at) * factor +
                              alibi_bias(slope, panel, lane, positions.start + row));
        }
    }
}

WEFT_INLINE void drop_weights(matrix weights, const weft_head *head, const query_panel *panel,
                              weft_span positions, bool pairs)
{
    const int32_t threshold = head->dropout.threshold;
    const size_t width = panel->width;
    int32_t words[WEFT_TILE_KEYS];

    dropout_words(words, head, positions.start);
    for (size_t key = 0; key < positions.count; key += pairs ? 2 : 1) {
        for (size_t lane = 0; lane < width; lane += LANES) {
            float *at = weights.data + (pairs ? key / 2 : key) * weights.stride + lane;
            ivec kept = dropout_keeps(threshold, panel, lane, words[key]);

            if (pairs)
                kept = (kept & 0xffff) |
                       (dropout_keeps(threshold, panel, lane, words[key + 1]) & ~0xffff);
            vec_store(at, (vec)((ivec)vec_load(at) & kept));
        }
    }
}

void WEFT_PER_ISA(weft_drop_weights)(matrix weights, const weft_head *head,
                                     const query_panel *panel, weft_span positions, bool pairs)
{
    WITH_CONSTANT_PAIRS(pairs, drop_weights, weights, head, panel, positions);
}
