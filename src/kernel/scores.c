#include "kernel/scores.h"

#include "simd/tanh.h"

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
