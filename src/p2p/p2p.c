#include "p2p/p2p.h"

#include "base/process.h"
#include "p2p/progress.h"

#include <stdlib.h>
#include <sys/eventfd.h>

void weft_p2p_init(weft_p2p *self, weft_monitor *monitor)
{
    *self = (weft_p2p){monitor, PTHREAD_MUTEX_INITIALIZER, .matcher = {monitor}, .wake_fd = -1};
}

weft_status weft_p2p_open_net(weft_p2p *self, weft_transport_context *context, uint64_t token)
{
    weft_process_lock();
    self->wake_fd = weft_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    weft_process_unlock();
    if (self->wake_fd < 0)
        return weft_fail_errno("cannot wait for the network");
    return weft_net_p2p_open(&self->net, &self->matcher, context, token);
}

weft_status weft_p2p_open_shm(weft_p2p *self)
{
    pthread_mutex_lock(&self->lock);
    self->own = weft_local_monitor_own_state(&self->monitor->local);
    self->matcher.eventcount = &self->own->fifo_eventcount;
    const weft_status status = weft_shm_p2p_open(&self->shm, &self->matcher);
    pthread_mutex_unlock(&self->lock);
    return status;
}

void weft_p2p_tune(weft_p2p *self, const weft_kernels *kernels, const weft_tuning *tuning)
{
    pthread_mutex_lock(&self->lock);
    self->shm.tuning = *tuning;
    self->shm.copier = weft_copier_for(kernels, tuning, self->monitor->local.size);
    pthread_mutex_unlock(&self->lock);
}

void weft_p2p_close(weft_p2p *self)
{
    weft_net_p2p_close(&self->net);
    weft_shm_p2p_close(&self->shm);
    for (weft_link *link; (link = weft_list_pop(&self->matcher.unexpected));)
        free(WEFT_ITEM(weft_unexpected, link));
    weft_fd_close(self->wake_fd);
    pthread_mutex_destroy(&self->lock);
}

/* ---- Batches */

static weft_status admit(weft_p2p *self, weft_batch *batch)
{
    const char *name = weft_call_shapes[batch->kind].name;

    WEFT_TRY(weft_p2p_check(self));
    if (self->matcher.transfers + batch->count > WEFT_MAX_TRANSFERS)
        return weft_fail(
            WEFT_ERR_RESOURCE,
            "%s: %zu sends and receives are unfinished, and %zu more pass the limit of %d", name,
            self->matcher.transfers, batch->count, WEFT_MAX_TRANSFERS);
    weft_match_classify(&self->matcher, batch);
    /* Across hosts the threads run already. The net thread serves a lone rank's own FIFO. */
    if (batch->on_done && !self->has_net_thread)
        return weft_in(name, weft_p2p_start_shm_thread(self));
    return WEFT_OK;
}

WEFT_FAST_PATH void weft_p2p_post(weft_p2p *self, weft_batch *batch)
{
    const bool is_asynchronous = batch->on_done != NULL;

    if (batch->channel == WEFT_CHANNEL_USER)
        weft_monitor_note_call(self->monitor, batch->kind, 0);
    pthread_mutex_lock(&self->lock);
    if (batch->on_post)
        batch->on_post(batch);
    const weft_status status = admit(self, batch);
    /* These are read now, since an asynchronous batch may be freed as soon as it starts. */
    const bool has_local = batch->has_local, has_remote = batch->has_remote;
    if (status == WEFT_OK) {
        weft_p2p_start(self, batch);
        weft_p2p_progress(self, has_remote);
    } else {
        weft_batch_reject(batch, status);
    }
    const bool has_unfinished = self->matcher.batches.first != NULL;
    const bool wakes_net = has_remote || !self->has_shm_thread;
    pthread_mutex_unlock(&self->lock);

    if (!has_unfinished)
        return;
    /* One pass may have left work for a thread that is already asleep. */
    weft_match_wake_waiters(&self->matcher);
    if (is_asynchronous && has_local)
        weft_eventcount_notify(&self->own->thread_eventcount);
    if (is_asynchronous && wakes_net)
        weft_p2p_wake(self);
}

