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

typedef struct weft_sentinel weft_sentinel;

typedef struct weft_sentinel_setup {
    int rank, size;
    weft_secret secret; /* the group's */
    const weft_card *cards;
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
} weft_sentinel_setup;

weft_status weft_sentinel_start(const weft_sentinel_setup *setup, weft_sentinel **sentinel);

/* Tells the others that this rank is finalizing its group, and makes no more calls. */
void weft_sentinel_announce_closing(weft_sentinel *sentinel);

/* Tells the others that this rank has destroyed its group. */
void weft_sentinel_stop(weft_sentinel *sentinel);

/* The group's node in the wait-for graph, through which other ranks' chains come and go. */
weft_node *weft_sentinel_node(weft_sentinel *sentinel);

/* Takes in, on this thread, the news that has arrived. */
void weft_sentinel_catch_up(weft_sentinel *sentinel);

/* These five open a line to `rank` if there is none, and say what is known so far. */
bool weft_sentinel_knows(weft_sentinel *sentinel, int rank); /* it has answered, or is gone */
const void *weft_sentinel_address(weft_sentinel *sentinel, int rank);    /* NULL: not yet known */
uint64_t weft_sentinel_gone_since(weft_sentinel *sentinel, int rank);    /* WEFT_NEVER: not gone */
uint64_t weft_sentinel_closing_since(weft_sentinel *sentinel, int rank); /* likewise */
const char *weft_sentinel_fate(weft_sentinel *sentinel, int rank);       /* NULL: not gone */

/* Likewise, but if nothing is known yet it waits a moment for that. */
bool weft_sentinel_is_gone(weft_sentinel *sentinel, int rank);

/* The first rank known to have died, or -1. */
int weft_sentinel_first_dead(const weft_sentinel *sentinel);

bool weft_sentinel_is_broken(const weft_sentinel *sentinel);

/* Fails with the first cause that this rank knows of, if the group is broken. */
weft_status weft_sentinel_check(weft_sentinel *sentinel);

/* Breaks the group with this thread's last error, unless it is broken. Returns the first cause. */
weft_status weft_sentinel_break(weft_sentinel *sentinel, weft_status status);

/* What a rank is doing. */
typedef struct weft_report {
    uint64_t last_call; /* as weft_last_call gives it */
    uint64_t sequence;  /* of its last collective */
} weft_report;

/* Notes this rank's call; `sequence` is 0 for a send or receive. */
void weft_sentinel_note_call(weft_sentinel *sentinel, weft_call_kind kind, uint64_t sequence);

/* Gives the report of `rank` if it was asked for at `since` or later, and otherwise asks for it. */
bool weft_sentinel_report(weft_sentinel *sentinel, int rank, uint64_t since, weft_report *report);

/* The way to a subgroup's meeting at this rank. */
typedef struct weft_signpost {
    struct weft_signpost *next;
    uint64_t meeting;
    int port;
} weft_signpost;

void weft_sentinel_post(weft_sentinel *sentinel, weft_signpost *sign);
void weft_sentinel_remove(weft_sentinel *sentinel, weft_signpost *sign);

/* Waits until `rank` has posted the way to `meeting`, as `how` says but on a connection of its own.
 * WEFT_ERR_PEER_LOST: the rank has a fate. */
weft_status weft_sentinel_seek(weft_sentinel *sentinel, int rank, uint64_t meeting,
                               weft_tcp_wait how, weft_endpoint *endpoint);

#endif
