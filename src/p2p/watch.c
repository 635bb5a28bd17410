/* Finding the ranks that a wait has lost, and those that it has waited for too long. */
#include "coll/hier/hier_group.h"

enum {
    /* What a rank sent before it went travels apart from the news of that, and may be slower.
     * This counts from the news or from its last message, whichever came later. */
    GRACE_MS = 300,
    /* When a connection fails, the news of why is usually close behind. */
    FAULT_GRACE_MS = 3000,
    SURVEY_MS = 500,
    /* A rank that has been away this long takes in the news before it starts a call. */
    AWAY_MS = 1,
};

static _Thread_local const weft_call *own_call;

void weft_net_catch_up(weft_hier_group *hier)
{
    const uint64_t now = weft_monotonic();

    if (now > weft_after(atomic_exchange(&hier->last_start_at, now), AWAY_MS))
        weft_remote_monitor_catch_up(hier->monitor);
}

void weft_net_note_call(weft_hier_group *hier, weft_call_kind kind, uint64_t sequence)
{
    weft_remote_monitor_note_call(hier->monitor, kind, sequence);
    atomic_store_explicit(&hier->has_called, true, memory_order_relaxed);
    weft_net_catch_up(hier);
}

void weft_net_enter(weft_hier_group *hier, const weft_call *call)
{
    own_call = hier->turn.call = call;
    weft_net_note_call(hier, call->kind, call->sequence);
    /* A refusal waits for nobody, so a rank that leaves meanwhile breaks nothing. */
    if (call->kind != WEFT_CALL_REFUSED)
        atomic_store(&hier->running, weft_last_call(call->kind, call->sequence));
}

void weft_net_exit(weft_hier_group *hier)
{
    own_call = NULL;
    atomic_store(&hier->running, 0);
}

static weft_text name_call(const weft_call *call)
{
    return call->sequence == 0 ? (weft_text){"start-up"} : weft_name_call(call);
}

static weft_status lose(weft_hier_group *hier, int rank, const char *exit_reason,
                        const char *during)
{
    return weft_remote_monitor_break(
        hier->monitor, weft_diagnose_loss(weft_hier_names(hier), rank, exit_reason, during));
}

static bool is_quiet(const weft_hier_group *hier, int rank, uint64_t news)
{
    return news != WEFT_NEVER &&
           weft_now() >= weft_after(weft_max(news, hier->depot.heard_at[rank]), GRACE_MS);
}

/* With the lock: whether `rank` makes no more calls, and what it has sent is here. */
static bool is_closing(void *context, int rank)
{
    weft_hier_group *hier = context;
    return is_quiet(hier, rank, weft_remote_monitor_closing_since(hier->monitor, rank));
}

/* With the lock. If nothing more can come from `rank`, it says so and adds why to `exit_reason`. */
static bool is_beyond_hope(weft_hier_group *hier, int rank, weft_text *exit_reason)
{
    const uint64_t now = weft_now(), since = weft_remote_monitor_gone_since(hier->monitor, rank);
    const char *fault =
        hier->depot.transport ? weft_network->error(hier->depot.transport, rank) : NULL;

    if (since != WEFT_NEVER) {
        weft_text_add(exit_reason, "%s", weft_remote_monitor_exit_reason(hier->monitor, rank));
        return is_quiet(hier, rank, since);
    }
    if (!fault)
        return false;
    if (hier->faulty_since[rank] == 0)
        hier->faulty_since[rank] = now;
    weft_text_add(exit_reason, "cannot be reached (UCX: %s)", fault);
    return now >= weft_after(hier->faulty_since[rank], FAULT_GRACE_MS);
}

/* ---- Timeouts */

typedef struct survey {
    weft_hier_group *hier;
    uint64_t since;
    uint64_t sequence; /* of a collective, for which all ranks are asked; else 0 */
    bool awaited[WEFT_MAX_RANKS];
    bool has_laggards; /* some rank has not begun the collective, or does not say */
} survey;

