#include "p2p/progress.h"

#include "base/process.h"
#include "call/diagnostics.h"

typedef struct completion {
    weft_courier *courier;
    weft_batch *batch; /* NULL: all of them */
} completion;

static weft_eventcount *fifo_eventcount(const weft_courier *courier)
{
    return &courier->monitor->control->members[courier->monitor->rank].fifo_eventcount;
}

static weft_status check_usable(const weft_local_monitor *monitor)
{
    WEFT_TRY(weft_local_monitor_check(monitor));
    if (atomic_load(&monitor->leaving))
        return weft_fail(WEFT_ERR_ABORTED,
                         "the group was destroyed before a send or receive ended");
    return WEFT_OK;
}

/* The functions from here to `watch` need the lock. */
static bool advance(weft_courier *courier)
{
    if (!courier->box.batches)
        return false;
    if (!weft_local_monitor_is_stopping(courier->monitor))
        return weft_mailbox_advance(&courier->box);
    weft_mailbox_fail_all(&courier->box, check_usable(courier->monitor));
    return false;
}

static bool is_awaited(const void *context, int rank)
{
    const completion *self = context;
    return weft_batch_awaits(self->batch, rank, self->courier->monitor->rank);
}

static weft_status give_up(weft_courier *courier, weft_batch *batch, weft_status status)
{
    const weft_text during = weft_name_transfer(weft_batch_first_unfinished(batch));
    return weft_local_monitor_give_up(courier->monitor, status, during.chars, batch->timeout_ms,
                                      is_awaited, &(completion){courier, batch});
}

/* Asks about each rank once: 1 for yes, -1 for no. */
typedef struct census {
    const weft_local_monitor *monitor;
    signed char gone[WEFT_MAX_RANKS], closing[WEFT_MAX_RANKS];
} census;

static bool is_lost(void *context, int rank)
{
    census *self = context;

    if (self->gone[rank] == 0)
        self->gone[rank] = weft_local_monitor_is_gone(self->monitor, rank) ? 1 : -1;
    return self->gone[rank] > 0;
}

static bool is_closing(void *context, int rank)
{
    census *self = context;

    if (self->closing[rank] == 0)
        self->closing[rank] = self->monitor->control->members[rank].has_announced_all ? 1 : -1;
    return self->closing[rank] > 0;
}

static void watch_peers(weft_courier *courier)
{
    weft_local_monitor *monitor = courier->monitor;
    const weft_losses losses = {monitor->rank, monitor->size, is_lost, is_closing,
                                &(census){monitor}};
    int lost;

    /* What a dead rank left in its queue still counts, so look again after its death is seen. */
    for (weft_transfer *orphan;
         (orphan = weft_batches_find_orphan(courier->box.batches, &losses, &lost));) {
        if (!advance(courier) && !weft_local_monitor_is_stopping(monitor))
            weft_mailbox_cancel(&courier->box, orphan,
                                weft_diagnose_loss(weft_local_monitor_names(monitor), lost,
                                                   weft_local_monitor_exit_reason(monitor, lost),
                                                   weft_name_transfer(orphan).chars));
    }
    while (weft_batches_find_unreachable(courier->box.batches, &losses, &lost) && advance(courier))
        continue;
    const weft_transfer *transfer =
        weft_batches_find_unreachable(courier->box.batches, &losses, &lost);
    if (transfer) {
        const weft_text during = weft_name_transfer(transfer);
        weft_local_monitor_lose(monitor, lost, during.chars);
    }
}

static void watch_deadlines(weft_courier *courier)
{
    weft_batch *late = weft_batches_find_late(
        courier->box.batches, atomic_exchange(&courier->monitor->has_called, false));
    if (late)
        give_up(courier, late, WEFT_ERR_TIMEOUT);
}

/* A failure only breaks the group here. Advancing then ends the batches, and with them the wait. */
static weft_status watch(void *context)
{
    weft_courier *courier = ((completion *)context)->courier;

    pthread_mutex_lock(&courier->lock);
    watch_peers(courier);
    /* A part's transfers serve its whole's, whose waits are the ones to publish. */
    if (!courier->monitor->hier_parent)
        weft_batches_publish_wait(courier->box.batches, courier->monitor->node);
    watch_deadlines(courier);
    advance(courier);
    pthread_mutex_unlock(&courier->lock);
    return WEFT_OK;
}

static weft_poll poll_errand(void *context)
{
    const completion *self = context;
    weft_courier *courier = self->courier;

    pthread_mutex_lock(&courier->lock);
    const bool moved = advance(courier);
    const bool done = self->batch ? atomic_load(&self->batch->done) : !courier->box.batches;
    if (done && !self->batch)
        atomic_store(&courier->wanted, false);
    pthread_mutex_unlock(&courier->lock);
    return done ? WEFT_POLL_DONE : moved ? WEFT_POLL_PROGRESS : WEFT_POLL_IDLE;
}

static weft_status run_errand(weft_courier *courier, weft_batch *batch)
{
    return weft_wait(&(weft_waiter){.poll = poll_errand,
                                    .watch = watch,
                                    .context = &(completion){courier, batch},
                                    .eventcount = fifo_eventcount(courier),
                                    .for_peer = true});
}

