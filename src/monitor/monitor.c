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

weft_status weft_monitor_lose_local(weft_monitor *self, int local_rank, const char *during)
{
    const char *exit_reason = weft_local_monitor_exit_reason(&self->local, local_rank);
    const int rank = weft_monitor_group_rank(self, local_rank);

    WEFT_TRY(weft_local_monitor_check(&self->local));
    return weft_local_monitor_break(&self->local,
                                    weft_monitor_lose(self, rank, exit_reason, during));
}
