/* The table of the two back ends. */
#include "backend/hosts.h"

#include "coll/hier/collectives.h"

#include <string.h>

weft_status weft_hosts_run(void *state, const weft_call *call)
{
    weft_hier_group *hier = state;

    weft_net_enter(hier, call);
    if (atomic_load(&hier->leaving))
        weft_hosts_break_if_running(hier);
    weft_status status = weft_remote_monitor_check(hier->monitor);
    if (status == WEFT_OK && call->kind == WEFT_CALL_REFUSED)
        weft_net_refuse(hier, call, true);
    else if (status == WEFT_OK)
        status = weft_net_settle(hier, weft_net_collective(hier, call));
    weft_net_exit(hier);
    return status;
}

static bool hosts_try_refuse(void *state, const weft_call *call)
{
    weft_hier_group *hier = state;

    weft_net_enter(hier, call);
    const bool refused = weft_net_refuse(hier, call, false);
    weft_net_exit(hier);
    return refused;
}

static void hosts_post(void *state, weft_batch *batch)
{
    weft_hier_group *hier = state;
    const bool asynchronous = batch->on_done != NULL;

    if (batch->channel == WEFT_CHANNEL_USER)
        weft_net_note_call(hier, batch->kind, 0);
    pthread_mutex_lock(&hier->lock);
    weft_office_post(&hier->office, batch, weft_net_check(hier));
    weft_net_advance(hier);
    const bool needs_porter = asynchronous && hier->office.batches;
    pthread_mutex_unlock(&hier->lock);
    if (needs_porter)
        weft_net_wake(hier);
}

typedef struct batch_wait {
    weft_hier_group *hier;
    weft_batch *batch;
} batch_wait;

static bool is_batch_done(void *context)
{
    return atomic_load(&((batch_wait *)context)->batch->done);
}

static void watch_batches(void *context)
{
    weft_net_watch_batches(((batch_wait *)context)->hier);
}

static weft_status hosts_exchange(void *state, weft_batch *batch, void (*started)(void *),
                                  void *context)
{
    weft_hier_group *hier = state;

    hosts_post(hier, batch);
    started(context);
    weft_status status = weft_net_wait(
        hier, &(weft_net_waiter){is_batch_done, watch_batches, &(batch_wait){hier, batch}});
    if (status == WEFT_OK)
        return weft_error_raise(&batch->error);

    /* Interrupted. The buffers go back to the caller, so the batch cannot stay. */
    pthread_mutex_lock(&hier->lock);
    if (!atomic_load(&batch->done))
        status = weft_net_abandon(hier, batch, status);
    pthread_mutex_unlock(&hier->lock);
    return weft_net_settle(hier, status);
}

static weft_status hosts_check(void *state)
{
    weft_hier_group *hier = state;

    weft_net_catch_up(hier);
    return weft_remote_monitor_check(hier->monitor);
}

static weft_status hosts_abort(void *state, weft_status status)
{
    return weft_remote_monitor_break(((weft_hier_group *)state)->monitor, status);
}

static bool hosts_is_gone(void *state, int rank)
{
    return weft_remote_monitor_is_gone(((weft_hier_group *)state)->monitor, rank);
}

static bool hosts_has_destroyed(void *state, int rank)
{
    const char *exit_reason =
        weft_remote_monitor_exit_reason(((weft_hier_group *)state)->monitor, rank);
    return exit_reason && strcmp(exit_reason, WEFT_DESTROYED) == 0;
}

static uint64_t hosts_process_of(void *state, int rank)
{
    return ((const weft_hier_group *)state)->infos[rank].process;
}

static void hosts_explain(void *state, weft_status status)
{
    weft_diagnose_self(weft_remote_monitor_node(((weft_hier_group *)state)->monitor), status);
}

static int hosts_host_of(void *state, int rank)
{
    return ((const weft_hier_group *)state)->topology.host_of[rank];
}

static void hosts_count_network(void *state, uint64_t *messages, uint64_t *bytes)
{
    const weft_hier_group *hier = state;

    *messages = atomic_load(&hier->depot.messages);
    *bytes = atomic_load(&hier->depot.bytes);
}

#define FUNCTIONS                                                                             \
    .run = weft_hosts_run, .try_refuse = hosts_try_refuse, .post = hosts_post,                \
    .exchange = hosts_exchange, .check = hosts_check, .abort = hosts_abort,                   \
    .is_gone = hosts_is_gone, .has_destroyed = hosts_has_destroyed, .host_of = hosts_host_of, \
    .process_of = hosts_process_of, .explain = hosts_explain,                                 \
    .count_network = hosts_count_network, .finalize = weft_hosts_finalize,                    \
    .leave = weft_hosts_leave, .close = weft_hosts_close

const weft_backend weft_backend_hosts = {.name = "hosts", FUNCTIONS};
const weft_backend weft_backend_ucx = {.name = "ucx", FUNCTIONS};
