#include "monitor/monitor.h"

/* A rank that has started no call for this long reads failure events before it starts one. */
enum { CATCH_UP_MS = 1 };

void weft_monitor_catch_up(weft_monitor *self)
{
    if (!self->remote)
        return;
    const uint64_t now = weft_monotonic(),
                   last = atomic_load_explicit(&self->last_start_at, memory_order_relaxed);
    atomic_store_explicit(&self->last_start_at, now, memory_order_relaxed);
    if (now > weft_after(last, CATCH_UP_MS))
        weft_remote_monitor_progress(self->remote);
}

void weft_monitor_note_call(weft_monitor *self, weft_call_kind kind, uint64_t sequence)
{
    weft_local_monitor_note_call(&self->local, kind, sequence);
    if (self->remote)
        weft_remote_monitor_note_call(self->remote, kind, sequence);
    weft_monitor_catch_up(self);
}

weft_status weft_monitor_check(weft_monitor *self)
{
    if (!self->remote)
        return weft_local_monitor_check(&self->local);
    /* A local peer's cause arrives through shared memory sooner than over TCP. */
    const weft_status local = self->has_local ? weft_local_monitor_check(&self->local) : WEFT_OK;
    return local == WEFT_OK ? weft_remote_monitor_check(self->remote)
                            : weft_remote_monitor_break(self->remote, local);
}

weft_status weft_monitor_break(weft_monitor *self, weft_status status)
{
    return self->remote ? weft_remote_monitor_break(self->remote, status)
                        : weft_local_monitor_break(&self->local, status);
}

weft_status weft_monitor_fail(weft_monitor *self, weft_status status)
{
    const weft_text own = weft_rank_name(self->names.job_ranks, self->names.rank);
    return weft_monitor_break(self, weft_fail(status, "%s %s", own.chars, weft_last_error()));
}

weft_status weft_monitor_lose(weft_monitor *self, int rank, const char *exit_reason,
                              const char *during)
{
    WEFT_TRY(weft_monitor_check(self));
    return weft_monitor_break(self, weft_diagnose_loss(self->names, rank, exit_reason, during));
}

static bool is_awaited(const void *wait, int rank)
{
    return ((const weft_failed_wait *)wait)->awaited[rank];
}

weft_status weft_monitor_give_up(weft_monitor *self, weft_status status,
                                 const weft_failed_wait *wait)
{
    weft_error own;

    if (!self->remote)
        return weft_local_monitor_give_up(&self->local, status, wait->during.chars,
                                          wait->timeout_ms, is_awaited, wait);
    weft_error_keep(&own, weft_status_query_diagnose(self->remote, self->names, status, wait));
    const weft_status cause = weft_monitor_break(self, own.status);
    return status == WEFT_ERR_INTERRUPTED ? weft_fail(status, "%s", own.message) : cause;
}

/* ---- The local group's failures. They come from its start-up, or from a step of `call`. */

static weft_status lose_local(void *state, int rank, const char *exit_reason, const char *during)
{
    weft_monitor *self = state;
    return weft_monitor_lose(self, rank, exit_reason,
                             self->call ? weft_name_hier_call(self->call).chars : during);
}

static weft_status give_up_local(void *state, weft_status status, const char *during,
                                 uint64_t timeout_ms)
{
    weft_monitor *self = state;
    weft_failed_wait wait = {{""}, timeout_ms, self->call ? self->call->sequence : 0};

    weft_text_add(&wait.during, "%s", self->call ? weft_name_hier_call(self->call).chars : during);
    for (int rank = 0; rank < self->names.size; rank++)
        wait.awaited[rank] = rank != self->names.rank && weft_monitor_local_rank(self, rank) >= 0;
    return weft_monitor_give_up(self, status, &wait);
}

void weft_monitor_span_hosts(weft_monitor *self, const weft_topology *topology, uint32_t id)
{
    const int *ranks = weft_topology_ranks(topology, topology->host_of[self->names.rank]);

    self->topology = topology;
    self->parent =
        (weft_hier_parent){self, ranks, id, self->names.job_ranks, lose_local, give_up_local};
}
