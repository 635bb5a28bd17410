/* The periodic check of unfinished batches for lost peers and timeouts. These need the lock. */
#include "p2p/progress.h"

static const weft_transfer *first_unfinished(const weft_batch *batch)
{
    const weft_transfer *transfer = batch->transfers;

    while (transfer->finished)
        transfer++;
    return transfer;
}

static bool is_unmatched_receive(const weft_transfer *transfer)
{
    return !transfer->finished && transfer->op.kind == WEFT_RECV && !transfer->is_matched;
}

static bool is_awaited(const weft_batch *batch)
{
    return !batch->awaited || atomic_load(batch->awaited);
}

/* ---- Lost peers */

typedef enum peer_state { ALIVE, CLOSING, LOST } peer_state;

/* Each rank is checked once in a watch. So a progress after the check sees its last messages. */
typedef struct snapshot {
    weft_p2p *p2p;
    weft_rank_set known, closing, lost;
} snapshot;

static peer_state state_of(snapshot *self, int rank)
{
    if (!weft_ranks_have(&self->known, rank)) {
        weft_ranks_add(self->known.words, rank);
        if (weft_p2p_is_lost(self->p2p, rank, &(weft_text){""}))
            weft_ranks_add(self->lost.words, rank);
        else if (weft_p2p_is_closing(self->p2p, rank))
            weft_ranks_add(self->closing.words, rank);
    }
    return weft_ranks_have(&self->lost, rank)      ? LOST
           : weft_ranks_have(&self->closing, rank) ? CLOSING
                                                   : ALIVE;
}

/* If every possible peer of the transfer has reached `state`, the last of them. Otherwise -1. */
static int find_lost_peer(snapshot *self, const weft_transfer *transfer, peer_state state)
{
    const weft_rank_names *names = &self->p2p->monitor->names;
    const bool is_any = transfer->op.peer == WEFT_ANY_RANK;
    const int end = is_any ? names->size : transfer->op.peer + 1;
    int lost = -1;

    for (int rank = is_any ? 0 : transfer->op.peer; rank < end; rank++) {
        if (rank == names->rank)
            continue;
        if (state_of(self, rank) < state)
            return -1;
        lost = rank;
    }
    return lost;
}

/* A user's receive for which no message will come. It fails without breaking the group if nobody
 * has waited for it, or if its sender is only closing, and may still have other messages to
 * deliver. */
static int fails_alone(snapshot *self, const weft_transfer *transfer)
{
    if (transfer->batch->channel != WEFT_CHANNEL_USER || !is_unmatched_receive(transfer) ||
        (is_awaited(transfer->batch) && find_lost_peer(self, transfer, LOST) >= 0))
        return -1;
    return find_lost_peer(self, transfer, CLOSING);
}

static int is_unreachable(snapshot *self, const weft_transfer *transfer)
{
    return transfer->finished ? -1 : find_lost_peer(self, transfer, LOST);
}

/* Finds a transfer for which `test` gives a rank, after progress has taken that rank's messages. */
static weft_transfer *find_transfer(snapshot *self, int (*test)(snapshot *, const weft_transfer *),
                                    int *rank)
{
    weft_transfer *found;

    do {
        found = NULL;
        WEFT_FOR_EACH (weft_batch, batch, &self->p2p->matcher.batches)
            for (size_t i = 0; !found && i < batch->count; i++)
                if ((*rank = test(self, &batch->transfers[i])) >= 0)
                    found = &batch->transfers[i];
    } while (found && weft_p2p_progress(self->p2p, true));
    return found;
}

static weft_text exit_reason_of(weft_p2p *self, int rank)
{
    weft_text reason = {""};
    return weft_p2p_is_lost(self, rank, &reason) ? reason : (weft_text){WEFT_DESTROYED};
}

static void watch_peers(weft_p2p *self)
{
    snapshot peers = {self};
    weft_transfer *transfer;
    int rank;

    while ((transfer = find_transfer(&peers, fails_alone, &rank)))
        weft_match_cancel(&self->matcher, transfer,
                          weft_diagnose_loss(self->monitor->names, rank,
                                             exit_reason_of(self, rank).chars,
                                             weft_name_transfer(transfer).chars));
    if ((transfer = find_transfer(&peers, is_unreachable, &rank)))
        weft_monitor_lose(self->monitor, rank, exit_reason_of(self, rank).chars,
                          weft_name_transfer(transfer).chars);
}

/* ---- Timeouts */

