#include "p2p/wait.h"

#include "base/process.h"
#include "p2p/progress.h"

#include <sys/eventfd.h>

enum {
    /* While callers poll the transport, the net thread does not arm it, and sleeps this long
     * instead. Otherwise every message would wake that thread. */
    BACKOFF_MS = 5,
    WATCH_MS = 50,
    IDLE_MS = 1000,
};

/* A caller polls the network this long after its last progress. A peer needs that much for one
 * fragment, and waking from a sleep would add to it. */
#define NET_POLL_NS WEFT_MILLISECOND

static bool is_done(const weft_p2p_waiter *self)
{
    return self->batch ? atomic_load(&self->batch->done)
                       : self->p2p->is_stopped || self->is_done(self);
}

/* Decides whether a caller keeps polling the network, or leaves that to the net thread. */
static bool stays_awake(weft_p2p_waiter *self, bool moved)
{
    weft_p2p *p2p = self->p2p;

    /* weft's own threads share their cores with the caller's computing, and so never stay. */
    if (moved || self->awake_until == 0)
        self->awake_until =
            p2p->is_oversubscribed || weft_wait_is_background() ? 1 : weft_now() + NET_POLL_NS;
    if (moved || weft_now() < self->awake_until)
        return true;
    /* A waiter counts as a sleeper from before its last poll. */
    if (atomic_load(&p2p->matcher.eventcount->sleepers) > 0 &&
        atomic_exchange(&p2p->is_backing_off, false))
        eventfd_write(p2p->wake_fd, 1);
    return false;
}

WEFT_FAST_PATH static weft_poll poll_waiter(void *context)
{
    weft_p2p_waiter *self = context;
    weft_p2p *p2p = self->p2p;

    pthread_mutex_lock(&p2p->lock);
    const bool moved = !is_done(self) && weft_p2p_progress(p2p, self->polls_net);
    const bool done = is_done(self);
    if (self->polls_net)
        atomic_fetch_add_explicit(&p2p->caller_polls, 1, memory_order_relaxed);
    pthread_mutex_unlock(&p2p->lock);

    if (done)
        return WEFT_POLL_DONE;
    return (self->polls_net ? stays_awake(self, moved) : moved) ? WEFT_POLL_PROGRESS
                                                                : WEFT_POLL_IDLE;
}

static weft_status watch_waiter(void *context)
{
    weft_p2p_waiter *self = context;

    self->blocks_main_thread = self->batch && weft_main_thread_block(self->batch);
    pthread_mutex_lock(&self->p2p->lock);
    if (!self->watch)
        weft_p2p_watch(self->p2p);
    else if (!self->p2p->is_stopped)
        self->watch(self);
    pthread_mutex_unlock(&self->p2p->lock);
    return WEFT_OK;
}

weft_status weft_p2p_wait(weft_p2p_waiter *waiter)
{
    const weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_waiter,
                                 .watch = watch_waiter,
                                 .context = waiter,
                                 .eventcount = waiter->p2p->matcher.eventcount,
                                 .timeout_ms = waiter->timeout_ms,
                                 .for_peer = true});

    if (waiter->blocks_main_thread)
        weft_main_thread_unblock();
    return status;
}

/* ---- The shm progress thread */

static bool is_shm_idle(const weft_p2p_waiter *waiter)
{
    return atomic_load(&waiter->p2p->matcher.asynchronous_local) == 0 &&
           !atomic_load(&waiter->p2p->own->needs_drain);
}

static weft_poll poll_for_work(void *waiter)
{
    return is_shm_idle(waiter) && !((weft_p2p_waiter *)waiter)->p2p->is_stopped ? WEFT_POLL_IDLE
                                                                                : WEFT_POLL_DONE;
}

static void *run_shm_thread(void *context)
{
    weft_p2p *self = context;
    weft_p2p_waiter waiter = {self, .is_done = is_shm_idle};

    weft_wait_set_background();
    while (!self->is_stopped) {
        weft_p2p_wait(&waiter);
        weft_wait(&(weft_waiter){.poll = poll_for_work,
                                 .context = &waiter,
                                 .eventcount = &self->own->thread_eventcount});
    }
    return NULL;
}

