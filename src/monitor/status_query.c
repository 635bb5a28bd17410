#include "monitor/status_query.h"

#include "base/wait.h"

enum { QUERY_TIMEOUT_MS = 500 };

typedef struct query {
    weft_remote_monitor *monitor;
    const weft_failed_wait *wait;
    int size;
    uint64_t since;
    bool has_stragglers; /* some rank has not begun the collective, or does not answer */
} query;

/* The rank that a collective waits for may only be waiting itself, so all ranks are asked. */
static weft_poll poll_answers(void *context)
{
    query *self = context;
    const uint64_t sequence = self->wait->sequence;
    bool complete = true;
    weft_rank_status report;

    self->has_stragglers = false;
    for (int rank = 0; rank < self->size; rank++) {
        if (sequence == 0 && !self->wait->awaited[rank])
            continue;
        const bool answered = weft_remote_monitor_query(self->monitor, rank, self->since, &report);
        complete &= answered || weft_remote_monitor_exit_reason(self->monitor, rank);
        self->has_stragglers |= sequence != 0 && (!answered || report.sequence < sequence);
    }
    return complete || weft_remote_monitor_is_broken(self->monitor) ? WEFT_POLL_DONE
                                                                    : WEFT_POLL_IDLE;
}

static bool is_late(const void *context, int rank, weft_text *state)
{
    const query *self = context;
    weft_rank_status report;

    if (!self->has_stragglers && !self->wait->awaited[rank])
        return false;
    if (weft_remote_monitor_query(self->monitor, rank, self->since, &report)) {
        weft_describe_last_call(report.last_call, state);
        return !self->has_stragglers || report.sequence < self->wait->sequence;
    }
    const char *exit_reason = weft_remote_monitor_exit_reason(self->monitor, rank);
    weft_text_add(state, "%s", exit_reason ? exit_reason : WEFT_NO_ANSWER);
    return true;
}

weft_status weft_status_query_diagnose(weft_remote_monitor *monitor, weft_rank_names names,
                                       weft_status status, const weft_failed_wait *wait)
{
    query self = {monitor, wait, names.size, weft_now()};

    if (status != WEFT_ERR_INTERRUPTED)
        weft_wait(&(weft_waiter){.poll = poll_answers,
                                 .context = &self,
                                 .timeout_ms = QUERY_TIMEOUT_MS,
                                 .uninterruptible = true});
    return weft_diagnose_wait(names, status, wait->during.chars, wait->timeout_ms, is_late, &self);
}
