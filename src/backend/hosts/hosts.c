/* The table of the two back ends. */
#include "backend/hosts/hosts.h"

#include "backend/hosts/collectives.h"
#include "backend/shm/shm.h"
#include "base/process.h"

#include <stdlib.h>

/* With a collective under way, the others could not know how much of it this rank has done. */
static void break_if_running(weft_net *net)
{
    const uint64_t running = atomic_load(&net->running);
    weft_text self = {""};

    if (running == 0)
        return;
    const weft_text call =
        weft_name_call(&(weft_call){.kind = running & 0xff, .sequence = running >> 8});
    weft_name_rank(weft_net_cast(net), net->rank, &self);
    weft_sentinel_break(net->sentinel, weft_fail(WEFT_ERR_PEER_LOST, "%s %s during %s", self.chars,
                                                 WEFT_DESTROYED, call.chars));
}

weft_status weft_hosts_run(void *state, const weft_call *call)
{
    weft_net *net = state;

    weft_net_enter(net, call);
    if (atomic_load(&net->leaving))
        break_if_running(net);
    weft_status status = weft_sentinel_check(net->sentinel);
    if (status == WEFT_OK && call->kind == WEFT_CALL_REFUSED)
        weft_net_refuse(net, call, true);
    else if (status == WEFT_OK)
        status = weft_net_settle(net, weft_net_collective(net, call));
    weft_net_exit(net);
    return status;
}

static bool hosts_try_refuse(void *state, const weft_call *call)
{
    weft_net *net = state;

    weft_net_enter(net, call);
    const bool refused = weft_net_refuse(net, call, false);
    weft_net_exit(net);
    return refused;
}

static void hosts_post(void *state, weft_batch *batch)
{
    weft_net *net = state;
    const bool asynchronous = batch->on_done != NULL;

    if (batch->channel == WEFT_CHANNEL_USER)
        weft_net_note_call(net, batch->kind, 0);
    pthread_mutex_lock(&net->lock);
    weft_office_post(&net->office, batch, weft_net_check(net));
    weft_net_advance(net);
    const bool needs_porter = asynchronous && net->office.batches;
    pthread_mutex_unlock(&net->lock);
    if (needs_porter)
        weft_net_wake(net);
}

typedef struct errand {
    weft_net *net;
    weft_batch *batch;
} errand;

static bool is_batch_done(void *context)
{
    return atomic_load(&((errand *)context)->batch->done);
}

static void watch_batches(void *context)
{
    weft_net_watch_batches(((errand *)context)->net);
}

static weft_status hosts_exchange(void *state, weft_batch *batch, void (*started)(void *),
                                  void *context)
{
    weft_net *net = state;

    hosts_post(net, batch);
    started(context);
    weft_status status =
        weft_net_wait(net, &(weft_net_waiter){is_batch_done, watch_batches, &(errand){net, batch}});
    if (status == WEFT_OK)
        return weft_error_raise(&batch->error);

    /* Interrupted. The buffers go back to the caller, so the batch cannot stay. */
    pthread_mutex_lock(&net->lock);
    if (!atomic_load(&batch->done))
        status = weft_net_abandon(net, batch, status);
    pthread_mutex_unlock(&net->lock);
    return weft_net_settle(net, status);
}

static weft_status hosts_check(void *state)
{
    weft_net *net = state;

    weft_net_catch_up(net);
    return weft_sentinel_check(net->sentinel);
}

static weft_status hosts_abort(void *state, weft_status status)
{
    return weft_sentinel_break(((weft_net *)state)->sentinel, status);
}

static bool hosts_is_gone(void *state, int rank)
{
    return weft_sentinel_is_gone(((weft_net *)state)->sentinel, rank);
}

static int hosts_host_of(void *state, int rank)
{
    return ((const weft_net *)state)->map.host_of[rank];
}

static void hosts_count_network(void *state, uint64_t *messages, uint64_t *bytes)
{
    const weft_net *net = state;

    *messages = atomic_load(&net->depot.messages);
    *bytes = atomic_load(&net->depot.bytes);
}

void weft_hosts_leave(void *state)
{
    weft_net *net = state;
    weft_error kept;

    if (!net->sentinel || atomic_exchange(&net->is_left, true))
        return;
    weft_error_keep(&kept, WEFT_ERR_SYSTEM); /* destroying a group leaves the last error alone */
    /* Before, so that no wait ends for a lesser reason; after, for one that began meanwhile. */
    break_if_running(net);
    atomic_store(&net->leaving, true);
    break_if_running(net);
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

#define FUNCTIONS                                                                             \
    .run = weft_hosts_run, .try_refuse = hosts_try_refuse, .post = hosts_post,                \
    .exchange = hosts_exchange, .check = hosts_check, .abort = hosts_abort,                   \
    .is_gone = hosts_is_gone, .host_of = hosts_host_of, .count_network = hosts_count_network, \
    .leave = weft_hosts_leave, .close = weft_hosts_close

const weft_backend weft_backend_hosts = {.name = "hosts", FUNCTIONS};
const weft_backend weft_backend_ucx = {.name = "ucx", FUNCTIONS};
