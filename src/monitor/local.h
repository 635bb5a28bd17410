/* Failure detection among the ranks of one host, through their shared memory: who is alive, and why
 * the group broke. Any thread may call these functions. */
#ifndef WEFT_MONITOR_LOCAL_H
#define WEFT_MONITOR_LOCAL_H

#include "call/diagnostics.h"
#include "transport/shm/segment.h"

typedef struct weft_local_monitor {
    int rank, size;
    const int *job_ranks;
    const int *group_ranks; /* of the members, in a group across hosts; otherwise NULL */
    weft_node *node;        /* in the wait-for graph; during start-up, the config's */
    weft_group_report *report;
    weft_segment *segment;
    weft_shm_control *control;
    atomic_bool leaving;
    atomic_bool has_called; /* since the batches were last watched */
    bool has_cause;         /* this rank has written its cause; under the process lock */
} weft_local_monitor;

/* Marks this rank as present in `segment`, and as departed. */
void weft_local_monitor_enter(weft_local_monitor *monitor, weft_segment *segment);
void weft_local_monitor_depart(weft_local_monitor *monitor);

/* Once start-up is over: adds `node` to the wait-for graph, as this rank's from now on. */
void weft_local_monitor_add_node(weft_local_monitor *monitor, weft_node *node,
                                 const _Atomic uint64_t *owner, uint64_t id, int machine_ranks);

static inline weft_rank_state *weft_local_monitor_own_state(const weft_local_monitor *monitor)
{
    return &monitor->control->members[monitor->rank];
}

static inline bool weft_local_monitor_is_broken(const weft_local_monitor *monitor)
{
    return atomic_load_explicit(&monitor->control->first_failed, memory_order_acquire) != 0;
}

static inline void weft_local_monitor_note_call(weft_local_monitor *monitor, weft_call_kind kind,
                                                uint64_t sequence)
{
    atomic_store_explicit(&monitor->has_called, true, memory_order_relaxed);
    atomic_store_explicit(&monitor->control->members[monitor->rank].last_call,
                          weft_last_call(kind, sequence), memory_order_relaxed);
    /* Across hosts, the steps of a call repeat its number. */
    if (sequence > atomic_load_explicit(&monitor->report->last_collective, memory_order_relaxed) >>
        8)
        atomic_store_explicit(&monitor->report->last_collective, weft_last_call(kind, sequence),
                              memory_order_relaxed);
}

/* Notes the call, and returns whether every rank has noted that collective or a later one. */
bool weft_local_monitor_arrive(weft_local_monitor *monitor, weft_call_kind kind, uint64_t sequence);

/* Fails with the first cause if the group is broken. */
weft_status weft_local_monitor_check(const weft_local_monitor *monitor);

/* Breaks the group with this thread's last error, unless it is broken. Returns the first cause. */
weft_status weft_local_monitor_break(weft_local_monitor *monitor, weft_status status);

/* Whether a waiting rank should now look for lost peers. The waiters of a large group need the same
 * ranks, so one of them looks for all. */
bool weft_local_monitor_takes_scan(const weft_local_monitor *monitor);

/* Whether `rank` has been in the group and is no more. It may make a system call. In a large group
 * it may learn of a death some watches late. */
bool weft_local_monitor_is_gone(const weft_local_monitor *monitor, int rank);

/* WEFT_DESTROYED or WEFT_DIED, for a rank that is gone or closing. */
const char *weft_local_monitor_exit_reason(const weft_local_monitor *monitor, int rank);

#endif
