/* One pass of a linear recurrence over a rank's tokens. */
#ifndef WEFT_RECURRENCE_PASS_H
#define WEFT_RECURRENCE_PASS_H

#include "recurrence/pieces.h"
#include "recurrence/states.h"

#include <weft/recurrence.h>

typedef struct weft_recurrence_pass {
    weft_recurrence_args args; /* checked, with the defaults filled in */
    bool backward;
    weft_shard shard;
    weft_view q, k, v, out, grad_out, grad_q, grad_k, grad_v;
    weft_pieces pieces;
    weft_state_exchange exchange;

    float *grad_states; /* like `args.states`, for the states that leave the runs */
    float *scratch;     /* by thread */
    size_t scratch_floats;
    /* If heads share keys: float32 gradients of q and of k, for each thread and then their sum. */
    float *shared_grads;
} weft_recurrence_pass;

void weft_recurrence_lay_out(weft_recurrence_pass *pass, weft_arena *arena);

/* A collective, once the ranks have agreed. */
weft_status weft_recurrence_run(const weft_recurrence_pass *pass);

#endif
