/* One rank's view of the others: who is there, and whether the group is broken. */
#ifndef WEFT_MONITOR_LOCAL_H
#define WEFT_MONITOR_LOCAL_H

#include "call/backend.h"
#include "call/diagnostics.h"
#include "transport/shm/segment.h"

typedef struct weft_peers {
    int rank, size;
    const int *job_ranks;
    const weft_whole *whole; /* or NULL */
    weft_node *node;         /* in the wait-for graph; until it has its own, the roster's */
    weft_segment *segment;
    weft_commons *commons;
    atomic_bool leaving;
    atomic_bool has_called; /* since the courier last looked */
    bool has_cause;         /* under the process lock */
} weft_peers;

/* Takes this rank's place in `segment`, and gives it up. */
void weft_peers_enter(weft_peers *peers, weft_segment *segment);
void weft_peers_depart(weft_peers *peers);

/* Once start-up is over: adds `node` to the wait-for graph, as this rank's from now on. */
void weft_peers_add_node(weft_peers *peers, weft_node *node, const weft_roster *roster);

static inline weft_cast weft_peers_cast(const weft_peers *peers)
{
    return (weft_cast){peers->rank, peers->size, peers->job_ranks, peers->node};
}

static inline bool weft_peers_broken(const weft_peers *peers)
{
    return atomic_load_explicit(&peers->commons->breaker, memory_order_acquire) != 0;
}

/* Whether a wait should end, although what it waits for is missing. */
static inline bool weft_peers_stopping(const weft_peers *peers)
{
    return weft_peers_broken(peers) || atomic_load_explicit(&peers->leaving, memory_order_relaxed);
}

static inline void weft_peers_note_call(weft_peers *peers, weft_call_kind kind, uint64_t sequence)
{
    atomic_store_explicit(&peers->has_called, true, memory_order_relaxed);
    atomic_store_explicit(&peers->commons->members[peers->rank].last_call,
                          weft_last_call(kind, sequence), memory_order_relaxed);
}

/* Fails with the first cause if the group is broken. */
weft_status weft_peers_check(const weft_peers *peers);

/* Breaks the group with this thread's last error, unless it is broken. Returns the first cause. */
weft_status weft_peers_break(weft_peers *peers, weft_status status);

/* Whether `rank` has been in the group and is no more. It may make a system call. */
bool weft_peers_is_gone(const weft_peers *peers, int rank);
bool weft_peers_has_departed(const weft_peers *peers, int rank);

static inline bool weft_peers_is_closing(const weft_peers *peers, int rank)
{
    return atomic_load(&peers->commons->members[rank].is_closing);
}

/* WEFT_DESTROYED or WEFT_DIED, for a rank that is gone or closing. */
const char *weft_peers_fate(const weft_peers *peers, int rank);

/* Breaks the group because `rank` is gone. `during` names the call that needed it. */
weft_status weft_peers_lose(weft_peers *peers, int rank, const char *during);

/* "rank 2", with its rank in the job if that differs. */
weft_text weft_peers_name(const weft_peers *peers, int rank);

/* Breaks the group because a wait in `during` failed with `status`. For a timeout it names the
 * ranks for which `is_late` holds, with their last calls. */
weft_status weft_peers_give_up(weft_peers *peers, weft_status status, const char *during,
                               uint64_t timeout_ms, bool (*is_late)(const void *context, int rank),
                               const void *context);

#endif