static bool has_data(const weft_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        if (!batch->transfers[i].finished && !is_unmatched_receive(&batch->transfers[i]))
            return true;
    return false;
}

bool weft_p2p_has_data_in_flight(const weft_p2p *self)
{
    WEFT_FOR_EACH (weft_batch, batch, &self->matcher.batches)
        if (batch->on_done && has_data(batch))
            return true;
    return false;
}

/* When the batch's timeout last restarted. `has_called`: the rank made a call since the last watch.
 */
static uint64_t start_of_timeout(const weft_batch *batch, bool has_called, uint64_t now)
{
    if (batch->idle_since == 0 || (has_called && !is_awaited(batch)))
        return now;
    if (!batch->waiting_since || has_data(batch))
        return batch->idle_since;
    /* A receive may stay posted while nobody needs its message, as for a request to stop. */
    const uint64_t waiting_since = atomic_load(batch->waiting_since);
    return waiting_since == 0 ? now : weft_max(batch->idle_since, waiting_since);
}

weft_status weft_p2p_give_up(weft_p2p *self, const weft_batch *batch, weft_status status)
{
    const weft_rank_names *names = &self->monitor->names;
    weft_failed_wait wait = {weft_name_transfer(first_unfinished(batch)), batch->timeout_ms};

    weft_batch_find_awaited(batch, names->rank, names->size, &wait.awaited);
    return weft_monitor_give_up(self->monitor, status, &wait);
}

static void watch_timeouts(weft_p2p *self)
{
    const bool has_called = atomic_exchange(&self->monitor->local.has_called, false);
    const uint64_t now = weft_now();

    WEFT_FOR_EACH (weft_batch, batch, &self->matcher.batches) {
        batch->idle_since = start_of_timeout(batch, has_called, now);
        if (now >= weft_after(batch->idle_since, batch->timeout_ms)) {
            weft_p2p_give_up(self, batch, WEFT_ERR_TIMEOUT);
            return;
        }
    }
}

/* A user's batch is named as a send or a receive only if all that is left of it has one tag. */
static weft_hop hop_of(const weft_batch *batch)
{
    const weft_transfer *first = first_unfinished(batch);
    const weft_p2p_op *op = &first->op;
    bool is_uniform = true, awaits_any = false;

    if (batch->channel != WEFT_CHANNEL_USER)
        return (weft_hop){.kind = batch->kind,
                          .on_gpu =
                              batch->kind >= WEFT_CALL_SEND && batch->kind <= WEFT_CALL_BATCH};
    for (const weft_transfer *each = first; each < batch->transfers + batch->count; each++) {
        is_uniform &= each->finished || (each->op.kind == op->kind && each->op.tag == op->tag);
        awaits_any |= !each->finished && each->op.peer == WEFT_ANY_RANK;
    }
    if (!is_uniform)
        return (weft_hop){.kind = WEFT_CALL_BATCH, .awaits_any = awaits_any};
    return (weft_hop){.kind = op->kind == WEFT_SEND ? WEFT_CALL_SEND : WEFT_CALL_RECV,
                      .number = (uint64_t)op->tag,
                      .awaits_any = awaits_any};
}

/* Publishes the oldest batch that somebody waits for. A receive that is only posted delays nobody.
 */
static void publish_wait(weft_p2p *self)
{
    weft_batch *oldest = NULL;

    WEFT_FOR_EACH (weft_batch, batch, &self->matcher.batches)
        if (is_awaited(batch))
            oldest = batch;
    if (!oldest)
        return;
    weft_hop hop = hop_of(oldest);
    hop.main_wait = weft_main_thread_wait(oldest->awaited ? (const void *)oldest->awaited : oldest);

    const weft_rank_names *names = &self->monitor->names;
    weft_rank_set awaited = {{0}};
    weft_batch_find_awaited(oldest, names->rank, names->size, &awaited);
    oldest->node = names->node;
    /* A transfer that moves data starts its wait anew, so that it never looks stuck. */
    if (oldest->idle_since == 0)
        weft_group_report_end_wait(oldest->node->setup.report, WEFT_IN_TRANSFER);
    weft_node_publish_wait(oldest->node, WEFT_IN_TRANSFER, hop, weft_ranks_have, &awaited);
}

void weft_p2p_watch(weft_p2p *self)
{
    watch_peers(self);
    if (weft_monitor_is_stopping(self->monitor))
        return;
    publish_wait(self);
    watch_timeouts(self);
}
