/* Who advances the depot. A waiting caller does so itself for a while, and then sleeps on the bell.
 * Only the porter sleeps on the wire, so that no thread misses what another has taken from it. */
#include "p2p/hier_group.h"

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

weft_status weft_net_check(const weft_net *net)
{
    WEFT_TRY(weft_sentinel_check(net->sentinel));
    if (atomic_load(&net->leaving))
        return weft_fail(WEFT_ERR_ABORTED,
                         "the group was destroyed before a send or receive ended");
    return WEFT_OK;
}

static void shut_down(weft_net *net)
{
    /* What has arrived before the news still counts. */
    for (int round = 0; round < LAST_ROUNDS && weft_depot_advance(&net->depot); round++)
        continue;
    weft_depot_shut(&net->depot);
    weft_office_fail_all(&net->office, weft_net_check(net));
}

bool weft_net_advance(weft_net *net)
{
    bool moved = net->depot.wire != NULL;

    if (moved && (weft_sentinel_is_broken(net->sentinel) || atomic_load(&net->leaving)))
        shut_down(net);
    else
        moved = weft_depot_advance(&net->depot);
    if (net->depot.has_ended || (moved && !net->depot.wire))
        weft_bell_ring(&net->bell);
    net->depot.has_ended = false;
    return moved;
}

weft_status weft_net_settle(weft_net *net, weft_status status)
{
    weft_error outcome;

    if (status == WEFT_OK)
        return WEFT_OK;
    weft_error_keep(&outcome, status);
    /* A neighbour's cause comes through shared memory sooner than by its line. */
    const weft_status local = weft_backend_shm.check(net->shm);
    if (local != WEFT_OK)
        weft_sentinel_break(net->sentinel, local);
    pthread_mutex_lock(&net->lock);
    weft_net_advance(net);
    pthread_mutex_unlock(&net->lock);
    return weft_error_raise(&outcome);
}

weft_status weft_net_fail(weft_net *net, weft_status status)
{
    weft_depot_fail(&net->depot, status);
    return weft_sentinel_check(net->sentinel);
}

void weft_net_wake(weft_net *net)
{
    eventfd_write(net->wake, 1);
    weft_bell_ring(&net->bell);
}

/* A thread in weft_net_wait. */
typedef struct caller {
    weft_net *net;
    const weft_net_waiter *waiter;
    bool is_patient;
    uint64_t awake_until; /* 0: count from the next idle poll */
} caller;

static weft_poll poll_caller(void *context)
{
    caller *self = context;
    weft_net *net = self->net;

    pthread_mutex_lock(&net->lock);
    const bool moved = !self->waiter->is_done(self->waiter->context) && weft_net_advance(net);
    const bool done = self->waiter->is_done(self->waiter->context) || !net->depot.wire;
    atomic_store_explicit(&net->visits,
                          atomic_load_explicit(&net->visits, memory_order_relaxed) + 1,
                          memory_order_relaxed);
    pthread_mutex_unlock(&net->lock);

    if (done)
        return WEFT_POLL_DONE;
    if (moved || self->awake_until == 0)
        self->awake_until = self->is_patient ? weft_now() + PATIENCE_NS : 1;
    if (moved || weft_now() < self->awake_until)
        return WEFT_POLL_PROGRESS;
    /* A waiter counts as a sleeper from before its last poll. */
    if (atomic_load(&net->bell.sleepers) > 0 && atomic_exchange(&net->is_napping, false))
        eventfd_write(net->wake, 1);
    return WEFT_POLL_IDLE;
}

static weft_status watch_caller(void *context)
{
    const caller *self = context;

    pthread_mutex_lock(&self->net->lock);
    if (self->waiter->watch && self->net->depot.wire)
        self->waiter->watch(self->waiter->context);
    pthread_mutex_unlock(&self->net->lock);
    return WEFT_OK;
}

weft_status weft_net_wait(weft_net *net, const weft_net_waiter *waiter)
{
    /* weft's own threads share their core with the caller's computing. */
    caller self = {net, waiter, !net->is_crowded && !weft_wait_is_background()};

    return weft_wait(&(weft_waiter){.poll = poll_caller,
                                    .watch = watch_caller,
                                    .context = &self,
                                    .bell = &net->bell,
                                    .timeout_ms = waiter->timeout_ms,
                                    .for_peer = true});
}

static bool is_needed(const weft_net *net)
{
    return atomic_load(&net->bell.sleepers) > 0 || atomic_load(&net->office.asynchronous) > 0;
}

static void rest(const weft_net *net, int wire, int timeout_ms)
{
    struct pollfd fds[] = {{net->wake, POLLIN, 0}, {wire, POLLIN, 0}};
    eventfd_t count;

    if (poll(fds, WEFT_COUNT_OF(fds), timeout_ms) > 0 && fds[0].revents)
        eventfd_read(net->wake, &count);
}

static void attend(weft_net *net, uint64_t *next_watch)
{
    pthread_mutex_lock(&net->lock);
    if (net->office.batches && weft_now() >= *next_watch) {
        weft_net_watch_batches(net);
        *next_watch = weft_after(weft_now(), WATCH_MS);
    }
    const bool moved = weft_net_advance(net);
    if (moved && net->is_flushing) /* a flush ends no parcel */
        weft_bell_ring(&net->bell);
    weft_wire *wire = net->depot.wire;
    const bool rests = !moved && (!wire || weft_wire_arm(wire));
    const int descriptor = wire ? weft_wire_descriptor(wire) : -1;
    const bool has_work = net->office.batches || net->depot.outbox.first;
    pthread_mutex_unlock(&net->lock);

    if (rests)
        rest(net, descriptor, has_work ? WATCH_MS : IDLE_MS);
}

static void *run_porter(void *context)
{
    weft_net *net = context;
    uint64_t seen = 0, next_watch = 0;

    weft_wait_set_background();
    while (!atomic_load(&net->is_dismissed)) {
        const uint64_t visits = atomic_load_explicit(&net->visits, memory_order_relaxed);

        atomic_store(&net->is_napping, visits != seen);
        const bool naps = visits != seen && !is_needed(net);
        if (naps)
            rest(net, -1, NAP_MS);
        atomic_store(&net->is_napping, false);
        if (!naps)
            attend(net, &next_watch);
        seen = visits;
    }
    return NULL;
}

weft_status weft_porter_start(weft_net *net)
{
    WEFT_TRY(weft_thread_start(&net->porter, "weft-porter", run_porter, net));
    net->has_porter = true;
    return WEFT_OK;
}

void weft_porter_stop(weft_net *net)
{
    if (!net->has_porter)
        return;
    atomic_store(&net->is_dismissed, true);
    eventfd_write(net->wake, 1);
    pthread_join(net->porter, NULL);
}
