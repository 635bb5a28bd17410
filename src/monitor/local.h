/* Failure detection among the ranks of one host, through their shared memory: who is alive, and why
 * the group broke. Any thread may call these functions. */
#ifndef WEFT_MONITOR_LOCAL_H
#define WEFT_MONITOR_LOCAL_H

#include "call/diagnostics.h"
#include "transport/shm/segment.h"

/* The group across hosts of which a local group is one host's part. The parent describes the local
 * group's failures, with its own ranks and calls. `lose` and `give_up` return its first cause. */
typedef struct weft_hier_parent {
    void *state;
    const int *ranks;     /* of the local group's members */
    uint32_t id;          /* as in weft_hop */
    const int *job_ranks; /* the parent's */
    weft_status (*lose)(void *state, int rank, const char *exit_reason, const char *during);
    weft_status (*give_up)(void *state, weft_status status, const char *during,
                           uint64_t timeout_ms);
} weft_hier_parent;

typedef struct weft_local_monitor {
    int rank, size;
    const int *job_ranks;
    const weft_hier_parent *hier_parent; /* or NULL */
    weft_node *node;                     /* in the wait-for graph; during start-up, the config's */
    weft_segment *segment;
    weft_shm_control *control;
    atomic_bool leaving;
    atomic_bool has_called; /* since the batches were last watched */
    bool has_cause;         /* under the process lock */
} weft_local_monitor;

/* Marks this rank as present in `segment`, and as departed. */
void weft_local_monitor_enter(weft_local_monitor *monitor, weft_segment *segment);
void weft_local_monitor_depart(weft_local_monitor *monitor);

/* Once start-up is over: adds `node` to the wait-for graph, as this rank's from now on. */
void weft_local_monitor_add_node(weft_local_monitor *monitor, weft_node *node,
                                 const _Atomic uint64_t *owner, uint64_t address);

static inline weft_rank_names weft_local_monitor_names(const weft_local_monitor *monitor)
{
    return (weft_rank_names){monitor->rank, monitor->size, monitor->job_ranks, monitor->node};
}

static inline weft_rank_state *weft_local_monitor_own_state(const weft_local_monitor *monitor)
{
    return &monitor->control->members[monitor->rank];
}

static inline bool weft_local_monitor_is_broken(const weft_local_monitor *monitor)
{
    return atomic_load_explicit(&monitor->control->first_failed, memory_order_acquire) != 0;
}

/* Whether every wait should end, because the group is broken or this rank is leaving. */
static inline bool weft_local_monitor_is_stopping(const weft_local_monitor *monitor)
{
    return weft_local_monitor_is_broken(monitor) ||
           atomic_load_explicit(&monitor->leaving, memory_order_relaxed);
}

static inline void weft_local_monitor_note_call(weft_local_monitor *monitor, weft_call_kind kind,
                                                uint64_t sequence)
{
    atomic_store_explicit(&monitor->has_called, true, memory_order_relaxed);
    atomic_store_explicit(&monitor->control->members[monitor->rank].last_call,
                          weft_last_call(kind, sequence), memory_order_relaxed);
}

/* Fails with the first cause if the group is broken. */
weft_status weft_local_monitor_check(const weft_local_monitor *monitor);

/* Breaks the group with this thread's last error, unless it is broken. Returns the first cause. */
weft_status weft_local_monitor_break(weft_local_monitor *monitor, weft_status status);

/* Whether `rank` has been in the group and is no more. It may make a system call. */
bool weft_local_monitor_is_gone(const weft_local_monitor *monitor, int rank);
bool weft_local_monitor_has_departed(const weft_local_monitor *monitor, int rank);

static inline bool weft_local_monitor_is_closing(const weft_local_monitor *monitor, int rank)
{
    return atomic_load(&monitor->control->members[rank].is_closing);
}

/* WEFT_DESTROYED or WEFT_DIED, for a rank that is gone or closing. */
const char *weft_local_monitor_exit_reason(const weft_local_monitor *monitor, int rank);

/* Breaks the group because `rank` is gone. `during` names the call that needed it. */
weft_status weft_local_monitor_lose(weft_local_monitor *monitor, int rank, const char *during);

/* "rank 2", with its rank in the job if that differs. */
weft_text weft_local_monitor_name(const weft_local_monitor *monitor, int rank);

/* Breaks the group because a wait in `during` failed with `status`. For a timeout it names the
 * ranks for which `is_late` holds, with their last calls. */
weft_status weft_local_monitor_give_up(weft_local_monitor *monitor, weft_status status,
                                       const char *during, uint64_t timeout_ms,
                                       bool (*is_late)(const void *context, int rank),
                                       const void *context);

#endif
