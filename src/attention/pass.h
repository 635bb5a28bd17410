/* A forward or backward pass whose arguments have been checked.
 *
 * Every method is two steps. Within a team of neighbouring ranks, tokens are traded for heads.
 * Between the teams, keys go round a ring or are gathered. The ring and the all-gather have teams
 * of one rank, and Ulysses has one team. */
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

    void *workspace;              /* which holds the rest */
    void *held, *next, *outgoing; /* blocks */
    float *grads[2], *arriving;   /* blocks of gradients */
    char *messages;               /* what is traded, as this rank's tokens have it */
    weft_p2p_op *ops;
} weft_pass;

/* Each step takes its part of the workspace, and runs. */
void weft_ring_lay_out(weft_pass *pass, weft_arena *arena);
weft_status weft_ring_run(weft_pass *pass);

void weft_gather_lay_out(weft_pass *pass, weft_arena *arena);
weft_status weft_gather_run(weft_pass *pass);

void weft_trade_lay_out(weft_pass *pass, weft_arena *arena);
weft_status weft_trade_inputs(const weft_pass *pass);
weft_status weft_trade_results(const weft_pass *pass);

typedef enum weft_cargo { WEFT_KEYS, WEFT_GRADS, WEFT_TRADE, WEFT_CARGOES } weft_cargo;

/* Starts those of the ops that are not empty. If all are, `*work` is NULL. */
weft_status weft_pass_post(const weft_pass *pass, weft_cargo cargo, weft_p2p_op *ops, size_t count,
                           weft_work **work);

/* Waits for `work`, if any, even if `status` is a failure, because it uses the workspace. Returns
 * the first failure. */
weft_status weft_pass_land(const weft_pass *pass, weft_work *work, weft_status status);

#endif
