/* Finalizing, leaving and closing a group across hosts, at its destruction or at exit. */
#include "backend/hosts.h"

#include "backend/shm.h"
#include "base/process.h"
#include "coll/hier/hier_group.h"

#include <stdlib.h>

/* A peer that is still there and has not confirmed all that it was sent, or else -1. */
static int find_unflushed(weft_hier_group *hier)
{
    if (!hier->depot.transport)
        return -1;
    if (hier->depot.outbox.first) /* a flush covers only what UCX has been given */
        return hier->depot.outbox.first->peer;
    if (!hier->is_flushing)
        weft_network->flush(hier->depot.transport);
    hier->is_flushing = true;
    for (int peer = 0; peer < hier->size; peer++)
        if (!weft_network->is_flushed(hier->depot.transport, peer) &&
            !weft_remote_monitor_exit_reason(hier->monitor, peer))
            return peer;
    return -1;
}

static bool is_flushed(void *hier)
{
    return find_unflushed(hier) < 0;
}

static weft_status flush(weft_hier_group *hier, uint64_t timeout_ms)
{
    const weft_status status =
        weft_net_wait(hier, &(weft_net_waiter){is_flushed, NULL, hier, timeout_ms});

    pthread_mutex_lock(&hier->lock);
    const int peer = status == WEFT_OK ? -1 : find_unflushed(hier);
    hier->is_flushing = false;
    pthread_mutex_unlock(&hier->lock);
    if (peer < 0 || status == WEFT_ERR_INTERRUPTED)
        return peer < 0 ? WEFT_OK : status;
    return weft_fail(status,
                     "%s timed out after %g s, waiting for %s to take its last messages, which "
                     "may be lost",
                     weft_rank_name(hier->job_ranks, hier->rank).chars, (double)timeout_ms / 1000,
                     weft_rank_name(hier->job_ranks, peer).chars);
}

static bool are_sends_done(void *hier)
{
    return !weft_batches_have_data(((weft_hier_group *)hier)->office.batches);
}

/* A peer that waits for this rank would never receive what this rank waits to send. */
static void watch_sends(void *context)
{
    weft_hier_group *hier = context;
    const weft_fragment_header *offer = weft_office_find_offer(&hier->office);

    if (offer)
        weft_remote_monitor_break(
            hier->monitor,
            weft_diagnose_unreceived(weft_hier_names(hier), offer->sender, offer->tag));
}

weft_status weft_hosts_finalize(void *state, uint64_t deadline, uint64_t timeout_ms)
{
    weft_hier_group *hier = state;

    pthread_mutex_lock(&hier->lock);
    const bool has_sends = !are_sends_done(hier);
    pthread_mutex_unlock(&hier->lock);

    timeout_ms = deadline == WEFT_NEVER ? timeout_ms : weft_timeout_until(deadline);
    WEFT_TRY(flush(hier, timeout_ms));
    if (!has_sends)
        return WEFT_OK;
    /* After the flush, so that the peers have this rank's offers when they hear of this. */
    weft_shm_set_closing(hier->shm);
    weft_remote_monitor_announce_closing(hier->monitor);
    WEFT_TRY(weft_net_wait(
        hier, &(weft_net_waiter){are_sends_done, watch_sends, hier, weft_timeout_until(deadline)}));
    WEFT_TRY(weft_remote_monitor_check(hier->monitor));
    return flush(hier, deadline == WEFT_NEVER ? timeout_ms : weft_timeout_until(deadline));
}

/* With a collective under way, the others could not know how much of it this rank has done. */
void weft_hosts_break_if_running(weft_hier_group *hier)
{
    const uint64_t running = atomic_load(&hier->running);

    if (running == 0)
        return;
    const weft_text call =
        weft_name_call(&(weft_call){.kind = running & 0xff, .sequence = running >> 8});
    const weft_text self = weft_rank_name(hier->job_ranks, hier->rank);
    weft_describe("%s %s during %s", self.chars, WEFT_DESTROYED, call.chars);
    weft_diagnose_self(weft_remote_monitor_node(hier->monitor), WEFT_ERR_PEER_LOST);
    weft_remote_monitor_break(hier->monitor, WEFT_ERR_PEER_LOST);
}

void weft_hosts_leave(void *state)
{
    weft_hier_group *hier = state;
    weft_error kept;

    if (!hier->monitor || atomic_exchange(&hier->is_left, true))
        return;
    weft_error_keep(&kept, WEFT_ERR_SYSTEM); /* destroying a group leaves the last error alone */
    /* Before, so that no wait ends for a lesser reason; after, for one that began meanwhile. */
    weft_hosts_break_if_running(hier);
    atomic_store(&hier->leaving, true);
    weft_hosts_break_if_running(hier);
    if (hier->shm)
        weft_backend_shm.leave(hier->shm);
    pthread_mutex_lock(&hier->lock);
    weft_net_advance(hier);
    pthread_mutex_unlock(&hier->lock);
    weft_porter_stop(hier);
    weft_error_raise(&kept);
}

/* ---- Groups that are never destroyed. No thread may be inside UCX when its destructors run. */

static pthread_mutex_t roll_lock = PTHREAD_MUTEX_INITIALIZER;
static weft_hier_group *roll;
static _Atomic unsigned roll_generation;

static void leave_all(int exit_status)
{
    (void)exit_status;
    if (roll_generation != weft_process_generation())
        return;
    pthread_mutex_lock(&roll_lock);
    for (weft_hier_group *hier = roll; hier; hier = hier->next)
        weft_hosts_leave(hier);
    pthread_mutex_unlock(&roll_lock);
}

/* A forked child gets here only if its parent's roll was empty: otherwise UCX does not open. */
void weft_hosts_enrol(weft_hier_group *hier)
{
    weft_process_at_exit(WEFT_EXIT_LEAVE, leave_all);
    pthread_mutex_lock(&roll_lock);
    roll_generation = weft_process_generation();
    hier->next = roll;
    hier->is_enrolled = true;
    roll = hier;
    pthread_mutex_unlock(&roll_lock);
}

static void strike_off(const weft_hier_group *hier)
{
    weft_hier_group **link = &roll;

    pthread_mutex_lock(&roll_lock);
    while (*link != hier)
        link = &(*link)->next;
    *link = hier->next;
    pthread_mutex_unlock(&roll_lock);
}

void weft_hosts_close(void *state)
{
    weft_hier_group *hier = state;

    if (hier->is_enrolled)
        strike_off(hier);
    weft_depot_shut(&hier->depot);
    if (hier->monitor)
        weft_remote_monitor_stop(hier->monitor);
    if (hier->shm)
        weft_backend_shm.close(hier->shm);
    weft_office_close(&hier->office);
    weft_fd_close(hier->wake);
    pthread_mutex_destroy(&hier->lock);
    free(hier->turn.records);
    free(hier->turn.workspace);
    weft_runtime_release(hier->runtime);
    free(hier);
}
