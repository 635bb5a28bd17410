/* Who advances the depot. A waiting caller does so itself for a while, and then sleeps on the bell.
 * Only the porter sleeps on the wire, so that no thread misses what another has taken from it. */
#include "coll/hier/hier_group.h"

#include "backend/shm.h"
#include "base/process.h"

#include <sys/eventfd.h>

enum {
    /* While callers come and go, the porter keeps off the wire, or each message would wake it. */
    NAP_MS = 5,
    WATCH_MS = 50,
    IDLE_MS = 1000,
    LAST_ROUNDS = 16,
};

/* A peer takes this long over one parcel, and waking from a sleep would add much to that. */
#define PATIENCE_NS WEFT_MILLISECOND

weft_status weft_net_check(const weft_hier_group *hier)
{
    WEFT_TRY(weft_remote_monitor_check(hier->monitor));
    if (atomic_load(&hier->leaving))
        return weft_fail(WEFT_ERR_ABORTED,
                         "the group was destroyed before a send or receive ended");
    return WEFT_OK;
}

static void shut_down(weft_hier_group *hier)
{
    /* What has arrived before the news still counts. */
    for (int round = 0; round < LAST_ROUNDS && weft_depot_advance(&hier->depot); round++)
        continue;
    weft_depot_shut(&hier->depot);
    weft_office_fail_all(&hier->office, weft_net_check(hier));
}

bool weft_net_advance(weft_hier_group *hier)
{
    bool moved = hier->depot.transport != NULL;

    if (moved && (weft_remote_monitor_is_broken(hier->monitor) || atomic_load(&hier->leaving)))
        shut_down(hier);
    else
        moved = weft_depot_advance(&hier->depot);
    if (hier->depot.has_ended || (moved && !hier->depot.transport))
        weft_eventcount_notify(&hier->eventcount);
    hier->depot.has_ended = false;
    return moved;
}

weft_status weft_net_settle(weft_hier_group *hier, weft_status status)
{
    weft_error outcome;

    if (status == WEFT_OK)
        return WEFT_OK;
    weft_error_keep(&outcome, status);
    /* A neighbour's cause comes through shared memory sooner than by its line. */
    const weft_status local = weft_backend_shm.check(hier->shm);
    if (local != WEFT_OK)
        weft_remote_monitor_break(hier->monitor, local);
    pthread_mutex_lock(&hier->lock);
    weft_net_advance(hier);
    pthread_mutex_unlock(&hier->lock);
    return weft_error_raise(&outcome);
}

weft_status weft_net_fail(weft_hier_group *hier, weft_status status)
{
    weft_depot_fail(&hier->depot, status);
    return weft_remote_monitor_check(hier->monitor);
}

void weft_net_wake(weft_hier_group *hier)
{
    eventfd_write(hier->wake, 1);
    weft_eventcount_notify(&hier->eventcount);
}

/* A thread in weft_net_wait. */
typedef struct caller {
    weft_hier_group *hier;
    const weft_net_waiter *waiter;
    bool is_patient;
    uint64_t awake_until; /* 0: count from the next idle poll */
} caller;

static weft_poll poll_caller(void *context)
{
    caller *self = context;
    weft_hier_group *hier = self->hier;

    pthread_mutex_lock(&hier->lock);
    const bool moved = !self->waiter->is_done(self->waiter->context) && weft_net_advance(hier);
    const bool done = self->waiter->is_done(self->waiter->context) || !hier->depot.transport;
    atomic_store_explicit(&hier->visits,
                          atomic_load_explicit(&hier->visits, memory_order_relaxed) + 1,
                          memory_order_relaxed);
    pthread_mutex_unlock(&hier->lock);

    if (done)
        return WEFT_POLL_DONE;
    if (moved || self->awake_until == 0)
        self->awake_until = self->is_patient ? weft_now() + PATIENCE_NS : 1;
    if (moved || weft_now() < self->awake_until)
        return WEFT_POLL_PROGRESS;
    /* A waiter counts as a sleeper from before its last poll. */
    if (atomic_load(&hier->eventcount.sleepers) > 0 && atomic_exchange(&hier->is_napping, false))
        eventfd_write(hier->wake, 1);
    return WEFT_POLL_IDLE;
}

static weft_status watch_caller(void *context)
{
    const caller *self = context;

    pthread_mutex_lock(&self->hier->lock);
    if (self->waiter->watch && self->hier->depot.transport)
        self->waiter->watch(self->waiter->context);
    pthread_mutex_unlock(&self->hier->lock);
    return WEFT_OK;
}

weft_status weft_net_wait(weft_hier_group *hier, const weft_net_waiter *waiter)
{
    /* weft's own threads share their core with the caller's computing. */
    caller self = {hier, waiter, !hier->is_crowded && !weft_wait_is_background()};

    return weft_wait(&(weft_waiter){.poll = poll_caller,
                                    .watch = watch_caller,
                                    .context = &self,
                                    .eventcount = &hier->eventcount,
                                    .timeout_ms = waiter->timeout_ms,
                                    .for_peer = true});
}

static bool is_needed(const weft_hier_group *hier)
{
    return atomic_load(&hier->eventcount.sleepers) > 0 ||
           atomic_load(&hier->office.asynchronous) > 0;
}

static void rest(const weft_hier_group *hier, int transport, int timeout_ms)
{
    struct pollfd fds[] = {{hier->wake, POLLIN, 0}, {transport, POLLIN, 0}};
    eventfd_t count;

    if (poll(fds, WEFT_COUNT_OF(fds), timeout_ms) > 0 && fds[0].revents)
        eventfd_read(hier->wake, &count);
}

static void attend(weft_hier_group *hier, uint64_t *next_watch)
{
    pthread_mutex_lock(&hier->lock);
    if (hier->office.batches && weft_now() >= *next_watch) {
        weft_net_watch_batches(hier);
        *next_watch = weft_after(weft_now(), WATCH_MS);
    }
    const bool moved = weft_net_advance(hier);
    if (moved && hier->is_flushing) /* a flush ends no parcel */
        weft_eventcount_notify(&hier->eventcount);
    weft_transport *transport = hier->depot.transport;
    const bool rests = !moved && (!transport || weft_network->arm(transport));
    const int descriptor = transport ? weft_network->event_fd(transport) : -1;
    const bool has_work = hier->office.batches || hier->depot.outbox.first;
    pthread_mutex_unlock(&hier->lock);

    if (rests)
        rest(hier, descriptor, has_work ? WATCH_MS : IDLE_MS);
}

static void *run_porter(void *context)
{
    weft_hier_group *hier = context;
    uint64_t seen = 0, next_watch = 0;

    weft_wait_set_background();
    while (!atomic_load(&hier->is_dismissed)) {
        const uint64_t visits = atomic_load_explicit(&hier->visits, memory_order_relaxed);

        atomic_store(&hier->is_napping, visits != seen);
        const bool naps = visits != seen && !is_needed(hier);
        if (naps)
            rest(hier, -1, NAP_MS);
        atomic_store(&hier->is_napping, false);
        if (!naps)
            attend(hier, &next_watch);
        seen = visits;
    }
    return NULL;
}

weft_status weft_porter_start(weft_hier_group *hier)
{
    WEFT_TRY(weft_thread_start(&hier->porter, "weft-porter", run_porter, hier));
    hier->has_porter = true;
    return WEFT_OK;
}

void weft_porter_stop(weft_hier_group *hier)
{
    if (!hier->has_porter)
        return;
    atomic_store(&hier->is_dismissed, true);
    eventfd_write(hier->wake, 1);
    pthread_join(hier->porter, NULL);
}
