/* Giving up on a wait, and naming the late ranks with their last calls. On one host those are in
 * shared memory. Across hosts the ranks are asked. */
#include "monitor/monitor.h"

enum { QUERY_TIMEOUT_MS = 500 };

typedef struct query {
    const weft_monitor *monitor;
    const weft_failed_wait *wait;
    uint64_t since;
    weft_rank_set asked;
    bool has_stragglers; /* some rank has not begun the collective, or does not answer */
} query;

/* The rank that a collective waits for may only be waiting itself, so a small group asks all ranks.
 * Each query takes a connection, so a large group leaves the rest to the chains of waits. */
static void choose_asked(query *self)
{
    const int size = self->monitor->names.size;
    const bool asks_all = self->wait->sequence != 0 && size <= WEFT_FEW_RANKS;

    for (int rank = 0, count = 0; rank < size && count < WEFT_FEW_RANKS; rank++) {
        if (asks_all || weft_ranks_have(&self->wait->awaited, rank)) {
            weft_ranks_add(self->asked.words, rank);
            count++;
        }
    }
}

static weft_poll poll_answers(void *context)
{
    query *self = context;
    weft_remote_monitor *remote = self->monitor->remote;
    const uint64_t sequence = self->wait->sequence;
    bool complete = true;
    weft_rank_status report;

    self->has_stragglers = false;
    for (int rank = 0; rank < self->monitor->names.size; rank++) {
        if (!weft_ranks_have(&self->asked, rank))
            continue;
        const bool answered = weft_remote_monitor_query(remote, rank, self->since, &report);
        complete &= answered || weft_remote_monitor_exit_reason(remote, rank);
        self->has_stragglers |= sequence != 0 && (!answered || report.sequence < sequence);
    }
    return complete || weft_remote_monitor_is_broken(remote) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static bool is_late_across_hosts(const void *context, int rank, weft_text *state)
{
    const query *self = context;
    weft_remote_monitor *remote = self->monitor->remote;
    weft_rank_status report;

    if (!weft_ranks_have(&self->asked, rank) ||
        (!self->has_stragglers && !weft_ranks_have(&self->wait->awaited, rank)))
        return false;
    if (weft_remote_monitor_query(remote, rank, self->since, &report)) {
        weft_describe_last_call(report.last_call, state);
        return !self->has_stragglers || report.sequence < self->wait->sequence;
    }
    const char *exit_reason = weft_remote_monitor_exit_reason(remote, rank);
    weft_text_add(state, "%s", exit_reason ? exit_reason : WEFT_NO_ANSWER);
    return true;
}

static bool is_late_on_one_host(const void *context, int rank, weft_text *state)
{
    const query *self = context;
    const weft_rank_state *member = &self->monitor->local.control->members[rank];

    if (!weft_ranks_have(&self->wait->awaited, rank))
        return false;
    if (atomic_load(&member->state) == WEFT_ABSENT)
        weft_text_add(state, WEFT_NEVER_ARRIVED);
    else
        weft_describe_last_call(atomic_load(&member->last_call), state);
    return true;
}

weft_status weft_monitor_give_up(weft_monitor *self, weft_status status,
                                 const weft_failed_wait *wait)
{
    query asked = {self, wait, weft_now()};

    choose_asked(&asked);
    if (status != WEFT_ERR_INTERRUPTED)
        WEFT_TRY(weft_monitor_check(self));
    if (status != WEFT_ERR_INTERRUPTED && self->remote)
        weft_wait(&(weft_waiter){.poll = poll_answers,
                                 .context = &asked,
                                 .timeout_ms = QUERY_TIMEOUT_MS,
                                 .uninterruptible = true});
    const weft_error own = weft_error_capture(
        weft_diagnose_wait(self->names, status, wait->during.chars, wait->timeout_ms,
                           self->remote ? is_late_across_hosts : is_late_on_one_host, &asked));
    const weft_status cause = weft_monitor_break(self, own.status);
    return status == WEFT_ERR_INTERRUPTED ? weft_fail(status, "%s", own.message) : cause;
}

weft_status weft_monitor_give_up_local(weft_monitor *self, weft_status status, weft_text during,
                                       uint64_t timeout_ms, weft_awaits *awaits,
                                       const void *context)
{
    weft_failed_wait wait = {during, timeout_ms, self->call ? self->call->sequence : 0};

    /* A status query that asks all ranks finds the late ones, among all of this host's. */
    const bool asks_all = self->remote && self->names.size <= WEFT_FEW_RANKS;

    for (int rank = 0; rank < self->local.size; rank++)
        if (asks_all ? rank != self->local.rank : awaits(context, rank))
            weft_ranks_add(wait.awaited.words, weft_monitor_group_rank(self, rank));
    const weft_error own = weft_error_capture(weft_monitor_give_up(self, status, &wait));
    if (status != WEFT_ERR_INTERRUPTED)
        return weft_local_monitor_break(&self->local, own.status);
    weft_local_monitor_break(&self->local, WEFT_ERR_ABORTED);
    return weft_error_raise(&own);
}
