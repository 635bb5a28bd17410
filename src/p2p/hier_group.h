/* One rank's state in a group across hosts, and how its threads wait. Its parts, from below:
 *
 *   wire      UCX's messages (ucx/wire.h)
 *   sentinel  news of the other ranks, on TCP lines of its own
 *   depot     moves parcels of bytes, by the wire or by shared memory
 *   office    makes sends and receives out of parcels
 *   turn      makes a collective out of parcels and of steps within the host (collectives.h)
 *   porter    the thread that advances the depot when no caller does */
#ifndef WEFT_P2P_HIER_GROUP_H
#define WEFT_P2P_HIER_GROUP_H

#include "base/wait.h"
#include "call/diagnostics.h"
#include "call/header.h"
#include "p2p/net.h"

#include <pthread.h>

/* The collective that runs, and working space, so that a small one allocates nothing. */
typedef struct weft_turn {
    const weft_call *call; /* as the group made it; a turn's own may be a step of that */
    uint64_t number;
    char *records;  /* see records.c */
    void *workshop; /* see bulk.c; made on first use */
    weft_header headers[WEFT_MAX_RANKS];
    weft_span sent[WEFT_MAX_RANKS], received[WEFT_MAX_RANKS];
    int64_t counts[WEFT_MAX_RANKS];
    const void *terms[WEFT_MAX_RANKS];
} weft_turn;

typedef struct weft_net {
    int rank, size;
    int host, neighbours; /* this rank's host, and how many ranks that has */
    bool is_flat;         /* every host has one */
    bool is_crowded;
    const int *job_ranks;
    int host_job_ranks[WEFT_MAX_RANKS]; /* those of this host's ranks */
    const weft_kernels *kernels;
    weft_interface interface;
    weft_card cards[WEFT_MAX_RANKS];
    weft_map map;

    weft_sentinel *sentinel;
    weft_whole whole;
    _Atomic(void *) shm; /* the state of the group of this host's ranks */

    struct weft_net *next; /* among the process's, if it is enrolled */
    bool is_enrolled;

    atomic_bool is_left, leaving;   /* the first only keeps two threads from leaving */
    atomic_bool has_called;         /* since the batches' clocks were last looked at */
    _Atomic uint64_t running;       /* the collective, as weft_last_call gives it; or 0 */
    _Atomic uint64_t last_start_at; /* of any call */
    weft_bell bell;                 /* on which all waiters sleep, while the porter stays up */

    pthread_t porter;
    int wake; /* an eventfd */
    bool has_porter;
    atomic_bool is_napping, is_dismissed;
    _Atomic uint64_t visits; /* of callers */

    pthread_mutex_t lock; /* guards these */
    bool is_flushing;
    weft_depot depot;
    weft_office office;
    uint64_t faulty_since[WEFT_MAX_RANKS];

    weft_turn turn; /* the running collective's thread's */
} weft_net;

static inline weft_cast weft_net_cast(const weft_net *net)
{
    return (weft_cast){net->rank, net->size, net->job_ranks, weft_sentinel_node(net->sentinel)};
}

/* ---- porter.c */

weft_status weft_porter_start(weft_net *net);
void weft_porter_stop(weft_net *net);

/* Makes the porter and every waiter look again. */
void weft_net_wake(weft_net *net);

/* Fails if the group is broken or this rank is leaving it. */
weft_status weft_net_check(const weft_net *net);

/* With the lock: advances the depot, or if the check fails, shuts it and fails all batches. */
bool weft_net_advance(weft_net *net);

/* Passes on the outcome of a call. If the group is broken, the call's buffers are then free. */
weft_status weft_net_settle(weft_net *net, weft_status status);

/* Breaks the group with this thread's last error, which is this rank's own trouble. */
weft_status weft_net_fail(weft_net *net, weft_status status);

typedef struct weft_net_waiter {
    /* Both run with the lock. `watch` is optional, and breaks the group to end the wait. */
    bool (*is_done)(void *context);
    void (*watch)(void *context);
    void *context;
    uint64_t timeout_ms;
} weft_net_waiter;

/* Advances the depot until the waiter is done or the depot is shut. It fails as weft_wait does. */
weft_status weft_net_wait(weft_net *net, const weft_net_waiter *waiter);

/* ---- watch.c: each that finds a failure breaks the group, and returns its first cause. */

/* Takes in the news, if the rank has been away from the group for a while. */
void weft_net_catch_up(weft_net *net);

/* Notes a call that starts; `sequence` is 0 for a send or receive. */
void weft_net_note_call(weft_net *net, weft_call_kind kind, uint64_t sequence);

/* With the lock: looks for batches that are late or whose peers are lost. */
void weft_net_watch_batches(weft_net *net);

/* For a wait for `batch` that failed with `status`, with the lock. */
weft_status weft_net_abandon(weft_net *net, const weft_batch *batch, weft_status status);

/* Starts and ends this thread's collective, to which the rest refers. */
void weft_net_enter(weft_net *net, const weft_call *call);
void weft_net_exit(weft_net *net);

/* Waits for the collective's parcels. */
weft_status weft_net_await(weft_net *net, const weft_parcel *parcels, size_t count);

/* Fills in `net->whole`. */
void weft_net_speak_for_host(weft_net *net, uint32_t id);

#endif