weft_status weft_p2p_start_shm_thread(weft_p2p *self)
{
    if (!self->has_shm_thread)
        WEFT_TRY(weft_thread_start(&self->shm_thread, "weft-shm", run_shm_thread, self));
    self->has_shm_thread = true;
    return WEFT_OK;
}

/* ---- The net progress thread. Only it sleeps on the transport's descriptor, so that no sleeper
 * misses an event which another thread has consumed. */

static void sleep_on(const weft_p2p *self, int event_fd, int timeout_ms)
{
    struct pollfd fds[] = {{self->wake_fd, POLLIN, 0}, {event_fd, POLLIN, 0}};
    eventfd_t count;

    if (poll(fds, WEFT_COUNT_OF(fds), timeout_ms) > 0 && fds[0].revents)
        eventfd_read(self->wake_fd, &count);
}

static void progress_or_sleep(weft_p2p *self, uint64_t *next_watch)
{
    pthread_mutex_lock(&self->lock);
    if (self->matcher.batches.first && weft_now() >= *next_watch) {
        weft_p2p_watch(self);
        *next_watch = weft_after(weft_now(), WATCH_MS);
    }
    const bool moved = weft_p2p_progress(self, true);
    weft_transport *transport = self->net.fragments.transport;
    const int event_fd = !moved && transport ? transport->ops->arm(transport) : -1;
    const bool has_work = self->matcher.batches.first || self->net.fragments.send_queue.first;
    pthread_mutex_unlock(&self->lock);

    if (event_fd >= 0)
        sleep_on(self, event_fd, has_work ? WATCH_MS : IDLE_MS);
}

static bool is_net_thread_needed(const weft_p2p *self)
{
    return atomic_load(&self->matcher.eventcount->sleepers) > 0 ||
           atomic_load(&self->matcher.asynchronous_remote) > 0;
}

static void *run_net_thread(void *context)
{
    weft_p2p *self = context;
    uint64_t seen = 0, next_watch = 0;

    weft_wait_set_background();
    while (!self->is_stopped) {
        const uint64_t polls = atomic_load_explicit(&self->caller_polls, memory_order_relaxed);

        atomic_store(&self->is_backing_off, polls != seen);
        const bool backs_off = polls != seen && !is_net_thread_needed(self);
        if (backs_off)
            sleep_on(self, -1, BACKOFF_MS);
        atomic_store(&self->is_backing_off, false);
        if (!backs_off)
            progress_or_sleep(self, &next_watch);
        seen = polls;
    }
    return NULL;
}

/* The shm thread starts at once, since a local peer may ask it to drain a FIFO at any time. */
weft_status weft_p2p_start_threads(weft_p2p *self)
{
    pthread_mutex_lock(&self->lock);
    weft_status status = weft_thread_start(&self->net_thread, "weft-net", run_net_thread, self);
    self->has_net_thread = status == WEFT_OK;
    if (status == WEFT_OK && self->monitor->local.size > 1)
        status = weft_p2p_start_shm_thread(self);
    pthread_mutex_unlock(&self->lock);
    return status;
}

void weft_p2p_wake(const weft_p2p *self)
{
    eventfd_write(self->wake_fd, 1);
    weft_eventcount_notify(self->matcher.eventcount);
}

void weft_p2p_stop(weft_p2p *self)
{
    pthread_mutex_lock(&self->lock);
    weft_p2p_progress(self, true);
    const bool joins_shm = self->has_shm_thread, joins_net = self->has_net_thread;
    self->has_shm_thread = self->has_net_thread = false;
    pthread_mutex_unlock(&self->lock);

    if (joins_shm) {
        weft_eventcount_notify(&self->own->thread_eventcount);
        pthread_join(self->shm_thread, NULL);
    }
    if (joins_net) {
        weft_p2p_wake(self);
        pthread_join(self->net_thread, NULL);
    }
}
