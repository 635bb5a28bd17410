/* The options that change a tile's scores and weights: a soft cap, ALiBi and dropout.
 *
 * Scores stay unscaled, and the exponential applies the scale. A capped score is just the tanh, so
 * the exponential applies the cap instead. */
#ifndef WEFT_KERNEL_SCORES_H
#define WEFT_KERNEL_SCORES_H

#include "kernel/tile.h"

#include <float.h>

/* The queries take the scale's sign, which is exact in any type. */
static inline float score_sign(const weft_head *head)
{
    return copysignf(1, head->scale);
}

/* What turns a score into a power of 2. It is never 0, which would turn a masked score into NaN. */
static inline float score_factor(const weft_head *head)
{
    return fmaxf((head->softcap > 0 ? head->softcap : fabsf(head->scale)) * (float)M_LOG2E,
                 FLT_MIN);
}

/* The derivative of the tanh that gave `score`. It is 0 for a masked score. */
WEFT_INLINE vec cap_derivative(vec score)
{
    return vec_max((vec){0}, 1 - score * score);
}

/* ALiBi's bias, as a power of 2, between the key at `position` and the queries from `lane` on. */
WEFT_INLINE vec alibi_bias(float slope, const query_panel *panel, size_t lane, size_t position)
{
    const vec offset =
        __builtin_convertvector(ivec_load(panel->position + lane) - (int32_t)position, vec);

    return (vec)((ivec)offset & INT32_MAX) * (-slope * (float)M_LOG2E);
}

/* Which of the queries from `lane` on keep their weight of the key that has `word`. */
WEFT_INLINE ivec dropout_keeps(int32_t threshold, const query_panel *panel, size_t lane,
                               int32_t word)
{
    return (ivec_load(panel->dropout_word + lane) ^ word) *
               ivec_load(panel->dropout_multiplier + lane) >=
           threshold;
}

/* Writes the words of a tile of keys, from `position` on. */
static inline void dropout_words(int32_t words[WEFT_TILE_KEYS], const weft_head *head,
                                 size_t position)
{
#pragma omp simd
    for (uint32_t key = 0; key < WEFT_TILE_KEYS; key++)
        words[key] = (int32_t)weft_dropout_hash(head->dropout.of_keys, (uint32_t)position + key);
}

/* Replaces `rows` of scores[key][query] by their tanh. */
void WEFT_PER_ISA(weft_cap_scores)(matrix scores, const weft_head *head, const query_panel *panel,
                                   size_t rows);

/* Turns the scores of the keys at `positions` into powers of 2, and adds ALiBi's bias. */
void WEFT_PER_ISA(weft_add_alibi)(matrix scores, const weft_head *head, const query_panel *panel,
                                  weft_span positions);

/* Zeroes the dropped weights of the keys at `positions`. The weights come from store_rows. */
void WEFT_PER_ISA(weft_drop_weights)(matrix weights, const weft_head *head,
                                     const query_panel *panel, weft_span positions, bool pairs);

#endif
