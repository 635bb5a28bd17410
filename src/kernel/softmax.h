/* The forward pass's online softmax, for a panel of queries. */
#ifndef WEFT_KERNEL_SOFTMAX_H
#define WEFT_KERNEL_SOFTMAX_H

#include "kernel/scores.h"

typedef struct weight_sums {
    _Alignas(WEFT_CACHE_LINE) float exact[PANEL];
    /* With pairs, of the weights in bfloat16. Dividing by it cancels a lone weight's rounding. */
    float rounded[PANEL];
} weight_sums;

/* The weights so far are 2^((score - base) * factor). */
typedef struct softmax {
    weight_sums sums;
    float base[PANEL];
    float rescale[PANEL]; /* the factor that the latest move of the base applies to older weights */
    const weft_head *head;
    float factor;
    bool steady; /* whether the next keys' weights are likely to stay in range with this base */
} softmax;

static inline void softmax_init(softmax *state, const weft_head *head)
{
    /* With ALiBi the scores are powers of 2 already. */
    *state = (softmax){.head = head, .factor = head->alibi_slope != 0 ? 1 : score_factor(head)};
    /* Finite, so that a masked score minus the base is -infinity and not NaN. */
    for (size_t lane = 0; lane < PANEL; lane++)
        state->base[lane] = -FLT_MAX;
}

/* A query's weights are 2^(score * factor - power), and add up to `sum`. */
typedef struct softmax_total {
    double power, sum;
    float divisor; /* of the weighted values */
} softmax_total;

static inline softmax_total softmax_total_of(const softmax *state, size_t lane, bool pairs)
{
    return (softmax_total){(double)state->base[lane] * state->factor, state->sums.exact[lane],
                           (pairs ? state->sums.rounded : state->sums.exact)[lane]};
}

/* Computes the scores of the keys from `position` on, and leaves their weights in the product's c,
 * which is a panel. Returns the factors for the older weights, or NULL if those stay as they are.
 */
const float *WEFT_PER_ISA(weft_softmax_add)(softmax *state, const weft_product *scores,
                                            const query_panel *panel, size_t position);

#endif