static weft_poll poll_wanted(void *context)
{
    weft_courier *courier = context;
    const bool awake = atomic_load(&courier->wanted) || atomic_load(&courier->monitor->leaving);
    return awake ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static void *run_thread(void *context)
{
    weft_courier *courier = context;

    weft_wait_set_background();
    while (!atomic_load(&courier->monitor->leaving)) {
        run_errand(courier, NULL);
        weft_wait(
            &(weft_waiter){.poll = poll_wanted, .context = courier, .eventcount = &courier->wake});
    }
    return NULL;
}

static weft_status admit(weft_courier *courier, const weft_batch *batch)
{
    const char *name = weft_call_shapes[batch->kind].name;

    WEFT_TRY(check_usable(courier->monitor));
    WEFT_TRY(weft_batch_check_room(batch, courier->box.transfers));
    if (batch->on_done && !courier->started) {
        WEFT_TRY(weft_in(name,
                         weft_thread_start(&courier->thread, "weft-courier", run_thread, courier)));
        courier->started = true;
    }
    return WEFT_OK;
}

void weft_courier_post(weft_courier *courier, weft_batch *batch)
{
    const bool asynchronous = batch->on_done != NULL;

    pthread_mutex_lock(&courier->lock);
    const weft_status status = admit(courier, batch);
    if (status != WEFT_OK) {
        weft_error_keep(&batch->error, status);
        weft_batch_end(batch);
    } else {
        if (batch->channel == WEFT_CHANNEL_USER)
            weft_local_monitor_note_call(courier->monitor, batch->kind, 0);
        weft_mailbox_post(&courier->box, batch);
        advance(courier);
    }
    const bool unfinished = courier->box.batches != NULL;
    if (unfinished && asynchronous)
        atomic_store(&courier->wanted, true);
    pthread_mutex_unlock(&courier->lock);

    /* One advance may have left work for a thread that is already asleep. */
    if (unfinished)
        weft_eventcount_notify(fifo_eventcount(courier));
    if (unfinished && asynchronous)
        weft_eventcount_notify(&courier->wake);
}

weft_status weft_courier_exchange(weft_courier *courier, weft_batch *batch, void (*started)(void *),
                                  void *context)
{
    weft_courier_post(courier, batch);
    started(context);
    if (atomic_load(&batch->done))
        return weft_error_raise(&batch->error);

    const weft_status status = run_errand(courier, batch);
    if (status != WEFT_OK) {
        /* Interrupted. The buffers go back to the caller, so the batch cannot stay. */
        weft_error interruption;
        pthread_mutex_lock(&courier->lock);
        weft_error_keep(&interruption,
                        atomic_load(&batch->done) ? status : give_up(courier, batch, status));
        advance(courier);
        pthread_mutex_unlock(&courier->lock);
        return weft_error_raise(&interruption);
    }
    return weft_error_raise(&batch->error);
}

static weft_poll poll_sends(void *context)
{
    weft_courier *courier = ((completion *)context)->courier;

    pthread_mutex_lock(&courier->lock);
    const bool moved = advance(courier), done = !weft_batches_have_data(courier->box.batches);
    pthread_mutex_unlock(&courier->lock);
    return moved ? WEFT_POLL_PROGRESS : done ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* A peer that waits for this rank would never receive what this rank waits to send. */
static weft_status watch_sends(void *context)
{
    weft_courier *courier = ((completion *)context)->courier;
    weft_local_monitor *monitor = courier->monitor;
    weft_rank_state *self = &monitor->control->members[monitor->rank];
    int sender, tag;

    pthread_mutex_lock(&courier->lock);
    self->is_closing = true;
    self->has_announced_all = weft_mailbox_has_announced_all(&courier->box);
    if (weft_mailbox_find_offer(&courier->box, &sender, &tag))
        weft_local_monitor_break(
            monitor, weft_diagnose_unreceived(weft_local_monitor_names(monitor), sender, tag));
    pthread_mutex_unlock(&courier->lock);
    return WEFT_OK;
}

weft_status weft_courier_finalize(weft_courier *courier, uint64_t deadline)
{
    completion all = {courier, NULL};

    /* Without the lock, which an exit from a signal handler may have interrupted. */
    if (!atomic_load(&courier->wanted) || poll_sends(&all) == WEFT_POLL_DONE)
        return WEFT_OK;
    WEFT_TRY(weft_wait(&(weft_waiter){.poll = poll_sends,
                                      .watch = watch_sends,
                                      .context = &all,
                                      .timeout_ms = weft_timeout_until(deadline)}));
    return weft_local_monitor_check(courier->monitor);
}

weft_status weft_courier_open(weft_courier *courier, weft_local_monitor *monitor)
{
    *courier = (weft_courier){.monitor = monitor, .lock = PTHREAD_MUTEX_INITIALIZER};
    return weft_mailbox_open(&courier->box, monitor);
}

void weft_courier_stop(weft_courier *courier)
{
    pthread_mutex_lock(&courier->lock);
    advance(courier);
    const bool started = courier->started;
    pthread_mutex_unlock(&courier->lock);

    weft_eventcount_notify(&courier->wake);
    weft_eventcount_notify(fifo_eventcount(courier));
    if (started)
        pthread_join(courier->thread, NULL);
}

void weft_courier_close(weft_courier *courier)
{
    weft_mailbox_close(&courier->box);
    pthread_mutex_destroy(&courier->lock);
}
