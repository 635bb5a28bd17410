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

typedef struct local_wait {
    const weft_local_monitor *monitor;
    const weft_failed_wait *wait;
} local_wait;

/* On one host the late ranks' last calls are in shared memory. */
static bool is_late(const void *context, int rank, weft_text *state)
{
    const local_wait *self = context;
    const weft_rank_state *member = &self->monitor->control->members[rank];

    if (atomic_load(&member->state) == WEFT_ABSENT)
        weft_text_add(state, WEFT_NEVER_ARRIVED);
    else
        weft_describe_last_call(atomic_load(&member->last_call), state);
    return self->wait->awaited[rank];
}

weft_status weft_monitor_give_up(weft_monitor *self, weft_status status,
                                 const weft_failed_wait *wait)
{
    if (status != WEFT_ERR_INTERRUPTED)
        WEFT_TRY(weft_monitor_check(self));
    const weft_error own = weft_error_capture(
        self->remote ? weft_status_query_diagnose(self->remote, self->names, status, wait)
                     : weft_diagnose_wait(self->names, status, wait->during.chars, wait->timeout_ms,
                                          is_late, &(local_wait){&self->local, wait}));
    const weft_status cause = weft_monitor_break(self, own.status);
    return status == WEFT_ERR_INTERRUPTED ? weft_fail(status, "%s", own.message) : cause;
}

weft_status weft_monitor_lose_local(weft_monitor *self, int local_rank, const char *during)
{
    const char *exit_reason = weft_local_monitor_exit_reason(&self->local, local_rank);
    const int rank = weft_monitor_group_rank(self, local_rank);

    WEFT_TRY(weft_local_monitor_check(&self->local));
    return weft_local_monitor_break(&self->local,
                                    weft_monitor_lose(self, rank, exit_reason, during));
}

weft_status weft_monitor_give_up_local(weft_monitor *self, weft_status status, weft_text during,
                                       uint64_t timeout_ms, weft_awaits *awaits,
                                       const void *context)
{
    weft_failed_wait wait = {during, timeout_ms, self->call ? self->call->sequence : 0};

    /* Across hosts the status query finds the late ranks, among all of this host's. */
    for (int rank = 0; rank < self->local.size; rank++)
        wait.awaited[weft_monitor_group_rank(self, rank)] =
            self->remote ? rank != self->local.rank : awaits(context, rank);
    const weft_error own = weft_error_capture(weft_monitor_give_up(self, status, &wait));
    if (status != WEFT_ERR_INTERRUPTED)
        return weft_local_monitor_break(&self->local, own.status);
    weft_local_monitor_break(&self->local, WEFT_ERR_ABORTED);
    return weft_error_raise(&own);
}