static weft_poll poll_survey(void *context)
{
    survey *self = context;
    weft_remote_monitor *monitor = self->hier->monitor;
    bool complete = true;
    weft_report report;

    self->has_laggards = false;
    for (int rank = 0; rank < self->hier->size; rank++) {
        if (self->sequence == 0 && !self->awaited[rank])
            continue;
        const bool answered = weft_remote_monitor_report(monitor, rank, self->since, &report);
        complete &= answered || weft_remote_monitor_exit_reason(monitor, rank);
        self->has_laggards |=
            self->sequence != 0 && (!answered || report.sequence < self->sequence);
    }
    return complete || weft_remote_monitor_is_broken(monitor) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static bool is_late(const void *context, int rank, weft_text *state)
{
    const survey *self = context;
    weft_remote_monitor *monitor = self->hier->monitor;
    weft_report report;

    if (!self->has_laggards && !self->awaited[rank])
        return false;
    if (weft_remote_monitor_report(monitor, rank, self->since, &report)) {
        weft_describe_last_call(report.last_call, state);
        return !self->has_laggards || report.sequence < self->sequence;
    }
    const char *exit_reason = weft_remote_monitor_exit_reason(monitor, rank);
    weft_text_add(state, "%s", exit_reason ? exit_reason : WEFT_NO_ANSWER);
    return true;
}

/* The rank that a collective waits for may only be waiting itself, so all are asked. */
static weft_status give_up(survey *self, weft_status status, const char *during,
                           uint64_t timeout_ms)
{
    weft_hier_group *hier = self->hier;
    weft_error own;

    self->since = weft_now();
    if (status != WEFT_ERR_INTERRUPTED)
        weft_wait(&(weft_waiter){.poll = poll_survey,
                                 .context = self,
                                 .timeout_ms = SURVEY_MS,
                                 .uninterruptible = true});
    weft_error_keep(
        &own, weft_diagnose_wait(weft_hier_names(hier), status, during, timeout_ms, is_late, self));
    const weft_status cause = weft_remote_monitor_break(hier->monitor, own.status);
    return status == WEFT_ERR_INTERRUPTED ? weft_fail(status, "%s", own.message) : cause;
}

/* ---- Sends and receives */

weft_status weft_net_abandon(weft_hier_group *hier, const weft_batch *batch, weft_status status)
{
    const weft_text during = weft_name_transfer(weft_batch_first_unfinished(batch));
    survey self = {hier};

    for (int rank = 0; rank < hier->size; rank++)
        self.awaited[rank] = weft_batch_awaits(batch, rank, hier->rank);
    return give_up(&self, status, during.chars, batch->timeout_ms);
}

static bool is_lost(void *hier, int rank)
{
    return is_beyond_hope(hier, rank, &(weft_text){""});
}

static void cancel_orphans(weft_hier_group *hier, const weft_losses *losses)
{
    int rank;

    for (weft_transfer *orphan;
         (orphan = weft_batches_find_orphan(hier->office.batches, losses, &rank));) {
        weft_text exit_reason = {""};
        if (weft_net_advance(hier))
            continue;
        const bool is_gone = is_beyond_hope(hier, rank, &exit_reason);
        weft_office_cancel(&hier->office, orphan,
                           weft_diagnose_loss(weft_hier_names(hier), rank,
                                              is_gone ? exit_reason.chars : WEFT_DESTROYED,
                                              weft_name_transfer(orphan).chars));
    }
}

void weft_net_watch_batches(weft_hier_group *hier)
{
    const weft_losses losses = {hier->rank, hier->size, is_lost, is_closing, hier};
    const weft_transfer *hopeless;
    weft_text exit_reason = {""};
    int rank;

    cancel_orphans(hier, &losses);
    /* What a dead rank sent still counts, so look again after its death is seen. */
    do
        hopeless = weft_batches_find_unreachable(hier->office.batches, &losses, &rank);
    while (hopeless && weft_net_advance(hier));
    if (hopeless) {
        const weft_text during = weft_name_transfer(hopeless);
        is_beyond_hope(hier, rank, &exit_reason);
        lose(hier, rank, exit_reason.chars, during.chars);
        return;
    }
    weft_batches_publish_wait(hier->office.batches, weft_remote_monitor_node(hier->monitor));
    const weft_batch *late =
        weft_batches_find_late(hier->office.batches, atomic_exchange(&hier->has_called, false));
    if (late)
        weft_net_abandon(hier, late, WEFT_ERR_TIMEOUT);
}

/* ---- Collectives */

typedef struct expectation {
    weft_hier_group *hier;
    const weft_fragment *next, *end; /* those before `next` are in */
} expectation;

static bool is_in(const weft_fragment *fragment)
{
    return fragment->state == WEFT_DELIVERED ||
           (fragment->state == WEFT_FAILED && fragment->is_expendable);
}

static bool are_all_in(void *context)
{
    expectation *self = context;

    while (self->next < self->end && is_in(self->next))
        self->next++;
    return self->next == self->end;
}

/* No rank ends a collective before all have begun it. So if a rank has died while `peer` has not
 * begun this one, the wait is in vain, however long `peer` may take to find that out. */
static bool died_too_soon(weft_hier_group *hier, int dead, int peer)
{
    const uint64_t since = weft_remote_monitor_gone_since(hier->monitor, dead);
    weft_report report;

    return weft_now() >= weft_after(since, GRACE_MS) &&
           weft_remote_monitor_report(hier->monitor, peer, since, &report) &&
           report.sequence < hier->turn.call->sequence;
}

static bool is_expected(const void *context, int rank)
{
    const expectation *self = context;

    for (const weft_fragment *fragment = self->next; fragment < self->end; fragment++)
        if (fragment->peer == rank && !is_in(fragment))
            return true;
    return false;
}

static void watch_parcels(void *context)
{
    const expectation *self = context;
    weft_hier_group *hier = self->hier;
    const int dead = weft_remote_monitor_first_dead(hier->monitor);
    const weft_text during = name_call(hier->turn.call);

    for (const weft_fragment *fragment = self->next; fragment < self->end; fragment++) {
        weft_text exit_reason = {""};
        if (is_in(fragment))
            continue;
        const bool is_gone = is_beyond_hope(hier, fragment->peer, &exit_reason);
        if (is_gone || is_closing(hier, fragment->peer)) {
            while (!is_in(fragment) && weft_net_advance(hier))
                continue;
            if (!is_in(fragment))
                lose(hier, fragment->peer, is_gone ? exit_reason.chars : WEFT_DESTROYED,
                     during.chars);
        } else if (dead >= 0 && died_too_soon(hier, dead, fragment->peer)) {
            lose(hier, dead, WEFT_DIED, during.chars);
        }
    }
    weft_node_publish_wait(weft_remote_monitor_node(hier->monitor), WEFT_IN_COLLECTIVE,
                           weft_hop_of(hier->turn.call), is_expected, self);
}

static weft_status await_parcels(weft_hier_group *hier, const weft_fragment *fragments,
                                 size_t count)
{
    const weft_call *call = hier->turn.call;
    expectation self = {hier, fragments, fragments + count};
    const weft_status status =
        weft_net_wait(hier, &(weft_net_waiter){are_all_in, watch_parcels, &self, call->timeout_ms});

    if (status == WEFT_OK)
        return self.next == self.end ? WEFT_OK : weft_net_check(hier);

    const weft_text during = name_call(call);
    survey asked = {hier, .sequence = call->sequence};
    pthread_mutex_lock(&hier->lock);
    for (; self.next < self.end; self.next++)
        asked.awaited[self.next->peer] |= !is_in(self.next);
    pthread_mutex_unlock(&hier->lock);
    return give_up(&asked, status, during.chars, call->timeout_ms);
}

weft_status weft_net_await(weft_hier_group *hier, const weft_fragment *fragments, size_t count)
{
    const weft_status status = await_parcels(hier, fragments, count);

    weft_node_end_wait(weft_remote_monitor_node(hier->monitor), WEFT_IN_COLLECTIVE);
    return status;
}

/* ---- The host's group, whose calls are steps of this one's */

static weft_text name_for_host(void *state, int rank)
{
    return weft_rank_name(((const weft_hier_group *)state)->job_ranks, rank);
}

static weft_status lose_for_host(void *hier, int rank, const char *exit_reason, const char *during)
{
    const weft_text call = own_call ? name_call(own_call) : (weft_text){""};
    return lose(hier, rank, exit_reason, own_call ? call.chars : during);
}

static weft_status give_up_for_host(void *state, weft_status status, const char *during,
                                    uint64_t timeout_ms)
{
    weft_hier_group *hier = state;
    const weft_text call = own_call ? name_call(own_call) : (weft_text){""};
    survey self = {hier, .sequence = own_call ? own_call->sequence : 0};

    for (int rank = 0; rank < hier->size; rank++)
        self.awaited[rank] = rank != hier->rank && hier->topology.host_of[rank] == hier->host;
    return give_up(&self, status, own_call ? call.chars : during, timeout_ms);
}

void weft_net_speak_for_host(weft_hier_group *hier, uint32_t id)
{
    hier->hier_parent = (weft_hier_parent){hier,
                                           weft_topology_ranks(&hier->topology, hier->host),
                                           id,
                                           &hier->running,
                                           name_for_host,
                                           lose_for_host,
                                           give_up_for_host};
}
