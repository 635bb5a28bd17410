/* Failure detection for a group across hosts: who is gone, who is late, and why the group broke. It
 * also exchanges the ranks' transport addresses.
 *
 * The messages travel on the router's TCP connections. UCX's would not do: a forked child keeps
 * them open after its parent's death, and they close when the group breaks, which is when the
 * survivors need to find each other. A rank links to the ranks 1, 2, 4, ... places away, along
 * which failures spread, and to any other rank that it needs. No rank is special, so any may leave.
 *
 * Any thread may call these functions. They take the router's lock. */
#ifndef WEFT_MONITOR_REMOTE_H
#define WEFT_MONITOR_REMOTE_H

#include "call/wait_graph.h"
#include "monitor/router.h"

#define WEFT_NO_ANSWER "no answer: stopped or cut off"

typedef struct weft_remote_monitor weft_remote_monitor;

typedef struct weft_remote_monitor_setup {
    int rank, size;
    const weft_peer_info *infos;
    weft_router *router;
    /* Of a subgroup, and only during the start: its parent's monitor, and the members' ranks there.
     */
    const weft_remote_monitor *parent;
    const int *parent_ranks;
    const void *address; /* of this rank's transport; it is copied */
    size_t address_bytes;
    /* As in weft_node_setup. */
    const int *job_ranks;
    const _Atomic uint64_t *owner;
    uint64_t id;
    weft_group_report *report;
    int machine_ranks;
    /* Called when an address has come, or with the cause when the group has broken. It runs under
     * the router's lock on any thread of the job, so it may neither block nor call a monitor. */
    void (*on_event)(void *context, const weft_error *cause);
    void *context;
} weft_remote_monitor_setup;

/* Waits briefly for the ranks 1, 2, 4, ... places away, since without a link this rank's failure
 * would reach nobody. The barrier at the end of start-up finds the ranks that never answer. */
weft_status weft_remote_monitor_start(const weft_remote_monitor_setup *setup, uint64_t timeout_ms,
                                      weft_remote_monitor **monitor);

/* Tells the peers that this rank is finalizing its group, and makes no more calls. */
void weft_remote_monitor_announce_closing(weft_remote_monitor *self);

/* Tells the peers that this rank has destroyed its group, and frees the monitor. */
void weft_remote_monitor_stop(weft_remote_monitor *self);

/* The group's node in the wait-for graph, which exchanges chains with the other ranks. */
weft_node *weft_remote_monitor_node(weft_remote_monitor *self);

/* Handles the messages that have arrived, on the calling thread. */
void weft_remote_monitor_progress(weft_remote_monitor *self);

/* These four link to `rank` if need be, and give what is known so far. An unknown address or exit
 * reason is NULL. The time since which it is gone, or closing, is WEFT_NEVER if it is not. */
const void *weft_remote_monitor_address(weft_remote_monitor *self, int rank);
uint64_t weft_remote_monitor_gone_since(weft_remote_monitor *self, int rank);
uint64_t weft_remote_monitor_closing_since(weft_remote_monitor *self, int rank);
const char *weft_remote_monitor_exit_reason(weft_remote_monitor *self, int rank);

/* The exit reason, or NULL, after waiting a moment for the first answer. */
const char *weft_remote_monitor_probe(weft_remote_monitor *self, int rank);

/* The first rank known to have died, or -1. */
int weft_remote_monitor_first_dead(const weft_remote_monitor *self);

bool weft_remote_monitor_is_broken(const weft_remote_monitor *self);

/* Fails with the first cause that this rank knows of, if the group is broken. */
weft_status weft_remote_monitor_check(weft_remote_monitor *self);

/* Breaks the group with this thread's last error, unless it is broken. Returns the first cause. */
weft_status weft_remote_monitor_break(weft_remote_monitor *self, weft_status status);

/* What a rank is doing. */
typedef struct weft_rank_status {
    uint64_t last_call; /* as weft_last_call gives it */
    uint64_t sequence;  /* of its last collective */
} weft_rank_status;

/* Records this rank's call; `sequence` is 0 for a send or receive. */
void weft_remote_monitor_note_call(weft_remote_monitor *self, weft_call_kind kind,
                                   uint64_t sequence);

/* Gives the report of `rank` if it was queried at `since` or later, and otherwise queries it. */
bool weft_remote_monitor_query(weft_remote_monitor *self, int rank, uint64_t since,
                               weft_rank_status *report);

#endif
