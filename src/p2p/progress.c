#include "p2p/progress.h"

#include "transport/shm/one_copy.h"

#include <stdlib.h>

enum { LAST_PASSES = 16 };

weft_status weft_p2p_check(const weft_p2p *self)
{
    WEFT_TRY(weft_monitor_check(self->monitor));
    if (atomic_load(&self->monitor->local.leaving))
        return weft_fail(WEFT_ERR_ABORTED,
                         "the group was destroyed before a send or receive ended");
    return WEFT_OK;
}

static bool is_local(const weft_p2p *self, int rank)
{
    return weft_monitor_local_rank(self->monitor, rank) >= 0;
}

static void start_transfer(weft_p2p *self, weft_transfer *transfer)
{
    if (transfer->op.kind == WEFT_SEND) {
        if (is_local(self, transfer->op.peer))
            weft_shm_p2p_send(&self->shm, transfer);
        else
            weft_net_p2p_send(&self->net, transfer);
        return;
    }
    /* Unexpected messages match first, and a pass ends with its last batch. So a busy sender would
     * starve the ranks whose messages are still in their FIFOs. */
    if (transfer->op.peer == WEFT_ANY_RANK && self->monitor->remote)
        atomic_store(&self->own->needs_drain, true);
    weft_unexpected *message = weft_match_or_post(&self->matcher, transfer);
    if (!message)
        return;
    if (is_local(self, message->envelope.sender))
        weft_shm_p2p_receive(&self->shm, transfer, &message->envelope, message->payload);
    else
        weft_net_p2p_receive(&self->net, transfer, &message->envelope, message->payload);
    free(message);
}

void weft_p2p_start(weft_p2p *self, weft_batch *batch)
{
    weft_match_add(&self->matcher, batch);
    for (size_t i = 0; i < batch->count; i++)
        start_transfer(self, &batch->transfers[i]);
    weft_match_release(&self->matcher, batch);
}

static bool run_pass(weft_p2p *self, bool polls_net)
{
    weft_fragments *fragments = &self->net.fragments;
    bool moved = weft_shm_p2p_progress(&self->shm);

    if (!fragments->transport)
        return moved;
    moved |= weft_fragments_progress(fragments, polls_net);
    if (fragments->has_completed)
        weft_match_wake_waiters(&self->matcher);
    fragments->has_completed = false;
    return moved;
}

WEFT_SLOW_PATH static bool stop(weft_p2p *self)
{
    if (self->is_stopped)
        return false;
    /* Across hosts, a failure event can overtake the messages that were sent before it. */
    for (int pass = 0; self->has_net_thread && pass < LAST_PASSES && run_pass(self, true); pass++)
        continue;
    weft_net_p2p_close(&self->net);
    if (self->own)
        weft_one_copy_forbid(self->monitor->local.segment, self->monitor->local.rank);
    weft_match_fail_all(&self->matcher, weft_p2p_check(self));
    self->is_stopped = true;
    if (self->matcher.eventcount)
        weft_match_wake_waiters(&self->matcher);
    return true;
}

bool weft_p2p_progress(weft_p2p *self, bool polls_net)
{
    return weft_monitor_is_stopping(self->monitor) ? stop(self) : run_pass(self, polls_net);
}

bool weft_p2p_is_lost(weft_p2p *self, int rank, weft_text *exit_reason)
{
    const weft_local_monitor *local = &self->monitor->local;
    const int local_rank = weft_monitor_local_rank(self->monitor, rank);

    if (local_rank < 0)
        return weft_fragments_is_lost(&self->net.fragments, rank, exit_reason);
    if (!weft_local_monitor_is_gone(local, local_rank))
        return false;
    weft_text_add(exit_reason, "%s", weft_local_monitor_exit_reason(local, local_rank));
    return true;
}

bool weft_p2p_is_closing(const weft_p2p *self, int rank)
{
    const int local_rank = weft_monitor_local_rank(self->monitor, rank);

    return local_rank < 0
               ? weft_fragments_is_closing(&self->net.fragments, rank)
               : self->monitor->local.control->members[local_rank].has_sent_all_envelopes;
}
