/* Leaving and closing a group across hosts, when it is destroyed or the process exits. */
#include "backend/hosts/hosts.h"

#include "backend/hosts/net.h"
#include "backend/shm/shm.h"
#include "base/process.h"

#include <stdlib.h>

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

/* ---- Groups that are never destroyed. What they have sent must still arrive, and no thread may be
 * inside UCX when that library's destructors run. */

static pthread_mutex_t roll_lock = PTHREAD_MUTEX_INITIALIZER;
static weft_net *roll;
static _Atomic unsigned roll_generation;

static void leave_all(void)
{
    if (roll_generation != weft_process_generation())
        return;
    pthread_mutex_lock(&roll_lock);
    for (weft_net *net = roll; net; net = net->next)
        weft_hosts_leave(net);
    pthread_mutex_unlock(&roll_lock);
}

static void watch_exit(void)
{
    atexit(leave_all);
}

/* A forked child gets here only if its parent's roll was empty: otherwise UCX does not open. */
void weft_hosts_enrol(weft_net *net)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, watch_exit);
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