weft_status weft_p2p_exchange(weft_p2p *self, weft_batch *batch)
{
    weft_p2p_post(self, batch);
    /* The wait tells the net thread that a caller is polling, so a remote batch never skips it. */
    if (!batch->has_remote && atomic_load(&batch->done))
        return weft_error_raise(&batch->error);
    const weft_status status =
        weft_p2p_wait(&(weft_p2p_waiter){self, batch, .polls_net = batch->has_remote});
    if (status == WEFT_OK)
        return weft_error_raise(&batch->error);

    /* The wait was interrupted. The buffers go back to the caller, so the batch cannot stay. */
    pthread_mutex_lock(&self->lock);
    const weft_error interruption = weft_error_capture(
        atomic_load(&batch->done) ? status : weft_p2p_give_up(self, batch, status));
    weft_p2p_progress(self, false);
    pthread_mutex_unlock(&self->lock);
    return weft_error_raise(&interruption);
}

void weft_p2p_poll(weft_p2p *self)
{
    pthread_mutex_lock(&self->lock);
    const bool has_more = weft_p2p_progress(self, false) && self->matcher.batches.first;
    pthread_mutex_unlock(&self->lock);
    /* The caller may stop polling, and leave the rest to a thread that is already asleep. */
    if (has_more)
        weft_match_wake_waiters(&self->matcher);
}

/* ---- Finalizing */

static bool is_flushed(const weft_p2p_waiter *waiter)
{
    return weft_fragments_find_unflushed(&waiter->p2p->net.fragments) < 0;
}

/* Only the network needs a flush: a message in a FIFO no longer needs its sender. */
static weft_status flush(weft_p2p *self, uint64_t deadline, uint64_t timeout_ms)
{
    const weft_rank_names *names = &self->monitor->names;

    if (!self->monitor->remote)
        return WEFT_OK;
    timeout_ms = deadline == WEFT_NEVER ? timeout_ms : weft_timeout_until(deadline);
    const weft_status status = weft_p2p_wait(&(weft_p2p_waiter){
        self, .is_done = is_flushed, .timeout_ms = timeout_ms, .polls_net = true});

    pthread_mutex_lock(&self->lock);
    const int peer = status == WEFT_OK ? -1 : weft_fragments_find_unflushed(&self->net.fragments);
    self->net.fragments.is_flushing = false;
    pthread_mutex_unlock(&self->lock);
    if (peer < 0 || status == WEFT_ERR_INTERRUPTED)
        return peer < 0 ? WEFT_OK : status;
    return weft_fail(status,
                     "%s timed out after %g s, waiting for %s to take its last messages, which "
                     "may be lost",
                     weft_rank_name(names->job_ranks, names->rank).chars, (double)timeout_ms / 1000,
                     weft_rank_name(names->job_ranks, peer).chars);
}

static bool has_sent_all(const weft_p2p_waiter *waiter)
{
    return !weft_p2p_has_data_in_flight(waiter->p2p);
}

/* A peer that waits for this rank would never receive what this rank waits to send. So this rank
 * tells its peers that it is closing, and breaks the group if one of them waits in a send. */
static void watch_closing(const weft_p2p_waiter *waiter)
{
    weft_p2p *self = waiter->p2p;

    self->own->is_closing = true;
    self->own->has_sent_all_envelopes = weft_shm_p2p_has_sent_all_envelopes(&self->shm);
    WEFT_FOR_EACH (weft_unexpected, message, &self->matcher.unexpected) {
        const weft_envelope *envelope = &message->envelope;
        if (envelope->kind == WEFT_MESSAGE_RTS && envelope->channel != WEFT_CHANNEL_COLLECTIVE) {
            weft_monitor_break(
                self->monitor,
                weft_diagnose_unreceived(self->monitor->names, envelope->sender, envelope->tag));
            return;
        }
    }
}

weft_status weft_p2p_finalize(weft_p2p *self, uint64_t deadline, uint64_t timeout_ms)
{
    weft_remote_monitor *remote = self->monitor->remote;

    /* An exit from a signal handler may have interrupted the lock's holder, so this avoids the
     * lock. */
    if (!remote && atomic_load(&self->matcher.asynchronous_local) == 0)
        return WEFT_OK;
    pthread_mutex_lock(&self->lock);
    const bool has_data = weft_p2p_has_data_in_flight(self);
    pthread_mutex_unlock(&self->lock);

    WEFT_TRY(flush(self, deadline, timeout_ms));
    if (!has_data)
        return WEFT_OK;
    /* After the flush, so that the peers have this rank's envelopes when they hear of this. */
    if (remote)
        weft_remote_monitor_announce_closing(remote);
    WEFT_TRY(weft_p2p_wait(&(weft_p2p_waiter){self, NULL, has_sent_all, watch_closing,
                                              .timeout_ms = weft_timeout_until(deadline),
                                              .polls_net = remote != NULL}));
    WEFT_TRY(weft_monitor_check(self->monitor));
    return flush(self, deadline, timeout_ms);
}
