/* News of the other ranks of a group across hosts: their UCX addresses, who is gone, who is late,
 * and why the group broke.
 *
 * It travels on TCP lines of its own, served by a thread. UCX's connections would not do: a forked
 * child keeps them open after its parent's death, and they close when the group breaks, which is
 * when survivors need to find each other. A rank has lines to the ranks 1, 2, 4, ... places away,
 * along which news spreads, and opens one to any other rank that it needs. No rank is special, so
 * any may leave. Any thread may call these functions. */
#ifndef WEFT_MONITOR_REMOTE_H
#define WEFT_MONITOR_REMOTE_H

#include "base/secret.h"
#include "call/wait_graph.h"
#include "net/topology.h"

#define WEFT_NO_ANSWER "no answer: stopped or cut off"

typedef struct weft_remote_monitor weft_remote_monitor;

typedef struct weft_remote_monitor_setup {
    int rank, size;
    weft_secret secret; /* the group's */
    const weft_peer_info *infos;
    int listener;        /* which it takes over, even if it fails to start */
    const void *address; /* this rank's on the wire; it is copied */
    size_t address_bytes;
    /* As in weft_node_setup. */
    const int *job_ranks;
    const _Atomic uint64_t *owner;
    uint32_t id;
    /* Called when an address has come, or with the cause when the group has broken. It may not
     * call the sentinel. */
    void (*on_news)(void *context, const weft_error *cause);
    void *context;
} weft_remote_monitor_setup;

weft_status weft_remote_monitor_start(const weft_remote_monitor_setup *setup,
                                      weft_remote_monitor **monitor);

/* Tells the others that this rank is finalizing its group, and makes no more calls. */
void weft_remote_monitor_announce_closing(weft_remote_monitor *monitor);

/* Tells the others that this rank has destroyed its group. */
void weft_remote_monitor_stop(weft_remote_monitor *monitor);

/* The group's node in the wait-for graph, through which other ranks' chains come and go. */
weft_node *weft_remote_monitor_node(weft_remote_monitor *monitor);

/* Takes in, on this thread, the news that has arrived. */
void weft_remote_monitor_catch_up(weft_remote_monitor *monitor);

/* These five open a line to `rank` if there is none, and say what is known so far. */
bool weft_remote_monitor_knows(weft_remote_monitor *monitor,
                               int rank); /* it has answered, or is gone */
const void *weft_remote_monitor_address(weft_remote_monitor *monitor,
                                        int rank); /* NULL: not yet known */
uint64_t weft_remote_monitor_gone_since(weft_remote_monitor *monitor,
                                        int rank); /* WEFT_NEVER: not gone */
uint64_t weft_remote_monitor_closing_since(weft_remote_monitor *monitor, int rank); /* likewise */
const char *weft_remote_monitor_exit_reason(weft_remote_monitor *monitor,
                                            int rank); /* NULL: not gone */

/* Likewise, but if nothing is known yet it waits a moment for that. */
bool weft_remote_monitor_is_gone(weft_remote_monitor *monitor, int rank);

/* The first rank known to have died, or -1. */
int weft_remote_monitor_first_dead(const weft_remote_monitor *monitor);

bool weft_remote_monitor_is_broken(const weft_remote_monitor *monitor);

/* Fails with the first cause that this rank knows of, if the group is broken. */
weft_status weft_remote_monitor_check(weft_remote_monitor *monitor);

/* Breaks the group with this thread's last error, unless it is broken. Returns the first cause. */
weft_status weft_remote_monitor_break(weft_remote_monitor *monitor, weft_status status);

/* What a rank is doing. */
typedef struct weft_report {
    uint64_t last_call; /* as weft_last_call gives it */
    uint64_t sequence;  /* of its last collective */
} weft_report;

/* Notes this rank's call; `sequence` is 0 for a send or receive. */
void weft_remote_monitor_note_call(weft_remote_monitor *monitor, weft_call_kind kind,
                                   uint64_t sequence);

/* Gives the report of `rank` if it was asked for at `since` or later, and otherwise asks for it. */
bool weft_remote_monitor_report(weft_remote_monitor *monitor, int rank, uint64_t since,
                                weft_report *report);

/* The way to a subgroup's meeting at this rank. */
typedef struct weft_signpost {
    struct weft_signpost *next;
    uint64_t meeting;
    int port;
} weft_signpost;

void weft_remote_monitor_post(weft_remote_monitor *monitor, weft_signpost *sign);
void weft_remote_monitor_remove(weft_remote_monitor *monitor, weft_signpost *sign);

/* Waits until `rank` has posted the way to `meeting`, as `how` says but on a connection of its own.
 * WEFT_ERR_PEER_LOST: the rank has a fate. */
weft_status weft_remote_monitor_seek(weft_remote_monitor *monitor, int rank, uint64_t meeting,
                                     weft_tcp_wait how, weft_sockaddr *address);

#endif
