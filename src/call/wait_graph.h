/* This process's part of the wait-for graph, which links the groups that a rank is in.
 *
 * A wait that has slept for 50 ms reads the chain of a rank that it waits for, puts itself in
 * front, and publishes that in all groups of its own rank. So a chain grows by a hop every 50 ms,
 * and a rank that times out finds it whole, without asking along it. Failures are published
 * likewise. Waits and failures also go into the group's report.
 *
 * Any thread may call these functions. They take one process-wide lock, and call the nodes'
 * functions with it. */
#ifndef WEFT_CALL_WAIT_GRAPH_H
#define WEFT_CALL_WAIT_GRAPH_H

#include "base/list.h"
#include "call/report.h"

/* A node stands for one rank in one group. */
typedef struct weft_node_setup {
    /* Equal for the nodes of one rank of one job: a process may hold several ranks and jobs. */
    const _Atomic uint64_t *owner;
    uint64_t group; /* an id that is the same on all of the group's ranks */
    int rank, size;
    const int *job_ranks;
    weft_group_report *report;
    const int *group_ranks; /* of the members, if they are one host's part of a group; else NULL */
    int machine_ranks;      /* the group's ranks on this machine; during start-up, all */

    /* The rest is NULL during a group's start-up, which inspects ranks through other groups. */
    weft_chain_slot *slot; /* where the peers read */
    _Atomic uint64_t *last_call;
    /* Gives the chain of the member `rank`, as far as that is known without waiting. */
    void (*inspect)(void *state, int rank, weft_chain *chain);
    void (*on_failure)(void *state); /* optional: called when the slot gets a failure */
    void *state;
} weft_node_setup;

typedef struct weft_node {
    weft_node_setup setup;
    weft_link link;
    atomic_bool has_failed, is_waiting[WEFT_WAIT_KINDS];
    uint64_t next_trace[WEFT_WAIT_KINDS]; /* of a wait in progress */
    unsigned watches;
    weft_chain waits[WEFT_WAIT_KINDS];
} weft_node;

void weft_node_add(weft_node *node, const weft_node_setup *setup);
void weft_node_remove(weft_node *node);

/* Whether a wait needs the member `rank`. */
typedef bool weft_awaits(const void *context, int rank);

/* Publishes or renews a wait, from a waiter's `watch`. The node sets the hop's rank and group. */
void weft_node_publish_wait(weft_node *node, weft_wait_kind kind, weft_hop hop, weft_awaits *awaits,
                            const void *context);

void weft_node_withdraw_wait(weft_node *node, weft_wait_kind kind);

/* Withdraws a wait if it was published. Most waits never are, and cost one load. */
static inline void weft_node_end_wait(weft_node *node, weft_wait_kind kind)
{
    if (atomic_load_explicit(&node->is_waiting[kind], memory_order_relaxed))
        weft_node_withdraw_wait(node, kind);
}

/* The chain of the member `rank`, for which this rank waits. */
void weft_node_trace(const weft_node *node, int rank, weft_chain *chain);

/* Tells the rank's other groups that this one has failed with `cause`. Only the first call counts.
 */
void weft_node_publish_failure(weft_node *node, const char *cause);

/* In an error message, this text introduces the failure that led to the error. */
#define WEFT_EARLIER_FAILURE ". Earlier, in another group: "

#endif
