/* One rank's failure detection for its whole group: the local monitor and, in a group across hosts,
 * the remote monitor too. Ranks are the group's, unless they are called local. Any thread may call
 * these functions. */
#ifndef WEFT_MONITOR_MONITOR_H
#define WEFT_MONITOR_MONITOR_H

#include "monitor/local.h"
#include "monitor/remote.h"

typedef struct weft_monitor {
    weft_rank_names names;
    weft_local_monitor local;
    atomic_bool has_local; /* `local` is open; across hosts that happens after `remote` */
    /* For the collective's own thread: the call whose steps it is running, if any. Errors name it.
     */
    const weft_call *call;

    /* The rest is zero on one host. */
    weft_remote_monitor *remote;
    const weft_topology *topology;
    _Atomic uint64_t last_start_at;
} weft_monitor;

/* The rank's number on this host, or -1 if it is on another. */
static inline int weft_monitor_local_rank(const weft_monitor *self, int rank)
{
    const weft_topology *topology = self->topology;

    if (!topology)
        return rank;
    return topology->host_of[rank] == topology->host_of[self->names.rank]
               ? topology->local_rank[rank]
               : -1;
}

static inline int weft_monitor_group_rank(const weft_monitor *self, int local_rank)
{
    return self->local.group_ranks ? self->local.group_ranks[local_rank] : local_rank;
}

static inline weft_text weft_monitor_local_name(const weft_monitor *self, int local_rank)
{
    return weft_rank_name(self->names.job_ranks, weft_monitor_group_rank(self, local_rank));
}

/* Whether every wait should end, because this rank is leaving or the group is broken. */
static inline bool weft_monitor_is_stopping(const weft_monitor *self)
{
    return atomic_load_explicit(&self->local.leaving, memory_order_relaxed) ||
           weft_local_monitor_is_broken(&self->local) ||
           (self->remote && weft_remote_monitor_is_broken(self->remote));
}

/* Reads pending failure events, if this rank has not started a call for a while. */
void weft_monitor_catch_up(weft_monitor *self);

/* Records a call that starts. `sequence` is 0 for a send or receive. */
void weft_monitor_note_call(weft_monitor *self, weft_call_kind kind, uint64_t sequence);

/* Fails with the first cause if the group is broken. */
weft_status weft_monitor_check(weft_monitor *self);

/* The rest break the group, unless it is broken, and return the first cause. */

/* The cause is this thread's last error. */
weft_status weft_monitor_break(weft_monitor *self, weft_status status);

/* The cause is this rank's name, followed by this thread's last error. */
weft_status weft_monitor_fail(weft_monitor *self, weft_status status);

/* The cause is that `rank` is gone. `during` names the call that needed it. */
weft_status weft_monitor_lose(weft_monitor *self, int rank, const char *exit_reason,
                              const char *during);

typedef struct weft_failed_wait {
    weft_text during;
    uint64_t timeout_ms;
    uint64_t sequence; /* of a collective; else 0 */
    weft_rank_set awaited;
} weft_failed_wait;

/* The cause is a timeout or an interrupt. An interrupt is also what this rank gets back. Across
 * hosts it waits up to half a second for the late ranks' answers. */
weft_status weft_monitor_give_up(weft_monitor *self, weft_status status,
                                 const weft_failed_wait *wait);

/* The same two for a wait in shared memory. They break that too, even before `has_local`. */
weft_status weft_monitor_lose_local(weft_monitor *self, int local_rank, const char *during);
weft_status weft_monitor_give_up_local(weft_monitor *self, weft_status status, weft_text during,
                                       uint64_t timeout_ms, weft_awaits *awaits,
                                       const void *context);

#endif
