/* Finding the ranks that a wait has lost, and those that it has waited for too long. */
#include "p2p/hier_group.h"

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

void weft_net_catch_up(weft_net *net)
{
    const uint64_t now = weft_monotonic();

    if (now > weft_after(atomic_exchange(&net->last_start_at, now), AWAY_MS))
        weft_sentinel_catch_up(net->sentinel);
}

void weft_net_note_call(weft_net *net, weft_call_kind kind, uint64_t sequence)
{
    weft_sentinel_note_call(net->sentinel, kind, sequence);
    atomic_store_explicit(&net->has_called, true, memory_order_relaxed);
    weft_net_catch_up(net);
}

void weft_net_enter(weft_net *net, const weft_call *call)
{
    own_call = net->turn.call = call;
    weft_net_note_call(net, call->kind, call->sequence);
    /* A refusal waits for nobody, so a rank that leaves meanwhile breaks nothing. */
    if (call->kind != WEFT_CALL_REFUSED)
        atomic_store(&net->running, weft_last_call(call->kind, call->sequence));
}

void weft_net_exit(weft_net *net)
{
    own_call = NULL;
    atomic_store(&net->running, 0);
}

static weft_text name_call(const weft_call *call)
{
    return call->sequence == 0 ? (weft_text){"start-up"} : weft_name_call(call);
}

static weft_status lose(weft_net *net, int rank, const char *fate, const char *during)
{
    return weft_sentinel_break(net->sentinel,
                               weft_blame_loss(weft_net_cast(net), rank, fate, during));
}

static bool is_quiet(const weft_net *net, int rank, uint64_t news)
{
    return news != WEFT_NEVER &&
           weft_now() >= weft_after(weft_max(news, net->depot.heard_at[rank]), GRACE_MS);
}

/* With the lock: whether `rank` makes no more calls, and what it has sent is here. */
static bool is_closing(void *context, int rank)
{
    weft_net *net = context;
    return is_quiet(net, rank, weft_sentinel_closing_since(net->sentinel, rank));
}

/* With the lock. If nothing more can come from `rank`, it says so and adds why to `fate`. */
static bool is_beyond_hope(weft_net *net, int rank, weft_text *fate)
{
    const uint64_t now = weft_now(), since = weft_sentinel_gone_since(net->sentinel, rank);
    const char *fault = net->depot.wire ? weft_wire_fault(net->depot.wire, rank) : NULL;

    if (since != WEFT_NEVER) {
        weft_text_add(fate, "%s", weft_sentinel_fate(net->sentinel, rank));
        return is_quiet(net, rank, since);
    }
    if (!fault)
        return false;
    if (net->faulty_since[rank] == 0)
        net->faulty_since[rank] = now;
    weft_text_add(fate, "cannot be reached (UCX: %s)", fault);
    return now >= weft_after(net->faulty_since[rank], FAULT_GRACE_MS);
}

/* ---- Timeouts */

typedef struct survey {
    weft_net *net;
    uint64_t since;
    uint64_t sequence; /* of a collective, for which all ranks are asked; else 0 */
    bool awaited[WEFT_MAX_RANKS];
    bool has_laggards; /* some rank has not begun the collective, or does not say */
} survey;

