/* A forward or backward pass with checked arguments. It runs on the calling thread.
 *
 * Every method has two levels. Within a team of consecutive ranks, an all-to-all exchanges tokens
 * for heads. Between teams, keys go round a ring or are gathered. The ring and the all-gather have
 * teams of one rank, and Ulysses has one team. */
#ifndef WEFT_ATTENTION_PASS_H
#define WEFT_ATTENTION_PASS_H

#include "attention/plan.h"

typedef struct weft_pass {
    weft_attention_plan *plan;
    weft_call_kind kind;
    uint64_t sequence; /* among the group's collectives */
    weft_choice choice;
    weft_schedule *schedule;
    weft_view given[WEFT_ROLES];
    weft_local own;  /* all heads of this rank's tokens */
    weft_local team; /* this rank's heads of the team's tokens; the same for a team of one */

    void *workspace;            /* holds the arrays below */
    void *blocks[2], *outgoing; /* blocks of keys and values */
    float *grads[2], *arriving; /* blocks of gradients */
    int64_t *counts;            /* by rank, for the all-gather method */
    char *messages;             /* the all-to-all's messages, for this rank's tokens */
    weft_p2p_op *ops;
} weft_pass;

/* Each method takes its part of the workspace, and then runs. */
void weft_ring_lay_out(weft_pass *pass, weft_arena *arena);
weft_status weft_ring_run(weft_pass *pass);

void weft_gather_lay_out(weft_pass *pass, weft_arena *arena);
weft_status weft_gather_run(weft_pass *pass);

/* Only for teams of several ranks. */
void weft_ulysses_lay_out(weft_pass *pass, weft_arena *arena);
weft_status weft_ulysses_inputs(const weft_pass *pass);
weft_status weft_ulysses_results(const weft_pass *pass);

typedef enum weft_message_tag {
    WEFT_KEYS_TAG,
    WEFT_GRADS_TAG,
    WEFT_ULYSSES_TAG,
    WEFT_PASS_TAGS
} weft_message_tag;

/* Starts the non-empty `ops`. If all are empty, `*work` is NULL. */
weft_status weft_pass_post(const weft_pass *pass, weft_message_tag message, weft_p2p_op *ops,
                           size_t count, weft_work **work);

/* Waits for `work`, if any, even if `status` is a failure, because the transfer uses the workspace.
 * Returns the first failure. */
weft_status weft_pass_wait(const weft_pass *pass, weft_work *work, weft_status status);

#endif
