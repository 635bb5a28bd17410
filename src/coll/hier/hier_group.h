/* One rank's state in a group across hosts, and how its threads wait. Its parts, from below:
 *
 *   wire      UCX's messages (ucx/wire.h)
 *   sentinel  news of the other ranks, on TCP lines of its own
 *   depot     moves parcels of bytes, by the wire or by shared memory
 *   office    makes sends and receives out of parcels
 *   turn      makes a collective out of parcels and of steps within the host (collectives.h)
 *   porter    the thread that advances the depot when no caller does */
#ifndef WEFT_COLL_HIER_HIER_GROUP_H
#define WEFT_COLL_HIER_HIER_GROUP_H

#include "base/wait.h"
#include "call/diagnostics.h"
#include "call/header.h"
#include "kernel/kernels.h"
#include "monitor/local.h"
#include "p2p/net.h"

#include <pthread.h>

/* The collective that runs, and working space, so that a small one allocates nothing. */
typedef struct weft_turn {
    const weft_call *call; /* as the group made it; a turn's own may be a step of that */
    uint64_t number;
    char *records;   /* see records.c */
    void *workspace; /* see bulk.c; made on first use */
    weft_header headers[WEFT_MAX_RANKS];
    weft_span sent[WEFT_MAX_RANKS], received[WEFT_MAX_RANKS];
    int64_t counts[WEFT_MAX_RANKS];
    const void *inputs[WEFT_MAX_RANKS];
} weft_turn;

typedef struct weft_hier_group {
    int rank, size;
    int host, local_size; /* this rank's host, and how many ranks that has */
    bool is_flat;         /* every host has one */
    bool is_crowded;
    const int *job_ranks;
    int host_job_ranks[WEFT_MAX_RANKS]; /* those of this host's ranks */
    const weft_kernels *kernels;
    struct weft_runtime *runtime;
    weft_peer_info infos[WEFT_MAX_RANKS];
    weft_topology topology;

    weft_remote_monitor *monitor;
    weft_hier_parent hier_parent;
    _Atomic(void *) shm; /* the state of the group of this host's ranks */

    struct weft_hier_group *next; /* among the process's, if it is enrolled */
    bool is_enrolled;

    atomic_bool is_left, leaving;   /* the first only keeps two threads from leaving */
    atomic_bool has_called;         /* since the batches' clocks were last looked at */
    _Atomic uint64_t running;       /* the collective, as weft_last_call gives it; or 0 */
    _Atomic uint64_t last_start_at; /* of any call */
    weft_eventcount eventcount;     /* on which all waiters sleep, while the porter stays up */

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
} weft_hier_group;

static inline weft_rank_names weft_hier_names(const weft_hier_group *hier)
{
    return (weft_rank_names){hier->rank, hier->size, hier->job_ranks,
                             weft_remote_monitor_node(hier->monitor)};
}

/* ---- porter.c */

weft_status weft_porter_start(weft_hier_group *hier);
void weft_porter_stop(weft_hier_group *hier);

/* Makes the porter and every waiter look again. */
void weft_net_wake(weft_hier_group *hier);

/* Fails if the group is broken or this rank is leaving it. */
weft_status weft_net_check(const weft_hier_group *hier);

/* With the lock: advances the depot, or if the check fails, shuts it and fails all batches. */
bool weft_net_advance(weft_hier_group *hier);

/* Passes on the outcome of a call. If the group is broken, the call's buffers are then free. */
weft_status weft_net_settle(weft_hier_group *hier, weft_status status);

/* Breaks the group with this thread's last error, which is this rank's own trouble. */
weft_status weft_net_fail(weft_hier_group *hier, weft_status status);

typedef struct weft_net_waiter {
    /* Both run with the lock. `watch` is optional, and breaks the group to end the wait. */
    bool (*is_done)(void *context);
    void (*watch)(void *context);
    void *context;
    uint64_t timeout_ms;
} weft_net_waiter;

/* Advances the depot until the waiter is done or the depot is shut. It fails as weft_wait does. */
weft_status weft_net_wait(weft_hier_group *hier, const weft_net_waiter *waiter);

/* ---- watch.c: each that finds a failure breaks the group, and returns its first cause. */

/* Takes in the news, if the rank has been away from the group for a while. */
void weft_net_catch_up(weft_hier_group *hier);

/* Notes a call that starts; `sequence` is 0 for a send or receive. */
void weft_net_note_call(weft_hier_group *hier, weft_call_kind kind, uint64_t sequence);

/* With the lock: looks for batches that are late or whose peers are lost. */
void weft_net_watch_batches(weft_hier_group *hier);

/* For a wait for `batch` that failed with `status`, with the lock. */
weft_status weft_net_abandon(weft_hier_group *hier, const weft_batch *batch, weft_status status);

/* Starts and ends this thread's collective, to which the rest refers. */
void weft_net_enter(weft_hier_group *hier, const weft_call *call);
void weft_net_exit(weft_hier_group *hier);

/* Waits for the collective's parcels. */
weft_status weft_net_await(weft_hier_group *hier, const weft_fragment *fragments, size_t count);

/* Fills in `net->whole`. */
void weft_net_speak_for_host(weft_hier_group *hier, uint32_t id);

#endif