static weft_poll poll_survey(void *context)
{
    survey *self = context;
    weft_sentinel *sentinel = self->net->sentinel;
    bool complete = true;
    weft_report report;

    self->has_laggards = false;
    for (int rank = 0; rank < self->net->size; rank++) {
        if (self->sequence == 0 && !self->awaited[rank])
            continue;
        const bool answered = weft_sentinel_report(sentinel, rank, self->since, &report);
        complete &= answered || weft_sentinel_fate(sentinel, rank);
        self->has_laggards |=
            self->sequence != 0 && (!answered || report.sequence < self->sequence);
    }
    return complete || weft_sentinel_is_broken(sentinel) ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static bool is_late(const void *context, int rank, weft_text *state)
{
    const survey *self = context;
    weft_sentinel *sentinel = self->net->sentinel;
    weft_report report;

    if (!self->has_laggards && !self->awaited[rank])
        return false;
    if (weft_sentinel_report(sentinel, rank, self->since, &report)) {
        weft_describe_last_call(report.last_call, state);
        return !self->has_laggards || report.sequence < self->sequence;
    }
    const char *fate = weft_sentinel_fate(sentinel, rank);
    weft_text_add(state, "%s", fate ? fate : WEFT_NO_ANSWER);
    return true;
}

/* The rank that a collective waits for may only be waiting itself, so all are asked. */
static weft_status give_up(survey *self, weft_status status, const char *during,
                           uint64_t timeout_ms)
{
    weft_net *net = self->net;
    weft_error own;

    self->since = weft_now();
    if (status != WEFT_ERR_INTERRUPTED)
        weft_wait(&(weft_waiter){.poll = poll_survey,
                                 .context = self,
                                 .timeout_ms = SURVEY_MS,
                                 .uninterruptible = true});
    weft_error_keep(&own,
                    weft_blame_wait(weft_net_cast(net), status, during, timeout_ms, is_late, self));
    const weft_status cause = weft_sentinel_break(net->sentinel, own.status);
    return status == WEFT_ERR_INTERRUPTED ? weft_fail(status, "%s", own.message) : cause;
}

/* ---- Sends and receives */

weft_status weft_net_abandon(weft_net *net, const weft_batch *batch, weft_status status)
{
    const weft_text during = weft_name_transfer(weft_batch_first_unfinished(batch));
    survey self = {net};

    for (int rank = 0; rank < net->size; rank++)
        self.awaited[rank] = weft_batch_awaits(batch, rank, net->rank);
    return give_up(&self, status, during.chars, batch->timeout_ms);
}

static bool is_lost(void *net, int rank)
{
    return is_beyond_hope(net, rank, &(weft_text){""});
}

static void cancel_orphans(weft_net *net, const weft_losses *losses)
{
    int rank;

    for (weft_transfer *orphan;
         (orphan = weft_batches_find_orphan(net->office.batches, losses, &rank));) {
        weft_text fate = {""};
        if (weft_net_advance(net))
            continue;
        const bool is_gone = is_beyond_hope(net, rank, &fate);
        weft_office_cancel(&net->office, orphan,
                           weft_blame_loss(weft_net_cast(net), rank,
                                           is_gone ? fate.chars : WEFT_DESTROYED,
                                           weft_name_transfer(orphan).chars));
    }
}

void weft_net_watch_batches(weft_net *net)
{
    const weft_losses losses = {net->rank, net->size, is_lost, is_closing, net};
    const weft_transfer *hopeless;
    weft_text fate = {""};
    int rank;

    cancel_orphans(net, &losses);
    /* What a dead rank sent still counts, so look again after its death is seen. */
    do
        hopeless = weft_batches_find_hopeless(net->office.batches, &losses, &rank);
    while (hopeless && weft_net_advance(net));
    if (hopeless) {
        const weft_text during = weft_name_transfer(hopeless);
        is_beyond_hope(net, rank, &fate);
        lose(net, rank, fate.chars, during.chars);
        return;
    }
    weft_batches_publish_wait(net->office.batches, weft_sentinel_node(net->sentinel));
    const weft_batch *late =
        weft_batches_find_late(net->office.batches, atomic_exchange(&net->has_called, false));
    if (late)
        weft_net_abandon(net, late, WEFT_ERR_TIMEOUT);
}

/* ---- Collectives */

typedef struct expectation {
    weft_net *net;
    const weft_parcel *next, *end; /* those before `next` are in */
} expectation;

static bool is_in(const weft_parcel *parcel)
{
    return parcel->state == WEFT_DELIVERED ||
           (parcel->state == WEFT_FAILED && parcel->is_expendable);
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
static bool died_too_soon(weft_net *net, int dead, int peer)
{
    const uint64_t since = weft_sentinel_gone_since(net->sentinel, dead);
    weft_report report;

    return weft_now() >= weft_after(since, GRACE_MS) &&
           weft_sentinel_report(net->sentinel, peer, since, &report) &&
           report.sequence < net->turn.call->sequence;
}

static bool is_expected(const void *context, int rank)
{
    const expectation *self = context;

    for (const weft_parcel *parcel = self->next; parcel < self->end; parcel++)
        if (parcel->peer == rank && !is_in(parcel))
            return true;
    return false;
}

static void watch_parcels(void *context)
{
    const expectation *self = context;
    weft_net *net = self->net;
    const int dead = weft_sentinel_first_dead(net->sentinel);
    const weft_text during = name_call(net->turn.call);

    for (const weft_parcel *parcel = self->next; parcel < self->end; parcel++) {
        weft_text fate = {""};
        if (is_in(parcel))
            continue;
        const bool is_gone = is_beyond_hope(net, parcel->peer, &fate);
        if (is_gone || is_closing(net, parcel->peer)) {
            while (!is_in(parcel) && weft_net_advance(net))
                continue;
            if (!is_in(parcel))
                lose(net, parcel->peer, is_gone ? fate.chars : WEFT_DESTROYED, during.chars);
        } else if (dead >= 0 && died_too_soon(net, dead, parcel->peer)) {
            lose(net, dead, WEFT_DIED, during.chars);
        }
    }
    weft_node_publish_wait(weft_sentinel_node(net->sentinel), WEFT_IN_COLLECTIVE,
                           weft_hop_of(net->turn.call), is_expected, self);
}

static weft_status await_parcels(weft_net *net, const weft_parcel *parcels, size_t count)
{
    const weft_call *call = net->turn.call;
    expectation self = {net, parcels, parcels + count};
    const weft_status status =
        weft_net_wait(net, &(weft_net_waiter){are_all_in, watch_parcels, &self, call->timeout_ms});

    if (status == WEFT_OK)
        return self.next == self.end ? WEFT_OK : weft_net_check(net);

    const weft_text during = name_call(call);
    survey asked = {net, .sequence = call->sequence};
    pthread_mutex_lock(&net->lock);
    for (; self.next < self.end; self.next++)
        asked.awaited[self.next->peer] |= !is_in(self.next);
    pthread_mutex_unlock(&net->lock);
    return give_up(&asked, status, during.chars, call->timeout_ms);
}

weft_status weft_net_await(weft_net *net, const weft_parcel *parcels, size_t count)
{
    const weft_status status = await_parcels(net, parcels, count);

    weft_node_end_wait(weft_sentinel_node(net->sentinel), WEFT_IN_COLLECTIVE);
    return status;
}

/* ---- The host's group, whose calls are steps of this one's */

static weft_text name_for_host(void *state, int rank)
{
    return weft_rank_name(((const weft_net *)state)->job_ranks, rank);
}

static weft_status lose_for_host(void *net, int rank, const char *fate, const char *during)
{
    const weft_text call = own_call ? name_call(own_call) : (weft_text){""};
    return lose(net, rank, fate, own_call ? call.chars : during);
}

static weft_status give_up_for_host(void *state, weft_status status, const char *during,
                                    uint64_t timeout_ms)
{
    weft_net *net = state;
    const weft_text call = own_call ? name_call(own_call) : (weft_text){""};
    survey self = {net, .sequence = own_call ? own_call->sequence : 0};

    for (int rank = 0; rank < net->size; rank++)
        self.awaited[rank] = rank != net->rank && net->map.host_of[rank] == net->host;
    return give_up(&self, status, own_call ? call.chars : during, timeout_ms);
}

void weft_net_speak_for_host(weft_net *net, uint32_t id)
{
    net->whole = (weft_whole){net,
                              weft_map_ranks(&net->map, net->host),
                              id,
                              &net->running,
                              name_for_host,
                              lose_for_host,
                              give_up_for_host};
}
