/* From the map of each run of tokens to the state that enters it. */
#ifndef WEFT_RECURRENCE_STATES_H
#define WEFT_RECURRENCE_STATES_H

#include "attention/plan.h"
#include "attention/view.h"
#include "base/arena.h"

/* A run of any rank's. */
typedef struct weft_run_place {
    size_t position;
    size_t rank, index; /* among that rank's runs */
} weft_run_place;

typedef struct weft_state_exchange {
    const weft_attention_plan *plan;
    weft_compute_context compute;
    size_t heads; /* of all batch rows */
    size_t key_size, value_size;
    bool has_matrices; /* and not only factors */

    float *own_maps; /* [head][this rank's run], for the caller to fill in */
    /* For the heads that this rank composes: [rank][head][that rank's run]. */
    float *maps, *states;
    weft_run_place *order;
    int64_t *counts;
} weft_state_exchange;

static inline size_t weft_state_floats(const weft_state_exchange *exchange)
{
    return exchange->key_size * exchange->value_size;
}

/* Of a weft_state_map. */
static inline size_t weft_map_floats(const weft_state_exchange *exchange)
{
    const size_t square = exchange->has_matrices ? exchange->key_size * exchange->key_size : 0;
    return 1 + weft_state_floats(exchange) + square;
}

void weft_states_lay_out(weft_state_exchange *exchange, weft_arena *arena);

/* A collective that gives [head][this rank's run] of states. If `backward`, the maps apply from the
 * sequence's end on. */
weft_status weft_states_exchange(const weft_state_exchange *exchange, bool backward, float *states);

#endif
