/* Finalizing, leaving and closing a group across hosts, at its destruction or at exit. */
#include "backend/hosts.h"

#include "backend/shm.h"
#include "base/process.h"
#include "p2p/hier_group.h"

#include <stdlib.h>

/* A peer that is still there and has not confirmed all that it was sent, or else -1. */
static int find_unflushed(weft_net *net)
{
    if (!net->depot.wire)
        return -1;
    if (net->depot.outbox.first) /* a flush covers only what UCX has been given */
        return net->depot.outbox.first->peer;
    if (!net->is_flushing)
        weft_wire_flush(net->depot.wire);
    net->is_flushing = true;
    for (int peer = 0; peer < net->size; peer++)
        if (!weft_wire_is_flushed(net->depot.wire, peer) &&
            !weft_sentinel_fate(net->sentinel, peer))
            return peer;
    return -1;
}

static bool is_flushed(void *net)
{
    return find_unflushed(net) < 0;
}

static weft_status flush(weft_net *net, uint64_t timeout_ms)
{
    const weft_status status =
        weft_net_wait(net, &(weft_net_waiter){is_flushed, NULL, net, timeout_ms});

    pthread_mutex_lock(&net->lock);
    const int peer = status == WEFT_OK ? -1 : find_unflushed(net);
    net->is_flushing = false;
    pthread_mutex_unlock(&net->lock);
    if (peer < 0 || status == WEFT_ERR_INTERRUPTED)
        return peer < 0 ? WEFT_OK : status;
    return weft_fail(status,
                     "%s timed out after %g s, waiting for %s to take its last messages, which "
                     "may be lost",
                     weft_rank_name(net->job_ranks, net->rank).chars, (double)timeout_ms / 1000,
                     weft_rank_name(net->job_ranks, peer).chars);
}

static bool are_sends_done(void *net)
{
    return !weft_batches_have_data(((weft_net *)net)->office.batches);
}

/* A peer that waits for this rank would never receive what this rank waits to send. */
static void watch_sends(void *context)
{
    weft_net *net = context;
    const weft_label *offer = weft_office_find_offer(&net->office);

    if (offer)
        weft_sentinel_break(net->sentinel,
                            weft_blame_unreceived(weft_net_cast(net), offer->sender, offer->tag));
}

weft_status weft_hosts_finalize(void *state, uint64_t deadline, uint64_t timeout_ms)
{
    weft_net *net = state;

    pthread_mutex_lock(&net->lock);
    const bool has_sends = !are_sends_done(net);
    pthread_mutex_unlock(&net->lock);

    timeout_ms = deadline == WEFT_NEVER ? timeout_ms : weft_timeout_until(deadline);
    WEFT_TRY(flush(net, timeout_ms));
    if (!has_sends)
        return WEFT_OK;
    /* After the flush, so that the peers have this rank's offers when they hear of this. */
    weft_shm_set_closing(net->shm);
    weft_sentinel_announce_closing(net->sentinel);
    WEFT_TRY(weft_net_wait(
        net, &(weft_net_waiter){are_sends_done, watch_sends, net, weft_timeout_until(deadline)}));
    WEFT_TRY(weft_sentinel_check(net->sentinel));
    return flush(net, deadline == WEFT_NEVER ? timeout_ms : weft_timeout_until(deadline));
}

/* With a collective under way, the others could not know how much of it this rank has done. */
void weft_hosts_break_if_running(weft_net *net)
{
    const uint64_t running = atomic_load(&net->running);

    if (running == 0)
        return;
    const weft_text call =
        weft_name_call(&(weft_call){.kind = running & 0xff, .sequence = running >> 8});
    const weft_text self = weft_rank_name(net->job_ranks, net->rank);
    weft_describe("%s %s during %s", self.chars, WEFT_DESTROYED, call.chars);
    weft_blame_self(weft_sentinel_node(net->sentinel), WEFT_ERR_PEER_LOST);
    weft_sentinel_break(net->sentinel, WEFT_ERR_PEER_LOST);
}

void weft_hosts_leave(void *state)
{
    weft_net *net = state;
    weft_error kept;

    if (!net->sentinel || atomic_exchange(&net->is_left, true))
        return;
    weft_error_keep(&kept, WEFT_ERR_SYSTEM); /* destroying a group leaves the last error alone */
    /* Before, so that no wait ends for a lesser reason; after, for one that began meanwhile. */
    weft_hosts_break_if_running(net);
    atomic_store(&net->leaving, true);
    weft_hosts_break_if_running(net);
    if (net->shm)
        weft_backend_shm.leave(net->shm);
    pthread_mutex_lock(&net->lock);
    weft_net_advance(net);
    pthread_mutex_unlock(&net->lock);
    weft_porter_stop(net);
    weft_error_raise(&kept);
}

/* ---- Groups that are never destroyed. No thread may be inside UCX when its destructors run. */

static pthread_mutex_t roll_lock = PTHREAD_MUTEX_INITIALIZER;
static weft_net *roll;
static _Atomic unsigned roll_generation;

static void leave_all(int exit_status)
{
    (void)exit_status;
    if (roll_generation != weft_process_generation())
        return;
    pthread_mutex_lock(&roll_lock);
    for (weft_net *net = roll; net; net = net->next)
        weft_hosts_leave(net);
    pthread_mutex_unlock(&roll_lock);
}

/* A forked child gets here only if its parent's roll was empty: otherwise UCX does not open. */
void weft_hosts_enrol(weft_net *net)
{
    weft_process_at_exit(WEFT_EXIT_LEAVE, leave_all);
    pthread_mutex_lock(&roll_lock);
    roll_generation = weft_process_generation();
    net->next = roll;
    net->is_enrolled = true;
    roll = net;
    pthread_mutex_unlock(&roll_lock);
}

static void strike_off(const weft_net *net)
{
    weft_net **link = &roll;

    pthread_mutex_lock(&roll_lock);
    while (*link != net)
        link = &(*link)->next;
    *link = net->next;
    pthread_mutex_unlock(&roll_lock);
}

void weft_hosts_close(void *state)
{
    weft_net *net = state;

    if (net->is_enrolled)
        strike_off(net);
    weft_depot_shut(&net->depot);
    if (net->sentinel)
        weft_sentinel_stop(net->sentinel);
    if (net->shm)
        weft_backend_shm.close(net->shm);
    weft_office_close(&net->office);
    weft_fd_close(net->wake);
    pthread_mutex_destroy(&net->lock);
    free(net->turn.records);
    free(net->turn.workshop);
    free(net);
}
